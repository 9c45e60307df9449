"""What `dataset` may be, and its rows with their places."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import attrs

from graftwork.api.errors import DataError, suggest
from graftwork.data import arrow
from graftwork.data.columns import KNOWN, TEMPLATE_COLUMNS, fold
from graftwork.data.file_readers import extension, installed_extensions, opened, placed
from graftwork.data.files import DOCUMENTS, find_files
from graftwork.registry import discovery

_LATER_COLUMNS = ("context", "image", "images", *TEMPLATE_COLUMNS)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_HUB_PATH = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


def _is_metric_name(_: Any, __: Any, name: str) -> None:
    if "/" in name or not name.isprintable() or len(name) > 100:
        raise ValueError(f"name must be short, on one line and without a slash: {name!r:.100}")


@attrs.frozen(kw_only=True)
class Source:
    """One dataset of a run, with its own settings."""

    path: Any
    """A file, folder, pattern, Hub id or hf:// path, `datasets` object, or iterable of dicts."""
    name: str = attrs.field(default="", validator=_is_metric_name)
    """What its metrics are logged under."""
    reward_funcs: tuple[Any, ...] = ()
    """They score only its rows, beside those of the run."""
    reward_weights: tuple[float, ...] | None = None
    weight: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.gt(0))
    )
    columns: dict[str, str] = attrs.field(factory=dict)
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    data_files: Any = None
    """Names or patterns in a Hub dataset, or a mapping of splits to them."""
    streaming: bool = False
    encoding: str = "utf-8"
    sample_by: Literal["line", "paragraph", "document"] = "line"

    @property
    def title(self) -> str:
        """For messages."""
        is_named = isinstance(self.path, str | os.PathLike)
        return os.fspath(self.path) if is_named else f"the {type(self.path).__name__}"

    @property
    def is_hub(self) -> bool:
        if not isinstance(self.path, str) or Path(self.path).exists():
            return False
        if self.path.startswith("hf://"):
            return True
        is_file = extension(Path(self.path)) in (*installed_extensions(), ".xlsx", ".xls")
        return bool(_HUB_ID.fullmatch(self.path)) and not is_file

    @property
    def is_stream(self) -> bool:
        """Whether it may never end."""
        given = self.path
        if isinstance(given, Mapping):
            given = given.get(self.split or "train", ())
        return self.streaming or not (isinstance(given, os.PathLike) or hasattr(given, "__len__"))

    def read(
        self,
        remark: Callable[[str], None],
        defaults_version: int,
        held_out_splits: Collection[str],
        format_columns: Collection[str],
    ) -> Iterator[tuple[str, Any]]:
        """Each row's place, and its value or the `DataError` that stands for it."""
        given, split = self.path, self.split
        hub_options = {
            "dataset_config": self.config is not None,
            "dataset_revision": self.revision,
            "dataset_files": self.data_files,
            "dataset_streaming": self.streaming,
        }
        if not self.is_hub and (unused := [name for name, is_set in hub_options.items() if is_set]):
            raise DataError(
                f"{self.title} is not a Hub id, so {unused[0]} would have no effect. Leave it out."
            )
        if self.is_hub:
            name, arguments = _hub_arguments(given, self.revision, self.data_files)
            arguments |= {"split": split or "train", "streaming": self.streaming}
            given, split = _load_dataset(name, self.config, **arguments), None
        elif isinstance(given, str | os.PathLike):
            if not _is_saved_dataset(Path(given).expanduser()):
                yield from self._read_files(
                    remark, defaults_version, held_out_splits, format_columns
                )
                return
            given = _load_dataset(self.title)

        if isinstance(given, Mapping) and all(hasattr(v, "features") for v in given.values()):
            if (split or "train") not in given:
                raise DataError(
                    f'{self.title} has no split "{split or "train"}".\n'
                    f"Set dataset_split to one of {', '.join(given) or 'its splits'}."
                )
            given = given[split or "train"]
        elif split is not None:
            raise DataError(f'{self.title} has no split "{split}". Leave the split out.')
        is_table = isinstance(given, Mapping) or hasattr(given, "columns")
        if hasattr(given, "features") and hasattr(given, "with_format"):
            given = arrow.read_dataset(given, self.title, defaults_version)
        elif is_table or not isinstance(given, Iterable):
            raise DataError(
                f"dataset is a {type(given).__name__}.\nGive a path, a Hub id, a `datasets` object "
                'or a list of dicts, such as a data frame\'s to_dict("records").'
            )
        for number, row in enumerate(given, 1):
            yield f"{self.title}, row {number}", row

    def _read_files(
        self,
        remark: Callable[[str], None],
        defaults_version: int,
        held_out_splits: Collection[str],
        format_columns: Collection[str],
    ) -> Iterator[tuple[str, Any]]:
        wanted = {*_known_columns(self.columns), *format_columns}
        if defaults_version == 1:  # which knew fewer column names, and no held-out files
            wanted = {*KNOWN, *map(fold, self.columns.values())} - {*_LATER_COLUMNS}
            held_out_splits = ()
        paths = find_files(self.title, self.split, remark, held_out_splits)
        installed, load = installed_extensions(), cache(discovery.load)
        for path in paths:
            if extension(path) not in installed:
                raise DataError(
                    f"{path} is not a kind of file that can be read.\n"
                    f"Save it as one of {', '.join(installed)}, gzipped or not, "
                    "or install a reader plugin for its extension."
                )
            read, _ = load("reader", extension(path).removeprefix("."))
            if callable(read) and "sample_by" in inspect.signature(read).parameters:
                read = partial(read, sample_by=self.sample_by)
            elif self.sample_by != "line":
                raise DataError(
                    f"sample_by would have no effect on {path}, which is not a plain-text file. "
                    "Remove it."
                )
            with opened(path, self.encoding, wanted, remark) as file:
                yield from placed(read(file), path, defaults_version)


