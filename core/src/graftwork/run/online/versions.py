"""A run's folders `weights/version-N`, which samplers load. Each appears whole or not at all."""

import shutil
from pathlib import Path

import numpy as np
import torch

from graftwork.model.hardware import autocast
from graftwork.model.tree import Path as Ids
from graftwork.run.online.schedule import Schedule
from graftwork.run.storage.files import (
    DRAFT,
    flush,
    new_draft,
    numbered,
    read_stamped,
    write_stamped,
    writing,
)
from graftwork.run.storage.keeper import Keeper

WEIGHTS = "weights"
PROBE = "probe.npz"  # servers take every .safetensors file for weights
_STAMP = "version.json"


def versions_in(folder: Path) -> dict[int, Path]:
    return numbered(folder, "version")


def lineage_of(path: Path) -> int:
    return int(read_stamped(path / _STAMP, "Start the trainer again with resume.")["lineage"])


class Publisher:
    """All processes call every method."""

    def __init__(self, folder: Path, keeper: Keeper, schedule: Schedule, probe: Ids | None) -> None:
        """With the ids of a prompt as `probe`, the versions are for another program's sampler."""
        self.folder = folder.absolute() / WEIGHTS
        self._keeper, self._schedule, self._probe = keeper, schedule, probe
        self._processes = keeper.engine.scorer.processes
        self._latest: int | None = None

    def publish(self, version: int, lineage: int) -> Path:
        path, draft = self.folder / f"version-{version}", self.folder / DRAFT
        if version == self._latest:
            return path

        def begin() -> None:
            with writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                self._delete([v for v in versions_in(self.folder) if v >= version])  # of lost steps
                new_draft(self.folder)

        def commit() -> None:
            with writing(self.folder):
                write_stamped(draft / _STAMP, {"version": version, "lineage": lineage})
                flush(*draft.iterdir(), draft)
                draft.rename(path)
                # The step that is about to begin may be in the middle of its round.
                needed = self._schedule.version(version - version % self._schedule.span)
                older = list(versions_in(self.folder))[:-2]
                takes_newest = self._schedule.offset is None and not self._keeper.is_small
                self._delete([v for v in older if v < needed or takes_newest])

        self._processes.on_main(begin)
        self._keeper.publish(draft, portable=self._probe is not None)
        if self._probe is not None:
            self._write_probe(self._probe, draft)
        self._processes.on_main(commit)
        self._latest = version
        return path

    def _write_probe(self, ids: Ids, draft: Path) -> None:
        """The log-prob of every next token at a few places in the prompt, and how far bf16 moves
        them there. Servers mostly use it, and some models lose tenths of a nat to it."""
        scorer = self._keeper.engine.scorer
        lengths = sorted({max(len(ids) * quarter // 4, 1) for quarter in range(1, 5)})
        with self._keeper.engine.gathered() as policy:

            def score(precision: str) -> torch.Tensor:
                with torch.no_grad(), autocast(scorer.device, precision):
                    states = policy.states([ids], scorer.budget)
                    logits = policy.head(
                        states.hidden[states.nodes[0][np.array(lengths) - 1]]
                    ).float()
                return (logits / scorer.temperature).log_softmax(-1).cpu()

            def write() -> None:
                exact = score("fp32")
                noise = (exact.exp() * (score("bf16") - exact).abs().nan_to_num()).sum(-1)
                with writing(self.folder):
                    np.savez(draft / PROBE, ids=ids, lengths=lengths, logprobs=exact, noise=noise)

            self._processes.on_main(write)

    def _delete(self, versions: list[int]) -> None:
        for version in versions:  # renamed first, so that no sampler finds half of one
            gone = self.folder / ".old"
            shutil.rmtree(gone, ignore_errors=True)
            (self.folder / f"version-{version}").rename(gone)
            shutil.rmtree(gone, ignore_errors=True)

    def clear(self) -> None:
        def clear() -> None:
            with writing(self.folder):
                self._delete(list(versions_in(self.folder)))
            if self.folder.is_dir() and not any(self.folder.iterdir()):
                self.folder.rmdir()

        self._processes.on_main(clear)
