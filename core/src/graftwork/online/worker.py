"""An explorer apart from its trainer: it claims orders from the buffer, as many as are open."""

import asyncio
import json
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch

from graftwork.api.backends import Buffer, Order, Outcome
from graftwork.api.errors import GraftworkError, PluginError, TrainingError
from graftwork.api.records import Step, Turn
from graftwork.config.schedule import RolloutSchedule
from graftwork.metrics import MetricAccumulator
from graftwork.model.copies import replaced
from graftwork.online.explorer import Explorer
from graftwork.online.groups import OutcomeNote, make_order, poll_interval
from graftwork.online.tasks import Tasks
from graftwork.online.weight_sync import lineage_of, versions_in
from graftwork.processes.signals import in_main_thread
from graftwork.registry.manager import STATES
from graftwork.run_folder.codec import unpack
from graftwork.sampling.overrides import Overrides
from graftwork.sampling.samplers import Sampler
from graftwork.terminal.messages import Notices

T = TypeVar("T")


class _Gate:
    """Lets the weights change only while nobody holds them."""

    def __init__(self) -> None:
        self._open, self._empty, self._holders = asyncio.Event(), asyncio.Event(), 0
        self._open.set()
        self._empty.set()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        while not self._open.is_set():
            await self._open.wait()
        self._holders += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._empty.set()

    @asynccontextmanager
    async def closed(self, *, drain: bool) -> AsyncIterator[None]:
        self._open.clear()
        try:
            if drain:
                await self._empty.wait()
            yield
        finally:
            self._open.set()


@attrs.define
class _Idleness:
    """The time without any order in hand."""

    since: float = attrs.field(factory=time.monotonic)
    idle: float = 0.0
    total: float = 0.0

    def mark(self, *, was_idle: bool) -> None:
        passed, self.since = time.monotonic() - self.since, time.monotonic()
        self.idle, self.total = self.idle + passed * was_idle, self.total + passed

    def report(self) -> dict[str, tuple[float, float]]:
        self.mark(was_idle=False)
        sums, self.idle, self.total = (self.idle, self.total), 0.0, 0.0
        return {"idle/explorer": sums}


