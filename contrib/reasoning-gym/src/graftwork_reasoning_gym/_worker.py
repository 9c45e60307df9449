"""The process that holds a reasoning-gym dataset. It answers each line of JSON with one."""

import dataclasses
import difflib
import json
import os
import random
import resource
import runpy
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

_CHUNK = 500
"""The length of each dataset that is made. Some make all their entries at once, or refuse more."""
_MAX_MEMORY = 4 * 2**30
"""An answer such as [0] * 10**10 must not take the trainer's memory."""
_NONSENSE = "Zq7 is no answer"


def _load(file: str, name: str) -> Any:
    """By its path, since importing the package would import graftwork here too."""
    return runpy.run_path(str(Path(__file__).with_name(file)))[name]


class Task:
    def open(self, name: str, config: dict[str, Any]) -> None:
        import reasoning_gym as gym  # type: ignore[import-not-found, unused-ignore]

        known = gym.factory.DATASETS
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=5, cutoff=0)
            raise LookupError(f"there is no such task. The nearest are {', '.join(nearest)}.")
        fields = {field.name for field in dataclasses.fields(known[name][1])} - {"seed", "size"}
        if unknown := sorted(config.keys() - fields):
            names = ", ".join(sorted(fields))
            raise LookupError(f'its config has no field "{unknown[0]}". Its fields are {names}.')
        if name == "composite":
            specs = [{"weight": 1.0, "config": {}, **spec} for spec in config.get("datasets", [])]
            config = {**config, "datasets": [gym.composite.DatasetSpec(**spec) for spec in specs]}

        @lru_cache(64)
        def chunk(seed: int) -> Any:
            random.seed(seed)  # some datasets draw from the global generator
            return gym.create_dataset(name, seed=seed, size=_CHUNK, **config)

        self._chunk, self._guard = chunk, _load("_guard.py", "Guard")()
        self._puzzle_of = _load("_puzzles.py", "puzzle_of")
        for part, dataset in (
            chunk(0).datasets if name == "composite" else {name: chunk(0)}
        ).items():
            if self._accepts_nonsense(dataset):
                raise LookupError(f"the scorer of {part} gives full marks to any text.")

    def _accepts_nonsense(self, dataset: Any) -> bool:
        with suppress(Exception):
            return all(dataset.score_answer(_NONSENSE, dataset[n]) == 1 for n in range(3))
        return False

    def _entry(self, seed: int, index: int) -> tuple[Any, Any, str | None]:
        dataset = self._chunk(seed + index - index % _CHUNK)
        random.seed(seed + index)
        entry = dataset[index % _CHUNK]
        return dataset, entry, None if entry["answer"] is None else str(entry["answer"])

    def question(self, seed: int, index: int) -> tuple[str, str | None, str]:
        _, entry, answer = self._entry(seed, index)
        return entry["question"], answer, self._puzzle_of(entry)

    def score(
        self, seed: int, index: int, expected: str | None, answers: list[str | None]
    ) -> list[tuple[float, bool]]:
        """Each answer's score, and whether the guard kept it from being run."""
        dataset, entry, answer = self._entry(seed, index)
        if answer != expected:
            raise ValueError("the task made a different question from the same seed")

        def guarded(given: str) -> float:
            return float(self._guard.call(dataset.score_answer, given, entry))

        def score(given: str | None) -> tuple[float, bool]:
            if given is None:
                return 0.0, False
            try:
                value = guarded(given)
            except ValueError:
                blocked = self._guard.blocked
                # If the scorer works on the right answer, it is this one that it cannot parse.
                if answer is None or guarded(answer) != 1:
                    raise
                return 0.0, blocked
            blocked = self._guard.blocked
            if blocked and answer is not None and guarded(answer) < 1 and self._guard.blocked:
                raise LookupError("its scorer has to run answers as Python, which is not allowed")
            return value, blocked

        return list(map(score, answers))


def main() -> None:
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    replies, task = os.fdopen(os.dup(1), "w"), Task()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some datasets print
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(task, method)(*arguments)}
        except Exception as error:
            kind = "" if type(error) is LookupError else f"{type(error).__name__}: "
            reply = {"error": f"{kind}{error!s:.500}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
