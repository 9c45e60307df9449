"""Gives several models the same rows, and pairs their results."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from statistics import fmean
from typing import Any

import attrs
import numpy as np

from graftwork.api.backends import Outcome
from graftwork.api.errors import DataError, OptionError
from graftwork.api.records import Group, Row
from graftwork.data.dataset import Dataset
from graftwork.metrics import MetricAccumulator, of_source
from graftwork.online.estimates import paired_interval, pass_at, usual_ks
from graftwork.online.explorer import groups_of
from graftwork.online.missing import RewardLog, reward_names
from graftwork.online.pass_mark import PassMark
from graftwork.terminal.summary import ACCURACY
from graftwork.training.preparation import PreparedRun

Place = tuple[str, str]
"""A row's source, and its place there."""
Note = Callable[[str], None]


def places(rows: Iterable[Row]) -> list[Place]:
    return [(row.source, row.place) for row in rows]


def check_same_form(runs: Mapping[str, PreparedRun]) -> None:
    forms = {any(r.has_conversations for r in run.inputs.all_reports): n for n, run in runs.items()}
    if len(forms) > 1:
        raise OptionError(
            f"{forms[True]} would get conversations and {forms[False]} plain text.\n"
            "Set chat to false, or give both a template with chat_template_path."
        )


def with_same_rows(
    runs: list[PreparedRun], only: Collection[Place] | None, note: Note
) -> list[PreparedRun]:
    """Each with the rows of `only` that all have kept. A task's random numbers follow from its
    index, so they are then the same too."""

    def shared(datasets: list[Dataset | None], what: str) -> list[Dataset | None]:
        found = [places(dataset or ()) for dataset in datasets]
        sets = [{*own} if only is None else {*own}.intersection(only) for own in found]
        common, either = set.intersection(*sets), set.union(*sets)
        if any(found) and not common:
            raise DataError(f"None of the {what} fits every model. Raise max_length.")
        if lost := [
            place for own in found for place in own if place in either and place not in common
        ]:
            note(
                f"{len({*lost}):,} of {len(either):,} {what} are left out for all models, since "
                f"some cannot take them. The first is {lost[0][1]}."
            )
        return [_subset(d, own, common) for d, own in zip(datasets, found, strict=True)]

    tasks = shared([run.inputs.tasks for run in runs], "tasks")
    is_apart = runs[0].held_out is not runs[0].inputs.tasks
    rows = shared([run.held_out for run in runs], "rows") if is_apart else tasks
    for run, own in zip(runs, tasks, strict=True):
        run.inputs.tasks = own
    return [
        attrs.evolve(run, held_out=own, dataset=own or run.dataset)
        for run, own in zip(runs, rows, strict=True)
    ]


def _subset(dataset: Dataset | None, own: list[Place], wanted: set[Place]) -> Dataset | None:
    if dataset is None:
        return None
    masks = np.split([place in wanted for place in own], np.cumsum(dataset.quotas)[:-1])
    parts = [
        attrs.evolve(part, indices=part.indices[mask])
        for part, mask in zip(dataset.parts, masks, strict=True)
    ]
    return Dataset(parts, shuffle=False, seed=0) or None


class Breakdown:
    """One model's metrics, for each task or batch apart."""

    def __init__(self) -> None:
        self.units: defaultdict[str, dict[Any, tuple[float, float]]] = defaultdict(dict)
        """By metric and then by task or batch, a sum and how many values it is of."""
        self.scores: defaultdict[str, set[float]] = defaultdict(set)
        """By metric, the values that one completion or example has given or can give."""
        self.reference = ""
        """Tells the reference apart from that of another model."""
        self.of_batches: set[str] = set()
        self._batches = 0

    def _add(
        self, name: str, source: str, key: Any, unit: Any, scores: Iterable[float]
    ) -> list[str]:
        names = [name, of_source(source, name)] if source else [name]
        for own in names:
            self.units[own][key] = unit
            self.scores[own].update(scores)
        return names

    def add_tasks(self, outcomes: list[Outcome], mark: PassMark, log: RewardLog) -> None:
        log.observe(groups_of(outcomes))
        ks, seen = usual_ks(max(len(o.rollouts) for o in outcomes)), Counter[Place]()
        for outcome, place in zip(outcomes, places(o.task.row for o in outcomes), strict=True):
            seen[place] += 1
            task, rollouts, key = outcome.task, outcome.rollouts, (place, seen[place])
            given: dict[str, Any] = {"reward": rollouts and log.rewards(Group(task, rollouts))}
            for name in reward_names(rollouts):
                given[f"rewards/{name}/mean"] = [r.rewards.get(name) for r in rollouts]
            for name, values in given.items():
                if scores := [value for value in values if value is not None]:
                    self._add(name, task.row.source, key, (fmean(scores), 1), scores)
            passed = sum(mark.is_met(task, rollout) for rollout in rollouts)
            for k in ks:
                unit = pass_at(k, len(rollouts), passed), 1
                self._add(f"pass@{k}", task.row.source, key, unit, (0, 1))

    def add_batch(self, source: str, terms: MetricAccumulator, metrics: MetricAccumulator) -> None:
        """A batch is the unit, since a loss may compare its rows with each other."""
        self._batches += 1
        losses = terms.sums()
        found = {f"loss/{n}" if len(losses) > 1 else "loss": own for n, own in losses.items()}
        found |= {n: own for n, own in metrics.sums().items() if re.fullmatch(ACCURACY, n)}
        for name, unit in found.items():
            if unit[1] and not isinstance(unit[1], str):
                scores = () if name.startswith("loss") else (0, 1)
                self.of_batches.update(self._add(name, source, self._batches, unit, scores))


def differences(first: Breakdown, other: Breakdown, name: str, note: Note) -> dict[str, float]:
    """The metrics of `other`, which is called `name`, minus those of `first`, with intervals."""
    found: dict[str, float] = {}
    for metric, ours in other.units.items():
        theirs = first.units.get(metric, {})
        keys = [key for key in ours if key in theirs]
        if metric in other.of_batches:
            is_same = ours.keys() == theirs.keys() and all(ours[k][1] == theirs[k][1] for k in keys)
            if not is_same or first.reference != other.reference:
                reason = (
                    "has a different reference model"
                    if is_same
                    else "is averaged over different tokens"
                )
                if not metric.startswith("sources/"):
                    note(f"The {metric} of {name} is not compared: it {reason}.")
                continue
        elif keys and ours.keys() != theirs.keys():
            note(f"The rewards of {name} are compared on the tasks for which both have a score.")
        if not keys:
            continue
        totals, counts = [ours[k][0] - theirs[k][0] for k in keys], [ours[k][1] for k in keys]
        found[f"eval_{metric}"] = sum(totals) / sum(counts)
        if interval := paired_interval(totals, counts, first.scores[metric] | other.scores[metric]):
            found[f"eval_{metric}/ci_low"], found[f"eval_{metric}/ci_high"] = interval
    return found
