"""Refuses options that are missing, and options or hooks that the others would make idle."""

from collections.abc import Mapping
from typing import Any

import attrs

from graftwork.api.errors import OptionError, PluginError
from graftwork.api.sampler_correction import SamplerCorrection
from graftwork.api.settings import CoreOptions, MemoryOptions, OnlineOptions, SamplingOptions
from graftwork.config.recipe import Recipe
from graftwork.config.resumed import find_beginning
from graftwork.registry.manager import Hooks

_LOCAL_OPTIONS = (
    *("num_processes", "strategy", "precision", "save_dtype", *attrs.fields_dict(MemoryOptions)),
    *("load_in_4bit", "ref_model", "sync_ref_model", "router_aux_loss_coef", "sampler_rows"),
)
"""The options that concern only a model in the run's own processes."""
_BACKEND_HOOKS = {
    "sampler": "graftwork_sampler",
    "buffer": "graftwork_buffer",
    "learner": "graftwork_learner",
    "launcher": "graftwork_launch",
}
_LOADING_OPTIONS = {
    "dtype": "Use precision.",
    "torch_dtype": "Use precision.",
    "device_map": "The device is chosen automatically.",
    "trust_remote_code": "Set it as a top-level option.",
    "quantization_config": "Use load_in_4bit.",
    "proxies": "The Hub client ignores it. Set the environment variable HTTPS_PROXY instead.",
}


def check_sampling(recipe: Recipe, given: Mapping[str, Any]) -> None:
    """An offline algorithm samples only to evaluate, and only if something rewards the samples."""
    settings, algorithm = recipe.settings, recipe.plugins[0].name
    sets = settings.eval_dataset, settings.eval_split, settings.eval_fraction or None
    evaluates = recipe.only_evaluates or any(rows is not None for rows in sets)
    no_rows = not evaluates and "there is no eval_dataset, eval_split or eval_fraction"
    idle: dict[str, Any] = dict.fromkeys(("pass_reward", "pass_threshold"), no_rows)
    idle["eval_on_start"] = settings.eval_on_start and no_rows
    if settings.temperature == 0:
        if recipe.algorithm.online:
            raise OptionError(
                f"temperature must be above 0, since the loss of {algorithm} divides by it.\n"
                "`graftwork evaluate`, without an algorithm, can decode greedily."
            )
        greedy = "temperature 0 is greedy, so there is only one completion"
        idle |= dict.fromkeys(("top_p", "top_k", "min_p"), greedy)
        idle["num_generations"] = settings.num_generations > 1 and greedy
    if not recipe.algorithm.online:
        idle |= dict.fromkeys(attrs.fields_dict(OnlineOptions), f"{algorithm} does not sample")
        if reason := no_rows or (not recipe.generates and "there are no reward_funcs"):
            reason = f"{algorithm} does not sample except to evaluate, and {reason}"
            idle |= dict.fromkeys(attrs.fields_dict(SamplingOptions), reason)
    refuse_unused(idle, given)
    least = recipe.algorithm.min_generations
    least = least(recipe.options) if callable(least) else least
    if settings.num_generations < least:
        raise OptionError(
            f"{algorithm} compares rollouts with each other. "
            f"Set num_generations to {least} or more."
        )
    if isinstance(recipe.options, SamplerCorrection):
        recipe.options.check_sampling(top_k=settings.top_k, top_p=settings.top_p)
        if settings.min_p and recipe.options.sampler_correction != "none":
            raise OptionError(
                "sampler_correction cannot be used with min_p: it would mistake the truncation for "
                "a sampler mismatch.\nRemove one of the two."
            )
    if recipe.generates and not recipe.algorithm.online and settings.learner is not None:
        raise OptionError(
            "An offline run cannot evaluate by generating when a learner plugin holds the model.\n"
            "Remove reward_funcs, and use `graftwork evaluate` on the finished model."
        )


