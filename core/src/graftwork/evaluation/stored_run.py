"""The run that a model came from: its checkpoints, its options and its reference."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import attrs
import torch

from graftwork.api.algorithm import Model
from graftwork.api.errors import DamagedError, ModelError, OptionError
from graftwork.api.settings import EvaluationOptions
from graftwork.config.resolve import load_algorithm, options_class
from graftwork.config.secrets import HIDDEN
from graftwork.model.adaptation import Adaptation
from graftwork.model.loading import Loader, is_name
from graftwork.model.run_models import Models
from graftwork.run_folder import codec
from graftwork.run_folder.checkpoints import checkpoints_in, damage_remedy, read_state
from graftwork.run_folder.files import read_stamped
from graftwork.run_folder.folder import LOSS_STATE, read_metrics
from graftwork.run_folder.manifest import MANIFEST, check_sizes
from graftwork.training.validation import Best

_OF_THE_LOSS = (
    *("max_length", "split_long_text", "train_template_ending", "batch_size"),
    "router_aux_loss_coef",
)
_NO_BASE = "Leave out the base model, or name both models: graftwork evaluate --model BASE RUN."
_OBJECT = re.compile(r"<\w+(?: (.+))?>")
"""As run.json describes one, with its name if it had any."""


def _record(path: Path) -> dict[str, Any]:
    return read_stamped(path / "run.json", "Restore it, or set use_run_options to false.")


@attrs.frozen
class StoredRun:
    path: Path
    """A run's folder, or one of its checkpoints."""
    record: Mapping[str, Any]
    stages: tuple[str, ...]
    """If it is a run of stages. The record is then that of the last, whose model it has."""

    @classmethod
    def of(cls, model: Any) -> "StoredRun | None":
        if not is_name(model) or not os.path.isfile(Path(model).expanduser() / "run.json"):
            return None
        record = _record(path := Path(model).expanduser())
        stages = tuple(record.get("stages", ()))
        if stages and record["status"] != "finished":
            raise OptionError(f"The stages in {path} have not finished. Name the folder of one.")
        own = path / stages[-1] if stages else path
        record = _record(own) if stages else record
        if start := _stage_before(own):  # wherever the whole has been moved since
            record["options"]["model"] = start
        return cls(path, record, stages)

    def models(self) -> tuple[dict[int, Path], int]:
        """By step, the checkpoints and the final model; and the step of that, or of the latest."""
        if self.stages or (self.path / "checkpoint.json").exists():
            one = self.path / self.stages[-1] if self.stages else self.path.parent
            raise OptionError(f"checkpoints needs the folder of one run as model, such as {one}.")
        found = checkpoints_in(self.path)
        for step, path in list(found.items()):
            try:
                check_sizes(path, damage_remedy(path))  # `measure` verifies what it loads
            except DamagedError:
                if path.exists():
                    raise
                del found[step]  # the run has deleted it meanwhile
        if self.record["status"] != "finished":
            if not found:
                raise OptionError(f"The run in {self.path} has no checkpoint yet. Try again later.")
            return found, max(found)
        step = self._final_step(self.path)
        return dict(sorted({**found, step: self.path}.items())), step

    def options(self, algorithm: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Whether rewards got messages and, for its own offline algorithm, the loss's options."""
        options, chosen = self.record["options"], self.record["given"]
        shapes = [shape for source in self.record["data"]["dataset"] for shape in source["shapes"]]
        is_set = options["chat"] or ("system_prompt" in chosen and options["system_prompt"])
        found = (
            {"chat": True} if is_set or all(s.endswith(", conversational") for s in shapes) else {}
        )
        plugin, declared = (None, None) if algorithm is None else load_algorithm(algorithm)
        if plugin and declared and not declared.online and plugin.name == self.record["algorithm"]:
            names = (*attrs.fields_dict(options_class(plugin)), *_OF_THE_LOSS)
            found |= {name: options[name] for name in names if name in chosen}
        return {name: value for name, value in found.items() if name not in given}

    @property
    def reference_fingerprint(self) -> str | None:
        return self.record["models"].get("reference") or self.record.get("model_fingerprint")

    def reference(self, models: Models, notify: Callable[[str], None]) -> Any:
        """What the run started from, loaded as it was then. `models` are those evaluated."""
        is_policy = self.record["options"]["ref_model"] is None
        what, remedy = f"The reference of {self.path}", "Give that model as ref_model."
        source = _source(
            self.record["options"]["model" if is_policy else "ref_model"], what, remedy
        )
        if is_policy:
            source = _present_place(source, self.path, models.loader)
        with _still_there(what, remedy):
            start, same_quantisation = _starting_models(
                self.record, source, models, is_policy=is_policy
            )
            model = start.load(notify)["policy"]
        if same_quantisation and self.reference_fingerprint not in (
            None,
            "",
            start.policy_fingerprint,
        ):
            raise ModelError(f"{what} has changed: {source} now has different weights.\n{remedy}")
        notify(f"The reference is {source}, as at the start of the run.")
        return model

    def base_name(self, loader: Loader) -> str:
        """Of the model that the run, or its first stage, started from."""
        first = self.path.joinpath(*self.stages[:1])
        source = _source(_record(first)["options"]["model"], f"The base of {self.path}", _NO_BASE)
        return _present_place(_stage_before(first) or source, first, loader)

    def base(self, models: Models) -> tuple[Models, str | None]:
        """`models` with that as the policy, and the fingerprint for `check_base`."""
        if models.declared["policy"].num_labels is not None:
            raise OptionError(f"with_base does not take a classifier.\n{_NO_BASE}")
        record = _record(self.path.joinpath(*self.stages[:1]))
        source = self.base_name(models.loader)
        with _still_there(f"The base of {self.path}", _NO_BASE):
            start, same_quantisation = _starting_models(record, source, models, is_policy=True)
        start.declared, start.has_media = models.declared, models.has_media
        # An algorithm needs weights that could be trained, and a new adapter changes nothing.
        start.adaptation = attrs.evolve(start.adaptation, config=models.adaptation.config)
        if start.loader.adapter(source) and not start.adaptation.merge:
            start.new_ids = []  # it brings its own
        return start, record.get("model_fingerprint") if same_quantisation else None

    def checkpoint_of(self, model: Path) -> Path | None:
        """The checkpoint that has the weights of `model`: the run's folder, or a checkpoint."""
        if (model / MANIFEST).exists():
            return model
        folder = self.path.joinpath(*self.stages[-1:])
        return checkpoints_in(folder).get(self._final_step(folder))

    def plugin_states(self, model: Path, device: torch.device) -> dict[str, Any] | None:
        if checkpoint := self.checkpoint_of(model):
            return dict(read_state(checkpoint, device)["plugins"])
        if (path := self.path.joinpath(*self.stages[-1:], LOSS_STATE)).exists():
            return dict(codec.unpack(read_stamped(path, "Delete it.")["plugins"], device))
        return None

    def _final_step(self, folder: Path) -> int:
        names = "load_best_model_at_end", "early_stopping_patience"
        judging = EvaluationOptions(**{name: self.record["options"][name] for name in names})
        if Best(judging, True).restores and "best" in self.record:
            return int(self.record["best"]["checkpoint"].removeprefix("checkpoint-"))
        return int(read_metrics(folder)[-1]["step"])


def check_base(models: Models, fingerprint: str | None) -> None:
    """Once they are loaded."""
    if fingerprint not in (None, models.policy_fingerprint):
        source = models.settings.model
        raise ModelError(
            f"The run's base model has changed: {source} now has different weights.\n{_NO_BASE}"
        )


def _stage_before(path: Path) -> str | None:
    """If `path` is a later stage of a run, or a checkpoint of one."""
    for folder in (path.absolute(), path.absolute().parent):
        if re.match(r"\d+-", folder.name) and (folder.parent / "run.json").is_file():
            for before, name in pairwise(_record(folder.parent).get("stages", ())):
                if name == folder.name:
                    return str(folder.parent / before)
    return None


def _present_place(source: str, run: Path, loader: Loader) -> str:
    """run.json has a path as it was typed. An adapter names its base in full, and where it is."""
    base = getattr(loader.adapter(run), "base_model_name_or_path", None) or ""
    is_adapter = (Path(source).expanduser() / "adapter_config.json").exists()
    return base if base and Path(base).name == Path(source).name and not is_adapter else source


def _source(described: str, what: str, remedy: str) -> str:
    match = _OBJECT.fullmatch(described)
    if match and match[1] is None:
        raise ModelError(
            f"{what} was passed as a Python object, so it cannot be reloaded.\n{remedy}"
        )
    return match[1] if match else described


@contextmanager
def _still_there(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{what} is gone: {str(error).splitlines()[0]}\n{remedy}") from error


def _starting_models(
    record: Mapping[str, Any], source: str, models: Models, *, is_policy: bool
) -> tuple[Models, bool]:
    """`source`, set up to load as the run loaded it: as its `model` if `is_policy`, else as its
    `ref_model`. Also whether it is quantised as it was then; if not, its fingerprint differs."""
    options = record["options"]
    kwargs = {
        k: v for k, v in options["model_init_kwargs"].items() if is_policy and HIDDEN not in str(v)
    }
    loader = Loader(kwargs, models.settings.trust_remote_code)
    then = loader.origin(source).four_bits
    if is_policy and options["load_in_4bit"]:
        then = {
            "quant_type": options["bnb_4bit_quant_type"],
            "nested": options["use_bnb_nested_quant"],
        }
    elif is_policy and options["load_in_4bit"] is False:
        then = None
    is_asked = is_policy and models.settings.load_in_4bit is not None
    four_bits = models.adaptation.four_bits if is_asked else then
    size = loader.config(source).get_text_config().vocab_size
    start = Models(
        {"policy": Model()},
        attrs.evolve(models.settings, model=source),
        Adaptation(
            merge=is_policy and options["use_peft"] is False,
            four_bits=four_bits,
            defaults_version=record.get("defaults_version", 1),
        ),
        loader,
        models.encoder,
        list(range(size, len(models.encoder.tokenizer))),
        models.device,
        models.precision,
        shards=models.shards,
    )
    return start, bool(four_bits) == bool(then)
