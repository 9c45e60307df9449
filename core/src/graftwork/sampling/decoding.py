"""Decodes many completions at once, on our own cache."""

import copy
import inspect
from collections import deque
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from graftwork.api.batch import put
from graftwork.model.copies import forwarded, replaced
from graftwork.model.hardware import free_memory
from graftwork.model.loading import cached_values
from graftwork.model.network import Network
from graftwork.model.packing import pack
from graftwork.model.tree import Path, build_tree
from graftwork.sampling.draws import Request, Sampling
from graftwork.sampling.fast_paths import CudaGraphs, can_record_graphs, cast_experts, frozen_layers
from graftwork.sampling.kv_cache import DecodeLayout, KvCache, PrefillLayout, cache_itemsize
from graftwork.sampling.pages import Admission, Pages

CACHE_SHARE = 0.8
"""Of the free memory. The rest is for prefilling and for the logits."""


class Decoder(Protocol):
    """Serves requests with one version of the policy's weights."""

    rows: list[Request]
    """The requests that it has begun and not finished."""

    def step(self, waiting: deque[Request]) -> list[Request]:
        """Take what fits from `waiting`, do some work, and return the requests that finished."""


class TreeDecoder:
    """Continuous batching: each step retires finished rows and admits waiting ones."""

    def __init__(
        self, network: Network, sampling: Sampling, *, max_rows: int, budget: int, precision: str
    ) -> None:
        self._network, self._sampling = network, sampling
        self._budget, self._precision, self._wanted_rows = budget, precision, max_rows
        self._cache = KvCache(network.device)
        self.pages = Pages(self._cache.page, max_rows)
        self.rows = self.pages.rows
        self._layers: Any = None
        self._experts: dict[Tensor, Tensor] = {}
        self._graphs = CudaGraphs(network.notify) if can_record_graphs(network.device) else None

    def step(self, waiting: deque[Request]) -> list[Request]:
        if self._layers is None:
            self.begin(len(waiting))
            self.limit_pages(1.0)
        logits = self.logits(self.pages.admit(waiting))
        if waiting and len(self.rows) < self._wanted_rows:
            self._network.notify(
                "Decoding fewer than sampler_rows completions at once, so that the KV cache fits "
                "in memory."
            )
        self._sampling.extend(self.rows, logits)
        return self.retire()

    def begin(self, waiting: int) -> None:
        if self._layers is None:
            rows = min(waiting, self.pages.max_rows)
            self._layers = frozen_layers(self._network, self._precision, rows)
            self._experts = cast_experts(self._network, self._precision)

    def limit_pages(self, share: float) -> None:
        """Let the cache grow by this share of the memory that there is for caches now."""
        network, pages = self._network, self.pages
        token = cached_values(network.config) * cache_itemsize(network.device, self._precision)
        more = share * self._free_for_pages() / max(token * pages.size, 1)
        pages.limit = self._cache.pages + int(more)

    def logits(self, admitted: list[Admission]) -> Tensor:
        """[rows, vocabulary] For each row's next token. The last rows have just been `admitted`."""
        network, pages = self._network, self.pages
        begun = self.rows[: len(self.rows) - len(admitted)]
        experts = replaced(vars(network.casts), "ready", self._experts)
        with forwarded(self._layers), experts, replaced(vars(network), "cpu_linear", None):
            hidden = [self._decode(begun)] if begun else []
            if admitted:
                if pages.count > self._cache.pages and self._graphs:
                    self._graphs.clear()
                self._cache.reserve(pages.count, pages.limit)
                hidden += self._prefill(admitted)
                pages.prefilled(admitted)
                for row in (admission.request for admission in admitted if network.embedder):
                    row.shift = network.next_position(row.context) - len(row.context)
            return network.head(torch.cat(hidden))

    def retire(self) -> list[Request]:
        return self.pages.retire()

    def _free_for_pages(self) -> float:
        return CACHE_SHARE * free_memory(self._network.device)

    def _decode(self, rows: list[Request]) -> Tensor:
        positions = [len(row.context) + len(row.ids) - 1 for row in rows]
        width, device = max(positions) // self.pages.size + 1, self._network.device
        inputs = [
            [
                row.ids[-1],
                position + row.shift,
                position,
                *(self.pages.tables[row] + [0] * width)[:width],
            ]
            for row, position in zip(rows, positions, strict=True)
        ]
        if self._graphs is None or self._graphs.failed:
            return self._advance(put(inputs, device), max(positions) + 1)
        # A graph has fixed shapes, so it runs idle rows too. They write to page 0.
        # Powers of two, because each new shape costs five steps without a graph.
        size = max(1 << (len(inputs) - 1).bit_length(), 16)
        inputs += [[0] * (3 + width)] * (size - len(inputs))
        return self._graphs(self._advance, put(inputs, device))[: len(rows)]

    def _advance(self, inputs: Tensor, length: int | None = None) -> Tensor:
        """[rows, 3 + pages] each row's token, position, place and pages -> [rows, hidden size]"""
        (ids, positions, places), tables = inputs[:, :3].T.contiguous(), inputs[:, 3:]
        length = length or tables.shape[1] * self.pages.size
        return self._run(ids, positions, DecodeLayout(self._cache, places, tables, length))

    def _run(self, ids: Tensor, positions: Tensor, layout: DecodeLayout) -> Tensor:
        output = self._network.run(ids[None], layout, position_ids=positions[None])
        return torch.flatten(output.last_hidden_state, 0, 1)

    def _prefill(self, admitted: list[Admission]) -> list[Tensor]:
        """As trees, so that equal prompts and common beginnings are computed once."""
        hidden = []
        for indices in pack([[row.request.context] for row in admitted], self._budget, shared=True):
            rows = [admitted[index] for index in indices]
            fresh = {row.request for row in rows}
            hidden.append(self._prefill_tree(rows, [r for r in rows if r.source not in fresh]))
        return hidden

    def _prefill_tree(
        self, rows: list[Admission], readers: list[Admission], **inputs: Any
    ) -> Tensor:
        tree = build_tree([row.request.context for row in rows])
        layout = PrefillLayout(self._cache, tree, rows, readers)
        output, nodes = self._network.run_tree(tree, layout, **inputs)
        last = put([path[-1] for path in nodes], self._network.device)
        return torch.index_select(output.last_hidden_state[0], 0, last)


