"""A model's sizes, read off an empty copy of it."""

import copy
import re
from typing import Any

import attrs
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from graftwork.model import multimodal, quantised, targets
from graftwork.model.adapters import is_adapted, unwrapped
from graftwork.model.casts import decoder_layers
from graftwork.model.heads import Head
from graftwork.model.loading import Loader, cached_values, is_name, quietly
from graftwork.model.savings import dense_mlps


@attrs.frozen(kw_only=True)
class Sizes:
    """In numbers of values, not bytes. "Layer" is the largest decoder layer."""

    parameters: int
    itemsize: int
    """The bytes per parameter in the checkpoint."""
    trainable: int
    """The parameters that full fine-tuning trains."""
    adapter: int
    linear: int
    """The parameters of the layers' linear weights, which `load_in_4bit` quantises."""
    outside: int
    """The parameters outside the layers, such as the embedding and the head."""
    head: int
    outputs: int
    layers: int
    layer: int
    layer_experts: int
    hidden: int
    layer_inputs: int
    """The input widths of the layer's matrix products, summed."""
    layer_outputs: int
    dense_mlp: int
    """The part of `layer_inputs` and `layer_outputs` that MLP tiling applies to."""
    cached: int
    """The values per token in the KV cache."""
    is_paged: bool
    """Whether the sampler is sure to store a group's prompt once."""
    frozen_towers: int
    """The parameters of frozen vision towers. Trained towers count in `outside`."""
    tower_values: int
    """The activations per image token that the tower holds at once."""


def empty_model(source: Any, loader: Loader, head: Head) -> Any:
    """The model on the meta device. A model that is already loaded is returned as it is."""
    if not is_name(source):
        return source
    config = copy.deepcopy(loader.config(source))
    dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
    if head.num_labels is not None:
        config.num_labels = head.num_labels
    with torch.device("meta"), quietly():
        trust = loader.kwargs["trust_remote_code"]
        return head.factory(config).from_config(config, dtype=dtype, trust_remote_code=trust)


def _count(module: nn.Module) -> int:
    return sum(map(quantised.unpacked_size, module.parameters()))


def _products(module: nn.Module, active: int) -> list[tuple[int, int]]:
    """The inputs and outputs of each matrix product that a token goes through."""
    found: list[tuple[int, int]] = []
    for name, part in module.named_modules():
        expert = re.search(r"experts\.(\d+)", name)
        if "lora_" in name or (expert and int(expert[1]) >= active):
            continue
        if isinstance(part, nn.Linear):
            found.append((part.in_features, part.out_features))
        elif isinstance(part, Conv1D):
            found.append((part.nx, part.nf))
        elif targets.is_experts(part):
            fused = (p.shape for p in part.parameters(recurse=False) if p.dim() == 3)
            found += [(shape[2], shape[1]) for shape in fused] * active
    return found


def _tower_values(model: Any, is_trained: bool) -> int:
    """An image token covers several patches: 16, as in Gemma 3, unless the config says."""
    configs = model.config, getattr(model.config, "vision_config", None)
    names = "spatial_merge_size", "scale_factor", "pooling_kernel_size"
    side: int = next(filter(None, (getattr(c, n, None) for c in configs for n in names)), 4)
    towers = [tower for name, tower in multimodal.towers(model).items() if "audio" not in name]
    layers = [layer for tower in towers for layer in decoder_layers(tower)] or towers
    each = [sum(map(sum, _products(part, 1))) for part in (towers if is_trained else layers)]
    return side**2 * (sum(each) if is_trained else max(each, default=0))


def _adapter_size(model: Any, config: Any, towers_too: bool) -> int:
    """The adapter's parameters. Any other method than LoRA counts as LoRA of rank 16.

    Attaching it to the empty model would be far slower, and would import PEFT in every run.
    """
    rank = config.r if config and config.peft_type.value == "LORA" else 16
    named = getattr(config, "target_modules", None) or targets.ALL_LINEAR
    size = 0
    for name in targets.linear_layers(model, towers_too=towers_too):
        if named == targets.ALL_LINEAR or _matches(name, named):
            size += rank * sum(_products(model.get_submodule(name), 1)[0])
    if named == targets.ALL_LINEAR or getattr(config, "target_parameters", None):
        shared = max(rank // targets.active_experts(model.config), 1)
        shapes = (model.get_parameter(name).shape for name in targets.fused_experts(model))
        size += sum(shared * experts * (rows + columns) for experts, rows, columns in shapes)
    saved = getattr(config, "modules_to_save", None) or ()
    return size + sum(_count(m) for name, m in model.named_modules() if _matches(name, saved))


def _matches(name: str, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return re.fullmatch(wanted, name) is not None
    return any(f".{name}".endswith(f".{ending}") for ending in wanted)


def sizes_of(
    model: Any, adapter: Any, *, has_media: bool = False, train_towers: bool = False
) -> Sizes:
    """`adapter` is the PEFT config that it has or would get; None stands for the default."""
    base = unwrapped(model)
    backbone, active = multimodal.backbone_of(base), targets.active_experts(base.config)
    layers = decoder_layers(backbone) or [backbone]
    layer = max(layers, key=_count)
    products = _products(layer, active)
    towers = sum(map(_count, multimodal.towers(base).values()))
    frozen = set() if train_towers else multimodal.tower_weights(base)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad and p not in frozen)
    embedding, head = base.get_input_embeddings().weight, base.get_output_embeddings()
    outputs = base.config.num_labels if head is None else len(embedding)
    linear = (m for one in layers for m in one.modules() if isinstance(m, nn.Linear | Conv1D))
    return Sizes(
        parameters=_count(base),
        itemsize=embedding.itemsize,
        trainable=trained,
        adapter=trained if is_adapted(model) else _adapter_size(base, adapter, train_towers),
        linear=sum(quantised.unpacked_size(m.weight) for m in linear),
        outside=_count(base) - towers * (not train_towers) - sum(map(_count, layers)),
        head=outputs * embedding.shape[1],
        outputs=outputs,
        layers=len(layers),
        layer=_count(layer),
        layer_experts=sum(_count(m) for m in layer.modules() if targets.is_experts(m)),
        hidden=embedding.shape[1],
        layer_inputs=sum(inputs for inputs, _ in products),
        layer_outputs=sum(outputs for _, outputs in products),
        dense_mlp=sum(sum(p) for mlp in dense_mlps([layer]) for p in _products(mlp, active)),
        cached=cached_values(backbone.config),
        is_paged=backbone._supports_attention_backend
        and not getattr(backbone.config, "attention_chunk_size", None)
        and "longrope" not in str(getattr(backbone.config, "rope_parameters", None)),
        frozen_towers=towers if has_media and not train_towers else 0,
        tower_values=_tower_values(base, train_towers) if has_media else 0,
    )
