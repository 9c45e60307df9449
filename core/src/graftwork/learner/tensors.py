"""Writes a checkpoint's tensors: whole, by name, in files that the processes share out."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from graftwork.api.errors import PluginError
from graftwork.learner.engine import MOMENTS, Engine
from graftwork.model.adapters import is_adapted
from graftwork.model.loading import INDEX
from graftwork.model.tensor_files import Layout
from graftwork.run_folder.files import flush, writing
from graftwork.run_folder.weights import opened_tensors

FILE_VALUES = 500_000_000
"""About the most numbers in one file, which is also the most that a process holds to save."""
_GROUPS = "param_groups"
UNLOADED = "model-untrained.safetensors"

Entries = dict[str, tuple[int, Callable[[], Tensor]]]
"""Each tensor's size, and the collective that makes it whole."""


def save_tensors(
    engine: Engine,
    changing: Mapping[str, Collection[str]],
    folder: Path,
    *,
    moments: bool = True,
    layout: Layout | None = None,
) -> Any:
    """Write the `changing` weights of each model and their optimiser state, whose rest it gives.

    The main process's `layout` adds the starting checkpoint's tensors that were not loaded.
    """
    model: Entries = {}
    training: Entries = {}
    updates: dict[str, Any] = {}
    policy = engine.policy.model
    if not is_adapted(policy):  # in transformers' own layout, so that the checkpoint is a model
        tied = dict(policy.named_parameters(remove_duplicate=False))
        buffers = {name: t for name, t in policy.state_dict().items() if name not in tied}
        for name, tensor in {**engine.parameters["policy"], **buffers}.items():
            model[name] = tensor.numel(), partial(_in_fp32, engine, tensor)
    for owner, names in changing.items():
        for name in names:
            parameter, key = engine.parameters[owner][name], f"{owner}/{name}"
            if owner != "policy" or not model:
                training[key] = parameter.numel(), partial(engine.whole, parameter)
            if moments and parameter.requires_grad and (entry := describe_state(engine, parameter)):
                updates[key] = entry
                for field in MOMENTS if isinstance(entry, int) else entry["tensors"]:
                    whole = partial(engine.moment, parameter, field)
                    training[f"{key}/{field}"] = parameter.numel(), whole
    if moments and not engine.has_adamw:  # some optimisers adapt these as they go
        updates[_GROUPS] = [
            {name: value for name, value in group.items() if isinstance(value, int | float)}
            for group in engine.optimizer.param_groups
        ]

    def write_unloaded() -> dict[str, int]:
        tensors = dict(layout.read_unloaded(torch.float32)) if layout else {}
        if tensors:
            with writing(folder):
                save_file(tensors, folder / UNLOADED, {"format": "pt"})
        return {name: tensor.nbytes for name, tensor in tensors.items()}

    unloaded = engine.scorer.processes.on_main(write_unloaded)
    homes = _write(engine, model, folder, "model", numbered=bool(unloaded))
    homes |= dict.fromkeys(unloaded, UNLOADED)
    if len({*homes.values()}) > 1 and engine.scorer.processes.is_main:
        total = 4 * sum(size for size, _ in model.values()) + sum(unloaded.values())
        index = {"metadata": {"total_size": total}}
        with writing(folder):
            text = json.dumps({**index, "weight_map": homes}, indent=2)
            (folder / INDEX).write_text(text, encoding="utf-8")
    _write(engine, training, folder, "training")
    return updates


def _in_fp32(engine: Engine, tensor: Tensor) -> Tensor:
    whole = engine.whole(tensor)
    return whole.float() if whole.is_floating_point() else whole


def _write(
    engine: Engine, entries: Entries, folder: Path, stem: str, *, numbered: bool = False
) -> dict[str, str]:
    processes = engine.scorer.processes
    limit = min(FILE_VALUES, sum(size for size, _ in entries.values()) / processes.count)
    groups: list[list[str]] = []
    held = limit
    for name, (size, _) in entries.items():
        if held >= limit:
            groups.append([])
            held = 0
        groups[-1].append(name)
        held += size
    files = [f"{stem}-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
    files = [f"{stem}.safetensors"] if len(groups) == 1 and not numbered else files

    def write(tensors: dict[str, Tensor], index: int) -> None:
        if tensors:
            with writing(folder):
                save_file(tensors, folder / files[index], {"format": "pt"})
                flush(folder / files[index])

    for first in range(0, len(groups), processes.count):
        own = {}
        for rank, group in enumerate(groups[first : first + processes.count]):
            for name in group:
                tensor = entries[name][1]()
                if rank == processes.rank:
                    own[name] = tensor.cpu().contiguous()
        processes.on_all(partial(write, own, first + processes.rank))
    return {name: file for file, group in zip(files, groups, strict=True) for name in group}


def load_optimizer_state(folder: Path, engine: Engine, saved: Mapping[str, Any]) -> None:
    with opened_tensors(folder) as read:
        for key, entry in saved.items():
            if key == _GROUPS:
                for group, values in zip(engine.optimizer.param_groups, entry, strict=True):
                    group.update(values)
                continue
            owner, _, name = key.rpartition("/")
            parameter = engine.parameters[owner][name]
            if isinstance(entry, int):
                moments = [read(f"{key}/{moment}", parameter) for moment in MOMENTS]
                engine.set_moments(parameter, entry, moments)
                continue
            state = engine.optimizer.state[parameter] = dict(entry["values"])
            for field, is_on_cpu in entry["tensors"].items():
                tensor = read(f"{key}/{field}", None)
                state[field] = tensor if is_on_cpu else engine.placed(tensor, parameter)


def describe_state(engine: Engine, parameter: nn.Parameter) -> Any:
    """The optimiser's state for a parameter, but for its tensors. For AdamW, the step count."""
    if engine.has_adamw:
        return engine.updates(parameter)
    entry: dict[str, Any] = {"values": {}, "tensors": {}}
    for field, value in engine.optimizer.state.get(parameter, {}).items():
        if isinstance(value, int | float | str | None):
            entry["values"][field] = value
        elif type(value) is Tensor or (
            type(value) is type(parameter.data) and value.shape == parameter.shape
        ):
            entry["tensors"][field] = value.device.type == "cpu" and not value.dim()
        else:
            raise PluginError(
                f'The optimiser keeps a {type(value).__name__} as "{field}", which no checkpoint '
                "can hold.\nIt may keep numbers and plain tensors; under fsdp, sharded tensors "
                "must have their parameter's shape."
            )
    return entry if any(entry.values()) else None
