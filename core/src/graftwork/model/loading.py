"""Reads what describes a model: its config, tokenizer and adapter config."""

import copy
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from graftwork.api.errors import ModelError
from graftwork.model.adapters import ORIGIN, Origin
from graftwork.model.attention import is_16_bit_kernel
from graftwork.model.chat_defaults import restore_template
from graftwork.model.copies import digest
from graftwork.model.heads import LANGUAGE, Head, head_named, head_of

TOKENIZER = "tokenizer_config.json"
INDEX = "model.safetensors.index.json"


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


@contextmanager
def reading(what: str, source: Any) -> Iterator[str]:
    name = os.path.expanduser(source)
    is_path = isinstance(source, os.PathLike) or name.startswith((".", os.sep))
    if is_path and not Path(name).is_dir():
        raise ModelError(f"There is no folder {name} to load the {what} from. Check the path.")
    try:
        with quietly():
            yield name
    except Exception as error:  # the Hub client, JSON, safetensors and every model's own code
        remedy = "Give the Hub id or the folder of a transformers model, and check "
        remedy += "model_init_kwargs if you set any."
        # Cut off transformers' list of hundreds of model types.
        problem = str(error).partition("Model type should be one of")[0].strip()
        if Path(name, "run.json").exists() and not any(Path(name).glob("*.safetensors")):
            remedy = "That run has not finished. Resume it, or name one of its checkpoints."
        raise ModelError(f'The {what} of "{name}" cannot be loaded: {problem}\n{remedy}') from error


