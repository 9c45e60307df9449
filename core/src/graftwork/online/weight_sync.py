"""How the trainer's newest weights reach a sampler: in place, or as `weights/version-N`."""

import asyncio
import gc
import shutil
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol
from zlib import crc32

import attrs
import torch

from graftwork.config.schedule import RolloutSchedule
from graftwork.learner.protocol import Learner
from graftwork.processes.event_loop import run_watched
from graftwork.run_folder import files
from graftwork.sampling.samplers import PluginSampler, Sampler

WEIGHTS = "weights"
_STAMP = "version.json"


def versions_in(folder: Path) -> dict[int, Path]:
    return files.numbered(folder, "version")


def lineage_of(path: Path) -> int:
    return int(files.read_stamped(path / _STAMP, "Restart the trainer with --resume.")["lineage"])


class Publisher:
    """Writes the folders that samplers load. Each appears whole or not at all."""

    def __init__(
        self,
        folder: Path,
        learner: Learner,
        schedule: RolloutSchedule,
        probe: tuple[int, ...] | None,
    ) -> None:
        """With the ids of a prompt as `probe`, the versions are for another program's sampler."""
        self.folder = folder.absolute() / WEIGHTS
        self.lineage = 0
        """A hash of the losses and gradient norms so far. A step that a resumed run takes again has
        the same version number, but has this too only if it gave the same weights."""
        self._learner, self._schedule, self._probe = learner, schedule, probe
        self._latest: int | None = None

    def extend_lineage(self, loss: float, gradient_norm: float) -> None:
        self.lineage = crc32(f"{self.lineage} {loss} {gradient_norm}".encode())

    def publish(self, version: int) -> Path:
        path, draft = self.folder / f"version-{version}", self.folder / files.DRAFT
        if version == self._latest:
            return path

        def begin() -> None:
            with files.writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                self._delete([v for v in versions_in(self.folder) if v >= version])  # of lost steps
                files.new_draft(self.folder)

        def commit() -> None:
            with files.writing(self.folder):
                files.write_stamped(draft / _STAMP, {"version": version, "lineage": self.lineage})
                files.flush(*draft.iterdir(), draft)
                draft.rename(path)
                # The step that is about to begin may be in the middle of its round.
                needed = self._schedule.version(version - version % self._schedule.round_steps)
                older = list(versions_in(self.folder))[:-2]
                takes_newest = self._schedule.offset is None and not self._learner.is_adapter
                self._delete([v for v in older if v < needed or takes_newest])

        self._learner.processes.on_main(begin)
        self._learner.publish(draft, self._probe)
        self._learner.processes.on_main(commit)
        self._latest = version
        return path

    def _delete(self, versions: list[int]) -> None:
        for version in versions:  # renamed first, so that no sampler finds half of one
            gone = self.folder / ".old"
            shutil.rmtree(gone, ignore_errors=True)
            (self.folder / f"version-{version}").rename(gone)
            shutil.rmtree(gone, ignore_errors=True)

    def clear(self) -> None:
        def clear() -> None:
            with files.writing(self.folder):
                self._delete(list(versions_in(self.folder)))
            if self.folder.is_dir() and not any(self.folder.iterdir()):
                self.folder.rmdir()

        self._learner.processes.on_main(clear)


class SamplerWeights(Protocol):
    """Gives an explorer in the trainer's processes a sampler with some version of the policy."""

    @property
    def ranks(self) -> int:
        """How many of the processes sample."""

    def sampler(self, version: int) -> AbstractContextManager[Sampler]: ...


@attrs.frozen
class SharedWeights:
    """The learner samples from the weights that it trains."""

    learner: Learner

    @property
    def ranks(self) -> int:
        return self.learner.processes.count

    def sampler(self, version: int) -> AbstractContextManager[Sampler]:
        return self.learner.sampler(version)


@attrs.frozen
class PublishedWeights:
    """A plugin's sampler loads them."""

    learner: Learner
    publisher: Publisher
    server: PluginSampler
    runner: asyncio.Runner
    shares_device: bool

    @property
    def ranks(self) -> int:
        """Each has a sampler on its own device, or else the main one talks to a server."""
        return self.learner.processes.count if self.shares_device else 1

    @contextmanager
    def sampler(self, version: int) -> Iterator[Sampler]:
        path, server = self.publisher.publish(version), self.server
        if self.shares_device and self.learner.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()  # or another process cannot have the last step's memory
        self._call(server.wake if server.version == version else lambda: server.load(path, version))
        yield server
        self._call(server.sleep)

    def _call(self, method: Callable[[], Coroutine[Any, Any, None]]) -> None:
        processes = self.learner.processes

        def call() -> None:
            if processes.rank < self.ranks:
                run_watched(self.runner, method(), processes.raise_in_others)

        processes.on_all(call)
