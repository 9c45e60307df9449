"""Loads models and tokenizers, or takes them as given."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging as transformers_logging

from graftwork.errors import ModelError


def is_name(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' bars and loading reports, which we check ourselves, out of the output."""
    verbosity = transformers_logging.get_verbosity()
    hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    transformers_logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


class Loader:
    """Reads from the Hub or a folder with one run's `model_init_kwargs`."""

    def __init__(self, kwargs: Mapping[str, Any], trust_remote_code: bool) -> None:
        self._kwargs = {**kwargs, "trust_remote_code": trust_remote_code}

    def _load(self, what: str, factory: Any, source: Any, **kwargs: Any) -> Any:
        name = os.path.expanduser(source)
        is_path = isinstance(source, os.PathLike) or name.startswith((".", os.sep))
        if is_path and not Path(name).is_dir():
            raise ModelError(f"There is no folder {name} to load the {what} from. Check the path.")
        try:
            with quietly():
                return factory.from_pretrained(name, **kwargs)
        except Exception as error:  # the Hub client, JSON, safetensors and every model's own code
            raise ModelError(
                f'The {what} of "{name}" cannot be loaded: {str(error).strip()}\n'
                "Give the Hub id or the folder of a transformers model, and check "
                "model_init_kwargs if you set any."
            ) from error

    def _access(self) -> dict[str, Any]:
        """The arguments that say where a model's files are, which its tokenizer needs too."""
        names = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
        return {k: v for k, v in self._kwargs.items() if k in (*names, "trust_remote_code")}

    def config(self, source: Any) -> Any:
        if is_name(source):
            return self._load("config", transformers.AutoConfig, source, **self._kwargs)
        if not isinstance(source, torch.nn.Module) or not hasattr(source, "config"):
            raise ModelError(
                f"model is a {type(source).__name__}. Give a Hub id, a folder, an earlier run or a "
                "transformers model."
            )
        return source.config

    def eos_ids(self, source: Any, config: Any) -> set[int]:
        """The tokens at which the model's own config says that it stops."""
        generation = getattr(source, "generation_config", None)
        if is_name(source):
            try:
                factory = transformers.GenerationConfig
                generation = self._load("generation config", factory, source, **self._access())
            except ModelError:  # the file is optional
                generation = config and config.get_text_config()
        ids = getattr(generation, "eos_token_id", None)
        return {ids} if isinstance(ids, int) else set(ids or ())

    def tokenizer(self, source: Any, model: Any) -> Any:
        if source is None:
            source = model if is_name(model) else model.name_or_path
            if not source:
                raise ModelError("The model was not loaded from anywhere. Pass its tokenizer too.")
            return self._load("tokenizer", transformers.AutoTokenizer, source, **self._access())
        if is_name(source):
            trust = self._kwargs["trust_remote_code"]
            return self._load(
                "tokenizer", transformers.AutoTokenizer, source, trust_remote_code=trust
            )
        if not isinstance(source, transformers.PreTrainedTokenizerBase):
            raise ModelError(
                f"tokenizer is a {type(source).__name__}. Give a Hub id, a folder or a tokenizer."
            )
        return copy.deepcopy(source)

    def model(self, source: Any, num_labels: int | None = None) -> Any:
        """A model in fp32: in bf16, most updates would be too small to change a weight."""
        if not is_name(source):
            needs_head = num_labels is not None and not hasattr(source, "score")
            return (_with_new_head(source, num_labels) if needs_head else source).float()
        factory: Any = transformers.AutoModelForCausalLM
        kwargs = {**self._kwargs, "dtype": torch.float32, "output_loading_info": True}
        if num_labels is not None:
            factory = transformers.AutoModelForSequenceClassification
            kwargs["num_labels"] = num_labels
        model, report = self._load("weights", factory, source, **kwargs)
        new_head = () if num_labels is None else ("score.",)
        if missing := sorted(k for k in report["missing_keys"] if not k.startswith(new_head)):
            raise ModelError(
                f'"{source}" lacks {len(missing)} of the weights of {type(model).__name__}, such '
                f"as {missing[0]}, which would start at random.\nUse a complete checkpoint."
            )
        return model


def _with_new_head(model: Any, num_labels: int | None) -> Any:
    config = copy.deepcopy(model.config)
    config.num_labels = num_labels
    factory: Any = transformers.AutoModelForSequenceClassification
    classifier = factory.from_config(config)
    classifier.base_model.load_state_dict(model.base_model.state_dict())
    return classifier


def context_length(config: Any) -> int | None:
    """The longest sequence that the model is built for."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None
