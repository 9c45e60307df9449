"""A run's metrics on held-out rows, and which checkpoint is best by them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import ceil, inf, isfinite
from typing import Any

import attrs

from graftwork.api.errors import OptionError, suggest
from graftwork.api.records import Group, Step
from graftwork.api.settings import CoreOptions, EvaluationOptions
from graftwork.data.dataset import Dataset
from graftwork.metrics import MetricAccumulator, losses, of_source
from graftwork.online.generation_eval import GenerationEval
from graftwork.processes import signals
from graftwork.processes.seeding import reseed
from graftwork.registry.manager import Plugin, copy_states
from graftwork.training.collator import Collator, StepBatch
from graftwork.training.gradient import accumulate_gradient
from graftwork.training.objective import Objective


@attrs.frozen(kw_only=True)
class Validator:
    objective: Objective
    collator: Collator | None
    """`None` if no loss is wanted."""
    rows: Dataset | None
    """`None` for an online algorithm, whose loss is that of the generated groups."""
    generation: GenerationEval | None
    plugins: list[Plugin]
    settings: CoreOptions
    keep_batch: Callable[[str, MetricAccumulator, MetricAccumulator], None] | None = None
    """Gets each batch's source, terms and metrics."""

    def __call__(self, taken: int, total: int) -> dict[str, float]:
        """After `taken` steps. Each term is averaged over the whole set, and plugins work on a
        copy of their state."""
        terms, metrics = MetricAccumulator(), MetricAccumulator()
        step = Step(number=max(taken, 1), total=total, log=metrics.log, evaluating=True)
        states, copies = [plugin.state for plugin in self.plugins], copy_states(self.plugins)
        by_source: dict[str, float] = {}
        try:
            for plugin in self.plugins:
                plugin.state = copies[plugin.name]
            groups = self.generation(step, taken, metrics) if self.generation else []
            for source, works in self._works(self.collator, groups, step) if self.collator else ():
                own_terms, own = MetricAccumulator(), MetricAccumulator()
                for work in works:
                    batch = accumulate_gradient(self.objective, work, step)
                    own_terms.extend(batch[0])
                    own.extend(batch[1])
                    if self.keep_batch:
                        processes = self.objective.learner.processes
                        self.keep_batch(source, *(part.gathered(processes) for part in batch))
                terms.extend(own_terms)
                metrics.extend(own)
                if source:
                    found = self._result(own_terms, own)
                    by_source |= {of_source(source, name): value for name, value in found.items()}
        finally:
            for plugin, state in zip(self.plugins, states, strict=True):
                plugin.state = state
        found = self._result(terms, metrics) | by_source
        return {f"eval_{name}": value for name, value in found.items()}

    def _result(self, terms: MetricAccumulator, metrics: MetricAccumulator) -> dict[str, float]:
        processes = self.objective.learner.processes
        terms, metrics = terms.gathered(processes), metrics.gathered(processes)
        # A mean over no examples is not 0, which would pass for the best of losses.
        return metrics.result() | (losses(terms) if terms.result() else {})

    def _works(
        self, collator: Collator, groups: list[Group], step: Step
    ) -> Iterator[tuple[str, Iterator[StepBatch]]]:
        """Source by source: no batch has rows of two."""
        size, drawn = self.settings.batch_size, Counter[str]()
        reseed(self.settings.seed, step.number, "evaluate")

        def works(rows: Dataset | None, own: list[Group]) -> Iterator[StepBatch]:
            for number in range(ceil(len(rows or own) / size)):
                self.objective.learner.processes.on_all(signals.check)
                part = own[number * size : (number + 1) * size]
                batch = rows.batch(number, size) if rows else [group.task.row for group in part]
                yield collator(batch, part, step, drawn)

        if self.rows:
            return ((source, works(own, [])) for source, own in self.rows.by_source().items())
        sources = dict.fromkeys(group.task.row.source for group in groups)
        return ((s, works(None, [g for g in groups if g.task.row.source == s])) for s in sources)


class Best:
    def __init__(self, options: EvaluationOptions, rewarded: bool) -> None:
        name = options.metric_for_best_model or ("reward" if rewarded else "loss")
        self.metric = f"eval_{name.removeprefix('eval_')}"
        greater, restore = options.greater_is_better, options.load_best_model_at_end
        self._sign = 1 if ("loss" not in name if greater is None else greater) else -1
        self._patience = options.early_stopping_patience
        self._threshold = options.early_stopping_threshold
        self.restores = bool(self._patience) if restore is None else restore
        self.saves_each_best = bool(
            self.restores or self._patience or options.metric_for_best_model or greater is not None
        )
        """Whether each new best is to be saved. Otherwise it is the best of those saved anyway."""
        self.step: int | None = None
        self._value: float | None = None
        self._stale = 0
        """How many evaluations in a row have not improved on it."""

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "value": self._value, "stale": self._stale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self._value, self._stale = state["step"], state["value"], state["stale"]

    def record(self) -> dict[str, Any]:
        """Its part of run.json."""
        best = {"checkpoint": f"checkpoint-{self.step}", self.metric: self._value}
        return {} if self.step is None else {"best": best}

    def check(self, line: Mapping[str, float]) -> None:
        if self.metric not in line and self.saves_each_best and self.step is None:
            offered = [name for name in line if name.startswith("eval_")]
            raise OptionError(
                f"Evaluation gives no {self.metric}.{suggest(self.metric, offered)}\n"
                f"Set metric_for_best_model to one of {', '.join(offered)}."
            )

    def judge(self, line: Mapping[str, float], *, saved: bool) -> bool:
        """Take in a line with an evaluation, and say whether it is the new best."""
        self.check(line)
        if not (saved or self.saves_each_best):
            return False
        value, best = line.get(self.metric, float("nan")), self._value
        first_gain = inf if isfinite(value) else -inf
        gain = first_gain if best is None else self._sign * (value - best)
        self._stale = 0 if gain > self._threshold else self._stale + 1
        if gain > 0:
            self.step, self._value = int(line["step"]), value
        return bool(gain > 0)

    def reason_to_stop(self) -> str | None:
        if self._patience is None or self._stale < self._patience:
            return None
        return f"{self.metric} has not improved in {self._patience} evaluations"
