"""The metrics on held-out rows: the algorithm's loss, and the rewards of what is generated."""

import copy

import attrs

from graftwork.data.dataset import Dataset
from graftwork.manager import Plugin, blame
from graftwork.model.processes import Processes
from graftwork.records import Group, Step
from graftwork.run.evaluation.examiner import Examiner
from graftwork.run.feed import Feed
from graftwork.run.metrics import Means, losses
from graftwork.run.trainer import Trainer


@attrs.frozen
class HeldOutLoss:
    feed: Feed
    trainer: Trainer
    rows: Dataset | None
    """`None` for an online algorithm, whose loss is that of the groups."""

    def __call__(self, groups: list[Group], step: Step, terms: Means, metrics: Means) -> None:
        for work in self.feed.held_out(self.rows or groups, step):
            self.trainer.accumulate(work, step, terms, metrics, learn=False)


@attrs.frozen
class Evaluator:
    loss: HeldOutLoss | None
    examiner: Examiner | None
    plugins: list[Plugin]
    processes: Processes

    def __call__(self, taken: int, total: int) -> dict[str, float]:
        """After `taken` steps. Each term is averaged over the whole set, and plugins work on a
        copy of their state."""
        terms, metrics = Means(), Means()
        step = Step(number=max(taken, 1), total=total, log=metrics.log, evaluating=True)
        states = [plugin.state for plugin in self.plugins]
        try:
            for plugin in self.plugins:
                culprit = f'Copying the state of the plugin "{plugin.name}" to evaluate'
                with blame(culprit, copy.deepcopy):
                    plugin.state = copy.deepcopy(plugin.state)
            groups = self.examiner(step, taken, metrics) if self.examiner else []
            if self.loss:
                self.loss(groups, step, terms, metrics)
        finally:
            for plugin, state in zip(self.plugins, states, strict=True):
                plugin.state = state
        terms, metrics = (Means.of(*self.processes.gather(own.sums())) for own in (terms, metrics))
        found = metrics.result() | (losses(terms) if self.loss else {})
        return {f"eval_{name}": value for name, value in found.items()}
