"""Single turns on the questions that reasoning-gym generates, scored by each task's own scorer."""

import asyncio
import math
import time
from contextlib import closing
from hashlib import sha256
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt

import graftwork as gw
from graftwork_reasoning_gym._gym import Gym, GymError, LostError

__all__: list[str] = []

_INSTRUCTION = "\n\nPut your final answer, and nothing else, between <answer> and </answer>."
_PATIENCE = 1000
"""After this many draws in a row bring no new question, the task is taken to have no more."""


@attrs.frozen(kw_only=True)
class Options:
    task: str = ""
    """Required. The name of a reasoning-gym dataset, such as `chain_sum`."""
    config: dict[str, Any] = attrs.field(factory=dict)
    """The dataset's own settings, such as `max_terms=3 max_digits=2`."""
    size: int = attrs.field(default=5000, validator=ge(1))
    """The number of questions in the `train` split. They depend on the run's `seed`."""
    eval_size: int = attrs.field(default=200, validator=ge(1))
    """The number of questions in the `test` split. They are the same for every `seed`."""
    answer_format: Literal["tags", "plain"] = "tags"
    """`tags` asks for the answer in <answer> tags, and scores the last such pair. `plain` adds
    nothing to the question, and scores the whole reply."""
    timeout: float = attrs.field(default=30.0, validator=gt(0), eq=False)
    """The time limit, in seconds, for generating one question or scoring one group."""

    def __attrs_post_init__(self) -> None:
        if not self.task:
            raise ValueError("task is required. Give a dataset's name, such as chain_sum")
        if taken := sorted(self.config.keys() & {"seed", "size"}):
            raise ValueError(
                f"config cannot set {taken[0]}. Use --seed or --reasoning-gym.size instead"
            )


@gw.hookimpl
def graftwork_dataset(options: Options, settings: gw.Settings, notify: gw.Notify) -> object:
    import datasets

    if settings.eval_dataset is not None or settings.eval_fraction:
        raise gw.OptionError(
            "reasoning-gym makes and splits its own questions.\n"
            "Remove eval_dataset or eval_fraction, and give --eval_split test."
        )
    default = "test" if settings.only_evaluates else "train"
    splits = {settings.dataset_split or default, settings.eval_split or ""} - {""}
    if unknown := sorted(splits - {"train", "test"}):
        raise gw.OptionError(f'reasoning-gym has no split "{unknown[0]}". Give train or test.')
    with closing(Gym(options.task, options.config, options.timeout)) as gym:
        rows = {name: _rows(gym, name, options, settings.seed, notify) for name in sorted(splits)}
    found = datasets.DatasetDict({name: datasets.Dataset.from_list(r) for name, r in rows.items()})
    return found["test"] if settings.only_evaluates and not settings.dataset_split else found


def _number(text: str) -> int:
    return int.from_bytes(sha256(text.encode()).digest()[:4]) // 4


def _rows(
    gym: Gym, split: str, options: Options, run_seed: int, notify: gw.Notify
) -> list[dict[str, Any]]:
    """Other seeds alone would not keep the splits apart, since easy tasks repeat their questions.
    So the puzzle decides: one in ten is only ever held out, and is asked there in one wording."""
    is_test = split == "test"
    # Most datasets add the index to the seed, so neighbouring seeds would share their questions.
    size, seed = (options.eval_size, 0) if is_test else (options.size, _number(str(run_seed)))
    rows: dict[str, dict[str, Any]] = {}
    index, last_new, failures = 0, 0, []
    tell_at = time.monotonic() + 60
    while len(rows) < size and index - last_new < _PATIENCE:
        try:
            question, answer, puzzle = gym.question(seed, index)
        except LostError as error:  # leaving it out would make the rows depend on timing
            raise gw.DataError(
                f"Making a question of {options.task} failed: {error}.\n"
                "Raise reasoning-gym.timeout, or choose an easier reasoning-gym.config."
            ) from error
        except GymError as error:
            failures.append(str(error))
        else:
            key = puzzle if is_test else question
            if key not in rows and (_number(puzzle) % 10 == 0) == is_test:
                prompt = question + (_INSTRUCTION if options.answer_format == "tags" else "")
                rows[key] = {"prompt": prompt, "answer": answer, "seed": seed, "index": index}
                last_new = index
        index += 1
        if time.monotonic() > tell_at:
            tell_at, option = math.inf, "eval_size" if is_test else "size"
            notify(
                f"{options.task} is slow: it made {len(rows):,} of {size:,} questions for {split} "
                f"in a minute. To start sooner, lower reasoning-gym.{option}."
            )
    cause = f" {len(failures):,} attempts failed, first with: {failures[0]}" if failures else ""
    if not rows:
        raise gw.DataError(
            f"{options.task} made no question for the split {split}.{cause}\n"
            "Choose a reasoning-gym.config that gives more of them."
        )
    if len(rows) < size or failures:
        notify(
            f"{options.task} made {len(rows):,} different questions for {split}, of the {size:,} "
            f"requested.{cause}"
        )
    return list(rows.values())


@gw.hookimpl
def graftwork_setup(options: Options, resources: gw.Resources) -> None:
    resources["gym"] = Gym(options.task, options.config, options.timeout)


@gw.hookimpl
def graftwork_teardown(resources: gw.Resources) -> None:
    if "gym" in resources:
        resources["gym"].close()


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
    calls = (policy.sample(task.prompt_ids) for _ in range(settings.num_generations))
    turns = await asyncio.gather(*calls)
    parsed = [encoder.parse_turn(turn) for turn in turns]
    answers = [_answer(one.reply, options.answer_format) for one in parsed]
    columns, gym = task.row.columns, resources["gym"]
    try:
        results = await gym.score(columns["seed"], columns["index"], columns["answer"], answers)
    except GymError as error:
        raise gw.DropRow(f"scoring {options.task} failed: {error}") from error
    scores = [score for score, _ in results]
    if not all(map(math.isfinite, scores)):
        raise gw.DropRow(f"the scorer of {options.task} gave {scores}")
    rollouts = []
    for turn, one, answer, (score, blocked) in zip(turns, parsed, answers, results, strict=True):
        step.log("completions/unanswered_ratio", answer is None)
        step.log("completions/blocked_ratio", blocked)
        text = one.reasoning + one.reply
        is_text = isinstance(columns["prompt"], str)
        completion = text if is_text else [{"role": "assistant", "content": text}]
        rollouts.append(gw.Rollout([turn], completion, rewards={options.task: score}))
    return rollouts


def _answer(reply: str, answer_format: str) -> str | None:
    if answer_format == "tags":
        before_end = reply.rpartition("</answer>")[0]
        reply = before_end.rpartition("<answer>")[2] if "<answer>" in before_end else ""
    return reply.strip() or None
