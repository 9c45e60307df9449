"""Puts images into a backbone's input: their features replace their placeholders' embeddings."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, Protocol

import attrs
import numpy as np
import torch
from torch import Tensor

from graftwork.api.batch import put
from graftwork.api.media import Media, MediaToken, Processor, media_in
from graftwork.model.hardware import product_dtype
from graftwork.model.savings import recomputed
from graftwork.model.tree import Indices, Path

CACHE_BYTES = 2**30
"""Of a frozen tower's features, in host memory."""
_MOST_POSITIONS = 4096

TwoWay = Literal["no", "sliding", "all"]
"""In which layers an image's tokens see each other both ways."""


class Host(Protocol):
    """The network that the images are for."""

    model: Any

    @property
    def backbone(self) -> Any: ...

    @property
    def device(self) -> torch.device: ...

    def for_towers(self) -> AbstractContextManager[None]: ...


@attrs.define(eq=False)
class Embedder:
    """Each image is encoded alone, so its features do not depend on its company or on the cache."""

    processor: Processor
    sample: Media
    is_fixed: bool
    """Whether the tower never changes, so that features can be kept and models can share them."""
    two_way: TwoWay = "no"
    _features: OrderedDict[object, Tensor] = attrs.field(factory=OrderedDict)
    _positions: OrderedDict[str, Indices | None] = attrs.field(factory=OrderedDict)
    """Both go by digest, since a `Media` may hold its whole file."""

    def _encode(self, host: Host, media: Media) -> Tensor:
        with host.for_towers():
            features, self._positions[media.digest] = self.processor.encode(
                host.model, host.backbone, media
            )
        if len(self._positions) > _MOST_POSITIONS:
            self._positions.popitem(last=False)
        return features

    def _features_of(self, host: Host, media: Media) -> Tensor:
        if not self.is_fixed:  # recomputed, so that one image's activations are held at a time
            # torch restores autocast for the device of its tensor arguments, or else for CUDA.
            on_device = torch.empty(0, device=host.device)
            return recomputed(lambda _: self._encode(host, media), on_device)
        dtype = product_dtype(host.device)
        if (key := (media.digest, media.size, dtype)) not in self._features:
            with torch.no_grad():
                self._features[key] = self._encode(host, media).to("cpu", dtype)
            held = sum(features.nbytes for features in self._features.values())
            while held > CACHE_BYTES and len(self._features) > 1:
                held -= self._features.popitem(last=False)[1].nbytes
        self._features.move_to_end(key)
        return put(self._features[key], host.device)

    def _offsets(self, host: Host, media: Media) -> Indices | None:
        if media.digest not in self._positions:
            with torch.no_grad():
                self._encode(host, media)
        self._positions.move_to_end(media.digest)
        return self._positions[media.digest]

    def positions(self, host: Host, path: Path) -> Indices:
        """[components, tokens + 1] With M-RoPE an image has rows and columns, and what follows
        goes on from the largest of those."""
        usual = self._offsets(host, self.sample)
        positions = np.tile(np.arange(len(path) + 1), (1 if usual is None else len(usual), 1))
        for start, media in media_in(path).items() if usual is not None else ():
            offsets: Any = self._offsets(host, media)
            positions[:, start + media.size :] += offsets.max() + 1 - media.size
            positions[:, start : start + media.size] = positions[0, start] + offsets
        return positions

    @contextmanager
    def applied(
        self, host: Host, paths: list[Path], nodes: list[Indices], ids: Tensor, run: Indices
    ) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Surrounds a call of the backbone, and gives its ids and further arguments.

        `nodes` are those of each path, and `run` those that `ids` holds, in order.
        """
        tokens = {
            int(node): token
            for path, own in zip(paths, nodes, strict=True)
            for node, token in zip(own, path, strict=True)
            if type(token) is MediaToken
        }
        found = {at: tokens[node] for at, node in enumerate(run.tolist()) if node in tokens}
        starts, size = dict[Media, int](), 0
        for media in dict.fromkeys(token.media for token in found.values()):
            starts[media], size = size, size + media.size
        # Every process must give a trained tower a gradient, or the others would wait for it.
        is_needed = torch.is_grad_enabled() and not self.is_fixed
        parts = [self._features_of(host, media) for media in starts or [self.sample] * is_needed]
        arguments = self._position_ids(host, paths, nodes, run, ids.shape) if tokens else {}
        if not parts:
            yield ids, arguments
            return
        chosen = [[*found], [starts[token.media] + token.index for token in found.values()]]
        places, rows = put(np.array(chosen, np.int64), host.device)
        mask = torch.zeros_like(ids, dtype=torch.bool).flatten().index_fill(0, places, True)
        features, more = self.processor.arguments(torch.cat(parts)[rows], mask.view_as(ids))

        def put_in(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return output.flatten(0, 1).index_copy(0, places, features.to(output)).view_as(output)

        # A placeholder may have no embedding, and Gemma 4 gives its layers the padding's instead.
        padding = getattr(host.backbone.config, "pad_token_id", None) or 0
        with host.backbone.get_input_embeddings().register_forward_hook(put_in):
            yield ids.masked_fill(mask.view_as(ids), padding), arguments | more

    def _position_ids(
        self, host: Host, paths: list[Path], nodes: list[Indices], run: Indices, shape: torch.Size
    ) -> dict[str, Any]:
        each = [self.positions(host, path)[:, :-1] for path in paths]
        if len(each[0]) == 1:
            return {}
        positions = np.zeros((len(each[0]), run[-1] + 1), np.int64)
        for own, values in zip(nodes, each, strict=True):
            positions[:, own] = values
        return {"position_ids": put(positions[:, run], host.device).view(-1, *shape)}


def run_ends(paths: list[Path], nodes: list[Indices], size: int) -> Indices:
    """For each node, the last node of its unbroken run of placeholders; for text, itself."""
    ends = np.arange(size)
    for path, own in zip(paths, nodes, strict=True):
        for at in reversed(range(len(path) - 1)):
            if type(path[at]) is type(path[at + 1]) is MediaToken:
                ends[own[at]] = ends[own[at + 1]]
    return ends
