"""The trainer's end of the way to its explorers: it publishes, orders, and waits for outcomes."""

import time
from collections.abc import Callable
from typing import Any

import attrs

from graftwork.backends import Buffer, Outcome
from graftwork.errors import ModelError
from graftwork.manager import Plugin
from graftwork.model.processes import Processes
from graftwork.records import Step, Task
from graftwork.run import signals
from graftwork.run.metrics import Means
from graftwork.run.online.inline import Inline
from graftwork.run.online.notes import OutcomeNote, make_order
from graftwork.run.online.versions import Publisher

POLL = 0.01, 0.2
"""The least and the most seconds between two looks into the buffer."""


def pause(since: float) -> float:
    """Looking costs little beside the wait so far."""
    return min(max((time.monotonic() - since) / 20, POLL[0]), POLL[1])


@attrs.define(kw_only=True)
class Desk:
    """All processes call every method. Only the main one has the buffer open."""

    processes: Processes
    buffer: Buffer | None
    has_buffer: bool
    inline: Inline
    is_apart: bool
    """Whether other processes explore the tasks that are trained on."""
    publisher: Publisher
    readers: dict[str, Plugin]
    again: Callable[[Task], Task]
    model: str | None
    watch: Callable[[], None]
    """Raises if an explorer that this process started has ended."""
    notify: Callable[[str], None]
    lineage: int = 0
    waited: float = 0.0
    """Seconds, since the owner last reset it."""

    def tell(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the buffer, if there is one."""
        if not self.has_buffer:
            return None
        return self.processes.on_main(lambda: getattr(self.buffer, method)(*args, **kwargs))

    def order(self, tasks: list[Task], step: int, version: int) -> None:
        if self.has_buffer and tasks:
            note = self.publisher.folder, self.lineage, self.readers
            self.tell("order", make_order(tasks, step, version, *note))

    def take(
        self, tasks: list[Task], step: Step, version: int
    ) -> tuple[list[Outcome], Means, bool]:
        """The outcomes of ordered tasks, what was logged meanwhile, and whether the trainer's
        weights were the same when it ordered them all. `version` is the trainer's."""
        if not self.has_buffer:
            return *self.inline.explore(tasks, step, version, self.lineage), True
        found = self._wait(tasks) if self.is_apart else self._look(tasks)
        if missing := [task for task in tasks if task.number not in found]:
            outcomes, logged = self.inline.explore(missing, step, version, self.lineage)
            outcomes = noted(outcomes, OutcomeNote(lineage=self.lineage), logged)
            self.tell("store", outcomes)
            found |= {outcome.task.number: outcome for outcome in outcomes}
        notes = [OutcomeNote.loads(found[task.number].note) for task in tasks]
        for note in notes:
            if note.model not in (None, self.model):
                raise ModelError(
                    "An explorer started from other weights than the trainer.\nGive both the same "
                    "model, and delete the buffer, which has that explorer's groups."
                )
            for notice in note.notices:
                self.notify(notice)
        # The stored task's row, since a resumed run's selector may now have chosen another.
        outcomes = [found[task.number] for task in tasks]
        outcomes = [attrs.evolve(own, task=self.again(own.task)) for own in outcomes]
        is_current = all(note.lineage == self.lineage for note in notes)
        return outcomes, Means.of(*(note.logged for note in notes)), is_current

    def _look(self, tasks: list[Task]) -> dict[int, Outcome]:
        def look() -> dict[int, Outcome]:
            assert self.buffer is not None
            found = self.buffer.take([task.number for task in tasks])
            if len(found) < len(tasks):
                self.watch()
            return found

        return self.processes.on_main(look)

    def _wait(self, tasks: list[Task]) -> dict[int, Outcome]:
        found, since = self._look(tasks), time.monotonic()
        while missing := [task for task in tasks if task.number not in found]:
            self.processes.together(signals.check)
            time.sleep(pause(since))
            found |= self._look(missing)
        self.waited += time.monotonic() - since
        return found


def noted(outcomes: list[Outcome], note: OutcomeNote, logged: Means) -> list[Outcome]:
    """The notices, and what was logged for all of them, go with the first."""
    first = attrs.evolve(note, logged=logged.sums() | note.logged)
    note = attrs.evolve(note, notices=[])
    return [
        attrs.evolve(outcome, note=(note if index else first).dumps())
        for index, outcome in enumerate(outcomes)
    ]
