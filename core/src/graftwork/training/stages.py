"""`stages`: several runs in one folder, each starting from the model of the one before."""

import gc
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from graftwork.api.errors import GraftworkError, OptionError
from graftwork.config.recipe import Recipe
from graftwork.config.resolve import resolve
from graftwork.config.resumed import DEFAULTS_VERSION, Beginning
from graftwork.model.hardware import choose_device
from graftwork.model.loading import Loader
from graftwork.processes.group import Processes, join, launched
from graftwork.registry.manager import Hooks, RunArguments, builtin_plugins
from graftwork.run_folder.extending import has_other_length
from graftwork.run_folder.files import read_stamped
from graftwork.run_folder.folder import METRICS, Folder, output_path
from graftwork.run_folder.overwriting import overwriting
from graftwork.run_folder.record import refuse, without_secrets
from graftwork.run_folder.result import Run
from graftwork.terminal.messages import say
from graftwork.training.events import Callbacks, Events
from graftwork.training.preparation import prepare

_WHOLE = ("output_dir", "resume", "overwrite", "push_to_hub", "hub_model_id", "hub_private_repo")
"""Options of the whole, which no stage sets for itself."""
_INHERITED = ("tokenizer", "chat_template_path", "eos_token", "processor", "processor_kwargs")
"""Options whose effect is saved with a stage's model."""


@attrs.frozen
class _Stage:
    algorithm: Any
    layers: list[dict[str, Any]]
    recipe: Recipe
    name: str


@contextmanager
def _named(number: int) -> Iterator[None]:
    try:
        yield
    except GraftworkError as error:
        raise type(error)(f"Stage {number}: {error}") from error


def _stages(layers: list[dict[str, Any]]) -> list[_Stage]:
    entries = {**layers[0], **layers[1]}.get("stages")
    if entries is None:
        raise OptionError(
            "Name an algorithm first, as in `graftwork train sft`, or give a config with stages."
        )
    if not isinstance(entries, list | tuple) or not entries:
        raise OptionError("stages is not a list. In YAML, begin each stage with `- algorithm: `.")
    file, flags = ({k: v for k, v in layer.items() if k != "stages"} for layer in layers)
    stages: list[_Stage] = []
    for number, entry in enumerate(entries, 1):
        with _named(number):
            if not isinstance(entry, Mapping) or "algorithm" not in entry:
                raise OptionError("it names no algorithm. Begin it with `- algorithm: NAME`.")
            own = {str(k).replace("-", "_"): v for k, v in entry.items() if k != "algorithm"}
            shared = {*_WHOLE, *(["model", "tokenizer"] if stages else [])}
            if misplaced := sorted(own.keys() & shared):
                raise OptionError(f"{misplaced[0]} cannot be set per stage. Put it above `stages`.")
            start = {"model": stages[0].recipe.settings.model} if stages else {}
            recipe = resolve(entry["algorithm"], start, file, own, flags)
            if recipe.settings.mode in ("explore", "train"):
                raise OptionError(
                    "a stage's trainer and explorer cannot be launched separately. "
                    "Set mode to async."
                )
            url = recipe.settings.buffer
            if "://" in str(url) and any(s.recipe.settings.buffer == url for s in stages):
                raise OptionError("an earlier stage has the same buffer. Give each its own.")
            name = f"{number}-{recipe.plugins[0].name}"
            stages.append(_Stage(entry["algorithm"], [start, file, own, flags], recipe, name))
    return stages


def _check_later_stages(stages: list[_Stage]) -> None:
    """Read the later stages' data now, so that a mistake in it does not wait for days."""
    inherited: dict[str, Any] = {}
    for number, stage in enumerate(stages, 1):
        settings = stage.recipe.settings
        inherited |= {n: v for n in _INHERITED if (v := getattr(settings, n)) not in (None, {})}
        if number > 1:
            say(f"Checking stage {stage.name}.")
            adapted = any(s.recipe.settings.use_peft for s in stages[: number - 1])
            use_peft = adapted or None if settings.use_peft is None else settings.use_peft
            first = attrs.evolve(settings, **inherited, use_peft=use_peft)
            with _named(number):
                run = prepare(attrs.evolve(stage.recipe, settings=first), Processes())
                if run.plan is not None:
                    run.plan.check()


