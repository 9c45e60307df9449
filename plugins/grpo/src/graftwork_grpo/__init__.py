"""Group relative policy optimisation (arXiv:2402.03300): favour a group's better rollouts.

loss per token = -min(r * A, clip(r, 1 - epsilon, 1 + epsilon_high) * A) + beta * r * KL
r = policy / old policy;  A = (reward - the group's mean) / the group's deviation
"""

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import torch
from attrs.validators import ge, gt, optional
from torch import Tensor

import graftwork as gw

__all__: list[str] = []


@attrs.frozen(kw_only=True)
class Options:
    beta: float = attrs.field(default=0.0, validator=ge(0))
    """The weight of the KL term. At 0, no reference model is loaded."""
    epsilon: float = attrs.field(default=0.2, validator=gt(0))
    """How far the ratio may move before it is clipped."""
    epsilon_high: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The same above 1, if it is to differ."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What the loss is averaged over: the step's tokens (dapo), each rollout's tokens and then the
    rollouts (grpo), or `max_completion_length` tokens a rollout (dr_grpo)."""
    scale_rewards: Literal["group", "none"] = "group"
    """Whether advantages are divided by the group's standard deviation."""
    mask_truncated_completions: bool = False
    """Leave rollouts that hit the length limit out of the loss. They stay in the baseline."""


algorithm = gw.Algorithm(
    options=Options,
    rows=gw.prompt_rows,
    online=True,
    models=lambda options: {"reference": gw.REFERENCE} if options.beta else {},
    defaults={"learning_rate": 1e-6},
)


@gw.hookimpl
def graftwork_setup(settings: Mapping[str, Any]) -> None:
    if settings["num_generations"] < 2:
        raise gw.OptionError(
            "grpo compares rollouts with each other. Set num_generations to 2 or more."
        )


@gw.hookimpl
def graftwork_collate(groups: list[gw.Group], options: Options) -> list[gw.Example]:
    examples = []
    for group in groups:
        rewards = [rollout.reward for rollout in group.rollouts]
        advantages = gw.group_advantages(rewards, scale=options.scale_rewards == "group")
        for rollout, advantage in zip(group.rollouts, advantages, strict=True):
            kept = not (options.mask_truncated_completions and rollout.truncated)
            extras = {"advantage": advantage, "kept": kept}
            examples.append(gw.Example(rollout.sequences(), extras=extras))
    return examples


@gw.hookimpl
def graftwork_loss(
    batch: gw.Batch, scores: gw.Scores, options: Options, settings: Mapping[str, Any]
) -> gw.Loss:
    policy, spread = scores["policy"], batch.example_of_token
    kept = batch.example_extras["kept"]  # [E]
    advantage = batch.example_extras["advantage"]  # [E]

    def average(values: Tensor, support: Tensor) -> gw.Term:  # [T], [E]
        if options.loss_type == "dapo":
            return gw.per_token(values, mask=kept[spread], support=support[spread])
        if options.loss_type == "grpo":
            return gw.per_example(batch.mean_examples(values), mask=kept, support=support)
        total = batch.sum_examples(values) / settings["max_completion_length"]
        return gw.per_example(total, mask=kept, support=support)

    ratio = torch.exp(policy.logprobs - policy.old_logprobs)  # [T]
    low, high = 1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon)
    gain = advantage[spread]  # [T]
    surrogate = torch.minimum(ratio * gain, ratio.clamp(low, high) * gain)
    terms = {"policy": average(-surrogate, advantage != 0)}

    below, above = (ratio < low) & (gain < 0), (ratio > high) & (gain > 0)
    metrics = {
        "entropy": policy.entropy,
        "clip_ratio/low_mean": below,
        "clip_ratio/high_mean": above,
        "clip_ratio/region_mean": below | above,
    }
    if options.beta:
        # The tokens came from the old policy. The ratio makes this the KL of the current one, in
        # gradient as well as in value.
        metrics["kl"] = ratio * gw.kl_estimate(policy.logprobs, scores["reference"].logprobs)
        terms["kl"] = average(options.beta * metrics["kl"], kept)
    return gw.Loss(terms, metrics=metrics)
