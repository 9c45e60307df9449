"""The Explorer: rolls tasks out concurrently on one sampler, and has them rewarded."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from itertools import count
from typing import Any

import attrs
from torch import Tensor

from graftwork.api.backends import Outcome
from graftwork.api.errors import DropRow, PluginError
from graftwork.api.hookspecs import Policy, State, hookimpl
from graftwork.api.media import MediaToken, lost_image, media_in
from graftwork.api.records import Group, Rollout, Step, Task, Turn
from graftwork.api.settings import CoreOptions, Settings
from graftwork.data.encoder import Encoder
from graftwork.online.rewards import reward_groups
from graftwork.processes.seeding import reseed
from graftwork.registry.manager import Hooks
from graftwork.sampling.overrides import Overrides, stop_check

Sample = Callable[[tuple[int, ...], int, list[int], Overrides], Awaitable[Turn]]
"""(context, the most tokens, seed, overrides)"""
OnProgress = Callable[[float], None]
"""(the share of the tasks that have been rolled out)"""
_BRANCH = 2**32 - 1  # in a seed, where no call's number can be


class SingleTurn:
    """The default rollout."""

    @hookimpl
    async def graftwork_rollout(
        self, task: Task, policy: Policy, encoder: Encoder, settings: Settings
    ) -> list[Rollout]:
        calls = (policy.sample(task.prompt_ids) for _ in range(settings.num_generations))
        is_chat = not isinstance(task.row.columns.get("prompt", ""), str)
        rollouts = []
        for turn in await asyncio.gather(*calls):
            text = encoder.decode(turn.sampled_ids, context=turn.context_ids)
            completion = [{"role": "assistant", "content": text}] if is_chat else text
            rollouts.append(Rollout([turn], completion))
        return rollouts


class _TaskPolicy:
    """The sampler as one task sees it. Each call has a seed of its own."""

    def __init__(self, sample: Sample, seed: list[int], max_tokens: int, encoder: Encoder) -> None:
        self._sample, self._seed, self._calls = sample, seed, count()
        self._max_tokens, self._encoder = max_tokens, encoder

    def branch(self, key: int) -> "_TaskPolicy":
        seed = [*self._seed, _BRANCH, key % 2**64 if key < 0 else key]  # as `hash` may give
        return _TaskPolicy(self._sample, seed, self._max_tokens, self._encoder)

    async def sample(
        self,
        context_ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] = (),
        logits_processor: Callable[[tuple[int, ...], Tensor], Tensor] | None = None,
        model: str | Mapping[str, float] = "policy",
    ) -> Turn:
        overrides = Overrides(
            settings={"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p},
            models=model,
            logits_processor=logits_processor,
            has_stop=stop_check(stop, self._encoder.decode),
        )
        context = tuple(t if isinstance(t, MediaToken) else int(t) for t in context_ids)
        if not context:
            raise PluginError("policy.sample was given an empty context. Give at least one token.")
        room = self._max_tokens if max_tokens is None else max_tokens
        if self._encoder.max_length is not None:
            room = min(room, self._encoder.max_length - len(context))
        return await self._sample(context, room, [*self._seed, next(self._calls)], overrides)


def _with_images(sample: Sample, task: Task, rollout: object) -> Sample:
    """Refuses a context that has lost the task's images, unless placeholders have been sampled."""
    prompt = task.row.sequences[0].ids if task.row.sequences else ()
    refused = {int(prompt[start]) for start in media_in(prompt)}

    async def checked(
        context: tuple[int, ...], max_tokens: int, seed: list[int], overrides: Overrides
    ) -> Turn:
        if not refused.isdisjoint(context):
            raise lost_image(f"A context from {rollout}")
        turn = await sample(context, max_tokens, seed, overrides)
        refused.difference_update(turn.sampled_ids)
        return turn

    return checked if refused else sample


class Explorer:
    """Its three phases are apart because sync rewards must be called off the event loop."""

    def __init__(self, hooks: Hooks, encoder: Encoder, settings: CoreOptions) -> None:
        self._rollout, self._rewards = hooks.one("graftwork_rollout"), hooks.all("graftwork_reward")
        self._encoder, self._settings = encoder, settings
        self._weights = hooks.shared.reward_weights

    def states(self) -> dict[str, State]:
        """Of the plugins that read theirs while exploring."""
        providers = self._rollout, *self._rewards
        return {p.plugin.name: p.plugin.state for p in providers if "state" in p.arguments}

    async def roll_out(
        self, tasks: list[Task], step: Step, sample: Sample, on_progress: OnProgress | None = None
    ) -> list[Outcome]:
        """Held-out tasks have random numbers of their own."""
        settings, stream, ended = self._settings, int(step.evaluating), count(1)
        reseed(settings.seed, step.number, f"explore {stream} {[t.number for t in tasks[:1]]}")

        async def roll_out(task: Task) -> Outcome:
            policy = _TaskPolicy(
                _with_images(sample, task, self._rollout),
                [settings.seed, stream, task.number],
                settings.max_completion_length,
                self._encoder,
            )
            try:
                rollouts = await self._rollout.awaited(task=task, policy=policy, step=step)
            except DropRow as drop:
                return Outcome(task=task, failure=drop.reason)
            is_list = isinstance(rollouts, list | tuple) and rollouts
            if not is_list or not all(isinstance(rollout, Rollout) for rollout in rollouts):
                raise PluginError(f"{self._rollout} must return one or more graftwork.Rollout.")
            named = (attrs.evolve(r, id=f"{task.number}.{n}") for n, r in enumerate(rollouts))
            return Outcome(task=task, rollouts=tuple(named))

        async def roll_out_and_report(task: Task) -> Outcome:
            outcome = await roll_out(task)
            if on_progress:
                on_progress(next(ended) / len(tasks))
            return outcome

        return await asyncio.gather(*map(roll_out_and_report, tasks))

    def call_rewards(self, outcomes: list[Outcome], step: Step) -> list[Coroutine[Any, Any, Any]]:
        groups = groups_of(outcomes)
        return [provider.awaited(groups=groups, step=step) for provider in self._rewards if groups]

    async def rewarded(
        self, outcomes: list[Outcome], calls: list[Coroutine[Any, Any, Any]]
    ) -> list[Outcome]:
        results, missing = await asyncio.gather(*calls), self._settings.missing_scores
        groups = iter(reward_groups(groups_of(outcomes), results, self._weights, missing))
        return [
            attrs.evolve(outcome, rollouts=next(groups).rollouts) if outcome.rollouts else outcome
            for outcome in outcomes
        ]


def groups_of(outcomes: list[Outcome]) -> list[Group]:
    return [Group(outcome.task, outcome.rollouts) for outcome in outcomes if outcome.rollouts]
