"""Finds out, before a run, which of the fast paths are exact for a model."""

from collections.abc import Iterable
from typing import Any, get_args

import torch
from torch import Tensor

from graftwork.api.errors import GraftworkError, ModelError, describe
from graftwork.api.media import Processor, media_in
from graftwork.api.records import Sequence
from graftwork.api.scores import Reading
from graftwork.model.adapters import needs_own_forward, unwrapped
from graftwork.model.casts import is_narrow
from graftwork.model.cpu_linear import CpuLinear
from graftwork.model.hardware import in_full_fp32, is_out_of_memory
from graftwork.model.media import Embedder, TwoWay
from graftwork.model.network import Network
from graftwork.model.prefixes import Prefix, PrefixLayout
from graftwork.model.scorer import Scorer
from graftwork.model.tree import build_tree

# Two branches with a common prefix, and a second root. The first branch comes first in the row.
PROBE_PATHS: list[tuple[int, ...]] = [(1, 2, 3, 4, 5, 6), (1, 2, 7, 6, 5), (7, 3, 1)]


@in_full_fp32()
def prepare(model: Any, *, classifier: bool = False) -> Network:
    """Wrap a model, having checked our ways of running it against its own forward pass."""
    name = type(model).__name__
    try:
        try:
            network = Network(model, classifier=classifier)
        except RuntimeError as error:  # it reads a 16-bit weight without calling its layer
            if is_out_of_memory(error) or not is_narrow(model):
                raise
            network = Network(model, classifier=classifier, whole_layers=True)
        exact = _head_is_exact(network)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{name} cannot be run as a backbone and a head ({error}).\n"
            "Use a decoder-only transformers model."
        ) from error
    if not exact:
        raise ModelError(
            f"The backbone and head of {name} do not reproduce its forward pass, or it is not "
            "causal, so its scores would be wrong.\nUse a decoder-only transformers model."
        )
    if needs_own_forward(model):
        network.why_no_tree = "its adapter acts on whole rows"
    else:
        network.why_no_tree = _config_reason(network.config) or _probe_reason(network)
    network.cpu_linear = CpuLinear(model)
    return network


@in_full_fp32()
@torch.no_grad()
def add_embedder(network: Network, processor: Processor, *, is_fixed: bool) -> None:
    """Find the way of running a row with an image that gives the model's own hidden states."""
    problem, outputs = "its own forward pass gives other results", list[Tensor]()
    try:
        ids, inputs = processor.sample()
        watch = network.backbone.register_forward_hook(lambda *a: outputs.append(a[2][0][0]))
        with watch, network.for_towers():
            on_device = {key: value.to(network.device) for key, value in inputs.items()}
            unwrapped(network.model).base_model(**on_device, use_cache=False)
        (sample,) = media_in(ids).values()
        embedder = network.embedder = Embedder(processor, sample, is_fixed)
        ways: Iterable[TwoWay] = get_args(TwoWay) if network.why_no_tree is None else ["no"]
        errors: dict[TwoWay, float] = {}
        for embedder.two_way in () if needs_own_forward(network.model) else ways:
            errors[embedder.two_way] = _error(network.states([ids], len(ids)).hidden, outputs[0])
            if errors[embedder.two_way] <= 1e-5:
                return
        if errors and min(errors.values()) <= 1e-3:
            embedder.two_way = min(errors, key=errors.__getitem__)
            return
    except Exception as error:  # whatever a family does that we do not know of
        if is_out_of_memory(error) or isinstance(error, GraftworkError):
            raise
        problem = describe(error)
    raise ModelError(
        f"{type(network.model).__name__} cannot be trained on images: {problem}.\n"
        "Use a model that puts images among the tokens' embeddings, with no adapter or with LoRA."
    )


