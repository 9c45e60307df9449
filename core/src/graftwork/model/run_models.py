"""A run's named models: loaded, adapted and placed."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs
import torch

from graftwork.api.algorithm import REFERENCE, Model
from graftwork.api.errors import ModelError, OptionError, PluginError
from graftwork.api.records import Row
from graftwork.api.settings import CoreOptions, ReferenceOptions
from graftwork.config.recipe import Recipe
from graftwork.data.encoder import Encoder
from graftwork.model import adapters, multimodal, quantised
from graftwork.model.adaptation import (
    Adaptation,
    adapter_config,
    check_coverage,
    missing_ids,
    untrained_ids,
)
from graftwork.model.copies import fingerprint, snapshot, twin
from graftwork.model.cpu_linear import CpuLinear
from graftwork.model.dropout import adapter_dropouts
from graftwork.model.heads import LANGUAGE, Head, classifying_layer
from graftwork.model.loading import TOKENIZER, Loader, is_name
from graftwork.model.network import Network
from graftwork.model.probe import prepare
from graftwork.model.token_rows import grow_embeddings
from graftwork.model.weights import Weights
from graftwork.processes.group import Processes
from graftwork.registry.manager import blame


def declared_models(recipe: Recipe, reward_models: list[Any]) -> dict[str, Model]:
    models = recipe.algorithm.models
    if callable(models):
        with blame("The algorithm's `models`", models):
            asks = "reward_models" in inspect.signature(models).parameters
            models = models(recipe.options, **({"reward_models": reward_models} if asks else {}))
    if not isinstance(models, Mapping) or not all(isinstance(m, Model) for m in models.values()):
        raise PluginError("The algorithm's `models` must give {name: graftwork.Model(...)}.")
    if models.get("reference") == REFERENCE:
        models = {**models, "reference": Model(source=recipe.settings.ref_model)}
    else:
        if idle := sorted(recipe.given.keys() & attrs.fields_dict(ReferenceOptions).keys()):
            raise OptionError(
                f"{idle[0]} would have no effect: with these options, {recipe.plugins[0].name} has "
                "no reference. Remove it."
            )
    return {"policy": Model(trained=True), **models}


def head_for(spec: Model) -> Head:
    return Head(spec.num_labels, spec.per_token)


@attrs.define
class Models:
    declared: Mapping[str, Model]
    settings: CoreOptions
    adaptation: Adaptation
    loader: Loader
    encoder: Encoder
    new_ids: list[int]
    """The tokens that are new to the model, which its embeddings may lack."""
    device: torch.device
    precision: str
    rows: Iterable[Row] = ()
    """The training data, which says what control tokens the run uses."""
    shards: Processes | None = None
    """The processes among which the weights will be sharded."""
    has_media: bool = False
    """Whether images will pass through the towers."""
    fingerprints: dict[str, str] = attrs.field(factory=dict)
    """A fingerprint of each model as it was given. A resumed run must be given the same."""
    policy_fingerprint: str = ""
    """The whole of the policy's fingerprint, even if it is a model object trained in place."""
    snapshots: set[str] = attrs.field(factory=set, init=False)
    """The models that began as copies of the policy."""
    sizes: dict[str, tuple[int, int]] = attrs.field(factory=dict)
    """For each trained model, how many parameters are trained, and how many it has."""

    def describe_size(self) -> str:
        parts = [
            f"{trained:,} of the {name}'s {whole:,} parameters ({100 * trained / whole:.3g}%)"
            for name, (trained, whole) in self.sizes.items()
        ]
        return f"Training {' and '.join(parts)}."

    def load(self, notify: Callable[[str], None], *, only_policy: bool = False) -> dict[str, Any]:
        """On the CPU and as they are stored, but for 4-bit weights. `place` comes next."""
        declared = {"policy": self.declared["policy"]} if only_policy else self.declared
        models: dict[str, Any] = {}
        for name, spec in declared.items():
            is_same = spec.source is None and head_for(spec) == head_for(declared["policy"])
            if name != "policy" and is_same:
                self.snapshots.add(name)
                models[name] = snapshot(models["policy"])
                self.fingerprints[name] = self.policy_fingerprint
            else:
                models[name] = self._load(name, spec, notify)
                if name != "policy" and spec.source is None and not self.shards:
                    _share_frozen(models["policy"], models[name])
        for name, spec in declared.items():
            if not spec.trained:
                models[name].requires_grad_(False)
                continue
            self.sizes[name] = _count_parameters(models[name])
            if not self.sizes[name][0]:
                raise ModelError(
                    f"Every weight of the {name} is frozen. Call requires_grad_() on some."
                )
        towers = multimodal.tower_weights(adapters.unwrapped(models["policy"]))
        if self.settings.train_towers and not any(weight.requires_grad for weight in towers):
            raise OptionError(
                "train_towers would have no effect: the towers are frozen, or the adapter has no "
                "layer in them.\nCall requires_grad_() on them, or add their layers to "
                "lora_target_modules. Merge a saved adapter first, with `graftwork export`."
            )
        return models

    def probe(self, name: str, model: Any, earlier: Mapping[str, Network]) -> Network:
        """Once it is on the device. A copy of the policy takes that one's results."""
        if name not in self.snapshots:
            return prepare(model, classifier=self.declared[name].num_labels is not None)
        network = Network(model, like=earlier["policy"])
        network.cpu_linear = CpuLinear(model)
        return network

    def _load(self, name: str, spec: Model, notify: Callable[[str], None]) -> Any:
        settings, adaptation, is_own = self.settings, self.adaptation, spec.source is None
        loader = self.loader if is_own else Loader({}, settings.trust_remote_code)
        source = settings.model if is_own else spec.source
        if name != "policy" and not is_name(source):  # only the policy is changed in place
            source = copy.deepcopy(source)
        four_bits = adaptation.four_bits if is_own else loader.origin(source).four_bits
        version = adaptation.defaults_version
        weights = Weights(
            loader,
            head_for(spec),
            new_head=spec.trained,  # a frozen classifier's head would stay random
            four_bits=four_bits,
            device=self.device,
            text_only=version == 1,
            defaults_version=version,
            precision=self.precision,
            shards=self.shards if self._can_shard_while_loading(loader, source) else None,
        )
        model = (weights.merged if is_own and adaptation.merge else weights.load)(source)
        adapted = adapters.is_adapted(model)
        asks_4_bits = is_own and settings.load_in_4bit and not adapted and version > 1
        if asks_4_bits and not any(map(quantised.is_linear, model.modules())):
            raise OptionError(
                f"load_in_4bit would have no effect: {model.config.model_type} models have no "
                "layer that bitsandbytes can quantise.\nRemove it."
            )
        if not is_own and is_name(source):
            _check_vocabulary(name, loader.tokenizer(source, None), self.encoder.tokenizer)

        adapt = spec.trained and adaptation.config is not None and not adapted
        in_place = name == "policy" and model is source and not adapt
        if version > 1 and not adapt and not settings.train_towers:
            multimodal.freeze_towers(adapters.unwrapped(model))
        # Quantised weights count through the fingerprint of their files.
        stored = adapters.origin_of(model).fingerprint if hasattr(model, "hf_quantizer") else None
        self.fingerprints[name] = fingerprint(model, frozen_only=in_place) + (stored or "")
        if name == "policy":
            self.policy_fingerprint = fingerprint(model) + (stored or "")
        if name == "policy" and version > 1:
            missing = missing_ids(model, self.encoder, self.rows)
            self.new_ids = sorted({*self.new_ids, *missing, *self._tokenizers_additions()})
        if spec.trained and adapted and self.new_ids:
            raise OptionError(
                "The model is an adapter, which cannot take new tokens.\n"
                "Merge it with `graftwork export`, and start from that."
            )
        if spec.trained and not (adapt or adapted) and hasattr(model, "hf_quantizer"):
            raise ModelError(f"The weights of the {name} are quantised. Set use_peft to train it.")

        if name != "policy" and spec.num_labels and loader.head(source) == LANGUAGE:
            # A random head would make a value model's first estimates, and so advantages, noise.
            for parameter in classifying_layer(model).parameters():
                parameter.detach().zero_()
        if adapt and model is source:
            model = twin(model)  # the user's own keeps its layers
            identity = None if stored else fingerprint(model.base_model)
            model.origin = adapters.Origin(identity, architecture=type(model).__name__)
        self._fit_embeddings(name, model)
        if adapt:
            model = self._attach(model, notify)
            model.active_peft_config.revision = loader.access.get("revision")
        elif adapted and spec.trained and version > 1:
            check_coverage(model, adaptation, notify)
            base, config = adapters.unwrapped(model), model.active_peft_config
            self._untrained_rows(base, config, notify, is_fixed=True)
        return model

    def _can_shard_while_loading(self, loader: Loader, source: Any) -> bool:
        configs = filter(None, (self.adaptation.config, loader.adapter(source)))
        return not self.adaptation.merge and not any(map(adapters.reads_base, configs))

    def _attach(self, model: Any, notify: Callable[[str], None]) -> Any:
        config = adapter_config(model, self.adaptation, self.settings, notify)
        if self.adaptation.defaults_version == 1:
            return adapters.attach(model, config, self.new_ids, per_layer=False)
        is_fixed = self.settings.peft_config is not None
        untrained = self._untrained_rows(model, config, notify, is_fixed=is_fixed)
        return adapters.attach(model, config, {*self.new_ids, *untrained})

    def _tokenizers_additions(self) -> range:
        """The tokens by which the option `tokenizer` extends the model's own."""
        model, ours = self.settings.model, self.encoder.tokenizer
        has_own = is_name(model) and self.loader.file(model, TOKENIZER)
        if self.settings.tokenizer is None or not has_own:
            return range(0)
        own = self.loader.tokenizer(None, model)
        extends = own.get_vocab().items() <= ours.get_vocab().items()
        return range(len(own), len(ours)) if extends else range(0)

    def _untrained_rows(
        self, model: Any, config: Any, notify: Callable[[str], None], *, is_fixed: bool
    ) -> set[int]:
        """The control tokens whose rows the adapter should train too. A fixed one takes none."""
        if adapters.targets_rows(model, config):
            return set()
        ids = untrained_ids(model, self.encoder, self.rows) - {*self.new_ids}
        tokens = " ".join(self.encoder.tokenizer.convert_ids_to_tokens(sorted(ids)))
        if ids and not is_fixed:
            notify(
                f"The embeddings of {tokens} are untrained in this model, so they are trained with "
                "the adapter."
            )
            return ids
        if ids and not getattr(config, "trainable_token_indices", None):
            notify(
                f"The embeddings of {tokens} are untrained in this model, and this adapter cannot "
                "train single embedding rows. To train them, start from a full model with use_peft "
                "and no peft_config."
            )
        return set()

    def _fit_embeddings(self, name: str, model: Any) -> None:
        tokenizer = self.encoder.tokenizer
        if self.new_ids:
            grow_embeddings(model, len(tokenizer))
        size = model.get_input_embeddings().weight.shape[0]
        if tokenizer.vocab_size > size or tokenizer.eos_token_id >= size:
            raise ModelError(
                f"The tokenizer has {len(tokenizer)} tokens, but the {name} has embeddings for "
                f"{size}.\nUse the model's own tokenizer, or call resize_token_embeddings first."
            )


