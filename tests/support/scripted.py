"""Rollouts with chosen tokens and rewards, for testing an online loss by itself."""

import graftwork as gw
from graftwork.testing import Scripted as Scripted


class Watcher:
    """An add-on that keeps the groups and the micro-batches of a run, and changes nothing."""

    def __init__(self):
        self.groups, self.calls = [], []

    @gw.hookimpl
    def graftwork_reward(self, groups):
        self.groups += groups
        return {}

    @gw.hookimpl
    def graftwork_loss(self, batch, scores):
        policy = scores["policy"]
        if policy.logprobs.grad_fn:  # made-up scores come from no computation
            self.calls.append((batch, policy.logprobs.detach().cpu(), policy.old_logprobs.cpu()))
        return gw.Loss({})

    @property
    def rollouts(self):
        return [rollout for group in self.groups for rollout in group.rollouts]


def varied(completion_ids, **_):
    """A reward that differs between almost any two completions."""
    return [sum(ids) % 101 / 101 for ids in completion_ids]
