"""Computes a prompt once for all the passes that its completions take.

The first pass keeps each layer's keys and values of the prompt. Later passes attend to those, and
collect their gradient. The last pass takes that gradient back through the prompt.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise

import attrs
import numpy as np
import torch
from torch import Tensor

from graftwork.api.batch import put
from graftwork.api.media import MediaToken, media_in
from graftwork.api.records import Sequence, shared_length
from graftwork.model.attention import Kernel
from graftwork.model.tree import Path, Tree
from graftwork.model.tree_attention import TreeLayout

LEAST_SAVED = 256
"""In tokens. Less than that does not pay for a call of its own."""


@attrs.define(eq=False)
class Prefix:
    """The untrained tokens that begin sequences in several consecutive passes."""

    path: Path
    passes: int
    in_lockstep: bool
    """Whether all ranks must make the same calls, forward and backward, as under FSDP. Then the
    prefix has no call of its own, but is in the first pass's tree and again in the last's."""
    done: int = 0
    kept: dict[object, list[Tensor]] = attrs.field(factory=dict)
    """For each layer, keys and values of [tokens, heads, size], cut from their graph."""
    originals: dict[object, list[Tensor]] = attrs.field(factory=dict)
    """The same with their graph, if the prefix has had a call of its own."""

    @property
    def needs_own_call(self) -> bool:
        return not (self.done or self.in_lockstep)

    def layout(self, tree: Tree, device: torch.device) -> TreeLayout:
        size, is_last = len(self.path), self.done == self.passes - 1
        nodes = next(
            own[:size]
            for own, path in zip(tree.paths, tree.given, strict=True)
            if path[:size] == self.path
        )
        if tree.given == [self.path] or (self.in_lockstep and (is_last or not self.done)):
            return PrefixLayout(self, tree, device, nodes)
        return _SuffixLayout(self.originals if is_last else self.kept, tree, device, nodes)


class PrefixLayout(TreeLayout):
    """A call that computes the prefix."""

    def __init__(self, prefix: Prefix, tree: Tree, device: torch.device, nodes: np.ndarray) -> None:
        super().__init__(tree, device)
        self._prefix, self._nodes = prefix, put(nodes, device)
        self.calls = Counter[object]()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        prefix, layer = self._prefix, kernel.layer
        self.calls[layer] += 1
        if layer not in prefix.kept:
            both = [tensor.squeeze(0).transpose(0, 1) for tensor in (key, value)]
            prefix.kept[layer] = [
                _leaf(t, None if prefix.needs_own_call else self._nodes) for t in both
            ]
            prefix.originals |= {layer: both} if prefix.needs_own_call else {}
        for tensor, leaf in zip((key, value), prefix.kept[layer], strict=True):
            if tensor.requires_grad:
                tensor.register_hook(partial(_add_collected, leaf, self._nodes))  # type: ignore[no-untyped-call]
        return super().attend(query, key, value, kernel)


def _leaf(tensor: Tensor, nodes: Tensor | None) -> Tensor:
    leaf = tensor.detach() if nodes is None else tensor.detach().index_select(0, nodes)
    if tensor.requires_grad:
        leaf.requires_grad_().grad_dtype = torch.float32
    return leaf


def _add_collected(leaf: Tensor, nodes: Tensor, gradient: Tensor) -> Tensor:
    if leaf.grad is None:
        return gradient
    collected, leaf.grad = leaf.grad.to(gradient.dtype), None
    return gradient.index_add(2, nodes, collected.transpose(0, 1)[None])


class _SuffixLayout(TreeLayout):
    """A call that runs only what follows the prefix."""

    def __init__(
        self, given: dict[object, list[Tensor]], tree: Tree, device: torch.device, nodes: np.ndarray
    ) -> None:
        super().__init__(tree, device, np.isin(np.arange(len(tree.ids)), nodes))
        self._given = given

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        key, value = map(self.joined, self._given[kernel.layer], (key, value))
        return super().attend(query, key, value, kernel)


def prefixes(microbatches: list[list[Sequence]], *, in_lockstep: bool) -> Iterator[Prefix | None]:
    """For each micro-batch in turn, the longest prefix that it shares with its neighbours."""
    shared = [_shared(*pair) for pair in pairwise(microbatches)]
    runs, start = [], 0
    for path, same in groupby(shared):
        runs.append((path, range(start, (start := start + len([*same])) + 1)))
    chosen: list[Prefix | None] = [None] * len(microbatches)
    for path, indices in sorted(runs, key=lambda run: -len(run[0])):
        members = [index for index in indices if chosen[index] is None]
        for sequence in (sequence for index in members for sequence in microbatches[index]):
            if shared_length(path, sequence.ids) > (unread := _unread(sequence)):
                path = path[:unread]
        for start, media in media_in(path).items():  # an image may attend both ways
            if sum(type(token) is MediaToken for token in path[start:]) < media.size:
                path = path[:start]
        if (len(members) - 1 - in_lockstep) * len(path) >= LEAST_SAVED and path:
            prefix = Prefix(path, len(members), in_lockstep)
            for index in members:
                chosen[index] = prefix
    for one, same_passes in groupby(chosen):
        if one is None:
            yield from same_passes
            continue
        try:
            for _ in same_passes:
                yield one
                one.done += 1
        finally:  # a checkpointed graph refers back to the prefix, and would never be collected
            one.kept.clear()
            one.originals.clear()


def _unread(sequence: Sequence) -> int:
    """How many of its first tokens have hidden states that no score is read from."""
    return sequence.trained.index(True) - 1 if True in sequence.trained else 0


def _shared(before: list[Sequence], after: list[Sequence]) -> Path:
    if not (before and after):
        return ()
    last, first = before[-1], after[0]
    return last.ids[: min(shared_length(last.ids, first.ids), _unread(last), _unread(first))]
