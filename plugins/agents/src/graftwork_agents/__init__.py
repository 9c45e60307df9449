"""Multi-turn rollouts with Python tools and environments, for any online algorithm.

next context = context + sampled ids + the ids of what the chat template writes between turns
"""

import asyncio
import json
from collections.abc import Iterable
from concurrent.futures import wait
from functools import partial
from zlib import crc32

import attrs

import graftwork as gw
from graftwork_agents._chat import Chat, Message
from graftwork_agents._episode import Episode
from graftwork_agents._examples import GuessNumber, calculator
from graftwork_agents._options import Options
from graftwork_agents._outputs import Outputs
from graftwork_agents._rounds import Rounds
from graftwork_agents._schemas import Tool
from graftwork_agents._tools import Tools
from graftwork_agents._toolsets import Toolset
from graftwork_agents._worker import EpisodeError, Loop

__all__ = ["GuessNumber", "Tool", "Toolset", "calculator"]

_CLOSING_SECONDS = 30


@attrs.define
class _Run:
    """What a run's tasks share."""

    tools: Tools
    chat: Chat
    outputs: Outputs
    rounds: Rounds
    loop: Loop
    checksums: dict[str, int]
    """Of the schemas of the toolsets' tools, by name."""
    has_reported_failure: bool = False


def template_prelude(options: Options, encoder: gw.Encoder, notify: gw.Notify) -> str | None:
    """Saves Hermes' format with the model, if the episodes use it."""
    hermes = Chat(encoder, {}, notify).hermes_if_needed(options)
    return hermes.jinja if hermes else None


@gw.hookimpl
def graftwork_setup(
    rows: Iterable[gw.Row],
    options: Options,
    encoder: gw.Encoder,
    notify: gw.Notify,
    resources: gw.Resources,
    state: gw.State,
) -> None:
    tools, loop = resources["tools"], resources["loop"] = Tools(options), Loop()
    tools.open(loop)
    for row in rows:
        _checked_prompt(row, encoder, tools)
    chat = Chat(encoder, {}, notify).checked(options, steps=tools.is_text)
    outputs = Outputs(encoder, options.max_output_chars, notify)
    checksums = {
        offer.name: crc32(json.dumps(offer.schema, sort_keys=True).encode())
        for offer in tools.of_toolsets()
    }
    if checksums:
        state.setdefault("tools", checksums)
    resources["run"] = _Run(tools, chat, outputs, Rounds(options.max_wait), loop, checksums)


@gw.hookimpl
def graftwork_teardown(resources: gw.Resources, notify: gw.Notify) -> None:
    toolsets = resources["tools"].toolsets if "tools" in resources else []
    closing = {resources["loop"].submit(toolset.aclose()): toolset for toolset in toolsets}
    wait(closing, timeout=_CLOSING_SECONDS)
    for future, toolset in closing.items():
        if error := future.exception() if future.done() else "it did not finish":
            notify(f"Closing {toolset} failed: {error}")


def _compare_tools(before: dict[str, int], now: dict[str, int], notify: gw.Notify) -> None:
    """run.json does not say where a toolset is, so a resumed run compares what it offers."""
    if changed := sorted(before.keys() ^ now.keys()):
        raise gw.OptionError(
            f"The run began with other tools: these have come or gone: {', '.join(changed)}.\n"
            "Give it the same tools, or start a new run; a checkpoint can be its model."
        )
    if changed := [name for name in now if now[name] != before[name]]:
        notify(f"The schemas of these tools have changed since the run began: {', '.join(changed)}")


