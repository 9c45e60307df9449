"""What the run's options ask of the service, and the refusal of what it cannot do."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import peft
import torch
import transformers

import graftwork as gw

ALPHA = 32
"""The SDK cannot set it. The downloaded adapter says what the service really used."""
_UNSAID = "Tinker does not say whether its log-probs are taken before or after it"
_FIXED: dict[str, tuple[Any, str]] = {
    "temperature": (1, "Tinker's learner scores tokens only at temperature 1"),
    "top_k": (0, _UNSAID),
    "top_p": (1, _UNSAID),
    "model_init_kwargs": ({}, "Tinker loads the model in its own way"),
}
_FREE_FIELDS = {"r", "target_modules", "task_type", "inference_mode", "base_model_name_or_path"}
_OPTION_OF_FIELD = {"modules_to_save": "lora_modules_to_save"}

Shapes = dict[str, tuple[int, ...]]


@attrs.frozen(kw_only=True)
class Plan:
    model: str
    rank: int
    attention: bool
    mlp: bool
    layers: Shapes
    """The (outputs, inputs) of each layer that gets an adapter, by its name in transformers."""
    most_bytes: int
    """The size of an adapter of this rank on every matrix of the model, in fp32."""


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, (usual, reason) in _FIXED.items():
        if settings.get(name, usual) != usual:
            remedy = "Remove it" if usual == {} else f"Set it to {usual}"
            raise gw.OptionError(f"{name} cannot be honoured: {reason}.\n{remedy}.")
    if not settings["optim"].startswith("adamw"):
        raise gw.OptionError(
            f"optim is {settings['optim']}, but Tinker steps with AdamW.\nRemove optim."
        )


def plan_adapter(adapter: Any, settings: Mapping[str, Any], notify: Callable[[str], None]) -> Plan:
    is_config = settings["peft_config"] is not None
    _check_method(adapter, is_config)
    name = os.fspath(settings["model"])
    model = _outline(name, settings["trust_remote_code"])
    attention = _linear_layers(model, r"\.\w*(attn|attention)\.")
    mlp = _linear_layers(model, r"\.(mlp|feed_forward)\.")
    if not attention:
        raise gw.ModelError(
            f"{name} has no linear attention layers for Tinker to adapt. Choose another model."
        )
    choices = [attention | mlp, attention, mlp]
    if any(".experts" in key for key, _ in model.named_parameters()):
        choices = [attention]  # Tinker's adapters for experts are not in PEFT's layout

    if not (targets := adapter.target_modules):
        layers = choices[0]
        notify(
            "Tinker cannot adapt single layers, as PEFT does by default, so the adapter is on "
            f"{_short(layers)}. Set lora_target_modules to choose."
        )
    else:
        layers = _targeted(targets, attention | mlp)
        if not layers or layers not in choices or (targets == "all-linear" and len(choices) == 1):
            option = "peft_config's target_modules" if is_config else "lora_target_modules"
            given = targets if isinstance(targets, str) else " ".join(sorted(targets))
            known = ", or ".join(f"`{_short(choice)}`" for choice in choices if choice)
            raise gw.OptionError(
                f"{option} is `{given}`, but Tinker adapts all of attention, all of the MLP "
                f"(if it has no experts), or both.\nSet it to {known}."
            )
    matrices = [p.shape for p in model.parameters() if p.dim() > 1]
    return Plan(
        model=name,
        rank=adapter.r,
        attention=attention.keys() <= layers.keys(),
        mlp=bool(mlp.keys() & layers.keys()),
        layers=layers,
        most_bytes=sum(4 * adapter.r * math.prod(s[:-2]) * (s[-2] + s[-1]) for s in matrices),
    )


def _check_method(adapter: Any, is_config: bool) -> None:
    if adapter is None:
        raise gw.OptionError("Tinker trains only LoRA adapters.\nSet use_peft.")
    if type(adapter) is not peft.LoraConfig:
        raise gw.OptionError(
            f"peft_config is for {adapter.peft_type.value}, but Tinker trains only LoRA adapters."
            "\nSet use_peft instead."
        )
    plain = peft.LoraConfig(lora_alpha=ALPHA)
    for field in dataclasses.fields(plain):
        given, usual = getattr(adapter, field.name), getattr(plain, field.name)
        if field.name not in {*_FREE_FIELDS, "peft_version"} and given != usual:
            option = _OPTION_OF_FIELD.get(field.name, field.name)
            option = f"peft_config's {field.name}" if is_config else option
            remedy = f"Set it to {ALPHA}" if field.name == "lora_alpha" else "Remove it"
            raise gw.OptionError(
                f"{option} is {given}, but of an adapter Tinker lets you choose only the rank and "
                f"the layers.\n{remedy}."
            )


def _outline(name: str, trust_remote_code: bool) -> Any:
    """The model's layers, without weights."""
    trust = {"trust_remote_code": trust_remote_code}
    factory: Any = transformers.AutoModelForCausalLM
    try:
        config = transformers.AutoConfig.from_pretrained(os.path.expanduser(name), **trust)
        with torch.device("meta"):
            return factory.from_config(config, **trust)
    except (OSError, ValueError) as error:
        raise gw.ModelError(
            f"transformers cannot build {name} as a language model, so it could not load the "
            f"adapter: {str(error).splitlines()[0]}\nChoose another model."
        ) from error


def _linear_layers(model: Any, pattern: str) -> Shapes:
    return {
        name: tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and re.search(pattern, name)
    }


def _targeted(targets: Any, layers: Shapes) -> Shapes:
    """The layers that PEFT would choose, or none if a target is not among `layers`."""
    if isinstance(targets, str):
        patterns = [".*" if targets == "all-linear" else targets]
    else:
        patterns = [rf"(.*\.)?{re.escape(target)}" for target in targets]
    try:
        found = [[name for name in layers if re.fullmatch(p, name)] for p in patterns]
    except re.error:
        return {}
    return {name: layers[name] for names in found for name in names} if all(found) else {}


def _short(layers: Shapes) -> str:
    return " ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
