"""Column names: the `columns` option, and names that differ only in case or spacing."""

from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

from graftwork.data.shapes import CONVERSATIONS, KNOWN, TOKENISED, Renamed
from graftwork.errors import DataError, suggest

# Where a row could be read in several shapes, naming one in `columns` sets the others aside.
_ASKED = ("prompt", "instruction", *CONVERSATIONS)
_RIVALS = {
    "prompt": (*TOKENISED, *_ASKED, "text"),
    "completion": (*TOKENISED, "text"),
    "output": (*TOKENISED, "completion", "text"),
    **dict.fromkeys(_ASKED[1:], (*TOKENISED, *_ASKED, "completion", "text")),
    "text": (*TOKENISED, *_ASKED, "completion", "chosen"),
}


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """`Final Answer` becomes `final_answer`."""
    return "_".join(name.lower().split())


def rename(given: Mapping[Any, Any], mapping: Mapping[str, str]) -> Renamed:
    """Every column under its own name, its folded name, and any name that `mapping` gives it."""
    own = {str(name): value for name, value in given.items()}
    columns = dict(own)
    for name, value in own.items():
        if fold(name) not in own and columns.setdefault(fold(name), value) is not value:
            raise DataError(f'two columns are named "{fold(name)}" but for case.\nRename one.')
    mapped = {}
    for target, source in filter(itemgetter(1), mapping.items()):
        name = source if source in columns else fold(source)
        if name not in columns:
            raise DataError(
                f'there is no column "{source}" to use as "{target}".{suggest(source, columns)}\n'
                f"The row has {', '.join(own) or 'none'}. Correct `columns`, or the row."
            )
        mapped[target] = columns[name]
    renamed = Renamed(columns | mapped)
    for name in renamed.keys() & KNOWN:  # arrays and NumPy scalars, as in a data frame's records
        if hasattr(renamed[name], "tolist"):
            renamed[name] = renamed[name].tolist()
    rivals = {rival for target in mapped for rival in _RIVALS.get(target, ())}
    renamed.aside = (rivals | mapping.keys()) - mapped.keys()
    # In a table of mixed shapes, the cells of the other shapes are blank.
    for names in (
        ("prompt", "completion"),
        ("instruction", "output"),
        ("chosen", "rejected"),
        CONVERSATIONS,
    ):
        if all(renamed.get(name, "") == "" for name in names):
            renamed.aside.update(names)
    return renamed
