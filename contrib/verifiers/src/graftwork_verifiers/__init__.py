"""Episodes of a verifiers environment, whose agent's model calls are answered by the policy."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import graftwork as gw
from graftwork_verifiers._conversation import Conversation
from graftwork_verifiers._environment import load
from graftwork_verifiers._options import Options
from graftwork_verifiers._splits import digest, split_rows

__all__: list[str] = []


@gw.hookimpl
def graftwork_dataset(
    options: Options,
    settings: gw.Settings,
    encoder: gw.Encoder,
    notify: gw.Notify,
    resources: gw.Resources,
) -> object:
    import datasets

    if settings.eval_dataset is not None or settings.eval_fraction:
        raise gw.OptionError(
            "verifiers brings and splits its own tasks.\n"
            "Remove eval_dataset or eval_fraction, and give --eval_split test."
        )
    if settings.chat is False or not encoder.tokenizer.chat_template:
        raise gw.OptionError(
            "verifiers needs a chat template.\n"
            "Leave chat unset. If the model has no template, give chat_template_path."
        )
    if settings.eval_split and "all" in (settings.dataset_split, settings.eval_split):
        raise gw.OptionError(
            'The split "all" contains both train and test, so the run would evaluate on tasks that '
            "it trains on.\nGive --eval_split test without dataset_split, or remove eval_split."
        )
    _, tasks = resources["loaded"] = load(options, notify)
    splits = split_rows(tasks)
    default = "test" if settings.only_evaluates else "train"
    used = settings.dataset_split or default, settings.eval_split
    for name in filter(None, used):
        if not splits.get(name):
            sizes = ", ".join(f"{len(rows):,} in {split}" for split, rows in splits.items())
            raise gw.OptionError(
                f'{options.environment} has no task in the split "{name}". It has {sizes}.\n'
                "Name another split, or load more tasks."
            )
    if "test" in used and (count := sum(row["overlaps"] for row in splits["test"])):
        notify(
            f"{count:,} of the {len(splits['test']):,} test tasks have the same prompt as a "
            "training task (`eval_tasks/overlap_ratio`). Unless their other data makes them "
            "different tasks, the evaluation's results are not held out."
        )
    found = datasets.DatasetDict({n: datasets.Dataset.from_list(r) for n, r in splits.items() if r})
    return found["test"] if settings.only_evaluates and not settings.dataset_split else found


@gw.hookimpl
def graftwork_setup(
    rows: Iterable[gw.Row],
    options: Options,
    settings: gw.Settings,
    notify: gw.Notify,
    resources: gw.Resources,
) -> None:
    from graftwork_verifiers._host import Host

    if not (settings.explores or settings.eval_split):
        return
    environment, tasks = resources.pop("loaded", None) or load(options, notify)
    for row in rows:
        index = row.columns["index"]
        if index >= len(tasks) or digest(tasks[index]) != row.columns["digest"]:
            raise gw.DataError(
                f"Task {index} of {options.environment} changed when it was loaded again.\n"
                "Give its taskset a fixed seed."
            )
    resources["tasks"], resources["host"] = tasks, Host(environment, options)
    resources["host"].wait_until_ready()


@gw.hookimpl
def graftwork_teardown(resources: gw.Resources) -> None:
    if "host" in resources:
        resources["host"].close()


@gw.hookimpl
async def graftwork_rollout(
    task: gw.Task,
    policy: gw.Policy,
    step: gw.Step,
    options: Options,
    settings: gw.Settings,
    encoder: gw.Encoder,
    notify: gw.Notify,
    resources: gw.Resources,
) -> list[gw.Rollout]:
    async def play(number: int) -> gw.Rollout:
        branch, limit = policy.branch(number), settings.max_completion_length
        conversations: dict[str, Conversation] = defaultdict(
            lambda: Conversation(branch, encoder, limit, notify)
        )
        host, own = resources["host"], resources["tasks"][task.row.columns["index"]]
        async with host.episode(own) as inbox:
            while not isinstance(call := await _next(inbox, options.timeout), Future):
                call.reply.set_result(await conversations[call.trace_id].answer(call.body))
        if call.cancelled() or call.exception():
            cause = "it was cancelled" if call.cancelled() else repr(call.exception())
            raise gw.DropRow(f"an episode failed: {cause}")
        return _rollout(call.result(), conversations, step.log)

    if step.evaluating and "overlaps" in task.row.columns:
        step.log("tasks/overlap_ratio", task.row.columns["overlaps"])
    episodes = [asyncio.ensure_future(play(n)) for n in range(settings.num_generations)]
    try:
        return await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)


async def _next(inbox: asyncio.Queue[Any], timeout: float) -> Any:
    try:
        return await asyncio.wait_for(inbox.get(), timeout)
    except TimeoutError:
        raise gw.DropRow(f"an episode made no model call for {timeout:g} seconds") from None


def _rollout(
    episode: Any, conversations: dict[str, Conversation], log: Callable[[str, float], None]
) -> gw.Rollout:
    if not episode.ok:
        errors = [*episode.errors, *(e for t in episode.traces if not t.ok for e in t.errors)]
        causes = "; ".join(f"{error.type}: {error.message[-500:]}" for error in errors[-2:])
        raise gw.DropRow(f"an episode failed with {causes}")
    for trace in episode.traces:
        if trace.is_timeout:  # verifiers scores these as far as they came
            raise gw.DropRow(f"an episode ended with {trace.stop_condition}")
    traces = [t for t in episode.traces if t.agent.trainable and conversations[t.id].turns]
    if not traces:
        raise gw.DropRow("an episode ended before its agent called the model")
    if len(traces) > 1:
        raise gw.OptionError(
            f"An episode has {len(traces)} trainable agent runs "
            f"({', '.join(sorted({t.agent.name for t in traces}))}), but only one is supported.\n"
            "Give the other agents a model and a client of their own in verifiers.config."
        )
    trace, conversation = traces[0], conversations[traces[0].id]
    if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
        raise gw.DropRow(f"the reward {unscored[0]} gave no score")
    if not math.isfinite(trace.reward):
        raise gw.DropRow(f"an episode has the reward {trace.reward}")
    log("turns/mean", len(conversation.turns))
    log("episodes/rewritten_ratio", conversation.was_rewritten)
    for name, value in trace.metrics.items():
        if value is not None and math.isfinite(value):
            log(f"verifiers/{name}", value)
    return gw.Rollout(
        conversation.turns,
        conversation.completion,
        info={"prompt": conversation.prompt},
        rewards={name: reward.score for name, reward in trace.rewards.items()},
        reward=trace.reward if trace.rewards else None,
    )
