"""Puts together an online run's two sides: the trainer's supply, and an explorer that is apart."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Literal

import attrs
from transformers import set_seed

from graftwork.backends import Buffer, Order
from graftwork.errors import PluginError, SignalledError
from graftwork.model.network import Network
from graftwork.model.probe import exact_rows
from graftwork.model.sampler import Sampler
from graftwork.records import Step
from graftwork.run import signals
from graftwork.run.assembly import Assembly
from graftwork.run.engines.local import Engine
from graftwork.run.feed import total_steps
from graftwork.run.notebook import off_any_loop
from graftwork.run.online.desk import Desk
from graftwork.run.online.examiner import Examiner, Explore
from graftwork.run.online.explorer import Explorer
from graftwork.run.online.inline import Inline, event_loop
from graftwork.run.online.notes import OrderNote, pack
from graftwork.run.online.samplers import Resident, Served, sampling
from graftwork.run.online.service import Service
from graftwork.run.online.supply import Supply
from graftwork.run.online.tasks import Tasks
from graftwork.run.online.versions import WEIGHTS, Publisher
from graftwork.run.storage.folder import output_path
from graftwork.run.storage.keeper import Keeper
from graftwork.run.storage.record import identity
from graftwork.run.storage.samples import Samples
from graftwork.terminal import say


@contextmanager
def opened(run: Assembly, side: Literal["train", "explore", "both"]) -> Iterator[Buffer | None]:
    """The run's buffer, in the main process. The other side learns of an error through it."""
    buffers: list[Buffer] = []
    if run.hooks.all("graftwork_buffer"):
        open_buffer = partial(
            run.hooks.one("graftwork_buffer"),
            run=identity(run.record),
            side=side,
            is_stopping=signals.is_pending,
        )
        run.processes.on_main(lambda: buffers.append(open_buffer()))
    try:
        yield next(iter(buffers), None)
    except BaseException as error:
        for buffer in buffers:
            buffer.close(error)
        raise
    for buffer in buffers:
        buffer.close(None)


def local_samplers(run: Assembly, policy: Network) -> Callable[..., Sampler]:
    """The policy must have its weights, for the probe."""
    how = sampling(run.settings, run.encoder.stop_ids)
    return partial(
        Sampler,
        sampling=how if how.temperature else attrs.evolve(how, temperature=1.0, top_k=1),
        max_rows=exact_rows(policy, run.settings.sampler_rows),
        budget=run.settings.microbatch_tokens,
        precision=run.precision,
    )


def make_examiner(run: Assembly, explore: Explore) -> Examiner | None:
    if run.tasks is None:
        return None
    return Examiner(
        explore=explore,
        rows=run.tasks,
        mark=run.pass_mark,
        settings=run.settings,
        processes=run.processes.count,
        needs_reward=run.recipe.algorithm.needs_reward or not run.recipe.algorithm.online,
        notify=run.notify,
    )


def local_examiner(
    run: Assembly, engine: Engine, samplers: Callable[..., Sampler], runner: asyncio.Runner
) -> Examiner | None:
    """For where nothing else samples."""
    explorer = Explorer(run.hooks, run.encoder, run.settings)
    return make_examiner(run, Inline(explorer, engine, samplers, runner).explore)


def make_supply(
    run: Assembly,
    keeper: Keeper,
    samplers: Callable[..., Sampler] | None,
    buffer: Buffer | None,
    watch: Callable[[], None],
    stack: ExitStack,
) -> Supply:
    settings, hooks, schedule = run.settings, run.hooks, run.recipe.schedule
    explorer, is_apart = Explorer(hooks, run.encoder, settings), settings.mode != "sync"
    probe = run.dataset[0].sequences[0].ids if settings.sampler is not None else None
    publisher = Publisher(output_path(settings.output_dir), keeper, schedule, probe)
    runner = stack.enter_context(event_loop())
    # A server that an explorer is using cannot be given other weights for an evaluation.
    if samplers is None or (settings.sampler is not None and not is_apart):
        served = Served(hooks.one("graftwork_sampler"), settings)
        inline = Inline(explorer, keeper.engine, served, runner, publisher)
    else:
        inline = Inline(explorer, keeper.engine, samplers, runner)
    tasks = Tasks(hooks, run.dataset, settings, schedule, run.notify)
    desk = Desk(
        again=tasks.again,
        processes=run.processes,
        buffer=buffer,
        has_buffer=bool(hooks.all("graftwork_buffer")),
        inline=stack.enter_context(closing(inline)),
        is_apart=is_apart,
        publisher=publisher,
        readers=explorer.readers,
        model=run.models.starts.get("policy"),
        watch=watch,
        notify=run.notify,
    )
    return Supply(
        hooks,
        desk,
        tasks,
        settings,
        schedule,
        run.notify,
        samples=Samples(
            output_path(settings.output_dir),
            limit=settings.save_samples * run.processes.is_main,
            decode=run.encoder.tokenizer.decode,
            notify=run.notify,
        ),
        needs_reward=run.recipe.algorithm.needs_reward,
        brings_old_turns=run.recipe.brings_old_turns,
    )


