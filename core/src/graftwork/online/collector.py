"""Fills an online run's batches: tasks are explored and put through the operators until there are
enough groups."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from math import ceil
from typing import Any

import attrs

from graftwork.api.errors import PluginError, TrainingError
from graftwork.api.hookspecs import Notify
from graftwork.api.records import Group, Step
from graftwork.api.settings import CoreOptions
from graftwork.metrics import MetricAccumulator
from graftwork.online.explorer import groups_of
from graftwork.online.groups import InProcessGroups
from graftwork.online.missing import Outages, RewardLog, reward_names, with_step_means
from graftwork.online.reward_metrics import summarise
from graftwork.online.rewards import check_rewarded
from graftwork.online.tasks import Tasks
from graftwork.processes.seeding import reseed
from graftwork.registry.manager import Hooks, Provider

HOPELESS = 8
"""A run stops once this many tasks of a step have failed and none has succeeded."""
PATIENCE = 10
"""How many steps in a row may teach nothing before the user is told."""


@attrs.frozen
class GroupBatch:
    groups: list[Group]
    metrics: MetricAccumulator
    is_fresh: bool
    """Whether the policy as it is now sampled them all."""


@attrs.define
class _Round:
    """What has been sampled for the batches of one round."""

    groups: list[Group] = attrs.field(factory=list)
    accepted: list[Group] = attrs.field(factory=list)
    failures: list[str] = attrs.field(factory=list)
    removed: Counter[str] = attrs.field(factory=Counter)
    metrics: MetricAccumulator = attrs.field(factory=MetricAccumulator)
    is_fresh: bool = True


def version_of(group: Group) -> int | None:
    """The oldest version of this run's policy that sampled in a group."""
    versions = (turn.policy_version for rollout in group.rollouts for turn in rollout.turns)
    return min((version for version in versions if version is not None), default=None)


