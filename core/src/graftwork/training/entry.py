"""`graftwork.train`: decides which processes carry a run out, and starts them.

`roles` is imported late. With it come transformers' models, which take seconds that a process that
only launches others can spare, and in which an explorer can start too.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from graftwork.api.errors import OptionError, TrainingError
from graftwork.config.recipe import Recipe
from graftwork.config.resolve import option_layers, resolve
from graftwork.config.resumed import Beginning, find_beginning
from graftwork.model.hardware import choose_device
from graftwork.model.loading import Loader
from graftwork.processes import signals
from graftwork.processes.group import join, launched
from graftwork.processes.launch import explorer_process, launch
from graftwork.registry.manager import Hooks, RunArguments
from graftwork.run_folder.extending import has_other_length
from graftwork.run_folder.folder import Folder, output_path
from graftwork.run_folder.overwriting import overwriting
from graftwork.run_folder.result import Run
from graftwork.terminal.messages import say, silenced

MakeRecipe = Callable[[], Recipe]
"""Sent to other processes in place of a recipe, whose plugins each process imports for itself."""


def train(algorithm: Any = None, /, **options: Any) -> Run:
    """Train a model, and save it in `output_dir`.

    `algorithm` is an installed name, `file.py`, or an object. The options are those that
    `graftwork train ALGORITHM --help` lists, and `config` names a YAML file with more of them.
    Without an algorithm, `stages` lists several runs, each of which starts from the one before.
    """
    layers = option_layers(options)
    if algorithm is None:
        from graftwork.training.stages import train_stages

        return train_stages(layers, _train_one)
    return _train_one(algorithm, *layers)


def _train_one(
    algorithm: Any, *layers: Mapping[str, Any], stages_began: Beginning | None = None
) -> Run:
    settings = resolve(algorithm, *layers).settings
    # Settled here, so that every process of the run has the same, also past midnight.
    beginning = find_beginning(settings) or stages_began or Beginning()
    with overwriting(settings) as moved:
        return _start(partial(resolve, algorithm, *layers, moved, beginning=beginning))


def _start(make_recipe: MakeRecipe) -> Run:
    recipe = make_recipe()
    settings, path = recipe.settings, output_path(recipe.settings.output_dir)
    explore = partial(_explore_quietly, make_recipe) if settings.mode == "async" else None
    wanted, in_memory = settings.num_processes or launched(), {}
    if settings.mode == "explore":
        _explore(recipe, is_alone=True)
    elif settings.launcher is not None:
        hooks = Hooks(recipe.plugins, RunArguments(recipe.hook_settings(), say))
        trainer = partial(_train_launched, make_recipe)
        hooks.one("graftwork_launch")(train=trainer, explore=explore, interrupt=signals.interrupt)
    elif wanted == launched():
        in_memory = _claim_and_train(recipe, explore)
    elif launched() > 1:
        raise OptionError(
            f"num_processes is {wanted}, but the launcher started {launched()}. Remove it."
        )
    else:
        launch(partial(_start, make_recipe), wanted)
    return Run(path, Loader({}, settings.trust_remote_code), **in_memory)


def _train_launched(make_recipe: MakeRecipe) -> None:
    """One of the trainer's processes, under a launcher that starts the explorers too."""
    _claim_and_train(make_recipe(), None)


def _explore_quietly(make_recipe: MakeRecipe) -> None:
    """An explorer that was started with its trainer, which reports for both."""
    with silenced():
        _explore(make_recipe(), is_alone=False)


def _explore(recipe: Recipe, *, is_alone: bool) -> None:
    from graftwork.training.roles import run_explorer

    run_explorer(recipe, is_alone=is_alone)


def _claim_and_train(recipe: Recipe, explore: Callable[[], None] | None) -> dict[str, Any]:
    settings = recipe.settings
    processes = join(choose_device(launched()), settings.ddp_timeout)
    folder = Folder(output_path(settings.output_dir), processes)
    check_explorer: Callable[[], None] | None = None

    def start_explorer() -> None:
        nonlocal check_explorer
        goes_on = not folder.is_finished or has_other_length(folder.record, settings)
        if explore is not None and goes_on:
            samples_here = settings.sampler is None and settings.learner is None
            competes = samples_here and recipe.schedule.max_lag > 0
            check_explorer = stack.enter_context(explorer_process(explore, competes=competes))

    try:
        with (
            processes.naming_lost_peers(),
            folder.claimed(resume=settings.resume),
            ExitStack() as stack,
        ):
            # First, since preparing may change a model or tokenizer that the explorer is sent.
            processes.on_main(start_explorer)
            from graftwork.training.roles import run_trainer

            return run_trainer(recipe, folder, check_explorer or (lambda: None), stack)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory.\n"
            "Rerun with --resume and a lower --device_memory, so that more memory optimisations "
            "are turned on. `graftwork plan` shows what takes memory."
        ) from error
