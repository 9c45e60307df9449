"""Column names: the `columns` option, and names that differ only in case or spacing."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from graftwork.data.shapes import CONVERSATIONS
from graftwork.errors import DataError, suggest

# Where a row could be read in several shapes, naming one in `columns` sets the others aside.
_TOKENISED = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
_ANSWERED = (*_TOKENISED, "prompt", "completion", "instruction", "chosen")
_RIVALS = {"prompt": _TOKENISED, "messages": _ANSWERED, "text": (*_ANSWERED, *CONVERSATIONS)}


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """ " Final Answer" -> "final_answer" """
    return "_".join(name.lower().split())


def rename(given: Mapping[Any, Any], mapping: Mapping[str, str]) -> dict[str, Any]:
    """Every column under its own name, its folded name, and any name that `mapping` gives it."""
    own = {str(name): value for name, value in given.items()}
    columns = dict(own)
    for name, value in own.items():
        if fold(name) not in own and columns.setdefault(fold(name), value) is not value:
            raise DataError(f'two columns are named "{fold(name)}" but for case.\nRename one.')
    mapped = {}
    for target, source in mapping.items():
        name = source if source in columns else fold(source)
        if name not in columns:
            raise DataError(
                f'there is no column "{source}" to use as "{target}".{suggest(source, columns)}\n'
                f"The row has {', '.join(own) or 'none'}. Correct `columns`, or the row."
            )
        mapped[target] = columns[name]
    for target in mapped.keys() & _RIVALS.keys():
        columns = {name: value for name, value in columns.items() if name not in _RIVALS[target]}
    return columns | mapped
