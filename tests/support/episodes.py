"""Scripted rollouts of two turns, for checking an online loss off-policy."""

import attrs
import tiny
import torch
from scripted import Scripted

import graftwork as gw

PROMPT = [9, 10]
ANSWERS = [[20, 21, 22, 2], [23, 24, 2], [26] * 5, [27, 2]]


def row(*rewards):
    return {"prompt_ids": PROMPT, "script": list(zip(ANSWERS, rewards, strict=False))}


class TwoTurns(Scripted):
    """Each answer goes on after its first token in a new context, which makes two sequences."""

    @gw.hookimpl
    async def graftwork_rollout(self, task, step):
        def split(turn):
            for context, ids in ((PROMPT, turn.sampled_ids[:1]), ([7], turn.sampled_ids[1:])):
                yield attrs.evolve(
                    turn, context_ids=context, sampled_ids=ids, logprobs=[0] * len(ids)
                )

        whole = await super().graftwork_rollout(task, step)
        return [attrs.evolve(rollout, turns=split(*rollout.turns)) for rollout in whole]


def logprobs(model, n):
    first, rest = ANSWERS[n][:1], ANSWERS[n][1:]
    return torch.cat([tiny.logprobs(model, PROMPT, first), tiny.logprobs(model, [7], rest)])


def second_step(algorithm, train, gradient, rows, *, rate=0.02, **options):
    """The policy after one step; and the metrics and gradient of a second on the same batch."""
    options |= {"rollout": TwoTurns(), "num_iterations": 2}
    options |= {"optim": "sgd", "learning_rate": rate, "max_grad_norm": 0}
    policy = train(algorithm, rows, **options).model.cpu()
    line, moved = gradient(algorithm, rows, max_steps=2, **options)
    return policy, line, (moved - tiny.weights(tiny.model()) + tiny.weights(policy)) / rate
