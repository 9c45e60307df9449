"""Describes a run as a `Job`, and checks that it fits the device and the disk."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

import attrs
import psutil
import torch

from graftwork.api.errors import GraftworkError, ModelError, OptionError
from graftwork.api.settings import BUILT_IN_OPTIMIZERS, CoreOptions, bytes_in
from graftwork.config.recipe import Recipe
from graftwork.data.dataset import Dataset
from graftwork.model import quantised
from graftwork.model.adapters import acts_on_input, is_adapted
from graftwork.model.classifier import Classifier
from graftwork.model.hardware import free_memory
from graftwork.model.heads import Head
from graftwork.model.loading import Loader, is_name
from graftwork.model.run_models import Models, head_for
from graftwork.model.savings import Savings
from graftwork.planning import estimate
from graftwork.planning.estimate import Choices, Job, PlannedModel
from graftwork.planning.plan import (
    USABLE,
    Plan,
    SearchSpace,
    choose,
    gigabytes,
    remedies,
    sampler_memory,
)
from graftwork.planning.sizes import Sizes, empty_model, sizes_of
from graftwork.registry import discovery
from graftwork.run_folder.checkpoints import checkpoints_in

GPU_ROWS = 256
_RECOMPUTING = ("gradient_checkpointing", "activation_offloading", "mlp_tile_tokens")
_LONG_COMPLETION, _LONG_RUN = 128, 20_000
"""The decoding steps, per completion and per run, from which a server is worth suggesting."""
_USUAL_IMAGE = 1024
"""The tokens assumed for an image if the rows have none but a rollout may bring some."""


def _adapter(models: Models) -> Any:
    """The PEFT config that the policy is trained under."""
    model, adaptation = models.settings.model, models.adaptation
    existing = model.active_peft_config if is_adapted(model) else models.loader.adapter(model)
    return None if adaptation.merge else existing or adaptation.config


def _optimizer(recipe: Recipe) -> Any:
    targets = (plugin.target for plugin in recipe.plugins)
    return next((target for target in targets if hasattr(target, "graftwork_optimizer")), None)


def _state_bytes(recipe: Recipe, policy: PlannedModel) -> float:
    usual = BUILT_IN_OPTIMIZERS.get(recipe.settings.optim, 8)
    size: Any = getattr(target := _optimizer(recipe), "state_bytes", usual)
    if callable(size):
        options = next(plugin.options for plugin in recipe.plugins if plugin.target is target)
        size = size(options, policy.embedding_share)
    return float(size)


def _shares_device(recipe: Recipe, device: torch.device, processes: int) -> bool:
    """Whether a plugin's sampler takes turns with the trainer on its devices."""
    settings = recipe.settings
    shares = any(
        plugin.target.shares_device(plugin.options)
        for plugin in recipe.plugins
        if plugin.kind == "sampler" and hasattr(plugin.target, "shares_device")
    )
    if shares and settings.mode == "async" and settings.launcher is None and device.type == "cuda":
        used = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
        if 0 < torch.cuda.device_count() <= used:
            raise OptionError(
                "In async mode the sampler needs a GPU of its own, but the trainer uses them all.\n"
                "Use sync mode, or lower num_processes."
            )
    return shares and settings.mode == "sync"


def _has_explorer(settings: CoreOptions, device: torch.device, processes: int) -> bool:
    """Whether an explorer samples from its own copy of the policy on the trainer's device."""
    if settings.mode != "async" or settings.sampler is not None or settings.launcher is not None:
        return False
    # All ranks must make the same plan, and other machines cannot see the first one's spare GPU.
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", processes)) == processes
    return not (device.type == "cuda" and is_one_machine and torch.cuda.device_count() > processes)


