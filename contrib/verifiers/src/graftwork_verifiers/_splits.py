"""Splits tasks by a hash, so that one in ten is held out whatever the seed or order."""

import json
from collections import Counter
from hashlib import sha256
from typing import Any

_MAX_SHARING = 10
"""A prompt that more tasks than this share, and more than a tenth of all, is taken to be the rules
of a game, and not a task."""


def split_rows(tasks: list[Any]) -> dict[str, list[dict[str, Any]]]:
    """The prompt decides, since other data may differ only in an id. Where the prompt does not tell
    tasks apart, all the data decides, and `overlaps` marks test tasks with a training prompt."""
    keys = [(task.data.prompt_text, digest(task)) for task in tasks]
    sharing = Counter(text for text, _ in set(keys))
    limit = max(_MAX_SHARING, sharing.total() / 10)
    splits: dict[str, list[dict[str, Any]]] = {"train": [], "test": [], "all": []}
    for index, (text, data) in enumerate(keys):
        prompt = [{"role": "user", "content": text or f"Task {index}"}]
        row = {"prompt": prompt, "index": index, "digest": data}
        key = _hash(text) if text and sharing[text] <= limit else data
        splits["test" if int(key, 16) % 10 == 0 else "train"].append(row)
        splits["all"].append(row)
    trained = {row["prompt"][0]["content"] for row in splits["train"]}
    splits["test"] = [
        {**row, "overlaps": row["prompt"][0]["content"] in trained} for row in splits["test"]
    ]
    return splits


def digest(task: Any) -> str:
    """Of what the task is, and not of where it stands or how the model is instructed."""
    left_out = {"idx", "id", "name", "system_prompt"}
    data = task.data.model_dump(mode="json", exclude_none=True, exclude=left_out)
    if not task.data.model_fields_set - left_out:
        data = task.data.model_dump(mode="json", exclude_none=True)
    return _hash(json.dumps(data, sort_keys=True))


def _hash(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
