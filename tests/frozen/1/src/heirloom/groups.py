"""Online: a clipped policy gradient on group advantages, with a KL penalty."""

import attrs
import torch

import graftwork as gw


@attrs.frozen(kw_only=True)
class Options:
    beta: float = 0.0
    """The weight of the penalty."""


algorithm = gw.Algorithm(
    options=Options,
    rows=gw.prompt_rows,
    online=True,
    models=lambda options: {"reference": gw.REFERENCE} if options.beta else {},
    defaults={"learning_rate": 0.05, "optim": "sgd", "num_generations": 3},
)


@gw.hookimpl
def graftwork_collate(groups):
    examples = []
    for group in groups:
        advantages = gw.group_advantages([rollout.reward for rollout in group.rollouts])
        for rollout, advantage in zip(group.rollouts, advantages):
            examples.append(gw.Example(rollout.sequences(advantage=advantage)))
    return examples


@gw.hookimpl
def graftwork_loss(batch, scores, options):
    policy, advantage = scores["policy"], batch.extras["advantage"]
    ratio = torch.exp(policy.logprobs - policy.old_logprobs)
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    terms = {"gain": gw.per_token(-gain, support=advantage != 0)}
    metrics = {"logprob": policy.logprobs}
    if options.beta:
        metrics["kl"] = gw.kl_estimate(policy.logprobs, scores["reference"].logprobs)
        terms["kl"] = gw.per_token(options.beta * metrics["kl"])
    return gw.Loss(terms, metrics=metrics)
