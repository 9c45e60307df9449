"""Loads one model, with any others that the algorithm declares, and evaluates it outside a run."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import attrs
from transformers import set_seed

from graftwork.algorithm import REFERENCE
from graftwork.backends import Outcome
from graftwork.errors import ModelError
from graftwork.model.heads import LANGUAGE
from graftwork.model.loading import is_name
from graftwork.model.network import Network
from graftwork.run.assembly import Assembly
from graftwork.run.engines import make_engine
from graftwork.run.evaluation.evaluator import Evaluator, HeldOutLoss
from graftwork.run.feed import Feed
from graftwork.run.models import router_coefficient
from graftwork.run.online.sides import local_examiner, local_samplers
from graftwork.run.storage.earlier import Earlier
from graftwork.run.trainer import Trainer


def measure(
    run: Assembly,
    model: Any,
    earlier: Earlier | None,
    runner: asyncio.Runner,
    keep: Callable[[list[Outcome]], None],
) -> dict[str, float]:
    with ExitStack() as stack:
        for parameter in () if is_name(model) else model.parameters():  # loading may freeze them
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        networks = _networks(run, model, earlier)
        samplers = local_samplers(run, networks["policy"]) if run.tasks else None
        router = router_coefficient(run.settings, networks["policy"])
        # The other strategies divide only gradients and optimiser state.
        strategy = run.strategy if run.strategy == "fsdp" else None
        engine = make_engine(strategy, run.scorer(networks), run.device)
        loss, examiner = None, samplers and local_examiner(run, engine, samplers, runner)
        if run.held_out and run.recipe.has_loss:
            trainer = Trainer(run.hooks, engine, router, None)
            data = run.dataset, run.further
            feed = Feed(run.hooks, engine.scorer, trainer, run.settings, *data, None)
            loss = HeldOutLoss(feed, trainer, None if run.recipe.algorithm.online else run.held_out)
        for plugin in run.recipe.plugins:
            plugin.state = {}
        run.set_up(engine.scorer.score, stack)
        examiner = examiner and attrs.evolve(examiner, keep=keep, draws_bar=True)
        metrics = Evaluator(loss, examiner, run.recipe.plugins, run.processes)(0, 1)
        engine.release()
        return metrics


def _networks(run: Assembly, model: Any, earlier: Earlier | None) -> dict[str, Network]:
    declared, is_classifier = dict(run.models.declared), run.models.loader.head(model) != LANGUAGE
    if is_classifier and declared["policy"].num_labels is None:
        raise ModelError(
            "The model is a classifier, and not a language model.\n"
            "Name the algorithm that trained it: graftwork evaluate ALGORITHM ..."
        )
    if not is_classifier and declared["policy"].num_labels is not None:
        run.notify("The model is not a classifier, so it is scored with a new, random head.")
    for name in (name for name, spec in declared.items() if spec.trained and name != "policy"):
        run.notify(f"The {name} model is as a run would start it, and so is what it adds to loss.")
    if declared.get("reference") != REFERENCE or "ref_model" in run.recipe.given:
        earlier = None
    elif earlier is None:
        run.notify("The reference is the model itself. To compare with another, give ref_model.")
    else:
        del declared["reference"]
    set_seed(run.settings.seed)
    settings = attrs.evolve(run.settings, model=model)
    models = attrs.evolve(run.models, declared=declared, settings=settings)
    networks = models.load(run.precision, run.notify)
    if earlier is not None:
        networks["reference"] = earlier.reference(models, run.precision, run.notify)
    return networks
