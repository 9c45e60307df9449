"""Runs on real Ray clusters, all on this machine's loopback."""

import ipaddress
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray
import tiny

import graftwork as gw
from graftwork_ray._cluster import connected

pytestmark = pytest.mark.apart

REWARDS = """
import os, pathlib, signal, sqlite3, subprocess, sys, time
from huggingface_hub import constants

def even(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def mortal(completion_ids):
    '''Nobody goes on until two explorers have tasks. Later, one dies with tasks in hand.'''
    with open(f"explorer-{os.getpid()}", "a") as calls:
        calls.write(".")
        count = calls.tell()
    while len(list(pathlib.Path().glob("explorer-*"))) < 2:
        time.sleep(0.1)
    if count >= 3 and os.path.exists("out/weights"):
        try:
            os.mkdir("died")
            os.kill(os.getpid(), signal.SIGKILL)
        except FileExistsError:
            pass
    return even(completion_ids)

class Gather:
    def on_start(self, event):
        '''Or the first explorer to come would take every task.'''
        query = "SELECT count(*) FROM graftwork_members WHERE side = 'explore'"
        while sqlite3.connect("out/buffer.sqlite").execute(query).fetchall() != [(2,)]:
            time.sleep(0.1)

def fatal(completion_ids):
    os.kill(os.getpid(), signal.SIGKILL)

def broken(completion_ids):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    raise ValueError(f"no marks in {constants.HF_HOME} for {os.environ['JUDGE']}")

def slow(event):
    time.sleep(0.1)
"""
GRPO = {
    "mode": "async",
    "launcher": "ray",
    "batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 4,
}
PROMPTS = [{"prompt": f"say {number}"} for number in range(8)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("rewards.py").write_text(REWARDS)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))


def started():
    """The live processes that this test began, also those that have lost their parent."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == os.getcwd() and process.pid != os.getpid():
                found.append(process)
    return found


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextmanager
def command(model_folder, **options):
    options |= {"model": model_folder, "dataset": "rows.jsonl", "output_dir": "out"}
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    program = Path(sys.executable).with_name("graftwork")
    with open("log", "w") as log:
        process = subprocess.Popen([program, "train", "grpo", *flags], stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def steps():
    path = Path("out/metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def query(statement):
    with closing(sqlite3.connect("out/buffer.sqlite")) as database:
        return database.execute(statement).fetchall()


def assert_each_task_was_used_once(total):
    uses = query("SELECT task, step FROM graftwork_uses ORDER BY task")
    assert uses == [(task, task // 4 + 1) for task in range(4 * total)]
    assert steps() == total


def test_a_local_cluster_stays_on_loopback_and_survives_an_explorer(model_folder):
    options = {"ray.explorers": 2, "num_processes": 2, "reward_funcs": "rewards.py:mortal"}
    options["callbacks"] = "rewards.py:Gather"
    with command(model_folder, **GRPO, **options, max_steps=12) as process:
        until(lambda: steps() or process.poll() is not None)
        hosts, commands = set(), []
        for member in started():
            with suppress(psutil.Error):
                commands += member.cmdline()
                hosts |= {a.ip for c in member.net_connections() for a in (c.laddr, c.raddr) if a}
        assert process.wait() == 0, Path("log").read_text()
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert not any(word.endswith("dashboard.py") for word in commands)  # it asks the cloud
    assert_each_task_was_used_once(12)
    assert len(query("SELECT DISTINCT owner FROM graftwork_tasks WHERE state = 'stored'")) >= 2
    assert len(query("SELECT id FROM graftwork_members WHERE side = 'explore'")) == 3
    lines = Path("log").read_text().splitlines()
    assert "An explorer died. Another takes its place (restart 1 of 6)." in lines
    assert sum(line.startswith("step 12/12") for line in lines) == 1
    assert any("with 2 processes" in line for line in lines)
    assert not any("Traceback" in line or "pid=" in line for line in lines), lines
    until(lambda: not started(), 20)


def test_a_reward_s_exception_fails_the_run_and_ends_the_cluster(train, model_folder, monkeypatch):
    monkeypatch.setenv("JUDGE", "Ann")
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(gw.PluginError, match=r"ValueError: no marks in .* for Ann") as caught:
        train("grpo", "rows.jsonl", model=model_folder, reward_funcs="rewards.py:broken", **GRPO)
    assert "Traceback" not in str(caught.value)
    assert "explorer failed" not in str(caught.value)
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) == handler
    until(lambda: not started(), 20)


@contextmanager
def users_cluster():
    """It must outlive the runs, with nothing of theirs left on it."""
    with connected(None):
        yield ray.get_runtime_context().gcs_address
        assert ray.is_initialized()
        until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)


def test_the_user_s_connection_is_used_and_left_open(train, model_folder, monkeypatch):
    rows = [tiny.row([9, 10], range(20, 20 + length)) for length in (1, 9, 2, 30)]
    sgd = {"model": model_folder, "optim": "sgd", "learning_rate": 0.5, "max_steps": 2}
    online = {"model": model_folder, **GRPO}
    with users_cluster() as address:
        with pytest.raises(gw.OptionError, match="already connected"):
            train("sft", rows, **sgd, launcher="ray", **{"ray.address": address})
        with pytest.raises(gw.OptionError, match="room for 0 of 1 workers"):
            train("sft", rows, **sgd, launcher="ray", **{"ray.worker_resources": {"abacus": 1}})

        one, two = (
            train("sft", rows, **sgd),
            train("sft", rows, **sgd, launcher="ray", num_processes=2),
        )
        start = tiny.weights(tiny.model())
        tiny.close(tiny.weights(two.model) - start, tiny.weights(one.model) - start)
        tiny.close(*([line["loss"] for line in run.metrics] for run in (two, one)))

        monkeypatch.setenv("HF_HOME", os.path.abspath("later"))  # the cluster has not inherited it
        monkeypatch.setenv("JUDGE", "Ann")
        options = {"reward_funcs": "rewards.py:broken", "ray.env_vars": ["JUDGE"]}
        with pytest.raises(gw.PluginError, match=r"no marks in .*later for Ann"):
            train("grpo", PROMPTS, **{**online, "mode": "sync"}, **options)

        options = {"reward_funcs": "rewards.py:fatal", "ray.max_restarts": 0}
        with pytest.raises(gw.TrainingError, match=r"ray.max_restarts \(0\) is used up"):
            train("grpo", PROMPTS, **online, **options)


def test_signals_stop_a_run_on_an_existing_cluster_and_resume_ends_it(model_folder):
    options = {"reward_funcs": "rewards.py:even", "callbacks": "rewards.py:slow", "resume": True}
    with users_cluster() as address:
        options |= {**GRPO, "ray.address": address, "max_steps": 40}
        for number in (signal.SIGINT, signal.SIGTERM):
            with command(model_folder, **options) as process:
                until(lambda done=steps(): steps() > done or process.poll() is not None)  # noqa: B008
                process.send_signal(number)
                assert process.wait() == 128 + number, Path("log").read_text()
            assert Path(f"out/checkpoint-{steps()}").is_dir()
        with command(model_folder, **options) as process:
            assert process.wait() == 0, Path("log").read_text()
    assert "Resuming from" in Path("log").read_text()
    assert_each_task_was_used_once(40)
