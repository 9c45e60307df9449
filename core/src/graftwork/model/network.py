"""A transformers model as a backbone and a head that can be run apart.

Nothing here stays on the model: between calls it is an ordinary transformers model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from graftwork.api.batch import put
from graftwork.api.errors import ModelError
from graftwork.api.media import MediaToken
from graftwork.model.adapters import expert_adapters, needs_own_forward, unwrapped
from graftwork.model.attention import Layout, routed, use_torch_attention
from graftwork.model.casts import Casts, decoder_layers
from graftwork.model.copies import Forwards, forwarded, replaced
from graftwork.model.cpu_linear import CpuLinear
from graftwork.model.dropout import Dropout
from graftwork.model.embeddings import Change, changed
from graftwork.model.hardware import autocast, product_dtype
from graftwork.model.heads import classifying_layer
from graftwork.model.linear import chunked_linear
from graftwork.model.media import Embedder, run_ends
from graftwork.model.multimodal import backbone_of, head_layers
from graftwork.model.prefixes import Prefix
from graftwork.model.savings import Savings, dense_mlps, in_tiles, on_host, recomputed
from graftwork.model.token_rows import TrainedRows
from graftwork.model.tree import Indices, Path, Tree, build_tree
from graftwork.model.tree_attention import TreeLayout


@attrs.frozen(eq=False)
class States:
    """The backbone's results for some paths."""

    hidden: Tensor
    """[nodes, hidden size]"""
    nodes: list[Indices]
    """For each path, the nodes of its tokens."""
    router_logits: list[Tensor]
    """[nodes, experts] for each layer, if they were asked for."""