def _checked_prompt(row: gw.Row, encoder: gw.Encoder, tools: Tools) -> list[Message]:
    given = row.columns.get("prompt")
    prompt = given if isinstance(given, list) else encoder.conversation(row)
    if prompt is None:
        raise gw.DataError(
            f"{row.place}: the prompt is not a conversation, which an episode is.\n"
            "Give it as messages, or as text without the template's markers and with chat unset "
            "or true. The model needs a chat template: see chat_template_path."
        )
    if prompt[-1]["role"] == "assistant":
        raise gw.DataError(
            f"{row.place}: the prompt ends with the start of an answer.\n"
            "Remove that message: an episode's first turn is all the model's."
        )
    if row.columns.get("tools"):
        raise gw.DataError(
            f'{row.place}: the schemas in "tools" would have no effect, since agents describes '
            "the functions that it can call.\nRemove the column, or give it another name."
        )
    tools.factory(row)
    return prompt


def _as_text(rollout: gw.Rollout) -> gw.Rollout:
    """Rewards of a text prompt expect text: give the last turn, and the messages as `episodes`."""
    assert isinstance(rollout.completion, list)
    info = {**rollout.info, "episodes": rollout.completion}
    return attrs.evolve(rollout, completion=rollout.completion[-1]["content"], info=info)


@gw.hookimpl
async def graftwork_rollout(
    task: gw.Task,
    policy: gw.Policy,
    step: gw.Step,
    options: Options,
    settings: gw.Settings,
    notify: gw.Notify,
    resources: gw.Resources,
    state: gw.State,
) -> list[gw.Rollout]:
    run: _Run = resources["run"]
    if not step.evaluating:
        _compare_tools(state.get("tools", run.checksums), run.checksums, notify)
    numbers = range(settings.num_generations)
    prompt = _checked_prompt(task.row, run.chat.encoder, run.tools)
    chat = attrs.evolve(run.chat, kwargs=run.chat.encoder.template_arguments(task.row))
    is_text = isinstance(task.row.columns["prompt"], str)
    causes: dict[int, str] = {}

    async def play(number: int) -> gw.Rollout | None:
        key = task.number, number
        try:
            for attempt in range(options.max_retries + 1):
                episode = Episode(
                    row=task.row,
                    prompt=prompt,
                    # One seed for the group: episodes that are compared face the same problem.
                    seed=crc32(f"{settings.seed} {step.evaluating} {task.number}".encode()),
                    chat=chat,
                    tools=run.tools,
                    options=options,
                    loop=run.loop,
                    # A retry draws the same samples, so a transient fault does not bias them.
                    sample=partial(run.rounds.sample, key, policy.branch(number)),
                    outputs=run.outputs,
                )
                try:
                    rollout = await episode.play()
                except (EpisodeError, gw.DropRow) as error:  # a sampler may give up a context
                    causes[number] = str(error)
                else:
                    _log(step, episode, rollout, retries=attempt)
                    if step.evaluating:  # only then may it be saved as a row
                        rollout.info["transcript"] = episode.transcript()
                    return _as_text(rollout) if is_text else rollout
            return None
        finally:
            run.rounds.leave(key)

    run.rounds.join((task.number, number) for number in numbers)
    outcomes = await asyncio.gather(*map(play, numbers))
    for outcome in outcomes:
        step.log("episodes/failed_ratio", outcome is None)
    if not any(outcomes):
        raise gw.DropRow(f"every episode failed: {causes[0]}")
    if causes and not run.has_reported_failure:
        run.has_reported_failure = True
        notify(f"An episode failed; `episodes/*` count them. The cause: {causes[min(causes)]}")
    return [outcome for outcome in outcomes if outcome]


def _log(step: gw.Step, episode: Episode, rollout: gw.Rollout, *, retries: int) -> None:
    """Only whole numbers, whose sum does not depend on which episode ends first."""
    step.log("episodes/retries", retries)
    step.log("turns/mean", len(rollout.turns))
    step.log("turns/limit_ratio", episode.out_of_turns)
    step.log("turns/out_of_context_ratio", episode.out_of_context)
    if episode.options.has_tools:
        step.log("tools/call_frequency", len(episode.failed_calls))
    for failed in episode.failed_calls:
        step.log("tools/failure_frequency", failed)
