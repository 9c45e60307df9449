"""`--sampler vllm` without an address. GRAFTWORK_TEST_VLLM may name a real `vllm` to start."""

import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import attrs
import inference_vllm
import learning
import psutil
import pytest
import resuming
import tiny
import torch
from inference_fixtures import save_model
from inference_runs import RUN
from inference_vllm import Vllm
from safetensors.torch import load_file

import graftwork as gw
from graftwork.model import hardware
from graftwork.training import preparation
from graftwork_servers import _vllm, _vllm_command
from graftwork_servers._process import ServerProcess

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="vLLM does not run on Windows")
PEFT = pytest.mark.parametrize("use_peft", [False, True])


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def program(tmp_path):
    def program(script):
        path = tmp_path / "elsewhere/vllm"
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    return program


@pytest.fixture
def grpo(train, model_folder):
    def grpo(executable, **options):
        usual = {"model": model_folder, "sampler": "vllm", "vllm.executable": executable}
        return train("grpo", learning.ROWS, **RUN | usual | options)

    return grpo


@pytest.fixture
def in_thread(monkeypatch, grpo, program):
    """Trains with a stand-in that takes the command, but runs in this process."""
    started = []

    def start(process, command, environment):
        server = Vllm.of_command(command[1:])
        server.command, server.private = command, process.folder
        server.mode = process.folder.stat().st_mode & 0o777
        started.append(server)

    monkeypatch.setattr(ServerProcess, "start", start)
    executable = program("echo 0.36.0")
    yield types.SimpleNamespace(train=lambda **more: grpo(executable, **more), servers=started)
    for server in started:
        server.stop()


@PEFT
def test_it_sleeps_through_each_step_and_wakes_with_the_right_weights(use_peft, in_thread):
    """An evaluation wakes it, and so the next step finds it asleep with the same version."""
    asleep, flat = [], []

    class Watch:
        @gw.hookimpl
        def graftwork_before_step(self):
            asleep.append(in_thread.servers[0].is_asleep)

    def uniform(turns):
        return max(abs(p + torch.tensor(272.0).log()) for p in turns[0].logprobs) < 1e-4

    class Reward:
        @gw.hookimpl
        def graftwork_operate(self, groups):
            flat.extend(uniform(r.turns) for group in groups for r in group.rollouts)
            return groups

    options = {"eval_dataset": learning.ROWS, "eval_steps": 1, "plugins": [Watch(), Reward()]}
    run = in_thread.train(use_peft=use_peft, temperature=0.7, **options)
    (server,) = in_thread.servers
    assert run.metrics[0]["grad_norm"] > 0
    assert {*asleep} == {True}
    assert flat == [False] * 16  # as dropped weights would make them
    assert {body["level"] for body in server.bodies("/sleep")} == {"1" if use_peft else "2"}
    assert bool(server.bodies("/collective_rpc")) != use_peft
    assert (server.mode, server.private.exists()) == (0o700, False)


def test_it_decodes_as_many_at_once_as_the_plan_says(in_thread, monkeypatch):
    search_space = preparation.search_space

    def as_on_a_gpu(*args):
        free = search_space(*args)
        return attrs.evolve(free, start=attrs.evolve(free.start, sampler_rows=256))

    monkeypatch.setattr(preparation, "search_space", as_on_a_gpu)
    in_thread.train(batch_size=1, num_generations=66, max_completion_length=1, max_steps=1)
    assert "--max-num-seqs=66" in in_thread.servers[0].command


def test_its_flags_fit_the_adapter_and_the_users_come_last(in_thread, model_folder):
    options = {"lora_r": 20, "lora_target_modules": ["q_proj", "lm_head"], "max_steps": 1}
    in_thread.train(use_peft=True, **options, **{"vllm.args": "--max-num-seqs=3 --seed='1'"})
    command = in_thread.servers[0].command
    assert command[2] == str(model_folder)
    assert {"--max-lora-rank=32", "--enable-lora-embedding-modules", "--dtype=float32"} < {*command}
    assert command[-3:-1] == ["--max-num-seqs=3", "--seed=1"]


@PEFT
def test_updates_have_the_runs_sixteen_bits(use_peft, in_thread, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    dtypes = set()

    def look(event):
        for path in (tmp_path / "out/weights").glob("version-*/*.safetensors"):
            dtypes.update((path.name, tensor.dtype) for tensor in load_file(path).values())

    options = {"precision": "bf16", "sampler_tolerance": 0.2, "max_steps": 1, "callbacks": [look]}
    in_thread.train(use_peft=use_peft, output_dir=tmp_path / "out", **options)
    assert dtypes == {("adapter_" * use_peft + "model.safetensors", torch.bfloat16)}
    assert "--dtype=bfloat16" in in_thread.servers[0].command


def test_a_missing_vllm_is_named(grpo, monkeypatch, tmp_path):
    with pytest.raises(gw.OptionError, match="which is not an executable"):
        grpo(str(tmp_path / "absent"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gw.OptionError, match="pip install vllm"):
        _vllm_command.find_executable(None)


def test_a_base_that_vllm_cannot_have_is_refused(grpo, program):
    executable = program("exit 1")
    with pytest.raises(gw.OptionError, match="give its folder"):
        grpo(executable, model=tiny.model(), use_peft=True)
    settings, options = gw.Settings(load_in_4bit=True), _vllm.Options(executable=executable)
    with pytest.raises(gw.OptionError, match="the two policies would differ"):
        _vllm.graftwork_sampler(options, settings, None, print, torch.device("cpu"), None)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"args": "--hf_token=secret"}, "HF_TOKEN"),
        ({"args": "--host 0.0.0.0"}, "socket"),
        ({"args": "-tp 2"}, "set its url"),
        ({"args": "'"}, "quotation"),
        ({"executable": "vllm", "url": "http://localhost:8000"}, "Remove it or url"),
    ],
)
def test_bad_options_are_refused(bad, words):
    with pytest.raises(ValueError, match=words):
        _vllm.Options(**bad)


