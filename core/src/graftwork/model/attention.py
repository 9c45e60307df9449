"""Replaces a transformers model's attention, so that a row can hold a tree or a decoding batch.

While `routed` is active, the "mask" that the model builds for each kind of layer is a `_Route`. It
carries our layout and that layer's sliding window to the attention function, so the model still
chooses its windows and no [row, row] mask is ever made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from graftwork.model.savings import recomputed

SCORES = 2**26
"""The most attention scores held at once, with a soft cap or sinks."""


@attrs.frozen(eq=False)
class Kernel:
    """One layer's attention settings. Calling it computes attention."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    layer: object = None
    """Its attention module."""

    @property
    def is_fused(self) -> bool:
        """Whether torch has a kernel for it, which never holds all the scores."""
        return self.softcap is None and self.sinks is None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """[rows, heads, queries, size]. `mask` is additive; None means causal."""
        rows, heads, length, size = query.shape
        repeats = heads // key.shape[1]
        if self.is_fused:
            if length == 1 and mask is not None:
                # Heads that share keys become queries of one head, so the keys are read once.
                folded = query.reshape(rows, -1, repeats, size)
                output = F.scaled_dot_product_attention(folded, key, value, mask, scale=self.scale)
                return output.reshape(rows, heads, 1, -1)
            if not query.is_cpu:  # GPUs have no fused grouped-query kernel for masks or for fp32
                key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            return F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
        height, outputs = max(SCORES // (rows * heads * key.shape[2]), 1), []
        for index, part in enumerate(query.split(height, 2)):  # type: ignore[no-untyped-call]
            first = index * height
            rest = length - first - part.shape[2]  # the last query is at the last key
            seen = slice(key.shape[2] - rest if mask is None else None)
            own_mask = None if mask is None else mask[..., first : first + height, :]
            inputs = part, key[:, :, seen], value[:, :, seen], own_mask
            outputs.append(recomputed(self._attend_unfused, *inputs))
        return torch.cat(outputs, 2)

    def _attend_unfused(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        (rows, heads, length, size), keys = query.shape, key.shape[2]
        folded = rows, key.shape[1], -1
        products = (query.reshape(*folded, size) @ key.mT).view(rows, heads, length, keys)
        if mask is None:
            mask = products.new_full((length, keys), -torch.inf).triu(keys - length + 1)
        weights = self.weights(products, mask, size).to(value.dtype)
        return (weights.reshape(*folded, keys) @ value).view(rows, heads, length, -1)

    def weights(self, products: Tensor, mask: Tensor, size: int) -> Tensor:
        """[rows, heads, queries, keys], from query-key products and the head size."""
        scale = self.scale or size**-0.5
        if self.softcap is not None:
            products, scale = torch.tanh(products * (scale / self.softcap)), self.softcap
        logits = torch.add(mask, products, alpha=scale).float()
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


class Layout(Protocol):
    """Decides what each token of the row attends to."""

    fallback: str | None
    """Why it has had to do without a GPU's fastest kernel, if it has."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        """[1, heads, tokens, size] each, and the same for the result."""


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


@attrs.frozen
class _Route:
    layout: Layout
    window: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Route":
        """Gemma 4 indexes its masks with full slices."""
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
    kernel = Kernel(scaling, attention_mask.window, softcap, s_aux, module)
    # Under autocast, rotary embeddings leave queries and keys in fp32, and 4-bit layers values too.
    if torch.is_autocast_enabled(value.device.type):
        value = value.to(torch.get_autocast_dtype(value.device.type))
    output = attention_mask.layout.attend(query.to(value.dtype), key.to(value.dtype), value, kernel)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register("graftwork", _attend)
AttentionMaskInterface.register("graftwork", _make_route)


def is_16_bit_kernel(implementation: object) -> bool:
    """Whether an `attn_implementation` names FlashAttention or a kernel on the Hub."""
    return "flash" in str(implementation) or "/" in str(implementation)


def use_torch_attention(model: torch.nn.Module) -> None:
    """In place of a 16-bit kernel, since the probe runs in fp32. Trees have their own kernel."""
    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    names = [part.config._attn_implementation for part in parts]
    if not any(map(is_16_bit_kernel, names)):
        return
    # Every part, outermost first, because a config passes its value on to those inside it.
    for part, name in zip(parts, names, strict=True):
        if is_16_bit_kernel(name) and part._can_set_attn_implementation():
            name = "sdpa" if part._supports_sdpa else "eager"
        part.config._attn_implementation = name


@contextmanager
def routed(config: Any, layout: Layout | None) -> Iterator[None]:
    """Send the attention of the model with this config through `layout`, if there is one."""
    if layout is None:
        yield
        return
    previous, token = config._attn_implementation, _layout.set(layout)
    config._attn_implementation = "graftwork"
    try:
        yield
    finally:
        config._attn_implementation = previous
        _layout.reset(token)
