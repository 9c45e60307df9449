"""checkpoint.json: what a checkpoint holds, and the check that its files are still as written."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from graftwork.api.errors import DamagedError, TrainingError
from graftwork.processes.group import Processes
from graftwork.run_folder.files import read_stamped, write_stamped, writing

MANIFEST = "checkpoint.json"
_FORMAT = 2
"""Format 1 has no checksums, and `read_state` knows how its state differs."""
_ALONE = Processes()
_ONLY_FOR_RESUME = ("training", "state.", "metrics.jsonl")


def write_manifest(folder: Path, fields: Mapping[str, Any], processes: Processes) -> None:
    """Over every file that is in the folder by now."""

    def sizes() -> dict[str, int]:
        with writing(folder):
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}

    def write() -> None:
        if unread := [name for name, value in found.items() if value is None]:
            raise TrainingError(
                f"{folder / unread[0]} was written, and cannot be read back.\n"
                "Check the file system. Earlier checkpoints are intact: rerun with --resume."
            )
        content = {**fields, "files": files, "crc32": found}
        with writing(folder):
            write_stamped(
                folder / MANIFEST, {**content, "own_crc32": _json_checksum(content)}, _FORMAT
            )

    files = processes.on_main(sizes)
    found = _checksums(folder, files, processes)
    processes.on_main(write)


def read_manifest(folder: Path, remedy: str = "") -> dict[str, Any]:
    content = read_stamped(folder / MANIFEST, remedy, _FORMAT)
    del content["format_version"]
    if content.keys() != {"step", "keep", "files", "updates"}:  # which has no checksums
        stated = content.pop("own_crc32", None)
        if stated != _json_checksum(content):
            raise DamagedError(f"{folder / MANIFEST} does not match its checksum.\n{remedy}")
    return content


def check_sizes(
    folder: Path, remedy: str, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, Any]:
    """The manifest, once the `wanted` files are seen to have their sizes. This is quick."""
    content = read_manifest(folder, remedy)
    for name in filter(wanted, content["files"]):
        path = folder / name
        if not path.is_file() or path.stat().st_size != content["files"][name]:
            raise DamagedError(f"{path} is missing or has the wrong size.\n{remedy}")
        if "crc32" not in content and not _parses(path):
            raise DamagedError(f"{path} is damaged: it cannot be parsed.\n{remedy}")
    return content


def verify(
    folder: Path,
    remedy: str,
    processes: Processes = _ALONE,
    wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    """Reads all of the `wanted` files, and raises `DamagedError` if one has changed."""
    expected = processes.on_main(lambda: check_sizes(folder, remedy, wanted)).get("crc32", {})
    for name, value in _checksums(folder, filter(wanted, expected), processes).items():
        if value != expected[name]:
            raise DamagedError(
                f"{folder / name} is damaged: it does not match its checksum.\n{remedy}"
            )


def verify_model(model: object, processes: Processes = _ALONE) -> None:
    """If `model` names a checkpoint, check the files that loading it as a model reads."""
    folder = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    if folder is not None and os.path.isfile(folder / MANIFEST):
        remedy = (
            "Restore it from a copy, or use another checkpoint. If you have changed it on "
            f"purpose, delete {folder / MANIFEST}: the folder is then a plain model."
        )
        verify(folder, remedy, processes, lambda name: not name.startswith(_ONLY_FOR_RESUME))


def _parses(path: Path) -> bool:
    """All that can be asked of a file without a checksum."""
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
        else:
            text = path.read_bytes()
            for part in text.splitlines() if path.suffix == ".jsonl" else [text]:
                json.loads(part)
    except (OSError, ValueError, SafetensorError):
        return False
    return True


_THREADS = 8
_BLOCK = 2**22


def _checksums(folder: Path, names: Iterable[str], processes: Processes) -> dict[str, str | None]:
    """By name; `None` for a file that cannot be read. Each process reads a share, in threads."""
    ordered = sorted(names)
    share = ordered[processes.rank :: processes.count]
    with ThreadPoolExecutor(_THREADS) as pool:  # zlib releases the GIL
        found = dict(
            zip(share, pool.map(_checksum, (folder / name for name in share)), strict=True)
        )
    merged = {name: value for part in processes.gather(found) for name, value in part.items()}
    return {name: merged[name] for name in ordered}


def _json_checksum(content: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def _checksum(path: Path) -> str | None:
    value = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                value = zlib.crc32(block, value)
    except OSError:
        return None
    return f"{value:08x}"
