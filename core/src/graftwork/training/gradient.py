"""Computes the gradient of a step, which does not depend on how it is split into micro-batches."""

from math import isfinite

import attrs
import numpy as np
import torch
from torch import Tensor

from graftwork.api.batch import Batch, example_of, put, sampler_logprobs, selector
from graftwork.api.errors import PluginError
from graftwork.api.records import Step
from graftwork.learner.protocol import Results
from graftwork.learner.reference_cache import REFERENCE_LOGPROBS
from graftwork.metrics import MetricAccumulator, losses, of_source
from graftwork.training.collator import StepBatch
from graftwork.training.objective import LOGPROBS, OLD_LOGPROBS, Objective, active
from graftwork.training.step_plan import StepPlan, plan_step

GAP = "sampling/sampling_logp_difference/mean"


@attrs.frozen
class Gradient:
    """Describes the gradient that the learner holds. It is the same in every process."""

    work: StepBatch
    losses: dict[str, float]
    metrics: dict[str, float]
    norm: float

    @property
    def is_finite(self) -> bool:
        return isfinite(self.losses["loss"]) and isfinite(self.norm)


def compute_gradient(
    objective: Objective, work: StepBatch, step: Step, logged: MetricAccumulator
) -> Gradient:
    """Leaves it in the learner. `logged` has the step's metrics so far."""
    learner, metrics = objective.learner, MetricAccumulator()
    terms, own_metrics = accumulate_gradient(objective, work, step)
    metrics.extend(logged)
    metrics.extend(own_metrics)
    terms, metrics = terms.gathered(learner.processes), metrics.gathered(learner.processes)
    return Gradient(work, losses(terms), metrics.result(), learner.gradient_norm())


def accumulate_gradient(
    objective: Objective, work: StepBatch, step: Step
) -> tuple[MetricAccumulator, MetricAccumulator]:
    """Add this process's share of the step to the learner's gradient, unless `step.evaluating`.

    Gives that share's loss terms and its metrics.
    """
    learner, batch, learns = objective.learner, work.batch, not step.evaluating
    terms, metrics = MetricAccumulator(), MetricAccumulator()
    metrics.extend(work.metrics)
    if not batch.examples:
        return terms, metrics
    step = attrs.evolve(step, log=metrics.log)
    objective.call_before_step(batch, step)
    plan = plan_step(objective, batch, step)
    for name, count in plan.denominators.items():
        terms.add(name, 0.0, count if learner.processes.is_main else 0)

    readings = [r for r in plan.readings if r != OLD_LOGPROBS]
    readings = [r for r in readings if r.field not in learner.unsupported_scores]
    is_on_policy = work.old_logprobs is None
    if is_on_policy and OLD_LOGPROBS in plan.readings and LOGPROBS not in readings:
        readings.append(LOGPROBS)
    cache = objective.cache if REFERENCE_LOGPROBS in readings else None
    # For all of the step or for none of it, so that every process runs the same models.
    needed = [batch.examples[index].sequences for index in plan.examples]
    if cache and cache.knows([sequence for example in needed for sequence in example], learns):
        readings.remove(REFERENCE_LOGPROBS)

    embed = objective.embed(step) if learns else None
    parts, select = learner.split(needed, shared=embed is None), selector(batch)
    by_source = _SourceLosses(work.sources, plan, learner.device) if work.sources else None
    mask_changes: list[tuple[str, Tensor]] = []

    def microbatch_loss(index: int, results: Results) -> Tensor:
        """Never waits for the device."""
        micro, where = select([plan.examples[number] for number in parts[index]])
        if work.old_logprobs is not None:
            results[OLD_LOGPROBS] = work.old_logprobs[where["token"]]
        elif OLD_LOGPROBS in plan.readings:
            results[OLD_LOGPROBS] = results[LOGPROBS].detach()
        if cache:
            cache.exchange(micro.sequences, learns, results, learner.device)
        loss, total = objective.of_microbatch(micro, results, plan.readings, plan.active, step), []
        for name, term in loss.terms.items():
            flags = active(term)
            mask_changes.append((name, (flags != plan.active[name][where[term.unit]]).any()))
            values = torch.where(flags, term.values, 0).float()
            if by_source:
                by_source.add(name, values, micro.index_in_step[example_of(micro, term.unit)])
            value = values.sum()
            terms.add(name, value.detach(), 0)
            total.append(value / max(plan.denominators[name], 1))
        metrics.take(loss)
        is_samplers_policy = learns and is_on_policy and embed is None
        if is_samplers_policy and LOGPROBS in results and GAP not in loss.metrics:
            _log_sampler_gap(micro, results[LOGPROBS].detach(), metrics)
        return sum(total[1:], total[0])

    def check_masks() -> None:
        for name, has_changed in mask_changes:
            if has_changed:
                raise PluginError(
                    f'The mask or support of the term "{name}" depends on scores or on the '
                    "micro-batch split, so it cannot be counted beforehand.\n"
                    "Multiply the values by it, or work it out in graftwork_before_step."
                )

    microbatches = [[sequence for number in part for sequence in needed[number]] for part in parts]
    number = step.number if learns else None
    learner.forward_backward(
        microbatches, readings, plan.differentiable, microbatch_loss, number, embed
    )
    learner.processes.on_all(check_masks)
    if cache:
        cache.share()
    if by_source:
        by_source.log(metrics, is_main=learner.processes.is_main)
    return terms, metrics


class _SourceLosses:
    """The loss that each source's examples would have in a step of their own."""

    def __init__(self, sources: tuple[str, ...], plan: StepPlan, device: torch.device) -> None:
        self._names = list(dict.fromkeys(sources))
        self._source = put([self._names.index(source) for source in sources], device)
        self._counts = {
            name: self._source[examples].bincount(minlength=len(self._names))
            for name, examples in plan.counted.items()
        }
        self._losses = torch.zeros(len(self._names), device=device)

    def add(self, term: str, values: Tensor, examples: Tensor) -> None:
        source = self._source[examples]
        self._losses.index_add_(
            0, source, values.detach() / self._counts[term][source].clamp(min=1)
        )

    def log(self, metrics: MetricAccumulator, *, is_main: bool) -> None:
        """Each process has a share of the sum, and one of them counts it."""
        counts = torch.stack([*self._counts.values()]).sum(0).tolist()
        for source, loss, count in zip(self._names, self._losses, counts, strict=True):
            if source and count:
                metrics.add(of_source(source, "loss"), loss, int(is_main))


def _log_sampler_gap(micro: Batch, logprobs: Tensor, metrics: MetricAccumulator) -> None:
    """How far the sampler was from the policy, which has not changed since."""
    if "sampler_logprobs" in micro.extras:
        given = sampler_logprobs(micro)
        gaps = (logprobs - put(given, logprobs.device)).abs()
        metrics.add(GAP, gaps.nansum(), int((~np.isnan(given)).sum()))
