"""All of a run's wiring. Training, exploring, `evaluate` and `inspect` call these functions.

`prepare` checks the options and reads the data, without loading weights. The `build_` functions
make the parts from what it found, and hand each only what it needs.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import attrs
import torch
from transformers import GenerationConfig, set_seed

from graftwork.api.backends import Buffer
from graftwork.api.errors import DataError, ModelError, OptionError, PluginError
from graftwork.api.hookspecs import Score
from graftwork.api.media import media_in
from graftwork.api.settings import CoreOptions
from graftwork.config.recipe import Recipe
from graftwork.config.rules import check_hooks
from graftwork.data.dataset import Dataset
from graftwork.data.encoder import Encoder
from graftwork.inputs.datasets import Inputs
from graftwork.inputs.encoder import make_encoder
from graftwork.learner.engine import Engine
from graftwork.learner.local import LocalLearner
from graftwork.learner.lr_schedule import make_schedule, named_schedule
from graftwork.learner.optimizer import Optimizer
from graftwork.learner.protocol import Learner
from graftwork.learner.remote import RemoteLearner, check_remote
from graftwork.learner.strategy import add_embedders, make_engine, named_strategy
from graftwork.model import varlen
from graftwork.model.adaptation import plan_adaptation
from graftwork.model.copies import fingerprint
from graftwork.model.hardware import choose_device, choose_precision
from graftwork.model.loading import Loader
from graftwork.model.probe import overflows
from graftwork.model.processor import processor_packages
from graftwork.model.run_models import (
    Models,
    changing_weights,
    declared_models,
    router_coefficient,
    uses_dropout,
)
from graftwork.model.saving import Saver, teach_stop_ids
from graftwork.model.savings import Savings
from graftwork.model.scorer import Scorer
from graftwork.online.collector import GroupCollector
from graftwork.online.explorer import Explorer, SingleTurn
from graftwork.online.generation_eval import GenerationEval
from graftwork.online.groups import BufferedGroups, ExplorerGroups, GroupSource, InProcessExplorer
from graftwork.online.missing import RewardLog
from graftwork.online.pass_mark import PassMark
from graftwork.online.reward_funcs import RewardFuncs
from graftwork.online.tasks import Tasks
from graftwork.online.weight_sync import WEIGHTS, PublishedWeights, Publisher, SharedWeights
from graftwork.online.worker import ExplorerWorker
from graftwork.planning.estimate import Choices
from graftwork.planning.job import describe_job, device_memory, freedom, make_plan
from graftwork.planning.plan import Plan
from graftwork.processes import signals
from graftwork.processes.event_loop import event_loop
from graftwork.processes.group import Processes, launched
from graftwork.registry.discovery import lifecycle_notices
from graftwork.registry.manager import Hooks, Plugin, builtin_plugins
from graftwork.run_folder.chat_form import record_form, stamp_form
from graftwork.run_folder.folder import Folder, output_path
from graftwork.run_folder.manifest import verify_model
from graftwork.run_folder.record import describe_run, identity, refuse
from graftwork.sampling.samplers import ModelSampler, PluginSampler, Sampler
from graftwork.terminal.messages import Notices, say
from graftwork.terminal.notebook import off_any_loop
from graftwork.training.checkpointer import Checkpointer, Stateful
from graftwork.training.collator import Collator, OneExamplePerRow
from graftwork.training.events import Callbacks, Events, send_check
from graftwork.training.finite_gradient import FiniteGradients
from graftwork.training.loop import Loop, Progress
from graftwork.training.objective import Objective
from graftwork.training.reference_cache import make_cache
from graftwork.training.step_source import RolloutSource, RowSource, StepSource, total_steps
from graftwork.training.validation import Best, Validator


@attrs.frozen(kw_only=True)
class Prepared:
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
    fixed: Collection[str]
    """The savings that the user or the adapter rules out."""
    plan: Plan | None
    """Only for a model that is trained here."""
    inputs: Inputs
    dataset: Dataset
    held_out: Dataset | None
    further: Mapping[str, Dataset]
    """The algorithm's other datasets."""
    advice: list[str]
    pass_mark: PassMark
    reward_weights: Mapping[str, float]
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


