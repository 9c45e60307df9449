"""The ways to do a pass in less memory. None of them changes its result."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from graftwork.model.packing import BUDGET
from graftwork.model.targets import is_experts

T = TypeVar("T")
_TILES = 4096, 512
_LEAST_EFFICIENT = 512
"""A GPU idles in passes of fewer tokens, so offloading is tried first."""


@attrs.frozen(kw_only=True)
class Savings:
    """Each field is the option of the same name."""

    gradient_checkpointing: bool = False
    activation_offloading: bool = False
    mlp_tile_tokens: int = 0
    microbatch_tokens: int | None = None

    @property
    def head_scale(self) -> int:
        """With room for larger passes, the head takes larger chunks, up to this many times."""
        return min(max((self.microbatch_tokens or 0) // BUDGET, 1), 4)

    def escalated(self, longest: int, tokens: int, fixed: Collection[str]) -> "Savings | None":
        """With the cheapest further saving, for a step of `tokens` and its `longest` example."""
        in_pass = min(self.microbatch_tokens or BUDGET, tokens)
        tile = min(self.mlp_tile_tokens or longest, longest)
        fewer = max(in_pass // 2, longest)
        steps: list[tuple[str, Any, bool]] = [
            ("microbatch_tokens", fewer, BUDGET <= fewer < in_pass),
            ("gradient_checkpointing", True, not self.gradient_checkpointing),
            ("mlp_tile_tokens", _TILES[0], tile > _TILES[0]),
            ("microbatch_tokens", fewer, _LEAST_EFFICIENT <= fewer < in_pass),
            ("activation_offloading", True, self.gradient_checkpointing),
            ("microbatch_tokens", fewer, fewer < in_pass),
            ("mlp_tile_tokens", _TILES[1], tile > _TILES[1]),
        ]
        for name, value, helps in steps:
            if helps and name not in fixed and getattr(self, name) != value:
                return attrs.evolve(self, **{name: value})
        return None

    def __str__(self) -> str:
        return listed(attrs.asdict(self))


def listed(options: Mapping[str, Any]) -> str:
    """Those that are on, for a message."""
    chosen = ((name, value) for name, value in options.items() if value)
    return ", ".join(name if value is True else f"{name} {value}" for name, value in chosen)


def recomputed(function: Callable[..., T], *inputs: Any) -> T:
    """Keeps only its inputs for the backward pass, which calls it again."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: T = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


def on_host(device: torch.device) -> torch.autograd.graph.saved_tensors_hooks:
    """What is kept for the backward pass inside this block waits in host memory."""
    return torch.autograd.graph.save_on_cpu(device.type == "cuda", device.type)


def dense_mlps(layers: list[nn.Module]) -> list[nn.Module]:
    """Those that treat each token alone. A router's logits are collected for the whole row."""
    named = (getattr(layer, "mlp", getattr(layer, "feed_forward", None)) for layer in layers)
    return [
        mlp
        for mlp in named
        if isinstance(mlp, nn.Module)
        if not any(
            is_experts(m) or hasattr(m, "experts") or type(m) is nn.Conv1d for m in mlp.modules()
        )
    ]


def in_tiles(function: Callable[[Tensor, slice], Tensor], hidden: Tensor, size: int) -> Tensor:
    """`function` gets a tile of [rows, tokens, width], and which tokens those are."""
    tiles = enumerate(hidden.split(size, 1))  # type: ignore[no-untyped-call]
    return torch.cat(
        [recomputed(function, t, slice(n * size, (n + 1) * size)) for n, t in tiles], 1
    )
