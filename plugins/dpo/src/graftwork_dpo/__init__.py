"""Direct preference optimisation (arXiv:2305.18290): favour the chosen answer over the rejected.

loss = -log sigmoid(reward(chosen) - reward(rejected))
reward(answer) = beta * log(policy(answer) / reference(answer))
"""

import attrs
import torch.nn.functional as F

import graftwork as gw

__all__: list[str] = []


@attrs.frozen(kw_only=True)
class Options:
    beta: float = attrs.field(default=0.1, validator=attrs.validators.gt(0))
    """How tightly the policy is held to the reference."""


algorithm = gw.Algorithm(
    options=Options,
    rows=gw.preference_rows,
    models={"reference": gw.REFERENCE},
    defaults={"learning_rate": 1e-6},
)


@gw.hookimpl
def graftwork_collate(rows: list[gw.Row]) -> list[gw.Example]:
    return [gw.Example(row.sequences) for row in rows]


@gw.hookimpl
def graftwork_loss(batch: gw.Batch, scores: gw.Scores, options: Options) -> gw.Loss:
    policy = scores["policy"]
    # Subtract before summing: the sums are large and their difference is small.
    log_ratio = policy.logprobs - scores["reference"].logprobs  # [T]
    chosen, rejected = options.beta * batch.sum_sequences(log_ratio).view(-1, 2).T  # [E] each
    logprobs = batch.sum_sequences(policy.logprobs).view(-1, 2)  # [E, 2]
    return gw.Loss(
        {"dpo": gw.per_example(-F.logsigmoid(chosen - rejected))},
        metrics={
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
            "logps/chosen": logprobs[:, 0],
            "logps/rejected": logprobs[:, 1],
            "mean_token_accuracy": policy.greedy[batch.sequence_of_token % 2 == 0],
            "entropy": policy.entropy,
        },
    )
