"""What a trainer holds and what it refuses: its arguments, attributes and callbacks."""

import dataclasses
import os
from pathlib import Path
from typing import Any, ClassVar

import accelerate  # type: ignore[import-untyped]
import transformers

import graftwork as gw
from graftwork_trl import _events
from graftwork_trl._configs import Config
from graftwork_trl._plan import Plan

_TRL_METHODS = (
    *("_compute_", "_prepare_", "_generate", "_calculate_", "_get_per_token", "_tokenize"),
    *("tokenize_row", "compute_ref", "get_batch_", "bco_loss", "forward"),
)
_TRL_ATTRIBUTES = (
    *("optimizer", "lr_scheduler", "optimizer_cls_and_kwargs", "data_collator", "compute_metrics"),
    *("compute_loss_func", "ref_model", "reward_model", "value_model", "reward_funcs"),
    *("reward_weights", "beta", "loss_type", "temperature", "num_generations", "generation_config"),
    *("max_length", "max_completion_length", "neftune_noise_alpha", "label_smoother"),
)


def _is_trl_method(name: str) -> bool:
    is_theirs = hasattr(transformers.Trainer, name) or name.startswith(_TRL_METHODS)
    return is_theirs and name != "_tokenizer"


class Accelerator:
    """The part of Accelerate's that is not about a training loop."""

    def __getattr__(self, name: str) -> Any:
        return getattr(accelerate.PartialState(), name)

    @property
    def state(self) -> Any:
        return accelerate.PartialState()

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return accelerate.utils.extract_model_from_parallel(model)


class Holder:
    _algorithm: ClassVar[str]
    _config: ClassVar[type[Config]]
    is_fsdp_enabled = is_deepspeed_enabled = False
    """Scripts ask before they gather a model. After a run, it is whole."""

    def __init_subclass__(cls) -> None:
        ours = [p for p in cls.__mro__ if p.__module__.startswith("graftwork_trl.")]
        for parent in (p for p in cls.__mro__ if p not in ours):
            for name in (n for n in vars(parent) if not hasattr(ours[0], n)):
                if _is_trl_method(name):
                    raise gw.PluginError(
                        f"{cls.__name__} overrides {name}, which would never be called.\n"
                        "Write the change as a plugin: `graftwork new NAME` starts one."
                    )

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name) and (name in _TRL_ATTRIBUTES or _is_trl_method(name)):
            raise gw.OptionError(
                f"Setting trainer.{name} would have no effect.\nUse the trainer's arguments or "
                "trainer.args. The README of graftwork-trl says what takes the place of the rest."
            )
        super().__setattr__(name, value)

    def _set_up(self, given: dict[str, Any], **others: Any) -> None:
        """`given` has the constructor's arguments. Those that are not taken here are refused."""
        given = {k: v for k, v in given.items() if k not in ("self", "__class__", *others)}
        names = ("model", "peft_config", "quantization_config", "formatting_func")
        self._plan = Plan(
            algorithm=self._algorithm,
            declared=self._config,
            tokenizer=given.pop("processing_class"),
            others=others,
            **{name: given.pop(name, None) for name in names},
        )
        self.args = self._own_config(given.pop("args"))
        self.train_dataset, self.eval_dataset = (
            given.pop("train_dataset"),
            given.pop("eval_dataset"),
        )
        self._callbacks = [_events.checked(callback) for callback in given.pop("callbacks") or ()]
        for name, value in given.items():
            if value is not None and not (name == "optimizers" and not any(value)):
                raise gw.OptionError(
                    f"{name} is not supported, and ignoring it would change the result.\n"
                    "Remove it. The README of graftwork-trl says what takes its place."
                )
        if self._plan.model is None or self.train_dataset is None:
            raise gw.OptionError("A trainer needs model and train_dataset. Give both.")
        self._plan.computing(self.args)  # a refusal should not wait for `train`
        self.accelerator, self.hub_model_id = Accelerator(), self.args.hub_model_id
        self.state, self.control = self._new_state(), transformers.TrainerControl()
        self._model: Any = None
        self._tokenizer: Any = self._plan.tokenizer
        self._start: Plan | None = None
        """How the latest run began."""
        self._reference: Any = None
        self._awaits_adapter: Any = None
        self._folder: Path | None = None
        self._written: set[Path] = set()
        _events.call(self, "on_init_end")

    def _own_config(self, args: Any) -> Any:
        if args is None:
            model = self._plan.model
            name = Path(str(getattr(model, "name_or_path", model))).name
            return self._config(f"{name}-{self._config.__name__.removesuffix('Config')}")
        if isinstance(args, self._config):
            return args
        if isinstance(args, Config) or not isinstance(args, transformers.TrainingArguments):
            raise gw.OptionError(
                f"args is a {type(args).__name__}. Give a graftwork_trl.{self._config.__name__}."
            )
        if type(args).__module__.startswith("trl."):
            raise gw.OptionError(f"args is TRL's. Import {type(args).__name__} from graftwork_trl.")
        fields = dataclasses.fields(transformers.TrainingArguments)
        return self._config(**{f.name: getattr(args, f.name) for f in fields if f.init})

    def _new_state(self) -> transformers.TrainerState:
        return transformers.TrainerState(
            is_world_process_zero=self.is_world_process_zero(),
            is_local_process_zero=self.is_local_process_zero(),
        )

    def is_world_process_zero(self) -> bool:
        return os.environ.get("RANK", "0") == "0"

    def is_local_process_zero(self) -> bool:
        return os.environ.get("LOCAL_RANK", "0") == "0"

    @property
    def model(self) -> Any:
        """The trained model. Before `train`, asking for it loads it, and that object is trained."""
        if self._model is None:
            tokenizer = self.processing_class
            self.model = self._plan.load(self.args, adapted=True)
            self._plan.tokenizer = tokenizer
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model, tokenizer = model, self._tokenizer
        self._plan = dataclasses.replace(
            self._plan, model=model, tokenizer=tokenizer, peft_config=None, quantization_config=None
        )
        self._plan.told.add("model_init_kwargs (the model is already loaded)")

    @property
    def processing_class(self) -> Any:
        if self._tokenizer is None:
            model, options = self._plan.model, self._plan.computing(self.args)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                getattr(model, "name_or_path", model),
                revision=options.get("model_init_kwargs", {}).get("revision"),
                trust_remote_code=options.get("trust_remote_code", False),
            )
        return self._tokenizer

    @processing_class.setter
    def processing_class(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._plan = dataclasses.replace(self._plan, tokenizer=tokenizer)

    def _adopt(self, model: Any, tokenizer: Any) -> None:
        """Take the run's model. As in TRL, a loaded model gets the adapter that is made for it."""
        self._model, self._tokenizer = model, tokenizer
        if self._awaits_adapter is not None and self._plan.peft_config is not None:
            adapted = model.get_base_model()
            for name, layer in adapted.named_children():
                setattr(self._awaits_adapter, name, layer)
            for name in vars(adapted).keys() & {"config", "generation_config"}:
                setattr(self._awaits_adapter, name, getattr(adapted, name))

    def add_callback(self, callback: Any) -> None:
        self._callbacks.append(_events.checked(callback))

    def remove_callback(self, callback: Any) -> None:
        self._callbacks = [c for c in self._callbacks if callback not in (c, type(c))]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs = {**logs, "epoch": self.state.epoch}
        self.state.log_history.append({**logs, "step": self.state.global_step})
        _events.call(self, "on_log", logs=logs)
