"""Device-specific speed-ups for decoding: packed weights, CPU attention and CUDA graphs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.model.attention import Kernel
from graftwork.model.copies import Forwards
from graftwork.model.cpu_linear import (
    has_onednn,
    is_large,
    onednn_linear,
    pack_weight,
)
from graftwork.model.hardware import DTYPES
from graftwork.model.linear import linear
from graftwork.model.targets import is_experts

MAX_PACKED = 2**30
"""Packing makes a second copy, so it is done for at most this many weights."""
_SYNC_WARNING = "called a synchronizing CUDA operation"


def frozen_layers(model: nn.Module, precision: str, rows: int) -> Forwards:
    """Linear layers for decoding, with weights cast and packed once and not for every token."""
    dtype, forwards, room = DTYPES[precision], Forwards(), MAX_PACKED
    for layer in (module for module in model.modules() if type(module) is nn.Linear):
        is_cast = layer.weight.dtype == torch.float32 != dtype  # which makes a copy anyway
        room -= 0 if is_cast else layer.weight.numel()
        packs = room >= 0 and is_large(layer) and has_onednn(dtype)
        if packs or is_cast:
            weight = layer.weight.detach().to(dtype)
            weight = pack_weight(weight, rows) if packs else weight
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            product = onednn_linear if packs else F.linear
            forwards[layer] = partial(_frozen_forward, layer, product, weight, bias)
    return forwards


def cast_experts(model: nn.Module, precision: str) -> dict[Tensor, Tensor]:
    """The casts of fused experts that are in fp32, as trained ones are."""
    return {
        weight: weight.detach().to(DTYPES[precision])
        for experts in filter(is_experts, model.modules())
        for weight in experts.parameters(recurse=False)
        if weight.dim() == 3 and weight.dtype == torch.float32 != DTYPES[precision]
    }


def _frozen_forward(
    layer: nn.Linear,
    product: Callable[..., Tensor],
    weight: Tensor,
    bias: Tensor | None,
    inputs: Tensor,
) -> Tensor:
    # An expert that no token chose; or a weight that an adapter has parametrised for this call.
    if not inputs.numel() or type(layer) is not nn.Linear:
        return linear(layer, inputs)
    return product(inputs.to(weight.dtype), weight, bias)


class BagAttention:
    """Attention for one new token a row, on a CPU.

    There a matrix product with so few queries costs ten times its arithmetic. Both halves of
    attention are weighted sums of rows, which `embedding_bag` computes at memory speed: a page of
    logits sums its keys' components, and the output sums the values.
    """

    def __init__(self, tables: Tensor, length: int) -> None:
        """[rows, pages]"""
        self._tables, self._length = tables, length
        self._indices: dict[object, tuple[Tensor, Tensor]] = {}

    def _index(self, heads: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        _, page, kv_heads, size = keys.shape
        kv_head = (torch.arange(heads) // (heads // kv_heads))[:, None]
        blocks = (self._tables[:, None] * kv_heads + kv_head)[..., None]  # [rows, heads, pages, 1]
        tokens = (blocks * page + torch.arange(page)).flatten(2)[..., : self._length]
        return (blocks * size + torch.arange(size)).flatten(0, 2), tokens.flatten(0, 1).contiguous()

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, kernel: Kernel
    ) -> Tensor:
        """[rows, heads, 1, size]. In memory, a page of keys is [heads, size, tokens] in fp32, and
        one of values [heads, tokens, size]."""
        rows, heads, _, size = query.shape
        if (shape := (heads, keys.shape)) not in self._indices:
            self._indices[shape] = self._index(heads, keys)
        key_indices, value_indices = self._indices[shape]
        queries = query.float().expand(-1, -1, self._tables.shape[1], -1).reshape(key_indices.shape)
        logits = _weighted_sums(keys.permute(0, 2, 3, 1), key_indices, queries)
        weights = kernel.weights(logits.view(rows, heads, 1, -1)[..., : self._length], mask, size)
        weights = weights.to(values.dtype).reshape(value_indices.shape)
        output = _weighted_sums(values.transpose(1, 2), value_indices, weights)
        return output.view(rows, heads, 1, -1)


def _weighted_sums(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(indices, table.flatten(0, 2), mode="sum", per_sample_weights=weights)


def can_record_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def _without_syncs() -> Iterator[None]:
    """Raises where this thread waits for the GPU. torch's own "error" mode would raise in every
    thread, and a reward model may be running in one."""
    thread, show = threading.get_ident(), warnings.showwarning

    def raise_or_show(message: Any, *args: Any, **kwargs: Any) -> None:
        if _SYNC_WARNING not in str(message):
            show(message, *args, **kwargs)
        elif threading.get_ident() == thread:
            raise RuntimeError(_SYNC_WARNING)

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.showwarning = raise_or_show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@cache
def _capture_stream(device: torch.device) -> Any:
    """Graphs share memory only if they share a stream, and cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def record_graph(function: Callable[[], Tensor], other: Any) -> tuple[Any, Tensor]:
    """Gives a graph that shares the memory of the `other`, and the tensor that it writes."""
    main = torch.cuda.current_stream()
    side = _capture_stream(main.device)
    side.wait_stream(main)
    try:
        # A model that reads a tensor on the host fails here, where that does no harm.
        with torch.cuda.stream(side), _without_syncs():
            function()
    finally:
        main.wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    capture = torch.cuda.graph(
        graph, other and other.pool(), side, capture_error_mode="thread_local"
    )
    with torch.cuda.stream(side), capture:  # a capture that fails does not restore the stream
        output = function()
    return graph, output


class CudaGraphs:
    """Records a decoding step as a CUDA graph and replays it, since launching its kernels from
    Python takes longer than running them.

    The step must be safe to repeat. There is a graph for each shape of its inputs.
    """

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify, self.failed = notify, False
        self._shape: object = None
        self._graphs: dict[torch.Size, tuple[Any, Tensor, Tensor]] = {}
        self.checked: set[torch.Size] = set()

    def clear(self) -> None:
        """For when the tensors that the step uses move."""
        self._graphs, self.checked, self._shape = {}, set(), None

    def __call__(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        is_new, self._shape = inputs.shape != self._shape, inputs.shape
        if inputs.shape not in self._graphs:
            if not is_new:  # a shape that lasts for one step is not worth recording
                self._record(step, inputs.clone())
            return step(inputs)
        graph, output, static_inputs = self._graphs[inputs.shape]
        static_inputs.copy_(inputs)
        graph.replay()
        if inputs.shape in self.checked:
            return output
        # Check the first replay, whose inputs are new: a value baked in by mistake shows here.
        expected = step(inputs)
        self.checked.add(inputs.shape)
        if not (output - expected).abs().max() <= 0.02 * expected.abs().max():
            self._give_up("graph replay gives different results")
        return expected

    def _record(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
        other = next((graph for graph, _, _ in self._graphs.values()), None)
        try:
            self._graphs[inputs.shape] = *record_graph(lambda: step(inputs), other), inputs
        except RuntimeError as error:  # a mixture of experts, for example
            first_line = str(error).strip().partition("\n")[0]
            self._give_up(f"graph capture failed ({first_line})")

    def _give_up(self, reason: str) -> None:
        self.failed = True
        self.clear()
        self._notify(f"Sampling runs without CUDA graphs, since {reason}.")
