"""`graftwork.evaluate`: what a run would log for models on held-out rows, without a run."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch

from graftwork.api.errors import GraftworkError, OptionError, TrainingError
from graftwork.api.settings import CoreOptions
from graftwork.config.convert import build, convert
from graftwork.config.recipe import Recipe
from graftwork.config.resolve import option_layers, resolve
from graftwork.evaluation.comparison import (
    Breakdown,
    Note,
    check_same_form,
    differences,
    with_same_rows,
)
from graftwork.evaluation.completions import Keep, completions_file
from graftwork.evaluation.measure import check_model, measure
from graftwork.evaluation.options import CommandOptions, refused
from graftwork.evaluation.stored_run import StoredRun
from graftwork.evaluation.training_config import Request, read_request
from graftwork.model.hardware import choose_device
from graftwork.model.loading import Loader, is_name
from graftwork.processes.event_loop import event_loop
from graftwork.processes.group import Processes, join, launched
from graftwork.run_folder.chat_form import saved_form
from graftwork.terminal.messages import Notices, say
from graftwork.terminal.summary import Evaluation, headline
from graftwork.training.preparation import PreparedRun, prepare


@attrs.frozen
class _Subject:
    """A model to evaluate."""

    name: str
    model: Any
    run: PreparedRun
    stored: StoredRun | None
    step: int | None = None
    fingerprint: str | None = None
    """What its weights must have, if it is a run's base."""


def evaluate(algorithm: Any = None, /, **options: Any) -> Evaluation:
    """The `eval_*` metrics that a run would log for `model`, with `dataset` as its held-out rows.

    With `reward_funcs` or a `rollout`, it generates, and gives the mean reward and pass@k. With an
    algorithm, it gives that one's loss and metrics. Several models are compared with the first.
    The options are those that `graftwork evaluate [ALGORITHM] --help` lists, and `config` may be
    that of a run.
    """
    layers, own = option_layers(options), attrs.fields_dict(CommandOptions)
    command = build(
        CommandOptions, {n: layer.pop(n) for layer in layers for n in own if n in layer}
    )
    request = read_request(algorithm, *layers, checkpoints=command.checkpoints)
    models = _named_models((request.file | request.flags).get("model"))
    (name, model), stored = next(iter(models.items())), None
    if command.checkpoints or command.with_base:
        option, stored = "checkpoints" if command.checkpoints else "with_base", StoredRun.of(model)
        if len(models) > 1:
            raise OptionError(
                f"{option} takes one run as model. Remove it, or name each as a model."
            )
        if model is not None and stored is None:
            raise OptionError(f"{option} needs a run's folder as model, not {name:.200}.")
    steps, final = stored.models() if stored and command.checkpoints else ({}, 0)
    if steps:
        models = {os.fspath(steps[final]): steps[final]}

    notes = Notices()
    runs = {n: StoredRun.of(m) if command.use_run_options else None for n, m in models.items()}
    recipes = _recipes(request, models, runs, command, notes.add)
    recipe = next(iter(recipes.values()))
    if command.save_completions is not None and not recipe.generates:
        raise OptionError("save_completions would have no effect without reward_funcs. Remove it.")
    processes = join(choose_device(launched()), recipe.settings.ddp_timeout)
    with processes.naming_lost_peers(), TemporaryDirectory() as unused, ExitStack() as stack:
        keep = stack.enter_context(completions_file(command.save_completions, processes))
        subjects = [
            _Subject(name, models[name], run, runs[name])
            for name, run in _prepare_all(recipes, request, processes, unused, notes.add).items()
        ]
        del recipes, recipe  # a reward may hold a model, which goes with its subject
        if steps:
            subjects = [
                attrs.evolve(subjects[0], name=os.fspath(path), model=path, step=step)
                for step, path in steps.items()
            ]
        if stored and command.with_base:
            subjects.insert(0, _base(subjects[0].run, stored, 0 if steps else None))
        try:
            result = _measure_all(subjects, keep, notes, compares=command.with_base or not steps)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                "The device ran out of memory.\nLower microbatch_tokens or sampler_rows."
            ) from error
    result.update(result.models[[*models][-1]])
    return result


