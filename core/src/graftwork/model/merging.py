"""Merges an adapter in fp32, without ever holding the model in fp32.

A deferred weight is a hollow fp32 tensor whose storage has a function, `compute`, for its values.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from graftwork.api.errors import ModelError
from graftwork.model import adapters, quantised
from graftwork.model.copies import replaced
from graftwork.model.loading import quietly
from graftwork.model.storage import hollow

_NEED_NO_VALUES = {"data", "detach", "device", "dtype", "requires_grad", "requires_grad_", "set_"}
_NEED_NO_VALUES |= {"dim", "is_floating_point", "is_meta", "ndim", "numel", "shape", "size"}


def _defer(weight: Any, compute: Callable[[], Tensor]) -> None:
    weight.data = hollow(weight, torch.float32, weight.device)
    weight.untyped_storage().compute = compute


def _computer(tensor: Tensor) -> Any:
    return None if tensor.is_sparse else getattr(tensor.untyped_storage(), "compute", None)


def values(tensor: Tensor) -> Tensor:
    """Of any tensor. A deferred weight that no adapter changes comes in its stored dtype."""
    return compute() if (compute := _computer(tensor)) else tensor


class Computing(TorchFunctionMode):
    """Gives each operation the values of its deferred weights, in fp32."""

    def __init__(self) -> None:
        # A loop over experts indexes the same two weights many times.
        self._widened = lru_cache(2)(lambda compute: compute().float())

    def _filled(self, tensor: Tensor) -> Tensor:
        return self._widened(compute) if (compute := _computer(tensor)) else tensor

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = function.__name__ in ("__get__", "__set__")
        name = (function.__self__ if is_property else function).__name__
        if name not in _NEED_NO_VALUES:
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if writes and args and isinstance(args[0], Tensor) and _computer(args[0]):
                args[0].untyped_storage().compute = self._filled(args[0]).detach  # type: ignore[attr-defined]
            args, kwargs = tree_map_only(Tensor, self._filled, (args, kwargs))
        return function(*args, **(kwargs or {}))


def defer_widening(model: Any) -> None:
    """Make the model behave, under `Computing`, as if it had been loaded in fp32."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            _defer(weight, weight.data.detach)
    nn.Module.float(model)


def defer_dequantising(model: Any) -> None:
    """Of a base in 4 bits. One in another format is dequantised at once."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    if not vars(model).pop("is_loaded_in_4bit", False):  # with it, PEFT refuses to merge IA3
        with quietly():
            model.dequantize(torch.float32)
        return
    layers = {name: layer for name, layer in model.named_modules() if quantised.is_linear(layer)}
    for name, layer in layers.items():
        if not model.hf_quantizer.pre_quantized:  # some releases quantise from 16 bits
            layer.weight.quant_state.dtype = torch.float32
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight = nn.Parameter(hollow(plain.weight, torch.float32, layer.weight.device))
        plain.bias, layer.bias = layer.bias, None  # or its deferred merge would refer to itself
        _defer(plain.weight, partial(dequantize_bnb_weight, layer.weight))
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)


class _Aliasing(TorchFunctionMode):
    """Makes a deep copy of a module share its tensors' storage."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = function in (Tensor.__deepcopy__, Tensor.clone)
        return args[0].detach() if copies else function(*args, **(kwargs or {}))


def _defer_merge(layer: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the place of a PEFT layer's `merge`, which is later run on a copy of the layer."""
    with _Aliasing():  # a storage that referred back to `layer` would never be freed
        unmerged = copy.deepcopy(layer)
    for module in unmerged.modules():
        vars(module).pop("merge", None)
    base = layer.get_base_layer()
    fused = getattr(layer, "parameter_name", None)
    names = [fused] if fused else [name for name, _ in base.named_parameters()]

    @torch.no_grad()
    def compute(name: str) -> Any:
        with _Aliasing():
            merged = copy.deepcopy(unmerged)
        for weight in map(merged.get_base_layer().get_parameter, names):
            weight.data = values(weight).to(torch.float32, copy=True)
        with Computing(), warnings.catch_warnings(action="ignore"):
            merged.merge(*args, **kwargs)
        return merged.get_base_layer().get_parameter(name).data

    for name in names:
        _defer(base.get_parameter(name), partial(compute, name))


@torch.no_grad()
def merge(adapted: Any) -> Any:
    """A plain model with deferred weights and the same logits, or an error. Consumes `adapted`."""
    if adapters.needs_own_forward(adapted):
        raise ModelError(
            f"A {adapted.active_peft_config.peft_type.value} adapter acts on the input, so it "
            "cannot be merged into the weights.\nLoad it with PEFT as it is."
        )
    base = adapted.eval().get_base_model()
    if hasattr(base, "hf_quantizer"):
        raise ModelError("A quantised model cannot be merged in memory. Give its folder instead.")
    defer_widening(adapted)
    size = base.config.get_text_config().vocab_size
    ids = torch.tensor([[*range(1, 9), *range(size - 8, size)]], device=base.device)
    with Computing():
        expected = adapted(input_ids=ids).logits

    # Untie the head first, so that merging its update does not also change the embedding.
    head = base.get_output_embeddings()
    for module in () if head is None else head.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.data)
    layers = {module for module in adapted.modules() if hasattr(type(module), "get_base_layer")}
    for layer in [m for m in layers if isinstance(m.base_layer, nn.MultiheadAttention)]:
        layers -= {*materialised(layer).modules()}  # its merge replaces its parameters
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replaced(vars(layer), "merge", partial(_defer_merge, layer)))
        model = adapted.merge_and_unload()
    if (head := model.get_output_embeddings()) is not None:
        embedding = model.get_input_embeddings()
        tied = torch.equal(values(head.weight), values(embedding.weight))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
        if tied:
            head.weight = embedding.weight

    with Computing():
        error = (model(input_ids=ids).logits - expected).abs().max() / expected.abs().max()
    if not error < 1e-3:
        raise ModelError(
            f"Merging this adapter would change its logits by {error:.1%}.\n"
            "Load it with PEFT as it is."
        )
    return model.requires_grad_()


def materialised(model: Any) -> Any:
    """With its deferred weights in memory, in fp32."""
    for weight in filter(_computer, model.parameters()):
        weight.data = values(weight).float()
    return model
