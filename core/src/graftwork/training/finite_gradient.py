"""Calls `compute_gradient` again if memory runs out or fp16 overflows. If the gradient is still not
finite, finds the rows that are to blame, if any are."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from math import isfinite

import attrs

from graftwork.api.errors import DivergedError, TrainingError
from graftwork.api.records import Step
from graftwork.api.settings import CoreOptions
from graftwork.learner.protocol import has_finite_outputs
from graftwork.metrics import MetricAccumulator
from graftwork.model.hardware import is_out_of_memory
from graftwork.model.scorer import all_paths
from graftwork.processes.seeding import reseed
from graftwork.registry.manager import copy_states
from graftwork.terminal.messages import say
from graftwork.training.collator import StepBatch
from graftwork.training.gradient import Gradient, compute_gradient
from graftwork.training.objective import Objective

TOO_MANY = 4
"""This many bad rows, in steps in a row where they are the majority, are taken for divergence."""
_MOST_NOTICES = 20
_MOST_NAMED = 10


@attrs.define
class FiniteGradients:
    objective: Objective
    settings: CoreOptions
    notify: Callable[[str], None]
    _streak: int = 0
    _notices: int = 0

    def compute(self, work: StepBatch, step: Step, logged: MetricAccumulator) -> Gradient:
        """A finite gradient, or an error."""
        cache, writers = self.objective.cache, [p.plugin for p in self.objective.before_step]
        mark, states = cache.mark() if cache else (0, 0), copy_states(writers)

        def rewind() -> None:
            self.objective.learner.discard_gradient()
            if cache:
                cache.rewind(mark)
            for plugin in writers:
                plugin.put_state(copy.deepcopy(states[plugin.name]))

        def retry_until_done(part: StepBatch) -> Gradient:
            while (gradient := self._try(part, step, logged)) is None:
                rewind()
            return gradient

        def recompute_on(examples: list[int]) -> Gradient:
            rewind()
            return retry_until_done(work.only(sorted(examples)))

        gradient = retry_until_done(work)
        if gradient.is_finite:
            self._streak = 0
            return gradient
        problem = (
            f"At step {step.number} the loss is {gradient.losses['loss']:.4g} and the gradient "
            f"norm is {gradient.norm:.4g}, so the run stopped before that update."
        )
        rows = _examples_by_row(work)
        bad = self._find_bad_rows(rows, recompute_on, problem)
        named = "; ".join(bad if len(bad) <= _MOST_NAMED else [*bad[:_MOST_NAMED], "and others"])
        if bad and not self.settings.skip_bad_rows:
            raise TrainingError(
                f"{problem}\nThe cause is in {len(bad)} of its {len(rows)} rows: {named}.\nTo "
                "continue without such rows, rerun with --resume --skip_bad_rows."
            )
        rest = [index for place, indices in rows.items() if place not in bad for index in indices]
        if not bad or not (gradient := recompute_on(rest)).is_finite:
            raise TrainingError(
                f"{problem}\nNo single row causes it. If it was a hardware glitch, --resume will "
                "get past it. Otherwise look for an overflow or a division by 0 in the loss."
            )
        self._notices += 1
        report = self.notify if self._notices <= _MOST_NOTICES else say
        report(f"Step {step.number} leaves out rows whose loss or gradient is not finite: {named}.")
        return attrs.evolve(gradient, metrics={**gradient.metrics, "skipped_rows": len(bad)})

    def _try(self, work: StepBatch, step: Step, logged: MetricAccumulator) -> Gradient | None:
        """None if the learner has changed something, and wants another try."""
        learner, processes = self.objective.learner, self.objective.learner.processes
        reseed(self.settings.seed, step.number, "train")
        try:
            gradient = compute_gradient(self.objective, work, step, logged)
        except Exception as error:
            if not (processes.is_shared(error) and all(processes.gather(is_out_of_memory(error)))):
                raise
            lengths = [len(path) for s in work.batch.sequences for path in all_paths(s)]
            if (savings := learner.use_less_memory(max(lengths), sum(lengths))) is None:
                raise
            self.notify(f"Memory ran out in step {step.number}. Retrying it with {savings}.")
            return None
        has_overflowed = isfinite(gradient.losses["loss"]) and not isfinite(gradient.norm)
        return None if has_overflowed and learner.lower_loss_scale() else gradient

    def _find_bad_rows(
        self,
        rows: dict[str, list[int]],
        recompute_on: Callable[[list[int]], Gradient],
        problem: str,
    ) -> list[str]:
        """By bisection, with real passes: a NaN spreads to all that shares a micro-batch, and one
        that is only in the gradient shows in no row's loss."""

        def search(places: list[str]) -> Iterator[str]:
            if len(places) == 1:
                yield places[0]
                return
            for half in (places[: len(places) // 2], places[len(places) // 2 :]):
                if not recompute_on([index for place in half for index in rows[place]]).is_finite:
                    yield from search(half)

        advice = "Lower learning_rate, or try precision fp32."
        if not has_finite_outputs(self.objective.learner):
            raise DivergedError(f"{problem}\nThe weights have diverged. {advice}")
        bad: list[str] = []
        for place in search(list(rows)):
            bad.append(place)
            if 2 * len(bad) > len(rows) and self._streak + len(bad) >= TOO_MANY:
                raise DivergedError(
                    f"{problem}\nMost rows are affected, {bad[0]} among them, so the weights have "
                    f"diverged or the loss is wrong. {advice} In a loss of your own, look for a "
                    "division by 0, even outside its mask."
                )
        self._streak = self._streak + len(bad) if 2 * len(bad) > len(rows) else 0
        return bad


def _examples_by_row(work: StepBatch) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for index, place in enumerate(work.places or [""] * len(work.batch.examples)):
        rows[place or f"example {index + 1} of the step"].append(index)
    return rows
