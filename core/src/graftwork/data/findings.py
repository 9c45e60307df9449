"""Collects what was noticed about one row while it was read and encoded (see `report.py`)."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs


@attrs.define
class Findings:
    shape: str = "custom"
    notes: dict[str, None] = attrs.field(factory=dict)
    cut_tokens: int = 0


_current: ContextVar[Findings | None] = ContextVar("findings", default=None)


@contextmanager
def collect() -> Iterator[Findings]:
    found = Findings()
    token = _current.set(found)
    try:
        yield found
    finally:
        _current.reset(token)


def current() -> Findings:
    """Outside `collect`, as when a hook encodes a row again, findings go nowhere."""
    return _current.get() or Findings()


def note(remark: str) -> None:
    """Tell the user something about this row. Rows with the same remark are counted together."""
    current().notes[remark] = None
