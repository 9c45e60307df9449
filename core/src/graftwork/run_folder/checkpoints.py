"""The `checkpoint-N` folders of a run. Each appears whole, by one rename, or not at all."""

import json
import shlex
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from graftwork.api.errors import DamagedError, OptionError
from graftwork.processes.group import Processes
from graftwork.run_folder import codec
from graftwork.run_folder.files import DRAFT, flush, new_draft, numbered, writing
from graftwork.run_folder.folder import METRICS, Folder
from graftwork.run_folder.manifest import read_manifest, verify, write_manifest

_ALONE = Processes()


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, in order."""
    return numbered(folder, "checkpoint")


def damage_remedy(path: Path) -> str:
    return f"Restore it from a copy, or continue without that checkpoint: {_set_aside(path)}"


def verify_state(path: Path, processes: Processes, *, other_models: bool) -> None:
    """What `read_state` reads. The `other_models` than the policy share the optimiser's files."""
    prefixes = ("state.", "training") if other_models else ("state.",)
    verify(path, damage_remedy(path), processes, lambda name: name.startswith(prefixes))


def last_checkpoint(folder: Path, processes: Processes = _ALONE) -> Path | None:
    """Verified, by all the `processes` together."""
    found = processes.on_main(lambda: list(checkpoints_in(folder).values()))
    if not found:
        return None
    verify(found[-1], _without(found[-1]), processes)
    return found[-1]


def _set_aside(path: Path) -> str:
    return shlex.join(["mv", str(path), str(path.with_name(f"damaged-{path.name}"))])


def _without(last: Path) -> str:
    earlier = [path for path in checkpoints_in(last.parent).values() if path != last]
    action = f"continue from {earlier[-1]}" if earlier else "start over, as there is no earlier one"
    return (
        f"Restore it from a copy. Or, to {action}, run this and then resume again:\n"
        f"  {_set_aside(last)}"
    )


def read_state(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        content = json.loads((path / "state.json").read_bytes())
        state = dict(codec.decode(content, load_file(path / "state.safetensors"), device))
        if samples := state["feed"].pop("samples", None):  # where format 1 has them
            state["plugins"]["graftwork.samples"] = {"entries": samples[1]}
        return state
    except (ValueError, KeyError, TypeError) as error:  # in a checkpoint without checksums
        raise DamagedError(
            f"{path / 'state.json'} is damaged ({error!r}).\n{_without(path)}"
        ) from error


@attrs.frozen
class Checkpoints:
    folder: Folder
    limit: int | None

    def save(
        self, step: int, write: Callable[[Path], Any], state: Mapping[str, Any], *, keep: bool
    ) -> Path:
        """`write` adds the learner's files. Without `keep`, `prune` may delete it."""
        root, processes = self.folder.path, self.folder.processes
        path, draft = root / f"checkpoint-{step}", root / DRAFT

        def begin() -> None:
            with writing(root):
                new_draft(root)

        def write_state() -> None:
            tensors: dict[str, Tensor] = {}
            text = json.dumps(codec.encode(dict(state), tensors))
            with writing(root):
                (draft / "state.json").write_text(text, encoding="utf-8")
                save_file(tensors, draft / "state.safetensors")
                for name in ("run.json", METRICS):
                    shutil.copyfile(root / name, draft / name)
                flush(*draft.rglob("*"))

        def commit() -> None:
            with writing(root):
                flush(draft)
                draft.rename(path)
                flush(root)

        processes.on_main(begin)
        updates = write(draft)
        processes.on_main(write_state)
        write_manifest(draft, {"step": step, "keep": keep, "updates": updates}, processes)
        processes.on_main(commit)
        return path

    def discard_draft(self) -> None:
        draft = self.folder.path / DRAFT
        self.folder.processes.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))

    def prune(self, best: int | None) -> None:
        """Only once the latest is known to be of use: it may push out all the others."""

        def prune() -> None:
            found = checkpoints_in(self.folder.path)
            latest = max(found, default=None)
            kept = [step for step, path in found.items() if step == latest or _is_kept(path)]
            for step in found.keys() - {*kept[-(self.limit or len(kept)) :], best}:
                with writing(self.folder.path):
                    # Renamed first, so that no half-deleted folder looks like a checkpoint.
                    found[step].rename(new_draft(self.folder.path) / "old")
                    shutil.rmtree(self.folder.path / DRAFT)

        self.folder.processes.on_main(prune)


def _is_kept(path: Path) -> bool:
    try:
        return bool(read_manifest(path)["keep"])
    except OptionError:  # an old checkpoint's damage need not stop the run
        return True
