"""Rows that come through Arrow: Parquet files, the Hub and `datasets` objects."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from graftwork.errors import DataError


class ArrowRow(dict[str, Any]):
    """Columns in whose nested objects a null may be only a key that some other row has."""


def without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def read_parquet(file: IO[bytes]) -> Iterator[ArrowRow]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(256):
        yield from map(ArrowRow, batch.to_pylist())


def is_saved_dataset(path: Path) -> bool:
    saved = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return saved or (path / "dataset_dict.json").is_file()


def load_dataset(name: str, config: str | None, split: str | None, streaming: bool) -> Any:
    """A Hub dataset, or a folder that `save_to_disk` wrote."""
    import datasets

    path = Path(name).expanduser()
    try:
        if is_saved_dataset(path):
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(name, config, split=split or "train", streaming=streaming)
    except Exception as error:  # the Hub client, and every builder's own code
        raise DataError(
            f'"{name}" is not a file or folder here, and cannot be loaded as a dataset: {error}\n'
            "Check the path, or the Hub id with its dataset_config and dataset_split."
        ) from error


def read_dataset(dataset: Any) -> Iterable[Mapping[str, Any]]:
    """A `datasets` object's rows as plain values, whatever format it is set to."""
    # JSON-typed columns keep each row's own keys, and generators never pass through Arrow.
    features = dataset.features
    keeps_keys = features is None or "Json(" in repr(features)
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    return map(
        dict if keeps_keys else ArrowRow, dataset if is_transformed else dataset.with_format(None)
    )
