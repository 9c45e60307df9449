"""Refuses the adapters that the server would reject, or apply otherwise than PEFT does."""

import json
from pathlib import Path
from typing import Any

import graftwork as gw

_SERVED = ("use_rslora", "eva_config")
_UNSERVED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
)
_PLAIN = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # others alter the base
}


def read_adapter(folder: Path) -> dict[str, Any] | None:
    """The PEFT config of the adapter in the folder, or `None` if it holds a whole model."""
    if not (folder / "adapter_config.json").exists():
        if not (folder / "config.json").exists():
            raise gw.TrainingError(f"{folder} holds neither a model nor an adapter.")
        return None
    config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
    found = [
        f"{k}={config[k]}" for k, plain in _PLAIN.items() if config.get(k) not in (*plain, None)
    ]
    for name, value in config.items():
        # PEFT names its variants of LoRA in this way, so those yet to come are refused too.
        is_variant = name.startswith("use_") or name.endswith("_config")
        if value and name not in _SERVED and (is_variant or name in _UNSERVED):
            found.append(name)
    if found:
        raise gw.OptionError(
            f"vLLM cannot be relied on to apply an adapter with {', '.join(found)}.\n"
            "Train a plain LoRA adapter with no new tokens, or all weights, or remove the sampler."
        )
    return config
