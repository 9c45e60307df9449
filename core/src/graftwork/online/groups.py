"""Where the trainer gets rewarded groups: from its own processes, or from explorers by a buffer."""

import asyncio
import json
import pickle
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

from graftwork.api.backends import Buffer, Order, Outcome
from graftwork.api.errors import ModelError
from graftwork.api.hookspecs import Notify
from graftwork.api.records import Example, Group, Rollout, Step, Task
from graftwork.api.settings import CoreOptions
from graftwork.config.schedule import RolloutSchedule
from graftwork.metrics import MetricAccumulator
from graftwork.online.explorer import Explorer, OnProgress, Sample
from graftwork.online.tasks import TaskBatch, Tasks
from graftwork.online.weight_sync import Publisher, SamplerWeights
from graftwork.processes import signals
from graftwork.processes.group import Processes
from graftwork.processes.watchdog import Watchdog
from graftwork.run_folder import codec
from graftwork.terminal.notebook import off_any_loop

T = TypeVar("T")
Explored = tuple[list[Outcome], MetricAccumulator, bool]
"""With what the hooks logged, and whether the trainer had its present weights when it asked."""


def poll_interval(since: float) -> float:
    """Seconds until the next look into the buffer. Looking costs little beside the wait so far."""
    return min(max((time.monotonic() - since) / 20, 0.01), 0.2)


class InProcessExplorer:
    """Rolls tasks out in the trainer's own processes, each of which takes a share."""

    def __init__(
        self,
        explorer: Explorer,
        weights: SamplerWeights,
        runner: asyncio.Runner,
        processes: Processes,
        settings: CoreOptions,
    ) -> None:
        self._explorer, self._weights, self._runner = explorer, weights, runner
        self.processes, self.states = processes, explorer.states
        # The others must outwait a process whose reward is stuck, or none of them could save.
        self._patient = processes.channel(settings.ddp_timeout + settings.reward_limit)

    def explore(
        self, tasks: list[Task], step: Step, version: int, on_progress: OnProgress | None = None
    ) -> tuple[list[Outcome], MetricAccumulator]:
        """With the policy as it is now, at `version`. Also gives what the hooks logged."""
        logged, rank, ranks = MetricAccumulator(), self.processes.rank, self._weights.ranks
        share, step = tasks[rank::ranks] if rank < ranks else [], attrs.evolve(step, log=logged.log)
        with self._weights.sampler(version) as sampler:
            shares = self._patient.on_all(
                lambda: self._explore(share, step, sampler.sample, on_progress) if share else {}
            )
        found = {number: fields for share in shares for number, fields in share.items()}
        outcomes = [Outcome(task=task, **found[task.number]) for task in tasks]
        return outcomes, logged.gathered(self.processes)

    @off_any_loop()
    def _explore(
        self, tasks: list[Task], step: Step, sample: Sample, on_progress: OnProgress | None
    ) -> dict[int, dict[str, Any]]:
        """By task number, each outcome without its task, which every process has."""
        explorer, run = self._explorer, self._runner.run
        watchdog = Watchdog(self._patient.raise_in_others)

        def explore() -> list[Outcome]:
            outcomes = run(watchdog.awaiting(explorer.roll_out(tasks, step, sample, on_progress)))
            # Between two runs of the loop, so that a sync reward may start a loop of its own.
            rewards = explorer.call_rewards(outcomes, step)
            return run(watchdog.awaiting(explorer.rewarded(outcomes, rewards)))

        sent = (lambda rollout: rollout) if self.processes.count == 1 else _picklable
        return {
            o.task.number: {"rollouts": tuple(map(sent, o.rollouts)), "failure": o.failure}
            for o in watchdog.run(explore)
        }


def _picklable(rollout: Rollout) -> Rollout:
    """Without what in its `info` cannot leave a process, such as a live environment."""
    info = {}
    for name, value in rollout.info.items():
        with suppress(Exception):  # an object's own pickling may raise anything
            info[name] = pickle.loads(pickle.dumps(value))
    return attrs.evolve(rollout, info=info)


