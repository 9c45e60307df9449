"""Writing that a kill or a power cut cannot leave half done, and the stamp on every format."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from graftwork.api.errors import DamagedError, OptionError, TrainingError

DRAFT = ".draft"
"""The folder, inside a run's, for what is being written or deleted."""


@contextmanager
def writing(
    path: Path, then: str = "Earlier checkpoints are intact: rerun with --resume."
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The tokenizers library raises a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise TrainingError(
            f"Writing to {path} failed: {error}\nCheck its free space and permissions. {then}"
        ) from error


def flush(*paths: Path) -> None:
    for path in paths:
        if path.is_file() or os.name == "posix":
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def numbered(folder: Path, stem: str) -> dict[int, Path]:
    """A folder's `STEM-N`, in the order of N."""
    paths = folder.iterdir() if folder.exists() else ()  # glob would hide a failure to list them
    named = ((re.fullmatch(rf"{stem}-(\d+)", path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def new_draft(folder: Path) -> Path:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
    (folder / DRAFT).mkdir()
    return folder / DRAFT


def write_stamped(path: Path, content: Mapping[str, Any], version: int = 1) -> None:
    draft = path.with_name(f".{path.name}")
    text = json.dumps({**content, "format_version": version}, indent=2)
    draft.write_text(text + "\n", encoding="utf-8")
    flush(draft)
    draft.replace(path)


def read_stamped(path: Path, remedy: str, version: int = 1) -> dict[str, Any]:
    """Refuses a format newer than `version`."""
    try:
        content = dict(json.loads(path.read_bytes()))
        is_newer = content["format_version"] > version
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedError(f"{path} is malformed ({error}).\n{remedy}") from error
    if is_newer:
        raise OptionError(
            f"{path} has format {content['format_version']}, and this release reads up to "
            f"{version}.\nUpgrade graftwork."
        )
    return content
