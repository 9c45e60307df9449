"""SIGTERM and Ctrl-C, put off until the run can stop without loss."""

import _thread
import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from graftwork.errors import SignalledError
from graftwork.run.watching import notebook
from graftwork.terminal import in_notebook, is_heard, say

T = TypeVar("T")
_deferrals: list[list[int]] = []


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    def call(number: int, _: Any) -> None:
        handler(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, call) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


def leave(number: int) -> NoReturn:
    """End as the signal would have."""
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    raise notebook.Interrupted if in_notebook() else KeyboardInterrupt


def _announce() -> None:
    """From a handler, where print is not safe, nor starting a `threading.Thread`."""
    again = "Interrupting" if notebook.is_watching() else "Ctrl-C"
    text = f"Stopping, with a checkpoint. {again} again stops now."
    if in_notebook():
        _thread.start_new_thread(say, (text,))
    else:
        os.write(2, f"\n{text}\n".encode())


@contextmanager
def deferred(*, announce: bool = True) -> Iterator[list[int]]:
    """Gives the signals so far, and acts on them at the end. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            leave(number)
        if announce and not received and is_heard():
            _announce()
        received.append(number)

    _deferrals.append(received)
    try:
        with handled(note):
            yield received
    finally:
        _deferrals.pop()
    if received:
        leave(received[0])


def interrupt(number: int) -> bool:
    """From any thread, act as the signal would. Says whether a run is there to save itself."""
    for received in _deferrals[-1:]:
        received.append(number)
        return True
    return False


def is_pending() -> bool:
    return bool(_deferrals and _deferrals[-1])


def check() -> None:
    """For a wait that may never end, and that nothing is lost by giving up."""
    if is_pending():
        raise SignalledError(_deferrals[-1][0])


async def interruptible(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=0.1))[0]:
            check()
        return task.result()
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=2)
