"""`graftwork.inference`: checks its options and reads its tasks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import date
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch

from graftwork.api.errors import ModelError, OptionError, TrainingError
from graftwork.api.settings import CoreOptions, DataOptions, SamplingOptions
from graftwork.config.convert import build
from graftwork.config.recipe import Recipe
from graftwork.config.resolve import option_layers, options_class, resolve, take_options
from graftwork.config.resumed import Beginning
from graftwork.config.rules import refuse_unused
from graftwork.evaluation.inference import Inference
from graftwork.evaluation.options import refused
from graftwork.evaluation.stored_run import StoredRun
from graftwork.model.hardware import choose_device
from graftwork.model.heads import LANGUAGE
from graftwork.model.loading import Loader
from graftwork.processes.group import join, launched
from graftwork.registry.manager import Plugin, load_plugin
from graftwork.terminal.messages import say
from graftwork.training.preparation import prepare

_OF_TASKS = {*attrs.fields_dict(DataOptions), *attrs.fields_dict(SamplingOptions)} - {
    *("chat", "system_prompt", "quote_control_tokens", "max_length", "fetch_images", "seed"),
    *("max_completion_length", "temperature", "top_p", "top_k", "min_p"),
}
_OF_REWARDS = ("pass_reward", "pass_threshold", "missing_scores", "reward_timeout")
_OF_WEIGHTS = ("precision", "load_in_4bit", "microbatch_tokens", "mlp_tile_tokens")


@contextmanager
def inference(
    options: Mapping[str, Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    today: date | None = None,
) -> Iterator[Inference]:
    """A model, adapter, checkpoint or run to sample from, in the form that it was trained in.

    `options` are those of `evaluate` without an algorithm, and `dataset` and rewards may be left
    out. A `sampler` samples in place of this process, and keeps its files in `output_dir`.
    `defaults` replace the core's defaults. `today` is the date that a chat template is given.
    """
    layers = option_layers(options)
    model = build(CoreOptions, {"model": (layers[0] | layers[1]).get("model")}).model
    stored = StoredRun.of(model)
    recipe, has_tasks = _recipe(layers, defaults or {}, stored, today or date.today())
    settings = recipe.settings
    if Loader(settings.model_init_kwargs, settings.trust_remote_code).head(model) != LANGUAGE:
        raise ModelError(
            f"{model!s:.200} is a classifier, such as a reward model: it gives scores, not text.\n"
            "Name a language model. A reward model can be one of reward_funcs."
        )
    processes = join(choose_device(launched()), settings.ddp_timeout)
    with processes.naming_lost_peers(), TemporaryDirectory() as spare, ExitStack() as stack:
        settings = attrs.evolve(settings, output_dir=settings.output_dir or spare)
        run = prepare(attrs.evolve(recipe, settings=settings), processes, "sample")
        if has_tasks:
            say("\n".join([*run.inputs.lines(), *run.advice]))
        try:
            yield Inference(run, stored, stack, has_tasks)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                "The device ran out of memory.\nLower sampler_rows or max_completion_length, or "
                "set load_in_4bit."
            ) from error


def _recipe(
    layers: list[dict[str, Any]], defaults: Mapping[str, Any], stored: StoredRun | None, day: date
) -> tuple[Recipe, bool]:
    """And whether there is a dataset."""
    sampler = _take_sampler(layers)
    given = layers[0] | layers[1]
    has_tasks = given.get("dataset") is not None
    if "num_processes" in given:
        raise OptionError("num_processes is for training. Start the command with torchrun instead.")
    idle = dict.fromkeys({*refused(False), "strategy"}, "nothing is trained")
    idle["output_dir"] = "" if sampler else "only a sampler writes there, and there is none"
    idle |= dict.fromkeys(() if has_tasks else _OF_TASKS, "there is no dataset")
    idle |= dict.fromkeys(_OF_WEIGHTS if sampler else (), "the sampler holds the weights")
    refuse_unused(idle, given)

    usual = {**defaults, **(stored.options(None, given) if stored else {})}
    if "load_in_4bit" in given:
        usual["use_peft"] = True  # which only a model that is trained would need
    if not has_tasks:  # a row on which the options are checked
        usual["dataset"] = [{"prompt": "Hello"}]
    recipe = resolve(
        None, *layers, only_evaluates=True, presets=usual, beginning=Beginning(day=day)
    )
    if not recipe.is_rewarded and not recipe.settings.plugins:
        refuse_unused(dict.fromkeys(_OF_REWARDS, "there are no reward_funcs"), given)
    if sampler is not None:
        settings = attrs.evolve(recipe.settings, sampler=sampler.name)
        recipe = attrs.evolve(recipe, plugins=[*recipe.plugins, sampler], settings=settings)
    return recipe, has_tasks


def _take_sampler(layers: list[dict[str, Any]]) -> Plugin | None:
    """Out of the layers, with its own options: `resolve` allows one only in an online run."""
    named = build(CoreOptions, {"sampler": (layers[0] | layers[1]).get("sampler")}).sampler
    for layer in layers:
        layer.pop("sampler", None)
    if named is None:
        return None
    plugin = load_plugin("sampler", named)
    take_options(plugin, options_class(plugin), layers)
    return plugin
