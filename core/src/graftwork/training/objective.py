"""The run's losses as one function, whose terms and metrics are checked."""

from collections.abc import Callable, Collection, Mapping
from zlib import crc32

import attrs
import numpy as np
import torch
from torch import Tensor

from graftwork.api.batch import Batch, example_of
from graftwork.api.errors import PluginError, SplitError
from graftwork.api.hookspecs import Score
from graftwork.api.records import Sequence, Step
from graftwork.api.scores import Reading, Scores
from graftwork.api.terms import Loss, Term, per_sequence
from graftwork.learner.protocol import Learner, Results, lacks
from graftwork.learner.reference_cache import ReferenceCache
from graftwork.model.embeddings import Embed
from graftwork.model.scorer import ROUTER_LOSS
from graftwork.registry.manager import Hooks

OLD_LOGPROBS = Reading("old_logprobs", ("policy",))
LOGPROBS = Reading("logprobs", ("policy",))


def active(term: Term) -> Tensor:
    flags = torch.ones_like(term.values, dtype=torch.bool)
    for mask in (term.mask, term.support):
        flags = flags if mask is None else flags & mask
    return flags


class Objective:
    def __init__(self, hooks: Hooks, learner: Learner, cache: ReferenceCache | None = None) -> None:
        self.learner, self.cache = learner, cache
        self.before_step = hooks.all("graftwork_before_step")
        self._providers = hooks.all("graftwork_loss")
        self._embedders, self._seed = hooks.all("graftwork_embed"), hooks.shared.settings.seed

    def embed(self, step: Step) -> Embed | None:
        """The providers of `graftwork_embed` as one function, if there are any."""

        def embed(model: str, sequence: Sequence, embeddings: Tensor) -> Tensor:
            # From the ids, since a place in the micro-batch would depend on the split.
            ids = crc32(np.array(sequence.ids, np.int64).tobytes())
            seed = crc32(f"{self._seed} {step.number} {model} {ids}".encode())
            generator = torch.Generator(embeddings.device).manual_seed(seed)
            offered = {"sequence": sequence, "model": model, "generator": generator, "step": step}
            for provider in self._embedders:
                result = provider(embeddings=embeddings, **offered)
                if not isinstance(result, Tensor) or result.shape != embeddings.shape:
                    raise PluginError(
                        f"{provider} must return a tensor of the shape {list(embeddings.shape)}."
                    )
                embeddings = result.to(embeddings.dtype)
            return embeddings

        return embed if self._embedders else None

    def call_before_step(self, batch: Batch, step: Step) -> None:
        score: Score = self.learner.score
        if self.cache is not None:
            score = self.cache.scoring(self.learner, batch.sequences, not step.evaluating)
        for provider in self.before_step:
            provider(batch=batch, score=score, step=step)

    def of_microbatch(
        self,
        micro: Batch,
        results: Results,
        readings: list[Reading],
        names: Collection[str],
        step: Step,
    ) -> Loss:
        """`readings` and the terms' `names` are those of the whole step.

        If the learner cannot give a score, the loss runs twice, on different placeholders. No term
        may then differ, and the metrics that do are left out.
        """
        lacking = [r for r in readings if r.field in self.learner.unsupported_scores]
        if not lacking:
            return self._checked(micro, results, names, step)
        zeros, others = torch.zeros(len(micro.ids)), torch.linspace(1, 9, len(micro.ids))
        loss, again = (
            self._checked(
                micro,
                results | {r: values > 0 if r.field == "greedy" else values for r in lacking},
                names,
                step,
            )
            for values in (zeros, others)
        )
        for name, term in loss.terms.items():
            if not _same(term.values[active(term)], again.terms[name].values[active(term)]):
                raise lacks(f'{lacking[0].field} for the term "{name}"')
        kept = {
            kind: {
                n: v
                for n, v in getattr(loss, kind).items()
                if _same(v, getattr(again, kind).get(n))
            }
            for kind in ("metrics", "minima", "maxima")
        }
        return attrs.evolve(loss, **kept)

    def _checked(self, micro: Batch, results: Results, names: Collection[str], step: Step) -> Loss:
        def read(reading: Reading) -> Tensor:
            if reading not in results:
                raise PluginError(
                    f"The loss read {reading.field} for a micro-batch, but not for the whole "
                    "step.\nRead the same scores whatever the values are."
                )
            return results[reading]

        loss = self(micro, read, step)
        if loss.terms.keys() != {*names}:
            raise PluginError(
                f"The loss gave the terms {', '.join(names)} for the whole step, and "
                f"{', '.join(loss.terms)} for a part of it.\nReturn the same terms always."
            )
        return loss

    def __call__(self, batch: Batch, read: Callable[[Reading], Tensor], step: Step) -> Loss:
        """Every provider's terms and metrics, checked."""
        terms: dict[str, Term] = {}
        metrics: dict[str, Tensor] = {}
        minima: dict[str, Tensor] = {}
        maxima: dict[str, Tensor] = {}
        scores = Scores(read)
        for provider in self._providers:
            loss = provider(batch=batch, scores=scores, step=step)
            if not isinstance(loss, Loss) or not isinstance(loss.terms, Mapping):
                raise PluginError(f"{provider} must return graftwork.Loss({{name: term}}).")
            for name, term in loss.terms.items():
                if name in terms:
                    raise PluginError(f'{provider} gives a second term "{name}". Rename one.')
                _check_term(f'The term "{name}" from {provider}', term, batch)
                terms[name] = term
            for merged, given in (
                (metrics, loss.metrics),
                (minima, loss.minima),
                (maxima, loss.maxima),
            ):
                for name, values in given.items():
                    if not isinstance(values, Tensor) or not values.dim():
                        raise SplitError(
                            f'The metric "{name}" from {provider} is a single number.\nGive the '
                            "unreduced values: a mean of micro-batch means depends on the split."
                        )
                    taken = name in metrics or name in minima or name in maxima
                    merged[f"{provider.plugin.name}/{name}" if taken else name] = values
        if self.learner.router_coefficient:
            metrics["aux_loss"] = read(ROUTER_LOSS)
            terms["router"] = per_sequence(self.learner.router_coefficient * metrics["aux_loss"])
        return Loss(terms, metrics=metrics, minima=minima, maxima=maxima)


def _same(first: Tensor, second: Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    return bool(first.float().allclose(second.float(), 0, 0, equal_nan=True))


def _check_term(subject: str, term: Term, batch: Batch) -> None:
    if not isinstance(term, Term) or not isinstance(term.values, Tensor):
        raise PluginError(f"{subject} must be per_token, per_sequence or per_example of a tensor.")
    shape = example_of(batch, term.unit).shape
    if term.values.shape != shape:
        raise SplitError(
            f"{subject} has the shape {list(term.values.shape)}, not {list(shape)}.\n"
            f"Give one unreduced value per {term.unit}: the core takes the mean."
        )
    for mask in (term.mask, term.support):
        if mask is not None and (getattr(mask, "dtype", None) != torch.bool or mask.shape != shape):
            raise PluginError(f"{subject} needs one boolean per {term.unit} as mask and support.")
