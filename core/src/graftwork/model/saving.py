"""Writes a model, or its adapter, as plain `from_pretrained` loads it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
from transformers import GenerationConfig

from graftwork.model.adapters import ORIGIN, is_adapted, origin_of
from graftwork.model.copies import replaced
from graftwork.model.heads import LANGUAGE, head_of
from graftwork.model.loading import quietly

STAMP = "graftwork"
"""The key, in a classifier's tokenizer config, that says how its training texts were written."""


def stamp(model: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
    """In the tokenizer's config, the one file that goes wherever the model or its adapter goes."""
    tokenizer.init_kwargs.pop(STAMP, None)
    if head_of(model) != LANGUAGE:
        tokenizer.init_kwargs[STAMP] = {"format_version": 1, **options}
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def teach_stop_ids(generation: Any, stop_ids: Collection[int]) -> None:
    """The model keeps its own generation settings, and gains any stop token it was taught."""
    if generation is not None:
        own = generation.eos_token_id
        own = [own] if isinstance(own, int) else list(own or ())
        if new := sorted({*stop_ids} - {*own}):
            generation.eos_token_id = own + new


def save_model(model: Any, tokenizer: Any, path: Path, *, weights: bool = True) -> None:
    """Without `weights`, everything but a whole model's weights. An adapter's are always saved."""
    if tokenizer is not None and STAMP in tokenizer.init_kwargs:
        # By which transformers finds the end of a text.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    with quietly():
        if tokenizer is not None:
            tokenizer.save_pretrained(path)
        if is_adapted(model):
            # New tokens' rows are in the adapter already.
            model.save_pretrained(path, save_embedding_layers=False)
            (path / "README.md").unlink(missing_ok=True)  # PEFT's blank form
            origin = {"format_version": 1, **attrs.asdict(origin_of(model))}
            (path / ORIGIN).write_text(json.dumps(origin, indent=2) + "\n", encoding="utf-8")
        elif weights:
            # transformers loads settings that it refuses to save, such as top_k without do_sample.
            blank = GenerationConfig()  # type: ignore[no-untyped-call]
            with replaced(vars(model), "generation_config", blank):
                model.save_pretrained(path)
        else:
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(path)
    if (generation := getattr(model, "generation_config", None)) is not None:
        generation.to_json_file(path / "generation_config.json")
