"""Gives up on sampling and rewarding when a signal comes, or when a reward is overdue.

Sync rewards run in the run's own thread, where they can use signals. So a second thread watches,
and tries three things in turn: it has the event loop cancel its work; it raises an exception in
the run's thread; and, if that is swallowed or the thread is blocked in C, it saves the run itself
and ends the process.
"""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from graftwork.api.errors import SignalledError, TrainingError
from graftwork.processes import calls, signals
from graftwork.terminal.messages import in_notebook, say

T = TypeVar("T")
Rescue = Callable[[TrainingError], None]
GRACE = 5.0
"""Seconds for which the run's thread may come back, before the run is saved without it."""
_TICK = 0.05
_PAUSE = 1.0
"""Seconds for an event loop to notice by itself, and for a function to clean up."""
_POKE = getattr(signal, "SIGURG", None)  # ignored by default, and no scheduler or reward uses it
_rescues: list[Rescue] = []


class _Interruption(BaseException):
    """Not an `Exception`, which rewards often catch."""


@contextmanager
def last_resort(rescue: Rescue) -> Iterator[None]:
    """`rescue` is called in the watchdog's thread, in place of the stuck one."""
    _rescues.append(rescue)
    try:
        yield
    finally:
        _rescues.remove(rescue)


class Watchdog:
    """For one piece of work. `share` tells the other processes, if the thread cannot."""

    def __init__(self, share: Rescue = lambda error: None) -> None:
        self._share, self._thread = share, threading.current_thread()
        self._poke = _POKE if signals.in_main_thread() else None
        self._start, self._other_threads = time.monotonic(), threading.enumerate()
        self._error: TrainingError | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_interruptible = False
        self._interrupted: tuple[object, float] = None, -_PAUSE
        """In which task, and when."""
        self._is_over, self._lock = threading.Event(), threading.Lock()

    def run(self, work: Callable[[], T]) -> T:
        """Raises if it gave up, whatever `work` then made of being interrupted."""
        signals.check()
        pokes = [self._poke] if self._poke else []
        with signals.handled(self._on_poke, pokes), _gil_release_timer() as postpone_timer:
            threading.Thread(target=self._watch, args=[postpone_timer], daemon=True).start()
            try:
                try:
                    self._is_interruptible = True
                    result = work()
                finally:
                    self._is_interruptible = False
                    self._stand_down()
            except (Exception, _Interruption):
                self._stand_down()
                if self._error is None:
                    raise
        if self._error is not None:
            _exit_despite_threads(self._error, self._other_threads)
            raise self._error
        return result

    async def awaiting(self, work: Coroutine[Any, Any, T]) -> T:
        """For what `run`'s work runs on an event loop."""
        self._loop = loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_TICK))[0]:
                if self._error is not None:
                    self._is_interruptible = False
                    raise self._error
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task], timeout=2)
            self._loop = loop if self._error else None

    def _stand_down(self) -> None:
        self._is_over.set()
        with self._lock:  # waits for a rescue, if one has begun
            pass

    def _on_poke(self, number: int) -> None:
        if self._is_interruptible:
            raise _Interruption

    def _watch(self, postpone_timer: Callable[[], None]) -> None:
        since = 0.0
        while not self._is_over.wait(_TICK):
            with self._lock:
                if self._is_over.is_set():
                    return
                if self._error is None:
                    self._error, since = self._reason_to_give_up(), time.monotonic()
                if self._error is None:
                    postpone_timer()
                    continue
                waited = time.monotonic() - since
                if waited > GRACE:
                    self._take_over(self._error)
                    return
                if self._is_interruptible and (self._loop is None or waited > _PAUSE):
                    self._interrupt()

    def _reason_to_give_up(self) -> TrainingError | None:
        number, running = signals.pending(), calls.active(self._start)
        overdue = [call for call in running if call.is_overdue]
        if number is None and not overdue:
            return None
        places = calls.places(self._loop)
        where = f" Still running: {'; '.join(places)}." if places else ""
        if number is not None:
            if culprits := dict.fromkeys(call.culprit for call in running):
                named = " ".join(f"{culprit} has not returned." for culprit in culprits)
                say(named + where, always=True)
            return SignalledError(number)
        return TrainingError(
            f"{overdue[0].culprit} has not returned in {overdue[0].limit:g} seconds.{where}\nAdd a "
            "timeout to the call that hangs, or raise reward_timeout. Then rerun with --resume."
        )

    def _interrupt(self) -> None:
        """Each task that blocks the loop in turn; the same one only after a pause."""
        task, now = self._loop and asyncio.current_task(self._loop), time.monotonic()
        if task is self._interrupted[0] and now - self._interrupted[1] < _PAUSE:
            return
        self._interrupted = task, now
        if self._loop is not None:
            self._loop.set_exception_handler(_report_unless_interrupted)
        if self._poke:  # which ends a blocking system call too
            signal.pthread_kill(self._thread.ident or 0, self._poke)
        else:
            thread, kind = ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Interruption)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, kind)

    def _take_over(self, error: TrainingError) -> None:
        try:
            self._share(error)
            for rescue in _rescues[-1:]:
                rescue(error)
        finally:
            if not isinstance(error, SignalledError):
                say(f"Error: {error}", always=True)
            if in_notebook():  # whose kernel holds more than this run
                say("It cannot be interrupted. Restart the kernel.")
            else:
                say("It cannot be interrupted, so the process ends here.", always=True)
                _exit(error)


def _report_unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), _Interruption):
        loop.default_exception_handler(context)


def _exit(error: TrainingError) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(128 + error.number if isinstance(error, SignalledError) else 1)


def _exit_despite_threads(error: TrainingError, others: list[threading.Thread]) -> None:
    """At its exit, Python would wait for ever for a thread in which the work is stuck."""
    threads = [
        thread
        for thread in threading.enumerate()
        if not thread.daemon
        and (thread not in others or thread.name.startswith(("asyncio", "ThreadPool")))
    ]
    if not threads:
        return
    is_exiting, cause = threading.Event(), type(error)(*error.args)  # without its frames

    def wait() -> None:
        is_exiting.wait()
        time.sleep(GRACE)
        if any(thread.is_alive() for thread in threads):
            _exit(cause)

    threading.Thread(target=wait, daemon=True).start()
    # The hooks of `atexit` run only after the threads have been joined.
    threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]


_STARVED = 1.0
_EVERY = 0.02
"""Both in seconds of CPU time. The timer of real time is left to rewards."""


@contextmanager
def _gil_release_timer() -> Iterator[Callable[[], None]]:
    """Lets the watchdog's thread run beside C code that keeps the GIL in the main thread.

    A regular expression that backtracks, or a huge power, never releases the GIL. But both run
    signal handlers, and other threads get their turn in any Python function, even an empty one.
    This gives a function for the thread to call often. While it does, no signal is sent.

    That thread must have stopped calling it before the end.
    """
    if not signals.in_main_thread() or not hasattr(signal, "SIGVTALRM"):
        yield lambda: None
        return

    def postpone() -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, _STARVED, _EVERY)

    # It stays: by default, a last signal that is still on its way would end the process.
    previous = signal.signal(signal.SIGVTALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGVTALRM, False)
    postpone()
    try:
        yield postpone
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if callable(previous):
            signal.signal(signal.SIGVTALRM, previous)
