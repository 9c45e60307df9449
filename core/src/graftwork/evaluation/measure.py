"""Loads one model, with any others that the algorithm declares, and evaluates it outside a run."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
from transformers import set_seed

from graftwork.api.algorithm import REFERENCE
from graftwork.api.backends import Outcome
from graftwork.api.errors import ModelError
from graftwork.evaluation.comparison import Breakdown
from graftwork.evaluation.stored_run import StoredRun, check_base
from graftwork.model.heads import LANGUAGE
from graftwork.model.loading import is_name
from graftwork.model.run_models import Models
from graftwork.online.weight_sync import SharedWeights
from graftwork.run_folder.checkpoints import verify_state
from graftwork.run_folder.manifest import verify_model
from graftwork.run_folder.weights import stored_names
from graftwork.training import setup
from graftwork.training.preparation import PreparedRun


def measure(
    run: PreparedRun,
    model: Any,
    stored: StoredRun | None,
    runner: asyncio.Runner,
    keep: Callable[[list[Outcome]], None],
    *,
    breakdown: Breakdown | None = None,
    fingerprint: str | None = None,
) -> dict[str, float]:
    """Also fills a `breakdown`, and refuses a model that lacks the `fingerprint`."""
    outcomes: list[Outcome] = []

    def keep_batch_outcomes(finished: list[Outcome]) -> None:
        keep(finished)
        outcomes.extend(finished)

    with ExitStack() as stack:
        for parameter in () if is_name(model) else model.parameters():  # loading may freeze them
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        if model != run.settings.model:  # which `prepare` has verified
            verify_model(model, run.processes)
        models, loaded = _load(run, model, stored)
        check_base(models, fingerprint)
        checkpoint = stored and stored.checkpoint_of(Path(model).expanduser())
        changed, states = _as_in_the_run(run, Path(model), stored) if stored else ([], {})
        restored = {name: stored_names(checkpoint, name) for name in changed if checkpoint}
        learner = setup.build_frozen_learner(run, models, loaded, restored)
        if checkpoint and restored:
            learner.load(checkpoint, restored)
        has_loss = bool(run.held_out) and run.recipe.has_loss and states is not None
        weights = SharedWeights(learner)
        explorer = setup.build_explorer(run, weights, runner) if learner.can_sample else None
        generation = setup.build_generation_eval(run, explorer, setup.new_reward_log(run))
        generation = generation and attrs.evolve(
            generation, keep=keep_batch_outcomes, draws_bar=True
        )
        for plugin in run.recipe.plugins:
            plugin.state, plugin.resources = {}, {}
        setup.start_plugins(run, learner.score, stack)
        run.hooks.load_state_dict(states or {})
        validator = setup.build_validator(run, learner, generation, has_loss=has_loss)
        if breakdown and not run.recipe.algorithm.online:  # whose loss is on its own samples
            validator = attrs.evolve(validator, keep_batch=breakdown.add_batch)
            is_synced = "reference" in changed
            breakdown.reference = str(model) if is_synced else _reference(run, models, stored)
        metrics = validator(0, 1)
        learner.release()
    if breakdown and outcomes:
        breakdown.add_tasks(outcomes, run.pass_mark, setup.new_reward_log(run))
    return metrics


def check_model(run: PreparedRun, model: Any) -> None:
    """What can be found wrong with it without reading its weights."""
    loader = run.models.loader
    if loader.head(model) != LANGUAGE and run.models.declared["policy"].num_labels is None:
        raise ModelError(
            "The model is a classifier, and not a language model.\n"
            "Name the algorithm that trained it: graftwork evaluate ALGORITHM ..."
        )
    if is_name(model) and (folder := Path(model).expanduser()).is_dir():
        files = (file for kind in ("safetensors", "bin") for file in folder.rglob(f"*.{kind}"))
        if not any(files):
            raise ModelError(f"{model} has no weights. Give the folder of a saved model.")


def _reference(run: PreparedRun, models: Models, stored: StoredRun | None) -> str:
    """Its fingerprint, unless it is the same for every model."""
    if run.models.declared.get("reference") != REFERENCE:
        return ""
    return (
        models.policy_fingerprint
        if stored is None
        else stored.reference_fingerprint or str(stored.path)
    )


def _is_own(run: PreparedRun, stored: StoredRun | None) -> bool:
    return stored is not None and stored.record["algorithm"] == run.recipe.plugins[0].name


def _as_in_the_run(
    run: PreparedRun, model: Path, stored: StoredRun
) -> tuple[list[str], dict[str, Any] | None]:
    """The other models that the run changed, and its plugins' states. Those are `None` if it has
    not kept them, so that the loss would not be the one that it logged."""
    if not _is_own(run, stored):
        return [], {}
    model, declared = model.expanduser(), run.models.declared
    changed = [name for name, spec in declared.items() if spec.trained and name != "policy"]
    if stored.record["options"]["sync_ref_model"] and "ref_model" not in run.recipe.given:
        changed.append("reference")
    if checkpoint := stored.checkpoint_of(model):
        verify_state(checkpoint, run.processes, other_models=bool(changed))
    states = stored.plugin_states(model, run.device)
    if changed and checkpoint is None:
        run.notify(
            f"The loss is left out: only a checkpoint keeps the run's {changed[0]} model. "
            "Evaluate one of those."
        )
        return [], None
    if states is None and run.hooks.all("graftwork_before_step"):
        run.notify("The loss is left out: only the run's checkpoints keep the algorithm's state.")
        return [], None
    return changed, states or {}


def _load(run: PreparedRun, model: Any, stored: StoredRun | None) -> tuple[Models, dict[str, Any]]:
    declared, is_classifier = dict(run.models.declared), run.models.loader.head(model) != LANGUAGE
    check_model(run, model)
    if not is_classifier and declared["policy"].num_labels is not None:
        run.notify("The model is not a classifier, so it is scored with a new, random head.")
    for name, spec in declared.items() if not _is_own(run, stored) else ():
        if spec.trained and name != "policy":
            run.notify(
                f"The {name} model is at its initial weights, so its part of the loss is that of "
                "an untrained model."
            )
    if declared.get("reference") != REFERENCE or "ref_model" in run.recipe.given:
        stored = None
    elif stored is None:
        run.notify("The reference is the model itself. To compare with another, give ref_model.")
    else:
        del declared["reference"]
    set_seed(run.settings.seed)
    settings = attrs.evolve(run.models.settings, model=model)
    models = attrs.evolve(run.models, declared=declared, settings=settings)
    loaded = models.load(run.notify)
    if stored is not None:
        loaded["reference"] = stored.reference(models, run.notify)
        declared["reference"] = REFERENCE
    return models, loaded
