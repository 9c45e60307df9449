"""The one training loop: a step, and then whatever is due after it."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import attrs

from graftwork.api.events import EventName
from graftwork.api.hookspecs import Notify
from graftwork.api.records import Step
from graftwork.api.settings import CoreOptions
from graftwork.learner.protocol import Learner
from graftwork.metrics import MetricAccumulator
from graftwork.online.collector import PATIENCE
from graftwork.processes import signals
from graftwork.run_folder.folder import STOP, Folder
from graftwork.terminal.messages import say
from graftwork.terminal.progress import progress as progress_bar
from graftwork.terminal.summary import headline
from graftwork.training.checkpointer import Checkpointer
from graftwork.training.events import Events
from graftwork.training.finite_gradient import FiniteGradients
from graftwork.training.rescue import Rescuer
from graftwork.training.step_source import StepSource
from graftwork.training.validation import Best, Validator

Line = dict[str, float]
"""Of metrics.jsonl."""


@attrs.define
class Progress:
    step: int = 0
    tokens: int = 0
    idle: int = 0
    """How many steps in a row have had no gradient."""
    stopped: str | None = None
    """Why the run ends before its last step, if it does."""

    def state_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


@attrs.define(kw_only=True)
class Loop:
    settings: CoreOptions
    learner: Learner
    source: StepSource
    gradients: FiniteGradients
    schedule: Callable[[int], float]
    validator: Validator | None
    best: Best
    progress: Progress
    events: Events
    folder: Folder
    checkpointer: Checkpointer
    rescuer: Rescuer
    notify: Notify
    _unevaluated: Line | None = attrs.field(default=None, init=False)
    """The line of the resumed step, if a signal made the run give up its evaluation."""

    def restore(self, checkpoint: Path, planned: int) -> None:
        """When the checkpoint was saved, the run was `planned` to have that many steps."""
        self._unevaluated = self.checkpointer.restore(checkpoint)
        if (total := self.source.total_steps) > planned:
            self.progress.stopped = None
            rate = self.settings.learning_rate * self.schedule(self.progress.step)
            self.notify(
                f"The run is extended from {planned} to {total} steps. After step "
                f"{self.progress.step}, its learning rate continues at {rate:.3g}, as in a run of "
                "that length."
            )

    def run(self, received: list[int]) -> None:
        """Train up to the end, and save the model. Signals are added to `received` as they come."""
        progress, total = self.progress, self.source.total_steps
        is_alone = self.learner.processes.count == 1
        with nullcontext() if is_alone else signals.spread(self.folder.path / STOP):
            self._start(received)
            with progress_bar(progress.step, total) as show:
                while progress.step < total and not progress.stopped:
                    self._after_step(self._step(), received, show)
            if progress.stopped:
                say(f"Stopping after step {progress.step}: {progress.stopped}.")
            self._finish()

    def _step(self) -> Line:
        progress, start, logged = self.progress, time.perf_counter(), MetricAccumulator()
        step = Step(number=progress.step + 1, total=self.source.total_steps, log=logged.log)

        with self.rescuer.saving_on_error(progress.step, changes_states=True):
            work = self.source.next(step)
            gradient = self.gradients.compute(work, step, logged)
        update = self.learner.step(step.number, self.schedule(progress.step), gradient.norm)

        progress.step += 1
        progress.tokens += sum(len(sequence.ids) for sequence in gradient.work.batch.sequences)
        if gradient.work.batch.examples or not work.batch.examples:  # not all rows were bad
            self.checkpointer.prune(self.best.step)
        line = {"step": step.number, **gradient.losses, **update}
        line |= {"step_time": time.perf_counter() - start, "num_tokens": progress.tokens}
        line |= self.source.stepped(line)
        self._watch_gradient(line["grad_norm"])
        return line | {name: value for name, value in gradient.metrics.items() if name not in line}

    def _after_step(self, line: Line, received: list[int], show: Callable[[Line], None]) -> None:
        """Evaluate, log, send events and save, in that order."""
        settings, progress, total = self.settings, self.progress, self.source.total_steps
        is_last, is_due = progress.step == total, _is_multiple(progress.step, settings.save_steps)
        names: list[EventName] = ["step"]
        is_best = False
        if self.validator and (is_last or _is_multiple(progress.step, settings.eval_steps)):
            with self.rescuer.saving_on_error(progress.step, unlogged=line):
                line |= self.validator(progress.step, total)
                is_best = self.best.judge(line, saved=is_due)
            progress.stopped = None if is_last else self.best.reason_to_stop()
            self.folder.record |= self.best.record()
            names.append("evaluate")
        self.folder.log(line)
        show(line)
        with self.rescuer.saving_on_error(progress.step):
            requests = self._send(*names)
        if "stop" in requests and not is_last:
            progress.stopped = "a callback asked for it"

        goes_on = not (is_last or progress.stopped)
        signalled = max(self.learner.processes.gather(max(received, default=0))) if goes_on else 0
        keep = is_due or bool(signalled) or "save" in requests
        path = self.checkpointer.after_step(
            progress.step, keep=keep, is_best=is_best, is_last=not goes_on
        )
        if path:
            self._send("save", checkpoint=path)
        if signalled:
            say(f"Saved {path}. To continue, rerun with --resume.")
            signals.exit_as_signalled(signalled)

    def _start(self, received: list[int]) -> None:
        self.folder.record |= self.best.record()
        self._send("start")
        if self._unevaluated is not None:
            self._after_step(self._unevaluated, received, lambda line: None)
        elif self.validator and self.settings.eval_on_start and not self.folder.history:
            with self.rescuer.saving_on_error(0):
                line = {"step": 0, **self.validator(0, self.source.total_steps)}
            self.folder.log(line)
            say(f"Before training: {headline(line)}")
            self.best.check(line)  # it is no candidate, since it has no checkpoint
            if "stop" in self._send("evaluate"):
                self.progress.stopped = "a callback asked for it"

    def _finish(self) -> None:
        step, best = self.progress.step, None
        if self.learner.finish_may_fail and step > self.checkpointer.saved:
            self.checkpointer.save(step, keep=True)
            self.source.committed(step, finished=False)
        if self.best.restores and self.best.step is not None and self.best.step != step:
            best = self.checkpointer.verified(self.best.step, step)
            metric = self.best.metric
            say(f"The final model is from step {self.best.step}, which has the best {metric}.")
        self.checkpointer.save_model(best)
        self.folder.record["stopped"] = self.progress.stopped
        self.source.committed(step, finished=True)
        self.checkpointer.prune(self.best.step, finished=True)

    def _send(self, *names: EventName, checkpoint: Path | None = None) -> set[str]:
        self.events.step, self.events.total_steps = self.progress.step, self.source.total_steps
        return self.events.send(*names, model=self.learner.policy(), checkpoint=checkpoint)

    def _watch_gradient(self, norm: float) -> None:
        progress = self.progress
        progress.idle = 0 if norm else progress.idle + 1
        if progress.idle == min(PATIENCE, self.source.total_steps):
            first = progress.step - progress.idle + 1
            self.notify(
                f"Nothing was learnt in steps {first} to {progress.step}: the gradient was 0. "
                "Check that not everything is masked and, in an online run, that rewards differ "
                "within a group."
            )


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and interval > 0 and step % interval == 0
