"""What the adapter options ask for, and which layers and token rows of a model that trains."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import attrs

from graftwork.api.errors import OptionError
from graftwork.api.records import Row
from graftwork.api.settings import CoreOptions
from graftwork.config.convert import Words, convert, read_config
from graftwork.config.recipe import Recipe
from graftwork.data.encoder import Encoder
from graftwork.model import adapters, quantised, targets
from graftwork.model.adapters import is_adapted, origin_of
from graftwork.model.loading import Loader
from graftwork.model.targets import ALL_LINEAR
from graftwork.model.token_rows import distinctness

_LORA_FIELDS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
}
_OWN_TRAINING = ("ADALORA", "XLORA", "POLY", "MULTITASK_PROMPT_TUNING", "CPT")


@attrs.frozen(kw_only=True)
class Adaptation:
    config: Any = None
    """The PEFT config for a trained model that has no adapter yet."""
    merge: bool = False
    """Whether the model's own adapter is merged before training."""
    four_bits: Mapping[str, Any] | None = None
    samples_to_train: bool = False
    """If so, the default targets leave fused experts out."""
    defaults_version: int = 2
    """Under 1, PEFT chooses the layers, only added tokens get trained rows, and a multimodal
    checkpoint loads as `AutoModelForCausalLM` has it."""


def plan_adaptation(recipe: Recipe, loader: Loader) -> Adaptation:
    settings = recipe.settings
    model, version = settings.model, recipe.defaults_version
    existing = model.active_peft_config if is_adapted(model) else loader.adapter(model)
    four_bits: Mapping[str, Any] | None = None
    if settings.load_in_4bit:
        four_bits = {
            "quant_type": settings.bnb_4bit_quant_type,
            "nested": settings.use_bnb_nested_quant,
        }
        quantised.config(**four_bits)
    elif settings.load_in_4bit is None and existing:
        four_bits = loader.origin(model).four_bits

    asked = [name for name in _LORA_FIELDS if name in recipe.given]
    wanted = settings.use_peft or settings.peft_config is not None
    if settings.use_peft is False or not (wanted or existing):
        for name in asked + ["load_in_4bit"] * bool(settings.load_in_4bit):
            raise OptionError(f"{name} needs an adapter. Set use_peft, or remove {name}.")
        return Adaptation(merge=bool(existing), four_bits=four_bits, defaults_version=version)

    if not existing and settings.model_init_kwargs.get("subfolder"):
        raise OptionError(
            "An adapter cannot name a subfolder as its base. Give that folder itself as model."
        )
    if settings.peft_config is not None:
        config = _peft_config(settings.peft_config)
        _check_supported(config)
        fields = {f"peft_config's {name}": name for name in changed_fields(config)}
    else:
        values = {field: getattr(settings, name) for name, field in _LORA_FIELDS.items()}
        values = {k: (list(v) or None) if isinstance(v, tuple) else v for k, v in values.items()}
        if values["target_modules"] == ["all-linear"]:
            values["target_modules"] = "all-linear"
        if float(settings.lora_alpha).is_integer():  # as servers expect to read it
            values["lora_alpha"] = int(settings.lora_alpha)
        config = _peft_config(values)
        fields = {name: _LORA_FIELDS[name] for name in asked}
    for name, field in fields.items() if existing else ():
        ours, theirs = getattr(config, field), getattr(existing, field, None)
        if field == "lora_dropout":
            origin = origin_of(model) if is_adapted(model) else loader.origin(model)
            theirs = origin.dropout or theirs
        if field in ("target_modules", "modules_to_save"):  # PEFT adds to them, and spells them out
            fits = isinstance(ours, str) or {*(ours or ())} <= {*(theirs or ())}
        else:
            fits = ours == theirs
        if not fits:
            raise OptionError(
                f"{name} is {ours}, but the model is an adapter with {theirs}, and training "
                "continues with that.\nRemove the option, or merge the adapter with `graftwork "
                "export` and start from that."
            )
    samples = recipe.algorithm.online and not _began_with_experts(recipe)
    return Adaptation(
        config=config, four_bits=four_bits, samples_to_train=samples, defaults_version=version
    )