def _share_frozen(policy: Any, other: Any) -> None:
    """Give a value model, say, the policy's frozen weights in place of its own equal ones."""
    ours = dict(adapters.unwrapped(policy).base_model.named_parameters())
    base = adapters.unwrapped(other).base_model
    for name, theirs in list(base.named_parameters()):
        is_frozen = name in ours and not (theirs.requires_grad or ours[name].requires_grad)
        if is_frozen and theirs.dtype == ours[name].dtype and torch.equal(theirs, ours[name]):
            owner, _, leaf = name.rpartition(".")
            setattr(base.get_submodule(owner), leaf, ours[name])


def changing_weights(models: Mapping[str, Any], settings: CoreOptions) -> dict[str, list[str]]:
    """For each model, the weights that the run updates, and that its checkpoints therefore hold."""
    changing = {
        name: [key for key, p in model.named_parameters() if p.requires_grad]
        for name, model in models.items()
    }
    if settings.sync_ref_model and "reference" in models:
        reference = dict(models["reference"].named_parameters())
        shapes = {key: p.shape for key, p in models["policy"].named_parameters()}
        if any(k not in reference or reference[k].shape != shapes[k] for k in changing["policy"]):
            raise OptionError(
                "sync_ref_model mixes the policy's trained weights into ref_model, whose weights "
                "do not match.\nGive one of the same shape, or remove one of the two options."
            )
        changing["reference"] = changing["policy"]
    return changing