def prepare(
    recipe: Recipe,
    processes: Processes,
    role: Literal["train", "explore", "inspect", "plan", "sample"] = "train",
) -> Prepared:
    """Cheapest checks first. An inspection does without the algorithm's hooks and the config."""
    settings, notices, is_explorer = recipe.settings, Notices(), role == "explore"
    used = ((p.kind, p.name, p.packages) for p in (*recipe.plugins, *recipe.rewards))
    for notice in lifecycle_notices(used):
        notices.add(notice)
    rewards = RewardFuncs(recipe.rewards, settings.trust_remote_code, recipe.source_rewards)
    hooks = _hooks(recipe, rewards, is_whole=role not in ("inspect", "sample"))
    callbacks = Callbacks(() if is_explorer else settings.callbacks)
    hooks.shared.update(settings=recipe.hook_settings(), notify=notices.add, encoder=None)
    if not is_explorer:
        send_check(hooks, Path(settings.output_dir or ""))
    count = max(settings.num_processes or 1, launched())
    strategy = None if is_explorer else named_strategy(settings.strategy, count)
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
        check_remote(declared, settings.model, loader, new_ids, count)

    weights = MappingProxyType(recipe.reward_weights(rewards.functions))
    facts = recipe.hook_settings(is_explorer=is_explorer)
    hooks.shared.update(settings=facts, encoder=encoder, reward_weights=weights)
    inputs = Inputs(recipe, encoder, hooks)
    # A machine that has the tokens cached may wait for another for far longer than ddp_timeout.
    loaded, patient = [], processes.channel(timeout=7 * 24 * 3600)
    patient.together(lambda: loaded.append(inputs.load()))
    dataset, held_out, further = loaded[0]
    advice = inputs.review()
    record_form(encoder, inputs.all_reports)
    if not recipe.only_evaluates:
        named_schedule(settings, total_steps(settings, dataset))  # which refuses its arguments

    pass_mark = PassMark.of(settings, rewards, inputs.tasks.by_source() if inputs.tasks else ())
    # Any other rollout may bring further arguments for the reward functions.
    if any(isinstance(plugin.target, SingleTurn) for plugin in hooks.plugins):
        is_alone = len(hooks.all("graftwork_reward")) == 1
        is_trained = recipe.algorithm.online and not recipe.only_evaluates
        for rows, is_held_out in ((dataset if is_trained else None, False), (inputs.tasks, True)):
            if rows:
                rewards.check(rows, is_held_out, is_alone=is_alone)
        if is_alone:
            pass_mark.check(rewards.functions)
    datasets = {"dataset": dataset, "eval_dataset": held_out, **further}
    if "eval_tasks" in inputs.reports:
        datasets["eval_tasks"] = inputs.tasks

    models = Models(
        declared, settings, adaptation, loader, encoder, new_ids, device, precision, dataset
    )
    models.has_media = _has_media(recipe, hooks, encoder, [*datasets.values()])
    packages = rewards.packages | (processor_packages() if models.has_media else {})
    choices, plan = Choices(savings=Savings(), strategy=None, sampler_rows=1), None
    fixed: Collection[str] = ()
    if config is not None:
        free = freedom(recipe, models, strategy)
        choices, fixed = free.start, {*free.fixed} - {"microbatch_tokens"}
    if role in ("train", "plan") and settings.learner is None and not recipe.only_evaluates:
        job = describe_job(recipe, models, rewards.functions.values(), datasets, count)
        memory = min(processes.gather(device_memory(settings, device, count)))
        plan, choices = make_plan(
            job, free, settings, device, memory, total_steps(settings, dataset)
        )
        if job.shares_device:
            rows_at_once = max(plan.choices["sampler_rows"] or 0, settings.sampler_rows)
            hooks.shared.update(settings=attrs.evolve(facts, sampler_rows=rows_at_once))
    models.shards = processes if choices.strategy == "fsdp" else None
    return Prepared(
        recipe=recipe,
        processes=processes,
        hooks=hooks,
        callbacks=callbacks,
        notices=notices,
        encoder=encoder,
        models=models,
        choices=choices,
        fixed=fixed,
        plan=plan,
        inputs=inputs,
        dataset=dataset,
        held_out=held_out,
        further=further,
        advice=advice,
        pass_mark=pass_mark,
        reward_weights=weights,
        record=describe_run(recipe, packages, datasets),
    )