def explore(run: Assembly, *, is_alone: bool) -> None:
    """Explore for a trainer. If it `is_alone`, nothing says that a trainer has been started."""
    settings, hooks, schedule = run.settings, run.hooks, run.recipe.schedule
    total, explorer = total_steps(settings, run.dataset), Explorer(hooks, run.encoder, settings)
    with opened(run, "explore") as buffer, ExitStack() as stack:
        assert buffer is not None
        if buffer.is_finished():
            say("The run has already finished.")
            return
        networks: dict[str, Network] = {}
        sampler: Resident | Served
        if hooks.all("graftwork_sampler"):
            sampler = Served(hooks.one("graftwork_sampler"), settings)
        else:
            set_seed(settings.seed)
            networks = run.models.load(run.precision, run.notify, only_policy=True)
            sampler = Resident(networks["policy"], local_samplers(run, networks["policy"]))
        stack.enter_context(signals.deferred(announce=False))  # until the plugins are torn down
        _set_up(run, networks, stack)
        tasks = Tasks(hooks, run.dataset, settings, schedule, run.notify)
        begins = is_alone and networks  # another sampler needs the trainer's weights first
        is_done = _order_first(run, tasks, explorer, buffer, total) if begins else lambda: False
        service = Service(
            explorer=explorer,
            buffer=buffer,
            sampler=sampler,
            again=tasks.again,
            is_fixed=schedule.offset is not None,
            total=total,
            patience=min(settings.sync_timeout, 120),
            model=run.models.starts.get("policy"),
            device=run.device,
            notices=run.notices,
            notify=run.notify,
        )
        say(f"Exploring for {run.record['algorithm']}.")
        with off_any_loop():
            try:
                asyncio.run(signals.interruptible(service.run(is_done)))
            except SignalledError as signalled:
                signals.leave(signalled.number)
        say("The run has finished." if buffer.is_finished() else "All tasks are in the buffer.")


def _set_up(run: Assembly, networks: dict[str, Network], stack: ExitStack) -> None:
    """Only the plugins that take part in exploring, with only the policy to score with."""

    def refuse(*_: object, **__: object) -> None:
        raise PluginError(
            "A plugin that takes part in exploring scores in graftwork_setup, and an explorer with "
            "a sampler has no model.\nUse the mode sync, or remove the sampler."
        )

    hooks = "graftwork_rollout", "graftwork_reward", "graftwork_select"
    plugins = {provider.plugin for hook in hooks for provider in run.hooks.all(hook)}
    run.set_up(run.scorer(networks).score if networks else refuse, stack, plugins)


def _order_first(
    run: Assembly, tasks: Tasks, explorer: Explorer, buffer: Buffer, total: int
) -> Callable[[], bool]:
    """Order what version 0 may sample, as the trainer would. Returns whether nothing is left."""
    weights = str(output_path(run.settings.output_dir).absolute() / WEIGHTS)
    for lot in tasks.ahead(0, 0, Step(number=1, total=total, log=lambda name, value: None)):
        states = pack({name: plugin.state for name, plugin in explorer.readers.items()})
        note = OrderNote(weights=weights, lineage=0, states=states).dumps()
        buffer.order(Order(tasks=tuple(lot.tasks), step=lot.step, version=0, note=note))
    may_need_more = run.hooks.all("graftwork_operate") or tasks.replayed
    if may_need_more or tasks.pending[-1][2] + run.recipe.schedule.span <= total:
        return lambda: False
    missing, failed = set(range(tasks.count)), set[int]()

    def is_done() -> bool:
        """Not after a failure: the trainer will order another task in its place."""
        found = buffer.take(missing)
        failed.update(number for number, outcome in found.items() if not outcome.rollouts)
        missing.difference_update(found)
        return not missing and not failed

    return is_done