def has_ended(pid):
    try:
        process = psutil.Process(int(pid))
        for _ in range(600):
            if process.status() == psutil.STATUS_ZOMBIE:  # where nothing reaps orphans
                return True
            psutil.wait_procs([process], 0.05)
    except psutil.NoSuchProcess:
        return True
    return False


def test_a_failed_start_shows_the_cause_from_the_log_and_leaves_no_worker(grpo, program, tmp_path):
    script = f"sleep 600 & echo $! > {tmp_path}/pid; echo 'ValueError: no room'; seq 50; exit 3"
    with pytest.raises(gw.TrainingError, match=r"(?s)has ended.*no room.*50.*status 3"):
        grpo(program(script))
    assert has_ended((tmp_path / "pid").read_text())


def test_a_start_that_hangs_is_ended(grpo, program, tmp_path):
    with pytest.raises(gw.TrainingError, match=r"logged nothing for .* \(vllm\.timeout\)"):
        grpo(program(f"echo $$ > {tmp_path}/pid; exec sleep 600"), **{"vllm.timeout": 1})
    assert has_ended((tmp_path / "pid").read_text())


def test_it_ends_with_its_workers_and_files_when_the_trainer_is_killed(program, tmp_path):
    os.mkfifo(tmp_path / "pids")
    (private := tmp_path / "private").mkdir()
    server = program(f"trap '' TERM; sleep 600 & trap - TERM; echo $$ $! > {tmp_path}/pids; wait")
    guard = Path(_vllm.__file__).with_name("_guard.py")
    start = "subprocess.run([sys.executable, sys.argv[1], str(os.getpid()), *sys.argv[2:]], "
    code = f"import os, subprocess, sys; {start}start_new_session=True)"
    with subprocess.Popen([sys.executable, "-c", code, guard, private, server]) as trainer:
        pids = (tmp_path / "pids").read_text().split()
        trainer.send_signal(signal.SIGKILL)
    assert [has_ended(pid) for pid in pids] == [True, True]
    assert not private.exists()


def test_it_gets_its_ranks_gpu_and_nothing_of_the_launchers(monkeypatch, tmp_path):
    inherited = {"RANK": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "1"}
    inherited |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "PYTHONPATH": "/trainer"}
    for name, value in (inherited | {"CUDA_VISIBLE_DEVICES": "4,6", "HF_HOME": "/hub"}).items():
        monkeypatch.setenv(name, value)
    first, second = (
        _vllm_command.environment(tmp_path / "vllm", tmp_path, torch.device("cuda", index))
        for index in (0, 1)
    )
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("4", "6")
    assert first.get("VLLM_CACHE_ROOT") != second["VLLM_CACHE_ROOT"]
    assert (second["HF_HOME"], second.keys() & inherited) == ("/hub", set())


def test_it_takes_the_share_of_the_gpu_that_the_plan_leaves(monkeypatch):
    card, gpu = types.SimpleNamespace(total_memory=80e9), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    flags = _vllm_command.memory_flags(gpu, int(50e9))
    assert flags == ["--enable-sleep-mode", "--gpu-memory-utilization=0.625"]
    assert _vllm_command.memory_flags(gpu, None) == []


@pytest.fixture
def started(grpo, program):
    """Trains with a server in a process of its own."""
    if real := os.environ.get("GRAFTWORK_TEST_VLLM"):
        return lambda **options: grpo(real, **options, **{"vllm.args": "--enforce-eager"})
    path = os.pathsep.join(sys.path)
    executable = program(f'PYTHONPATH={path} exec {sys.executable} {inference_vllm.__file__} "$@"')
    return lambda **options: grpo(executable, **options)


@pytest.mark.apart
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("options", "servers"),
    [
        ({"eval_dataset": learning.ROWS, "eval_steps": 1}, 1),
        ({"use_peft": True, "temperature": 0.7}, 1),
        ({"use_peft": True, "mode": "async"}, 1),
        ({"num_processes": 2, "strategy": "fsdp"}, 2),
    ],
    ids=["whole", "adapter", "async", "fsdp"],
)
def test_each_process_that_samples_starts_one_and_none_is_left(options, servers, started, tmp_path):
    run = started(output_dir=tmp_path / "out", **options)  # whose tolerance old weights miss
    assert run.metrics[0]["grad_norm"] > 0
    logs = [*(tmp_path / "out/vllm").iterdir()]
    assert len(logs) == servers
    for process in psutil.process_iter(["cmdline"]):
        if any(str(tmp_path / "out/weights") in word for word in process.info["cmdline"] or ()):
            assert has_ended(process.pid)
    assert all("It ended" in log.read_text() for log in logs) or options.get("mode") == "async"


@pytest.mark.apart
@pytest.mark.timeout(1200)
def test_a_run_whose_vllm_dies_resumes_as_if_unbroken(in_thread, tmp_path):
    in_thread.train(output_dir=tmp_path / "unbroken")

    def crash(event):
        if event.step == 1:
            in_thread.servers[-1].faults["/wake_up"] = [500]

    with pytest.raises(gw.TrainingError, match="lower device_memory"):
        in_thread.train(output_dir=tmp_path / "broken", callbacks=[crash])
    in_thread.train(output_dir=tmp_path / "broken", resume=True)
    assert in_thread.servers[-1].command[2].endswith("version-1")
    resuming.assert_identical(tmp_path / "broken", tmp_path / "unbroken")