def _began_with_experts(recipe: Recipe) -> bool:
    """Whether the run is resumed, and its adapter covers fused experts."""
    if recipe.beginning.options and (folder := recipe.settings.output_dir):
        for path in Path(folder).expanduser().glob("checkpoint-*/adapter_config.json"):
            with suppress(OSError, ValueError):
                return bool(json.loads(path.read_bytes()).get("target_parameters"))
    return False


def _check_supported(config: Any) -> None:
    if (kind := config.peft_type.value) in _OWN_TRAINING:
        raise OptionError(
            f"{kind} needs a loss, inputs or steps of its own, which Graftwork does not support.\n"
            "Use another method, such as LoRA."
        )
    start = getattr(config, "init_lora_weights", True)
    if start not in (True, False, "gaussian", "orthogonal", "pissa", "olora"):
        raise OptionError(
            f'init_lora_weights is "{start}", which needs data of its own, or changes the base in '
            "a way that loading the adapter would not repeat.\nUse pissa, olora or the default."
        )


def changed_fields(config: Any) -> dict[str, Any]:
    """What a PEFT config sets. A later PEFT's new fields are not among them."""
    usual = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(config)
    }
    ignored = ("peft_version", "task_type", "inference_mode", "base_model_name_or_path")
    own = {
        k: v
        for k, v in vars(config).items()
        if v != usual.get(k) and k not in (*ignored, "peft_type")
    }
    return {"peft_type": config.peft_type.value, **own}


def _peft_config(value: Any) -> Any:
    import peft

    if isinstance(value, peft.PeftConfig):
        return value
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not {*"={"} & {*value}):
        path = Path(value).expanduser()
        value = read_config(path / "adapter_config.json" if path.is_dir() else path)
    try:
        words = Words(tuple(value)) if isinstance(value, list) else value
        fields = dict(convert(words, dict[str, Any]))
        if not fields:
            raise ValueError("it is empty")
        kind = str(fields.pop("peft_type", "LORA")).upper()
        if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            known = ", ".join(sorted(name.value for name in peft.PEFT_TYPE_TO_CONFIG_MAPPING))
            raise ValueError(f"peft_type is {kind}, which is none of {known}")
        cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind)]
        for field in dataclasses.fields(cls):  # PEFT itself checks no types
            if field.name in fields and type(field.default) in (int, float):
                fields[field.name] = _number(field.name, fields[field.name], type(field.default))
        return cls(**fields)
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"peft_config is not valid: {error}.\nGive a PEFT config, or its fields by name."
        ) from error


def _number(name: str, value: Any, kind: type) -> float:
    try:
        number: float = convert(value, float)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r}, but {error}") from None
    return int(number) if kind is int and number.is_integer() else number


# Bounds on a row's distinctness. SmolLM2-135M's chat markers have 0.02, its Instruct model's 0.12
# and its unused tokens 0.001. SmolVLM-256M-Instruct reads a marker with 0.03 well enough.
HARDLY_TRAINED = 0.05
NEVER_TRAINED = 0.005


def adapter_config(
    model: Any, adaptation: Adaptation, settings: CoreOptions, notify: Callable[[str], None]
) -> Any:
    """The run's PEFT config, with its targets spelt out for this model."""
    config = copy.deepcopy(adaptation.config)
    if adaptation.defaults_version == 1:
        adapters.use_pefts_targets(model, config)
        return config
    is_default = settings.peft_config is None and not settings.lora_target_modules
    if is_default or getattr(config, "target_modules", None) == ALL_LINEAR:
        targets.target_linear_layers(model, config, towers_too=settings.train_towers)
        is_served = is_default and settings.sampler is not None
        is_sampled = is_default and adaptation.samples_to_train
        if reason := _why_not_experts(model, config, is_served, is_sampled):
            notify(f"The adapter leaves the experts out, because {reason}.")
        elif targets.fused_experts(model) and not config.target_parameters:
            targets.target_experts(model, config)
    else:
        adapters.use_pefts_targets(model, config)
    if not settings.train_towers:
        targets.exclude_towers(model, config)
    return config


