"""What `dataset` may be, and its rows with their places."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from graftwork.data import arrow, findings
from graftwork.data.columns import fold, rename
from graftwork.data.files import EXTENSIONS, extension, find_files, read_file
from graftwork.data.limits import check_size
from graftwork.data.messages import kind
from graftwork.data.shapes import KNOWN, STRUCTURED
from graftwork.errors import DataError

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@attrs.frozen(kw_only=True)
class Source:
    """One dataset of a run, with its own settings."""

    path: Any
    """A file, folder, pattern, Hub id, `datasets` object, or iterable of dicts."""
    weight: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.gt(0))
    )
    columns: dict[str, str] = attrs.field(factory=dict)
    config: str | None = None
    split: str | None = None
    streaming: bool = False
    encoding: str = "utf-8"
    sample_by: Literal["line", "paragraph", "document"] = "line"

    @property
    def name(self) -> str:
        is_named = isinstance(self.path, str | os.PathLike)
        return os.fspath(self.path) if is_named else f"the {type(self.path).__name__}"

    @property
    def is_hub(self) -> bool:
        if not isinstance(self.path, str) or Path(self.path).exists():
            return False
        is_file = extension(Path(self.path)) in (*EXTENSIONS, ".xlsx", ".xls")
        return bool(_HUB_ID.fullmatch(self.path)) and not is_file

    @property
    def is_stream(self) -> bool:
        """Whether it may never end."""
        given = self.path
        if isinstance(given, Mapping):
            given = given.get(self.split or "train", ())
        return self.streaming or not (isinstance(given, os.PathLike) or hasattr(given, "__len__"))

    def read(self, remark: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
        """Each row's place, and its value or the `DataError` that stands for it."""
        given, split = self.path, self.split
        if not self.is_hub and (self.config is not None or self.streaming):
            raise DataError(
                f"{self.name} is not a Hub id, so dataset_config and dataset_streaming would have "
                "no effect. Leave them out."
            )
        if self.is_hub:
            given, split = arrow.load_dataset(given, self.config, split, self.streaming), None
        elif isinstance(given, str | os.PathLike):
            if not arrow.is_saved_dataset(Path(given).expanduser()):
                yield from self._read_files(remark)
                return
            given = arrow.load_dataset(self.name, None, None, False)

        if isinstance(given, Mapping) and all(hasattr(v, "features") for v in given.values()):
            if (split or "train") not in given:
                raise DataError(
                    f'{self.name} has no split "{split or "train"}".\n'
                    f"Set dataset_split to one of {', '.join(given) or 'its splits'}."
                )
            given = given[split or "train"]
        elif split is not None:
            raise DataError(f'{self.name} has no split "{split}". Leave the split out.')
        if hasattr(given, "features") and hasattr(given, "with_format"):
            given = arrow.read_dataset(given)
        elif (
            isinstance(given, Mapping)
            or hasattr(given, "columns")
            or not isinstance(given, Iterable)
        ):
            raise DataError(
                f"dataset is a {type(given).__name__}.\nGive a path, a Hub id, a `datasets` object "
                'or a list of dicts, such as a data frame\'s to_dict("records").'
            )
        for number, row in enumerate(given, 1):
            yield f"{self.name}, row {number}", row

    def _read_files(self, remark: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
        wanted = {*KNOWN, *map(fold, self.columns.values())}
        for path in find_files(self.name, self.split, lambda text: remark(f"{self.name}: {text}")):
            yield from read_file(
                path,
                encoding=self.encoding,
                sample_by=self.sample_by,
                wanted=wanted,
                remark=lambda text, path=path: remark(f"{path}: {text}"),  # type: ignore[misc]
            )

    def columns_of(self, value: Any) -> dict[str, Any]:
        """The checked and renamed columns of something that `read` gave."""
        if isinstance(value, DataError):
            raise value
        if not isinstance(value, Mapping):
            raise DataError(
                f'the row is {kind(value)}.\nGive an object, such as {{"text": "..."}}.'
            )
        check_size(value)
        columns = rename(value, self.columns)
        if isinstance(value, arrow.ArrowRow):
            for name in columns.keys() & STRUCTURED:
                cleaned = arrow.without_nulls(columns[name])
                if cleaned != columns[name]:
                    findings.note("null keys in nested objects are left out, as Arrow adds them")
                columns[name] = cleaned
        return columns
