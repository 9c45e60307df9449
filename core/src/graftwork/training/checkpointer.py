"""When checkpoints are saved. Each has the learner's files, and every other part's `state_dict`."""

import json
import shlex
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs

from graftwork.api.errors import (
    DamagedError,
    GraftworkError,
    PluginError,
)
from graftwork.api.hookspecs import Notify
from graftwork.api.settings import CoreOptions
from graftwork.learner.protocol import Learner
from graftwork.learner.reference_cache import ReferenceCache
from graftwork.registry.manager import Hooks
from graftwork.run_folder import codec
from graftwork.run_folder.checkpoints import Checkpoints, read_state
from graftwork.run_folder.folder import LOSS_STATE, Folder
from graftwork.run_folder.manifest import read_manifest, verify
from graftwork.training.step_source import StepSource

SAVE_AFTER = 1800.0
"""Seconds after which a checkpoint is saved at any step, in case the process crashes."""
SAVE_SHARE = 0.05
"""The most of a run's time that those checkpoints may take."""
_STORED_AS = {"progress": "tally", "source": "feed", "reference_cache": "memory"}
"""The keys in state.json that differ from the names of their parts."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@attrs.define(kw_only=True)
class Checkpointer:
    """All processes call every method."""

    folder: Folder
    learner: Learner
    source: StepSource
    hooks: Hooks
    cache: ReferenceCache | None
    others: Mapping[str, Stateful]
    settings: CoreOptions
    notify: Notify
    size: int
    """About how many bytes a checkpoint takes."""
    saved: int = attrs.field(default=0, init=False)
    """The step of the latest checkpoint."""
    _is_pruned: bool = attrs.field(default=True, init=False)
    _next_save: float = attrs.field(factory=lambda: time.monotonic() + SAVE_AFTER, init=False)

    @property
    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {**self.others, "source": self.source, "plugins": self.hooks}
        return parts if self.cache is None else parts | {"reference_cache": self.cache}

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.settings.save_total_limit)

    def restore(self, path: Path) -> dict[str, float] | None:
        """Gives the metrics of its step, if that has yet to be evaluated."""
        manifest, state = read_manifest(path), read_state(path, self.learner.device)
        self.learner.restore(path, manifest["updates"])
        for name, part in self._parts.items():
            if (own := state.get(_STORED_AS.get(name, name))) is not None:
                part.load_state_dict(own)
        self.saved, self._is_pruned = manifest["step"], False
        return state.get("unevaluated")

    def save(self, step: int, *, keep: bool, **overrides: Any) -> Path:
        """Without `keep`, it stays only while it is the best or the latest."""
        if step > self.saved:  # else it is the resumed one, whose evaluation has been repeated
            self.check_states()
            start = time.monotonic()
            state = {name: part.state_dict() for name, part in self._parts.items()} | overrides
            state = {_STORED_AS.get(name, name): own for name, own in state.items()}
            self._checkpoints.save(step, self.learner.save, state, keep=keep)
            self.saved, self._is_pruned, now = step, False, time.monotonic()
            self._next_save = now + max(SAVE_AFTER, (now - start) / SAVE_SHARE)
        return self._path(step)

    def after_step(self, step: int, *, keep: bool, is_best: bool, is_last: bool) -> Path | None:
        """Saves a checkpoint if one is asked for, if the latest is old, or so that a run that ends
        can be extended."""
        on_main, path = self.learner.processes.on_main, None
        if keep or is_best:
            path = self.save(step, keep=keep)
        elif self.settings.save_steps and is_last and on_main(self._is_disk_full):
            self.notify("The disk is too full for a checkpoint of the last step.")
        elif self.settings.save_steps and (is_last or on_main(self._is_overdue)):
            path = self._try_saving(step)
        if path:
            self.source.committed(step, finished=False)
        elif step == 1:
            self.check_states()  # a mistake should not come to light days later
        return path

    def _is_overdue(self) -> bool:
        return time.monotonic() >= self._next_save

    def _is_disk_full(self) -> bool:
        """Whether the final model would not fit after another checkpoint."""
        disk = shutil.disk_usage(self.folder.path)
        return disk.total > 0 and disk.free < 2 * self.size  # a bucket may report no size

    def _try_saving(self, step: int) -> Path | None:
        """Nobody has asked for it, so a disk that is too small for it must not end the run."""
        try:
            return self.save(step, keep=False)
        except GraftworkError as error:
            self._checkpoints.discard_draft()
            self._next_save = time.monotonic() + SAVE_AFTER
            self.notify(f"The run continues without a new checkpoint. {str(error).splitlines()[0]}")
            return None

    def prune(self, best: int | None, *, finished: bool = False) -> None:
        """After a step, which shows that the latest checkpoint's weights can be trained on."""
        if finished or not self._is_pruned:
            self._checkpoints.prune(best)
            self._is_pruned = True

    def check_states(self) -> None:
        self.learner.processes.on_all(self._check_states)

    def _check_states(self) -> None:
        for kind in ("plugin", "callback"):
            for name, state in self._parts[f"{kind}s"].state_dict().items():
                try:
                    codec.encode(state, {}, "state")
                except (TypeError, RecursionError) as error:
                    raise PluginError(
                        f'The state of the {kind} "{name}" cannot be saved: {error}.\nKeep '
                        "numbers, text, tensors and arrays in it, in lists, tuples, sets and dicts."
                    ) from None

    def verified(self, best: int, last: int) -> Path:
        """The best checkpoint. If it is damaged, the last step is saved before the error."""
        remedy = (
            "Restore it from a copy, and rerun with --resume. Or take the last step's model: "
            f"graftwork export {shlex.quote(str(self._path(last)))} --to FOLDER"
        )
        try:
            verify(self._path(best), remedy, self.learner.processes)
        except DamagedError:
            self.save(last, keep=True)
            raise
        return self._path(best)

    def save_model(self, best: Path | None) -> None:
        """With the states that `evaluate` needs to give its loss."""
        self.folder.put_model(self.learner.finish(best))
        if plugins := self.hooks.plugins_with("graftwork_before_step"):
            all_states = (
                read_state(best, self.learner.device)["plugins"]
                if best
                else self.hooks.state_dict()
            )
            states = {plugin.name: all_states[plugin.name] for plugin in plugins}
            content = {"format_version": 1, "plugins": codec.pack(states)}
            self.folder.put_text(LOSS_STATE, json.dumps(content))

    def _path(self, step: int) -> Path:
        return self.folder.path / f"checkpoint-{step}"
