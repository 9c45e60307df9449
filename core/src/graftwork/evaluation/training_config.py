"""Reads a training config as a request to evaluate its run on its held-out rows."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from graftwork.api.algorithm import Algorithm
from graftwork.api.errors import OptionError
from graftwork.api.settings import AdapterOptions, CoreOptions, ReferenceOptions, SamplingOptions
from graftwork.config.convert import build, convert
from graftwork.config.resolve import NAMING, load_addons, load_algorithm, options_class, resolve
from graftwork.config.resumed import DEFAULTS_VERSION, Beginning
from graftwork.config.sources import held_out_sources
from graftwork.data.parsers import prompt_rows
from graftwork.evaluation.comparison import Place, places
from graftwork.evaluation.options import refused
from graftwork.evaluation.stored_run import StoredRun
from graftwork.processes.group import Processes
from graftwork.registry.manager import Plugin
from graftwork.terminal.messages import say, silenced
from graftwork.training.preparation import prepare

Options = dict[str, Any]
_DATASET = tuple(name for name in attrs.fields_dict(CoreOptions) if name.startswith("dataset"))
_HELD_OUT = ("eval_dataset", "eval_split", "eval_fraction")
_ROWS = (*_DATASET, *_HELD_OUT, "columns", "encoding", "sample_by")
_IN_THE_RUN = {*attrs.fields_dict(AdapterOptions), *attrs.fields_dict(ReferenceOptions), "strategy"}
"""Evaluating takes these options, but a config's describe its training."""


@attrs.frozen
class Request:
    algorithm: Any
    file: Options
    flags: Options
    only: Collection[Place] | None = None
    """The rows to evaluate on, if not all of `dataset`."""


def read_request(algorithm: Any, file: Options, flags: Options, *, checkpoints: bool) -> Request:
    """A config is one for training if it has stages, or an option that only training uses."""
    if not file.keys() & {"stages", *refused(algorithm is not None)}:
        return Request(algorithm, file, flags)
    output_dir = _settings(file | flags, ["output_dir"]).output_dir
    folder = model = Path(output_dir).expanduser() if output_dir else None
    trained = algorithm
    if "stages" in file:
        trained, name, file, is_last = _stage(algorithm, file)
        folder = folder and folder / name
        model = model if is_last and not checkpoints else folder
    stored = StoredRun.of(folder)
    if stored is None and "model" not in flags:
        where = f"There is no run in {folder}" if folder else "The config has no output_dir"
        raise OptionError(f"{where}. Give the model to evaluate as --model.")
    if trained is None and stored is None:
        raise OptionError(
            "There is no run yet to say which algorithm the config is for.\n"
            "Name it: graftwork evaluate ALGORITHM --config ..."
        )
    trained = trained or (stored and stored.record["algorithm"])
    plugin, declared = load_algorithm(trained)
    flags = _without(flags, ["output_dir"])
    kept = _used(file, plugin, declared, has_algorithm=True)
    if "model" not in flags:
        say(f"Evaluating the config's run, {model}.")
        flags["model"] = model

    models, only = convert(flags["model"], Any), None
    models = models if isinstance(models, list | tuple) else [models]
    if "dataset" in flags:
        used = [file.get("dataset"), stored and stored.record["options"]["dataset"]]
        if _path(convert(flags["dataset"], Any)) in {*map(_path, used)} - {None}:
            say("dataset is the training data, so these are not held-out results.")
        rows: Options = {}
    else:
        settings = _settings(file | flags, _ROWS)
        flags = _without(flags, _ROWS)
        if settings.dataset is None and settings.eval_dataset is None and settings.eval_split:
            rows = {"dataset_split": settings.eval_split}  # of the rows that a plugin brings
        else:
            rows = {"dataset": _held_out_sources(settings)}
        if settings.eval_fraction:
            split = {"eval_fraction": settings.eval_fraction}
            only = _held_out_places(trained, kept | split, stored, models)

    # The loss of an online algorithm says little, needs more models and rules out temperature 0.
    is_plain = declared.online and declared.needs_reward and declared.rows is prompt_rows
    if algorithm is None and is_plain and not _affects_samples(plugin):
        trained, kept = None, _used(file, plugin, declared, has_algorithm=False)
    if _settings(flags, ["temperature"]).temperature == 0:
        kept = _without(kept, ["num_generations", "top_p", "top_k", "min_p"])
    if "model_init_kwargs" in kept and _path(file.get("model")) not in map(_path, models):
        kwargs = _settings(kept, ["model_init_kwargs"]).model_init_kwargs
        kept["model_init_kwargs"] = _without(kwargs, ["revision", "subfolder", "variant"])
    return Request(trained, _without(kept, [*_DATASET, "model"]) | rows, flags, only)


