"""Copies from the host to a device without waiting for the device."""

from typing import Any

import torch
from torch import Tensor


def put(values: Any, device: torch.device) -> Tensor:
    """Numbers or an array as a tensor. From unpinned memory, CUDA would first finish its queue."""
    tensor = torch.as_tensor(values, device="cpu")
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
