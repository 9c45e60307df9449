"""Serves stored rows in a fixed order."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import overload

import attrs
import numpy as np
from numpy.typing import NDArray

from graftwork.api.records import Row
from graftwork.data.store import Store

Parser = Callable[[Row], list[Row]]


@attrs.frozen
class Part:
    """Rows of one source."""

    store: Store
    indices: NDArray[np.int64]
    weight: float | None
    numbers: NDArray[np.int64]
    """For each row of the store, the number of the source's row that it came from."""
    is_stream: bool
    name: str

    def __getitem__(self, index: int) -> Row:
        row = self.store[int(self.indices[index])]
        return attrs.evolve(row, source=self.name) if self.name else row


class Dataset(Sequence[Row]):
    """Rows in an order that depends on nothing but the seed, so any step can be found again."""

    def __init__(self, parts: list[Part], *, shuffle: bool, seed: int) -> None:
        self.parts, self._shuffle, self._seed = parts, shuffle, seed
        self.quotas = [len(part.indices) for part in parts]
        """How many rows of an epoch each part gives."""
        if any(part.weight for part in parts):
            weights = np.array([part.weight or 1.0 for part in parts])
            bounds = np.rint(np.cumsum(weights) / weights.sum() * sum(self.quotas))
            self.quotas = np.diff(bounds, prepend=0).astype(int).tolist()
        self._cached: tuple[int, NDArray[np.int64]] | None = None

    def __len__(self) -> int:
        return sum(self.quotas)

    def __iter__(self) -> Iterator[Row]:
        """Each row once, in the order of the sources."""
        return (part[index] for part in self.parts for index in range(len(part.indices)))

    @property
    def fingerprint(self) -> str:
        quotas = Counter[Store]()  # the parts of one store count as one
        for part, quota in zip(self.parts, self.quotas, strict=True):
            quotas[part.store] += quota
        prints = str([store.fingerprint for store in quotas] + [str([*quotas.values()])])
        return hashlib.sha256(prints.encode()).hexdigest()

    @property
    def has_stream(self) -> bool:
        return any(part.is_stream for part in self.parts)

    @property
    def most_tokens(self) -> int:
        return max((part.store.most_tokens for part in self.parts), default=0)

    @property
    def largest_image(self) -> int:
        return max((part.store.largest_image for part in self.parts), default=0)

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.store.column_names))

    def by_source(self) -> dict[str, "Dataset"]:
        """Each row once. Those of sources without a name are together."""
        parts: dict[str, list[Part]] = {}
        for part in self.parts:
            if len(part.indices):
                parts.setdefault(part.name, []).append(attrs.evolve(part, weight=None))
        return {name: Dataset(own, shuffle=False, seed=self._seed) for name, own in parts.items()}

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        """In the order of `__iter__`."""
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index += len(self) if index < 0 else 0
        for part in self.parts:
            if 0 <= index < len(part.indices):
                return part[index]
            index -= len(part.indices)
        raise IndexError("there is no such row")

    def indices(self, start: int, stop: int) -> list[int]:
        """Part of the endless run of epochs."""
        indices = []
        for position in range(start, stop):
            epoch, offset = divmod(position, len(self))
            if self._cached is None or self._cached[0] != epoch:
                self._cached = epoch, self._order(epoch)
            indices.append(int(self._cached[1][offset]))
        return indices

    def rows(self, start: int, stop: int) -> list[Row]:
        return [self[index] for index in self.indices(start, stop)]

    def batch(self, number: int, size: int) -> list[Row]:
        """Batch `number`, from 0. An epoch's last batch is short: no row is lost or repeated."""
        epoch, index = divmod(number, ceil(len(self) / size))
        start = epoch * len(self)
        return self.rows(start + index * size, start + min((index + 1) * size, len(self)))

    def _permutation(self, size: int, *key: int) -> NDArray[np.int64]:
        if not self._shuffle:
            return np.arange(size)
        return np.random.default_rng([self._seed, *key]).permutation(size)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        """The index of each row. A part repeats only once it is used up."""
        drawn, before = [], 0
        for number, (part, quota) in enumerate(zip(self.parts, self.quotas, strict=True)):
            first, offset = divmod(epoch * quota, len(part.indices))
            passes = range(first, first + (offset + quota) // len(part.indices) + 1)
            order = np.concatenate(
                [self._permutation(len(part.indices), 1, number, p) for p in passes]
            )
            drawn.append(before + order[offset:][:quota])
            before += len(part.indices)
        rows = np.concatenate(drawn)
        if not self._shuffle and any(part.weight for part in self.parts):  # interleave evenly
            progress = np.concatenate(
                [(np.arange(quota) + 0.5) / max(quota, 1) for quota in self.quotas]
            )
            return rows[np.argsort(progress, kind="stable")]
        return rows[self._permutation(len(self), 2, epoch)]
