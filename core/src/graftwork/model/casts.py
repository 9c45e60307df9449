"""Runs a model as if all its weights were fp32, whatever they are stored in.

Activations between layers are fp32, and matrix products are in autocast's precision. A weight is
cast only while it is used. So 16-bit storage changes no result, and needs no 16-bit hardware.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from graftwork.model import multimodal, norms, quantised
from graftwork.model.adapters import is_adapted, unwrapped
from graftwork.model.copies import Forwards, forwarded
from graftwork.model.hardware import product_dtype
from graftwork.model.linear import SMALL, linear
from graftwork.model.targets import is_experts

NARROW = (torch.bfloat16, torch.float16)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]


def is_narrow(model: nn.Module) -> bool:
    return any(parameter.dtype in NARROW for parameter in model.parameters())


class Casts:
    """Linear layers and embeddings cast as they go. Other weights are swapped for their casts, a
    decoder layer at a time, since under FSDP they exist only while their layer runs."""

    def __init__(self, model: Any, *, whole_layers: bool = False, of_towers: bool = False) -> None:
        """With `whole_layers`, linear weights are swapped too, for a model that reads them.

        It serves either the language model or the towers."""
        self.whole_layers, self._of_towers = whole_layers, of_towers
        self._device: torch.device = model.device
        self.ready: dict[Tensor, Tensor] = {}
        """Casts that were made beforehand, by weight."""
        towers = multimodal.towers(unwrapped(model)).values()
        in_towers = {module for tower in towers for module in tower.modules()}
        modules = [module for module in model.modules() if (module in in_towers) == of_towers]
        self._forwards: Forwards = {}
        for module in modules:
            if quantised.is_linear(module):
                self._forwards[module] = partial(quantised.linear, module)
            elif type(module) is nn.Linear:
                # Without an adapter, a reference must round as the policy's whole weights do.
                self._forwards[module] = partial(linear, module, in_blocks=is_adapted(model))
            elif isinstance(module, nn.Embedding) and _only_looks_up(module) and not of_towers:
                self._forwards[module] = partial(_look_up, module)
        self._is_all_fp32 = not (is_narrow(model) or any(map(quantised.is_linear, modules)))
        self._cast_themselves = {
            module for module in self._forwards if not (whole_layers and type(module) is nn.Linear)
        }
        # Their weights are still swapped, since Mamba's layers round their input to that dtype.
        self._norms = norms.fused_norms(modules) if norms.has_fused_norm(self._device) else {}
        self._forwards |= self._norms
        layers = [layer for layer in decoder_layers(model) if (layer in in_towers) == of_towers]
        inside = {module for layer in layers for module in layer.modules()}
        self._owners = {model: self._swapped_in(m for m in modules if m not in inside)}
        self._forwards |= {layer: partial(self._layer_forward, layer) for layer in layers}

    def _swapped_in(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        return [m for m in modules if m._parameters and m not in self._cast_themselves]

    def _casts(self, scope: nn.Module) -> Iterator[tuple[nn.Module, str, torch.dtype]]:
        if scope not in self._owners:
            self._owners[scope] = self._swapped_in(scope.modules())
        product = product_dtype(self._device)
        for owner in self._owners[scope]:
            for name, weight in owner._parameters.items():
                if weight is None or not weight.is_floating_point():
                    continue
                # The experts' grouped product ignores autocast, and follows their weights.
                is_product = weight.dim() == 3 and is_experts(owner)
                stays = weight.dim() > 1 and weight.dtype == product
                # A tower adds its table of positions, and casts to its first weight's dtype.
                stays &= not self._of_towers or type(owner) is nn.Linear
                if weight.dtype != (dtype := product if is_product or stays else torch.float32):
                    yield owner, name, dtype

    def copies_matrices(self, layer: nn.Module) -> bool:
        """Whether the backward pass would keep a second copy of much of this layer."""
        return any(getattr(owner, name).numel() >= SMALL for owner, name, _ in self._casts(layer))

    @contextmanager
    def swapped(self, scope: nn.Module) -> Iterator[None]:
        """`scope` is a decoder layer or a part of one, or the model for what is outside them."""
        stored: list[tuple[Any, str, Tensor]] = []
        try:
            for owner, name, dtype in list(self._casts(scope)):
                slots: Any = owner._parameters
                stored.append((slots, name, weight := slots[name]))
                cast = self.ready.get(weight, weight).to(dtype)
                slots[name] = cast if cast.requires_grad else nn.Parameter(cast, False)
            yield
        finally:
            for slots, name, weight in stored:
                slots[name] = weight

    def _layer_forward(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.swapped(layer):
            return type(layer).forward(layer, *args, **kwargs)

    def applied(self) -> AbstractContextManager[None]:
        is_idle = self._is_all_fp32 and product_dtype(self._device) == torch.float32
        return forwarded(self._norms if is_idle else self._forwards)


def _only_looks_up(layer: nn.Embedding) -> bool:
    return type(layer) is nn.Embedding or hasattr(layer, "embed_scale")


def _look_up(layer: nn.Embedding, ids: Tensor) -> Tensor:
    rows = nn.Embedding.forward(layer, ids).float()
    return rows * layer.embed_scale if hasattr(layer, "embed_scale") else rows  # type: ignore[operator]


def in_one_dtype(model: Any) -> Any:
    """Fit for a plain forward pass: under an adapter as PEFT would load it, and else in fp32."""
    if not is_adapted(model):
        is_mixed = len({p.dtype for p in model.parameters() if p.is_floating_point()}) > 1
        is_trained = any(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())
        return nn.Module.float(model) if is_mixed and is_trained else model
    dtype = next((p.dtype for p in model.parameters() if p.dtype in NARROW), torch.float32)
    prefix = getattr(model.base_model, "prefix", "prompt_encoder")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and prefix not in name:
            parameter.data = parameter.data.to(dtype)
    return model
