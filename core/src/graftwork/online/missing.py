"""Scores that are missing. Left out of a sum, one would count as 0, and a policy would learn to
lose the scores that are below that."""

from collections.abc import Collection, Iterable, Mapping
from math import prod
from statistics import fmean

import attrs

from graftwork.api.errors import TrainingError
from graftwork.api.records import Group, Rollout

Weights = Mapping[str, float]


def reward_names(rollouts: Iterable[Rollout]) -> list[str]:
    return list(dict.fromkeys(name for rollout in rollouts for name in rollout.rewards))


def groups_with(name: str, groups: list[Group]) -> list[Group]:
    """Those that a reward was asked about. One source's reward is not missing from another's."""
    return [group for group in groups if any(name in r.rewards for r in group.rollouts)]


def _weighted(rollouts: Iterable[Rollout], weights: Weights) -> dict[str, list[float]]:
    """The scores that there are, by reward."""
    found: dict[str, list[float]] = {}
    for rollout in rollouts:
        for name, score in rollout.rewards.items():
            if score is not None:
                found.setdefault(name, []).append(weights.get(name, 1.0) * score)
    return found


def _missing(rollout: Rollout) -> list[str]:
    return [name for name, score in rollout.rewards.items() if score is None]


def mean_scores(rollouts: Iterable[Rollout], weights: Weights) -> dict[str, float]:
    return {name: fmean(scores) for name, scores in _weighted(rollouts, weights).items()}


def with_means(rollout: Rollout, means: Mapping[str, float], but: Collection[str]) -> Rollout:
    """Each missing score counts as the others' mean, so that it adds nothing to an advantage.

    A rollout with no score at all keeps its reward of `None`, which stays out of the baseline.
    """
    if rollout.reward is None:
        return rollout
    fill = sum(means.get(name, 0.0) for name in _missing(rollout) if name not in but)
    return attrs.evolve(rollout, reward=rollout.reward + fill)


def with_step_means(groups: list[Group], of_step: list[Group], weights: Weights) -> list[Group]:
    """A score that a whole group lacks counts as its mean over the step. That matters where the
    baseline crosses groups, as in PPO."""
    means = mean_scores((rollout for group in of_step for rollout in group.rollouts), weights)
    filled = []
    for group in groups:
        scored = _weighted(group.rollouts, weights).keys()
        filled.append(Group(group.task, [with_means(r, means, scored) for r in group.rollouts]))
    return filled


@attrs.define
class RewardLog:
    """The rewards as they are logged: a missing score counts as 0 or, if its reward has given less,
    as the least that it has given. So the curve cannot rise because scores go missing."""

    weights: Weights
    is_filled: bool
    """Whether the rollouts' rewards have means in place of missing scores. If not, they are
    logged as they are."""
    lowest: dict[str, float] = attrs.field(factory=dict)
    """Weighted, by reward. It is replaced, and never changed in place."""

    def observe(self, groups: list[Group]) -> None:
        scores = _weighted((r for group in groups for r in group.rollouts), self.weights)
        self.lowest = self.lowest | {
            name: min(self.lowest.get(name, 0.0), *own) for name, own in scores.items()
        }

    def rewards(self, group: Group, by: str = "") -> list[float]:
        """Of a group as it was rewarded, before `with_step_means`: those of the rollouts that are
        `sampled_by` that name."""
        rollouts = [rollout for rollout in group.rollouts if rollout.sampled_by == by]
        if not self.is_filled:
            return [rollout.reward for rollout in rollouts if rollout.reward is not None]
        means, logged = mean_scores(group.rollouts, self.weights), []
        for rollout in rollouts:
            missing = _missing(rollout)
            floor = sum(self.lowest.get(name, 0.0) for name in missing)
            if rollout.reward is not None:
                filled = sum(means.get(name, 0.0) for name in missing)
                logged.append(rollout.reward - filled + floor)
            elif self.lowest.keys() & missing:
                logged.append(floor)
        return logged


@attrs.define
class Outages:
    """Tells a reward that has broken down from one that has no opinion on some kinds of task."""

    patience: int | None
    """The fewest steps without a score that count as an outage."""
    is_shuffled: bool
    rows: int
    counts: dict[str, tuple[int, int, int, int]] = attrs.field(factory=dict)
    """By reward: the groups up to its last score, and how many of them it did not score; the groups
    since, and their steps. It is replaced, and never changed in place."""

    def check(self, groups: list[Group], batches: int, total_steps: int) -> None:
        """`groups` were sampled for that many `batches`, each of which counts as a step."""
        for name in reward_names(rollout for group in groups for rollout in group.rollouts):
            before, unscored, since, steps = self.counts.get(name, (0, 0, 0, 0))
            asked = groups_with(name, groups)
            silent = sum(all(r.rewards.get(name) is None for r in g.rollouts) for g in asked)
            if silent < len(asked):
                counts = before + since + len(asked), unscored + since + silent, 0, 0
            else:
                counts = before, unscored, since + silent, steps + batches
            self.counts = self.counts | {name: counts}
            if self._is_down(*counts, total_steps):
                raise TrainingError(
                    f'The reward "{name}" gave scores at first, but only None in the last '
                    f"{steps + batches} steps.\nCheck the service that it calls, then rerun with "
                    "--resume. If that is expected, set max_unscored_steps to none."
                )

    def _is_down(self, before: int, unscored: int, since: int, steps: int, total: int) -> bool:
        if self.patience is None or steps < self.patience or not before:
            return False
        if before >= self.rows and not unscored:  # it has scored these very rows
            return True
        # The chance that shuffling puts so many groups that it does not score in a row.
        chance = prod((unscored + n) / (before + n) for n in range(1, since + 1))
        return self.is_shuffled and chance * total < 1e-3
