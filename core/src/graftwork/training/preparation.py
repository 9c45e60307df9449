"""Checks a run's options, reads its data and plans its memory, before any weights are loaded."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import attrs
import torch

from graftwork.api.errors import DataError, ModelError, OptionError
from graftwork.api.settings import CoreOptions
from graftwork.config.recipe import Recipe
from graftwork.config.rules import check_hooks
from graftwork.data.dataset import Dataset
from graftwork.data.encoder import Encoder
from graftwork.inputs.datasets import Inputs
from graftwork.inputs.encoder import make_encoder
from graftwork.learner.lr_schedule import named_schedule
from graftwork.learner.remote import check_remote
from graftwork.learner.strategy import named_strategy
from graftwork.model.adaptation import plan_adaptation
from graftwork.model.hardware import choose_device, choose_precision
from graftwork.model.loading import Loader
from graftwork.model.processor import processor_packages
from graftwork.model.run_models import (
    Models,
    declared_models,
)
from graftwork.model.savings import Savings
from graftwork.online.explorer import SingleTurn
from graftwork.online.pass_mark import PassMark
from graftwork.online.reward_funcs import RewardFuncs
from graftwork.planning.estimate import Choices
from graftwork.planning.job import describe_job, device_memory, make_plan, search_space
from graftwork.planning.plan import Plan
from graftwork.processes.group import Processes, launched
from graftwork.registry.discovery import lifecycle_notices
from graftwork.registry.manager import Hooks, Plugin, RunArguments, builtin_plugins
from graftwork.run_folder.chat_form import record_form
from graftwork.run_folder.manifest import verify_model
from graftwork.run_folder.record import describe_run
from graftwork.terminal.messages import Notices
from graftwork.training.collator import OneExamplePerRow
from graftwork.training.events import Callbacks, send_check
from graftwork.training.step_source import total_steps

Role = Literal["train", "explore", "inspect", "plan", "sample"]


@attrs.frozen(kw_only=True)
class PreparedRun:
    """What is known of a run before any weights are loaded."""

    recipe: Recipe
    processes: Processes
    hooks: Hooks
    callbacks: Callbacks
    notices: Notices
    encoder: Encoder
    models: Models
    """Which ones, and how to load them."""
    choices: Choices
    locked_memory_options: Collection[str]
    """Those that may not change when memory runs out, because of the user or the adapter."""
    plan: Plan | None
    """Only for a model that is trained here."""
    inputs: Inputs
    dataset: Dataset
    held_out: Dataset | None
    extra_datasets: Mapping[str, Dataset]
    advice: list[str]
    pass_mark: PassMark
    record: Mapping[str, Any]
    """What run.json will say of all this."""

    @property
    def settings(self) -> CoreOptions:
        return self.recipe.settings

    @property
    def device(self) -> torch.device:
        return self.models.device

    def notify(self, notice: str) -> None:
        self.notices.add(notice)


def prepare(recipe: Recipe, processes: Processes, role: Role = "train") -> PreparedRun:
    """The cheapest checks come first. To inspect, the algorithm may lack its hooks, and the model
    its config."""
    settings, notices, is_explorer = recipe.settings, Notices(), role == "explore"
    rewards, hooks = _plugins(recipe, notices, needs_hooks=role not in ("inspect", "sample"))
    callbacks = Callbacks(() if is_explorer else settings.callbacks)
    if not is_explorer:
        send_check(hooks, Path(settings.output_dir or ""))

    ranks = max(settings.num_processes or 1, launched())
    strategy = None if is_explorer else named_strategy(settings.strategy, ranks)
    device, precision = _hardware(
        recipe, launched() if is_explorer else processes.count, strategy, role
    )
    if role in ("train", "sample"):
        for source in (settings.model, settings.ref_model):
            verify_model(source, processes)

    loader, config = Loader(settings.model_init_kwargs, settings.trust_remote_code), None
    with suppress(ModelError) if role == "inspect" else nullcontext():
        config = loader.config(settings.model)
    adaptation = plan_adaptation(recipe, loader)
    if adaptation.config is not None:
        recipe = recipe.under_adapter()
        settings = recipe.settings
    encoder, new_ids = make_encoder(recipe, loader, config, notices.add)
    reward_models = rewards.models(encoder.tokenizer) if recipe.algorithm.online else []
    declared = declared_models(recipe, reward_models)
    if settings.learner is not None:
        check_remote(declared, settings.model, loader, new_ids, ranks)
    hooks.shared.settings = recipe.hook_settings(is_explorer=is_explorer)
    hooks.shared.encoder = encoder
    hooks.shared.reward_weights = MappingProxyType(recipe.reward_weights(rewards.functions))

    inputs = Inputs(recipe, encoder, hooks)
    dataset, held_out, extra_datasets = _load_on_all_ranks(inputs, processes)
    advice = inputs.review()
    record_form(encoder, inputs.all_reports)
    if not recipe.only_evaluates:
        named_schedule(settings, total_steps(settings, dataset))  # which refuses its arguments
    pass_mark = _check_rewards(recipe, hooks, rewards, dataset, inputs.tasks)
    datasets = {"dataset": dataset, "eval_dataset": held_out, **extra_datasets}
    if "eval_tasks" in inputs.reports:
        datasets["eval_tasks"] = inputs.tasks

    models = Models(
        declared, settings, adaptation, loader, encoder, new_ids, device, precision, dataset
    )
    models.has_media = _has_media(recipe, hooks, encoder, [*datasets.values()])
    packages = rewards.packages | (processor_packages() if models.has_media else {})
    choices, plan = Choices(savings=Savings(), strategy=None, sampler_rows=1), None
    locked: Collection[str] = ()
    if config is not None:
        free = search_space(recipe, models, strategy)
        choices, locked = free.start, {*free.fixed} - {"microbatch_tokens"}
    if role in ("train", "plan") and settings.learner is None and not recipe.only_evaluates:
        job = describe_job(recipe, models, rewards.functions.values(), datasets, ranks)
        memory = min(processes.gather(device_memory(settings, device, ranks)))
        steps = total_steps(settings, dataset)
        plan, choices = make_plan(job, free, settings, device, memory, steps)
        if job.shares_device:
            rows = max(plan.choices["sampler_rows"] or 0, settings.sampler_rows)
            hooks.shared.settings = attrs.evolve(hooks.shared.settings, sampler_rows=rows)
    models.shards = processes if choices.strategy == "fsdp" else None

    return PreparedRun(
        recipe=recipe,
        processes=processes,
        hooks=hooks,
        callbacks=callbacks,
        notices=notices,
        encoder=encoder,
        models=models,
        choices=choices,
        locked_memory_options=locked,
        plan=plan,
        inputs=inputs,
        dataset=dataset,
        held_out=held_out,
        extra_datasets=extra_datasets,
        advice=advice,
        pass_mark=pass_mark,
        record=describe_run(recipe, packages, datasets),
    )


def _plugins(recipe: Recipe, notices: Notices, *, needs_hooks: bool) -> tuple[RewardFuncs, Hooks]:
    """The run's rewards and plugins, with the core's defaults for the hooks that they lack."""
    used = ((p.kind, p.name, p.packages) for p in (*recipe.plugins, *recipe.rewards))
    for notice in lifecycle_notices(used):
        notices.add(notice)
    rewards = RewardFuncs(recipe.rewards, recipe.settings.trust_remote_code, recipe.source_rewards)
    algorithm, *addons = recipe.plugins
    has_hooks = needs_hooks or any(name.startswith("graftwork_") for name in dir(algorithm.target))
    is_trained = recipe.has_loss and has_hooks
    hooks = Hooks(
        [*builtin_plugins(), *([algorithm] if is_trained else []), *addons],
        RunArguments(recipe.hook_settings(), notices.add),
    )
    if is_trained and not recipe.algorithm.online and not hooks.all("graftwork_collate"):
        hooks.add(Plugin("default collate", OneExamplePerRow()))
    check_hooks(recipe, hooks, is_trained=is_trained, needs_reward=needs_hooks)
    if recipe.generates:
        hooks.add(Plugin("reward_funcs", rewards))
        if not hooks.all("graftwork_rollout"):
            hooks.add(Plugin("single turn", SingleTurn()))
        hooks.one("graftwork_rollout")  # which refuses two
    return rewards, hooks


def _has_default_rollout(hooks: Hooks) -> bool:
    return any(isinstance(plugin.target, SingleTurn) for plugin in hooks.plugins)


def _load_on_all_ranks(
    inputs: Inputs, processes: Processes
) -> tuple[Dataset, Dataset | None, dict[str, Dataset]]:
    """A machine that has the tokens cached may wait for another far longer than ddp_timeout."""
    loaded = []
    processes.channel(timeout=7 * 24 * 3600).on_all(lambda: loaded.append(inputs.load()))
    return loaded[0]


def _check_rewards(
    recipe: Recipe, hooks: Hooks, rewards: RewardFuncs, dataset: Dataset, held_out: Dataset | None
) -> PassMark:
    """Refuses rewards that need columns which the rows lack. Gives what counts as a pass."""
    pass_mark = PassMark.of(recipe.settings, rewards, held_out.by_source() if held_out else ())
    if _has_default_rollout(hooks):  # any other may bring further arguments for the rewards
        is_alone = len(hooks.all("graftwork_reward")) == 1
        if recipe.algorithm.online and not recipe.only_evaluates:
            rewards.check(dataset, False, is_alone=is_alone)
        if held_out:
            rewards.check(held_out, True, is_alone=is_alone)
        if is_alone:
            pass_mark.check(rewards.functions)
    return pass_mark


def _has_media(
    recipe: Recipe, hooks: Hooks, encoder: Encoder, datasets: list[Dataset | None]
) -> bool:
    """Another rollout than the default may bring images to rows that have none."""
    has_media = any(dataset.largest_image for dataset in datasets if dataset)
    if not has_media and recipe.generates and not _has_default_rollout(hooks):
        with suppress(ModelError, DataError):  # then an image is refused when it comes
            has_media = bool(encoder._media.required().marker)
    for name in ("train_towers", "fetch_images", "processor", "processor_kwargs"):
        if getattr(recipe.settings, name) and not has_media and encoder.processor is None:
            raise OptionError(f"{name} would have no effect: the run reads no images. Remove it.")
    if recipe.settings.train_towers and not has_media:
        raise OptionError("train_towers would have no effect: no row has an image. Remove it.")
    return has_media


def _hardware(
    recipe: Recipe, processes: int, strategy: str | None, role: Role
) -> tuple[torch.device, str]:
    """A plan for a given `device_memory` is for a GPU with bf16, if this machine has none."""
    settings, device = recipe.settings, choose_device(processes)
    if strategy == "deepspeed" and settings.precision == "fp16":
        raise OptionError("DeepSpeed is not run in fp16. Set strategy to fsdp.")
    if role == "plan" and settings.device_memory is not None and device.type == "cpu":
        return torch.device("cuda"), "bf16" if settings.precision == "auto" else settings.precision
    allows_fp16 = strategy != "deepspeed" and recipe.defaults_version > 1
    return device, choose_precision(settings.precision, device, allows_fp16=allows_fp16)
