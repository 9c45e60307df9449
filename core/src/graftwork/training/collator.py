"""Calls `graftwork_collate`, and makes a step's batch of the examples that it gives."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import compress
from typing import Any

import attrs
import torch
from torch import Tensor

from graftwork.api.batch import Batch, flatten, selector
from graftwork.api.errors import ModelError, PluginError
from graftwork.api.hookspecs import hookimpl
from graftwork.api.media import MediaToken, lost_image
from graftwork.api.records import Example, Group, Row, Sequence, Step
from graftwork.data.dataset import Dataset
from graftwork.learner.protocol import Learner
from graftwork.metrics import MetricAccumulator
from graftwork.model.scorer import all_paths
from graftwork.registry.manager import Hooks, blame

Origin = tuple[str, str]
"""A row's place, and the name of its source."""


@attrs.frozen(eq=False)
class StepBatch:
    """What one step trains on."""

    batch: Batch
    metrics: MetricAccumulator
    """From sampling, rewards and collate."""
    old_logprobs: Tensor | None = None
    """Needed only if the policy has changed since the batch was sampled or collated."""
    versions: tuple[int, ...] = ()
    """Of the policy that sampled each of its groups."""
    places: tuple[str, ...] = ()
    """For each example, the row or task that it was made from; empty where that is not known."""
    sources: tuple[str, ...] = ()
    """For each example of an offline step, the name of that row's source, if any has one."""

    def only(self, indices: list[int]) -> "StepBatch":
        """As if the step had no other examples."""
        part, where = selector(self.batch)(indices)
        batch = attrs.evolve(
            part,
            index_in_step=torch.arange(len(indices), device=part.ids.device),
            token_in_step=torch.arange(len(part.ids), device=part.ids.device),
        )
        old = None if self.old_logprobs is None else self.old_logprobs[where["token"]]
        places = tuple(self.places[index] for index in indices) if self.places else ()
        sources = tuple(self.sources[index] for index in indices) if self.sources else ()
        return attrs.evolve(self, batch=batch, old_logprobs=old, places=places, sources=sources)

    def state_dict(self) -> dict[str, Any]:
        return {
            "examples": [
                [
                    [(s.ids, s.trained, s.extras, s.contexts, s.source) for s in example.sequences],
                    example.extras,
                ]
                for example in self.batch.examples
            ],
            "metrics": self.metrics.sums(),
            "old_logprobs": self.old_logprobs,
            "versions": self.versions,
            "places": self.places,
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any], device: torch.device) -> "StepBatch":
        def sequence(
            ids: Any, trained: Any, extras: Any, contexts: Any = (), source: str = ""
        ) -> Sequence:
            return Sequence(ids, trained, extras=extras, contexts=dict(contexts), source=source)

        examples = [
            Example([sequence(*s) for s in sequences], extras=extras)
            for sequences, extras in state["examples"]
        ]
        old = None if state["old_logprobs"] is None else state["old_logprobs"].to(device)
        batch, metrics = flatten(examples, device), MetricAccumulator.of(state["metrics"])
        return cls(batch, metrics, old, state["versions"], state.get("places", ()))


class OneExamplePerRow:
    """The default collate of an offline algorithm."""

    @hookimpl
    def graftwork_collate(self, rows: list[Row]) -> list[Example]:
        return [Example(row.sequences) for row in rows]


