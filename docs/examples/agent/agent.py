"""Teaches a model to call tools with SFT, and to choose the right one with GRPO."""

import random
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

import graftwork

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUMBERS = range(12, 100)
SFT = {"max_steps": 8, "batch_size": 4, "learning_rate": 2e-4}
GRPO = {"max_steps": 8, "batch_size": 4, "num_generations": 4, "learning_rate": 5e-5}


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: A number.
        b: Another.
    """
    return int(a) + int(b)


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: A number.
        b: Another.
    """
    return int(a) * int(b)


TOOLS = [add, multiply]
SUMS = {"What is {} plus {}?": add, "What is {} times {}?": multiply}
STORIES = {
    "I had {} stamps and got {} more. How many do I have?": add,
    "There are {} boxes of {} pens each. How many pens is that?": multiply,
}


def problems(forms: dict[str, Any], count: int) -> list[tuple[str, Any, int, int]]:
    """The forms take turns, so that no step teaches one tool alone."""
    draw = random.Random(0)
    drawn = [(form, *draw.choices(NUMBERS, k=2)) for form in islice(cycle(forms), count)]
    return [(form.format(a, b), forms[form], a, b) for form, a, b in drawn]


def demonstration(question: str, tool: Any, a: int, b: int) -> dict[str, Any]:
    call = {"name": tool.__name__, "arguments": {"a": a, "b": b}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(tool(a, b))},
        {"role": "assistant", "content": str(tool(a, b))},
    ]
    return {"messages": messages, "tools": [get_json_schema(known) for known in TOOLS]}


def correct(completions: list[list[dict[str, Any]]], answer: list[str]) -> list[float]:
    """A completion is an episode's messages: calls, results and, last, the model's answer."""
    pairs = zip(completions, answer, strict=True)
    return [float(episode[-1]["content"].strip() == wanted) for episode, wanted in pairs]


def main(model: str = MODEL) -> None:
    taught = graftwork.train(
        "sft",
        model=model,
        chat_template_path=Path(__file__).with_name("tools.jinja"),
        eos_token="<|im_end|>",
        dataset=[demonstration(*problem) for problem in problems(SUMS, 32)],
        shuffle=False,
        output_dir="out/sft",
        **SFT,
    )
    tasks = [{"prompt": q, "answer": str(tool(a, b))} for q, tool, a, b in problems(STORIES, 40)]
    run = graftwork.train(
        "grpo",
        model=taught,
        dataset=tasks[:32],
        shuffle=False,
        eval_dataset=tasks[32:],
        eval_on_start=True,
        chat=True,
        rollout="agents",
        agents={"tools": TOOLS, "max_turns": 2},
        reward_funcs=[correct],
        max_completion_length=80,
        output_dir="out/grpo",
        **GRPO,
    )
    before, after = (run.metrics[i]["eval_reward"] for i in (0, -1))
    print(f"Held-out problems: {before:.0%} right before GRPO, {after:.0%} after.")


if __name__ == "__main__":
    main(*sys.argv[1:])
