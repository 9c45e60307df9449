"""Computes what a loss reads, with the head only at trained positions and only in chunks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, compress
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.api.batch import put
from graftwork.api.errors import PluginError
from graftwork.api.records import Sequence
from graftwork.api.scores import ModelScores, Reading, View
from graftwork.model.embeddings import Change, Embed
from graftwork.model.hardware import autocast
from graftwork.model.logits import reduce
from graftwork.model.network import Network, States
from graftwork.model.packing import BUDGET, deal, least_budget
from graftwork.model.prefixes import Prefix, prefixes
from graftwork.model.savings import Savings, recomputed
from graftwork.model.tree import Path
from graftwork.processes.group import Processes

CHUNK = 256
"""The most positions in one call of a head, for passes of the usual size."""
KEPT = 2**26
"""A micro-batch keeps up to this many logits for its backward pass, and makes the others again."""

ROUTER_LOSS = Reading("router_loss", ("policy",))
FILLER = Sequence((0, 0), (False, True))
"""What a process with nothing to score runs, since a sharded model needs all to take part."""
CLASSIFIER_FIELDS = ("values", "outputs")
M = TypeVar("M")


def named_model(models: Mapping[str, M], name: str) -> M:
    if name not in models:
        raise PluginError(
            f'A plugin asked for the model "{name}", but the run has only '
            f"{', '.join(models)}.\nDeclare it in the algorithm's `models`."
        )
    return models[name]


class Scorer(nn.Module):
    """All the models of a run in one module, so that a distributed wrapper sees every call."""

    def __init__(
        self,
        networks: Mapping[str, Network],
        *,
        precision: str,
        temperature: float,
        savings: Savings = Savings(),  # noqa: B008 - frozen
        processes: Processes | None = None,
    ) -> None:
        super().__init__()
        self.networks = dict(networks)
        self._registered = nn.ModuleList(networks.values())
        self.precision = precision
        self.temperature = temperature
        self.use(savings)
        self.processes = processes or Processes()
        self.through: Callable[[Callable[[], Any]], Any] = lambda function: function()
        """Makes every pass. Under FSDP, it gathers the embeddings and heads first."""
        self.in_lockstep = False
        """Whether every pass communicates, so that all processes must make the same calls."""

    def use(self, savings: Savings) -> None:
        self.savings, self.budget = savings, savings.microbatch_tokens or BUDGET
        for network in self.networks.values():
            network.savings = savings

    @property
    def device(self) -> torch.device:
        return self.networks["policy"].device

    def split(
        self, examples: Iterable[Iterable[Sequence]], *, shared: bool = True
    ) -> list[list[int]]:
        """This process's micro-batches, within the token budget. Some may be empty."""
        shared = shared and all(network.why_no_tree is None for network in self.networks.values())
        paths = [[path for s in example for path in all_paths(s)] for example in examples]
        is_free = self.savings.microbatch_tokens is None and self.device.type == "cpu"
        budget = least_budget(paths, shared=shared) if is_free else self.budget
        return deal(paths, budget, self.processes.count, shared=shared)[self.processes.rank]

    def prefixes(self, microbatches: list[list[Sequence]]) -> Iterator[Prefix | None]:
        """What to give `forward` with each."""
        return prefixes(microbatches, in_lockstep=self.in_lockstep)

    def _usable(self, prefix: Prefix | None, network: Network, router: bool) -> Prefix | None:
        reasons = {
            "activation_offloading is on": self.savings.activation_offloading,
            "the router's auxiliary loss needs every token": router,
            "this model's KV cache cannot be reused": not network.keeps_prefixes,
        }
        reason = next(filter(reasons.get, reasons), None)
        if prefix and reason and network.why_no_tree is None:
            network.notify(f"A shared prompt is recomputed in each micro-batch, since {reason}.")
        return None if reason else prefix

    def forward(
        self,
        sequences: list[Sequence],
        readings: Collection[Reading],
        differentiable: Collection[Reading] = (),
        prefix: Prefix | None = None,
        embed: Embed | None = None,
    ) -> dict[Reading, Tensor]:
        """Each reading at the sequences' trained tokens; those in `differentiable` with a graph."""
        read = partial(self._read, sequences, readings, differentiable, prefix, embed)
        return dict(self.through(read))

    def _read(
        self,
        sequences: list[Sequence],
        readings: Collection[Reading],
        differentiable: Collection[Reading],
        prefix: Prefix | None,
        embed: Embed | None,
    ) -> dict[Reading, Tensor]:
        results, states, places = {}, {}, {}
        with autocast(self.device, self.precision):
            # Other contexts first: a teacher's pass is then over before activations are kept.
            for view in sorted(_views(readings), key=lambda view: not view[1]):
                (name, context), learns = view, _learns(view, differentiable)
                network, read = self.networks[name], in_context(sequences, context)
                places[view] = [np.flatnonzero(sequence.trained) for sequence in read]
                router = view in ROUTER_LOSS.views and ROUTER_LOSS in readings
                changes: list[Change] | None = None
                if embed and learns:
                    changes = [partial(embed, name, sequence) for sequence in read]
                whole = router or network.classifier or network.rope_switch is not None or changes
                # A language model need not read its last trained token, or anything after it.
                paths: list[Path] = [
                    sequence.ids if whole else sequence.ids[: own.max(initial=1)]
                    for sequence, own in zip(read, places[view], strict=True)
                ]
                with torch.set_grad_enabled(learns):
                    shared = None if context or changes else self._usable(prefix, network, router)
                    states[view] = network.states(
                        paths, self.budget, router=router, prefix=shared, changes=changes
                    )
                    if router:
                        results[ROUTER_LOSS] = network.router_loss(states[view])

            for reading in readings:
                if reading.field in CLASSIFIER_FIELDS:
                    (view,) = reading.views
                    before = reading.field == "values"
                    nodes = put(_nodes(states[view], places[view], back=int(before)), self.device)
                    with torch.set_grad_enabled(reading in differentiable):
                        outputs = self.networks[view[0]].head(states[view].hidden[nodes])
                        # Not a view: changed in place, one would lose FSDP's backward hook.
                        results[reading] = (outputs[:, 0] if before else outputs).clone()
            if rest := [reading for reading in readings if reading not in results]:
                results |= self._read_logits(sequences, places, states, rest, differentiable)
        return results

    def _read_logits(
        self,
        sequences: list[Sequence],
        places: Mapping[View, list[np.ndarray]],
        states: Mapping[View, States],
        readings: list[Reading],
        differentiable: Collection[Reading],
    ) -> dict[Reading, Tensor]:
        views = _views(readings)
        targets = np.array(
            [token for s in sequences for token in compress(s.ids, s.trained)], np.int64
        )
        columns = np.stack([targets, *(_nodes(states[view], places[view]) for view in views)])
        # The same token after the same prefix is scored once, however many sequences hold it.
        distinct, inverse = np.unique(columns, axis=1, return_inverse=True)
        ids, *nodes = put(distinct, self.device)
        hidden = [states[view].hidden[own] for view, own in zip(views, nodes, strict=True)]
        chunk = CHUNK * self.savings.head_scale
        pieces = list(zip(*(torch.split(tensor, chunk) for tensor in (ids, *hidden)), strict=True))

        # A model is differentiated only if a term depends on it.
        wanted = [r for r in readings if r in differentiable]
        heads = {name: self.networks[name].chunked_head() for name in dict(views)}

        def evaluate(ids: Tensor, *hidden: Tensor) -> list[Tensor]:
            logits = {}
            for view, own in zip(views, hidden, strict=True):
                with torch.set_grad_enabled(_learns(view, wanted)):
                    logits[view] = heads[view[0]](own)
            with autocast(self.device, "fp32"):
                return reduce(logits, ids, self.temperature, readings, wanted)

        # The last chunk is needed at once. A plugin's function may keep any number of copies.
        is_plain = all(reading.function is None for reading in wanted)
        width = sum(self.networks[name].width for name, _ in views)
        kept = max(KEPT // (chunk * width) * is_plain, 1) if wanted else len(pieces)
        chunks = [recomputed(evaluate, *piece) for piece in pieces[:-kept]]
        chunks += [evaluate(*piece) for piece in pieces[-kept:]]
        spread = put(inverse.reshape(-1), self.device)
        return {
            reading: torch.cat(parts)[spread]
            for reading, parts in zip(readings, zip(*chunks, strict=True), strict=True)
        }

    def frozen(self, sequences: list[Sequence], readings: list[Reading]) -> dict[Reading, Tensor]:
        """Readings without gradients, for any number of sequences. All processes must call it."""
        own: list[tuple[list[int], list[Tensor]]] = []
        split = self.split([sequence] for sequence in sequences)
        batches = [[sequences[index] for index in indices] for indices in split]
        for indices, batch, prefix in zip(split, batches, self.prefixes(batches), strict=True):
            with torch.no_grad():
                part = self(batch or [FILLER], readings, (), prefix)
            if indices:
                alone = self.processes.count == 1
                own.append((indices, [part[r] if alone else part[r].cpu() for r in readings]))
        parts = [part for _, part in sorted(chain(*self.processes.gather(own)), key=itemgetter(0))]
        return {
            reading: torch.cat([part[index] for part in parts] or [torch.zeros(0)]).to(self.device)
            for index, reading in enumerate(readings)
        }

    def score(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        """The `score` that hooks are offered."""
        classifier = named_model(self.networks, model).classifier
        fields = CLASSIFIER_FIELDS if classifier else ("logprobs", "entropy", "greedy")
        results = self.frozen(list(sequences), [Reading(field, (model,)) for field in fields])

        def read(reading: Reading) -> Tensor:
            if reading not in results:
                raise PluginError(f'score(..., "{model}") gives only {", ".join(fields)}.')
            return results[reading]

        return ModelScores(model, read)


def all_paths(sequence: Sequence) -> list[Path]:
    """Its ids, and those that it has in each of its contexts."""
    return [sequence.ids, *(sequence.in_context(name).ids for name in sequence.contexts)]


def in_context(sequences: list[Sequence], context: str) -> list[Sequence]:
    return [s.in_context(context) if context and s is not FILLER else s for s in sequences]


def _views(readings: Iterable[Reading]) -> list[View]:
    return list(dict.fromkeys(view for reading in readings for view in reading.views))


def _learns(view: View, differentiable: Iterable[Reading]) -> bool:
    return any(view in r.views and view not in r.detached for r in differentiable)


def _nodes(states: States, places: list[np.ndarray], back: int = 1) -> np.ndarray:
    """The nodes `back` tokens before the trained ones. Token t is predicted at t - 1."""
    return np.concatenate([n[own - back] for n, own in zip(states.nodes, places, strict=True)])