class Loader:
    """Reads from the Hub or a folder with one run's `model_init_kwargs`."""

    def __init__(self, kwargs: Mapping[str, Any], trust_remote_code: bool) -> None:
        self.kwargs = {**kwargs, "trust_remote_code": trust_remote_code}
        if is_16_bit_kernel(kwargs.get("attn_implementation")):
            del self.kwargs["attn_implementation"]  # `Network` would replace it
        names = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
        self.access = {name: value for name, value in kwargs.items() if name in names}
        """The arguments that say where a model's files are, which its tokenizer needs too."""
        self._files: dict[tuple[str, str], str | None] = {}

    def load(self, what: str, factory: Any, source: Any, **kwargs: Any) -> Any:
        with reading(what, source) as name:
            trust = {"trust_remote_code": self.kwargs["trust_remote_code"]}
            return factory.from_pretrained(name, **{**trust, **kwargs})

    def file(self, source: Any, name: str) -> str | None:
        """The local path of one of a model's files, or None if it has no such file."""
        key = os.path.expanduser(source), name
        if key not in self._files or os.path.isdir(key[0]):  # the Hub is asked only once
            try:
                self._files[key] = cached_file(*key, **self.access)
            except (OSError, ValueError):
                self._files[key] = None
        return self._files[key]

    def adapter(self, source: Any) -> Any:
        """The PEFT config of a saved adapter; `None` for anything else."""
        if not is_name(source) or self.file(source, "adapter_config.json") is None:
            return None
        import peft

        with reading("adapter", source) as name:
            return peft.PeftConfig.from_pretrained(name, **self.access)

    def origin(self, source: Any) -> Origin:
        """What a saved adapter was trained on, if a run made it."""
        if not is_name(source) or (path := self.file(source, ORIGIN)) is None:
            return Origin()
        with reading(ORIGIN, source):
            content = json.loads(Path(path).read_bytes())
            optional = content.get("architecture"), content.get("dropout")
            return Origin(content["fingerprint"], content["four_bits"], *optional)

    def weight_files(self, source: Any) -> list[str]:
        """Local paths; none unless all the weights are in safetensors files of the usual names."""
        names = [] if "variant" in self.kwargs else ["model.safetensors"]
        if names and (index := self.file(source, INDEX)):
            names = sorted({*json.loads(Path(index).read_bytes())["weight_map"].values()})
        paths = [path for name in names if (path := self.file(source, name))]
        return paths if len(paths) == len(names) else []

    def stored_fingerprint(self, source: Any) -> str | None:
        """The fingerprint of a model's files, which hold the weights before quantisation."""
        first_rows = []
        for path in self.weight_files(source):
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                first_rows += [(name, s[:1].clone()) for name, s in slices.items() if s.get_shape()]
        return digest(first_rows) if first_rows else None

    def base(self, source: Any, adapter: Any) -> tuple[str, "Loader"]:
        """An adapter's base model, and a loader for it."""
        name = adapter.base_model_name_or_path
        if not name or (os.path.isabs(name) and not os.path.isdir(name)):
            raise ModelError(
                f"{source} is an adapter, and its base model ({name or 'unnamed'}) is not there.\n"
                "Put its Hub id or folder in adapter_config.json, as base_model_name_or_path."
            )
        kwargs = {k: v for k, v in self.kwargs.items() if k not in ("revision", "subfolder")}
        kwargs |= {"revision": adapter.revision} if adapter.revision else {}
        trust = kwargs["trust_remote_code"]
        return name, Loader(self._overrides(source, name, Loader(kwargs, trust)) | kwargs, trust)

    def _overrides(self, source: Any, base: str, loader: "Loader") -> dict[str, Any]:
        """What an adapter's run changed in its base's config."""
        if (path := self.file(source, ORIGIN)) is None:
            return {}
        with reading(ORIGIN, source):
            stored = dict(json.loads(Path(path).read_bytes()).get("config", {}))
        # The file is untrusted. Keep only config fields: other arguments can fetch code.
        fields = loader.config(base).to_dict().keys() - {"auto_map"} if stored else set()
        return {k: v for k, v in stored.items() if k in fields and not k.startswith("_")}

    def config(self, source: Any) -> Any:
        if adapter := self.adapter(source):
            base, loader = self.base(source, adapter)
            return loader.config(base)
        if is_name(source):
            return self.load("config", transformers.AutoConfig, source, **self.kwargs)
        if not isinstance(source, torch.nn.Module) or not hasattr(source, "config"):
            raise ModelError(
                f"model is a {type(source).__name__}. Give a Hub id, a folder, an earlier run or a "
                "transformers model."
            )
        return source.config

    def head(self, source: Any) -> Head:
        """The head that a model was saved with."""
        if not is_name(source):
            return head_of(source)
        if (adapter := self.adapter(source)) is None:
            config = self.config(source)
            return head_named("".join(config.architectures or ()), config)
        if adapter.task_type not in ("SEQ_CLS", "TOKEN_CLS"):
            return LANGUAGE
        import peft

        with reading("head", source) as name:
            weights = peft.load_peft_weights(name, device="cpu", **self.access)
            for key, weight in weights.items():
                if key.endswith((".score.weight", ".classifier.weight", ".out_proj.weight")):
                    return Head(len(weight), adapter.task_type == "TOKEN_CLS")
            raise ValueError("the adapter was saved without it")

    def generation(self, source: Any) -> Any:
        if self.file(source, "generation_config.json"):
            with suppress(ModelError):
                factory = transformers.GenerationConfig
                return self.load("generation config", factory, source, **self.access)
        elif adapter := self.adapter(source):
            base, loader = self.base(source, adapter)
            return loader.generation(base)
        return None

    def eos_ids(self, source: Any, config: Any) -> set[int]:
        """The tokens at which the model's own config says that it stops."""
        generation = getattr(source, "generation_config", None)
        if is_name(source):
            generation = self.generation(source) or (config and config.get_text_config())
        ids = getattr(generation, "eos_token_id", None)
        return {ids} if isinstance(ids, int) else set(ids or ())

    def tokenizer(self, source: Any, model: Any) -> Any:
        if source is None:
            source = model if is_name(model) else model.name_or_path
            if not source:
                raise ModelError(
                    "The model has no Hub id or folder to load a tokenizer from. Pass tokenizer "
                    "too."
                )
            if (adapter := self.adapter(source)) and not self.file(source, TOKENIZER):
                base, loader = self.base(source, adapter)
                return loader.tokenizer(None, base)
            tokenizer = self.load("tokenizer", transformers.AutoTokenizer, source, **self.access)
            # Some multimodal checkpoints keep their template only where a processor looks for it.
            if not tokenizer.chat_template and (path := self.file(source, "chat_template.json")):
                with reading("chat template", source):
                    tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
            return restore_template(tokenizer)
        if is_name(source):
            return Loader({}, self.kwargs["trust_remote_code"]).tokenizer(None, source)
        if not isinstance(source, transformers.PreTrainedTokenizerBase):
            raise ModelError(
                f"tokenizer is a {type(source).__name__}. Give a Hub id, a folder or a tokenizer."
            )
        return restore_template(copy.deepcopy(source))


def context_length(config: Any) -> int | None:
    """The longest sequence that the model is built for."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def cached_values(config: Any) -> int:
    """How many numbers the key-value cache holds for a token, over all layers."""
    config = config.get_text_config()
    text, names = config.to_dict(), config.attribute_map

    def get(name: str, default: int = 0) -> int:
        value = text.get(names.get(name, name))
        return value if isinstance(value, int) and value > 0 else default

    heads = get("num_attention_heads", 1)
    size = get("head_dim", get("hidden_size") // heads)
    keys = get("qk_nope_head_dim") + get("qk_rope_head_dim") or size
    kinds = getattr(config, "layer_types", None) or ["attention"] * get("num_hidden_layers")
    layers = sum(("attention" in k and "linear" not in k) or "hybrid" in k for k in kinds)
    return layers * get("num_key_value_heads", heads) * (keys + get("v_head_dim", size))
