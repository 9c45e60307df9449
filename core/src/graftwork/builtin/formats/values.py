"""Takes the objects out of a cell, which may hold them as JSON text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import graftwork as gw


def as_structure(value: Any) -> Any:
    """The list or object that JSON text holds; else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return gw.DataFile.json_decoder.decode(value)
    return value


def object_at(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise gw.DataError(f"{where} is {value!r:.40}.\nGive a JSON object.")
    return value


def objects_at(value: Any, where: str) -> list[Mapping[str, Any]]:
    """A list of objects, or a single one."""
    items = value if isinstance(value, list | tuple) else [value]
    return [object_at(item, f"item {n} of {where}") for n, item in enumerate(items, 1)]