class Network(nn.Module):
    def __init__(
        self,
        model: Any,
        *,
        classifier: bool = False,
        whole_layers: bool = False,
        like: "Network | None" = None,
    ):
        """`whole_layers` is for `Casts`. A model `like` another takes its traits."""
        super().__init__()
        if getattr(plain := unwrapped(model), "use_kernels", False):
            plain.use_kernels = False  # the Hub's kernels for eval mode may have no backward pass
        # Never in training mode: dropout would make every score a random number.
        self.model = model.eval()
        self.classifier: bool = like.classifier if like else classifier
        self.casts: Casts = Casts(
            model, whole_layers=like.casts.whole_layers if like else whole_layers
        )
        self.savings = Savings()
        self.why_no_tree: str | None = like.why_no_tree if like else None
        """Why the prefix tree is not exact for this model, if it is not."""
        self.keeps_prefixes: bool = like.keeps_prefixes if like else False
        """Whether each layer attends once, so that its keys can be kept for a later pass."""
        self.notify: Callable[[str], None] = lambda notice: None
        """Is told whenever a fast path cannot be taken."""
        self.embedder: Embedder | None = None
        """If the run has images."""
        self._tower_casts: Casts | None = None
        self.dropout: Dropout | None = None
        """The adapter's dropout, applied only in passes that have a gradient."""
        self.max_over_ranks: Callable[[int], int] | None = None
        """Under FSDP, where all ranks must make equally many calls: the maximum over ranks."""
        self.cpu_linear: CpuLinear | None = None
        """None during the probe, which needs torch's own rounding, and while decoding."""
        use_torch_attention(model)
        if getattr(self.config, "attn_logit_softcapping", None):
            # Older releases of transformers default to SDPA, which silently leaves the cap out.
            self.config._attn_implementation = "eager"
        self._layers = decoder_layers(self.backbone)
        self._mlps, self._expert_adapters = dense_mlps(self._layers), expert_adapters(model)
        self._trained_rows = TrainedRows(model)
        self.embeddings: int = self.model.get_input_embeddings().weight.shape[0]
        self.rope_switch = _rope_switch(self.config)
        """With longrope, the length above which a whole call uses other position embeddings."""
        self._output_type: Any = like and like._output_type
        self.width: int = like.width if like else self._first_pass()
        """The size of the vocabulary, or the number of labels."""

    @torch.no_grad()
    def _first_pass(self) -> int:
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        with self.prepared():
            output = self.backbone(input_ids=ids, use_cache=False)
        self._output_type = type(output)
        return self.head(output.last_hidden_state[0]).shape[-1]

    @property
    def backbone(self) -> Any:
        return backbone_of(self.model)

    @property
    def config(self) -> Any:
        return self.backbone.config

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def decodes_as_tree(self) -> bool:
        # With longrope, cached keys go stale when a row grows past the switch.
        return self.why_no_tree is None and self.rope_switch is None

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Surrounds any call of the model, or of a part of it."""
        with forwarded(self._trained_rows.forwards), ExitStack() as stack:
            if self._uses_cpu_linear:
                assert self.cpu_linear is not None
                stack.enter_context(self.cpu_linear.applied())
            with self.casts.applied(), self.casts.swapped(self.model):
                yield

    @contextmanager
    def for_towers(self) -> Iterator[None]:
        """As `prepared`, for a call that reads an image."""
        casts = self._tower_casts or Casts(self.model, whole_layers=True, of_towers=True)
        self._tower_casts = casts
        with self.prepared(), casts.applied(), casts.swapped(self.model):
            yield

    @property
    def _uses_cpu_linear(self) -> bool:
        is_fp16 = product_dtype(self.device) == torch.float16
        return self.cpu_linear is not None and self.device.type == "cpu" and not is_fp16

    def run(self, ids: Tensor, layout: Layout | None = None, **inputs: Any) -> Any:
        """One call of the backbone."""
        backbone, savings = self.backbone, self.savings
        dropout = self.dropout if torch.is_grad_enabled() else None
        if layout is not None:  # or transformers syncs with the host to look for packed rows
            inputs["attention_mask"] = torch.ones_like(ids, dtype=torch.bool)

        # No two of these may refer to each other. The cycle would hold the layout, and with it the
        # sampler's whole cache, until Python's collector happens to run.
        @contextmanager
        def entered(part: nn.Module, tokens: slice = slice(None)) -> Iterator[None]:
            """Entered again when a part is recomputed, which is after `run` has returned."""
            with routed(backbone.config, layout), self.prepared(), ExitStack() as stack:
                if part is not backbone:
                    stack.enter_context(self.casts.swapped(part))
                if dropout is not None:
                    places = torch.arange(ids.shape[1], device=ids.device)
                    positions = inputs.get("position_ids", places)[..., tokens]
                    positions = positions.amax(0) if positions.dim() == 3 else positions
                    stack.enter_context(dropout.applied(part, ids[:, tokens], positions))
                yield

        def tiled(mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            def tile(hidden: Tensor, tokens: slice) -> Any:
                with entered(mlp, tokens):
                    return type(mlp).forward(mlp, hidden)

            if len(args) != 1 or kwargs or args[0].shape[:-1] != ids.shape:
                return type(mlp).forward(mlp, *args, **kwargs)
            return in_tiles(tile, args[0], savings.mlp_tile_tokens)

        is_long = 0 < savings.mlp_tile_tokens < ids.shape[1]
        tiles: Forwards = {mlp: partial(tiled, mlp) for mlp in self._mlps if is_long}

        def checkpointed(part: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            def replay(*args: Any) -> Any:
                with entered(part), forwarded(tiles):
                    return forward(*args, **kwargs)

            with on_host(self.device) if savings.activation_offloading else nullcontext():
                return recomputed(replay, *args)

        with entered(backbone), forwarded(tiles), ExitStack() as stack:
            # transformers' own checkpointing works only in training mode, with dropout on.
            for part in self._recomputed_parts() if torch.is_grad_enabled() else ():
                forward = partial(checkpointed, part, part.forward)
                stack.enter_context(replaced(vars(part), "forward", forward))
            if not needs_own_forward(self.model):
                output = backbone(input_ids=ids, **{"use_cache": False, **inputs})
                if layout is not None and layout.fallback:
                    self.notify(layout.fallback)
                return output
            outputs: list[Any] = []
            stack.enter_context(backbone.register_forward_hook(lambda *a: outputs.append(a[2])))
            last_logits_only = {} if self.classifier else {"logits_to_keep": 1}
            self.model(
                input_ids=ids, attention_mask=torch.ones_like(ids), **last_logits_only, **inputs
            )
            # Without the adapter's virtual tokens.
            outputs[0].last_hidden_state = outputs[0].last_hidden_state[:, -ids.shape[1] :]
            return outputs[0]

    def _recomputed_parts(self) -> list[nn.Module]:
        if self.savings.gradient_checkpointing:
            return self._layers
        # Casts of experts, and the copies to which PEFT adds its update, would be a second model
        # if they were kept for the backward pass, and under FSDP an unsharded one.
        can_recompute = not needs_own_forward(self.model)
        copying = can_recompute and list(filter(self.casts.copies_matrices, self._layers))
        return copying or self._expert_adapters

    def run_tree(
        self, tree: Tree, layout: TreeLayout, changes: list[Change] | None = None, **inputs: Any
    ) -> tuple[Any, list[Indices]]:
        """Also gives, for each path, where its tokens are in the output, as far as they are run."""
        ids, depths = put(np.stack([tree.ids, tree.depths])[:, layout.nodes], self.device)
        if self.embedder is not None and (layers := self.embedder.two_way) != "no":
            ends = run_ends(tree.given, tree.paths, len(tree.ids))
            has_images = (ends[layout.nodes] > layout.nodes).any()
            layout.two_way = (ends, layers == "sliding") if has_images else None
        with self._embedded(tree.given, tree.paths, ids[None], layout.nodes, changes) as (
            ids,
            more,
        ):
            output = self.run(ids, layout, **{"position_ids": depths[None], **inputs, **more})
        return output, [np.searchsorted(layout.nodes, path) for path in tree.paths]

    def next_position(self, path: Path) -> int:
        return int(self.embedder.positions(self, path)[0, -1]) if self.embedder else len(path)

    def _run_rows(
        self, paths: list[Path], changes: list[Change] | None, inputs: dict[str, Any]
    ) -> tuple[Any, list[Indices]]:
        """Padding on the right needs no mask: a causal model never looks at it."""
        width = len(paths[0])
        ids = put([path + (int(path[-1]),) * (width - len(path)) for path in paths], self.device)
        nodes = [row * width + np.arange(len(path)) for row, path in enumerate(paths)]
        with self._embedded(paths, nodes, ids, np.arange(ids.numel()), changes) as (ids, more):
            return self.run(ids, **inputs, **more), nodes

    @contextmanager
    def _embedded(
        self,
        paths: list[Path],
        nodes: list[Indices],
        ids: Tensor,
        run: Indices,
        changes: list[Change] | None,
    ) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        if self.embedder is None and any(MediaToken in map(type, path) for path in paths):
            raise ModelError(
                "A sequence has an image, and the run began with only text.\nPut an image in a row "
                "of the dataset, so that the models are loaded with image support."
            )
        with ExitStack() as stack:
            given: tuple[Tensor, dict[str, Any]] = ids, {}
            if self.embedder is not None:
                given = stack.enter_context(self.embedder.applied(self, paths, nodes, ids, run))
            if changes:
                layer = self.backbone.get_input_embeddings()
                stack.enter_context(changed(layer, ids, nodes, changes))
            yield given

    def states(
        self,
        paths: list[Path],
        budget: int,
        *,
        router: bool = False,
        prefix: Prefix | None = None,
        changes: list[Change] | None = None,
    ) -> States:
        """Run the backbone over the paths: as a tree where that is exact, else as padded rows.

        With `changes`, one for each path's embeddings, they share nothing, and take no `prefix`.
        """
        inputs: dict[str, Any] = {"output_router_logits": router} if self.has_router else {}
        hidden, routers, offset = [], [], 0
        nodes: dict[int, Indices] = {}
        calls = self._group_into_calls(paths, budget)
        if self.max_over_ranks is not None and not self.decodes_as_tree:
            calls += [[]] * (self.max_over_ranks(len(calls)) - len(calls))
        for call in calls:
            call_paths = [paths[index] for index in call] or [(0,)]
            own = changes and [changes[index] for index in call]
            if self.why_no_tree is not None:
                output, call_nodes = self._run_rows(call_paths, own, inputs)
            elif own:
                tree = build_tree(call_paths, share=False)
                output, call_nodes = self.run_tree(
                    tree, TreeLayout(tree, self.device), own, **inputs
                )
            else:
                output, call_nodes = self._run_paths(call_paths, prefix, inputs)
            nodes |= {index: offset + path for index, path in zip(call, call_nodes, strict=False)}
            hidden.append(output.last_hidden_state.flatten(0, 1))
            routers.append([t.flatten(0, -2) for t in output.router_logits] if router else [])
            offset += len(hidden[-1])
        return States(
            torch.cat(hidden) if len(hidden) > 1 else hidden[0],
            [nodes[index] for index in range(len(paths))],
            [torch.cat(layer) for layer in zip(*routers, strict=True)],
        )

    def _run_paths(
        self, paths: list[Path], prefix: Prefix | None, inputs: dict[str, Any]
    ) -> tuple[Any, list[Indices]]:
        tree = build_tree(paths)
        if prefix is None:
            return self.run_tree(tree, TreeLayout(tree, self.device), **inputs)
        if prefix.needs_own_call and paths != [prefix.path]:
            self._run_paths([prefix.path], prefix, inputs)
        return self.run_tree(tree, prefix.layout(tree, self.device), **inputs)

    def _group_into_calls(self, paths: list[Path], budget: int) -> list[list[int]]:
        """The indices of the paths in each call of the backbone, longest first."""
        calls: list[list[int]] = []
        for index in sorted(range(len(paths)), key=lambda i: -len(paths[i])):
            length = len(paths[index])
            width = len(paths[calls[-1][0]]) if calls else 0
            crosses_switch = length <= (self.rope_switch or 0) < width
            fits = bool(calls) and not crosses_switch
            if fits and self.why_no_tree is not None:
                fits = (len(calls[-1]) + 1) * width <= budget and length >= 0.75 * width
            if not fits:
                calls.append([])
            calls[-1].append(index)
        return calls

    @property
    def has_router(self) -> bool:
        return hasattr(self.config, "output_router_logits")

    def _forward_from_hidden(self, hidden: Tensor, **outputs: Any) -> Any:
        """Run the model's own forward pass, with the backbone replaced by one that returns
        `hidden`.

        Whatever a family does after its backbone (a scale, a soft cap, an adapter on the head) is
        then done by its own code.
        """
        output = self._output_type(last_hidden_state=hidden[None], **outputs)
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        inputs = {"output_router_logits": bool(outputs)} if self.has_router else {}
        skip_backbone = replaced(vars(self.backbone), "forward", lambda *_, **__: output)
        with skip_backbone, self.prepared():
            return self.model(input_ids=ids, use_cache=False, **inputs)

    def head(self, hidden: Tensor) -> Tensor:
        """[n, hidden size] -> [n, vocabulary] in autocast's precision, or [n, labels] in fp32."""
        if self.classifier:
            with autocast(self.device, "fp32"), self.prepared():
                outputs: Tensor = classifying_layer(self.model)(hidden.float())
            return outputs
        logits: Tensor = self._forward_from_hidden(hidden).logits.squeeze(0)
        return logits

    def chunked_head(self) -> Callable[[Tensor], Tensor]:
        """`head`, for the chunks of one pass."""
        on_cpu = self.cpu_linear.forwards if self.cpu_linear and self._uses_cpu_linear else {}
        forwards: Forwards = {
            layer: chunked_linear(layer)
            for part in head_layers(self.model)
            for layer in part.modules()
            if type(layer) is nn.Linear and layer.weight.requires_grad and layer not in on_cpu
        }

        def head(hidden: Tensor) -> Tensor:
            with forwarded(forwards):
                return self.head(hidden)

        return head

    def router_loss(self, states: States) -> Tensor:
        """[paths] The load-balancing loss that the model would report for each path alone."""
        losses = []
        for path in states.nodes:
            nodes = put(path, self.device)
            logits = tuple(layer[nodes] for layer in states.router_logits)
            losses.append(
                self._forward_from_hidden(states.hidden[:1].detach(), router_logits=logits).aux_loss
            )
        return torch.stack(losses)


def _rope_switch(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # one set, or one for each type of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
    return None
