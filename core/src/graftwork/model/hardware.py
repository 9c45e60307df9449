"""The arithmetic that a run uses on its device."""

import torch

from graftwork.errors import OptionError


def has_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False


def choose_precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    if precision == "bf16" and not has_bf16(device):
        raise OptionError(
            f"precision is bf16, but this {device.type} device has no bf16 instructions. "
            "Use auto or fp32."
        )
    return precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Matrix products in `precision`. Weights, gradients and the optimiser stay in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
