"""The manual's examples run as they are written."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def first_example(page, folder, name):
    code = re.search(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    (folder / name).write_text(code[1], encoding="utf-8")
    return str(folder / name)


def test_the_example_algorithm_trains(train, tmp_path):
    rows = [{"prompt": "q", "chosen": "yes", "rejected": "no"}]
    plugin = first_example("plugins.md", tmp_path, "hinge.py")
    run = train(plugin, rows, margin=2, max_steps=4, learning_rate=0.01)
    assert [run.metrics[0]["loss"], run.metrics[-1]["loss"]] == pytest.approx([2, 0])


def test_the_example_reward_is_called(train, tmp_path):
    reward = first_example("rewards.md", tmp_path, "rewards.py") + ":exact"
    rows = [{"prompt": "q", "answer": ""}]  # met by a blank or a stop token, a few in a hundred
    options = {"chat": True, "max_completion_length": 1, "num_generations": 200}
    assert 0 < train("grpo", rows, reward_funcs=reward, **options).metrics[0]["reward"] < 0.5
