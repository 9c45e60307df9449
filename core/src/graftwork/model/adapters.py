"""Puts PEFT adapters on a model. PEFT is imported only when needed."""

import copy
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graftwork.api.errors import OptionError
from graftwork.model import heads
from graftwork.model.heads import head_of
from graftwork.model.multimodal import backbone_of
from graftwork.model.targets import ALL_LINEAR, expert_obstacle

ORIGIN = "adapter_origin.json"


@attrs.frozen
class Origin:
    """Facts about an adapter's base that PEFT's config lacks. Stored as `model.origin`."""

    fingerprint: str | None = None
    four_bits: Mapping[str, Any] | None = None
    """The arguments of `quantised.config`."""
    architecture: str | None = None
    """The class that the base was loaded as, which the adapter's keys fit."""
    dropout: float | None = None
    """`lora_dropout`, for an adapter on experts, whose PEFT config cannot have it."""


def origin_of(model: Any) -> Origin:
    found: Origin = getattr(model, "origin", Origin())
    return found


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def needs_own_forward(model: Any) -> bool:
    """Whether the adapter acts in PEFT's forward pass, which a call of the backbone would skip."""
    return is_adapted(model) and acts_on_input(model.active_peft_config)


def acts_on_input(config: Any) -> bool:
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def reads_base(config: Any) -> bool:
    """Whether an adapter needs its base's values to be set up, as DoRA and PiSSA do."""
    is_lora = config.peft_type.value == "LORA"
    return not is_lora or bool(expert_obstacle(config) or config.modules_to_save)


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if is_adapted(model) else model


def expert_adapters(model: nn.Module) -> list[nn.Module]:
    """PEFT's outermost parameter wrappers. It nests the wrappers of one module."""
    wrappers: list[Any] = [m for m in model.modules() if type(m).__name__ == "ParamWrapper"]
    inner = {wrapper.base_layer for wrapper in wrappers}
    return [wrapper for wrapper in wrappers if wrapper not in inner]


def use_pefts_targets(model: Any, config: Any) -> None:
    """Give a LoRA config without targets PEFT's default for the family, or else `all-linear`."""
    import peft

    if isinstance(config, peft.LoraConfig) and not (
        config.target_modules or config.target_parameters
    ):
        known = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        usual = known.get(model.config.model_type, ALL_LINEAR)
        config.target_modules = usual if isinstance(usual, str) else list(usual)


class _KeepFp32(TorchFunctionMode):
    """PEFT rounds what it initialises to its base's dtype, and only then widens it again."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.to and args[0].dtype == torch.float32 and result.is_floating_point():
            return args[0].to(result.device) if result.itemsize == 2 else result
        return result


def _widen_trained(model: nn.Module) -> bool:
    """Copies of the base's layers and rows have its dtype. Gives whether there were any."""
    narrow = [p for p in model.parameters() if p.requires_grad and p.dtype != torch.float32]
    for parameter in narrow:
        parameter.data = parameter.data.float()
    return bool(narrow)


def attach(
    model: Any, config: Any, token_ids: Collection[int] = (), *, per_layer: bool = True
) -> Any:
    """The model with a new adapter, which also trains the rows of these tokens.

    With `per_layer`, that includes their rows in per-layer embeddings, as Gemma 4 has.
    """
    import peft

    config = copy.deepcopy(config)
    config.task_type, config.inference_mode = head_of(model).task, False
    if getattr(config, "target_parameters", None) and config.lora_dropout:
        # PEFT refuses the two together, on loading too. So its config gets no dropout.
        model.origin = attrs.evolve(origin_of(model), dropout=config.lora_dropout)
        config.lora_dropout = 0.0
    saved = list(getattr(config, "modules_to_save", None) or ())  # before PEFT adds to it
    if token_ids:
        _train_tokens(model, config, sorted(token_ids), per_layer)
    try:
        # The warnings are about tied weights, which merging handles.
        with warnings.catch_warnings(action="ignore"), _KeepFp32():
            adapted = peft.get_peft_model(model, config)
    except Exception as error:  # every method has its own checks
        raise OptionError(
            f"The adapter does not fit {type(model).__name__}: {error!s:.300}\n"
            f"Its linear layers are named {', '.join(_layer_names(model))}."
        ) from error
    names = [name for name, _ in adapted.named_modules()]
    targets = getattr(config, "target_modules", None) or ()
    for option, wanted in (("target_modules", targets), ("modules_to_save", saved)):
        for part in () if isinstance(wanted, str) else wanted:
            if not any(name.endswith(f".{part}") for name in names):
                raise OptionError(
                    f'The adapter\'s {option} has "{part}", but {type(model).__name__} has no such '
                    f"layer.\nIts linear layers are named {', '.join(_layer_names(model))}."
                )
    if os.path.isdir(model.name_or_path):  # so that the adapter loads from any working directory
        adapted.active_peft_config.base_model_name_or_path = os.path.abspath(model.name_or_path)
    set_dropout(adapted, origin_of(model).dropout)
    return adapted


