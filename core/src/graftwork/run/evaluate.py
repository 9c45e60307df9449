"""`graftwork.evaluate`: an algorithm's loss and metrics on some rows, without training."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs

from graftwork.errors import OptionError
from graftwork.model.hardware import choose_device
from graftwork.model.processes import join, launched
from graftwork.run.assembly import Assembly
from graftwork.run.evaluation import evaluate as measure
from graftwork.run.options import EvaluationOptions, SavingOptions
from graftwork.run.recipe import option_layers, resolve
from graftwork.run.storage.folder import Folder
from graftwork.run.training import Training
from graftwork.terminal import say

_REFUSED = (
    *attrs.fields_dict(EvaluationOptions),
    *attrs.fields_dict(SavingOptions),
    *("output_dir", "callbacks", "num_processes", "launcher", "learner", "sampler", "buffer"),
    *("mode", "replay_fraction"),
)


def evaluate(algorithm: Any, /, **options: Any) -> dict[str, float]:
    """The `eval_*` metrics that a run would log for `model`, with `dataset` as its held-out rows.

    The options are `train`'s. A reference is `model` itself, unless `ref_model` names another.
    """
    recipe = resolve(algorithm, *option_layers(options))
    for name in (name for name in _REFUSED if name in recipe.given):
        raise OptionError(f"{name} would have no effect: evaluate only scores dataset. Remove it.")
    processes = join(choose_device(launched()), recipe.settings.ddp_timeout)
    with processes.watched(), TemporaryDirectory() as unused, ExitStack() as stack:
        settings = attrs.evolve(
            recipe.settings,
            output_dir=unused,
            shuffle=recipe.algorithm.online and recipe.settings.shuffle,
        )
        run = Assembly(attrs.evolve(recipe, settings=settings), processes)
        say("\n".join([*run.inputs.lines(), *run.advice]))
        loop = Training(run, Folder(Path(unused), processes), lambda: None).loop(None, None, stack)
        metrics = measure(loop.feed, loop.trainer, recipe.plugins, run.dataset, 1, processes)
        loop.engine.release()
        return metrics
