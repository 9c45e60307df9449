"""Attention over a prefix tree: in one varlen call on CUDA, else block by block.

Either way, the cost grows with the branches' lengths and not with the square of the row's.
"""

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api.batch import put
from graftwork.model import varlen
from graftwork.model.attention import Kernel, additive_mask
from graftwork.model.tree import Indices, Tree

BLOCK = 256
"""Short branches share one attention call, up to this many tokens: each call has a fixed cost."""


@attrs.frozen(eq=False)
class _Blocks:
    """For one sliding window. A block is some queries, and only the keys that they see."""

    queries: list[int]
    keys: list[int]
    gather: Tensor
    masks: list[Tensor | None]


class TreeLayout:
    def __init__(
        self, tree: Tree, device: torch.device, known: NDArray[np.bool_] | None = None
    ) -> None:
        """`known` marks the nodes whose keys and values an earlier call has computed."""
        self._tree, self._branches = tree, tree.branches if known is None else tree.rest(known)
        self.nodes = np.concatenate([np.arange(start, end) for _, start, end in self._branches])
        """Those that are run."""
        self.known = np.setdiff1d(np.arange(len(tree.ids)), self.nodes, assume_unique=True)
        self._order = put(np.argsort(np.concatenate([self.known, self.nodes])), device)
        self._blocks: dict[int | None, _Blocks] = {}
        self._varlen = (
            varlen.Branches(self._branches, device) if varlen.is_available(device) else None
        )
        self.fallback: str | None = None
        self.two_way: tuple[Indices, bool] | None = None
        """For images that attend both ways: the last node that each node sees, and whether that
        holds only in layers with a sliding window."""

    def joined(self, known: Tensor, new: Tensor) -> Tensor:
        """[known, heads, size] and [1, heads, nodes, size] -> the latter for the whole tree."""
        both = torch.cat([known.to(new.dtype), new.squeeze(0).transpose(0, 1)])
        return both.index_select(0, self._order).transpose(0, 1)[None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        """The queries are those of `nodes`, and the keys those of the whole tree."""
        ahead = self._ahead(kernel)
        if self._varlen is not None and varlen.accepts(value):
            reason = (
                "this model's image tokens use bidirectional attention"
                if ahead is not None
                else None
            )
            if not (
                reason := reason or varlen.obstacle(query, value, kernel, varlen.check_branches)
            ):
                return self._varlen.attend(query, key, value, kernel)
            self.fallback = f"Attention runs block by block, since {reason}."
        if kernel.window not in self._blocks:
            self._blocks[kernel.window] = self._plan(kernel, value)
        blocks = self._blocks[kernel.window]
        # One gather and one split: slicing per block would make a row-sized gradient for each.
        parts = zip(
            torch.split(query, blocks.queries, 2),
            torch.split(select_nodes(key, blocks.gather), blocks.keys, 2),
            torch.split(select_nodes(value, blocks.gather), blocks.keys, 2),
            blocks.masks,
            strict=True,
        )
        # Concatenate in [tokens, heads] order, so that the model's own transpose copies nothing.
        return torch.cat([_attend_block(kernel, *p).transpose(1, 2) for p in parts], 1).transpose(
            1, 2
        )

    def _ahead(self, kernel: Kernel) -> Indices | None:
        if self.two_way is None or (self.two_way[1] and kernel.window is None):
            return None
        return self.two_way[0]

    def _plan(self, kernel: Kernel, like: Tensor) -> _Blocks:
        blocks: list[tuple[Indices, Indices]] = []
        window, ahead = kernel.window, self._ahead(kernel)
        for ancestors, start, end in self._branches:
            chain = np.concatenate([ancestors, np.arange(start, end)])
            span = window or len(chain)
            for first in range(len(ancestors), len(chain), stride := max(span, BLOCK)):
                queries = chain[first : first + stride]
                beyond = 0 if ahead is None else ahead[queries[-1]] - queries[-1]
                keys = chain[max(first - span + 1, 0) : first + stride + beyond]
                if blocks and len(blocks[-1][0]) + len(queries) <= BLOCK:
                    before = blocks.pop()
                    queries, keys = np.append(before[0], queries), np.union1d(before[1], keys)
                blocks.append((queries, keys))
        return _Blocks(
            [len(queries) for queries, _ in blocks],
            [len(keys) for _, keys in blocks],
            put(np.concatenate([keys for _, keys in blocks]), like.device),
            [self._mask(*block, kernel, like) for block in blocks],
        )

    def _mask(self, queries: Indices, keys: Indices, kernel: Kernel, like: Tensor) -> Tensor | None:
        """None for the tail of a single chain: a causal kernel skips work that a mask would not."""
        depths, ends, window = self._tree.depths, self._tree.subtree_end, kernel.window
        ancestors = len(keys) - len(queries)
        is_chain = (ends[keys] > keys[-1]).all() and (keys[ancestors:] == queries).all()
        causal_is_faster = not ancestors or len(queries) > max(ancestors, 2 * BLOCK)
        is_causal = is_chain and len(keys) <= (window or len(keys))
        last = queries if (ahead := self._ahead(kernel)) is None else ahead[queries]
        if is_causal and (causal_is_faster or not kernel.is_fused) and (last == queries).all():
            return None
        allowed = (keys <= last[:, None]) & (queries[:, None] < ends[keys])
        if window is not None:
            allowed &= depths[queries, None] - window < depths[keys]
        return additive_mask(
            put(allowed, like.device), torch.float32 if like.is_cpu else like.dtype
        )


def select_nodes(states: Tensor, nodes: Tensor) -> Tensor:
    """Select tokens along their own axis, where each token's heads are contiguous in memory."""
    return states.squeeze(0).transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


def _attend_block(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    if query.is_cpu and query.dtype != torch.float32:
        # The backward kernel is faster in fp32, and a reference must round as the policy does.
        with torch.autocast("cpu", enabled=False):
            output = _attend_block(kernel, query.float(), key.float(), value.float(), mask)
        return output.to(query.dtype)
    if mask is None and kernel.is_fused and (ancestors := key.shape[2] - query.shape[2]):
        return kernel(F.pad(query, (0, 0, ancestors, 0)), key, value, None)[:, :, ancestors:]
    return kernel(query, key, value, mask)