def _error(found: Tensor, expected: Tensor) -> float:
    """Of the worst token, relative to its own size, since real models have huge outliers. In a long
    row a few are excused: rounding may send a token to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return float(errors.topk(min(1 + len(errors) // 32, 4)).values[-1])


def overflows(scorer: Scorer, sequences: Iterable[Sequence]) -> bool:
    """Whether some model gives numbers that are not finite for the start of a real row."""
    texts = (s.ids[: min([64, *s.media])] for s in sequences)
    ids = next((text for text in texts if len(text) > 1), PROBE_PATHS[0])
    readings = [
        Reading("values" if network.classifier else "logprobs", (name,))
        for name, network in scorer.networks.items()
    ]
    results = scorer.frozen([Sequence(ids, [False] + [True] * (len(ids) - 1))], readings)
    return not all(values.isfinite().all() for values in results.values())


def agree(first: Tensor, second: Tensor, tolerance: float = 2e-4) -> bool:
    return bool((first - second).abs().max() <= tolerance * second.abs().max())


@torch.no_grad()
def _head_is_exact(network: Network) -> bool:
    ids = torch.tensor(PROBE_PATHS[:1], device=network.device)
    hidden = network.run(ids).last_hidden_state[0]
    causal = agree(network.run(ids[:, :3]).last_hidden_state[0], hidden[:3], 1e-2)
    actual = network.head(hidden).float()
    with network.prepared():
        expected = network.model(input_ids=ids, use_cache=False).logits[0].float()
    if expected.dim() == 1:  # a sequence classifier: its own forward pass reports one position
        return causal and any(agree(position, expected) for position in actual)
    expected = expected[-len(hidden) :]  # an adapter may put virtual tokens first
    return causal and actual.shape == expected.shape and agree(actual, expected)


def _config_reason(config: Any) -> str | None:
    """Traits that show only on sequences longer than any probe."""
    if getattr(config, "attention_chunk_size", None):
        return "its attention works in fixed chunks"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention temperature depends on the position in the row"
    kinds = set(getattr(config, "layer_types", None) or ())
    others = kinds - {"full_attention", "sliding_attention"}
    return f"it has layers of type {', '.join(sorted(others))}" if others else None


def _probe_reason(network: Network) -> str | None:
    embedded: list[Tensor] = []

    def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    # First, since under FSDP a backward pass ends by releasing the embedding.
    with torch.no_grad():
        rows = [path + (0,) * (len(PROBE_PATHS[0]) - len(path)) for path in PROBE_PATHS]
        alone = network.run(torch.tensor(rows, device=network.device)).last_hidden_state
    hook = network.model.get_input_embeddings().register_forward_hook(watch)
    try:
        with torch.enable_grad():
            tree, prefix = build_tree(PROBE_PATHS), Prefix(PROBE_PATHS[0][:1], 1, in_lockstep=True)
            layout = PrefixLayout(prefix, tree, network.device, tree.paths[0][:1])
            hidden = network.run_tree(tree, layout)[0].last_hidden_state[0]
            attends_once = {*layout.calls.values()} == {1}
            sibling = hidden[tree.paths[1][-1]]
            # Unequal weights, because the plain sum of a normalised vector may be constant.
            weights = torch.arange(len(sibling), device=sibling.device).sin()
            (influence,) = torch.autograd.grad(sibling @ weights, embedded[0])
    except Exception as error:  # whatever the model tried to do with our stand-in for its mask
        if is_out_of_memory(error):
            raise
        return "its attention does not accept a prefix-tree mask"
    finally:
        hook.remove()
    # A gradient needs no tolerance: it is exactly 0 unless something crosses between branches.
    if influence[0, tree.paths[0][2:]].any():
        return "its state would leak between sequences that share a prefix"
    pairs = zip(tree.paths, alone, strict=True)
    if not all(agree(hidden[nodes], row[: len(nodes)]) for nodes, row in pairs):
        return "prefix sharing changes its outputs"
    network.keeps_prefixes = attends_once and network.rope_switch is None
    return None
