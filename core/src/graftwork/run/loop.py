"""The one training loop: a step, and then whatever is due after it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from graftwork.errors import (
    DivergedError,
    GraftworkError,
    LostProcessError,
    PluginError,
    SignalledError,
)
from graftwork.manager import Plugin
from graftwork.model.dropout import Dropout
from graftwork.records import Step
from graftwork.run import signals
from graftwork.run.engines.local import Engine
from graftwork.run.evaluation.best import Best
from graftwork.run.evaluation.evaluator import Evaluator
from graftwork.run.evaluation.summary import headline
from graftwork.run.feed import Feed
from graftwork.run.follower import Follower
from graftwork.run.metrics import Means, losses
from graftwork.run.online.warnings import PATIENCE
from graftwork.run.optimiser import Optimiser
from graftwork.run.options.settings import Settings
from graftwork.run.storage import codec
from graftwork.run.storage.checkpoints import Checkpoints, manifest, read_state
from graftwork.run.storage.folder import Folder, read_metrics
from graftwork.run.trainer import Trainer
from graftwork.run.watching.callbacks import Callbacks, Event
from graftwork.run.watching.progress import progress
from graftwork.run.watching.trackers import Trackers
from graftwork.terminal import say


@attrs.define
class Tally:
    step: int = 0
    tokens: int = 0
    idle: int = 0
    stopped: str | None = None
    """Why the run ends before its last step, if it does."""


@attrs.define(kw_only=True)
class Loop:
    settings: Settings
    plugins: list[Plugin]
    engine: Engine
    feed: Feed
    trainer: Trainer
    optimiser: Optimiser
    evaluator: Evaluator | None
    best: Best
    callbacks: Callbacks
    trackers: Trackers
    folder: Folder
    checkpoints: Checkpoints
    dropout: bool
    follower: Follower | None
    notify: Callable[[str], None]
    tally: Tally = attrs.field(factory=Tally)
    saved: int = 0
    """The step of the latest checkpoint."""
    lines: list[dict[str, float]] = attrs.field(factory=list)

    def restore(self, checkpoint: Path) -> None:
        """Everything but the weights, which are loaded before an engine shards them."""
        self.checkpoints.keeper.restore(checkpoint, manifest(checkpoint)["updates"])
        state = read_state(checkpoint, self.engine.scorer.device)
        self.tally, self.best.state = Tally(**state["tally"]), state["best"]
        self.saved = self.tally.step
        self.feed.seek(state["feed"])
        for plugin in self.plugins:
            plugin.state = state["plugins"].get(plugin.name, plugin.state)
        if self.trainer.memory and state.get("memory"):
            self.trainer.memory.restore(state["memory"])
        self.callbacks.states |= state["callbacks"]
        self.lines = read_metrics(checkpoint)
        self.checkpoints.prune(self.best.state["step"])

    def run(self, received: list[int]) -> None:
        """Train up to the end, and save the model. `received` fills with signals."""
        tally, total = self.tally, self.feed.total_steps
        self._note_best()
        self.tell("on_start")
        if self.evaluator and self.settings.eval_on_start and not self.lines:
            self._log(line := {"step": 0, **self.evaluator(0, total)})
            say(f"Before training: {headline(line)}")
            self.best.check(line)  # it is no candidate, since it has no checkpoint
            if "stop" in self.tell("on_evaluate"):
                tally.stopped = "a callback asked for it"
        with progress(tally.step, total) as advance:
            while tally.step < total and not tally.stopped:
                line = self._step()
                self._follow_up(line, received, advance)
        if tally.stopped:
            say(f"Stopping after step {tally.step}: {tally.stopped}.")
        if self.settings.learner is not None and tally.step > self.saved:
            self._checkpoint(True)  # fetching the model may fail
        self._finish()

    def _step(self) -> dict[str, float]:
        tally, scorer, total = self.tally, self.engine.scorer, self.feed.total_steps
        start, terms, metrics = time.perf_counter(), Means(), Means()
        step = Step(number=tally.step + 1, total=total, log=metrics.log)
        with ExitStack() as stack:
            if self.settings.learner is not None:  # which has no gradient before the update
                stack.enter_context(self._rescuing())
                stack.enter_context(self.feed.undone_on_error(self.plugins))
            with self._rescuing():
                work = self.feed.next(step)
            if self.dropout:
                policy = scorer.networks["policy"]
                policy.dropout = Dropout(policy, [self.settings.seed, step.number], scorer.device)
            self.trainer.accumulate(work, step, terms, metrics, learn=True)
        terms, metrics = (Means.of(*scorer.processes.gather(m.sums())) for m in (terms, metrics))
        line = {"step": step.number, **losses(terms)}
        line |= self.optimiser.step(step.number, line["loss"])
        if self.follower:
            self.follower.follow(step.number)
        tally.step += 1
        tally.tokens += sum(len(sequence.ids) for sequence in work.batch.sequences)
        line |= {"step_time": time.perf_counter() - start, "num_tokens": tally.tokens}
        line |= self.feed.stepped(line)

        tally.idle = 0 if line["grad_norm"] else tally.idle + 1
        if tally.idle == min(PATIENCE, total):
            self.notify(
                f"Nothing was learnt in steps {tally.step - tally.idle + 1} to {tally.step}: the "
                "gradient was 0. Check that not everything is masked and, in an online run, that "
                "rewards differ within a group."
            )
        return line | {name: value for name, value in metrics.result().items() if name not in line}

    def _follow_up(
        self, line: dict[str, float], received: list[int], show: Callable[[dict[str, float]], None]
    ) -> None:
        """Evaluate, log, call back and save, in that order."""
        settings, tally, processes = self.settings, self.tally, self.engine.scorer.processes
        is_last = tally.step == self.feed.total_steps
        due = bool(settings.save_steps) and tally.step % settings.save_steps == 0
        events, improved = ["on_step"], False
        if self.evaluator and (is_last or tally.step % (settings.eval_steps or 2**62) == 0):
            # Of several processes, only one may have failed, and it cannot save by itself.
            with self._rescuing(line) if processes.count == 1 else nullcontext():
                line |= self.evaluator(tally.step, self.feed.total_steps)
            with self._rescuing(line):
                improved = self.best.judge(line, saved=due)
            tally.stopped = None if is_last else self.best.reason_to_stop()
            events.append("on_evaluate")
        if improved:
            self._note_best()
        self._log(line)
        show(line)
        with self._rescuing():
            requests = self.tell(*events)
        if "stop" in requests and not is_last:
            tally.stopped = "a callback asked for it"

        signalled = max(processes.gather(max(received, default=0)))
        pausing = bool(signalled) and not (is_last or tally.stopped)
        keep = due or pausing or "save" in requests
        if keep or improved:
            path = self._checkpoint(keep)
            self.tell("on_save", checkpoint=path)
            if pausing:
                say(f"Saved {path}. To go on, start the run again with resume.")
                signals.leave(signalled)
        elif tally.step == 1:
            self._state()  # a state that cannot be saved should not come to light days later

    def _log(self, line: dict[str, float]) -> None:
        self.lines.append(line)
        self.folder.log(line)
        self.trackers.log(line)

    def _note_best(self) -> None:
        if (step := self.best.state["step"]) is not None:
            found = {"checkpoint": f"checkpoint-{step}", self.best.metric: self.best.state["value"]}
            self.folder.record["best"] = found

    def _checkpoint(self, keep: bool, *, tell: bool = True) -> Path:
        self.saved = self.tally.step
        path = self.checkpoints.save(self.saved, self._state(), self.best.state["step"], keep=keep)
        if tell:
            self.feed.saved(self.saved, finished=False)
        return path

    @contextmanager
    def _rescuing(self, unlogged: dict[str, float] | None = None) -> Iterator[None]:
        """A mistake between two steps must not cost the steps before it."""
        try:
            yield
        except (DivergedError, LostProcessError):
            raise
        except GraftworkError as error:
            if unlogged is not None:
                self._log(unlogged)
            if self.tally.step > self.saved:
                # The buffer may be what failed. The next start tells it.
                try:
                    path = self._checkpoint(True, tell=isinstance(error, SignalledError))
                    say(f"Saved {path}, from which resume goes on.")
                except GraftworkError as second:
                    say(f"No checkpoint could be saved: {second}")
            if isinstance(error, SignalledError):
                signals.leave(error.number)
            raise

    def _state(self) -> dict[str, Any]:
        owners: dict[str, Any] = {
            "plugins": {plugin.name: plugin.state for plugin in self.plugins},
            "callbacks": self.callbacks.states,
        }
        for kind, states in owners.items():
            for name, state in states.items():
                try:
                    codec.encode(state, {}, "state")
                except (TypeError, RecursionError) as error:
                    raise PluginError(
                        f'The state of the {kind[:-1]} "{name}" cannot be saved: {error}.\nKeep '
                        "numbers, text, tensors and arrays in it, in lists, tuples, sets and dicts."
                    ) from None
        return owners | {
            "tally": attrs.asdict(self.tally),
            "best": self.best.state,
            "feed": self.feed.position(),
            "memory": self.trainer.memory and self.trainer.memory.state(),
        }

    def tell(self, *names: str, checkpoint: Path | None = None) -> set[str]:
        model = self.engine.policy.model
        event = Event(
            step=self.tally.step,
            total_steps=self.feed.total_steps,
            metrics=dict(self.lines[-1]) if self.lines else {},
            model=None if self.engine.is_sharded and names != ("on_end",) else model,
            tokenizer=self.checkpoints.keeper.tokenizer,
            output_dir=self.folder.path,
            checkpoint=checkpoint,
        )
        requests = self.engine.scorer.processes.on_main(partial(self.callbacks.call, names, event))
        if self.callbacks.states and model is not None:
            model.eval()  # a callback that generates tends to end with train()
        return requests

    def _finish(self) -> None:
        step, best = self.best.state["step"], None
        if self.best.restores and step not in (None, self.tally.step):
            manifest(best := self.folder.path / f"checkpoint-{step}")
            say(f"The model is that of step {step}, which has the best {self.best.metric}.")
        self.folder.put_model(self.checkpoints.keeper.finish(best))
        self.folder.record["stopped"] = self.tally.stopped
        self.feed.saved(self.tally.step, finished=True)
