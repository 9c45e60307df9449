"""Where the server's thread and the run's event loop meet: calls go one way, groups the other.

Each open `graftwork_rollout` is a slot, and the oldest leads. It takes a finished group if there is
one, and samples waiting calls only if there is none. So an agent cannot run ahead of the trainer
by more than the episodes that it has under way, and none is held up while the trainer needs it.
Under a bound on staleness, `Pace` limits how many those are.
"""

import asyncio
import heapq
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial

import attrs

import graftwork as gw
from graftwork_serve._chat import Prompt
from graftwork_serve._pace import Pace
from graftwork_serve._requests import RefusedError


def _ended() -> RefusedError:
    return RefusedError(410, "run_ended", "The run has ended, so the agent can stop.")


@attrs.frozen(eq=False)
class _Call:
    context: tuple[int, ...]
    max_tokens: int
    origin: int
    answer: Future[gw.Turn] = attrs.field(factory=Future)


@attrs.frozen
class _Slot:
    step: int
    wake: Callable[[], object]


class Exchange:
    def __init__(self, pace: Pace, *, max_waiting: int, max_sampling: int) -> None:
        self._pace = pace
        self._failure: str | None = None
        self._max_waiting, self._max_sampling = max_waiting, max_sampling
        self._lock, self._has_ended = threading.Lock(), False
        self._waiting: dict[_Call, bool] = {}
        """Whether each is held, as the start of a conversation that has no place yet."""
        self._sampling: set[_Call] = set()
        self._groups: list[list[gw.Rollout]] = []
        self._slots: dict[int, _Slot] = {}

    def check_open(self) -> None:
        if self._has_ended:
            raise _ended()

    async def sample(self, prompt: Prompt, max_tokens: int, count: int) -> list[gw.Turn]:
        """From the server. It waits as long as the trainer wants no group."""
        calls = [_Call(prompt.ids, max_tokens, prompt.origin) for _ in range(count)]
        with self._lock:
            self.check_open()
            if len(self._waiting) + count > self._max_waiting:
                raise RefusedError(
                    429,
                    "too_many_waiting",
                    f"At most {self._max_waiting} completions may wait to be sampled. Ask for "
                    "fewer at once, or raise serve.max_pending.",
                )
            self._waiting |= dict.fromkeys(calls, prompt.is_new)
            self._wake()
        try:
            return await asyncio.gather(*(asyncio.wrap_future(call.answer) for call in calls))
        finally:
            with self._lock:
                for call in calls:
                    self._waiting.pop(call, None)

    def rewarded(self, prompts: list[Prompt], group: list[gw.Rollout], *, is_full: bool) -> None:
        """`prompts` are of an episode that has ended, and `group` is its task's so far."""
        conversations = len({prompt.origin for prompt in prompts if prompt.is_new})
        with self._lock:
            self._pace.rewarded(prompts[0].origin, conversations, group)
            if is_full:
                self._groups.append(group)
            self._wake()

    def fail(self, message: str) -> None:
        with self._lock:
            self._failure = message
            self._wake()

    def close(self) -> None:
        with self._lock:
            self._has_ended = True
            for call in (*self._waiting, *self._sampling):
                with suppress(InvalidStateError):  # answered or given up meanwhile
                    call.answer.set_exception(_ended())

    def is_open_for(self, step: int) -> bool:
        return any(slot.step == step for slot in self._slots.values())

    async def fill(self, number: int, step: int, policy: gw.Policy) -> list[gw.Rollout]:
        """From the run: be the slot of task `number`. No sample of `policy` outlives this call."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
        samples: set[asyncio.Task[None]] = set()
        with self._lock:
            self._slots[number] = _Slot(step, partial(loop.call_soon_threadsafe, woken.set))
        try:
            while True:
                woken.clear()
                group, calls = self._lead(number)
                if group:
                    await asyncio.gather(*samples)
                    return group
                for call in calls:
                    samples.add(sample := asyncio.create_task(self._answer(call, policy)))
                    sample.add_done_callback(lambda _: woken.set())
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pace.poll):
                        await woken.wait()
                for sample in [sample for sample in samples if sample.done()]:
                    samples.remove(sample)
                    sample.result()  # a sampler's failure is the run's
        finally:
            with self._lock:
                self._slots.pop(number, None)
                self._wake()
            for sample in samples:
                sample.cancel()
            await asyncio.gather(*samples, return_exceptions=True)

    def _lead(self, number: int) -> tuple[list[gw.Rollout] | None, list[_Call]]:
        with self._lock:
            if number != min(self._slots):
                return None, []
            if self._failure:
                raise gw.TrainingError(self._failure)
            self._pace.forget_silent({call.origin for call in (*self._waiting, *self._sampling)})
            if (index := self._pace.next_group(self._groups)) is not None:
                del self._slots[number]
                self._wake()
                return self._groups.pop(index), []
            # Older conversations first: they end sooner, and so with fresher turns.
            room = self._max_sampling - len(self._sampling)
            calls = heapq.nsmallest(room, self._admitted(), key=lambda call: call.origin)
            for call in calls:
                del self._waiting[call]
            self._sampling.update(calls)
            return None, calls

    def _admitted(self) -> list[_Call]:
        """The choices of one request get their places together, since none returns alone."""
        wanted, last = len(self._slots) - len(self._groups), None
        for call in [call for call, is_held in self._waiting.items() if is_held]:
            if self._pace.admits(call.origin, call.context, wanted, must=call.origin == last):
                self._waiting[call], last = False, call.origin
        return [call for call, is_held in self._waiting.items() if not is_held]

    async def _answer(self, call: _Call, policy: gw.Policy) -> None:
        """If this fails, so does the run, and `close` answers the call."""
        turn = await policy.sample(call.context, max_tokens=call.max_tokens)
        with self._lock, suppress(InvalidStateError):  # the agent has given up
            self._sampling.remove(call)
            self._pace.answered(call.origin, turn)
            self._wake()
            call.answer.set_result(turn)

    def _wake(self) -> None:
        if self._slots and not self._has_ended:
            self._slots[min(self._slots)].wake()
