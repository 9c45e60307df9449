"""SIGTERM and Ctrl-C, put off until the run can stop without loss."""

import _thread
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import attrs

from graftwork.api.errors import SignalledError
from graftwork.terminal import notebook
from graftwork.terminal.messages import in_notebook, is_heard, say

_STOPS = (signal.SIGINT, signal.SIGTERM)


@attrs.define
class _Deferral:
    wakeup: socket.socket
    """Has the number of each signal at once. A handler runs only when the main thread is free."""
    received: list[int] = attrs.field(factory=list)
    is_abandonable: bool = False


_deferrals: list[_Deferral] = []


@contextmanager
def handled(handler: Callable[[int], None], numbers: Iterable[int] = _STOPS) -> Iterator[None]:
    """Does nothing in any thread but the main one, since only that can handle signals."""
    with ExitStack() as stack:
        for number in numbers if in_main_thread() else ():
            previous = signal.signal(number, lambda received, _: handler(received))
            stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def exit_as_signalled(number: int) -> NoReturn:
    """End as the signal would have."""
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    raise notebook.Interrupted if in_notebook() else KeyboardInterrupt


def _announce() -> None:
    """From a handler, where print is not safe, nor starting a `threading.Thread`."""
    again = "Interrupting" if notebook.is_watching() else "Ctrl-C"
    text = f"Stopping and saving a checkpoint. {again} again abandons the current step."
    if in_notebook():
        _thread.start_new_thread(say, (text,))
    else:
        os.write(2, f"\n{text}\n".encode())


@contextmanager
def deferred(*, announce: bool = True) -> Iterator[list[int]]:
    """Gives the signals so far, and acts on them at the end.

    A second Ctrl-C acts at once in what is `abandonable`, and a third one anywhere.
    """
    handled_so_far: list[int] = []

    def note(number: int) -> None:
        if announce and not handled_so_far and is_heard():
            _announce()
        handled_so_far.append(number)
        deferral.received.append(number)
        allowed = 1 if deferral.is_abandonable else 2
        if number == signal.SIGINT and handled_so_far.count(number) > allowed:
            exit_as_signalled(number)

    reader, writer = socket.socketpair()
    with reader, writer, ExitStack() as stack:
        reader.setblocking(False)
        writer.setblocking(False)
        if in_main_thread():
            previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, previous)
        _deferrals.append(deferral := _Deferral(reader))
        stack.callback(_deferrals.pop)
        with handled(note):
            yield deferral.received
    if deferral.received:
        exit_as_signalled(deferral.received[0])


@contextmanager
def abandonable() -> Iterator[None]:
    """Surrounds work that can be given up at any moment without harm to the finished steps."""
    for deferral in (current := _deferrals[-1:]):
        deferral.is_abandonable = True
    try:
        yield
    finally:
        for deferral in current:
            deferral.is_abandonable = False


@contextmanager
def spread(path: Path) -> Iterator[None]:
    """Pass a signal to the run's other processes by a file, which reaches one that is stuck too."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(1):
            with suppress(OSError, ValueError):
                if (number := pending()) is None:
                    interrupt(int(path.read_text()))
                else:
                    path.write_text(str(int(number)))
                return

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        with suppress(OSError):
            path.unlink()


def interrupt(number: int) -> bool:
    """From any thread, act as the signal would. Says whether a run is there to save itself."""
    if not _deferrals:
        return False
    _deferrals[-1].received.append(number)
    return True


def pending() -> int | None:
    """The first signal that has been put off. Any thread may ask."""
    if not (current := _deferrals[-1:]):
        return None
    with suppress(OSError):
        current[0].received.extend(n for n in current[0].wakeup.recv(4096) if n in _STOPS)
    return next(iter(current[0].received), None)


def is_pending() -> bool:
    return pending() is not None


def check() -> None:
    """For a wait that may never end, and that nothing is lost by giving up."""
    if (number := pending()) is not None:
        raise SignalledError(number)


# A reward may fork a worker and terminate it. That must end the worker, and not stop the run.
_masks: dict[int, Any] = {}


def _before_fork() -> None:
    if _deferrals:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)


def _after_fork() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_forked_child() -> None:
    if _deferrals:
        _deferrals.clear()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the whole group
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
    )