def _has_media(
    recipe: Recipe, hooks: Hooks, encoder: Encoder, datasets: list[Dataset | None]
) -> bool:
    """Another rollout than the default may bring images to rows that have none."""
    has_media = any(dataset.largest_image for dataset in datasets if dataset)
    is_default = any(isinstance(plugin.target, SingleTurn) for plugin in hooks.plugins)
    if not has_media and recipe.generates and not is_default:
        with suppress(ModelError, DataError):  # then an image is refused when it comes
            has_media = bool(encoder._media.required().marker)
    for name in ("train_towers", "fetch_images", "processor", "processor_kwargs"):
        if getattr(recipe.settings, name) and not has_media and encoder.processor is None:
            raise OptionError(f"{name} would have no effect: the run reads no images. Remove it.")
    if recipe.settings.train_towers and not has_media:
        raise OptionError("train_towers would have no effect: no row has an image. Remove it.")
    return has_media


def _hardware(
    recipe: Recipe, processes: int, strategy: str | None, role: str
) -> tuple[torch.device, str]:
    """A plan for a given `device_memory` is for a GPU with bf16, if this machine has none."""
    settings, device = recipe.settings, choose_device(processes)
    if strategy == "deepspeed" and settings.precision == "fp16":
        raise OptionError("DeepSpeed is not run in fp16. Set strategy to fsdp.")
    if role == "plan" and settings.device_memory is not None and device.type == "cpu":
        return torch.device("cuda"), "bf16" if settings.precision == "auto" else settings.precision
    allows_fp16 = strategy != "deepspeed" and recipe.defaults_version > 1
    return device, choose_precision(settings.precision, device, allows_fp16=allows_fp16)


def _hooks(recipe: Recipe, rewards: RewardFuncs, *, is_whole: bool) -> Hooks:
    """The run's plugins, and the core's defaults for what they leave open."""
    algorithm, *addons = recipe.plugins
    has_hooks = is_whole or any(name.startswith("graftwork_") for name in dir(algorithm.target))
    is_trained = recipe.has_loss and has_hooks
    hooks = Hooks([*builtin_plugins(), *([algorithm] if is_trained else []), *addons])
    if is_trained and not recipe.algorithm.online and not hooks.all("graftwork_collate"):
        hooks.add(Plugin("default collate", OneExamplePerRow()))
    check_hooks(recipe, hooks, is_trained=is_trained, needs_reward=is_whole)
    if recipe.generates:
        hooks.add(Plugin("reward_funcs", rewards))
        if not hooks.all("graftwork_rollout"):
            hooks.add(Plugin("single turn", SingleTurn()))
        hooks.one("graftwork_rollout")  # which refuses two
    return hooks


def start_plugins(
    run: Prepared, score: Score, stack: ExitStack, *, only_exploring: bool = False
) -> None:
    """Calls `graftwork_setup` now, and `graftwork_teardown` when the stack closes."""
    hooks = run.hooks
    exploring = hooks.plugins_with("graftwork_rollout", "graftwork_reward")
    taking_part = exploring + hooks.plugins_with("graftwork_select")
    started = taking_part if only_exploring else hooks.plugins
    for provider in hooks.all("graftwork_teardown"):
        if provider.plugin in started:
            stack.callback(provider)
    for provider in hooks.all("graftwork_setup"):
        if provider.plugin in started:
            # In an offline run, a plugin that only generates or rewards sees only held-out tasks.
            has_loss = provider.plugin in hooks.plugins_with("graftwork_loss")
            evaluates = provider.plugin in exploring and not has_loss
            is_offline = not run.recipe.algorithm.online
            rows = run.inputs.tasks if evaluates and is_offline else run.dataset
            provider(rows=rows, score=score)


def load_models(run: Prepared, folder: Folder) -> dict[str, Any]:
    """As they were before the first step. Refuses others than the folder's run started from."""
    set_seed(run.settings.seed)
    loaded = run.models.load(run.notify)
    if not run.processes.agree([fingerprint(model) for model in loaded.values()]):
        raise ModelError("The processes have different weights. Give them all the same model.")
    for name, start in run.models.starts.items():
        if folder.record.get("models", {}).get(name, start) != start:
            reason = f"the model that the {name} starts from now has different weights"
            refuse(folder.path, [reason])
    return loaded


