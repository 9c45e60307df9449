"""Which rows an online run visits, and how far ahead of the trainer their tasks are set."""

from collections import deque
from collections.abc import Callable, Iterator
from math import ceil
from operator import index as as_index

import attrs

from graftwork.api.errors import OptionError, PluginError
from graftwork.api.records import Step, Task
from graftwork.api.settings import CoreOptions
from graftwork.config.schedule import RolloutSchedule
from graftwork.data.dataset import Dataset
from graftwork.processes.seeding import reseed
from graftwork.registry.manager import Hooks


@attrs.frozen
class TaskBatch:
    """Tasks that were set together, for the round that begins with `step`."""

    tasks: list[Task]
    step: int


class Tasks:
    def __init__(
        self,
        hooks: Hooks,
        dataset: Dataset,
        settings: CoreOptions,
        schedule: RolloutSchedule,
        notify: Callable[[str], None],
    ) -> None:
        self.dataset, self._settings, self._schedule = dataset, settings, schedule
        self._notify = notify
        self.selector = hooks.one("graftwork_select") if hooks.all("graftwork_select") else None
        if self.selector and any(part.weight for part in dataset.parts):
            raise OptionError(f"{self.selector} chooses the rows, so weights would have no effect.")
        self.replayed = int(round(settings.replay_fraction * settings.batch_size, 9))
        """How many groups of a batch may be old ones."""
        self.may_refill = bool(hooks.all("graftwork_operate") or self.replayed)
        """Whether a round may need more tasks than are planned for it, even if none fails."""
        self._keeps_epochs = not (self.may_refill or self.selector)
        self.count = 0
        """How many have been set so far, which is also the place in the data."""
        self.pending: deque[tuple[int, int, int]] = deque()
        """The number, row and step of those that the trainer has not taken yet."""

    def sizes(self, start: int, total: int, place: int | None = None) -> list[int]:
        """Of the batches of the round that begins after `start` steps, at `place` in the data."""
        settings, rows, sizes = self._settings, len(self.dataset), []
        place = self.count - len(self.pending) if place is None else place
        left = ceil((total - start) / settings.num_iterations)
        for _ in range(min(settings.steps_per_generation, left)):
            # Only while every task is used does an epoch end with a batch, which may be short.
            room = rows - place % rows if self._keeps_epochs else settings.batch_size
            sizes.append(min(settings.batch_size, room))
            place += sizes[-1]
        return sizes

    def ahead(self, start: int, version: int, step: Step) -> Iterator[TaskBatch]:
        """Set the tasks of the rounds from `start` on, as far as `version` may sample them.

        Every round takes at least the tasks that are planned for it here, and takes the oldest. So
        none is trained on later than planned, and none has to be thrown away.
        """
        taken = place = self.count - len(self.pending)
        for first in range(start, step.total, self._schedule.round_steps):
            place += sum(size - self.replayed for size in self.sizes(first, step.total, place))
            is_full = first > start and place - taken > self._settings.max_buffered
            if is_full or self._schedule.version(first) > version:
                return
            if place > self.count:
                yield self.add(place - self.count, attrs.evolve(step, number=first + 1), 0)

    def add(self, count: int, step: Step, attempt: int) -> TaskBatch:
        reseed(self._settings.seed, step.number, f"select {attempt}")
        indices = self._choose(count, step)
        entries = [(n, index, step.number) for n, index in enumerate(indices, self.count)]
        self.pending.extend(entries)
        self.count += count
        return TaskBatch([self._task(number, index) for number, index, _ in entries], step.number)

    def pending_batches(self) -> list[TaskBatch]:
        by_step: dict[int, list[Task]] = {}
        for number, index, step in self.pending:
            by_step.setdefault(step, []).append(self._task(number, index))
        return [TaskBatch(tasks, step) for step, tasks in by_step.items()]

    def take(self, count: int) -> list[Task]:
        return [self._task(*self.pending.popleft()[:2]) for _ in range(count)]

    def with_row(self, task: Task) -> Task:
        """A task from the buffer, which keeps only what of a row is JSON, with its whole row."""
        return self._task(task.number, task.index)

    def _task(self, number: int, index: int) -> Task:
        return Task(number, self.dataset[index], index=index)

    def _choose(self, count: int, step: Step) -> list[int]:
        if self.selector is None:
            indices = self.dataset.indices(self.count, self.count + count)
        else:
            given = self.selector(rows=self.dataset, count=count, step=step)
            try:
                indices = [as_index(index) for index in given]
            except TypeError:
                indices = []
            if len(indices) != count or not all(0 <= i < len(self.dataset) for i in indices):
                raise PluginError(f"{self.selector} must return {count} indices into its rows.")
        if self.dataset.has_stream and (self.selector or self.count + count > len(self.dataset)):
            self._notify(
                f"Only {len(self.dataset):,} rows of the stream were read, so tasks repeat. "
                "To use more, give the rows as a file or a list."
            )
        return indices
