"""The checks of a reward function, which need no training."""

from collections.abc import Mapping
from math import isclose
from typing import Any

import graftwork as gw
from graftwork.testing import tiny_tokenizer
from graftwork.testing._harness import questions
from graftwork.testing._subject import Failure, PluginUnderTest

_REPLIES = ("2", "", "<think>so</think> It is 11", " \n", "Größe ∞ 😀", '{"a": [1')


class RewardHarness:
    def __init__(self, subject: PluginUnderTest, case: Mapping[str, Any]) -> None:
        self._subject, self._options = subject, dict(case)
        self._rows = self._options.pop("dataset", questions())
        if not isinstance(self._rows, list) or not all(isinstance(r, dict) for r in self._rows):
            raise gw.OptionError(
                'Give a reward\'s rows as a list, under "dataset" in conformance.json.'
            )

    def groups(self, *, chat: bool, replies: tuple[str, ...] = _REPLIES) -> list[gw.Group]:
        tokenizer, groups = tiny_tokenizer(), []

        def message(role: str, text: Any) -> Any:
            return [{"role": role, "content": text}] if chat and isinstance(text, str) else text

        for number, columns in enumerate(self._rows[:3]):
            rollouts = []
            for reply in (*replies, "no " * 90 * (number + 1), str(columns.get("answer", "3"))):
                ids = [*tokenizer.encode(reply), tokenizer.eos_token_id]
                known: Any = {"context_ids": [1], "policy_version": 0, "finish_reason": "stop"}
                turn = gw.Turn(sampled_ids=ids, logprobs=[0.0] * len(ids), **known)
                rollouts.append(gw.Rollout([turn], message("assistant", reply)))
            row = {**columns, "prompt": message("user", columns.get("prompt", ""))}
            groups.append(gw.Group(gw.Task(number, gw.Row(row, f"row {number + 1}")), rollouts))
        return groups

    def score(self, *calls: list[gw.Group]) -> list[float | None]:
        with self._subject.fresh() as reference:
            scored = [
                gw.reward(groups, reward_funcs=[reference], **self._options) for groups in calls
            ]
        return [r.reward for groups in scored for group in groups for r in group.rollouts]

    def accepted_groups(self) -> list[gw.Group]:
        """Conversations or, for a reward that takes only those, plain texts."""
        try:
            self.score(self.groups(chat=True, replies=()))
        except gw.PluginError:
            groups = self.groups(chat=False)
        else:
            groups = self.groups(chat=True)
        try:
            self.score(groups)
        except gw.PluginError as error:
            raise Failure(
                f"{error}\nIt was given ordinary, empty, long and malformed completions. If it "
                "needs other columns, put rows in conformance.json."
            ) from error
        return groups


def scores(harness: RewardHarness) -> None:
    """any completion gets a finite score or None"""
    if all(score is None for score in harness.score(harness.accepted_groups())):
        raise Failure(
            "Every completion got None, so nothing would be learnt.\n"
            'If it needs other columns, give rows as "dataset" in conformance.json.'
        )


def law_a(harness: RewardHarness) -> None:
    """law A: a group's scores are the same however a step is split"""
    groups = harness.accepted_groups()
    together, alone = harness.score(groups), harness.score(*([group] for group in groups))
    for ours, theirs in zip(together, alone, strict=True):
        if (ours is None) != (theirs is None) or not isclose(ours or 0, theirs or 0, abs_tol=1e-5):
            raise Failure(
                f"A completion scores {ours} in a batch with other groups and {theirs} without "
                "them.\nEach process and explorer scores only its own groups. Compare completions "
                "within a group at most, and keep nothing from one call to the next."
            )


CHECKS = (scores, law_a)