def search_space(recipe: Recipe, models: Models, strategy: str | None) -> SearchSpace:
    """What the plan may choose for this run. `strategy` is the user's, if they set one."""
    settings, adapter = recipe.settings, _adapter(models)
    given = {name: getattr(settings, name) for name in attrs.fields_dict(Savings)}
    given = {name: value for name, value in given.items() if value is not None}
    if settings.activation_offloading:
        given["gradient_checkpointing"] = True
    ruled_out = {"activation_offloading"} if models.device.type in ("cpu", "mps") else set()
    if adapter is not None and acts_on_input(adapter):
        for name in filter(given.get, _RECOMPUTING):
            raise OptionError(
                f"This kind of adapter does not allow {name}. Lower microbatch_tokens."
            )
        ruled_out |= {*_RECOMPUTING}
    obstacle = _why_not_sharded(recipe, models, adapter)
    is_shardable = obstacle is None
    if getattr(_optimizer(recipe), "needs_whole_weights", False):
        obstacle = "The optimiser's state"
    if strategy == "fsdp" and obstacle:
        raise OptionError(f"{obstacle} cannot be sharded. Set strategy to ddp.")
    possible = ["ddp"] if obstacle else ["ddp", "fsdp"]
    # A GPU reads all the weights for each token, so further rows cost it little.
    is_alone = models.device.type == "cuda" and settings.mode == "sync"
    rows = GPU_ROWS if is_alone and "sampler_rows" not in recipe.given else settings.sampler_rows
    # An algorithm's own rollout may sample from its other models, which FSDP does not gather.
    has_rollout = hasattr(recipe.plugins[0].target, "graftwork_rollout")
    return SearchSpace(
        start=Choices(savings=Savings(**given), strategy=strategy, sampler_rows=rows),
        fixed={*given, *ruled_out},
        strategies=[strategy] if strategy else possible,
        ruled_out=ruled_out,
        possible=possible,
        is_shardable=is_shardable,
        avoids_fsdp=has_rollout and len(models.declared) > 1,
    )


def _why_not_sharded(recipe: Recipe, models: Models, adapter: Any) -> str | None:
    source = recipe.settings.model
    config = models.loader.config(source)
    method = "4-bit" if models.adaptation.four_bits else quantised.method(config)
    if method == "4-bit" and adapter is not None and quantised.needs_own_layers(adapter):
        return "4-bit weights under this kind of adapter"
    if method and not is_name(source):
        return "A quantised model that is already loaded"
    is_plain = method in (None, "4-bit") or quantised.dequantising(config)
    return None if is_plain else f"Weights that are quantised with {method}"


def _planned_models(models: Models, rewards: Iterable[Any]) -> list[PlannedModel]:
    settings, adaptation, adapter = models.settings, models.adaptation, _adapter(models)
    planned: list[PlannedModel] = []
    own_sizes: dict[Head, Sizes] = {}
    for name, spec in models.declared.items():
        is_own, head = spec.source is None, head_for(spec)
        loader = models.loader if is_own else Loader({}, settings.trust_remote_code)
        source = settings.model if is_own else spec.source
        if not is_own or head not in own_sizes:
            empty, trains = empty_model(source, loader, head), is_own or spec.trained
            towers = settings.train_towers and trains
            sizes = sizes_of(empty, adapter, has_media=models.has_media, train_towers=towers)
            own_sizes |= {head: sizes} if is_own else {}
        sizes = own_sizes[head] if is_own else sizes
        config = loader.config(source)
        method = quantised.method(config)
        if (is_own and adaptation.merge) or (method == "fp8" and models.precision == "fp32"):
            sizes = attrs.evolve(sizes, itemsize=4)
        four_bits = adaptation.four_bits if is_own else loader.origin(source).four_bits
        model = PlannedModel(
            sizes=sizes,
            is_trained=spec.trained,
            is_adapted=adapter is not None and (is_own or spec.trained),
            bits=quantised.stored_bits(config)
            or (4 if four_bits and not adaptation.merge else None),
            shares_base=is_own and name != "policy",
            follows=name == "reference" and settings.sync_ref_model,
        )
        planned.append(model)
    for reward in (reward for reward in rewards if isinstance(reward, Classifier)):
        empty = empty_model(reward._source, reward._loader, Head(reward.num_labels))
        sizes = sizes_of(empty, None, has_media=models.has_media)
        planned.append(PlannedModel(sizes=sizes, is_whole=True))
    return planned