def build_learner(
    run: Prepared, folder: Folder, checkpoint: Path | None, stack: ExitStack
) -> Learner:
    settings, models = run.settings, run.models
    if settings.learner is not None:
        service = run.hooks.one("graftwork_learner")(adapter=models.adaptation.config)
        stack.enter_context(closing(service))
        config = models.loader.config(settings.model)
        generation = models.loader.generation(settings.model)
        generation = generation or GenerationConfig.from_model_config(config)
        teach_stop_ids(generation, run.encoder._taught_stop_ids)
        saver = Saver.prepare(None, run.encoder.tokenizer, settings.model, models.loader)
        size, rate = config.get_text_config().vocab_size, settings.learning_rate
        return RemoteLearner(service, models.declared, size, rate, saver, generation)

    loaded = load_models(run, folder)
    policy, changing = loaded["policy"], changing_weights(loaded, settings)
    if not checkpoint and folder.record.get("model_fingerprint") not in (None, models.given):
        refuse(
            folder.path,
            ["it has no checkpoint, and the model's weights have changed since it started"],
        )
    teach_stop_ids(getattr(policy, "generation_config", None), run.encoder._taught_stop_ids)
    stamp_form(policy, run.encoder, run.inputs.all_reports, settings, run.recipe.options)
    saver_here = run.processes.made_on_main(
        lambda: Saver.prepare(
            policy,
            run.encoder.tokenizer,
            settings.model,
            models.loader,
            run.encoder.processor,
        )
    )
    engine = build_engine(run, models, loaded, changing, run.choices.strategy)
    compares = run.recipe.algorithm.online or len(loaded) > 1
    return LocalLearner(
        engine,
        settings,
        build_model_sampler(run, engine) if run.recipe.generates else None,
        router_coefficient(settings, engine.policy),
        optimizer=Optimizer(engine, run.hooks, models.declared, settings),
        saver=saver_here,
        changing=changing,
        uses_dropout=uses_dropout(engine.policy, compares, run.notify),
        size=models.describe_size(),
        fixed=run.fixed,
    )


def build_frozen_learner(
    run: Prepared, models: Models, loaded: Mapping[str, Any], restored: Mapping[str, list[str]]
) -> LocalLearner:
    """One that only scores and samples. `restored` are the weights that it will load."""
    # The other strategies divide only gradients and optimiser state.
    engine = build_engine(run, models, loaded, restored, "fsdp" if models.shards else None)
    sampler = build_model_sampler(run, engine) if run.inputs.tasks else None
    return LocalLearner(
        engine, run.settings, sampler, router_coefficient(run.settings, engine.policy)
    )


def build_engine(
    run: Prepared,
    models: Models,
    loaded: Mapping[str, Any],
    changing: Mapping[str, list[str]],
    strategy: str | None,
) -> Engine:
    make_scorer = partial(
        Scorer,
        precision=models.precision,
        # An offline run's temperature is for its samples, and must not reach its loss.
        temperature=run.settings.temperature if run.recipe.algorithm.online else 1.0,
        savings=run.choices.savings,
        processes=run.processes,
    )
    engine = make_engine(strategy, loaded, changing, models, make_scorer)
    for network in (*engine.scorer.networks.values(), engine.policy):
        network.notify = run.notify
        name = type(network.model).__name__.removeprefix("FSDP")
        if network.casts.whole_layers:
            run.notify(f"{name} reads its weights directly, so they are cast a layer at a time.")
        if reason := network.plain_reason:
            run.notify(f"{name} runs without prefix sharing, because {reason}.")
    if models.has_media:
        try:
            add_embedders(engine, run.encoder._media.required(), models, changing)
        except (ModelError, DataError) as error:
            if run.settings.train_towers or any(r.image_rows for r in run.inputs.all_reports):
                raise
            run.notify(f"The run takes only text. {str(error).splitlines()[0]}")
            run.encoder._media.processor = None
            for network in engine.scorer.networks.values():
                network.embedder = None
    if models.precision == "fp16" and overflows(engine.scorer, run.dataset[0].sequences):
        if run.settings.precision == "fp16" or engine.is_sharded:  # whose gradients stay fp16
            raise OptionError("This model's activations overflow in fp16. Set precision to fp32.")
        run.notify("This model's activations overflow in fp16, so it runs in fp32.")
        engine.scorer.precision = "fp32"
    if engine.scorer.precision == "fp32" and varlen.exists(models.device):
        run.notify("Attention runs on slower kernels, since FlashAttention has no fp32.")
    return engine


