"""All of a run's wiring. Training, exploring, `evaluate` and `inference` call these functions.

They make the parts from what `prepare` found, and hand each only what it needs.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import attrs
from transformers import GenerationConfig, set_seed

from graftwork.api.backends import Buffer
from graftwork.api.errors import DataError, ModelError, OptionError, PluginError
from graftwork.api.hookspecs import Score
from graftwork.api.media import media_in
from graftwork.api.settings import Settings
from graftwork.learner.engine import Engine
from graftwork.learner.local import LocalLearner
from graftwork.learner.lr_schedule import make_schedule
from graftwork.learner.optimizer import Optimizer
from graftwork.learner.protocol import Learner
from graftwork.learner.reference_cache import ReferenceCache, make_cache
from graftwork.learner.remote import RemoteLearner
from graftwork.learner.strategy import add_embedders, make_engine
from graftwork.model import varlen
from graftwork.model.copies import fingerprint
from graftwork.model.probe import overflows
from graftwork.model.run_models import (
    Models,
    changing_weights,
    router_coefficient,
    uses_dropout,
)
from graftwork.model.saving import Saver, teach_stop_ids
from graftwork.model.scorer import Scorer
from graftwork.online.collector import GroupCollector
from graftwork.online.explorer import Explorer
from graftwork.online.generation_eval import GenerationEval
from graftwork.online.groups import BufferedGroups, InProcessExplorer, InProcessGroups, RemoteGroups
from graftwork.online.missing import RewardLog
from graftwork.online.tasks import Tasks
from graftwork.online.weight_sync import (
    WEIGHTS,
    PublishedWeights,
    Publisher,
    SamplerWeights,
    SharedWeights,
)
from graftwork.online.worker import ExplorerWorker
from graftwork.processes import signals
from graftwork.processes.event_loop import event_loop
from graftwork.run_folder.chat_form import record_classifier_form
from graftwork.run_folder.folder import Folder, output_path
from graftwork.run_folder.record import identity, refuse
from graftwork.sampling.samplers import ModelSampler, PluginSampler, Sampler
from graftwork.terminal.messages import say
from graftwork.terminal.notebook import off_any_loop
from graftwork.training.checkpointer import Checkpointer
from graftwork.training.collator import Collator
from graftwork.training.events import Events
from graftwork.training.finite_gradient import FiniteGradients
from graftwork.training.loop import Loop, Progress
from graftwork.training.objective import Objective
from graftwork.training.preparation import PreparedRun
from graftwork.training.rescue import Rescuer
from graftwork.training.step_source import RolloutSource, RowSource, StepSource, total_steps
from graftwork.training.validation import Best, Validator


def start_plugins(
    run: PreparedRun, score: Score, stack: ExitStack, *, only_exploring: bool = False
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


def load_models(run: PreparedRun, folder: Folder) -> dict[str, Any]:
    """As they were before the first step. Refuses others than the folder's run started from."""
    set_seed(run.settings.seed)
    loaded = run.models.load(run.notify)
    if not run.processes.agree([fingerprint(model) for model in loaded.values()]):
        raise ModelError("The processes have different weights. Give them all the same model.")
    for name, start in run.models.fingerprints.items():
        if folder.record.get("models", {}).get(name, start) != start:
            reason = f"the model that the {name} starts from now has different weights"
            refuse(folder.path, [reason])
    return loaded


def build_learner(
    run: PreparedRun, folder: Folder, checkpoint: Path | None, stack: ExitStack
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
    if not checkpoint and folder.record.get("model_fingerprint") not in (
        None,
        models.policy_fingerprint,
    ):
        refuse(
            folder.path,
            ["it has no checkpoint, and the model's weights have changed since it started"],
        )
    teach_stop_ids(getattr(policy, "generation_config", None), run.encoder._taught_stop_ids)
    record_classifier_form(
        policy, run.encoder, run.inputs.all_reports, settings, run.recipe.options
    )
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
        fixed=run.locked_memory_options,
    )


