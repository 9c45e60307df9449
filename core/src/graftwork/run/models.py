"""A run's named models: loaded, adapted and probed."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

from graftwork.algorithm import REFERENCE, Model
from graftwork.data.encoder import Encoder
from graftwork.errors import ModelError, OptionError, PluginError
from graftwork.manager import blame
from graftwork.model import adapters, quantised
from graftwork.model.copies import fingerprint, snapshot, twin
from graftwork.model.heads import LANGUAGE, Head, classifying_layer
from graftwork.model.loading import Loader, is_name
from graftwork.model.network import Network
from graftwork.model.probe import prepare
from graftwork.model.weights import Weights, grow_embeddings
from graftwork.run.options.adaptation import Adaptation
from graftwork.run.options.recipe import Recipe
from graftwork.run.options.settings import ReferenceOptions, Settings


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
        for name in recipe.given.keys() & attrs.fields_dict(ReferenceOptions).keys():
            raise OptionError(
                f"{name} would have no effect: with these options, {recipe.plugins[0].name} has "
                "no reference. Remove it."
            )
    return {"policy": Model(trained=True), **models}


def _head(spec: Model) -> Head:
    return Head(spec.num_labels, spec.per_token)


@attrs.define
class Models:
    declared: Mapping[str, Model]
    settings: Settings
    adaptation: Adaptation
    loader: Loader
    encoder: Encoder
    new_ids: list[int]
    """The tokens that the run added, which the models' embeddings may lack."""
    device: torch.device
    starts: dict[str, str] = attrs.field(factory=dict)
    """A fingerprint of each model as it was given. A resumed run must be given the same."""
    given: str = ""
    """The whole of the policy's fingerprint, even if it is a model object trained in place."""

    def load(
        self, precision: str, notify: Callable[[str], None], *, only_policy: bool = False
    ) -> dict[str, Network]:
        declared = {"policy": self.declared["policy"]} if only_policy else self.declared
        models: dict[str, Any] = {}
        for name, spec in declared.items():
            same = spec.source is None and _head(spec) == _head(self.declared["policy"])
            if name != "policy" and same:
                models[name] = snapshot(models["policy"])
                self.starts[name] = self.given
            else:
                models[name] = self._load(name, spec)

        networks = {}
        for name, spec in declared.items():
            if not spec.trained:
                models[name].requires_grad_(False)
            quantised.compute_in(models[name], "fp32")  # or the probes would see rounding
            networks[name] = prepare(
                models[name],
                classifier=spec.num_labels is not None,
                checkpointing=self.settings.gradient_checkpointing and spec.trained,
            )
            quantised.compute_in(models[name], precision)
            if spec.trained and not networks[name].is_trained:
                raise ModelError(
                    f"Every weight of the {name} is frozen. Call requires_grad_() on some."
                )
        plain = {type(n.model).__name__: n.plain_reason for n in networks.values()}
        for architecture, reason in plain.items():
            if reason:
                notify(
                    f"{architecture} runs as plain rows, without sharing prefixes, "
                    f"because {reason}."
                )
        return networks

    def _load(self, name: str, spec: Model) -> Any:
        settings, adaptation, is_own = self.settings, self.adaptation, spec.source is None
        loader = self.loader if is_own else Loader({}, settings.trust_remote_code)
        source = settings.model if is_own else spec.source
        if name != "policy" and not is_name(source):  # only the policy is changed in place
            source = copy.deepcopy(source)
        four_bits = adaptation.four_bits if is_own else loader.origin(source).four_bits
        # A frozen classifier's head would stay random.
        weights = Weights(loader, _head(spec), spec.trained, four_bits, self.device)
        model = (weights.merged if is_own and adaptation.merge else weights.load)(source)
        if not is_own and is_name(source):
            _check_vocabulary(name, loader.tokenizer(source, None), self.encoder.tokenizer)

        adapted = adapters.is_adapted(model)
        adapt = spec.trained and adaptation.config is not None and not adapted
        in_place = name == "policy" and model is source and not adapt
        # Quantised weights count through the fingerprint of their files.
        stored = adapters.origin_of(model).fingerprint if hasattr(model, "hf_quantizer") else None
        self.starts[name] = fingerprint(model, frozen_only=in_place) + (stored or "")
        if name == "policy":
            self.given = fingerprint(model) + (stored or "")
        if spec.trained and adapted and self.new_ids:
            raise OptionError(
                "The model is an adapter, which has no place for new tokens.\n"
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
            model.origin = adapters.Origin(None if stored else fingerprint(model.base_model))
        self._fit_embeddings(name, model)
        if adapt:
            model = adapters.attach(model, adaptation.config, self.new_ids)
            model.active_peft_config.revision = loader.access.get("revision")
        if settings.gradient_checkpointing and adapters.needs_own_forward(model):
            raise OptionError(
                "This kind of adapter does not allow gradient_checkpointing. "
                "Lower microbatch_tokens instead."
            )
        return model.to(self.device)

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


def _check_vocabulary(name: str, theirs: Any, ours: Any) -> None:
    known = ours.get_vocab()
    if any(known.get(token, index) != index for token, index in theirs.get_vocab().items()):
        raise ModelError(
            f"The {name} model is fed the policy's token ids, but has another vocabulary.\n"
            "Choose one with the same tokenizer."
        )


def router_coefficient(settings: Settings, policy: Network) -> float:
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