def describe_job(
    recipe: Recipe,
    models: Models,
    rewards: Iterable[Any],
    datasets: Mapping[str, Dataset | None],
    processes: int,
) -> Job:
    """Assumes that each rollout is one turn of `max_completion_length` tokens."""
    settings, is_online = recipe.settings, recipe.algorithm.online
    held_out = datasets.get("eval_tasks") or datasets["eval_dataset"]
    is_sync = settings.mode == "sync"
    has_explorer = _has_explorer(settings, models.device, processes)
    # Reward models are loaded by each process that samples.
    planned = _planned_models(models, [*rewards] * (bool(is_sync or held_out) + has_explorer))
    if planned[0].bits and not planned[0].is_adapted and not models.adaptation.merge:
        raise ModelError("The weights of the policy are quantised. Set use_peft to train it.")
    method = quantised.method(models.loader.config(settings.model))
    if settings.load_in_4bit and method not in (None, "4-bit") and recipe.defaults_version > 1:
        raise OptionError(
            f"load_in_4bit would have no effect: the model is quantised with {method}. Remove it."
        )
    trained_on = (rows for name, rows in datasets.items() if not name.startswith("eval_"))
    longest = max(rows.most_tokens for rows in trained_on if rows)
    prompts = datasets["dataset"] if is_online else datasets.get("eval_tasks")
    sampled = (prompts.most_tokens if prompts else longest) + settings.max_completion_length
    sampled = min(sampled, models.encoder.max_length or sampled)
    rows = min(settings.batch_size, len(datasets["dataset"] or ()))
    per_round = rows * settings.steps_per_generation * settings.num_generations * is_online
    completions = per_round if is_sync else 0
    rounds = ceil(recipe.schedule.max_lag / recipe.schedule.round_steps) + 1 if has_explorer else 0
    if recipe.generates and held_out:
        completions = max(completions, len(held_out) * settings.num_generations)
    shares = _shares_device(recipe, models.device, processes)
    samples_here = shares or (settings.sampler is None and settings.mode != "train")
    image = max(rows.largest_image for rows in datasets.values() if rows)
    return Job(
        models=tuple(planned),
        precision=models.precision,
        on_cpu=models.device.type == "cpu",
        processes=processes,
        state_bytes=_state_bytes(recipe, planned[0]),
        state_is_paged=getattr(_optimizer(recipe), "state_is_paged", False),
        longest=max(longest, sampled * is_online),
        step_tokens=rows * (sampled * settings.num_generations if is_online else longest),
        completions=completions if samples_here else 0,
        shares_device=shares,
        explorer_completions=per_round * rounds,
        explorer_rows=settings.sampler_rows if has_explorer else 0,
        sampled_tokens=sampled,
        prompt_tokens=prompts.most_tokens if prompts else longest,
        completion_tokens=settings.max_completion_length,
        group_size=settings.num_generations,
        image_tokens=image or min(_USUAL_IMAGE, sampled),
        is_online=is_online,
        merges=models.adaptation.merge,
        may_quantise=method is None and is_name(settings.model),
    )


def device_memory(settings: CoreOptions, device: torch.device, processes: int) -> int:
    if settings.device_memory is not None:
        return bytes_in(settings.device_memory)
    if device.type == "cpu":
        return int(psutil.virtual_memory().total) // int(
            os.environ.get("LOCAL_WORLD_SIZE", processes)
        )
    if _has_explorer(settings, device, processes) and device.type != "mps":  # the job counts it
        return torch.accelerator.get_memory_info(device)[1]
    return free_memory(device) + torch.accelerator.memory_allocated(device)


