"""Spreads work over the cores by forking, so that nothing is imported again or sent to a worker."""

import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import ceil
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

T = TypeVar("T")
CAN_FORK = sys.platform == "linux"
"""Elsewhere it is not safe."""


def cores() -> int:
    """How many CPU cores this process may keep busy."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, ceil(quota / period))
    return count


@contextmanager
def forked(work: Callable[[int], T], items: Sequence[int], count: int) -> Iterator[Iterator[T]]:
    """Gives the results in order, up to the first that a worker fails to give, for any reason.

    The caller does the rest itself, and so meets any error first hand. No worker outlives this.
    """
    pipes: list[IO[bytes]] = []

    def results() -> Iterator[T]:
        with suppress(EOFError, pickle.UnpicklingError):
            for index in range(len(items) if len(pipes) == count else 0):
                yield pickle.load(pipes[index % count])

    with ExitStack() as stack:
        with suppress(OSError), _ready_to_fork():  # there may be no memory or process to spare
            for number in range(count):
                reading, writing = os.pipe()
                pipe = stack.enter_context(os.fdopen(reading, "rb"))
                with os.fdopen(writing, "wb") as output:
                    if not (pid := os.fork()):
                        _serve(work, items[number::count], output, [*pipes, pipe])
                stack.callback(_end, pid)
                pipes.append(pipe)
        yield results()


@contextmanager
def _ready_to_fork() -> Iterator[None]:
    """Workers keep what is set here. They get no Ctrl-C, since their parent ends them."""
    with ExitStack() as stack, warnings.catch_warnings():
        # About threads, such as CUDA's and Gloo's, whose locks a worker never takes.
        warnings.filterwarnings("ignore", ".*fork")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        name = "TOKENIZERS_PARALLELISM"  # its pool of threads does not survive a fork
        if name in os.environ:
            stack.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            stack.callback(os.environ.pop, name)
        os.environ[name] = "false"
        yield


def _serve(
    work: Callable[[int], Any], items: Sequence[int], output: IO[bytes], inherited: list[IO[bytes]]
) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may hold CUDA tensors, which only it can free
        if torch := sys.modules.get("torch"):  # whose threads do not survive a fork
            torch.set_num_threads(1)
        for pipe in inherited:  # so that a write fails once the parent has been killed
            pipe.close()
        for item in items:
            output.write(pickle.dumps(work(item)))
            output.flush()
    finally:
        os._exit(0)


def _end(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
