"""oneDNN's matrix product. torch has it on x86, but leaves fp32 to MKL and packs no weight."""

from typing import Any

import torch
from torch import Tensor, nn

LEAST = 2**16
"""On a smaller weight, anything but a plain call costs more than it saves."""


def is_large(layer: nn.Module) -> bool:
    weight: Any = layer.weight
    is_plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
    return is_plain and weight.numel() >= LEAST and weight.is_cpu


def has(dtype: torch.dtype) -> bool:
    backend, is_x86 = torch.backends.mkldnn, "AVX" in torch.backends.cpu.get_cpu_capability()
    if not (is_x86 and backend.is_available() and backend.enabled):  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, weight, bias, "none", [], ""
    )
    return output


def packed(weight: Tensor, rows: int) -> Tensor:
    """In the order in which `linear` reads it."""
    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return result
