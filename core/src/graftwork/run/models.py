"""A run's named models, loaded and put into one scorer."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from graftwork.algorithm import Model
from graftwork.data.encoder import Encoder
from graftwork.errors import ModelError, OptionError, PluginError
from graftwork.manager import blame
from graftwork.model.loading import Loader, is_name, quietly
from graftwork.model.network import Network
from graftwork.model.probe import prepare
from graftwork.run.options import Settings
from graftwork.run.recipe import Recipe


def declared_models(recipe: Recipe) -> dict[str, Model]:
    models = recipe.algorithm.models
    if callable(models):
        with blame("The algorithm's `models`", models):
            models = models(recipe.options)
    if not isinstance(models, Mapping) or not all(isinstance(m, Model) for m in models.values()):
        raise PluginError("The algorithm's `models` must give {name: graftwork.Model(...)}.")
    return {"policy": Model(trained=True), **models}


def learning_rates(
    declared: Mapping[str, Model], networks: Mapping[str, Network], usual: float
) -> dict[Network, float]:
    return {
        networks[name]: usual if spec.learning_rate is None else spec.learning_rate
        for name, spec in declared.items()
        if spec.trained
    }


def load_networks(
    declared: Mapping[str, Model],
    settings: Settings,
    loader: Loader,
    encoder: Encoder,
    device: torch.device,
    *,
    grow: bool,
    notify: Callable[[str], None],
) -> dict[str, Network]:
    """`grow` says that the run added tokens, which the models' embeddings may lack."""
    models: dict[str, Any] = {}
    for name, spec in declared.items():
        if (
            name != "policy"
            and spec.source is None
            and spec.num_labels == declared["policy"].num_labels
        ):
            model = copy.deepcopy(models["policy"])
        else:
            own = loader if spec.source is None else Loader({}, settings.trust_remote_code)
            source = settings.model if spec.source is None else spec.source
            if name != "policy" and not is_name(source):  # only the policy is changed in place
                source = copy.deepcopy(source)
            model = own.model(source, spec.num_labels)
            if spec.source is not None and is_name(source):
                _check_vocabulary(name, own.tokenizer(source, None), encoder.tokenizer)
            _fit_embeddings(name, model, encoder, grow)
        models[name] = model.to(device)

    networks = {}
    for name, spec in declared.items():
        if not spec.trained:
            models[name].requires_grad_(False)
        networks[name] = prepare(
            models[name],
            classifier=spec.num_labels is not None,
            checkpointing=settings.gradient_checkpointing and spec.trained,
        )
        if spec.trained and not networks[name].is_trained:
            raise ModelError(
                f"Every weight of the {name} is frozen. Call requires_grad_() on some."
            )
    plain = {type(n.model).__name__: n.plain_reason for n in networks.values() if n.plain_reason}
    for architecture, reason in plain.items():
        notify(f"{architecture} runs as plain rows, without sharing prefixes, because {reason}.")
    return networks


def _check_vocabulary(name: str, theirs: Any, ours: Any) -> None:
    known = ours.get_vocab()
    if any(known.get(token, index) != index for token, index in theirs.get_vocab().items()):
        raise ModelError(
            f"The {name} model is fed the policy's token ids, but has another vocabulary.\n"
            "Choose one with the same tokenizer."
        )


def _fit_embeddings(name: str, model: Any, encoder: Encoder, grow: bool) -> None:
    needed, size = len(encoder.tokenizer), model.get_input_embeddings().weight.shape[0]
    if needed > size and grow:
        with quietly():
            model.resize_token_embeddings(needed)
    elif encoder.tokenizer.vocab_size > size or encoder.tokenizer.eos_token_id >= size:
        raise ModelError(
            f"The tokenizer has {needed} tokens, but the {name} has embeddings for {size}.\n"
            "Use the model's own tokenizer, or call resize_token_embeddings first."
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