def check_options(
    settings: CoreOptions, given: Mapping[str, Any], has_own_rows: bool, *, online: bool
) -> None:
    for name in ("model", *["dataset"] * (not has_own_rows)):
        if getattr(settings, name) is None:
            raise OptionError(f"{name} is required. Give it as --{name} or in the config.")
    for name in settings.model_init_kwargs.keys() & _LOADING_OPTIONS.keys():
        if name == "proxies" and find_beginning(settings):
            continue  # `check_same` refuses it, unless the run began with it
        raise OptionError(f"model_init_kwargs cannot set {name}. {_LOADING_OPTIONS[name]}")
    if settings.overwrite and settings.resume:
        raise OptionError(
            "overwrite starts the run from scratch and resume continues it. Set only one."
        )
    if settings.overwrite and settings.mode in ("explore", "train"):
        raise OptionError(
            "overwrite cannot be used when the trainer and the explorer are launched separately.\n"
            "Move the folder yourself, or choose another output_dir."
        )
    evaluates = settings.eval_dataset is not None or settings.eval_split is not None
    lora = [name for name in attrs.fields_dict(CoreOptions) if name.startswith("lora_")]
    judging = ("metric_for_best_model", "greater_is_better", "load_best_model_at_end")
    idle = {
        **dict.fromkeys(
            (*lora, "use_dora", "use_rslora"),
            settings.peft_config is not None and "peft_config describes the whole adapter",
        ),
        "peft_config": settings.use_peft is False and settings.peft_config and "use_peft is false",
        **dict.fromkeys(
            ("bnb_4bit_quant_type", "use_bnb_nested_quant"),
            not settings.load_in_4bit and "load_in_4bit is not set",
        ),
        "load_in_4bit": settings.load_in_4bit
        and hasattr(settings.model, "config")
        and "the model is already loaded",
        **{
            name: getattr(settings, name) and not settings.eval_steps and "eval_steps is not set"
            for name in (*judging, "early_stopping_patience")
        },
        **dict.fromkeys(
            ("ref_model_sync_steps", "ref_model_mixup_alpha"),
            not settings.sync_ref_model and "sync_ref_model is not set",
        ),
        "precompute_ref_log_probs": settings.precompute_ref_log_probs
        and (settings.sync_ref_model or (online and (settings.reward_funcs or settings.rollout)))
        and "cached log-probs could not be reused with sync_ref_model or with sampled completions",
        "early_stopping_threshold": not settings.early_stopping_patience
        and "early_stopping_patience is not set",
        **dict.fromkeys(
            ("hub_model_id", "hub_private_repo"),
            "push_to_hub" not in given and "push_to_hub is not set",
        ),
        "warmup_steps": settings.warmup_steps
        and settings.lr_scheduler_type == "constant"
        and "the constant schedule has no warm-up (constant_with_warmup does)",
        "eval_fraction": settings.eval_fraction
        and evaluates
        and "eval_dataset or eval_split already gives the evaluation rows",
        "eval_steps": settings.eval_steps
        and not (evaluates or settings.eval_fraction)
        and "there is no eval_dataset, eval_split or eval_fraction",
        "model_init_kwargs": settings.model_init_kwargs
        and hasattr(settings.model, "config")
        and "the model is already loaded",
        "chat": settings.chat is False and settings.system_prompt and "system_prompt implies chat",
        **dict.fromkeys(
            ("adam_beta1", "adam_beta2", "adam_epsilon"), settings.optim == "sgd" and "optim is sgd"
        ),
        "run_name": settings.run_name
        and not {*settings.report_to} - {"none"}
        and "report_to names no tracker",
        "dataset": has_own_rows and "a plugin supplies the rows",
        "sampler_tolerance": not (settings.sampler or settings.learner) and "sampler is not set",
        "sampler": settings.sampler and settings.learner and "the learner plugin does the sampling",
        "activation_offloading": settings.activation_offloading
        and settings.gradient_checkpointing is False
        and "gradient_checkpointing is false",
        "max_buffered": settings.mode == "sync" and "mode is sync",
        "sync_timeout": settings.mode == "sync"
        and not (settings.buffer or settings.replay_fraction)
        and settings.reward_timeout is not None
        and "mode is sync, there is no buffer, and reward_timeout is set",
        **dict.fromkeys(
            ("replay_priority", "replay_max_uses"),
            not settings.replay_fraction and "replay_fraction is not set",
        ),
        "replay_fraction": settings.replay_fraction
        and settings.replay_fraction * settings.batch_size < 1 - 1e-9
        and "replay_fraction times batch_size is less than one group",
        "launcher": settings.launcher
        and settings.mode in ("explore", "train")
        and f"a launcher starts both the trainer and the explorer, but mode is {settings.mode}",
    }
    refuse_unused(idle, given)
    refuse_unused(
        dict.fromkeys(_LOCAL_OPTIONS, settings.learner and "a learner plugin holds the model"),
        given,
    )


