"""Starts further processes of a run on this machine, and sees them all end."""

import faulthandler
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import cloudpickle
import torch

from graftwork.api import errors
from graftwork.api.errors import GraftworkError, OptionError, TrainingError, describe
from graftwork.processes import signals
from graftwork.processes.crashes import report_crashes
from graftwork.processes.workers import cores
from graftwork.terminal import notebook
from graftwork.terminal.messages import in_notebook, say

GRACE = 3.0
"""Seconds for which, once one process has failed, the others may say why before they are killed."""

_WHERE = getattr(signal, "SIGUSR2", None)
"""Makes a child print its stacks, even while C code keeps its GIL."""
_PAUSED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_UNSENT = (
    "The options cannot be sent to other processes: {}\n"
    "Name plugins, rewards and models by file, module or folder."
)


@contextmanager
def _workplace(work: Callable[[], object]) -> Iterator[tuple[Path, bytes]]:
    """A folder to meet in, and the pickled work. That may hold secrets, so it goes by pipe."""
    try:  # cloudpickle, so that a function from a notebook or a script's top level can go
        pickled = cloudpickle.dumps(work)
    except Exception as error:
        raise OptionError(_UNSENT.format(describe(error))) from error
    with tempfile.TemporaryDirectory(prefix="graftwork-") as private:
        yield Path(private), pickled


def _send(child: subprocess.Popen[bytes], pickled: bytes) -> None:
    assert child.stdin is not None
    with suppress(OSError):  # it has ended, which its watcher reports
        child.stdin.write(pickled)
        child.stdin.flush()


@contextmanager
def _child(
    folder: Path, pickled: bytes, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with notebook.relay() if in_notebook() else nullcontext() as output:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, folder, str(len(pickled))],
            env=environment if output is None else {**environment, **notebook.FOR_RELAY},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # or a terminal's Ctrl-C would come twice
        )
        # In a thread: the child reads only after its imports, and the next need not wait for them.
        (sender := threading.Thread(target=_send, args=(child, pickled), daemon=True)).start()
        try:
            yield child
        finally:
            _kill(child.pid)
            sender.join()
            child.communicate()


def _kill(leader: int) -> None:
    """With whatever it has started, such as a reward's subprocesses."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def launch(work: Callable[[], object], count: int) -> None:
    """Run `work` in a group of processes. Raises what the first to fail raised."""
    with _workplace(work) as (folder, pickled):
        shared = {
            "OMP_NUM_THREADS": str(max(cores() // count, 1)),
            **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
            **os.environ,
            "WORLD_SIZE": str(count),
            "GRAFTWORK_RENDEZVOUS": (folder / "rendezvous").as_uri(),
        }
        children: list[subprocess.Popen[bytes]] = []
        received: list[int] = []

        def forward(number: int) -> None:
            received.append(number)
            for child in children:
                child.send_signal(number)

        with ExitStack() as stack, signals.handled(forward):
            for rank in map(str, range(count)):
                own = {**shared, "RANK": rank, "LOCAL_RANK": rank}
                children.append(stack.enter_context(_child(folder, pickled, own)))
            codes = _wait(children)
        _raise_cause(folder, codes, received)


@contextmanager
def explorer_process(work: Callable[[], object], *, competes: bool) -> Iterator[Callable[[], None]]:
    """Run an explorer beside this process. Gives a function that raises if it has ended.

    It has a device of its own if one is to spare. If it `competes` for CPU cores, each has half.
    """
    threads = torch.get_num_threads()
    shares = competes and "OMP_NUM_THREADS" not in os.environ
    own = max(threads // 2, 1) if shares else threads
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": str(own)}
    used = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", 1)))
    if torch.cuda.device_count() > used:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        alone["CUDA_VISIBLE_DEVICES"] = visible.split(",")[used] if visible else str(used)
    with (
        _workplace(work) as (folder, pickled),
        _child(folder, pickled, {**os.environ, **alone}) as child,
    ):

        def watch() -> None:
            if (code := child.poll()) is None:
                return
            raise _reported(folder, 0) or TrainingError(
                f"The explorer {_ending(code)}.\n"
                "To continue, rerun with --resume. The groups that it had stored are kept."
            )

        torch.set_num_threads(own)
        has_finished = False
        try:
            yield watch
            has_finished = True
            with suppress(subprocess.TimeoutExpired):  # for it to see that the run has finished
                child.wait(0.5)
        finally:
            torch.set_num_threads(threads)
            child.terminate()  # so that it can take its adapters off a server, and leave the buffer
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
            if child.poll() is None and not has_finished and _WHERE is not None:
                say("The explorer is not responding. Its stack traces:")
                child.send_signal(_WHERE)
                time.sleep(0.2)


def _wait(children: list[subprocess.Popen[bytes]]) -> list[int | None]:
    deadline = float("inf")
    while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
        if any(code not in (None, 0, *_PAUSED) for code in codes):
            deadline = min(deadline, time.monotonic() + GRACE)
        time.sleep(0.05)
    return codes


def _reported(folder: Path, rank: int) -> GraftworkError | None:
    """The error that a child has written, if any."""
    if not (path := folder / f"error-{rank}").exists():
        return None
    kind, _, message = path.read_text(encoding="utf-8").partition("\n")
    return getattr(errors, kind, GraftworkError)(message)


def _ending(code: int) -> str:
    number = -code if code < 0 else code - 128 if code in _PAUSED else 0
    return f"was killed by {signal.Signals(number).name}" if number else "crashed"


def _raise_cause(folder: Path, codes: list[int | None], received: list[int]) -> None:
    """Losing contact only echoes another's failure, so it is the last to be blamed."""
    reports = [_reported(folder, rank) for rank in range(len(codes))]
    for error in filter(None, reports):
        if not isinstance(error, errors.LostProcessError):
            raise error
    for number in received + [code - 128 for code in codes if code in _PAUSED]:
        signals.exit_as_signalled(number)
    for rank, code in enumerate(codes):
        if code and reports[rank] is None:
            raise TrainingError(
                f"Process {rank} {_ending(code)}, so the others were stopped.\n"
                "To continue from the last checkpoint, rerun with --resume."
            )
    if lost := next(filter(None, reports), None):
        raise TrainingError(str(lost))


def _serve(folder: Path, size: int) -> int:
    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent is gone, however it went
        shutil.rmtree(folder, ignore_errors=True)
        _kill(os.getpid())

    report_crashes()
    if _WHERE is not None:
        faulthandler.register(_WHERE)
    pickled = sys.stdin.buffer.read(size)
    if len(pickled) < size:
        follow_parent()
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        try:
            work = pickle.loads(pickled)  # our parent's
        except Exception as error:
            raise OptionError(_UNSENT.format(describe(error))) from error
        del pickled  # which may hold a whole model
        work()
    except GraftworkError as error:
        if os.environ.get("GRAFTWORK_TRACEBACK"):
            raise
        report = f"{type(error).__name__}\n{error}"
        (folder / f"error-{os.environ['RANK']}").write_text(report, "utf-8", "backslashreplace")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1]), int(sys.argv[2])))
