"""`graftwork.export`: a run, a checkpoint or an adapter as a model that stands alone."""

import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import attrs

from graftwork.api.errors import OptionError
from graftwork.config.convert import build
from graftwork.model.chat_defaults import restore_template
from graftwork.model.config_file import overrides
from graftwork.model.hardware import DTYPES
from graftwork.model.heads import LANGUAGE
from graftwork.model.loading import Loader
from graftwork.model.merging import values
from graftwork.model.original import CHAT_FORM, Source
from graftwork.model.saving import Saver, stored_overrides
from graftwork.model.weights import Weights
from graftwork.registry import discovery
from graftwork.registry.manager import blame
from graftwork.run_folder.chat_form import saved_form, with_form
from graftwork.run_folder.files import writing
from graftwork.run_folder.manifest import verify_model
from graftwork.terminal.messages import say


def export(
    run: str | os.PathLike[str],
    /,
    to: str | os.PathLike[str],
    *,
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    trust_remote_code: bool = False,
    format: str = "safetensors",
    **options: Any,
) -> Path:
    """Write a model and its tokenizer to the new folder `to`, with any adapter merged in.

    The run's system prompt and template arguments become the defaults of its chat template.
    `dtype` is by default the precision that the run trained in; from a 4-bit base it is bf16.
    Any other `format` names an exporter plugin, and `options` are that plugin's.
    """
    if dtype != "auto" and dtype not in DTYPES:
        raise OptionError(f"dtype is {dtype!r}, but it must be one of auto, {', '.join(DTYPES)}.")
    target = Path(to).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        problem = f"{target} is not empty, and would be overwritten. Name a new folder."
        for left in target.glob(".draft*"):
            problem += f"\nIt holds {left.name}, from a job that still runs or was killed."
        raise OptionError(problem)
    exporter = None
    if format != "safetensors":
        exporter, packages = discovery.load("exporter", format)
        for notice in discovery.lifecycle_notices([("exporter", format, packages)]):
            say(notice)
        settings = build(exporter.Options, options)
    elif options:
        raise OptionError(
            f'The format safetensors has no option "{next(iter(options))}". '
            "Remove it, or name the format that it belongs to."
        )
    run = run if "/" in os.fspath(run) else Path(run)  # a bare name is a folder, not a Hub id
    verify_model(run)
    loader = Loader({}, trust_remote_code)
    loader = Loader(_config_overrides(run, loader), trust_remote_code)
    weights = Weights.as_saved(loader, run)
    with _drafting(target) as draft:
        if exporter is None:
            _write_merged(run, weights, dtype, draft)
        else:
            config, culprit = loader.config(run), f'The exporter "{format}"'
            with blame(culprit, exporter.prepare):
                convert = exporter.prepare(
                    options=settings,
                    config=config,
                    is_classifier=weights.head != LANGUAGE,
                    trust_remote_code=trust_remote_code,
                    notify=say,
                )
            with tempfile.TemporaryDirectory(dir=draft) as scratch:
                merged = Path(scratch, target.resolve().name)
                tokenizer = _write_merged(run, weights, dtype, merged)
                with blame(culprit, convert, OSError):
                    convert(merged, tokenizer, draft)
    say(f"Saved in {target}.")
    return target


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    """A folder on the target's disk, whose files move to `target` only if all goes well."""
    made = [folder for folder in (target, *target.parents) if not folder.exists()]
    try:
        with writing(target, "Then export again."):
            target.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".draft", dir=target) as draft:
                yield Path(draft)
                for file in sorted(Path(draft).iterdir(), key=lambda f: f.name == "config.json"):
                    shutil.move(file, target)
    except BaseException:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def _write_merged(run: str | os.PathLike[str], weights: Weights, dtype: str, folder: Path) -> Any:
    """Returns the tokenizer, with the chat template that was written."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tokenizer = _write(run, attrs.evolve(weights, scratch=Path(scratch)), dtype, folder)
        gc.collect()  # NFS and Windows do not delete a file that the model still maps
    return tokenizer


def _write(run: str | os.PathLike[str], weights: Weights, dtype: str, folder: Path) -> Any:
    loader, model = weights.loader, weights.deferred(run)
    tokenizer = restore_template(loader.tokenizer(None, run))
    if form := saved_form(tokenizer, run):
        tokenizer.init_kwargs[CHAT_FORM] = form
    usual = "bf16" if weights.four_bits else _record(run, loader).get("precision") or "fp32"
    saver = Saver.prepare(model, tokenizer, run, loader)
    files, tokenizer.chat_template = with_form(saver.files, model, tokenizer, form)
    saver, state = attrs.evolve(saver, files=files), model.state_dict()
    precision = DTYPES[usual if dtype == "auto" else dtype]
    saver.write(model, folder, precision, lambda name: values(state[name]))
    return tokenizer


def _record(run: str | os.PathLike[str], loader: Loader) -> dict[str, Any]:
    """The run.json of the run, or of its last stage. Empty for a model that has none."""
    record = Source(os.path.expanduser(run), loader).json("run.json")
    if (stages := record.get("stages")) and os.path.isdir(os.path.expanduser(run)):
        return _record(Path(run, stages[-1]), loader)
    return record


def _config_overrides(run: str | os.PathLike[str], loader: Loader) -> dict[str, Any]:
    """What `model_init_kwargs` changed in the config of an adapter's base."""
    if loader.adapter(run) is None:
        return {}
    options = _record(run, loader).get("options", {})
    recorded = options.get("model_init_kwargs")  # older adapters have them only here
    if stored_overrides(run, loader) or not recorded:  # loading applies the stored ones itself
        return {}
    return overrides(loader.config(run), recorded)