@attrs.define(kw_only=True)
class ExplorerWorker:
    explorer: Explorer
    buffer: Buffer
    sampler: Sampler
    tasks: Tasks
    schedule: RolloutSchedule
    weights: Path
    """The folder of versions."""
    total: int
    patience: float
    """Seconds for a shared file system to show the weights of an order."""
    model: str | None
    device: torch.device
    notices: Notices
    _gate: _Gate = attrs.field(factory=_Gate, init=False)
    _idleness: _Idleness = attrs.field(factory=_Idleness, init=False)
    _busy: set[int] = attrs.field(factory=set, init=False)
    _lineage: int = attrs.field(default=0, init=False)
    _missing_since: float | None = attrs.field(default=None, init=False)
    _uses_signals: bool = attrs.field(default=False, init=False)
    """Whether a reward has tried to set a signal's handler from its thread."""
    _awaited: set[int] | None = attrs.field(default=None, init=False)
    """The tasks that the buffer lacks, if the run will need no others."""

    @property
    def is_fixed(self) -> bool:
        """Whether an order is sampled by its very version, and not by the newest."""
        return self.schedule.offset is not None

    def order_first(self) -> None:
        """Order what version 0 may sample, as the trainer would."""
        tasks, step = self.tasks, Step(number=1, total=self.total, log=lambda name, value: None)
        for task_batch in tasks.ahead(0, 0, step):
            self.buffer.order(make_order(task_batch, 0, self.weights, 0, self.explorer.states()))
        if not tasks.may_refill and tasks.pending[-1][2] + self.schedule.round_steps > self.total:
            self._awaited = set(range(tasks.count))

    def _has_stored_all(self) -> bool:
        if self._awaited is None:
            return False
        stored = self.buffer.take(self._awaited)
        if any(not outcome.rollouts for outcome in stored.values()):
            self._awaited = None  # the trainer will order another task in its place
            return False
        self._awaited -= stored.keys()
        return not self._awaited

    async def run(self) -> None:
        """Until the run has finished, or the buffer has all the groups that it will need."""
        try:
            with self._watching_signals():
                async with asyncio.TaskGroup() as group:
                    await self._claim(group)
                    raise _Over
        except BaseExceptionGroup as errors:
            if causes := [error for error in errors.exceptions if not isinstance(error, _Over)]:
                raise causes[0] from causes[0].__cause__
        finally:
            await self.sampler.close()

    async def _claim(self, group: asyncio.TaskGroup) -> None:
        since = time.monotonic()
        while True:
            order = await in_thread(self.buffer.claim, frozenset(self._busy))
            if order is None:
                self._missing_since = None
            if order is not None and await self._load(order):
                self._idleness.mark(was_idle=not self._busy)
                self._busy |= {task.number for task in order.tasks}
                hold = AsyncExitStack()
                if self.is_fixed:  # for all its turns, and before the next order can change them
                    await hold.enter_async_context(self._gate.held())
                group.create_task(self._explore(order, hold))
                since = time.monotonic()
            elif await in_thread(self.buffer.is_finished) or (
                not self._busy and await in_thread(self._has_stored_all)
            ):
                return
            else:
                await asyncio.sleep(poll_interval(since))

    def _choose(self, order: Order, folder: str) -> tuple[int, Path | None] | None:
        found: dict[int, Path | None] = {0: None} if self.sampler.version == 0 else {}
        found |= versions_in(Path(folder))
        fitting = [version for version in found if version >= order.version]
        if not fitting:
            return None
        version = min(fitting) if self.is_fixed else max(fitting)
        return version, found[version]

    async def _load(self, order: Order) -> bool:
        """Give the sampler weights for the order, and say whether there are any."""
        folder = json.loads(order.note)["weights"]
        if (chosen := self._choose(order, folder)) is None:
            self._missing_since = self._missing_since or time.monotonic()
            if time.monotonic() - self._missing_since > self.patience:
                raise TrainingError(
                    f"Version {order.version} of the weights is not in {folder}.\n"
                    "Put the trainer's output_dir on a file system that all the machines share, "
                    "under the same path."
                )
            return False
        (version, path), self._missing_since = chosen, None
        try:
            if path is None or (version, lineage_of(path)) == (self.sampler.version, self._lineage):
                return True
            async with self._gate.closed(drain=self.is_fixed or not self.sampler.keeps_versions):
                version, path = self._choose(order, folder) or chosen  # draining takes time
                assert path is not None
                self._lineage = lineage_of(path)
                await self.sampler.load(path, version)
        except (GraftworkError, OSError):
            if path is None or path.exists():
                raise
            self.sampler.version = None  # the trainer deleted it meanwhile, so there is a newer one
            return await self._load(order)
        return True

    async def _sample(
        self, context: tuple[int, ...], max_tokens: int, seed: list[int], overrides: Overrides
    ) -> Turn:
        async with self._gate.held():
            return await self.sampler.sample(context, max_tokens, seed, overrides)

    async def _explore(self, order: Order, hold: AsyncExitStack) -> None:
        explorer, logged, note = self.explorer, MetricAccumulator(), json.loads(order.note)
        step = Step(number=order.step, total=self.total, log=logged.log)
        async with hold:
            STATES.set(unpack(note["states"], self.device))  # for this task alone
            self.sampler.begin_batch()
            sample = self.sampler.sample if self.is_fixed else self._sample
            tasks = list(map(self.tasks.with_row, order.tasks))
            outcomes = await explorer.roll_out(tasks, step, sample)
        outcomes = await explorer.rewarded(outcomes, await self._call_rewards(outcomes, step))
        result = OutcomeNote(
            lineage=note["lineage"],
            model=self.model,
            logged=self._idleness.report(),
            notices=list(self.notices),  # all, every time: the buffer may decline any one outcome
        )
        await in_thread(self.buffer.store, result.attach(outcomes, logged))
        self._idleness.mark(was_idle=False)
        self._busy -= {task.number for task in order.tasks}

    async def _call_rewards(
        self, outcomes: list[Outcome], step: Step
    ) -> list[Coroutine[Any, Any, Any]]:
        """The sync rewards of several orders wait at the same time, each in a thread."""
        if not self._uses_signals:
            calls = []
            try:
                calls = await in_thread(self.explorer.call_rewards, outcomes, step)
            except PluginError:
                if not self._uses_signals:
                    raise
            if not self._uses_signals:
                return calls
            await asyncio.gather(*calls, return_exceptions=True)
            if not in_main_thread():
                raise PluginError(
                    "A reward uses signals, which work only in the main thread.\nRun the explorer "
                    "in its own process, or give the reward a timeout that does not use signals."
                )
            self.notices.add("A reward uses signals, so the explorer scores one batch at a time.")
        return self.explorer.call_rewards(outcomes, step)

    def _watching_signals(self) -> AbstractContextManager[object]:
        """Python refuses a signal's handler from any thread but the main one, and a reward that
        catches the refusal would score every answer as wrong."""
        original = signal.signal

        def watched(number: int, handler: Any) -> Any:
            if not in_main_thread():
                self._uses_signals = True
            return original(number, handler)

        return replaced(vars(signal), "signal", watched)


class _Over(Exception):  # noqa: N818 - not a failure
    """Makes the task group cancel the orders that are still in hand."""


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """A daemon thread: a pool's would keep a failed run alive until a stuck call returned."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
