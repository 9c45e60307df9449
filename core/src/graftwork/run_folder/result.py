"""What `graftwork.train` returns."""

from functools import cached_property
from pathlib import Path
from typing import Any

from graftwork.model.casts import in_one_dtype
from graftwork.model.hardware import choose_device
from graftwork.model.loading import Loader
from graftwork.model.weights import Weights
from graftwork.run_folder.folder import read_metrics


class Run:
    """A finished run, as `train` returns it. It is also a path: the `model` of the next run.

    If other processes did the training, or did it earlier, the model is loaded on first use.
    """

    def __init__(self, output_dir: Path, loader: Loader, /, **in_memory: Any) -> None:
        self.output_dir = output_dir
        self._path, self._loader = output_dir.absolute(), loader
        vars(self).update(in_memory)

    @cached_property
    def model(self) -> Any:
        device = choose_device()
        weights = Weights.as_saved(self._loader, self._path, device)
        model = in_one_dtype(weights.load(self._path)).to(device).eval()
        model.name_or_path = str(self._path)
        return model

    @cached_property
    def tokenizer(self) -> Any:
        return self._loader.tokenizer(None, self._path)

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl."""
        return read_metrics(self._path)

    def __fspath__(self) -> str:
        return str(self.output_dir)

    __str__ = __fspath__  # which is how transformers and PEFT read a path

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the path, not the weights."""
        return Run, (self._path, self._loader)

    def __repr__(self) -> str:
        return f"Run({str(self.output_dir)!r})"
