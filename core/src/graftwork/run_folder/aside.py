"""Moves what a folder holds out of a run's way, into its `earlier-N`. Nothing is deleted."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from graftwork.processes.group import Processes
from graftwork.run_folder.files import numbered, writing
from graftwork.run_folder.folder import (
    CONFIGS,
    LOSS_STATE,
    METRICS,
    Folder,
    is_model_file,
    locked,
)
from graftwork.run_folder.manifest import MANIFEST
from graftwork.run_folder.requirements import REQUIREMENTS

_RECORDS = (METRICS, REQUIREMENTS, "run.json")
_RUN_FILES = (
    *(*_RECORDS, LOSS_STATE, "samples.json", "report.html", "crash.log"),
    *("trackers.json", "tensorboard", "buffer.sqlite*", "weights", "vllm"),
)
_CHECKPOINTS_AND_WEIGHTS = ("checkpoint-*", "damaged-checkpoint-*", "*.safetensors")


def _move(folder: Path, names: list[str]) -> Path:
    """Move the config first, so that a half-moved model never loads. Move run.json last, so that
    the folder is still seen as a run's if this is interrupted."""
    target = folder / f"earlier-{max(numbered(folder, 'earlier'), default=0) + 1}"
    with writing(folder):
        target.mkdir()
        for name in sorted(names, key=lambda name: (name not in CONFIGS, name == "run.json")):
            if os.path.lexists(folder / name):
                (folder / name).rename(target / name)
    return target


def _model_card(folder: Path) -> list[str]:
    """README.md, if `push_to_hub` wrote it: it then describes this model, even if edited since."""
    with suppress(OSError):
        if b"\nTrained with Graftwork: " in (folder / "README.md").read_bytes():
            return ["README.md"]
    return []


def set_model_aside(folder: Folder) -> Path:
    """Of a finished run that goes on. With a copy of the records, it stays a run's folder."""

    def move() -> Path:
        target = _move(
            folder.path, [*folder.record["files"], LOSS_STATE, *_model_card(folder.path)]
        )
        with writing(target):
            for name in _RECORDS:
                with suppress(FileNotFoundError):
                    shutil.copyfile(folder.path / name, target / name)
        return target

    return folder.processes.on_main(move)


def _run_files(folder: Path) -> list[str]:
    """The user's own files, such as the data, stay where they are."""
    record: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):  # a damaged run is moved too
        record = dict(json.loads((folder / "run.json").read_bytes()))
    named = [*record.get("files", ()), *record.get("stages", ()), *_model_card(folder)]
    patterns = [*_CHECKPOINTS_AND_WEIGHTS, *(_RUN_FILES if (folder / "run.json").exists() else ())]
    return [
        name
        for name in os.listdir(folder)
        if name in (*named, METRICS)
        or is_model_file(name)
        or any(fnmatch(name, pattern) for pattern in patterns)
    ]


def _rename_bases(run: Path, old: Path, new: Path) -> None:
    """An adapter's base may be an earlier stage, whose place the new run's stage will take.

    A checkpoint has checksums and stays as it is. Its base's fingerprint guards it.
    """
    for file in run.rglob("adapter_config.json"):
        with suppress(ValueError, KeyError, TypeError), writing(run):  # its base is elsewhere
            config = json.loads(file.read_bytes())
            base = Path(config["base_model_name_or_path"]).resolve().relative_to(old.resolve())
            if base.name and (run / base).exists() and not (file.parent / MANIFEST).exists():
                config["base_model_name_or_path"] = os.path.abspath(new / base)
                draft = file.with_suffix(".draft")
                draft.write_text(json.dumps(config, indent=2), encoding="utf-8")
                draft.replace(file)


@contextmanager
def run_set_aside(folder: Path, processes: Processes) -> Iterator[Path | None]:
    """Gives its new place. It comes back if the new run fails before it has begun."""

    def move() -> Path | None:
        if not folder.is_dir():
            return None
        with locked(folder):
            if not (names := _run_files(folder)):
                return None
            target = _move(folder, names)
            _rename_bases(target, folder, target)
            return target

    target = processes.on_main(move)
    try:
        yield target
    except BaseException:
        if target and processes.is_main:
            with suppress(Exception), locked(folder):  # which must not hide the first error
                _move_back(target, folder)
        raise


def _move_back(source: Path, folder: Path) -> None:
    names = os.listdir(source)
    if not any(os.path.lexists(folder / name) for name in (*names, "run.json")):
        _rename_bases(source, source, folder)
        for name in sorted(names, key=lambda name: (name in CONFIGS, name != "run.json")):
            (source / name).rename(folder / name)
        source.rmdir()