def build_frozen_learner(
    run: PreparedRun, models: Models, loaded: Mapping[str, Any], restored: Mapping[str, list[str]]
) -> LocalLearner:
    """One that only scores and samples. `restored` are the weights that it will load."""
    # The other strategies divide only gradients and optimiser state.
    engine = build_engine(run, models, loaded, restored, "fsdp" if models.shards else None)
    sampler = build_model_sampler(run, engine) if run.inputs.tasks else None
    return LocalLearner(
        engine, run.settings, sampler, router_coefficient(run.settings, engine.policy)
    )


def build_engine(
    run: PreparedRun,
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
    _fit_to_models(run, engine, models, changing)
    return engine


def _fit_to_models(
    run: PreparedRun, engine: Engine, models: Models, changing: Mapping[str, list[str]]
) -> None:
    """Adds the image towers, and gives up what the loaded models cannot do, with a notice."""
    for network in (*engine.scorer.networks.values(), engine.policy):
        network.notify = run.notify
        name = type(network.model).__name__.removeprefix("FSDP")
        if network.casts.whole_layers:
            run.notify(f"{name} reads its weights directly, so they are cast a layer at a time.")
        if reason := network.why_no_tree:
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
    if engine.scorer.precision == "fp32" and varlen.is_available(models.device):
        run.notify("Attention runs on slower kernels, since FlashAttention has no fp32.")


def build_model_sampler(run: PreparedRun, engine: Engine) -> ModelSampler:
    with nullcontext() if engine.policy.decodes_as_tree else engine.gathered():
        stop_ids, rows = run.encoder.stop_ids, run.choices.sampler_rows
        return ModelSampler(engine.policy, run.settings, stop_ids, engine.scorer, rows)


def build_loop(
    run: PreparedRun,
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
    objective, reward_log = Objective(run.hooks, learner, cache), new_reward_log(run)
    source, explorer = _step_source(
        run, objective, events, reward_log, buffer, check_explorer, stack
    )
    if settings.sync_ref_model and settings.ref_model_sync_steps >= source.total_steps:
        run.notify("The run ends before the reference is synced. Lower ref_model_sync_steps.")

    generation = build_generation_eval(run, explorer, reward_log)
    if generation and len(run.recipe.rewards) > 1:
        say(str(run.pass_mark))
    has_loss = run.held_out is not None
    validator = build_validator(run, learner, generation, has_loss=has_loss, cache=cache)
    start_plugins(run, learner.score, stack)

    progress = Progress()
    best = Best(settings, algorithm.needs_reward if algorithm.online else not has_loss)
    checkpointer = Checkpointer(
        folder=folder,
        learner=learner,
        source=source,
        hooks=run.hooks,
        cache=cache,
        others={"progress": progress, "best": best, "callbacks": run.callbacks},
        settings=settings,
        notify=run.notify,
        size=run.plan.checkpoint_bytes if run.plan else 0,
    )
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
        checkpointer=checkpointer,
        rescuer=Rescuer(checkpointer),
        notify=run.notify,
    )


def _step_source(
    run: PreparedRun,
    objective: Objective,
    events: Events,
    reward_log: RewardLog,
    buffer: Buffer | None,
    check_explorer: Callable[[], None],
    stack: ExitStack,
) -> tuple[StepSource, InProcessExplorer | None]:
    """With the explorer that samples for evaluation, if the run does."""
    settings, algorithm, learner = run.settings, run.recipe.algorithm, objective.learner
    collator = Collator(run.hooks, learner, run.extra_datasets)
    if not algorithm.online:
        rows = RowSource(run.dataset, collator, settings)
        if not run.recipe.generates:
            return rows, None
        return rows, build_explorer(run, SharedWeights(learner), stack.enter_context(event_loop()))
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
    rollouts = RolloutSource(collector, collator, objective, events, settings, run.notify)
    return rollouts, groups.explorer


def build_explorer(
    run: PreparedRun, weights: SamplerWeights, runner: asyncio.Runner
) -> InProcessExplorer:
    explorer = Explorer(run.hooks, run.encoder, run.settings)
    return InProcessExplorer(explorer, weights, runner, run.processes, run.settings)


def open_sampler(
    run: PreparedRun, settings: Settings, runner: asyncio.Runner, stack: ExitStack
) -> PluginSampler:
    """The plugin's, which gets these `settings`. It is closed with the stack."""
    shared = attrs.evolve(run.hooks.shared, settings=settings)
    provider = attrs.evolve(run.hooks.one("graftwork_sampler"), shared=shared)
    sampler = PluginSampler(provider, settings, run.device, run.choices.sampler_memory)
    stack.callback(off_any_loop()(lambda: runner.run(sampler.close())))
    return sampler


def _group_source(
    run: PreparedRun,
    learner: Learner,
    tasks: Tasks,
    buffer: Buffer | None,
    check_explorer: Callable[[], None],
    stack: ExitStack,
) -> InProcessGroups:
    settings, schedule = run.settings, run.recipe.schedule
    has_own_explorer = settings.mode != "sync"
    probe = run.dataset[0].sequences[0].ids if settings.sampler is not None else None
    if probe and run.dataset.largest_image:  # so that the check covers images
        prompts = (run.dataset[index].sequences[0].ids for index in range(len(run.dataset)))
        probe = next(filter(media_in, prompts), probe)
    publisher = Publisher(output_path(settings.output_dir), learner, schedule, probe)
    runner = stack.enter_context(event_loop())
    weights: SamplerWeights = SharedWeights(learner)
    # A server that an explorer is using cannot be given other weights for an evaluation.
    if not learner.can_sample or (settings.sampler is not None and not has_own_explorer):
        sampler = open_sampler(run, run.hooks.shared.settings, runner, stack)
        shares_device = run.choices.sampler_memory is not None
        weights = PublishedWeights(learner, publisher, sampler, runner, shares_device)
    explorer = build_explorer(run, weights, runner)

    if not run.hooks.all("graftwork_buffer"):
        return InProcessGroups(explorer, publisher, schedule)
    parts = (
        explorer,
        publisher,
        schedule,
        buffer,
        tasks,
        run.models.fingerprints.get("policy"),
        run.notify,
    )
    return RemoteGroups(*parts, check_explorer) if has_own_explorer else BufferedGroups(*parts)


@contextmanager
def open_buffer(
    run: PreparedRun, side: Literal["train", "explore", "both"]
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


def new_reward_log(run: PreparedRun) -> RewardLog:
    return RewardLog(run.hooks.shared.reward_weights, run.settings.missing_scores == "mean")


def build_generation_eval(
    run: PreparedRun, explorer: InProcessExplorer | None, reward_log: RewardLog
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
    run: PreparedRun,
    learner: Learner,
    generation: GenerationEval | None,
    *,
    has_loss: bool,
    cache: ReferenceCache | None = None,
) -> Validator:
    return Validator(
        objective=Objective(run.hooks, learner, cache),
        collator=Collator(run.hooks, learner, run.extra_datasets) if has_loss else None,
        rows=None if run.recipe.algorithm.online else run.held_out,
        generation=generation,
        plugins=run.recipe.plugins,
        settings=run.settings,
    )


def build_worker(run: PreparedRun, buffer: Buffer) -> tuple[ExplorerWorker, Score]:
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
        model=run.models.fingerprints.get("policy"),
        device=run.device,
        notices=run.notices,
    )
    return worker, score


def cannot_score(sequences: object, model: str = "policy") -> Any:
    raise PluginError(
        "A plugin calls `score` in graftwork_setup, but an explorer that uses a sampler has no "
        "local model to score with.\nRemove the sampler or, to train, use sync mode."
    )