def _disk_bytes(job: Job, settings: CoreOptions, steps: int, saved: Collection[int]) -> int:
    """The bytes that the run has yet to write. `saved` are the steps that have checkpoints."""
    every, limit = settings.save_steps, settings.save_total_limit
    count = max(steps // every - max(saved, default=0) // every, 0) if every else 0
    if limit is not None:  # the oldest goes only when a newer one is complete
        count = min(count, max(limit + 1 - len(saved), 1))
    if settings.early_stopping_patience:  # it may never come to the others
        count = min(count, 1)
    versions = 2 if settings.sampler is not None or settings.mode != "sync" else 0
    published = versions * estimate.model_bytes(job, job.precision if settings.sampler else "fp32")
    model = estimate.model_bytes(job, settings.save_dtype)
    return count * estimate.checkpoint_bytes(job) + model + published


def _disk_problem(folder: Path, needed: int, checkpoint: int) -> str | None:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if needed <= usage.free or not usage.total:  # a mounted bucket may report no size
        return None
    return (
        f"The run writes about {gigabytes(needed)}, and the disk of {folder} has "
        f"{gigabytes(usage.free)} free.\nA checkpoint takes {gigabytes(checkpoint)}. Keep "
        "fewer with save_total_limit or save_steps, or choose another output_dir."
    )


def _device_problem(job: Job, space: SearchSpace, parts: estimate.Parts, memory: int) -> str | None:
    if parts.total() <= memory:
        return None
    largest = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.most_common(3))
    changes = remedies(job, space, memory)
    advice = f"It would fit with {', or '.join(changes)}." if changes else "Use a smaller model."
    return (
        f"The run needs about {gigabytes(parts.total())} on each device ({largest}), and does not "
        f"fit in {gigabytes(memory)}.\n{advice} To try it anyway, with every memory optimisation "
        f"on, set device_memory to {ceil(parts.total() / 100000000.0) / 10}GB."
    )


def _sampler_advice(
    job: Job, space: SearchSpace, settings: CoreOptions, memory: int, steps: int
) -> Iterator[str]:
    """Suggest a server if sampling dominates the run and a second copy of the policy fits."""
    tokens, rounds = settings.max_completion_length, steps / settings.steps_per_generation
    is_long = tokens >= _LONG_COMPLETION and tokens * rounds / settings.num_iterations >= _LONG_RUN
    is_plain = not (job.models[0].bits or settings.use_dora or settings.lora_modules_to_save)
    is_usual = job.is_online and settings.mode == "sync" and settings.sampler is None
    if job.on_cpu or not (is_long and is_plain and is_usual):
        return
    shared = attrs.evolve(job, shares_device=True)
    if estimate.device(shared, choose(shared, space, memory)).total() > USABLE * memory:
        return
    for name in (plugin.name for plugin in discovery.plugins() if plugin.kind == "sampler"):
        with suppress(GraftworkError):
            if hasattr(discovery.load("sampler", name)[0], "shares_device"):
                yield (
                    f"Sampling up to {tokens:,} tokens is likely to take most of each step. Try "
                    f"`--sampler {name}`: it fits beside the trainer on each device."
                )


def make_plan(
    job: Job,
    free: SearchSpace,
    settings: CoreOptions,
    device: torch.device,
    memory: int,
    steps: int,
) -> tuple[Plan, Choices]:
    if not any(model.sizes.dense_mlp for model in job.models):
        free = attrs.evolve(free, fixed={*free.fixed, "mlp_tile_tokens"})
    choices, checkpoint = choose(job, free, memory), estimate.checkpoint_bytes(job)
    if job.shares_device:
        rows = max(choices.sampler_rows, settings.sampler_rows)  # the rest queue for its cache
        choices = attrs.evolve(choices, sampler_rows=rows)
        choices = attrs.evolve(choices, sampler_memory=sampler_memory(job, choices, memory))
    parts = estimate.device(job, choices)
    folder = Path(settings.output_dir).expanduser().absolute() if settings.output_dir else None
    disk = _disk_bytes(job, settings, steps, checkpoints_in(folder) if folder else ())
    problems = (
        _device_problem(job, free, parts, memory),
        folder and _disk_problem(folder, disk, checkpoint),
    )
    rows = min(choices.sampler_rows, ceil(job.completions / job.processes))
    options = {
        **attrs.asdict(choices.savings),
        "strategy": choices.strategy,
        "sampler_rows": rows or None,
    }
    plan = Plan(
        device=device.type,
        precision=job.precision,
        device_memory=memory,
        device_bytes=parts.total(),
        device_parts=dict(parts.most_common()),
        host_bytes=estimate.host_bytes(job, choices),
        disk_bytes=disk,
        checkpoint_bytes=checkpoint,
        choices=options,
        problems=[problem for problem in problems if problem],
        advice=list(_sampler_advice(job, free, settings, memory, steps)),
    )
    return plan, choices
