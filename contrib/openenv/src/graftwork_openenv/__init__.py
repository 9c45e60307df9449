"""Episodes in an OpenEnv server's environment. A task is a seed for its `reset`."""

import asyncio
import math
from contextlib import ExitStack, nullcontext, suppress
from typing import Any
from zlib import crc32

import attrs

import graftwork as gw
from graftwork_openenv._options import Options
from graftwork_openenv._server import Json, Server, ServerError, Session, check_installed, started
from graftwork_openenv._splits import OVER_AT_RESET, UNSEEDED, Probe, is_held_out, split_rows
from graftwork_openenv._text import Actions, observation_text, takes_tool_calls

__all__: list[str] = []

Message = dict[str, Any]
_MAX_DRAWS = 50


@gw.hookimpl
def graftwork_dataset(
    options: Options, settings: gw.Settings, encoder: gw.Encoder, notify: gw.Notify
) -> object:
    """The prompts are placeholders: the real ones come with each reset."""
    import datasets

    if settings.eval_dataset is not None or settings.eval_fraction:
        raise gw.OptionError(
            "openenv makes and splits its own tasks.\n"
            "Remove eval_dataset or eval_fraction, and give --eval_split test."
        )
    if settings.chat is False or not encoder.tokenizer.chat_template:
        raise gw.OptionError(
            "openenv needs a chat template.\n"
            "Leave chat unset. If the model has no template, give chat_template_path."
        )
    if options.app:
        check_installed(options.app)
    default = "test" if settings.only_evaluates else "train"
    needs_test = "test" in (settings.dataset_split or default, settings.eval_split)
    with nullcontext(options.url) if options.url else started(str(options.app)) as url:
        Server(url, options, notify)  # so that a wrong address is refused before the model loads
        columns = split_rows(Probe(url, options, notify), settings.seed, needs_test=needs_test)
    splits = {
        name: datasets.Dataset.from_list(
            [{"prompt": [_user(f"Seed {row['seed']}")], **row} for row in rows]
        )
        for name, rows in columns.items()
    }
    found = datasets.DatasetDict(splits)
    return found["test"] if settings.only_evaluates and not settings.dataset_split else found


@gw.hookimpl
def graftwork_setup(
    options: Options, settings: gw.Settings, notify: gw.Notify, resources: gw.Resources
) -> None:
    if settings.explores or settings.eval_split:
        stack = resources["stack"] = ExitStack()
        url = options.url or stack.enter_context(started(str(options.app)))
        resources["server"] = Server(url, options, notify)


@gw.hookimpl
def graftwork_teardown(resources: gw.Resources) -> None:
    if "stack" in resources:
        resources["stack"].close()


@gw.hookimpl
async def graftwork_rollout(
    task: gw.Task,
    policy: gw.Policy,
    step: gw.Step,
    options: Options,
    settings: gw.Settings,
    encoder: gw.Encoder,
    resources: gw.Resources,
) -> list[gw.Rollout]:
    server: Server = resources["server"]
    columns = task.row.columns
    openings: dict[int, str] = {}

    async def play(number: int) -> gw.Rollout:
        seed = columns["seed"]
        for _ in range(_MAX_DRAWS):
            async with server.session({**options.reset, "seed": seed}) as (session, first):
                if first.get("done"):
                    raise gw.DropRow(OVER_AT_RESET)
                opening = observation_text(first["observation"], options)
                if openings.setdefault(seed, opening) != opening:
                    raise gw.DropRow(UNSEEDED)
                if columns.get("skips_held_out") and is_held_out(opening):
                    # A fixed stride could stay on one task of a server that takes seed % count.
                    seed = crc32(f"{columns['seed']} {seed}".encode()) // 2
                    continue
                actions = Actions.of_schema(server.action_schema)
                if takes_tool_calls(server.action_schema):
                    listed = await session.ask("step", {"type": "list_tools"})
                    actions = Actions.of_tools(listed["observation"].get("tools", []))
                episode = _Episode(session, actions, policy.branch(number), encoder, options, step)
                return await episode.play(opening, seed)
        raise gw.DropRow(f"{_MAX_DRAWS} seeds in a row gave held-out tasks")

    episodes = [asyncio.ensure_future(play(n)) for n in range(settings.num_generations)]
    try:
        rollouts = await asyncio.gather(*episodes)
    finally:
        for episode in episodes:
            episode.cancel()
        await asyncio.gather(*episodes, return_exceptions=True)
    if step.evaluating and "overlaps" in columns:
        step.log("tasks/overlap_ratio", columns["overlaps"])
    return _with_invalid_rewards(rollouts, options.invalid_action_reward)


