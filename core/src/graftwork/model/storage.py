"""Loads each weight in the dtype that it is stored in and, under FSDP, only a share of it.

A weight that needs no conversion stays mapped from its file, and takes no memory until it is read.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import nan, prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import attrs
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from graftwork.model import quantised
from graftwork.model.copies import first_values, replaced
from graftwork.model.loading import Loader
from graftwork.model.targets import is_experts
from graftwork.processes.group import Processes

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def hollow(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A stand-in of the same shape that takes no memory. To read it by mistake gives NaN."""
    value = nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(like.shape)


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    save_file({"tensor": tensor.contiguous()}, file := folder / uuid4().hex)
    return load_file(file)["tensor"]


def share_of(whole: Tensor, processes: Processes) -> Tensor:
    """This process's rows, as FSDP deals them."""
    size = -(-len(whole) // processes.count)
    return whole.detach()[processes.rank * size :][:size]


@attrs.frozen(slots=False)
class Storage:
    """Watches `from_pretrained`, which is asked for fp32 so that buffers such as Gemma's embedding
    scale are not rounded. It loads each weight in the dtype that the empty model has for it."""

    loader: Loader
    source: Any
    config: Any
    fp8_as: torch.dtype
    """What FP8 weights are rounded to, once they are scaled."""
    shards: Processes | None
    device: torch.device
    scratch: Path | None = None

    @cached_property
    def _stored(self) -> dict[tuple[int, ...], set[str]]:
        """The dtypes in the files, by shape: transformers renames tensors as it loads them."""
        found: dict[tuple[int, ...], set[str]] = {}
        for path in self.loader.weight_files(self.source):
            with safe_open(path, "pt") as file:
                for tensor in map(file.get_slice, file.keys()):
                    found.setdefault(tuple(tensor.get_shape()), set()).add(tensor.get_dtype())
        return found

    @cached_property
    def _usual(self) -> torch.dtype:
        sizes = Counter[torch.dtype]()
        for shape, names in self._stored.items():
            sizes.update({_DTYPES[name]: prod(shape) for name in names & _DTYPES.keys()})
        return sizes.most_common(1)[0][0] if sizes else self.config.dtype or torch.float32

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def registered(module: nn.Module, name: str, weight: Any) -> None:
            if threading.get_ident() != thread or hasattr(weight, "share"):
                return
            if weight.is_meta:
                self._choose_dtype(module, weight)
            elif getattr(weight, "_is_hf_initialized", False):  # else it is yet to be drawn
                self._keep(module, weight)

        # In threads, transformers would convert all weights before it hands any over.
        environment: Any = os.environ
        # It also reserves the whole model's size on the device, of which a share needs little.
        warm_up = (
            (lambda *_, **__: None) if self.shards else modeling_utils.caching_allocator_warmup
        )
        with (
            replaced(environment, "HF_DEACTIVATE_ASYNC_LOAD", "1"),
            replaced(vars(modeling_utils), "caching_allocator_warmup", warm_up),
            register_module_parameter_registration_hook(registered),
        ):
            yield

    def _choose_dtype(self, module: nn.Module, weight: Tensor) -> None:
        names = self._stored.get(tuple(weight.shape), set())
        is_fused = is_experts(module) and weight.dim() == 3 and not names and not self._is_fp8
        if weight.dtype == torch.float32 and (
            is_fused or {*map(_DTYPES.get, names)} == {self._usual}
        ):
            weight.data = weight.data.to(self._usual)

    @property
    def _is_fp8(self) -> bool:
        return quantised.method(self.config) == "fp8"

    def _keep(self, module: nn.Module, weight: Any) -> None:
        is_scaled = self._is_fp8 and not isinstance(module, nn.Embedding)
        was_fp8 = is_scaled and weight.dim() > 1 and weight.dtype == torch.float32
        if weight.dtype == torch.float32 != self._usual:
            if torch.equal(narrow := weight.data.to(self._usual), weight):
                weight.data = narrow
            elif was_fp8:
                weight.first_values = first_values(weight)
                weight.data = weight.data.to(self.fp8_as)
        is_converted = was_fp8 or (weight.dim() > 1 and quantised.is_linear(module))
        if self.shards and (is_converted or (is_experts(module) and weight.dim() == 3)):
            weight.first_values = first_values(weight)
            weight.share = share_of(weight.data, self.shards).to(self.device, copy=True)
            weight.data = hollow(weight, weight.dtype, weight.device)
        elif self.scratch and weight.dim() > 1 and weight.untyped_storage().resizable():  # unmapped
            weight.data = _mapped(weight.data, self.scratch)
            if state := getattr(weight, "quant_state", None):
                state.absmax = _mapped(state.absmax, self.scratch)