def place(
    models: Mapping[str, Any], changing: Mapping[str, Collection[str]], device: torch.device
) -> None:
    """Move the models to the device. Weights that change get fp32 copies of their own, since in 16
    bits most updates would round to nothing."""
    for name, model in models.items():
        for parameter in map(model.get_parameter, changing.get(name, ())):
            parameter.data = parameter.data.to(device, torch.float32, copy=True)
        model.to(device)


def _count_parameters(model: Any) -> tuple[int, int]:
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return trained, sum(map(quantised.unpacked_size, model.parameters()))


def _check_vocabulary(name: str, theirs: Any, ours: Any) -> None:
    known = ours.get_vocab()
    if any(known.get(token, index) != index for token, index in theirs.get_vocab().items()):
        raise ModelError(
            f"The {name} model is fed the policy's token ids, but has a different vocabulary.\n"
            "Choose one with the same tokenizer."
        )


def router_coefficient(settings: CoreOptions, policy: Network) -> float:
    config = policy.config
    if settings.router_aux_loss_coef is None:
        enabled = getattr(config, "output_router_logits", False)
        return float(getattr(config, "router_aux_loss_coef", 0.0)) if enabled else 0.0
    if settings.router_aux_loss_coef and not hasattr(config, "router_aux_loss_coef"):
        raise OptionError(
            f"router_aux_loss_coef would have no effect: {type(policy.model).__name__} has no "
            "load-balancing loss. Remove it."
        )
    return settings.router_aux_loss_coef


def uses_dropout(policy: Network, compares: bool, notify: Callable[[str], None]) -> bool:
    if not any(adapter_dropouts(policy)):
        return False
    if compares:
        notify(
            "The adapter's dropout is off: it would add noise to the comparison of the policy "
            "with its own samples or with another model."
        )
    return not compares