class GroupCollector:
    def __init__(
        self,
        hooks: Hooks,
        source: InProcessGroups,
        tasks: Tasks,
        reward_log: RewardLog,
        settings: CoreOptions,
        notify: Notify,
        *,
        needs_reward: bool,
        may_be_stale: bool,
    ) -> None:
        self.source, self._schedule, self.tasks = source, source.schedule, tasks
        self._settings, self._notify, self._reward_log = settings, notify, reward_log
        self._needs_reward, self._may_be_stale = needs_reward, may_be_stale
        self._operators = hooks.all("graftwork_operate")
        self._has_other_terms = len(hooks.all("graftwork_loss")) > 1
        is_shuffled = settings.shuffle and tasks.selector is None
        self._outages = Outages(settings.max_unscored_steps, is_shuffled, len(tasks.dataset))
        self._rounds_without: Counter[str] = Counter()
        self._has_reported_failure = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "lineage": self.source.publisher.lineage,
            "tasks": self.tasks.count,
            "pending": list(self.tasks.pending),
            "lowest_scores": self._reward_log.lowest,
            "unscored": self._outages.counts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.publisher.lineage = state["lineage"]
        self.tasks.count, self.tasks.pending = state["tasks"], deque(state["pending"])
        self._reward_log.lowest = state.get("lowest_scores", {})
        self._outages.counts = state.get("unscored", {})

    def batches(self, step: Step, now: Step) -> list[GroupBatch]:
        """The batches of the round that begins with `step`, while the trainer is at step `now`.

        Steps count from 1, and step N trains version N - 1 of the policy.
        """
        sizes, settings = self.tasks.sizes(step.number - 1, step.total), self._settings
        count, oldest = len(sizes), self._schedule.oldest(step.number - 1, step.total)
        wanted_old = self.tasks.replayed * count
        old = self.source.replay(wanted_old, oldest, settings) if wanted_old else []
        sampled = self._fill(sum(sizes) - len(old), step, now)
        if old or len(sampled.accepted) < sum(sizes):
            sizes = [len(sampled.accepted[first::count]) for first in range(count)]
        as_rewarded = {group.task.number: group for group in sampled.groups}
        batches, accepted = [], iter(sampled.accepted)
        for index, size in enumerate(sizes):
            groups, metrics = [next(accepted) for _ in range(size)], MetricAccumulator()
            # What the operators let through says little about how good the policy is.
            judged = (
                sampled.groups if self._operators else [as_rewarded[g.task.number] for g in groups]
            )
            if judged:
                summarise(judged, metrics, self._reward_log)
            metrics.extend(sampled.metrics)
            if sampled.removed or sampled.failures:
                metrics.log("groups/sampled", len(sampled.groups) / count)
                metrics.log("groups/accepted", size)
                for name, removed in sampled.removed.items():
                    metrics.log(f"groups/removed_by/{name}", removed / count)
            if settings.replay_fraction:
                metrics.log("groups/replayed", len(old[index::count]))
            is_fresh = sampled.is_fresh and not old
            batches.append(GroupBatch(groups + old[index::count], metrics, is_fresh))
        return batches

    def _fill(self, wanted: int, step: Step, now: Step) -> _Round:
        sampled = _Round()
        step = attrs.evolve(step, log=sampled.metrics.log)
        for attempt in range(self._settings.max_refills + 1):
            groups = self._explore(wanted - len(sampled.accepted), step, now, attempt, sampled)
            reseed(self._settings.seed, step.number, f"operate {attempt}")
            for operator in self._operators:
                name, before = operator.plugin.name, groups
                groups = _operate(operator, groups, step)
                sampled.removed[name] += len(before) - len(groups)
                self.source.operated(now.number, name, before, groups)
            sampled.accepted += groups
            is_hopeless = not sampled.groups and len(sampled.failures) >= HOPELESS
            if len(sampled.accepted) >= wanted or is_hopeless:
                break
        else:
            self._notify(
                "A batch was not full after max_refills further rounds of sampling, so its step "
                "trained on fewer groups. `groups/accepted` counts them."
            )
        self._check(sampled, step)
        return sampled

    def _explore(
        self, count: int, step: Step, now: Step, attempt: int, sampled: _Round
    ) -> list[Group]:
        version, tasks = now.number - 1, self.tasks
        if count > len(tasks.pending):
            self.source.order(tasks.add(count - len(tasks.pending), step, attempt))
        taken = tasks.take(count)
        # In place of the tasks that this round took from later ones.
        self.source.order_ahead(step.number - 1 + self._schedule.round_steps, now)
        outcomes, logged, is_current = self.source.take(taken, step, version)
        groups = groups_of(outcomes)
        sampled.groups += groups
        sampled.metrics.extend(logged)
        sampled.failures += [f"{o.task.row.place}: {o.failure}" for o in outcomes if not o.rollouts]
        sampled.is_fresh &= is_current
        if self._reward_log.is_filled:
            groups = with_step_means(groups, sampled.groups, self._reward_log.weights)
        if not self._may_be_stale:
            return groups
        turns = (turn for group in groups for rollout in group.rollouts for turn in rollout.turns)
        sampled.is_fresh &= all(turn.policy_version == version for turn in turns)
        oldest = self._schedule.oldest(step.number - 1, step.total)
        kept = [g for g in groups if (sampled_by := version_of(g)) is None or sampled_by >= oldest]
        if len(kept) < len(groups):
            sampled.removed["max_staleness"] += len(groups) - len(kept)
            self.source.operated(now.number, "max_staleness", groups, kept)
            self._notify(
                "A group had turns older than max_staleness allows, and was not trained on. "
                "`groups/removed_by/max_staleness` counts them."
            )
        return kept

    def _check(self, sampled: _Round, step: Step) -> None:
        """Stop a run that has no groups or no rewards, and tell of rewards that teach nothing."""
        failures = sampled.failures
        if not sampled.groups:
            raise TrainingError(
                f"All {len(failures)} tasks of a step failed. The first was {failures[0]}\n"
                "Fix that, then rerun with --resume."
            )
        rollouts = [rollout for group in sampled.groups for rollout in group.rollouts]
        if self._needs_reward:
            check_rewarded(rollouts)
        if failures:
            sampled.metrics.log("groups/failed", len(failures))
            if not self._has_reported_failure:
                self._notify(f"A task failed; `groups/failed` counts them. {failures[0]}")
            self._has_reported_failure = True
        self._outages.check(sampled.groups, self._settings.steps_per_generation, step.total)

        for name in reward_names(rollouts):
            notice = (
                f'The reward "{name}" has returned only None for several steps. Check the columns '
                "that it reads."
            )
            self._tell_if_lasting(notice, all(r.rewards.get(name) is None for r in rollouts), step)
        if self._needs_reward and self._has_other_terms:  # which keep the gradient from being 0
            notice = (
                "All rollouts have had the same reward for several steps, so only the add-ons' "
                "loss terms give a gradient."
            )
            self._tell_if_lasting(notice, len({r.reward for r in rollouts}) == 1, step)

    def _tell_if_lasting(self, notice: str, applies: bool, step: Step) -> None:
        self._rounds_without[notice] = self._rounds_without[notice] + 1 if applies else 0
        if self._rounds_without[notice] >= min(
            PATIENCE, ceil(step.total / self._schedule.round_steps)
        ):
            self._notify(notice)


def _operate(operator: Provider, groups: list[Group], step: Step) -> list[Group]:
    given = operator(groups=list(groups), step=step) if groups else []
    if not isinstance(given, Iterable):
        raise PluginError(f"{operator} must return the list of groups that it keeps.")
    kept = list(given)
    if len(kept) > len(groups) or not all(isinstance(group, Group) for group in kept):
        raise PluginError(f"{operator} must return some of the groups, changed or not.")
    return [group for group in kept if group.rollouts]
