"""The reference's log-probs, remembered from epoch to epoch."""

import hashlib
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork.api.algorithm import Model
from graftwork.api.batch import put
from graftwork.api.hookspecs import Score
from graftwork.api.media import digests
from graftwork.api.records import Sequence
from graftwork.api.scores import ModelScores, Reading
from graftwork.api.settings import CoreOptions
from graftwork.learner.protocol import Learner
from graftwork.processes.group import Processes

REFERENCE_LOGPROBS = Reading("logprobs", ("reference",))
MOST_CACHED = 100_000_000
"""Log-probs, at four bytes each. A dataset with more is scored anew in each epoch."""


class ReferenceCache:
    """The reference's log-probs by sequence, the same in every process.

    Checkpoints keep it: scored again in other company, a sequence would round differently.
    """

    def __init__(self, processes: Processes, limit: float) -> None:
        self._processes, self._limit = processes, limit
        self._known: dict[bytes, np.ndarray] = {}
        self._fresh: list[tuple[list[bytes], list[int], Tensor]] = []
        self._size = 0

    @staticmethod
    def _key(sequence: Sequence, use: int) -> bytes:
        """Evaluation has entries of its own, so that it cannot change the training."""
        content = np.array(sequence.ids, np.int32).tobytes() + bytes((*sequence.trained, use))
        return hashlib.blake2b(content + digests(sequence.ids), digest_size=16).digest()

    def knows(self, sequences: list[Sequence], learn: bool) -> bool:
        return all(self._key(sequence, learn) in self._known for sequence in sequences)

    def exchange(
        self,
        sequences: list[Sequence],
        learn: bool,
        results: dict[Reading, Tensor],
        device: torch.device,
    ) -> None:
        """Take the reference's log-probs from a micro-batch's results, or else put them there."""
        keys = [self._key(sequence, learn) for sequence in sequences]
        if REFERENCE_LOGPROBS not in results:
            parts = [np.zeros(0, np.float32), *(self._known[key] for key in keys)]
            results[REFERENCE_LOGPROBS] = put(np.concatenate(parts), device)
        elif keys and self._size <= self._limit:
            sizes = [sequence.num_trained for sequence in sequences]
            self._fresh.append((keys, sizes, results[REFERENCE_LOGPROBS]))

    def scoring(self, learner: Learner, step: list[Sequence], learn: bool) -> Score:
        """The `score` for `graftwork_before_step`: it remembers the step's own sequences."""

        def score(sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
            given = list(sequences)
            if model != "reference" or not step or given != step:
                return learner.score(given, model)
            # Entries of their own again, since the loss must meet the policy's very rounding.
            keys = [self._key(sequence, 2 + learn) for sequence in given]
            if not all(key in self._known for key in keys):
                scores = learner.score(given, model)
                self._add(keys, [s.num_trained for s in given], scores.logprobs.cpu().numpy())
                return scores
            kept = torch.as_tensor(np.concatenate([self._known[key] for key in keys]))

            def read(reading: Reading) -> Tensor:
                if reading == REFERENCE_LOGPROBS:
                    return kept.to(learner.device)
                found: Tensor = getattr(learner.score(given, model), reading.field)
                return found

            return ModelScores(model, read)

        return score

    def share(self) -> None:
        """After a step: in the next epoch, a row may fall to any process."""
        fresh = [(keys, sizes, values.cpu().numpy()) for keys, sizes, values in self._fresh]
        self._fresh = []
        for notes in self._processes.gather(fresh):
            for note in notes:
                self._add(*note)

    def _add(self, keys: list[bytes], sizes: list[int], values: np.ndarray) -> None:
        for key, part in zip(keys, np.split(values, np.cumsum(sizes)), strict=False):
            if key not in self._known:
                self._known[key] = part
                self._size += len(part)
        if self._size > self._limit:  # a part would seldom hold all of a step
            self._known.clear()

    def mark(self) -> tuple[int, int]:
        return len(self._known), self._size

    def rewind(self, mark: tuple[int, int]) -> None:
        """Forget what has been added since `mark`, by a step that failed."""
        self._fresh = []
        while len(self._known) > mark[0]:
            self._known.popitem()
        if self._size <= self._limit:  # else it has been emptied for good
            self._size = mark[1]

    def state_dict(self) -> dict[str, Any]:
        return {
            "keys": np.frombuffer(b"".join(self._known), np.uint8),
            "sizes": np.array([len(part) for part in self._known.values()], np.int64),
            "values": np.concatenate([np.zeros(0, np.float32), *self._known.values()]),
            "size": self._size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys = [key.tobytes() for key in state["keys"].reshape(-1, 16)]
        self._add(keys, state["sizes"].tolist(), state["values"])
        self._size = state["size"]


def make_cache(
    settings: CoreOptions, reference: Model | None, rows: int, processes: Processes, is_online: bool
) -> ReferenceCache | None:
    """By default, for an offline run that sees rows again."""
    if reference is None or reference.trained or settings.sync_ref_model:
        return None
    if settings.precompute_ref_log_probs is not None:
        return ReferenceCache(processes, inf) if settings.precompute_ref_log_probs else None
    steps = settings.max_steps
    epochs = steps * settings.batch_size / rows if steps else settings.num_train_epochs
    repeats = epochs > 1 or settings.eval_steps
    return ReferenceCache(processes, MOST_CACHED) if repeats and not is_online else None
