"""Fetches the trained adapter, and writes it only if PEFT would load every tensor of it."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx
import peft
from safetensors import SafetensorError, safe_open

import graftwork as gw
from graftwork_tinker._plan import ALPHA, Plan
from graftwork_tinker._service import printable

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG_BYTES = 2**20
_HEADER_BYTES = 2**22


def fetch_adapter(
    urls: Mapping[str, str], folder: Path, plan: Plan, timeout: float, notify: Callable[[str], None]
) -> None:
    """Only two files are fetched, so no name from the service ever becomes a path."""
    for name, limit in ((_CONFIG, _CONFIG_BYTES), (_WEIGHTS, plan.most_bytes + _HEADER_BYTES)):
        if name not in urls:
            raise gw.TrainingError(f"Tinker exported {printable(sorted(urls))}, and no {name}.")
        _fetch(urls[name], folder / name, limit, timeout)
    alpha, use_rslora = _scale(folder / _CONFIG, plan)
    layers = _layers(folder / _WEIGHTS, plan)
    if alpha != ALPHA or use_rslora:
        notify(
            f"Tinker trained with lora_alpha {alpha} and use_rslora {use_rslora}, which the "
            "adapter's config keeps."
        )
    if missing := sorted(plan.layers.keys() - {*layers}):
        notify(f"Tinker trained no adapter on {len(missing)} of the layers, such as {missing[0]}.")
    base = os.path.expanduser(plan.model)
    # Written anew: the service's need not name the base or the layers, and could name code to run.
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=os.path.abspath(base) if os.path.isdir(base) else base,
        r=plan.rank,
        lora_alpha=alpha,
        use_rslora=use_rslora,
        target_modules=layers,
        inference_mode=True,
    ).save_pretrained(str(folder))


def _fetch(url: str, file: Path, limit: int, timeout: float) -> None:
    """A signed URL is a secret, so no message has it."""
    failed, plain = f"Tinker's {file.name} could not be fetched", {"Accept-Encoding": "identity"}
    try:
        with httpx.stream("GET", url, headers=plain, timeout=timeout) as response:
            if response.status_code != 200:
                raise gw.TrainingError(f"{failed}: the status was {response.status_code}.")
            with file.open("wb") as sink:
                for chunk in response.iter_raw():
                    if sink.tell() + len(chunk) > limit:
                        raise gw.TrainingError(
                            f"{failed}: it has over {limit:,} bytes, too many for this adapter."
                        )
                    sink.write(chunk)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise gw.TrainingError(f"{failed}: {type(error).__name__}.") from None
    except OSError as error:
        raise gw.TrainingError(f"{failed} into {file.parent}: {error.strerror}.") from error


def _scale(file: Path, plan: Plan) -> tuple[Any, bool]:
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        config = {}
    alpha: Any = config.get("lora_alpha")
    is_plain = not any(map(config.get, ("alpha_pattern", "rank_pattern", "use_dora")))
    has_alpha = type(alpha) in (int, float) and 0 < alpha < float("inf")
    if not (is_plain and has_alpha and config.get("r") == plan.rank):
        raise gw.TrainingError(f"Tinker's {_CONFIG} is not that of a LoRA of rank {plan.rank}.")
    return alpha, bool(config.get("use_rslora"))


def _layers(file: Path, plan: Plan) -> list[str]:
    """Those that the file adapts. PEFT would pass over a tensor that it has no place for."""
    try:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            found = {name: tensors.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise gw.TrainingError(f"Tinker's {_WEIGHTS} is damaged: {printable(error)}") from error
    layers = []
    for layer, (outputs, inputs) in plan.layers.items():
        down, up = (f"base_model.model.{layer}.lora_{half}.weight" for half in "AB")
        if (found.get(down), found.get(up)) == ([plan.rank, inputs], [outputs, plan.rank]):
            layers.append(layer)
            del found[down], found[up]
    if found or not layers:
        what = f"{printable(min(found))}, which PEFT cannot" if found else "nothing to"
        raise gw.TrainingError(f"Tinker's adapter has {what} load into {plan.model}.")
    return layers
