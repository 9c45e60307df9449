"""A run's folder: run.json, metrics.jsonl, and the trained model with its tokenizer."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import isfinite
from pathlib import Path
from typing import Any

import attrs
import importlib_metadata as metadata
from safetensors import SafetensorError
from transformers import GenerationConfig

from graftwork.errors import OptionError, TrainingError
from graftwork.model.loading import quietly
from graftwork.model.network import replaced

FORMAT_VERSION = 1
_LIBRARIES = ("graftwork", "torch", "transformers", "tokenizers", "accelerate")


def versions(plugins: Mapping[str, str]) -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **libraries, **plugins}


def described(value: Any) -> Any:
    """An option as JSON: objects and rows by name, and no access token."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if attrs.has(type(value)) and not callable(value):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {str(k): "<hidden>" if k == "token" else described(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        is_rows = any(isinstance(item, Mapping) and "path" not in item for item in value)
        return f"<{len(value)} rows>" if is_rows else [described(item) for item in value]
    name = getattr(value, "name_or_path", None) or getattr(value, "__name__", "")
    return f"<{type(value).__name__} {name}".rstrip() + ">"


class Folder:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        """Checks the folder, and writes nothing yet."""
        if not path:
            raise OptionError("output_dir is required. Name a folder for the trained model.")
        self.path = Path(path).expanduser()
        self._record: dict[str, Any] = {}
        self._refuse_if_used()

    def _refuse_if_used(self) -> None:
        existing = next(p for p in (self.path, *self.path.resolve().parents) if p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise OptionError(f"output_dir cannot be written at {existing}. Choose another folder.")
        metrics = self.path / "metrics.jsonl"
        has_steps = metrics.is_file() and metrics.stat().st_size > 0
        has_model = any(self.path.glob("*.safetensors")) or (self.path / "config.json").exists()
        if has_steps or has_model:
            raise OptionError(
                f"{self.path} already holds a {'run' if has_steps else 'model'}, which would be "
                "overwritten.\nChoose another output_dir, or delete that one."
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"Writing to {self.path} failed: {error}\nCheck its free space and permissions."
            ) from error

    @contextmanager
    def running(self, record: Mapping[str, Any]) -> Iterator[None]:
        """Keeps `status` in run.json true, however the run ends."""
        self._refuse_if_used()
        self._record = {"format_version": FORMAT_VERSION, "status": "running", **record}
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
        self._set_status("running")
        try:
            yield
        except BaseException as error:
            self._set_status("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        self._set_status("finished")

    def _set_status(self, status: str) -> None:
        self._record["status"] = status
        draft = self.path / "run.json.partial"
        with self._writing():
            draft.write_text(json.dumps(self._record, indent=2) + "\n", encoding="utf-8")
            draft.replace(self.path / "run.json")

    def log(self, line: Mapping[str, float]) -> None:
        valid = {name: value if isfinite(value) else None for name, value in line.items()}
        with self._writing(), (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(valid) + "\n")

    def save(self, model: Any, tokenizer: Any, trained_stop_ids: set[int]) -> None:
        """The model keeps its own generation settings, and gains any stop token it was taught."""
        generation = getattr(model, "generation_config", None)
        with self._writing(), quietly():
            tokenizer.save_pretrained(self.path)
            if generation is None:
                model.save_pretrained(self.path)
                return
            own = generation.eos_token_id
            own = [own] if isinstance(own, int) else list(own or ())
            if new := sorted(trained_stop_ids - set(own)):
                generation.eos_token_id = own + new
            # transformers loads settings that it refuses to save, such as top_k without do_sample.
            blank = GenerationConfig()  # type: ignore[no-untyped-call]
            with replaced(vars(model), "generation_config", blank):
                model.save_pretrained(self.path)
            generation.to_json_file(self.path / "generation_config.json")