def build_model_sampler(run: Prepared, engine: Engine) -> ModelSampler:
    with nullcontext() if engine.policy.decodes_as_tree else engine.gathered():
        stop_ids, rows = run.encoder.stop_ids, run.choices.sampler_rows
        return ModelSampler(engine.policy, run.settings, stop_ids, engine.scorer, rows)


def build_loop(
    run: Prepared,
    learner: Learner,
    folder: Folder,
    events: Events,
    buffer: Buffer | None,
    check_explorer: Callable[[], None],
    stack: ExitStack,
) -> Loop:
    settings, algorithm = run.settings, run.recipe.algorithm
    reference = run.models.declared.get("reference")
    cache = make_cache(settings, reference, len(run.dataset), run.processes, algorithm.online)
    objective = Objective(run.hooks, learner, cache)
    collator = Collator(run.hooks, learner, run.further)
    reward_log = new_reward_log(run)
    source: StepSource
    if algorithm.online:
        tasks = Tasks(run.hooks, run.dataset, settings, run.recipe.schedule, run.notify)
        groups = _group_source(run, learner, tasks, buffer, check_explorer, stack)
        collector = GroupCollector(
            run.hooks,
            groups,
            tasks,
            reward_log,
            settings,
            run.notify,
            needs_reward=algorithm.needs_reward,
            may_be_stale=settings.mode != "sync" or run.recipe.brings_old_turns,
        )
        source = RolloutSource(collector, collator, objective, events, settings, run.notify)
        explorer: InProcessExplorer | None = groups.explorer
    else:
        source = RowSource(run.dataset, collator, settings)
        explorer = None
        if run.recipe.generates:
            explorer = build_explorer(run, learner, stack.enter_context(event_loop()))
    if settings.sync_ref_model and settings.ref_model_sync_steps >= source.total_steps:
        run.notify("The run ends before the reference is synced. Lower ref_model_sync_steps.")

    generation = build_generation_eval(run, explorer, reward_log)
    if generation and len(run.recipe.rewards) > 1:
        say(str(run.pass_mark))
    has_loss = run.held_out is not None
    validator = build_validator(run, objective, collator if has_loss else None, generation)
    start_plugins(run, learner.score, stack)
    progress = Progress()
    best = Best(settings, algorithm.needs_reward if algorithm.online else not has_loss)
    others: dict[str, Stateful] = {"tally": progress, "best": best, "callbacks": run.callbacks}
    size = run.plan.checkpoint_bytes if run.plan else 0
    return Loop(
        settings=settings,
        learner=learner,
        source=source,
        gradients=FiniteGradients(objective, settings, run.notify),
        schedule=make_schedule(run.hooks, settings, source.total_steps),
        validator=validator if has_loss or generation else None,
        best=best,
        progress=progress,
        events=events,
        folder=folder,
        checkpointer=Checkpointer(
            folder, learner, source, run.hooks, cache, others, settings, run.notify, size
        ),
        notify=run.notify,
    )


def build_explorer(run: Prepared, learner: Learner, runner: asyncio.Runner) -> InProcessExplorer:
    """One that samples from the learner's own weights."""
    explorer = Explorer(run.hooks, run.encoder, run.settings)
    return InProcessExplorer(explorer, SharedWeights(learner), runner, run.processes, run.settings)


