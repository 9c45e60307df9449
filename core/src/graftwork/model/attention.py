"""Takes over a transformers model's attention, so that one row can hold a tree or a decoding batch.

While `routed` is active, the "mask" that the model builds for each kind of layer is a `_Route`. It
carries our layout and that layer's sliding window to the attention function, so windows are the
model's own and no mask the size of the row is ever made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from graftwork.model.tree import Indices, Tree

BLOCK = 256
"""Short branches share one attention call, up to this many tokens: each call has a fixed cost."""


@attrs.frozen(eq=False)
class Kernel:
    """How one layer turns queries and keys into weights."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """[rows, heads, queries, size], under an additive mask or, without one, causally."""
        rows, heads, length, size = query.shape
        repeats = heads // key.shape[1]
        if self.softcap is None and self.sinks is None:
            if length == 1 and mask is not None:
                # Heads that share keys become queries of one head, so the keys are read once.
                folded = query.reshape(rows, -1, repeats, size)
                output = F.scaled_dot_product_attention(folded, key, value, mask, scale=self.scale)
                return output.reshape(rows, heads, 1, -1)
            if mask is not None and query.device.type != "cpu":  # no fused kernel does both there
                key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            return F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
        logits = query @ key.repeat_interleave(repeats, 1).mT * (self.scale or size**-0.5)
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        if mask is None:
            mask = logits.new_full((length, length), -torch.inf).triu(1)
        logits = (logits + mask).float()
        if self.sinks is not None:
            logits = torch.cat(
                [logits, self.sinks.view(1, -1, 1, 1).expand(rows, -1, length, 1)], -1
            )
        weights = logits.softmax(-1)[..., : key.shape[2]]
        return weights.to(value.dtype) @ value.repeat_interleave(repeats, 1)


class Layout(Protocol):
    """Decides what each token of the row attends to."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        """[1, heads, tokens, size] each, and the same for the result."""


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


class TreeLayout:
    """Attention over a tree, block by block, so that its cost follows the tree and not the row.

    A block is a stretch of the row. Depth-first order means that whatever its tokens see outside
    it is an ancestor of its first token.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._blocks: list[tuple[Indices, int, int]] = []
        for ancestors, start, end in tree.branches:
            if self._blocks and end - self._blocks[-1][1] <= BLOCK:
                ancestors, start, _ = self._blocks.pop()
            self._blocks.append((ancestors, start, end))
        self._keys = [np.concatenate([a, np.arange(start, end)]) for a, start, end in self._blocks]
        self._gather = torch.as_tensor(np.concatenate(self._keys), device=device)
        self._masks: dict[int | None, list[Tensor | None]] = {}  # by window; shared by the layers

    def _mask(self, block: int, window: int | None, like: Tensor) -> Tensor | None:
        (ancestors, start, end), keys, tree = self._blocks[block], self._keys[block], self._tree
        one_chain = not len(ancestors) and tree.depths[end - 1] == end - start - 1
        if one_chain and (window is None or end - start <= window):
            return None
        queries = np.arange(start, end)[:, None]
        allowed = (keys <= queries) & (queries < tree.subtree_end[keys])
        if window is not None:
            allowed &= tree.depths[queries] - window < tree.depths[keys]
        return additive(torch.as_tensor(allowed, device=like.device), like.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        if kernel.window not in self._masks:
            self._masks[kernel.window] = [
                self._mask(block, kernel.window, value) for block in range(len(self._blocks))
            ]
        # One gather and one split: slicing per block would make a row-sized gradient for each.
        sizes = [len(keys) for keys in self._keys]
        blocks = zip(
            torch.split(query, [end - start for _, start, end in self._blocks], 2),
            torch.split(key.index_select(2, self._gather), sizes, 2),
            torch.split(value.index_select(2, self._gather), sizes, 2),
            self._masks[kernel.window],
            strict=True,
        )
        return torch.cat([kernel(*block) for block in blocks], 2)


@attrs.frozen
class _Route:
    layout: Layout
    window: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Route":
        """Gemma 4 slices its masks, if only to take the whole."""
        if any(part.start or part.stop is not None for part in index):
            raise IndexError("only the whole of a route can be taken")
        return self


_layout: ContextVar[Layout] = ContextVar("layout")


def _make_route(local_size: int | None = None, **_: Any) -> _Route:
    return _Route(_layout.get(), local_size)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Route,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    kernel = Kernel(scaling, attention_mask.window, softcap, s_aux)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    output = attention_mask.layout.attend(query.to(value.dtype), key.to(value.dtype), value, kernel)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register("graftwork", _attend)
AttentionMaskInterface.register("graftwork", _make_route)


@contextmanager
def routed(config: Any, layout: Layout | None) -> Iterator[None]:
    """Send the attention of the model with this config through `layout`, if there is one."""
    if layout is None:
        yield
        return
    own, token = config._attn_implementation, _layout.set(layout)
    config._attn_implementation = "graftwork"
    try:
        yield
    finally:
        config._attn_implementation = own
        _layout.reset(token)