def _known_columns(columns: Mapping[str, str]) -> set[str]:
    paths = [*map(fold, columns.values())]
    return {*KNOWN, *paths, *(path.partition(".")[0] for path in paths)}


def _is_saved_dataset(path: Path) -> bool:
    saved = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return saved or (path / "dataset_dict.json").is_file()


def _hub_arguments(name: str, revision: str | None, data_files: Any) -> tuple[str, dict[str, Any]]:
    """A Hub id and the arguments of `load_dataset`, from an id or an hf:// path."""
    files = list(data_files) if isinstance(data_files, tuple) else data_files
    arguments = {"revision": revision, "data_files": files}
    if name.startswith("hf://"):
        if not (match := _HUB_PATH.fullmatch(name)):
            raise DataError(
                f"{name} is not the path of a Hub dataset.\n"
                "Write it as hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or PATTERN]."
            )
        path = (match[3] or "").rstrip("/")
        is_folder = not re.search(r"\.([a-zA-Z]+|bz2|lz4|h5|hdf5)$|[*?\[]", path)
        path_key = "data_dir" if is_folder else "data_files"
        for key, value in (("revision", unquote(match[2] or "")), (path_key, path)):
            if value and arguments.get(key):
                raise DataError(
                    f"{name} already includes a {key}, and an option sets it too. Remove one."
                )
            arguments[key] = value or arguments.get(key)
        name = match[1]
    return name, {key: value for key, value in arguments.items() if value}


def _load_dataset(name: str, config: str | None = None, **arguments: Any) -> Any:
    """A Hub dataset, or a folder that `save_to_disk` wrote."""
    import datasets

    path = Path(name).expanduser()
    try:
        if not arguments:
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(name, config, **arguments)
    except Exception as error:  # the Hub client, and every builder's own code
        raise DataError(
            f'"{name}" is not a file or folder here, and cannot be loaded as a dataset: {error}\n'
            "Check the path, or the Hub id with its dataset_config and dataset_split."
        ) from error


def lists_sources(entries: Any, columns: Mapping[str, str], defaults_version: int) -> bool:
    """Whether a list holds datasets, as opposed to rows, which may have a column "path" too."""
    if not isinstance(entries, list | tuple) or not entries:
        return False
    if all(map(is_clearly_source, entries)):
        return True
    unclear = (entry for entry in entries if not is_clearly_source(entry))
    if defaults_version == 1 or not all(isinstance(e, Mapping) and "path" in e for e in unclear):
        return False
    # Each has a path and some unknown key, which is a mistake if the paths name datasets.
    sources = [Source(path=e["path"] if isinstance(e, Mapping) else e) for e in entries]
    wanted = _known_columns(columns)
    has_row = any(isinstance(e, Mapping) and wanted & {*map(fold, map(str, e))} for e in entries)
    if has_row and len({source.title for source in sources}) < len(sources):
        return False
    extensions = installed_extensions()
    return all(_names_dataset(source, extensions, may_be_row=has_row) for source in sources)


def is_clearly_source(entry: Any) -> bool:
    if isinstance(entry, Mapping):
        settings = attrs.fields_dict(Source)  # a misspelt one gets its own message
        return "path" in entry and all(suggest(str(key), settings) for key in entry)
    if isinstance(entry, list):
        return bool(entry) and isinstance(entry[0], Mapping) and "role" not in entry[0]
    return isinstance(entry, str | os.PathLike) or hasattr(entry, "features")


def _names_dataset(source: Source, extensions: Collection[str], *, may_be_row: bool) -> bool:
    """If the entry `may_be_row`, its path counts only if it is an existing file of rows."""
    if not isinstance(source.path, str | os.PathLike):
        return is_clearly_source(source.path)
    path = Path(os.path.expanduser(source.title))
    is_readable = extension(path) in extensions
    if may_be_row:
        return is_readable and extension(path) not in DOCUMENTS and os.path.isfile(path)
    is_hub_id = source.title.startswith("hf://") or (
        _HUB_ID.fullmatch(source.title) and not path.suffix
    )
    return is_readable or bool(is_hub_id) or "*" in source.title or os.path.isdir(path)
