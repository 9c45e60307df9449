"""Finds what `all-linear` stands for in a model, and writes it into a PEFT config."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from graftwork.model.multimodal import head_layers, towers

ALL_LINEAR = "all-linear"
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def _language_modules(model: Any, *, towers_too: bool = False) -> dict[str, nn.Module]:
    excluded = [*(() if towers_too else towers(model).values()), *head_layers(model)]
    others = {module for part in excluded for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module not in others}


def linear_layers(model: Any, *, towers_too: bool = False) -> list[str]:
    """The language model's linear layers, except its head, routers and layers it never calls."""
    modules, found = _language_modules(model, towers_too=towers_too), []
    for name, module in modules.items():
        if not isinstance(module, nn.Linear | Conv1D):
            continue
        owner, _, leaf = name.rpartition(".")
        parent = modules[owner]
        # A small change to a router sends tokens to other experts, which makes training unstable.
        routes = "router" in name.split(".") or (
            leaf.endswith("gate") and hasattr(parent, "experts")
        )
        # Mamba's kernels read these weights directly, and so would bypass an adapter.
        bypassed = leaf in ("out_proj", "dt_proj") and type(parent).__name__.endswith("Mixer")
        if not (routes or bypassed):
            found.append(name)
    return found


def is_experts(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__


def active_experts(config: Any) -> int:
    """How many experts a token goes through."""
    counts = (getattr(config.get_text_config(), key, None) for key in _ACTIVE_EXPERTS)
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def fused_experts(model: Any) -> list[str]:
    """The parameters that hold one matrix for each expert."""
    return [
        f"{name}.{leaf}"
        for name, module in _language_modules(model).items()
        if is_experts(module)
        for leaf, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3 and parameter.is_floating_point() and "bias" not in leaf
    ]


def has_quantised_experts(model: Any) -> bool:
    """Whether it has experts that are neither linear layers nor ordinary parameters."""
    fused = any(is_experts(m) and not [*m.children()] for m in model.modules())
    return fused and not fused_experts(model)


def expert_obstacle(config: Any) -> str | None:
    """The setting with which PEFT cannot adapt fused experts, if the config has one."""
    if config.peft_type.value != "LORA":
        return str(config.peft_type.value)
    if config.init_lora_weights not in (True, False, "gaussian"):
        return f"init_lora_weights={config.init_lora_weights}"
    for name, value in vars(config).items():
        is_variant = name.startswith("use_") or name.endswith("_config") or name == "lora_bias"
        if value and is_variant and name not in ("use_rslora", "runtime_config"):
            return str(name)
    return None


def target_linear_layers(model: Any, config: Any, *, towers_too: bool = False) -> None:
    wanted = linear_layers(model, towers_too=towers_too)
    others = _language_modules(model, towers_too=towers_too).keys() - {*wanted}
    # PEFT would take a bare gate_proj, up_proj or down_proj to mean the fused experts too.
    for name in fused_experts(model):
        owner = name.rpartition(".")[0]
        others |= {f"{owner}.{leaf}" for leaf in ("gate_proj", "up_proj", "down_proj")}
    heads = {name for name, module in model.named_modules() if module in head_layers(model)}
    config.target_modules = _shortest_endings(wanted, others | heads)


def target_experts(model: Any, config: Any) -> None:
    """Adapt fused experts at rank r / active experts, so that a token sees about rank r in all.

    At the full rank, the adapter of a model with 128 experts would be a small model itself.
    """
    names = {".".join(name.split(".")[-2:]) for name in fused_experts(model)}
    active = active_experts(model.config)
    config.target_parameters = sorted(names)
    if not config.rank_pattern:
        config.rank_pattern = dict.fromkeys(sorted(names), max(config.r // active, 1))


def exclude_towers(model: Any, config: Any) -> None:
    """Exclude vision and audio towers, whose layers often have the language model's names."""
    if not hasattr(config, "exclude_modules") or not (names := towers(model)):
        return
    patterns = [rf"{re.escape(name)}(\..*)?" for name in names]
    if isinstance(config.exclude_modules, str):
        patterns.append(config.exclude_modules)
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in sorted(config.exclude_modules or ())]
    config.exclude_modules = "|".join(patterns)


def _shortest_endings(wanted: Collection[str], others: Collection[str]) -> set[str]:
    """The shortest suffixes that PEFT matches to `wanted` only. Servers expect names like
    q_proj."""

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    taken = {ending for name in others for ending in endings(name)}
    return {next((e for e in endings(name) if e not in taken), name) for name in wanted}
