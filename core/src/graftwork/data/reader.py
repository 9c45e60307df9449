"""Puts a source's rows through the row parser, and says what becomes of each."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from graftwork.api.errors import DataError, DropRow
from graftwork.api.formats import RowFormat, RowUse
from graftwork.api.records import Row
from graftwork.data import arrow, duplicates, findings
from graftwork.data.columns import (
    CONTEXTS,
    KNOWN,
    SHAPING,
    STRUCTURED,
    Renamed,
    fold,
    locate,
    rename,
    set_aside_by,
)
from graftwork.data.dataset import Parser
from graftwork.data.findings import SHARED_PROMPT, Findings, Form
from graftwork.data.limits import MAX_CHARACTERS, TOO_LARGE, check_size
from graftwork.data.media import Placeholders
from graftwork.data.messages import ImageError, kind
from graftwork.data.report import measure
from graftwork.data.sources import Source
from graftwork.data.store import Packed, pack
from graftwork.registry.manager import blame

_MEDIA = re.compile(
    r"(chosen_|rejected_)?(image|img|video|audio)s?(_(url|path|file|bytes|base64)s?|_?\d+)?"
    r"|pixel_values|multi_modal_(data|inputs)"
)
_IMAGES = ("image", "images")
_NOT_BESIDE_TEXT = (
    *("prompt", "instruction", "question", "completion", "completions"),
    *("output", "response", "answer", "chosen", "rejected", "replies"),
)
_SAVED_COMPLETION = ("format_version", "task", "place", "passed", "columns")
"""The columns that every line of `save_completions` has."""


class Kept(NamedTuple):
    place: str
    rows: list[Packed]
    found: Findings
    measures: tuple[int, int]
    keys: tuple[int, int]
    """For finding duplicates."""
    has_two_sequences: bool
    unused: list[str]


class Dropped(NamedTuple):
    place: str
    reason: str
    needs: int | None
    has_images: bool


Outcome = Kept | Dropped | str
"""What becomes of one row of a source. A text says where a bad row is, and what is wrong."""


class RowReader:
    """Reads one source, without the files that are named for one of the `held_out_splits`.

    With `converts` false, columns are only renamed.
    """

    def __init__(
        self,
        source: Source,
        use: RowUse,
        parser: Parser,
        media: Placeholders,
        *,
        formats: tuple[RowFormat, ...],
        held_out_splits: Collection[str],
        converts: bool,
        skip_bad_rows: bool,
        keeps_originals: bool,
        defaults_version: int,
    ) -> None:
        switches = (converts, skip_bad_rows, keeps_originals)
        self.settings = (source.columns, use, formats, switches, defaults_version)
        """All that `parse` depends on, besides the parser. It is part of the cache's key."""
        self._source, self._use, self._converts = source, use, converts
        self._parser, self._skips, self._version = parser, skip_bad_rows, defaults_version
        self._keeps_originals, self._held_out_splits = keeps_originals, held_out_splits
        self._formats = formats if converts else ()
        self._mapped = {target: path for target, path in source.columns.items() if path}
        self._blanked = {fold(target) for target, path in source.columns.items() if not path}
        self._aside = set_aside_by(source.columns) | self._blanked
        self._media, self.reads_images = media, media.processor is not None
        self._last_task: Any = None

    @property
    def remembers_rows(self) -> bool:
        """Whether what becomes of the next row may depend on those before it."""
        return self._last_task is not None

    def parse(self, place: str, value: Any) -> Outcome:
        try:
            with findings.collect() as found:
                columns = self._columns(place, value)
                original = pack(Row(columns, place)) if self._keeps_originals else None
                rows = self._parser(Row(columns, place))
            if not rows:
                raise DropRow("the algorithm's row parser returned nothing for it")
            self._check_raw_text(columns, found)
        except DropRow as drop:
            return Dropped(place, drop.reason, drop.needs, found.has_images)
        except DataError as error:
            error = self._media.completed(error) if isinstance(error, ImageError) else error
            if not self._skips:
                remedy = "Or set skip_bad_rows, to leave such rows out and list them."
                raise DataError(f"{place}: {error}\n{remedy}") from None
            return f"{place}: {str(error).splitlines()[0]}"
        if found.has_images:
            images = {m for row in rows for s in row.sequences for m in s.media.values()}
            found.image_sizes = [media.size for media in images]
        keys = duplicates.keys_of(rows, is_labelled=found.labels == "column")
        has_two = [len(row.sequences) for row in rows] == [2]
        packed = [pack(rows[0])._replace(original=original), *map(pack, rows[1:])]
        return Kept(place, packed, found, measure(rows), keys, has_two, self._unused(value, found))

    def values(self, remark: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
        """Each row's place, and its value or the `DataError` that stands for it."""
        needed = {name for form in self._formats for name in form.needs}
        lists = [(f, f.splits) for f in self._formats if f.splits and not self._is_mapped(f.splits)]
        for place, value in self._source.read(remark, self._version, self._held_out_splits, needed):
            for form, name in lists if isinstance(value, Mapping) else ():
                has_several = isinstance(value.get(name), list) and len(value[name]) > 1
                if has_several and form.suits({n for n in value if _is_filled(value[n])}):
                    yield from _split(place, value, name)
                    break
            else:
                yield place, value

    def _is_mapped(self, name: str) -> bool:
        """Whether `columns` says what to do with this column."""
        paths = self._mapped.values()
        return fold(name) in self._blanked or any(locate({fold(name): 0}, p) for p in paths)

    def _columns(self, place: str, value: Any) -> Renamed:
        if isinstance(value, DataError):
            raise value
        if not isinstance(value, Mapping):
            raise DataError(
                f'the row is {kind(value)}.\nGive an object, such as {{"text": "..."}}.'
            )
        reads_images = self._converts and self.reads_images  # which have a limit of their own
        check_size(value, counts_bytes=self._version > 1 and not reads_images)
        columns = rename(value, self._source.columns)
        is_arrow = isinstance(value, arrow.ArrowRow)
        if is_arrow:
            columns.update({n: _without_nulls(v) for n, v in columns.items() if n in STRUCTURED})
        if self._converts:
            self._refuse_media(value)
            if all(name in columns for name in _SAVED_COMPLETION):
                self._read_saved_completion(columns)
            self._convert(columns, place, is_arrow)
            self._read_images(columns, place)
        return columns

    def _refuse_media(self, row: Mapping[Any, Any]) -> None:
        for name, value in row.items():
            if not _holds_media(value, _names_media(str(name))) or self._is_mapped(str(name)):
                continue
            folded = fold(str(name))
            aside = f"To train on the text alone, drop the column with --columns {folded}="
            if re.search("video|audio", folded):
                raise DataError(f'"{name}" holds audio or video, which is not supported.\n{aside}')
            if not self.reads_images:
                problem = self._media.completed(f'"{name}" holds images')
                raise DataError(f"{problem}\n{aside}")
            if folded not in _IMAGES:
                raise DataError(
                    f'"{name}" holds images, which are read only from "image" or "images".\n'
                    f"Set --columns images={folded}, or drop the column with --columns {folded}="
                )

    def _read_images(self, columns: Renamed, place: str) -> None:
        """Put a `Media` in place of each image, under each of its column's names."""
        if (processor := self._media.processor) is None:
            for name in self._mapped.keys() & _IMAGES:
                if _holds_media(dict.get(columns, name), True):
                    raise ImageError(f'"{name}" holds images')
            return
        aside = columns.aside | self._blanked
        shown = {name: value for name, value in columns.items() if name not in aside}
        if read := processor.read_row(shown, _folder_of(place)):
            names = {fold(path): name for name, path in self._mapped.items()} | {n: n for n in read}
            columns.update({n: read[names[fold(n)]] for n in columns if names.get(fold(n)) in read})
            columns.update(read)
            columns.aside -= read.keys()
            findings.current().has_images = True
            findings.current().used_columns |= read.keys() & _IMAGES
        check_size([*{id(value): value for value in columns.values()}.values()])

    def _convert(self, columns: Renamed, place: str, is_arrow: bool) -> None:
        present = {n: v for n, v in columns.items() if n not in self._aside and _is_filled(v)}
        for form in self._formats:
            if not form.suits({*present}):
                continue
            given = {n: present[n] for n in (*form.needs, *form.may_have) if n in present}
            if is_arrow:
                given = {n: v if n in STRUCTURED else _without_nulls(v) for n, v in given.items()}
            with blame(f'{place}: the format "{form.name}"', form.convert, DropRow):
                converted = form.convert(given, self._use)
            if converted is None:
                continue
            # The `columns` option overrides a format.
            decided = (self._aside | self._mapped.keys()) - given.keys()
            if decided & converted.keys() & SHAPING:
                continue
            converted = {name: value for name, value in converted.items() if name not in decided}
            replaced = given.keys() - converted.keys()
            findings.note(f"read as {form.name}")
            findings.current().used_columns |= replaced
            columns.update(converted)
            columns.aside = (columns.aside | replaced) - converted.keys()
            present = {name: v for name, v in present.items() if name not in replaced} | converted

    def _read_saved_completion(self, columns: Renamed) -> None:
        """A line of `save_completions`: its task again, or its completion with a label."""
        line = dict(columns)
        findings.current().used_columns |= line.keys()
        findings.note("read as a saved completion")
        stored = line["columns"] if isinstance(line["columns"], Mapping) else {}
        mapped = {name: line[name] for name in self._mapped}
        if self._use.tasks:
            task = (line["task"], stored.get("prompt", line.get("prompt")), stored)
            if task == self._last_task:
                raise DropRow("it is one more completion of the task before it")
            self._last_task = task
            columns.clear()
            columns.update({n: v for n, v in stored.items() if n != "prompt_ids"})
            columns.update({name: line[name] for name in ("image", "images") if line.get(name)})
            # Beside a rollout's transcript, the task's own prompt is among the columns.
            columns.update({"prompt": stored.get("prompt", line.get("prompt"))} | mapped)
            return
        if line.get("completion") is None:
            raise DropRow("the task failed, so there is no completion")
        if line.get("truncated") and "truncated" not in self._aside:
            raise DropRow("the completion was cut off")
        carried = {n: v for n, v in stored.items() if n not in (*SHAPING, "label", "history")}
        if "passed" not in self._aside:
            if line.get("reward") is None and not line["passed"]:
                raise DropRow("the completion has no score")
            carried["label"] = line["passed"]
        columns.update(carried | {"passed": line["passed"]} | mapped)

    def _check_raw_text(self, columns: Renamed, found: Findings) -> None:
        """Refuse a row that was taken for raw text, if its other columns say that it is not."""
        if not self._converts or found.form is not Form.RAW_TEXT or "text" in self._mapped:
            return
        row = {n: v for n, v in columns.items() if n not in self._blanked and _is_filled(v)}
        text = str(row.get("text"))
        if str(row.get("role")).lower() in ("prompter", "user", "human", "assistant", "gpt"):
            raise DataError(
                f'"text" is one message, from the {row["role"]}, and not a document.\n'
                'Join the messages of each conversation in "messages" (of OASST, use the trees), '
                "or set --columns text=text to train on each as raw text."
            )
        for name in _NOT_BESIDE_TEXT:
            # A text that was put together from the other columns stands for them.
            if name in row and str(row[name]).strip() not in text:
                raise DataError(
                    f'the row has "{name}", which training on "text" alone would leave out.\n'
                    "Map the columns, as in --columns prompt=question completion=text, or set "
                    "--columns text=text to train on it as raw text."
                )

    def _unused(self, row: Mapping[Any, Any], found: Findings) -> list[str]:
        """The source's columns that have a value in this row, and played no part in its tokens."""
        if found.form is Form.CUSTOM:  # such a parser may have read them in any way
            return []
        shaping = {"text"} if found.form is Form.RAW_TEXT else SHAPING.intersection(found.columns)
        used = found.used_columns | shaping
        if SHARED_PROMPT in found.columns:
            used -= {"prompt"}
        elif found.used_columns.isdisjoint(shaping):  # the encoder got a copy, which tracks nothing
            used |= {*KNOWN}
        elif "prompt" in shaping:  # only a context that is text is added to the prompt
            used -= {n for n in CONTEXTS if isinstance(row.get(n), list)}
        names = {fold(name) for name in used if name not in self._mapped} | self._blanked
        paths = [path for target, path in self._mapped.items() if target in used]
        return [
            str(name)
            for name, value in row.items()
            if fold(str(name)) not in names and _is_filled(value)
            if not any(locate({fold(str(name)): 0}, path) for path in paths)
        ]


def _split(place: str, row: Mapping[str, Any], name: str) -> Iterator[tuple[str, Any]]:
    """A copy of the row for each item of its column `name`."""
    repeated = sum(len(value) for value in row.values() if isinstance(value, str))
    if len(row[name]) * repeated > MAX_CHARACTERS:
        yield place, DataError(TOO_LARGE)
        return
    copy = type(row) if isinstance(row, arrow.ArrowRow) else dict
    for number, item in enumerate(row[name], 1):
        yield f'{place}, item {number} of "{name}"', copy({**row, name: [item]})


def _folder_of(place: str) -> Path:
    """That of the row's file, with which its place begins; else the working directory."""
    names = (place[: comma.start()] for comma in re.finditer(", ", place))
    return Path(next(filter(os.path.isfile, names), "")).parent


def _without_nulls(value: Any) -> Any:
    cleaned = arrow.without_nulls(value)
    if cleaned != value:
        findings.note("null keys in nested objects are left out, as Arrow adds them")
    return cleaned


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and not (isinstance(value, float) and value != value)


@lru_cache(maxsize=4096)
def _names_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(fold(name)))


def _holds_media(value: Any, is_named_so: bool) -> bool:
    if isinstance(value, str):
        return is_named_so and value.strip() not in ("", "[]", "{}", "null")
    if isinstance(value, list | tuple):
        items = value if is_named_so else value[:1]
        return any(_holds_media(item, is_named_so) for item in items)
    if isinstance(value, Mapping):
        is_file = is_named_so or value.keys() == {"bytes", "path"}  # as `datasets` stores one
        return is_file and any(_holds_media(item, True) for item in value.values())
    if value is None or isinstance(value, bool | int | float):
        return False
    is_decoded = type(value).__module__.startswith(("PIL.", "torchcodec.", "datasets.features._"))
    return is_decoded or (is_named_so and getattr(value, "size", 1) != 0)
