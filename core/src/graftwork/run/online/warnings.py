"""Tells the user when an online run's groups cannot teach, and stops one that has none."""

from collections.abc import Callable
from math import ceil

from graftwork.errors import OptionError, TrainingError
from graftwork.manager import Hooks
from graftwork.records import Group, Step
from graftwork.run.metrics import Means
from graftwork.run.online.schedule import Schedule

PATIENCE = 10
"""How many steps in a row may teach nothing before the user is told."""


class Warnings:
    def __init__(
        self, hooks: Hooks, schedule: Schedule, notify: Callable[[str], None], *, needs_reward: bool
    ) -> None:
        self._span, self._notify, self._needs_reward = schedule.span, notify, needs_reward
        self._has_other_terms, self._has_failed = len(hooks.all("graftwork_loss")) > 1, False
        self._silences: dict[str, int] = {}

    def short_batch(self) -> None:
        self._notify(
            "A batch was not full after max_refills further rounds of sampling, so its step "
            "trained on fewer groups. `groups/accepted` counts them."
        )

    def too_stale(self) -> None:
        self._notify(
            "A group had turns older than max_staleness allows, and was not trained on. "
            "`groups/removed_by/max_staleness` counts them."
        )

    def watch(self, groups: list[Group], step: Step) -> None:
        """Tell of rewards that teach nothing, where another term keeps the gradient alive."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        silent = {
            f'The reward "{name}" has given no score for a while. Check its columns.': all(
                rollout.rewards.get(name) is None for rollout in rollouts
            )
            for name in dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
        }
        if self._needs_reward and self._has_other_terms:
            notice = (
                "All rollouts have had one reward for a while, so only the add-ons are teaching."
            )
            silent[notice] = len({rollout.reward for rollout in rollouts}) == 1
        for notice, is_silent in silent.items():
            self._silences[notice] = (self._silences.get(notice, 0) + 1) * is_silent
            if self._silences[notice] >= min(PATIENCE, ceil(step.total / self._span)):
                self._notify(notice)

    def conclude(self, groups: list[Group], failures: list[str], metrics: Means) -> None:
        if not groups:
            raise TrainingError(
                f"All {len(failures)} tasks of a step failed. The first was "
                f"{failures[0]}\nMend that, and go on with resume."
            )
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        if self._needs_reward and not any(r.rewards or r.reward is not None for r in rollouts):
            raise OptionError(
                "Nothing rewards the rollouts. Give a reward as --reward_funcs file.py:function."
            )
        if failures:
            metrics.log("groups/failed", len(failures))
            if not self._has_failed:
                self._notify(f"A task failed; `groups/failed` counts them. {failures[0]}")
            self._has_failed = True
