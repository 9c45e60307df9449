"""A run's device, the arithmetic that it uses there, and its memory."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from graftwork.api.errors import OptionError, PluginError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(processes: int = 1) -> torch.device:
    """An accelerator if there is one, and one of its own for each of several processes."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if processes == 1:
        return found
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if index >= count:
        raise OptionError(
            f"This machine has {count} {found.type} devices, and each process needs its own. "
            "Start fewer processes."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(found.type, index)


def has_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)


def has_fp16(device: torch.device) -> bool:
    """Whether fp16 is faster than fp32 there. On CUDA, that takes tensor cores."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (7, 0)
    return device.type == "mps"


def choose_precision(precision: str, device: torch.device, *, allows_fp16: bool = True) -> str:
    if precision == "auto":
        return (
            "bf16" if has_bf16(device) else "fp16" if allows_fp16 and has_fp16(device) else "fp32"
        )
    if precision == "bf16" and not has_bf16(device):
        raise OptionError(
            f"precision is bf16, but this {device.type} device has no bf16 instructions. "
            "Use auto or fp32."
        )
    return precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Matrix products in `precision`. Its cache would keep a copy of every weight that it casts."""
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, precision != "fp32", cache_enabled=False)


def product_dtype(device: torch.device) -> torch.dtype:
    """What matrix products are computed in right now."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else torch.float32


@contextmanager
def in_full_fp32() -> Iterator[None]:
    """Without TF32 or a caller's autocast, for comparisons."""
    with autocast(choose_device(), "fp32"), ExitStack() as stack:
        try:  # torch has two switches for TF32, which must not be mixed
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # the newer one has been used
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        else:
            if before != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        yield


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began: of tensors on a GPU, and of everything on a CPU."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError. A plugin's error has it as cause."""
    if isinstance(error, PluginError) and error.__cause__:
        error = error.__cause__
    words = "MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory"
    is_plain = isinstance(error, RuntimeError) and any(text in str(error) for text in words)
    return is_plain or isinstance(error, torch.OutOfMemoryError)