def _named_models(given: Any) -> dict[str, Any]:
    given = build(CoreOptions, {"model": given}).model
    models = [*given] if isinstance(given, list | tuple) else [given]
    if not 0 < len(models) <= len(ascii_uppercase):
        raise OptionError(f"model names {len(models)} models. Give from 1 to 26.")
    names = [os.fspath(m) if is_name(m) else f"model {n}" for n, m in enumerate(models, 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"model names {twice[0]} twice. Give it once.")
    return dict(zip(names, models, strict=True))


@contextmanager
def _about(name: str, models: Mapping[str, Any]) -> Iterator[None]:
    """Says which of several models an error is about."""
    try:
        yield
    except GraftworkError as error:
        if len(models) == 1 or name in str(error):
            raise
        raise type(error)(f"With {name}: {error}") from error


def _recipes(
    request: Request,
    models: Mapping[str, Any],
    runs: Mapping[str, StoredRun | None],
    command: CommandOptions,
    note: Note,
) -> dict[str, Recipe]:
    """For each model. All have the options of the first that is a run."""
    algorithm, layers = request.algorithm, [request.file, request.flags]
    given, idle = request.file | request.flags, refused(request.algorithm is not None)
    for name in (name for layer in layers for name in reversed(layer) if name in idle):
        if name == "num_processes":
            raise OptionError("evaluate starts no processes. Start it with torchrun instead.")
        raise OptionError(
            f"{name} would have no effect: evaluate trains nothing, and scores the whole dataset "
            "with a locally loaded model. Remove it."
        )
    if len(models) > 1 and isinstance(given.get("dataset"), Iterator):
        layers.append({"dataset": list(given["dataset"])})
    own = {name: stored.options(algorithm, given) for name, stored in runs.items() if stored}
    usual = dict(next(iter(own.values()), {}))
    if usual:
        say(f"Using the run's options: {_listed(usual)}")
    for name, options in own.items():
        if options | {"chat": None} != usual | {"chat": None}:
            note(f"{name} was trained with options that differ from this evaluation's.")
    if not command.use_run_options:  # nor the form that is saved with the model
        layers.insert(0, {"chat": None, "system_prompt": None, "chat_template_kwargs": {}})
    elif len(models) > 1:
        layers.insert(0, _shared_form(models, given, note))
    if algorithm is None and "load_in_4bit" in given:
        usual["use_peft"] = True  # which only a model that is trained would need
    return {
        name: resolve(algorithm, *layers, {"model": model}, only_evaluates=True, presets=usual)
        for name, model in models.items()
    }


def _listed(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in options.items())


def _shared_form(models: Mapping[str, Any], given: Mapping[str, Any], note: Note) -> dict[str, Any]:
    """The options that give every model the form of the first that has one saved."""
    if convert(given.get("chat"), bool | None) is False:
        return {}
    names = ("model_init_kwargs", "trust_remote_code")
    settings = build(CoreOptions, {name: given[name] for name in names if name in given})
    loader = Loader(settings.model_init_kwargs, settings.trust_remote_code)
    usual: dict[str, Any] = {"system_prompt": None, "chat_template_kwargs": {}}
    asks_for_chat = given.keys() & {*usual, "chat", "chat_template_path"}
    forms = {}
    for name, model in models.items():
        has_tokenizer = "tokenizer" not in given or (
            is_name(model) and loader.file(model, "tokenizer_config.json")
        )
        with _about(name, models):
            saved = saved_form(loader.tokenizer(None, model), model) if has_tokenizer else {}
        if saved:
            forms[name] = {n: saved.get(n) or usual[n] for n in usual if n not in given}
            if saved.get("chat") is False and not asks_for_chat:
                forms[name] = {"chat": False}
    default = {name: value for name, value in usual.items() if name not in given}
    giver, form = next(iter(forms.items()), ("", default))
    if all(forms.get(name, default) == form for name in models):
        return {}
    say(f"Every model's prompts are formatted as in the training of {giver}: {_listed(form)}.")
    for name in (name for name, own in forms.items() if own != form):
        note(f"{name} was trained with options that differ from this evaluation's.")
    return form


def _prepare_all(
    recipes: Mapping[str, Recipe], request: Request, processes: Processes, folder: str, note: Note
) -> dict[str, PreparedRun]:
    """Finds what is wrong with any model, short of loading it, before the first is evaluated."""
    runs, reports = {}, Notices()
    for name, recipe in recipes.items():
        settings = attrs.evolve(recipe.settings, output_dir=folder)
        with _about(name, recipes):
            runs[name] = run = prepare(attrs.evolve(recipe, settings=settings), processes)
            check_model(run, settings.model)
        reports.add("\n".join([*run.inputs.lines(), *run.advice]))
        if recipe.is_rewarded:
            reports.add(str(run.pass_mark))
    if len(runs) == 1 and request.only is None:
        return runs
    check_same_form(runs)
    if request.only is not None:
        say(f"Only the {len(request.only):,} rows that eval_fraction holds out are evaluated.")
    return dict(zip(runs, with_same_rows([*runs.values()], request.only, note), strict=True))


def _base(run: PreparedRun, stored: StoredRun, step: int | None) -> _Subject:
    """With the run's tokenizer and rows, so that its prompts are the same to the token."""
    models, fingerprint = stored.base(run.models)
    source = models.settings.model
    return _Subject(source, source, attrs.evolve(run, models=models), None, step, fingerprint)


def _measure_all(
    subjects: list[_Subject], keep: Keep, notes: Notices, *, compares: bool
) -> Evaluation:
    has_several, first = len(subjects) > 1, None
    models, checkpoints, gaps = {}, {}, {}
    with event_loop() as runner:
        while subjects:
            subject = subjects.pop(0)
            name, run, step = subject.name, subject.run, subject.step
            if step and subject.model != run.settings.model and not Path(name).exists():
                say(f"{name} is skipped: the run deleted it during the evaluation.")
                continue
            if has_several or step is not None:
                say(f"Evaluating {name}{'' if step is None else f', of step {step}'}.")
                gc.collect()  # the weights of one model, before the next loads its own
            breakdown = Breakdown() if has_several and compares else None
            which = {"step": step, "model": name} if has_several else {"step": step}
            models[name] = measure(
                run,
                subject.model,
                subject.stored,
                runner,
                partial(keep, which, run.pass_mark),
                breakdown=breakdown,
                fingerprint=subject.fingerprint,
            )
            if has_several or step is not None:  # the table may be hours away, or never come
                say(f"  {headline(models[name])}")
            if step is not None:
                checkpoints[step] = models[name]
            if first and breakdown:
                found = differences(first, breakdown, name, notes.add)
                gaps[name] = {
                    metric: value
                    for metric, value in found.items()
                    if metric.removesuffix("/ci_low").removesuffix("/ci_high") in models[name]
                }
            first = first or breakdown
    result = Evaluation()
    result.models, result.checkpoints, result.differences = models, checkpoints, gaps
    result.notes = tuple(notes)
    return result
