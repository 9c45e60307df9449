"""A run ends just before each thing that it does to its folder, in turn, and is then resumed.

A frozen process has written just what a killed one has, so one run gives every moment's folder.
"""

import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import pytest
import resuming
from spread import ONLINE, PAIRS, PROMPTS, ROWS

CASES = {
    "sft": (ROWS, {}),
    "dpo": (PAIRS, {"use_peft": True}),
    "grpo": (PROMPTS, {**ONLINE, "num_iterations": 2}),
}
STRIDES = [  # one moment in so many is tried
    *[(name, 7) for name in CASES],
    pytest.param("sft", 1, marks=pytest.mark.apart),
]
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile"}
STOPS_OR_ENDS = os.WSTOPPED | os.WEXITED | os.WNOWAIT


def signalled(number, moments, folder, run):
    """Starts a run that sends itself a signal at these moments."""
    count = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        # A relative name is from rmtree, which works through an open folder.
        is_ours = (writes or event in CHANGES) and str(arguments[0]).startswith(
            (str(folder), "old")
        )
        if is_ours and next(count) in moments:
            os.kill(os.getpid(), number)

    def work():
        gc.freeze()  # or the child would close the files of the parent's earlier runs
        sys.addaudithook(watch)
        run(folder)

    (child := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    return child


def copies_while_frozen(stride, folder, run):
    child, copies = signalled(signal.SIGSTOP, range(0, 10**6, stride), folder, run), []
    try:
        while os.waitid(os.P_PID, child.pid, STOPS_OR_ENDS).si_code == os.CLD_STOPPED:
            copies.append(folder.with_name(f"moment-{len(copies) * stride}"))
            if folder.exists():
                shutil.copytree(folder, copies[-1], symlinks=True)
            os.kill(child.pid, signal.SIGCONT)
    finally:
        child.kill()
        child.join()
    assert child.exitcode == 0
    return copies


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("algorithm", "stride"), STRIDES)
def test_a_run_killed_at_any_moment_resumes_bit_for_bit(
    train, model_folder, tmp_path, algorithm, stride
):
    rows, options = CASES[algorithm]
    options = {**options, "model": model_folder, "learning_rate": 0.01, "shuffle": True}
    options |= {"batch_size": 2, "max_steps": 3, "save_steps": 1, "save_total_limit": 1}

    def run(folder):
        return train(algorithm, rows, output_dir=folder, resume=True, **options).output_dir

    def assert_resumes():
        states.add((*resuming.checkpoints(folder), any(folder.glob(".draft/*.safetensors"))))
        resuming.assert_identical(run(folder), unbroken)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(unbroken))

    unbroken, folder, states = run(tmp_path / "unbroken"), tmp_path / "run", set()
    copies = copies_while_frozen(stride, folder, run)

    shutil.rmtree(folder)
    middle = len(copies) // 2
    (killed := signalled(signal.SIGKILL, [middle * stride], folder, run)).join()
    assert killed.exitcode == -signal.SIGKILL
    assert files(folder) == files(copies.pop(middle))
    assert_resumes()

    for copy in copies:
        shutil.rmtree(folder)
        if copy.exists():
            copy.rename(folder)
        assert_resumes()
    saving = {(True,), (1, True), (2, True), (2, 3, True)}  # 2 goes once the model is saved
    assert {(False,), *saving} <= states if stride == 1 else saving & states
