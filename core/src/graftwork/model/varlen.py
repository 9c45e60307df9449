"""FlashAttention's variable-length kernel, for a tree and for a paged key-value cache.

Each use is checked against plain attention once, on the device, before a run relies on it.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from graftwork.api.batch import put
from graftwork.model.attention import Kernel, additive_mask
from graftwork.model.hardware import is_out_of_memory
from graftwork.model.savings import recomputed
from graftwork.model.tree import Branch, build_tree

PAGE = 256
"""The kernel reads pages of a multiple of this many tokens."""
_MOST_COPIES = 4

Check = Callable[[torch.device, Kernel, int], None]


def is_available(device: torch.device) -> bool:
    return device.type == "cuda"


def accepts(value: Tensor) -> bool:
    """A run in fp32 is told so once, and a probe in fp32 is no fallback."""
    return is_available(value.device) and value.dtype != torch.float32


def obstacle(query: Tensor, value: Tensor, kernel: Kernel, check: Check) -> str | None:
    """Why the kernel cannot be used for this layer, in the way that `check` tries."""
    size = query.shape[-1]
    if not kernel.is_fused:
        return "FlashAttention has no soft cap and no sinks"
    if size != value.shape[-1] or size % 8 or size > 256:
        return "FlashAttention does not take heads of this size"
    return self_test_failure(query.device, check, size)


@cache
def self_test_failure(device: torch.device, check: Check, size: int) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "FlashAttention needs an Ampere GPU or a later one"
    try:
        # This may be inside a checkpointed layer, which must not see the tensors that it saves.
        plainly = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
        with torch.enable_grad(), plainly, torch.autocast(device.type, enabled=False):
            for window in (None, 3):
                check(device, Kernel(1.6 * size**-0.5, window, None, None), size)
    except Exception as error:  # a build that lacks the kernel, or has other semantics
        if is_out_of_memory(error):  # it is temporary, so it must not be cached
            raise
        first_line = str(error).strip().partition("\n")[0]
        return f"torch's varlen_attn fails its check ({first_line})"
    return None


def _options(kernel: Kernel) -> dict[str, Any]:
    window = (-1 if kernel.window is None else kernel.window - 1, 0)
    return {"scale": kernel.scale, "window_size": window}


class Branches:
    """A whole tree in one call.

    Each branch is one sequence: its queries are its own tokens, and its keys are its ancestors
    followed by those tokens. This works because the kernel aligns its causal mask with the last
    key.
    """

    def __init__(self, branches: list[Branch], device: torch.device) -> None:
        keys = [
            np.concatenate([ancestors, np.arange(start, end)]) for ancestors, start, end in branches
        ]
        lengths = np.array([[end - start for _, start, end in branches], list(map(len, keys))])
        starts = np.pad(lengths.cumsum(1), ((0, 0), (1, 0))).astype(np.int32)
        self._gather = put(np.concatenate(keys), device)
        self._sizes: Any = (*(put(offsets, device) for offsets in starts), *lengths.max(1).tolist())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        """Many short branches on a long prompt would keep a copy of its keys for each."""
        if len(self._gather) > _MOST_COPIES * key.shape[2]:
            return recomputed(self._attend, query, key, value, kernel)
        return self._attend(query, key, value, kernel)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        query = query[0].transpose(0, 1).contiguous()  # [tokens, heads, size]
        key, value = (t[0].transpose(0, 1).index_select(0, self._gather) for t in (key, value))
        options = _options(kernel)
        if _has_gqa():
            options["enable_gqa"] = True
        else:
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        output: Any = varlen_attn(query, key, value, *self._sizes, **options)
        return torch.transpose(output, 0, 1)[None]


@cache
def _has_gqa() -> bool:
    """Whether the kernel takes grouped-query attention, as it does from torch 2.12 on."""
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def paged(
    query: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, kernel: Kernel
) -> Tensor:
    """One query a row, [rows, heads, size], on keys and values of [pages, page, heads, size].

    `tables` [rows, pages] are each row's pages, and `lengths` [rows] its tokens, both in int32.
    """
    most = tables.shape[1] * keys.shape[1]
    starts = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
    options = _options(kernel)
    options.update(enable_gqa=True, seqused_k=lengths, block_table=tables)
    if kernel.window is None:
        # Only without a mask does the kernel read keys once for all the heads that share them, and
        # spread a long row over the GPU. The last token needs none.
        options["window_size"] = -1, -1
    sizes: Any = starts, starts * most, 1, most
    output: Any = varlen_attn(query.contiguous(), keys, values, *sizes, **options)
    return torch.as_tensor(output)


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    random = np.random.default_rng(0)
    return [put(random.standard_normal(shape, np.float32), device).bfloat16() for shape in shapes]


def check_branches(device: torch.device, kernel: Kernel, size: int) -> None:
    tree = build_tree([(1, 2, 3, 4, 5, 6, 7), (1, 2, 3, 4, 8, 9), (1, 5, 5), (7, 3, 1)])
    nodes = np.arange(len(tree.ids))
    allowed = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    allowed &= tree.depths[:, None] - tree.depths < (kernel.window or len(nodes))
    weights, *inputs = _random(device, *((1, heads, len(nodes), size) for heads in (4, 4, 2, 2)))
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    found = Branches(tree.branches, device).attend(query, key, value, kernel)
    expected = kernel(query, key, value, additive_mask(put(allowed, device), torch.bfloat16))
    ours, plain = ([o, *torch.autograd.grad(o, inputs, weights)] for o in (found, expected))
    torch.testing.assert_close(ours, plain, atol=0.1, rtol=0.05)


def check_paged(device: torch.device, kernel: Kernel, size: int) -> None:
    query, keys, values = _random(device, (3, 4, size), *[(4, PAGE, 2, size)] * 2)
    tables = put(np.array([[2, 1], [2, 3], [3, 0]], np.int32), device)
    lengths = put(np.array([PAGE + 2, PAGE + 9, 5], np.int32), device)
    behind = lengths[:, None] - 1 - torch.arange(2 * PAGE, device=device)
    mask = additive_mask((behind >= 0) & (behind < (kernel.window or 2 * PAGE)), torch.bfloat16)
    rows = (stored[tables].flatten(1, 2).transpose(1, 2) for stored in (keys, values))
    expected = kernel(query[:, :, None], next(rows), next(rows), mask[:, None, None])[:, :, 0]
    found = paged(query, keys, values, tables, lengths, kernel)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.05)
