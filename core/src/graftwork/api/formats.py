"""Row formats: how a plugin turns another tool's columns into those of one of the core's shapes."""

from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class RowUse:
    """What a dataset's rows are read for."""

    chat: bool
    """Whether text becomes a conversation."""
    tasks: bool
    """Whether a row is only a prompt to sample from."""
    rewards: bool
    """Whether rewards get its columns."""
    note: Callable[[str], None]
    """Tells the user about this row. Equal remarks are counted."""


@attrs.frozen
class RowFormat:
    """What `graftwork_formats` returns."""

    name: str
    """Completes "read as ..." in the report."""
    convert: Callable[[dict[str, Any], RowUse], dict[str, Any] | None]
    """A pure function of the row's columns in `needs` and `may_have`. It gives the columns that
    replace them, or `None` for a row in another format. It may raise `DataError` or `DropRow`."""
    needs: tuple[str, ...] = ()
    """The columns that a row must have. Like the others, in lower case and with `_` for spaces."""
    may_have: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    """The columns that rule a row out."""
    splits: str | None = None
    """A column of `needs`. If it is a list, each item first gets a copy of the row to itself."""

    def suits(self, columns: set[str]) -> bool:
        """Whether a row with values in these columns is offered to `convert`."""
        return columns >= {*self.needs} and columns.isdisjoint(self.unless)
