"""A run heeds what is around it: a CPU quota, a proxy, the Hub's files, a README, a cache lock."""

import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import resuming

import graftwork as gw
from graftwork.builtin.hub import card
from graftwork.data.cache import Cache
from graftwork.data.sources import _hub_arguments
from graftwork.processes import launch

ROWS = [{"prompt": "q", "completion": "a"}]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such quotas")
def test_ranks_share_the_cores_of_a_containers_quota(monkeypatch):
    read = Path.read_text

    def child(folder, pickled, environment):
        raise LookupError(environment["OMP_NUM_THREADS"])

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr(
        Path, "read_text", lambda p, **k: "800000 100000" if p.name == "cpu.max" else read(p, **k)
    )
    monkeypatch.setattr(launch, "_child", child)
    with pytest.raises(LookupError, match=r"^4$"):
        launch.launch(print, 2)


@pytest.mark.parametrize(
    ("path", "key"),
    [("x.jsonl.bz2", "data_files"), ("x.csv.lz4", "data_files"), ("data.v2", "data_dir")],
)
def test_an_extension_on_the_hub_may_have_a_digit(path, key):
    assert _hub_arguments(f"hf://datasets/a/b/{path}", None, None) == ("a/b", {key: path})


@pytest.mark.parametrize("again", [{"overwrite": True}, {"resume": True, "max_steps": 2}])
@pytest.mark.parametrize("is_card", [True, False])
def test_a_model_card_moves_with_its_model_and_another_readme_stays(train, again, is_card):
    folder = train("sft", ROWS, save_steps=1).output_dir
    record = json.loads((folder / "run.json").read_text())
    text = f"{card('me/mine', [record]) if is_card else ''}My notes"
    (folder / "README.md").write_text(text)
    train("sft", ROWS, save_steps=1, output_dir=folder, **again)
    found = {file.parent: file.read_text() for file in folder.rglob("README.md")}
    assert found == {folder / "earlier-1" if is_card else folder: text}


@pytest.mark.filterwarnings("ignore:The `proxies` argument")
def test_proxies_are_refused_unless_the_run_began_with_them(train, model_folder, tmp_path):
    usual = {"model": model_folder, "output_dir": tmp_path, "resume": True, "max_steps": 3}
    proxies = {"proxies": {"https": "http://127.0.0.1:9"}}
    with pytest.raises(gw.OptionError, match="HTTPS_PROXY"):
        train("sft", ROWS, model_init_kwargs=proxies, **usual)
    with pytest.raises(SystemExit):
        train("sft", ROWS, callbacks=resuming.signal_at(1), **usual)
    with pytest.raises(gw.OptionError, match="cannot be resumed: model_init_kwargs"):
        train("sft", ROWS, model_init_kwargs=proxies, **usual)
    record = json.loads((tmp_path / "run.json").read_text())
    record["options"]["model_init_kwargs"] = proxies
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit):
        train("sft", ROWS, model_init_kwargs=proxies, callbacks=resuming.signal_at(2), **usual)
    assert len(train("sft", ROWS, **usual).metrics) == 3


def test_if_the_maker_of_a_cache_entry_fails_its_waiters_work_side_by_side(tmp_path):
    cache, waiting, working = (
        Cache(tmp_path, 1e9),
        *(threading.Barrier(3, timeout=20) for _ in "ab"),
    )

    def wait():
        with cache.making("key", waiting.wait):
            working.wait()

    threads = [threading.Thread(target=wait, daemon=True) for _ in range(2)]
    with cache.making("key", pytest.fail) as is_first:
        for thread in threads:
            thread.start()
        waiting.wait()
    working.wait()
    assert is_first


@pytest.mark.skipif(sys.platform == "win32", reason="a signal would end the process")
def test_ctrl_c_ends_the_wait_for_a_cache_entry(tmp_path, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    cache, timer = Cache(tmp_path, 1e9), threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    request.addfinalizer(timer.cancel)
    held = cache.making("key", pytest.fail)
    with ThreadPoolExecutor(1) as holder:
        holder.submit(held.__enter__).result()
        with pytest.raises(KeyboardInterrupt), cache.making("key", timer.start):
            pass
        holder.submit(held.__exit__, None, None, None).result()
