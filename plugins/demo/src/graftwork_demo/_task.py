"""The demo's task: name the largest of three numbers, and say nothing else."""

import random
from itertools import combinations


def make_rows(seed: int, *sizes: int) -> list[list[dict[str, str]]]:
    """Sets of rows in which no three numbers meet twice, in any order."""
    generator = random.Random(seed)
    triples = generator.sample(list(combinations(range(10, 100), 3)), sum(sizes))
    rows = (
        {
            "prompt": "Which is largest: {}, {} or {}?".format(*generator.sample(triple, 3)),
            "answer": str(max(triple)),
        }
        for triple in triples
    )
    return [[next(rows) for _ in range(size)] for size in sizes]


def is_correct(text: str, answer: str) -> bool:
    return text.strip() == answer


def exact(completions: list[list[dict[str, str]]], answer: list[str]) -> list[float]:
    """The reward: 1 for the bare, right number."""
    pairs = zip(completions, answer, strict=True)
    return [float(is_correct(completion[-1]["content"], wanted)) for completion, wanted in pairs]