def _group_source(
    run: Prepared,
    learner: Learner,
    tasks: Tasks,
    buffer: Buffer | None,
    check_explorer: Callable[[], None],
    stack: ExitStack,
) -> GroupSource:
    settings, schedule, is_apart = run.settings, run.recipe.schedule, run.settings.mode != "sync"
    probe = run.dataset[0].sequences[0].ids if settings.sampler is not None else None
    if probe and run.dataset.largest_image:  # so that the check covers images
        prompts = (run.dataset[index].sequences[0].ids for index in range(len(run.dataset)))
        probe = next(filter(media_in, prompts), probe)
    publisher = Publisher(output_path(settings.output_dir), learner, schedule, probe)
    runner = stack.enter_context(event_loop())
    # A server that an explorer is using cannot be given other weights for an evaluation.
    if learner.can_sample and (settings.sampler is None or is_apart):
        here = build_explorer(run, learner, runner)
    else:
        memory = run.choices.sampler_memory
        server = PluginSampler(run.hooks.one("graftwork_sampler"), settings, run.device, memory)
        stack.callback(off_any_loop()(lambda: runner.run(server.close())))
        weights = PublishedWeights(learner, publisher, server, runner, memory is not None)
        explorer = Explorer(run.hooks, run.encoder, settings)
        here = InProcessExplorer(explorer, weights, runner, run.processes, settings)

    parts: dict[str, Any] = {"explorer": here, "publisher": publisher, "schedule": schedule}
    if not run.hooks.all("graftwork_buffer"):
        return GroupSource(**parts)
    model = run.models.starts.get("policy")
    parts |= {"buffer": buffer, "tasks": tasks, "model": model, "notify": run.notify}
    if is_apart:
        return ExplorerGroups(**parts, check_explorer=check_explorer)
    return BufferedGroups(**parts)


@contextmanager
def open_buffer(
    run: Prepared, side: Literal["train", "explore", "both"]
) -> Iterator[Buffer | None]:
    """The run's buffer, in the main process. The other side learns of an error through it."""
    buffer: Buffer | None = None
    if run.hooks.all("graftwork_buffer"):
        provider, agreed = run.hooks.one("graftwork_buffer"), identity(run.record)
        buffer = run.processes.made_on_main(
            lambda: provider(run=agreed, side=side, is_stopping=signals.is_pending)
        )
    with ExitStack() as stack:
        if buffer is not None:
            stack.push(lambda kind, error, traceback: buffer.close(error))
        yield buffer


def new_reward_log(run: Prepared) -> RewardLog:
    return RewardLog(run.reward_weights, run.settings.missing_scores == "mean")


def build_generation_eval(
    run: Prepared, explorer: InProcessExplorer | None, reward_log: RewardLog
) -> GenerationEval | None:
    if explorer is None or run.inputs.tasks is None:
        return None
    return GenerationEval(
        explorer=explorer,
        rows=run.inputs.tasks,
        mark=run.pass_mark,
        reward_log=reward_log,
        sampler_rows=run.choices.sampler_rows,
        settings=run.settings,
        needs_reward=run.recipe.algorithm.needs_reward or not run.recipe.algorithm.online,
        notify=run.notify,
    )


def build_validator(
    run: Prepared,
    objective: Objective,
    collator: Collator | None,
    generation: GenerationEval | None,
) -> Validator:
    return Validator(
        objective=objective,
        collator=collator,
        rows=None if run.recipe.algorithm.online else run.held_out,
        generation=generation,
        plugins=run.recipe.plugins,
        settings=run.settings,
    )


def build_worker(run: Prepared, buffer: Buffer) -> tuple[ExplorerWorker, Score]:
    """An explorer's own process has only the policy to score with, or no model at all."""
    settings, hooks = run.settings, run.hooks
    sampler: Sampler
    score: Score
    if hooks.all("graftwork_sampler"):
        sampler = PluginSampler(hooks.one("graftwork_sampler"), settings, run.device, None)
        score = cannot_score
    else:
        set_seed(settings.seed)
        loaded = run.models.load(run.notify, only_policy=True)
        engine = build_engine(run, run.models, loaded, changing_weights(loaded, settings), None)
        sampler, score = build_model_sampler(run, engine), engine.scorer.score
    worker = ExplorerWorker(
        explorer=Explorer(hooks, run.encoder, settings),
        buffer=buffer,
        sampler=sampler,
        tasks=Tasks(hooks, run.dataset, settings, run.recipe.schedule, run.notify),
        schedule=run.recipe.schedule,
        weights=output_path(settings.output_dir).absolute() / WEIGHTS,
        total=total_steps(settings, run.dataset),
        patience=min(settings.sync_timeout, 120),
        model=run.models.starts.get("policy"),
        device=run.device,
        notices=run.notices,
    )
    return worker, score


def cannot_score(sequences: object, model: str = "policy") -> Any:
    raise PluginError(
        "A plugin calls `score` in graftwork_setup, but an explorer that uses a sampler has no "
        "local model to score with.\nRemove the sampler or, to train, use sync mode."
    )