def _why_not_experts(model: Any, config: Any, is_served: bool, is_sampled: bool) -> str | None:
    if targets.has_quantised_experts(model):
        return "PEFT cannot adapt them while they are quantised"
    if not targets.fused_experts(model):
        return None
    if setting := targets.expert_obstacle(config):
        return f"PEFT cannot adapt them with {setting}"
    if is_served:
        return (
            "inference servers do not read PEFT's layout for them. If your sampler does, set "
            "lora_target_modules to all-linear"
        )
    if is_sampled:
        return (
            "PEFT would rebuild all of them for each sampled token. To adapt them anyway, set "
            "lora_target_modules to all-linear"
        )
    return None


def check_coverage(adapted: Any, adaptation: Adaptation, notify: Callable[[str], None]) -> None:
    """An adapter that is trained further keeps its layers, though the run asks for `all-linear`."""
    if getattr(adaptation.config, "target_modules", None) != ALL_LINEAR:
        return
    base = adapted.get_base_model()
    wrappers = [name for name, module in base.named_modules() if hasattr(module, "active_adapter")]
    covered = tuple(f"{name}." for name in wrappers if name)
    names = [*targets.linear_layers(base), *targets.fused_experts(base)]
    if left := sorted({name.rpartition(".")[2] for name in names if not name.startswith(covered)}):
        notify(
            f"The model is an adapter without {', '.join(left)}, and training continues with its "
            "existing layers. For all-linear, merge it with `graftwork export` and start from that."
        )


def missing_ids(model: Any, encoder: Encoder, rows: Iterable[Row]) -> range:
    """The tokens that were added to the tokenizer but not to the model, if the run uses any."""
    tokenizer = encoder.tokenizer
    missing = range(len(model.get_input_embeddings().weight), len(tokenizer))
    if not missing or missing[0] < tokenizer.vocab_size:  # then it is another model's tokenizer
        return range(0)
    highest = (max(sequence.ids) for row in rows for sequence in row.sequences)
    is_used = tokenizer.eos_token_id in missing or any(index in missing for index in highest)
    return missing if is_used else range(0)


def untrained_ids(model: Any, encoder: Encoder, rows: Iterable[Row]) -> set[int]:
    """The control tokens that the run needs the model to read or write, and that it never learnt.

    Reading and writing are told apart: a chat model has never had to write the marker that opens
    a turn, nor perhaps to read the one that ends a text, and is none the worse for it.
    """
    tokenizer, head = encoder.tokenizer, model.get_output_embeddings()
    control = tokenizer.added_tokens_decoder.keys()
    inputs = distinctness(model.get_input_embeddings().weight, control, len(tokenizer))
    outputs = {} if head is None else distinctness(head.weight, control, len(tokenizer))
    if all(score >= HARDLY_TRAINED for score in (*inputs.values(), *outputs.values())):
        return set()
    read, written = set[int](), set[int]()
    for sequence in (sequence for row in rows for sequence in row.sequences):
        # A language model need not read its last trained token.
        is_whole = head is None or not sequence.trained[-1]
        read.update(sequence.ids if is_whole else sequence.ids[:-1])
        written.update(compress(sequence.ids, sequence.trained))
    if not written:  # the answers will be sampled, and end as the prompts' turns do
        written = read & encoder.stop_ids or {tokenizer.eos_token_id}
    unwritable = {index for index in written if outputs.get(index, 1) < HARDLY_TRAINED}
    # A model that can end its turns has been tuned on the template, however little it moved.
    bound = HARDLY_TRAINED if unwritable or head is None else NEVER_TRAINED
    return unwritable | {index for index in read if inputs.get(index, 1) < bound}
