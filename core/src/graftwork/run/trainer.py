"""Turns one step's examples into a gradient, in micro-batches that cannot change it."""

from collections.abc import Callable

import attrs
import torch
from accelerate import Accelerator
from torch import Tensor

from graftwork.batch import Batch, select
from graftwork.errors import PluginError
from graftwork.manager import Hooks
from graftwork.model.scorer import Scorer
from graftwork.records import Step
from graftwork.run.metrics import Means
from graftwork.run.objective import LOGPROBS, OLD_LOGPROBS, Objective, Plan, active
from graftwork.scores import Reading


@attrs.frozen(eq=False)
class Work:
    """What one step trains on."""

    batch: Batch
    metrics: Means
    """From sampling, rewards and collate."""
    old_logprobs: Tensor | None = None
    """Needed only if the policy has changed since the batch was collated."""


class Trainer:
    def __init__(
        self, hooks: Hooks, scorer: Scorer, accelerator: Accelerator, router_coef: float
    ) -> None:
        self._scorer, self._accelerator = scorer, accelerator
        self._forward = accelerator.prepare_model(scorer)
        self._before_step = hooks.all("graftwork_before_step")
        self._objective = Objective(hooks.all("graftwork_loss"), scorer, router_coef)

    def freeze(self, work: Work, steps: list[Step]) -> Work:
        """Keep the policy's present log-probs, as far as the later `steps` will read them."""
        batch = work.batch
        needed = set(range(len(batch.examples)))
        if needed and not self._before_step:  # else their plans cannot be known yet
            plans = [self._objective.plan(batch, step) for step in steps]
            needed = {i for plan in plans if OLD_LOGPROBS in plan.readings for i in plan.examples}
        part, where = select(batch, sorted(needed))
        old = torch.zeros(len(batch.ids), device=batch.ids.device)
        old[where["token"]] = self._scorer.frozen(part.sequences, [LOGPROBS])[LOGPROBS]
        return attrs.evolve(work, old_logprobs=old)

    def accumulate(
        self, work: Work, step: Step, terms: Means, metrics: Means, *, learn: bool
    ) -> None:
        """Add the step's terms and metrics to the means and, if `learn`, run the backward pass."""
        batch = work.batch
        metrics.extend(work.metrics)
        if not batch.examples:
            return
        for provider in self._before_step:
            provider(batch=batch, score=self._scorer.score, step=step)
        plan = self._objective.plan(batch, step)
        for name, count in plan.denominators.items():
            terms.add(name, 0.0, count)

        strayed: list[tuple[str, Tensor]] = []
        for part in self._scorer.split(batch.examples[index].sequences for index in plan.examples):
            micro, where = select(batch, [plan.examples[index] for index in part])
            old = None if work.old_logprobs is None else work.old_logprobs[where["token"]]
            with torch.set_grad_enabled(learn):
                loss = self._objective(micro, self._score(micro, plan, old, learn), step)
                if loss.terms.keys() != plan.active.keys():
                    raise PluginError(
                        f"The loss gave the terms {', '.join(plan.active)} for the whole step, and "
                        f"{', '.join(loss.terms)} for a part of it.\nReturn the same terms always."
                    )
                total = torch.zeros((), device=self._scorer.device)
                for name, term in loss.terms.items():
                    flags = active(term)
                    strayed.append((name, (flags != plan.active[name][where[term.unit]]).any()))
                    value = torch.where(flags, term.values, 0).float().sum()
                    terms.add(name, value.detach(), 0)
                    total = total + value / max(plan.denominators[name], 1)
            if total.requires_grad:
                self._accelerator.backward(total)
            for name, values in loss.metrics.items():
                metrics.add(name, values.detach().float().sum(), values.numel())

        for name, differs in strayed:  # read last, so that the device is never kept waiting
            if differs:
                raise PluginError(
                    f'The mask or support of the term "{name}" depends on scores or on the '
                    "split, so it cannot be counted beforehand.\nMultiply the values by it, or "
                    "work it out in graftwork_before_step."
                )

    def _score(
        self, micro: Batch, plan: Plan, old: Tensor | None, learn: bool
    ) -> Callable[[Reading], Tensor]:
        readings = [reading for reading in plan.readings if reading != OLD_LOGPROBS]
        on_policy = OLD_LOGPROBS in plan.readings and old is None
        if on_policy and LOGPROBS not in readings:
            readings.append(LOGPROBS)
        results = self._forward(micro.sequences, readings, plan.differentiable if learn else ())
        if on_policy or old is not None:
            results[OLD_LOGPROBS] = results[LOGPROBS].detach() if on_policy else old

        def read(reading: Reading) -> Tensor:
            if reading not in results:
                raise PluginError(
                    f"The loss read {reading.field} for a micro-batch, but not for its step.\n"
                    "Read the same scores whatever the values are."
                )
            value: Tensor = results[reading]
            return value

        return read
