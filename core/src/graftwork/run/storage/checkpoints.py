"""The `checkpoint-N` folders of a run. Each appears whole, by one rename, or not at all."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from graftwork.errors import OptionError
from graftwork.run.storage import codec
from graftwork.run.storage.files import (
    DRAFT,
    flush,
    new_draft,
    numbered,
    read_stamped,
    write_stamped,
    writing,
)
from graftwork.run.storage.folder import METRICS, Folder
from graftwork.run.storage.keeper import Keeper

_MANIFEST = "checkpoint.json"
_DAMAGED = "Restore it, or delete that checkpoint to go on from the one before."


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, in order."""
    return numbered(folder, "checkpoint")


def manifest(path: Path) -> dict[str, Any]:
    """What a checkpoint says of itself, once its files are seen to be complete."""
    content = read_stamped(path / _MANIFEST, _DAMAGED)
    for name, size in content["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise OptionError(f"{path / name} is missing or not of its size.\n{_DAMAGED}")
    return content


def last_checkpoint(folder: Path) -> Path | None:
    for path in reversed(checkpoints_in(folder).values()):
        manifest(path)
        return path
    return None


def read_state(path: Path, device: torch.device) -> dict[str, Any]:
    content = json.loads((path / "state.json").read_bytes())
    return dict(codec.decode(content, load_file(path / "state.safetensors"), device))


@attrs.frozen
class Checkpoints:
    folder: Folder
    keeper: Keeper
    limit: int | None

    def save(self, step: int, state: Mapping[str, Any], best: int | None, *, keep: bool) -> Path:
        """Without `keep`, the checkpoint stays only while it is the best or the latest."""
        root, processes = self.folder.path, self.folder.processes
        path, draft = root / f"checkpoint-{step}", root / DRAFT

        def begin() -> None:
            with writing(root):
                new_draft(root)

        def commit() -> None:
            tensors: dict[str, Tensor] = {}
            text = json.dumps(codec.encode(dict(state), tensors))
            with writing(root):
                (draft / "state.json").write_text(text, encoding="utf-8")
                save_file(tensors, draft / "state.safetensors")
                for name in ("run.json", METRICS):
                    shutil.copyfile(root / name, draft / name)
                needed = [draft / METRICS, draft / "state.json", *draft.glob("*.safetensors")]
                files = {file.name: file.stat().st_size for file in sorted(needed)}
                content = {"step": step, "keep": keep, "files": files, "updates": updates}
                write_stamped(draft / _MANIFEST, content)
                flush(*draft.iterdir(), draft)
                draft.rename(path)
                flush(root)

        processes.on_main(begin)
        updates = self.keeper.write(draft)
        processes.on_main(commit)
        self.prune(best)
        return path

    def prune(self, best: int | None) -> None:
        def prune() -> None:
            found = checkpoints_in(self.folder.path)
            kept = [s for s, path in found.items() if s == max(found) or _is_kept(path)]
            for step in found.keys() - {*kept[-(self.limit or len(kept)) :], best}:
                with writing(self.folder.path):
                    # Renamed first, so that no half-deleted folder looks like a checkpoint.
                    found[step].rename(new_draft(self.folder.path) / "old")
                    shutil.rmtree(self.folder.path / DRAFT)

        self.folder.processes.on_main(prune)


def _is_kept(path: Path) -> bool:
    try:
        return bool(read_stamped(path / _MANIFEST, _DAMAGED)["keep"])
    except OptionError:  # an old checkpoint's damage need not stop the run
        return True
