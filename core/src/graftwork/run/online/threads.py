"""Threads for what would block an explorer's event loop: the buffer, and sync rewards."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

from graftwork.model.copies import replaced

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """A daemon thread: a pool's would keep a failed run alive until a stuck call returned."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)


@contextmanager
def signals_refused() -> Iterator[threading.Event]:
    """Gives an event that is set once another thread than the main one sets a signal's handler.

    Python refuses that, and a reward that catches the refusal would score every answer as wrong.
    """
    refused, original = threading.Event(), signal.signal

    def watched(number: int, handler: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            refused.set()
        return original(number, handler)

    with replaced(vars(signal), "signal", watched):
        yield refused