def _record(path: Path) -> dict[str, Any]:
    file = path / "run.json"
    return read_stamped(file, f"Delete {path} to run it again.") if file.exists() else {}


def train_stages(layers: list[dict[str, Any]], train: Callable[..., Run]) -> Run:
    stages = _stages(layers)
    with overwriting(stages[0].recipe.settings) as moved:
        return _train_stages(_stages([layers[0], layers[1] | moved]) if moved else stages, train)


def _train_stages(stages: list[_Stage], train: Callable[..., Run]) -> Run:
    settings, names = stages[0].recipe.settings, [stage.name for stage in stages]
    processes = join(choose_device(launched()), settings.ddp_timeout)
    folder = Folder(output_path(settings.output_dir), processes)
    # Going on overwrites nothing, so it is the default here.
    with folder.claimed(resume=settings.resume or "resume" not in stages[0].recipe.given):
        earlier = folder.record.get("stages", [folder.record.get("algorithm")])
        begun = [name for name in earlier if (folder.path / str(name) / METRICS).exists()]
        if folder.record and ("stages" not in folder.record or begun != names[: len(begun)]):
            lost = [name for name in begun if name not in names]
            reason = f"it has run {', '.join(begun or earlier)}, and not {', '.join(names)}"
            if not lost and begun:
                reason = f"{begun[-1]} started from a stage that is no longer there"
            refuse(folder.path, [reason])
        for stage, later in zip(stages, begun[1:], strict=False):
            if has_other_length(_record(folder.path / stage.name), stage.recipe.settings):
                reason = f"the length of {stage.name} has changed, but {later} started from it"
                refuse(folder.path, [reason])
        hooks = Hooks(builtin_plugins(), RunArguments(stages[0].recipe.hook_settings(), say))
        with Events(hooks, Callbacks(()), folder, None).opened():
            if len(begun) < len(stages):
                _check_later_stages(stages)
            _run_stages(stages, folder, train)
    return Run(folder.path, Loader({}, settings.trust_remote_code))


def _run_stages(stages: list[_Stage], folder: Folder, train: Callable[..., Run]) -> None:
    # A stage that has yet to start has the defaults of the whole.
    version = folder.record.get("defaults_version", 1 if folder.record else DEFAULTS_VERSION)
    names = [stage.name for stage in stages]
    with folder.running({**folder.record, "stages": names, "defaults_version": version}):
        start: dict[str, Any] = {}
        for number, stage in enumerate(stages, 1):
            say(f"Stage {number} of {len(stages)}: {stage.recipe.plugins[0].name}")
            path = folder.path / stage.name
            place = {**start, "output_dir": path, "resume": True}
            place |= {"overwrite": False, "push_to_hub": False}
            with _named(number):
                train(stage.algorithm, *stage.layers, place, stages_began=Beginning(version))
            start = {"model": path, "tokenizer": None}
            gc.collect()  # the models of one stage, before the next loads its own
        records = [without_secrets(_record(folder.path / name)) for name in names]
        link = partial(_link, path, records[-1]["files"])
        folder.put_model(lambda draft: folder.write(partial(link, draft)))
        folder.rewind(path)
    folder.record["stage_records"] = records  # for the last event, and not for run.json


def _link(source: Path, names: list[str], target: Path) -> None:
    """The last stage's model is the model of the whole."""
    for name in names:
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name)
        elif not name.endswith(".safetensors"):
            shutil.copyfile(source / name, target / name)
        else:
            try:
                os.link(source / name, target / name)
            except OSError:  # a file system without links
                shutil.copyfile(source / name, target / name)