def _with_invalid_rewards(rollouts: list[gw.Rollout], penalty: float | None) -> list[gw.Rollout]:
    """Replaces the `None` of each invalid action. With a fixed 0, an environment that charges for
    each step, or for losing, would teach the model to stall with invalid actions."""
    by_turn: list[Any] = [rollout.rewards["openenv"] for rollout in rollouts]
    if penalty is None:
        penalty = min([0.0, *(r for rewards in by_turn for r in rewards if r is not None)])
    filled: list[Any] = [[penalty if r is None else r for r in rewards] for rewards in by_turn]
    return [
        attrs.evolve(rollout, rewards={"openenv": rewards})
        for rollout, rewards in zip(rollouts, filled, strict=True)
    ]


@attrs.frozen
class _Episode:
    session: Session
    actions: Actions
    policy: gw.Policy
    encoder: gw.Encoder
    options: Options
    step: gw.Step

    async def play(self, opening: str, seed: int) -> gw.Rollout:
        encoder, options, limit = self.encoder, self.options, self.encoder.max_length or math.inf
        parts = options.instructions, opening, self.actions.instruction
        prompt = [_user("\n\n".join(filter(None, parts)))]
        if encoder.system_prompt:
            prompt.insert(0, {"role": "system", "content": encoder.system_prompt})
        context = encoder.encode(encoder.render(prompt, add_generation_prompt=True))
        if len(context) >= limit:
            raise gw.DropRow(f"the first observation leaves no room within max_length ({limit})")
        turns: list[gw.Turn] = []
        messages: list[Message] = []
        rewards: list[float | None] = []
        while True:
            turn = await self.policy.sample(context)
            parsed = encoder.parse_turn(turn)
            observation, reward, done = await self._act(parsed.reply)
            turns.append(turn)
            rewards.append(reward)
            messages.append({"role": "assistant", "content": parsed.reasoning + parsed.reply})
            if done or turn.finish_reason == "length" or len(turns) == options.max_turns:
                break
            context += turn.sampled_ids + self._between(turn, observation)
            if len(context) >= limit:
                turns[-1] = attrs.evolve(turn, finish_reason="length")
                break
            messages.append(_user(observation))
        self.step.log("turns/mean", len(turns))
        self.step.log("episodes/done_ratio", done)
        by_turn: dict[str, Any] = {"openenv": rewards}
        return gw.Rollout(turns, messages, rewards=by_turn, info={"prompt": prompt, "seed": seed})

    async def _act(self, reply: str) -> tuple[str, float | None, bool]:
        """An invalid action is the model's fault: it is told so, and the episode goes on."""
        try:
            action = self.actions.parse(reply)
        except ValueError as error:
            return self._refuse(str(error))
        try:
            result = await self.session.ask("step", action)
        except ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            problems = error.data.get("errors", [])
            text = "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
            # The server has the same code for an observation that the environment got wrong.
            if not all(_is_about(action, problem) for problem in problems):
                raise gw.DropRow(
                    f"the environment's step raised a ValidationError: {text}"
                ) from None
            return self._refuse(text)
        self.step.log("actions/invalid_ratio", False)
        reward = result.get("reward") or 0.0
        if not isinstance(reward, int | float) or not math.isfinite(reward):
            raise gw.DropRow(f"step gave the reward {reward!r:.100}")
        text = observation_text(result["observation"], self.options)
        return text, float(reward), bool(result.get("done"))

    def _refuse(self, problem: str) -> tuple[str, None, bool]:
        self.step.log("actions/invalid_ratio", True)
        return f"That action is not valid: {problem:.500}.", None, False

    def _between(self, turn: gw.Turn, observation: str) -> tuple[int, ...]:
        # A short stand-in history, since earlier turns stay as they were sampled.
        history = [_user("Hello"), {"role": "assistant", "content": ""}]
        new = [_user(self.encoder.quote(observation))]
        if (ids := self.encoder.ids_after_turn(turn.sampled_ids, history, new)) is None:
            raise gw.ModelError(
                "The chat template drops an assistant turn when another message follows it.\n"
                "Give another with chat_template_path."
            )
        return ids


def _is_about(action: Json, problem: Json) -> bool:
    """Whether the value that pydantic refused is the action, or a part of it."""
    parts: list[Any] = [action]
    for key in problem["loc"]:
        with suppress(LookupError, TypeError):  # a missing field, or the name of a union's member
            parts.append(parts[-1][key])
    return problem.get("input") in parts


def _user(content: str) -> Message:
    return {"role": "user", "content": content}
