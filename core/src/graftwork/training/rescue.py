"""Saves the steps that are done when an error or a signal stops the work that follows them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch

from graftwork.api.errors import (
    DivergedError,
    GraftworkError,
    SignalledError,
    TrainingError,
)
from graftwork.learner.protocol import has_finite_outputs
from graftwork.processes import signals, watchdog
from graftwork.registry.manager import copy_states
from graftwork.run_folder.checkpoints import checkpoints_in
from graftwork.terminal.messages import say
from graftwork.training.checkpointer import Checkpointer

BARRIER_SECONDS = 60.0
"""How long a process that has failed waits for the others to fail too."""


@attrs.frozen(kw_only=True)
class _Snapshot:
    """What the work after a step may change, as that step left it."""

    step: int
    source: dict[str, Any]
    plugins: dict[str, Any]
    cache: tuple[int, int]
    unlogged: dict[str, float] | None
    """The step's metrics, if they are waiting for its evaluation."""


class Rescuer:
    """All processes call every method."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._folder = checkpointer, checkpointer.folder
        self._learner, self._source = checkpointer.learner, checkpointer.source
        self._hooks, self._cache = checkpointer.hooks, checkpointer.cache
        writing = "graftwork_select", "graftwork_operate", "graftwork_before_step"
        watchers = (p for p in self._hooks.plugins_with("graftwork_event") if p.kind != "builtin")
        self._writers = [*self._hooks.plugins_with(*writing), *watchers]
        timeout = min(checkpointer.settings.ddp_timeout, BARRIER_SECONDS)
        self._barrier, self._has_rescued = self._learner.processes.channel(timeout), False

    @contextmanager
    def saving_on_error(
        self, step: int, *, changes_states: bool = False, unlogged: dict[str, float] | None = None
    ) -> Iterator[None]:
        """Whatever stops the work inside, the steps up to `step` are saved."""
        processes = self._learner.processes
        snapshot = _Snapshot(
            step=step,
            source=self._source.state_dict(),
            plugins=self._hooks.state_dict(),
            cache=self._cache.mark() if self._cache else (0, 0),
            unlogged=unlogged,
        )
        try:
            with (
                processes.naming_lost_peers() if processes.count > 1 else signals.abandonable(),
                watchdog.last_resort(partial(self._rescue_from_watchdog, snapshot)),
            ):
                snapshot.plugins.update(copy_states(self._writers if changes_states else ()))
                yield
        except BaseException as error:
            self._rescue(snapshot, error)
            if isinstance(error, SignalledError):
                signals.exit_as_signalled(error.number)
            if isinstance(error, DivergedError):
                raise DivergedError(f"{error}\n{self._last_good(step)}") from error
            raise

    def _rescue(self, snapshot: _Snapshot, error: BaseException) -> None:
        if snapshot.step == self._checkpointer.saved or self._has_rescued:
            return
        self._has_rescued = True
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # which hold the activations
        if not self._barrier.all_failed_with(error):
            say("No checkpoint could be saved: the processes did not stop at the same point.")
            return
        try:
            if isinstance(error, DivergedError) and not has_finite_outputs(self._learner):
                say(f"The weights of step {snapshot.step} have diverged, so they are not saved.")
            else:
                say(
                    f"Saved {self._save_snapshot(snapshot, error)}. To continue from it, rerun "
                    "with --resume."
                )
        except Exception as second:  # which must not hide the first
            say(f"No checkpoint could be saved: {second}")

    def _save_snapshot(self, snapshot: _Snapshot, cause: BaseException) -> Path:
        is_pause, line = isinstance(cause, SignalledError | KeyboardInterrupt), snapshot.unlogged
        if self._cache:
            self._cache.rewind(snapshot.cache)
        self._hooks.load_state_dict(snapshot.plugins)
        if not is_pause:
            if line is not None:  # its evaluation would only fail again
                self._folder.log(line)
            # The buffer may be what failed, so the next start tells it of this checkpoint.
            return self._checkpointer.save(snapshot.step, keep=True, source=snapshot.source)
        path = self._checkpointer.save(
            snapshot.step, keep=True, source=snapshot.source, unevaluated=line
        )
        if line is not None:
            self._folder.log(line)  # until resume rewinds the file
            self._folder.history.pop()  # a tracker could not take it back
        with suppress(GraftworkError):
            self._source.committed(snapshot.step, finished=False)
        return path

    def _rescue_from_watchdog(self, snapshot: _Snapshot, error: TrainingError) -> None:
        """Its thread has no device of its own yet."""
        index = self._learner.device.index
        with nullcontext() if index is None else torch.accelerator.device_index(index):
            self._rescue(snapshot, error)
        self._folder.note_end(error)

    def _last_good(self, step: int) -> str:
        """A checkpoint is known to be good once the step after it has been taken."""
        good = [path for saved, path in checkpoints_in(self._folder.path).items() if saved < step]
        if not good:
            return "No checkpoint predates the last update."
        return f"{good[-1]} is from before that update, so a new run can start from it."