class HybridDecoder(TreeDecoder):
    """For a model with recurrent or convolutional layers, whose states have a fixed size.

    Those are in transformers' cache, a row for each of `rows`. Attention uses our pages, so prompts
    of any lengths are decoded together without padding.
    """

    def __init__(self, network: Network, sampling: Sampling, **limits: Any) -> None:
        super().__init__(network, sampling, **limits)
        if self._graphs:  # a step that updates states in place is not safe to repeat
            network.notify(
                "Sampling runs without CUDA graphs, since the model has recurrent state."
            )
        self._graphs = None
        taken = inspect.signature(network.backbone.forward).parameters
        self._keyword = next(n for n in ("cache", "cache_params", "past_key_values") if n in taken)
        self._states: Any = None
        self._order: list[Request] = []
        self._prompt: tuple[Path, Any, Tensor] | None = None
        """The latest, with its states and its hidden state, for the rest of its group."""

    def _caching(self, states: Any) -> dict[str, Any]:
        return {self._keyword: states, "use_cache": True}

    def _free_for_pages(self) -> float:
        """States are held twice while rows come and go, and get at most half of the memory."""
        network, states = self._network, _new_states(self._network)
        with network.prepared():
            ids = torch.zeros(1, 2, dtype=torch.long, device=network.device)
            network.backbone(input_ids=ids, **self._caching(states))
        row, free = 2 * sum(o[k].nbytes for o, k in _slots(states)), super()._free_for_pages()
        self.pages.max_rows = max(min(self.pages.max_rows, int(free / 2 / max(row, 1))), 1)
        return free - row * self.pages.max_rows

    def retire(self) -> list[Request]:
        finished = super().retire()
        if finished:
            kept = [index for index, row in enumerate(self._order) if row not in finished]
            indices = put(kept or [0], self._network.device)[: len(kept)]
            for owner, key in _slots(self._states):
                owner[key] = owner[key].index_select(0, indices)
            self._order = [*self.rows]
        return finished

    def _run(self, ids: Tensor, positions: Tensor, layout: DecodeLayout) -> Tensor:
        inputs = {"position_ids": positions[:, None], **self._caching(self._states)}
        return torch.flatten(
            self._network.run(ids[:, None], layout, **inputs).last_hidden_state, 0, 1
        )

    def _prefill(self, admitted: list[Admission]) -> list[Tensor]:
        """A prompt at a time, since state would cross the branches of a tree."""
        hidden, states = [], []
        for row in admitted:
            context = row.request.context
            if self._prompt and self._prompt[0] == context and row.length == len(context):
                self._cache.copy_last_page(row)
            else:
                new = _new_states(self._network)
                self._prompt = context, new, self._prefill_tree([row], [], **self._caching(new))
            states.append(self._prompt[1])
            hidden.append(self._prompt[2])
        if self._states is None:
            self._states = copy.deepcopy(states.pop(0))
        for slots in zip(*map(_slots, [self._states, *states]), strict=True):
            owner, key = slots[0]
            owner[key] = torch.cat([other[name] for other, name in slots])
        self._order = [*self.rows]
        return hidden


def has_fixed_states(network: Network) -> bool:
    """Whether some of its layers keep a state of fixed size, and the rest only keys and values."""
    kinds = {type(layer).__name__ for layer in DynamicCache(config=network.config).layers}
    others = kinds - {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
    return bool(others) and all(kind.startswith("LinearAttention") for kind in others)


def _new_states(network: Network) -> Any:
    states = DynamicCache(config=network.config)
    vars(states)["update"] = lambda key, value, *_, **__: (key, value)  # which go to our pages
    return states


def _slots(states: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Where the tensors with a row for each sequence are, each as a dict and a key."""
    owners = [vars(layer) for layer in states.layers]
    owners += [value for owner in owners for value in owner.values() if isinstance(value, dict)]
    return [(o, k) for o in owners for k, v in o.items() if isinstance(v, Tensor) and v.dim() > 1]
