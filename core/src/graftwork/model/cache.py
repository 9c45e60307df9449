"""The sampler's key-value cache: one slot for each row being decoded."""

import numpy as np
import torch
from torch import Tensor

from graftwork.model.attention import Kernel, TreeLayout, additive
from graftwork.model.tree import Indices, Tree


class Cache:
    """For each layer, keys and values of shape [slots, heads, capacity, size].

    The rows being decoded fill the first slots, so a step works on a view and copies nothing.
    """

    def __init__(self) -> None:
        self._layers: list[list[Tensor]] = []
        self._slots = self._capacity = 0

    def reserve(self, slots: int, capacity: int) -> None:
        """Make room when rows are admitted, so that decoding never allocates."""
        if slots <= self._slots and capacity <= self._capacity:
            return
        self._slots, self._capacity = max(slots, self._slots), max(capacity, self._capacity)
        for layer in self._layers:
            for index, old in enumerate(layer):
                layer[index] = self._allocate(old)
                layer[index][: old.shape[0], :, : old.shape[2]] = old

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a masked NaN left in empty memory would still poison the weighted sum.
        return like.new_zeros(self._slots, like.shape[1], self._capacity, like.shape[3])

    def write(
        self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        """Store tokens [1, heads, tokens, size], and return the layer's keys and values."""
        if layer == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored[slots, :, positions] = new[0].transpose(0, 1)
        return self._layers[layer]

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._layers:
            for stored in layer:
                stored[target, :, :length] = stored[source, :, :length]


class PrefillLayout:
    """Attention over a tree of prompts that also copies each prompt's keys into its slot."""

    def __init__(self, cache: Cache, tree: Tree, slots: list[int], device: torch.device) -> None:
        self._cache, self._tree, self._layer = cache, TreeLayout(tree, device), 0
        nodes: Indices = np.concatenate(tree.paths)
        owners = np.repeat(slots, [len(path) for path in tree.paths])
        self._nodes, self._slots, self._positions = torch.as_tensor(
            np.stack([nodes, owners, tree.depths[nodes]]), device=device
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        copies = key[:, :, self._nodes], value[:, :, self._nodes]
        self._cache.write(self._layer, self._slots, self._positions, *copies)
        self._layer += 1
        return self._tree.attend(query, key, value, kernel)


class DecodeLayout:
    """Attention for a row that holds the newest token of each slot."""

    def __init__(self, cache: Cache, positions: list[int], device: torch.device) -> None:
        self._cache, self._layer = cache, 0
        self.positions = torch.tensor(positions, device=device)
        self._slots = torch.arange(len(positions), device=device)
        self._distance = self.positions[:, None] - torch.arange(max(positions) + 1, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        rows, length = self._distance.shape
        keys, values = self._cache.write(self._layer, self._slots, self.positions, key, value)
        self._layer += 1
        if kernel.window not in self._masks:
            allowed = (self._distance >= 0) & (self._distance < (kernel.window or length))
            self._masks[kernel.window] = additive(allowed, value.dtype)[:, None, None]
        cached = keys[:rows, :, :length], values[:rows, :, :length]
        return kernel(query.transpose(0, 2), *cached, self._masks[kernel.window]).transpose(0, 2)
