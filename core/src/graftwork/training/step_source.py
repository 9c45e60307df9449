"""Where each step's work comes from: rows, or an online run's groups."""

from collections import Counter, deque
from collections.abc import Mapping
from math import ceil
from typing import Any, Protocol

import attrs
import torch

from graftwork.api.batch import put, sampler_logprobs, selector
from graftwork.api.hookspecs import Notify
from graftwork.api.records import Step
from graftwork.api.settings import CoreOptions
from graftwork.data.dataset import Dataset
from graftwork.metrics import MetricAccumulator
from graftwork.online.collector import GroupCollector, version_of
from graftwork.processes.seeding import reseed
from graftwork.training.collator import Collator, StepBatch
from graftwork.training.events import Events
from graftwork.training.objective import LOGPROBS, OLD_LOGPROBS, Objective
from graftwork.training.step_plan import plan_step


class StepSource(Protocol):
    """Every process calls every method, and gets the whole step."""

    total_steps: int

    def next(self, step: Step) -> StepBatch: ...

    def stepped(self, line: Mapping[str, float]) -> dict[str, float]:
        """Learn how the step went. Gives further metrics."""

    def committed(self, step: int, *, finished: bool) -> None:
        """The steps up to this one are in a checkpoint, or in the finished model."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def total_steps(settings: CoreOptions, dataset: Dataset) -> int:
    per_epoch = ceil(len(dataset) / settings.batch_size) * settings.num_iterations
    return settings.max_steps or ceil(round(settings.num_train_epochs * per_epoch, 9))


class RowSource:
    def __init__(self, dataset: Dataset, collator: Collator, settings: CoreOptions) -> None:
        self._dataset, self._collator, self._settings = dataset, collator, settings
        self._batches, self._drawn = 0, Counter[str]()
        self.total_steps = total_steps(settings, dataset)

    def next(self, step: Step) -> StepBatch:
        rows = self._dataset.batch(self._batches, self._settings.batch_size)
        self._batches += 1
        reseed(self._settings.seed, step.number, "collate")
        return self._collator(rows, [], step, self._drawn)

    def stepped(self, line: Mapping[str, float]) -> dict[str, float]:
        return {}

    def committed(self, step: int, *, finished: bool) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "drawn": dict(self._drawn)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches, self._drawn = state["batches"], Counter(state["drawn"])


class RolloutSource:
    """Groups come a round at a time, and each of its batches serves `num_iterations` steps."""

    def __init__(
        self,
        collector: GroupCollector,
        collator: Collator,
        objective: Objective,
        events: Events,
        settings: CoreOptions,
        notify: Notify,
    ) -> None:
        self._collector, self._groups, self._collator = collector, collector.source, collator
        self._objective, self._events = objective, events
        self._settings, self._notify = settings, notify
        self._ready: deque[StepBatch] = deque()
        self._drawn = Counter[str]()
        self.total_steps = total_steps(settings, collector.tasks.dataset)

    def next(self, step: Step) -> StepBatch:
        version = step.number - 1  # of the policy; the next round starts after the ready steps
        self._groups.begin_step(step, version + len(self._ready))
        while not self._ready or self._groups.is_due_early(version + len(self._ready), step):
            self._collate_round(step)
        work, metrics = self._ready.popleft(), MetricAccumulator()
        metrics.extend(work.metrics)
        for sampled_by in work.versions:
            metrics.log("staleness/mean", version - sampled_by)
            metrics.add("staleness/max", version - sampled_by, "max")
        return attrs.evolve(work, metrics=metrics)

    def _collate_round(self, now: Step) -> None:
        """Sample the round that follows the ready steps, and queue its work."""
        first, uses = now.number + len(self._ready), self._settings.num_iterations
        batches, works = self._collector.batches(attrs.evolve(now, number=first), now), []
        reseed(self._settings.seed, first, "collate")
        for index, batch in enumerate(batches):
            numbers = [first + index + len(batches) * use for use in range(uses)]
            steps, groups = [attrs.evolve(now, number=number) for number in numbers], batch.groups
            work = self._collator(
                [group.task.row for group in groups], groups, steps[0], self._drawn
            )
            work.metrics.extend(batch.metrics)
            examples = list(work.batch.examples)
            planned = [number for number in numbers if number <= now.total]
            self._groups.collated(now.number, groups, examples, planned)
            if not batch.is_fresh:
                work = self._with_sampler_logprobs(work, steps)
            elif numbers != [now.number]:  # only that step meets the policy that sampled
                work = attrs.evolve(work, old_logprobs=self._policy_logprobs(work, steps))
            versions = [now.number - 1 if batch.is_fresh else version_of(g) for g in groups]
            works.append(attrs.evolve(work, versions=tuple(v for v in versions if v is not None)))
        self._ready.extend(works * uses)
        # Last, since a listener may draw random numbers, and runs in only one of the processes.
        for number, (batch, work) in enumerate(zip(batches, works, strict=True), first):
            self._events.send(
                "collate", step=number, groups=batch.groups, examples=work.batch.examples
            )

    def _policy_logprobs(self, work: StepBatch, steps: list[Step]) -> torch.Tensor:
        """As the policy is now, and only as far as the later `steps` will read them."""
        batch, objective = work.batch, self._objective
        needed = set(range(len(batch.examples)))
        if needed and not objective.before_step:  # else their plans cannot be known yet
            plans = [plan_step(objective, batch, step) for step in steps]
            needed = {i for plan in plans if OLD_LOGPROBS in plan.readings for i in plan.examples}
        part, where = selector(batch)(sorted(needed))
        old = torch.zeros(len(batch.ids), device=batch.ids.device)
        old[where["token"]] = objective.learner.read(part.sequences, [LOGPROBS])[LOGPROBS]
        return old

    def _with_sampler_logprobs(self, work: StepBatch, steps: list[Step]) -> StepBatch:
        """For stale groups, whose policy is gone. Tokens that were not sampled, as in an expert's
        rows or a corrected answer, get the present policy's log-probs."""
        old = put(sampler_logprobs(work.batch), work.batch.ids.device)
        if old.isnan().any():
            old = torch.where(old.isnan(), self._policy_logprobs(work, steps), old)
        if work.batch.examples and "sampler_logprobs" not in work.batch.extras:
            self._notify(
                f"{self._collator} leaves out the sampler's log-probs, so stale samples are "
                "trained as if on-policy. Make sequences with Rollout.sequences()."
            )
        return attrs.evolve(work, old_logprobs=old)

    def stepped(self, line: Mapping[str, float]) -> dict[str, float]:
        return self._groups.stepped(line)

    def committed(self, step: int, *, finished: bool) -> None:
        self._groups.commit(step, finished=finished)

    def state_dict(self) -> dict[str, Any]:
        """With the work that has been collated and not yet used."""
        works = list(dict.fromkeys(self._ready))
        return {
            **self._collector.state_dict(),
            "drawn": dict(self._drawn),
            "order": [works.index(work) for work in self._ready],
            "works": [work.state_dict() for work in works],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._collector.load_state_dict(state)
        self._drawn = Counter(state["drawn"])
        works = [
            StepBatch.restored(work, self._objective.learner.device) for work in state["works"]
        ]
        self._ready = deque(works[index] for index in state["order"])