def _settings(options: Options, names: Collection[str]) -> CoreOptions:
    return build(CoreOptions, {name: value for name, value in options.items() if name in names})


def _without(options: Options, names: Collection[str]) -> Options:
    """A plugin's name stands for its options too."""
    return {n: value for n, value in options.items() if n.partition(".")[0] not in names}


def _path(dataset: Any) -> str | None:
    return os.path.abspath(dataset) if isinstance(dataset, str | os.PathLike) else None


def _affects_samples(plugin: Plugin) -> bool:
    return any(
        hasattr(plugin.target, f"graftwork_{hook}")
        for hook in ("dataset", "formats", "rollout", "reward")
    )


def _stage(algorithm: Any, file: Options) -> tuple[Any, str, Options, bool]:
    """The last stage, or the last of `algorithm`: its algorithm, folder and options, and whether
    it ends the run."""
    stages = file["stages"] if isinstance(file["stages"], list) else []
    if not stages or not all(isinstance(s, Mapping) and s.get("algorithm") for s in stages):
        raise OptionError("stages is not a list of stages. Begin each with `- algorithm: NAME`.")
    names = [load_algorithm(stage["algorithm"])[0].name for stage in stages]
    name = names[-1] if algorithm is None else load_algorithm(algorithm)[0].name
    if name not in names:
        raise OptionError(f"The config has no stage of {name}. Name one of {', '.join(names)}.")
    number = len(names) - names[::-1].index(name)
    own = {str(option).replace("-", "_"): value for option, value in stages[number - 1].items()}
    say(f"Using the options of stage {number}, {name}.")
    options = _without(file | own, ["stages", "algorithm"])
    return own["algorithm"], f"{number}-{name}", options, number == len(names)


def _used(file: Options, plugin: Plugin, declared: Algorithm, *, has_algorithm: bool) -> Options:
    """The config without the options and plugins that only training uses."""
    named = _settings(file, NAMING)
    addons = load_addons(named, declared)
    idle = [addon for addon in addons if addon.kind not in ("addon", "rollout")]
    names = refused(has_algorithm) | (_IN_THE_RUN - {"ref_model"})
    own = attrs.fields_dict(options_class(plugin)).keys()
    if has_algorithm:
        names -= own
    else:
        names |= own
        idle += [addon for addon in addons if not _affects_samples(addon)]
        sampling = attrs.fields_dict(SamplingOptions)
        file = {n: value for n, value in declared.defaults.items() if n in sampling} | file
        file["plugins"] = [
            p for p, a in zip(named.plugins, addons, strict=False) if _affects_samples(a)
        ]
    return _without(file, names | {addon.name.replace("-", "_") for addon in idle})


def _held_out_sources(settings: CoreOptions) -> list[Options]:
    """As `dataset` takes them."""
    sources = held_out_sources(settings, DEFAULTS_VERSION)
    if not sources or (settings.eval_fraction and any(source.is_stream for source in sources)):
        raise OptionError(
            "The config has no held-out rows: no eval_dataset, eval_split, or eval_fraction of a "
            "dataset that is read whole.\nGive the rows to evaluate on as --dataset."
        )
    return [attrs.asdict(source, recurse=False) | {"weight": None} for source in sources]


def _held_out_places(
    algorithm: Any, options: Options, stored: StoredRun | None, models: Collection[Any]
) -> set[Place]:
    """The rows of `eval_fraction`. Which they are depends on the seed and on the tokens, so the
    data is read as training reads it, whatever the evaluation's own options are."""
    beginning = None
    if stored:
        began, beginning = stored.record["options"], Beginning.read(stored.path)
        options = options | {"seed": began["seed"], "model": began["model"]}
    with silenced():
        run = prepare(resolve(algorithm, options, beginning=beginning), Processes(), "inspect")
    if stored and _split(stored.record) != _split(run.record):
        raise OptionError(
            "eval_fraction no longer holds out the rows that it did in the run: the data or its "
            "options have changed.\nRestore them, or give the rows to evaluate on as --dataset."
        )
    now = run.record["options"]
    for other in filter(None, map(StoredRun.of, models)):
        has_same_data = all(other.record["options"].get(name) == now[name] for name in _DATASET)
        if has_same_data and _split(other.record) != _split(run.record):
            raise OptionError(
                f"{other.path} split the same dataset differently, so it may have been trained on "
                "the rows that eval_fraction holds out here.\n"
                "Give it as --output_dir to evaluate it on its own held-out rows, or give rows "
                "that no model was trained on as --dataset."
            )
    return {*places(run.held_out or ())}


def _split(record: Mapping[str, Any]) -> tuple[int, str | None]:
    return record["options"]["seed"], record["other_fingerprints"].get("eval_dataset")