class Collator:
    def __init__(
        self, hooks: Hooks, learner: Learner, extra_datasets: Mapping[str, Dataset]
    ) -> None:
        self._placeholder = learner.models["policy"].placeholder
        self._collate, self._learner = hooks.one("graftwork_collate"), learner
        self._datasets = extra_datasets

    def __str__(self) -> str:
        return str(self._collate)

    def __call__(
        self, rows: list[Row], groups: list[Group], step: Step, drawn: Counter[str]
    ) -> StepBatch:
        """`drawn` counts the rows taken so far from each extra dataset."""
        drawn_rows: list[Row] = []

        def draw(name: str, count: int) -> list[Row]:
            if name not in self._datasets:
                raise PluginError(
                    f'{self._collate} draws from "{name}", which is not set, or not among the '
                    "algorithm's `datasets`."
                )
            drawn[name] += count
            found = self._datasets[name].rows(drawn[name] - count, drawn[name])
            drawn_rows.extend(found)
            return found

        metrics = MetricAccumulator()
        step = attrs.evolve(step, log=metrics.log)
        offered = {"rows": rows, "groups": groups, "score": self._learner.score, "draw": draw}
        examples = self._collate(**offered, step=step) if rows else []
        if not isinstance(examples, list) or not all(isinstance(e, Example) for e in examples):
            raise PluginError(f"{self._collate} must return a list of graftwork.Example.")
        self._check(examples)
        if self._placeholder is not None:
            self._check_images(examples, groups)
        origins = _origins(examples, drawn_rows if groups else rows + drawn_rows, groups)
        places, sources = (tuple(origin[n] for origin in origins) for n in range(2))
        if groups or step.evaluating or not any(sources):
            sources = ()
        with blame(f"Batching the examples from {self._collate}", flatten):
            return StepBatch(
                flatten(examples, self._learner.device), metrics, places=places, sources=sources
            )

    def _check_images(self, examples: list[Example], groups: list[Group]) -> None:
        """A placeholder that the policy has sampled is an ordinary token."""
        is_sampled = any(self._placeholder in r.sampled_ids for g in groups for r in g.rollouts)
        for sequence in (sequence for example in examples for sequence in example.sequences):
            if not is_sampled and any(self._placeholder in path for path in all_paths(sequence)):
                raise lost_image(str(self._collate))
            if MediaToken in map(type, compress(sequence.ids, sequence.trained)):
                raise PluginError(
                    f"{self._collate} trains an image's placeholders, which no model predicts.\n"
                    "Leave each graftwork.MediaToken untrained."
                )

    def _check(self, examples: list[Example]) -> None:
        size = min(model.embeddings for model in self._learner.models.values())
        paths = tuple(path for e in examples for s in e.sequences for path in all_paths(s))
        used = {token for path in paths for token in path}
        if any(not 0 <= token < size for token in used if type(token) is not MediaToken):
            raise PluginError(
                f"{self._collate} gave a token id outside the model's {size}.\nIf the run's models "
                "pad their vocabularies differently, resize the smaller one's embeddings."
            )
        longest = max((len(s.ids) for example in examples for s in example.sequences), default=0)
        for name, model in self._learner.models.items():
            if name != "policy" and model.context and longest > model.context:
                raise ModelError(
                    f"The {name} model reads {model.context} tokens, and a sequence has "
                    f"{longest}.\nSet max_length to {model.context}."
                )
        processes = self._learner.processes
        if processes.count > 1 and not processes.agree(hash(paths)):
            raise PluginError(
                f"{self._collate} gave each process different examples.\n"
                "Let it depend only on its arguments and on the global random generators."
            )


def _origins(examples: list[Example], rows: list[Row], groups: list[Group]) -> list[Origin]:
    """For each example, that of its row or task; empty if it resembles none of them."""
    tasks = [(g, (f"{g.task.row.place} (task {g.task.number})", g.task.row.source)) for g in groups]
    named = [(row, (row.place, row.source)) for row in rows] + [(g.task.row, o) for g, o in tasks]
    by_rollout = {r.id: origin for group, origin in tasks for r in group.rollouts if r.id}
    # By identity first, since two rows may have equal tokens.
    by_identity = {id(s.ids): origin for row, origin in named for s in row.sequences}
    ordered = sorted((s.ids, origin) for row, origin in named for s in row.sequences)

    def by_prefix(sequence: Sequence) -> Origin | None:
        """For a sequence that was cut or continued. Its row sorts right beside it."""
        at = bisect_left(ordered, (sequence.ids,))
        for ids, origin in reversed(ordered[max(at - 1, 0) : at + 1]):
            if ids[: len(sequence.ids)] == sequence.ids[: len(ids)]:
                return origin
        return None

    def origin_of(example: Example) -> Origin:
        found = (
            by_rollout.get(s.source) or by_identity.get(id(s.ids)) or by_prefix(s)
            for s in example.sequences
        )
        return next(filter(None, found), ("", ""))

    return list(map(origin_of, examples))
