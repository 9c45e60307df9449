"""Evaluation by generating: a group for each held-out task, which no operator sees and no buffer
keeps, and the metrics of them all."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from math import ceil
from statistics import fmean

import attrs

from graftwork.api.backends import Outcome
from graftwork.api.errors import TrainingError
from graftwork.api.records import Group, Step, Task
from graftwork.api.settings import CoreOptions
from graftwork.data.dataset import Dataset
from graftwork.metrics import MetricAccumulator, of_source
from graftwork.online.estimates import pass_at, reward_interval, usual_ks, wilson
from graftwork.online.explorer import groups_of
from graftwork.online.groups import InProcessExplorer
from graftwork.online.missing import RewardLog, groups_with, reward_names
from graftwork.online.pass_mark import TOTAL, PassMark
from graftwork.online.reward_metrics import summarise
from graftwork.online.rewards import check_rewarded
from graftwork.terminal.messages import say
from graftwork.terminal.progress import LOG_EVERY, bar


@attrs.frozen(kw_only=True)
class GenerationEval:
    explorer: InProcessExplorer
    rows: Dataset
    mark: PassMark
    settings: CoreOptions
    needs_reward: bool
    notify: Callable[[str], None]
    reward_log: RewardLog
    """The training's, if there is one. Evaluating reads a copy."""
    keep: Callable[[list[Outcome]], None] = lambda outcomes: None
    draws_bar: bool = False
    """A run has a bar of its own, and a terminal can redraw only one."""
    sampler_rows: int
    """As chosen for the device, which may be more than the option says."""

    def __call__(self, step: Step, version: int, metrics: MetricAccumulator) -> list[Group]:
        outcomes = self._generate(step, version, metrics)
        groups, failed = groups_of(outcomes), [o for o in outcomes if not o.rollouts]
        if failed:
            first = f"{failed[0].task.row.place}: {failed[0].failure}"
            if not groups:
                raise TrainingError(f"All {len(failed)} held-out tasks failed, first {first}")
            self.notify(f"A held-out task failed; `eval_groups/failed` counts them. {first}")
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        names = reward_names(rollouts)
        if self.needs_reward:
            check_rewarded(rollouts)
        log = attrs.evolve(self.reward_log)
        summarise(groups, metrics, log)
        metrics.log("groups/count", len(outcomes))
        metrics.log("groups/failed", len(failed))
        metrics.log("completions/count", len(rollouts))
        for name in names:
            asked = (rollout for group in groups_with(name, groups) for rollout in group.rollouts)
            if all(rollout.rewards.get(name) is not None for rollout in asked):
                metrics.log(f"rewards/{name}/unscored", 0)
        if names or any(rollout.reward is not None for rollout in rollouts):
            self.mark.check(names)
            self._estimate(outcomes, metrics.log, log)
            for source in filter(None, self.rows.by_source()):
                own = [outcome for outcome in outcomes if outcome.task.row.source == source]
                record = partial(_log_for, source, metrics)
                record("groups/count", len(own))
                self._estimate(own, record, log)
        return groups

    def _generate(self, step: Step, version: int, metrics: MetricAccumulator) -> list[Outcome]:
        """In batches that keep the sampler full, so that a reward's mistake shows early."""
        settings, total = self.settings, len(self.rows)
        fills = 4 if settings.rollout is None else 1  # a batch's environments all live at once
        rows = max(4 * max(settings.sampler_rows, 64), fills * self.sampler_rows)
        size = ceil(rows * self.explorer.processes.count / settings.num_generations)
        outcomes: list[Outcome] = []
        with _progress(total, self.draws_bar) as advance:
            for first in range(0, total, size):
                numbers = range(total)[first : first + size]
                tasks = [Task(n, self.rows[n], index=n) for n in numbers]
                finished, logged = self.explorer.explore(
                    tasks, step, version, partial(advance, numbers)
                )
                self.keep(finished)
                outcomes += finished
                metrics.extend(logged)
        return outcomes

    def _estimate(
        self, outcomes: list[Outcome], record: Callable[[str, float], None], log: RewardLog
    ) -> None:
        """Every task counts in pass@k: leaving out those that failed would flatter the model."""
        scores = list(map(log.rewards, groups_of(outcomes)))
        intervals = {TOTAL: reward_interval([s for s in scores if s]) if any(scores) else None}
        passes = [[self.mark.is_met(o.task, rollout) for rollout in o.rollouts] for o in outcomes]
        counts = [(len(own), sum(own)) for own in passes]
        for k in usual_ks(max(samples for samples, _ in counts)):
            mean = fmean(pass_at(k, *own) for own in counts)
            record(f"pass@{k}", mean)
            intervals[f"pass@{k}"] = wilson(mean, len(counts))
        for name, interval in intervals.items():
            for end, value in zip(("ci_low", "ci_high"), interval or (), strict=False):
                record(f"{name}/{end}", value)


def _log_for(source: str, metrics: MetricAccumulator, name: str, value: float) -> None:
    metrics.log(of_source(source, name), value)


@contextmanager
def _progress(total: int, draws_bar: bool) -> Iterator[Callable[[range, float], None]]:
    """Gives a function to call with a batch's numbers, and the share of it that is done."""
    start = shown = time.monotonic()
    end: float | None = None

    def advance(numbers: range, share: float) -> None:
        nonlocal shown, end
        done, now = numbers.start + round(share * len(numbers)), time.monotonic()
        if share == 1:  # a batch's tasks end in bursts, so a part of one says little of the pace
            end = start + (now - start) * total / done
        text = f"held-out task {done:,}/{total:,}"
        if end is not None and end > now:
            text += f"  {timedelta(seconds=round(end - now))} left"
        if show:
            show(done, text)
        elif now - shown >= LOG_EVERY and done < total:
            shown = now
            say(text)

    with bar(0, total, f"held-out task 0/{total:,}") if draws_bar else nullcontext() as show:
        yield advance