def check_hooks(recipe: Recipe, hooks: Hooks, *, is_trained: bool, needs_reward: bool) -> None:
    """`inspect` lets an algorithm lack its hooks, and a run its reward."""
    name, is_online = recipe.plugins[0].name, recipe.algorithm.online
    embedders = hooks.all("graftwork_embed")
    if is_trained:
        collate = hooks.one("graftwork_collate")
        if not hooks.all("graftwork_loss"):
            raise PluginError(f'The algorithm "{name}" must implement graftwork_loss.')
        if not is_online and "groups" in collate.arguments and "rows" not in collate.arguments:
            raise PluginError(f"{collate} asks for groups. Declare Algorithm(online=True).")
    elif not recipe.has_loss and (losses := hooks.all("graftwork_loss") + embedders):
        raise OptionError(f"{losses[0]} would have no effect without an algorithm. Name one.")
    if embedders and recipe.settings.learner is not None:
        raise OptionError(f"{embedders[0]} would have no effect: a learner plugin holds the model.")
    for plugin in recipe.plugins:
        for kind, hook in _BACKEND_HOOKS.items():
            if plugin.kind == kind and not hasattr(plugin.target, hook):
                raise PluginError(f'The {kind} "{plugin.name}" lacks {hook}.')
            may_have = plugin.kind == kind or (plugin.kind, kind) == ("learner", "sampler")
            if hasattr(plugin.target, hook) and not may_have:
                raise OptionError(f'"{plugin.name}" is a {kind}. Name it as --{kind}.')
    if optimizers := hooks.all("graftwork_optimizer"):
        if recipe.settings.learner is not None:
            raise OptionError(
                f"{optimizers[0]} would have no effect: a learner plugin holds the model."
            )
        if optimizers[0].plugin.kind != "optimizer":
            refuse_unused({"optim": f"{optimizers[0]} supplies the optimiser"}, recipe.given)
    elif any(plugin.kind == "optimizer" for plugin in recipe.plugins):
        raise PluginError(f'The optimizer "{recipe.settings.optim}" lacks graftwork_optimizer.')
    if schedules := hooks.all("graftwork_schedule"):
        idle_names = "lr_scheduler_type", "lr_scheduler_kwargs"
        refuse_unused(
            dict.fromkeys(idle_names, f"{schedules[0]} supplies the schedule"), recipe.given
        )

    rollouts, rewards = hooks.all("graftwork_rollout"), hooks.all("graftwork_reward")
    idle = [] if is_online else hooks.all("graftwork_select") + hooks.all("graftwork_operate")
    if idle := idle + ([] if recipe.generates else rollouts + rewards):
        raise OptionError(f"{idle[0]} would have no effect: {name} does not sample.")
    if not recipe.generates:
        return
    for plugin in recipe.plugins:
        if plugin.kind == "rollout" and not rollouts:
            raise PluginError(f'The rollout "{plugin.name}" lacks graftwork_rollout.')
        if plugin.kind == "learner" and not hooks.all("graftwork_sampler"):
            raise OptionError(f'The learner "{plugin.name}" cannot sample, which {name} needs.')
    if (
        needs_reward
        and recipe.algorithm.needs_reward
        and not (rollouts or rewards or recipe.rewards)
    ):
        raise OptionError(f"{name} needs a reward. Give one as --reward_funcs file.py:function.")


def refuse_unused(idle: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, reason in idle.items():
        if reason and name in given:
            raise OptionError(f"{name} would have no effect: {reason}. Remove it.")
