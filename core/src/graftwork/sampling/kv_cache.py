"""The sampler's paged key-value cache, and attention that writes and reads it."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from graftwork.api.batch import put
from graftwork.model import varlen
from graftwork.model.attention import Kernel, additive_mask
from graftwork.model.tree import Tree
from graftwork.model.tree_attention import TreeLayout
from graftwork.sampling.fast_paths import BagAttention
from graftwork.sampling.pages import Admission

PAGE = 64


def uses_bag_attention(device: torch.device) -> bool:
    return device.type == "cpu"


def cache_itemsize(device: torch.device, precision: str) -> int:
    return 4 if precision == "fp32" or uses_bag_attention(device) else 2


class KvCache:
    """For each layer, keys and values of shape [pages, page, heads, size]."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.page = device, varlen.PAGE if varlen.is_available(device) else PAGE
        self.layers: list[list[Tensor]] = []
        self.pages = 0
        """It only grows, and its tensors move when it does."""

    def reserve(self, pages: int, limit: int) -> None:
        """It grows by 25% or more, or an agent would copy the cache at every turn."""
        if pages > self.pages:
            self.pages = max(pages, min(int(1.25 * self.pages), limit))
            for layer in self.layers:
                for stored, old in zip(grown := self._allocate(*layer), layer, strict=True):
                    stored[: len(old)] = old
                layer[:] = grown

    def _allocate(self, key: Tensor, value: Tensor) -> list[Tensor]:
        # Zeros, because a masked NaN left in empty memory would still poison the weighted sum.
        if not uses_bag_attention(self.device):
            return [t.new_zeros(self.pages, self.page, *t.shape[-2:]) for t in (key, value)]
        keys = key.new_zeros(self.pages, *key.shape[-2:], self.page, dtype=torch.float32)
        values = value.new_zeros(self.pages, value.shape[-2], self.page, value.shape[-1])
        return [keys.permute(0, 3, 1, 2), values.transpose(1, 2)]

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Store [tokens, heads, size] at [2, tokens] pages and offsets. Gives the whole layer."""
        if layer == len(self.layers):
            self.layers.append(self._allocate(key, value))
        (keys, values), (pages, offsets) = self.layers[layer], places
        keys[pages, offsets], values[pages, offsets] = key.to(keys.dtype), value
        return self.layers[layer]

    def copy_last_page(self, admission: Admission) -> None:
        """For a row whose source has all of its context."""
        if (index := admission.own_from // self.page) < len(admission.source_table):
            for stored in (stored for layer in self.layers for stored in layer):
                stored[admission.table[index]] = stored[admission.source_table[index]]

    def places(self, table: list[int], start: int, end: int) -> np.ndarray:
        """[2, tokens] The page and the offset in it of some of a row's tokens."""
        index, offsets = np.divmod(np.arange(start, end), self.page)
        return np.stack([np.array(table, np.int64)[index], offsets])


class PrefillLayout(TreeLayout):
    """Attention over a tree of contexts, which also stores each one's keys in its own pages."""

    def __init__(
        self, cache: KvCache, tree: Tree, rows: list[Admission], readers: Collection[Admission]
    ) -> None:
        """The `readers` are those of the rows whose prefix is in the cache already."""
        found, writes = np.zeros((2, len(tree.ids)), np.int64), []
        for path, row in zip(tree.paths, rows, strict=True):
            if row in readers:
                found[:, path[: row.length]] = cache.places(row.source_table, 0, row.length)
            places = cache.places(row.table, row.own_from, len(path))
            writes.append(np.vstack([path[row.own_from :], places]))
        super().__init__(tree, cache.device, found[0] > 0)
        self._cache, self._layer = cache, 0
        self._reads = put(found[:, self.known], cache.device)
        self._writes = put(np.concatenate(writes, 1), cache.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        if len(self.known):
            known = (stored[tuple(self._reads)] for stored in self._cache.layers[self._layer])
            key, value = map(self.joined, known, (key, value))
        written = (tensor[0].transpose(0, 1)[self._writes[0]] for tensor in (key, value))
        self._cache.write(self._layer, self._writes[1:], *written)
        self._layer += 1
        return super().attend(query, key, value, kernel)


class DecodeLayout:
    """Attention for the newest token of each row."""

    def __init__(self, cache: KvCache, positions: Tensor, tables: Tensor, length: int) -> None:
        """[rows] and [rows, pages]. No row has more than `length` tokens."""
        self._cache, self._tables, self._layer = cache, tables, 0
        pages = tables.gather(1, positions[:, None] // cache.page)[:, 0]
        self._places = torch.stack([pages, positions % cache.page])
        self._for_kernel = tables.int().contiguous(), positions.int() + 1
        self._bags = BagAttention(tables, length) if uses_bag_attention(cache.device) else None
        self._distance = positions[:, None] - torch.arange(length, device=cache.device)
        self._masks: dict[int | None, Tensor] = {}
        self.fallback: str | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        """The tokens may be in one row, or each in its own."""
        shape = query.transpose(1, 2).shape[:-1]
        query, key, value = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
        keys, values = self._cache.write(self._layer, self._places, key, value)
        self._layer += 1
        return self._read(query, keys, values, kernel).reshape(*shape, -1).transpose(1, 2)

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        if varlen.accepts(values):
            if not (reason := varlen.obstacle(query, values, kernel, varlen.check_paged)):
                return varlen.paged(query, keys, values, *self._for_kernel, kernel)
            self.fallback = f"Decoding copies each layer's cache to read it, since {reason}."
        length = self._distance.shape[1]
        if kernel.window not in self._masks:
            allowed = (self._distance >= 0) & (self._distance < (kernel.window or length))
            self._masks[kernel.window] = additive_mask(allowed, keys.dtype)[:, None, None]
        query, mask = query[:, :, None], self._masks[kernel.window]
        if self._bags is not None:
            return self._bags.attend(query, keys, values, mask, kernel)
        keys, values = (
            stored[self._tables].flatten(1, 2)[:, :length].transpose(1, 2)
            for stored in (keys, values)
        )
        return kernel(query, keys, values, mask)
