"""A model's large linear layers on a CPU: the same sums in the same precision, in less time.

Autograd makes each weight's rounded copy and gradient anew in every pass, and a CPU pays for fresh
memory page by page. In a step, a weight is rounded once here, and its gradient is added in place.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.model import onednn
from graftwork.model.copies import Forwards, forwarded, replaced

SLAB = 2**21
"""The most elements of a weight's gradient that are made before they are added."""


class Products:
    def __init__(self, model: Any) -> None:
        self._embedding = model.get_input_embeddings()
        self._forwards: Forwards = {
            layer: partial(Products._forward, self, layer)
            for layer in model.modules()
            if type(layer) is nn.Linear and onednn.is_large(layer)
        }
        self._rounded: dict[nn.Module, Tensor] | None = None
        self._adds = False
        self._last: tuple[Tensor, int | None, Tensor] | None = None

    @contextmanager
    def step(self, *, keeps: bool, adds: bool) -> Iterator[None]:
        """While no weight changes. `adds` goes round the hooks that distributed engines need."""
        self._rounded, self._adds = {} if keeps else None, adds
        try:
            yield
        finally:
            self._rounded, self._adds = None, False

    @contextmanager
    def applied(self) -> Iterator[None]:
        embedding = self._embedding
        with forwarded(self._forwards), ExitStack() as stack:
            is_large = isinstance(embedding, nn.Embedding) and onednn.is_large(embedding)
            if is_large and torch.is_grad_enabled() and self._may_add(embedding.weight):
                if embedding.weight.grad is None:  # dense, so that only rows are added to it
                    embedding.weight.grad = torch.zeros_like(embedding.weight)
                stack.enter_context(replaced(vars(embedding), "sparse", True))
            stack.enter_context(replaced(vars(self), "_last", None))
            yield

    def _may_add(self, weight: Tensor) -> bool:
        is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
        return self._adds and weight.requires_grad and not is_watched

    def _forward(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias
        # An expert that no token chose; or a weight that an adapter has parametrised for this call.
        if not inputs.numel() or type(layer) is not nn.Linear:
            return F.linear(inputs, weight, bias)
        factors = inputs.detach(), weight.detach(), None if bias is None else bias.detach()
        if torch.is_autocast_enabled("cpu"):
            rounded = {} if self._rounded is None else self._rounded
            if layer not in rounded:
                rounded[layer] = factors[1].bfloat16()
            # Queries, keys and values come from one input, which is rounded and kept once.
            last, version = self._last, None if inputs.is_inference() else inputs._version
            if last is None or last[0] is not inputs or version is None or last[1] != version:
                last = self._last = inputs, version, factors[0].bfloat16()
            factors = last[2], rounded[layer], None if factors[2] is None else factors[2].bfloat16()
        output: Tensor = _Linear.apply(inputs, weight, bias, factors, self._may_add(weight))  # type: ignore[no-untyped-call]
        return output


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_faster = inputs.dtype == weight.dtype == torch.float32 and onednn.has(torch.float32)
    return onednn.linear(inputs, weight, bias) if is_faster else F.linear(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    """`factors` are the input, the weight and the bias again, in the product's precision."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, factors: Any, adds: bool
    ) -> Tensor:
        ctx.save_for_backward(factors[0] if weight.requires_grad else None, factors[1])
        ctx.target = weight if adds else None
        return _linear(*factors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, used), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows, of_weight = gradient.reshape(-1, gradient.shape[-1]).contiguous(), None
        if ctx.target is not None:
            _add(ctx.target, rows, inputs.reshape(len(rows), -1))
        elif needed[1]:
            of_weight = rows.T @ inputs.reshape(len(rows), -1)
        of_inputs = _linear(rows, used.T).view(*gradient.shape[:-1], -1) if needed[0] else None
        return of_inputs, of_weight, rows.sum(0) if needed[2] else None, None, None


def _add(weight: Tensor, rows: Tensor, inputs: Tensor) -> None:
    """weight.grad += rows.T @ inputs"""
    is_first, height = weight.grad is None, max(SLAB // weight.shape[1], 1)
    weight.grad = total = torch.empty_like(weight) if weight.grad is None else weight.grad
    if rows.dtype == total.dtype:
        total.addmm_(rows.T, inputs, beta=0 if is_first else 1)
        return
    for part, columns in zip(torch.split(total, height), torch.split(rows, height, 1), strict=True):
        (part.copy_ if is_first else part.add_)(columns.contiguous().T @ inputs)