@attrs.frozen(kw_only=True)
class OutcomeNote:
    """What an explorer tells the trainer. Buffers store this and an order's note, so either may
    gain a field with a default, but no field may change."""

    lineage: int | None = None
    """That of its order."""
    model: str | None = None
    """The fingerprint of the model that the explorer started from, if it has one."""
    logged: dict[str, Any] = attrs.field(factory=dict)
    """The sums of metrics."""
    notices: list[str] = attrs.field(factory=list)

    def attach(self, outcomes: list[Outcome], logged: MetricAccumulator) -> list[Outcome]:
        """The notices, and what was logged for all of the outcomes, go with the first."""
        first = json.dumps(attrs.asdict(self) | {"logged": logged.sums() | self.logged})
        rest = json.dumps(attrs.asdict(self) | {"notices": []})
        return [attrs.evolve(o, note=rest if index else first) for index, o in enumerate(outcomes)]


def make_order(
    task_batch: TaskBatch, version: int, weights: Path, lineage: int, states: dict[str, Any]
) -> Order:
    """Its note has the `Publisher`'s folder and lineage, and the `Explorer`'s states."""
    note = json.dumps({"weights": str(weights), "lineage": lineage, "states": codec.pack(states)})
    return Order(tasks=tuple(task_batch.tasks), step=task_batch.step, version=version, note=note)


@attrs.define
class InProcessGroups:
    """Explores when a step asks, and stores nothing. Its subclasses add a buffer, and then
    explorers in other processes. Every process calls every method."""

    explorer: InProcessExplorer
    publisher: Publisher
    schedule: RolloutSchedule

    def is_due_early(self, start: int, step: Step) -> bool:
        """Whether the round after `start` steps needs the weights that the trainer has now."""
        return self.schedule.version(start) < step.number and start < step.total

    def begin_step(self, step: Step, start: int) -> None:
        """The next round to be collated follows `start` steps."""

    def order(self, task_batch: TaskBatch) -> None:
        """Announce tasks that `take` will ask for."""

    def order_ahead(self, start: int, step: Step) -> None:
        """Set the tasks of later rounds, if somebody could work on them meanwhile."""

    def take(self, tasks: list[Task], step: Step, version: int) -> Explored:
        return *self.explorer.explore(tasks, step, version), True

    def replay(self, count: int, oldest: int, settings: CoreOptions) -> list[Group]:
        return []

    def operated(self, step: int, name: str, before: list[Group], after: list[Group]) -> None:
        self._record(lambda buffer: buffer.operated(step, name, before, after))

    def collated(
        self, step: int, groups: list[Group], examples: list[Example], steps: list[int]
    ) -> None:
        self._record(lambda buffer: buffer.collated(step, groups, examples, steps))

    def commit(self, step: int, *, finished: bool) -> None:
        """The groups of the steps up to this one are now consumed."""
        self._record(lambda buffer: buffer.commit(step, finished=finished))
        if finished:
            self.publisher.clear()

    def stepped(self, line: Mapping[str, float]) -> dict[str, float]:
        """Learn how a step went. Gives further metrics."""
        self.publisher.extend_lineage(line["loss"], line["grad_norm"])
        return {}

    def _record(self, write: Callable[[Buffer], None]) -> None:
        """Write to the buffer, if there is one."""


