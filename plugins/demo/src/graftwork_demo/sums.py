"""The demo's task: add two numbers, and answer with nothing but the sum."""

import random
from typing import Any

LARGEST = 60


def make_rows(seed: int, *sizes: int) -> list[list[dict[str, str]]]:
    """Sets of rows that share no pair of numbers, in either order."""
    generator = random.Random(seed)
    pairs = [(a, b) for a in range(2, LARGEST + 1) for b in range(a, LARGEST + 1)]
    rows = iter(
        {"prompt": "What is {} + {}?".format(*generator.sample(pair, 2)), "answer": str(sum(pair))}
        for pair in generator.sample(pairs, sum(sizes))
    )
    return [[next(rows) for _ in range(size)] for size in sizes]


def is_correct(text: str, answer: str) -> bool:
    return text.strip() == answer


def exact(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """The reward: 1 for the bare, right number."""
    pairs = zip(completions, answer, strict=True)
    return [float(is_correct(completion[-1]["content"], wanted)) for completion, wanted in pairs]