def set_dropout(adapted: Any, probability: float | None) -> None:
    """Set dropout on the adapters of linear layers. Those of fused experts cannot have any."""
    if not probability:
        return
    for layer in adapted.modules():
        if "lora_dropout" in layer._modules and type(layer).__name__ != "ParamWrapper":
            for name in layer.lora_dropout:
                layer.lora_dropout[name] = nn.Dropout(probability)


def _layer_names(model: Any) -> list[str]:
    layers = (n for n, m in model.named_modules() if isinstance(m, nn.Linear) or hasattr(m, "nf"))
    names = {name.removesuffix(".base_layer").rpartition(".")[2] for name in layers}
    return sorted(names - {"default", "original_module"})


def _train_tokens(model: Any, config: Any, ids: list[int], per_layer: bool) -> None:
    if not hasattr(config, "modules_to_save") or config.is_prompt_learning:
        raise OptionError("This kind of adapter cannot learn new tokens. Use LoRA.")
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    saved = list(config.modules_to_save or ())
    unsaved = [names[m] for m in (embedding, head) if m is not None and names[m] not in saved]
    targets = getattr(config, "target_modules", None) or ()
    for name in unsaved:
        if name in ([targets] if isinstance(targets, str) else targets):
            raise OptionError(
                f"LoRA on {name} cannot be combined with training the new tokens' embeddings.\n"
                "Move it from lora_target_modules to lora_modules_to_save, or leave it out."
            )
    tied = head is not None and head.weight is embedding.weight
    if not hasattr(config, "trainable_token_indices") or (tied and len(unsaved) == 1):
        config.modules_to_save = saved + unsaved
    elif unsaved and config.trainable_token_indices is None:
        # PEFT gives a tied head the embedding's rows.
        config.trainable_token_indices = ids if tied else dict.fromkeys(unsaved, ids)
        table = getattr(backbone_of(model), "embed_tokens_per_layer", None)
        if per_layer and table is not None and ids[-1] < len(table.weight):
            layers = [*(unsaved[:1] if tied else unsaved), names[table]]
            config.trainable_token_indices = dict.fromkeys(layers, ids)


def targets_rows(model: Any, config: Any) -> bool:
    """Whether the adapter has a low-rank update of the embedding or of the head."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in layers}
    targets = getattr(config, "target_modules", None) or ()
    return not names.isdisjoint([targets] if isinstance(targets, str) else targets)


def load(model: Any, source: str, config: Any, access: dict[str, Any], *, new_head: bool) -> Any:
    """The model with a saved adapter, ready to be trained on."""
    import peft

    config.inference_mode = config.is_prompt_learning
    with warnings.catch_warnings(action="ignore"), _KeepFp32():
        warnings.filterwarnings("error", "Found missing adapter keys")
        if head_of(model).task == (config.task_type or "CAUSAL_LM"):
            adapted = peft.PeftModel.from_pretrained(
                model, source, config=config, is_trainable=not config.inference_mode, **access
            )
            if config.is_prompt_learning:  # what is saved is the prompt, without its encoder
                adapted.prompt_encoder.requires_grad_()
            if _widen_trained(adapted):
                saved = peft.load_peft_weights(source, device="cpu", **access)
                peft.set_peft_model_state_dict(adapted, saved)
            return adapted
        if (config.task_type or "CAUSAL_LM") != "CAUSAL_LM" or not new_head:
            raise ValueError(f"it is for the task {config.task_type}, not {head_of(model).task}")
        # Reuse a language model's adapter on a classifier, whose head starts at random.
        head = "lm_head"
        config.task_type = head_of(model).task
        config.modules_to_save = [name for name in config.modules_to_save or () if name != head]
        if isinstance(getattr(config, "trainable_token_indices", None), dict):
            config.trainable_token_indices.pop(head, None)
        adapted = peft.get_peft_model(model, config)
        _widen_trained(adapted)
        fresh = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        saved = peft.load_peft_weights(source, device="cpu", **access)
        if missing := [n for n in fresh if n not in saved and not {*heads.NAMES} & {*n.split(".")}]:
            raise ValueError(f"it lacks {missing[0]}")
        peft.set_peft_model_state_dict(adapted, {n: saved.get(n, fresh[n]) for n in fresh})
        return adapted