@attrs.define
class BufferedGroups(InProcessGroups):
    """Also stores each group in a buffer, and takes from there what an earlier start has stored."""

    buffer: Buffer | None
    """Only the main process has it open."""
    tasks: Tasks
    model: str | None
    """The fingerprint of the policy at step 0."""
    notify: Notify
    _has_begun: bool = attrs.field(default=False, init=False)

    def _ask(self, request: Callable[[Buffer], T]) -> T:
        def ask() -> T:
            assert self.buffer is not None
            return request(self.buffer)

        return self.explorer.processes.on_main(ask)

    def _record(self, write: Callable[[Buffer], None]) -> None:
        self._ask(write)

    def begin_step(self, step: Step, start: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._ask(lambda buffer: buffer.begin(step.number - 1))

    def order(self, task_batch: TaskBatch) -> None:
        if task_batch.tasks:
            version, weights = self.schedule.version(task_batch.step - 1), self.publisher
            states = self.explorer.states()
            order = make_order(task_batch, version, weights.folder, weights.lineage, states)
            self._ask(lambda buffer: buffer.order(order))

    def take(self, tasks: list[Task], step: Step, version: int) -> Explored:
        found = self._outcomes(tasks, step, version)
        notes = [OutcomeNote(**json.loads(found[task.number].note or "{}")) for task in tasks]
        for note in notes:
            if note.model not in (None, self.model):
                raise ModelError(
                    "An explorer started from different weights than the trainer.\nGive both the "
                    "same model, and delete the buffer, which has that explorer's groups."
                )
            for notice in note.notices:
                self.notify(notice)
        # The stored task's row, since a resumed run's selector may now have chosen another.
        stored = (found[task.number] for task in tasks)
        return (
            [attrs.evolve(outcome, task=self.tasks.with_row(outcome.task)) for outcome in stored],
            MetricAccumulator.of(*(note.logged for note in notes)),
            all(note.lineage == self.publisher.lineage for note in notes),
        )

    def _outcomes(self, tasks: list[Task], step: Step, version: int) -> dict[int, Outcome]:
        found = self._ask(lambda buffer: buffer.take([task.number for task in tasks]))
        if missing := [task for task in tasks if task.number not in found]:
            outcomes, logged = self.explorer.explore(missing, step, version)
            outcomes = OutcomeNote(lineage=self.publisher.lineage).attach(outcomes, logged)
            self._ask(lambda buffer: buffer.store(outcomes))
            found |= {outcome.task.number: outcome for outcome in outcomes}
        return found

    def replay(self, count: int, oldest: int, settings: CoreOptions) -> list[Group]:
        priority, uses = settings.replay_priority, settings.replay_max_uses
        found = self._ask(
            lambda b: b.replay(count, oldest=oldest, priority=priority, max_uses=uses)
        )
        return [Group(self.tasks.with_row(group.task), group.rollouts) for group in found]


@attrs.define
class RemoteGroups(BufferedGroups):
    """Other processes explore. The trainer publishes weights, orders tasks ahead, and waits."""

    check_explorer: Callable[[], None]
    """Raises if an explorer that this process started has ended."""
    _waited: float = attrs.field(default=0.0, init=False)

    def is_due_early(self, start: int, step: Step) -> bool:
        return False

    def begin_step(self, step: Step, start: int) -> None:
        is_first, version = not self._has_begun, step.number - 1
        super().begin_step(step, start)
        if start < step.total:
            if is_first or version % self.schedule.interval == 0:
                self.publisher.publish(version)
            for task_batch in self.tasks.pending_batches() if is_first else ():
                self.order(task_batch)
            self.order_ahead(start, step)

    def order_ahead(self, start: int, step: Step) -> None:
        for task_batch in self.tasks.ahead(start, step.number - 1, step):
            self.order(task_batch)

    def _outcomes(self, tasks: list[Task], step: Step, version: int) -> dict[int, Outcome]:
        found: dict[int, Outcome] = {}

        def look(buffer: Buffer) -> dict[int, Outcome]:
            numbers = [task.number for task in tasks if task.number not in found]
            if len(stored := buffer.take(numbers)) < len(numbers):
                self.check_explorer()
            return stored

        found |= self._ask(look)
        since = time.monotonic()
        while len(found) < len(tasks):
            self.explorer.processes.on_all(signals.check)
            time.sleep(poll_interval(since))
            found |= self._ask(look)
        self._waited += time.monotonic() - since
        return found

    def stepped(self, line: Mapping[str, float]) -> dict[str, float]:
        waited, self._waited = self._waited, 0.0
        return super().stepped(line) | {"idle/trainer": min(waited / line["step_time"], 1.0)}
