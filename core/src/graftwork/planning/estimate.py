"""The bytes that a job needs, by arithmetic. tests/benchmarks/memory.py compares it with traces."""

from collections import Counter
from math import ceil, log2

import attrs

from graftwork.learner.tensors import FILE_VALUES
from graftwork.model.media import CACHE_BYTES
from graftwork.model.packing import BUDGET, CPU_BUDGETS
from graftwork.model.savings import Savings
from graftwork.model.scorer import CHUNK, KEPT
from graftwork.model.tensor_files import FILE_BYTES
from graftwork.model.varlen import PAGE
from graftwork.planning.sizes import Sizes
from graftwork.sampling.fast_paths import MAX_PACKED

Parts = Counter[str]
"""Bytes by category, such as weights or activations."""
SAMPLER_RUNTIME = 1_500_000_000
"""The bytes that a sleeping server keeps on a GPU for its CUDA context and graphs."""


@attrs.frozen(kw_only=True)
class PlannedModel:
    """One of a run's models."""

    sizes: Sizes
    is_trained: bool = False
    is_adapted: bool = False
    bits: int | None = None
    """The bits per linear weight, if those are quantised."""
    shares_base: bool = False
    """Whether it shares the policy's frozen weights when the policy has an adapter."""
    follows: bool = False
    """Whether it is a reference that moves towards the policy."""
    is_whole: bool = False
    """Whether it stays unsharded under FSDP, as a reward model does."""

    @property
    def is_adapter_reference(self) -> bool:
        """Whether it is a frozen copy of the policy's adapter, on the policy's base."""
        return self.is_adapted and self.shares_base and not self.is_trained

    @property
    def changing(self) -> int:
        """How many of its parameters have fp32 copies."""
        if self.is_adapted:
            return self.sizes.adapter
        return self.sizes.trainable if self.is_trained or self.follows else 0

    @property
    def trained(self) -> int:
        return self.changing if self.is_trained else 0

    @property
    def embedding_share(self) -> float:
        """The fraction of its trained parameters that are in embeddings and heads."""
        return 0 if self.is_adapted else min(self.sizes.outside / max(self.sizes.trainable, 1), 1)

    @property
    def frozen_bytes(self) -> float:
        sizes = self.sizes
        if self.is_adapted and self.shares_base:
            return 0
        packed = sizes.linear if self.bits else 0
        plain = sizes.parameters - packed - (0 if self.is_adapted else self.changing)
        return plain * sizes.itemsize + packed * ((self.bits or 0) / 8 + 4 / 64)


@attrs.frozen(kw_only=True)
class Job:
    models: tuple[PlannedModel, ...]
    """The policy first."""
    precision: str
    on_cpu: bool
    processes: int
    state_bytes: float
    """The bytes of optimiser state per trained parameter."""
    state_is_paged: bool = False
    longest: int
    """The tokens of the longest example."""
    step_tokens: int
    completions: int = 0
    """How many completions the trainer could have waiting at once, over all processes."""
    shares_device: bool = False
    """Whether a plugin's sampler keeps a copy of the policy on each of the trainer's devices."""
    explorer_completions: int = 0
    """How many completions an explorer could have waiting at once."""
    explorer_rows: int = 0
    """How many of them it decodes at once on the trainer's device, or 0 if it is not there."""
    sampled_tokens: int = 0
    """The tokens of the longest prompt plus its completion."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    group_size: int = 1
    image_tokens: int = 0
    """The tokens of the largest image."""
    is_online: bool = False
    merges: bool = False
    may_quantise: bool = True

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def own_tokens(self) -> int:
        return ceil(self.step_tokens / self.processes)


@attrs.frozen(kw_only=True)
class Choices:
    savings: Savings
    strategy: str | None
    sampler_rows: int
    sampler_memory: int | None = None
    """The bytes that a plugin's sampler may use, if it shares the device."""


def _pass_tokens(job: Job, savings: Savings) -> int:
    budget = savings.microbatch_tokens or (CPU_BUDGETS[0] if job.on_cpu else BUDGET)
    return max(min(budget, job.own_tokens), job.longest)


def _sampler_weights(job: Job) -> int:
    policy = job.models[0]
    return int(policy.frozen_bytes if policy.bits else job.itemsize * policy.sizes.parameters)


def _explorer_bytes(job: Job) -> int:
    """An explorer is one process, which samples from a whole policy and has no optimiser."""
    alone = attrs.evolve(job, models=job.models[:1], processes=1, state_bytes=0, explorer_rows=0)
    choices = Choices(savings=Savings(), strategy=None, sampler_rows=job.explorer_rows)
    return sampling(attrs.evolve(alone, completions=job.explorer_completions), choices).total()


def resident(job: Job, strategy: str | None) -> Parts:
    """What is on the device both while the run trains and while it samples."""
    weights = job.processes if strategy == "fsdp" else 1
    states = job.processes if strategy in ("fsdp", "deepspeed") else 1
    parts = Parts(explorer=_explorer_bytes(job) if job.explorer_rows else 0)
    for model in job.models:
        held = model.frozen_bytes + 4 * model.changing
        parts["weights"] += int(
            held / (1 if model.is_whole or model.is_adapter_reference else weights)
        )
        if job.on_cpu or not job.state_is_paged:
            parts["optimiser"] += int(model.trained * job.state_bytes / states)
        if not (model.is_whole or model.is_adapter_reference):  # FSDP leaves a frozen tower whole
            parts["weights"] += int(
                model.sizes.frozen_towers * model.sizes.itemsize * (1 - 1 / weights)
            )
        if strategy == "ddp":  # its buckets
            parts["gradients"] += 4 * model.trained
    return parts


def _layer_bytes(job: Job, model: PlannedModel, savings: Savings, tokens: int) -> float:
    """What a layer keeps for its backward pass."""
    sizes, tile = model.sizes, min(savings.mlp_tile_tokens or tokens, tokens)
    norms = (8 if model.is_adapted else 16) * sizes.hidden
    products = sizes.layer_inputs + 1.25 * sizes.layer_outputs
    tiled = 1.15 * sizes.dense_mlp * (tokens - tile)
    return tokens * norms + job.itemsize * (tokens * products - tiled)


def _tower_bytes(job: Job) -> float:
    """A tower runs on one image at a time."""
    values = max(model.sizes.tower_values for model in job.models)
    return job.image_tokens * values * (1.25 * job.itemsize + 1)


def _kept_prompt_bytes(job: Job, model: PlannedModel, savings: Savings) -> float:
    """A shared prompt's fp32 keys, values and their gradients, kept between micro-batches."""
    if not job.is_online or savings.activation_offloading or model.is_whole:
        return 0
    return job.prompt_tokens * model.sizes.cached * (2 + job.itemsize / 2 + 4 * model.is_trained)


def cache_bytes(job: Job, rows: int) -> int:
    """The KV cache for `rows` completions. Each has its own pages for its completion and its
    prompt's last page. A group shares the rest, but at worst every row is from another group."""
    sizes, tokens = job.models[0].sizes, rows * job.sampled_tokens
    if sizes.is_paged:
        groups = ceil(job.completions / job.group_size / job.processes)
        own = PAGE * (ceil(job.completion_tokens / PAGE) + 1)
        tokens = min(tokens, rows * own + min(rows, groups) * job.prompt_tokens)
    return tokens * sizes.cached * (4 if job.on_cpu else job.itemsize)


def _gathered(job: Job, model: PlannedModel, count: int) -> float:
    """The bytes of `count` parameters, in the dtype in which FSDP gathers them."""
    is_master = model.changing and not model.is_adapted
    return count * (job.itemsize if is_master or job.itemsize == 2 else model.sizes.itemsize)


def training(job: Job, choices: Choices) -> Parts:
    savings, strategy = choices.savings, choices.strategy
    parts, tokens = resident(job, strategy), _pass_tokens(job, savings)
    shares = job.processes if strategy in ("fsdp", "deepspeed") else 1
    kept = layer = logits = reduced = 0.0
    chunk = CHUNK * savings.head_scale
    for model in job.models:
        sizes, is_full = model.sizes, model.is_trained and not model.is_adapted
        parts["gradients"] += 4 * model.trained // shares
        if strategy == "fsdp" and not (model.is_whole or model.is_adapter_reference):
            parts["weights"] -= 0 if is_full else sizes.outside * sizes.itemsize // job.processes
            parts["weights"] += int(_gathered(job, model, sizes.outside))
        logits += 2 * chunk * sizes.outputs * job.itemsize
        kept += _kept_prompt_bytes(job, model, savings)
        if not model.is_trained:
            continue
        one = _layer_bytes(job, model, savings, tokens)
        stream = 4 * tokens * sizes.hidden
        if savings.gradient_checkpointing:
            kept += 0 if savings.activation_offloading else sizes.layers * stream
        else:
            kept += (sizes.layers - 1) * one
        working = (
            one + 4 * stream + job.itemsize * sizes.layer_experts * (3 if model.is_adapted else 2)
        )
        if is_full:
            working += 2 * sizes.layer
        if strategy == "fsdp":
            packed = (model.bits + 0.5) / 16 if model.bits else 1
            working += 3 * packed * _gathered(job, model, sizes.layer) + 4 * sizes.layer * is_full
            reduced += 4.5 * sizes.outside * is_full  # their gradients, laid out to be scattered
        layer = max(layer, working)
        logits += min(KEPT, tokens * sizes.outputs) * job.itemsize + 8 * chunk * sizes.outputs
        logits += 5 * stream + is_full * (4 + 2 * (job.itemsize == 2)) * sizes.head * (
            not job.on_cpu
        )
        logits += 0 if savings.gradient_checkpointing else one
    parts["activations"] = int(max(kept + max(layer, logits, _tower_bytes(job)), reduced))
    if job.shares_device:
        parts["sleeping sampler"] = _sampler_weights(job) if job.on_cpu else SAMPLER_RUNTIME
    return parts


def sampling(job: Job, choices: Choices) -> Parts:
    if not job.completions:
        return Parts()
    parts, policy = resident(job, choices.strategy), job.models[0]
    sizes, rows = policy.sizes, min(choices.sampler_rows, ceil(job.completions / job.processes))
    if job.shares_device:  # the least that it needs: completions queue for its cache
        cache = min(rows, 4) * job.sampled_tokens * sizes.cached * job.itemsize
        working = _layer_bytes(job, policy, Savings(), BUDGET) / 2 + 20 * rows * sizes.outputs
        runtime = 0 if job.on_cpu else SAMPLER_RUNTIME
        return parts + Parts(sampler=int(_sampler_weights(job) + cache + working + runtime))
    if choices.strategy == "fsdp":
        copy = policy.frozen_bytes + job.itemsize * policy.changing
    else:
        copy = 2 * policy.changing if job.itemsize == 2 else 0
    if job.on_cpu:
        copy += job.itemsize * min(sizes.linear * (not policy.bits) + sizes.head, MAX_PACKED)
    parts["sampling weights"] = int(copy)
    parts["key-value cache"] = cache_bytes(job, rows)
    prefill = _layer_bytes(job, policy, choices.savings, _pass_tokens(job, choices.savings)) / 2
    parts["activations"] = int(max(prefill, _tower_bytes(job)) + 20 * rows * sizes.outputs)
    return parts


def _loading(job: Job, choices: Choices) -> Parts:
    """On a CPU, the files' pages count as memory until the shares have been copied from them."""
    weights = resident(job, choices.strategy)["weights"]
    weights += sum(
        m.sizes.outside * m.sizes.itemsize for m in job.models if not m.is_adapter_reference
    )
    is_copied = job.on_cpu and choices.strategy == "fsdp"
    return Parts({"weights": weights, "mapped files": weights} if is_copied else {})


def device(job: Job, choices: Choices) -> Parts:
    """The device memory of whichever phase needs most."""
    return +max((phase(job, choices) for phase in (training, sampling, _loading)), key=Parts.total)


def host_bytes(job: Job, choices: Choices) -> int:
    """Host memory per process, not counting imports or memory-mapped weight files."""
    policy = job.models[0]
    whole = 0 if policy.is_adapted else policy.sizes.parameters
    saving = max(min(FILE_BYTES, job.itemsize * whole), 4 * min(FILE_VALUES, 3 * policy.changing))
    loading = 4 * (policy.sizes.parameters if job.merges else policy.sizes.layer_experts)
    encoding = [m for m in job.models if m.is_trained or not m.shares_base]
    features = CACHE_BYTES * sum(bool(model.sizes.frozen_towers) for model in encoding)
    if job.on_cpu:
        return max(device(job, choices).total() + features, loading)
    waiting = int(job.state_is_paged * job.state_bytes * sum(m.trained for m in job.models))
    if job.shares_device and policy.is_adapted:  # the sleeping sampler's base
        waiting += _sampler_weights(job)
    for model in job.models:
        if model.is_trained and choices.savings.activation_offloading:
            inputs = 4 * _pass_tokens(job, choices.savings) * model.sizes.hidden
            waiting += model.sizes.layers * 2 ** ceil(log2(inputs))  # as torch pins memory
    return max(loading, waiting + saving + features)


def checkpoint_bytes(job: Job) -> int:
    policy = job.models[0]
    untrained = 0 if policy.is_adapted else policy.sizes.parameters - policy.changing
    changing = sum(m.changing for m in job.models if m.is_trained or m.follows)
    moments = min(job.state_bytes, 8) * sum(model.trained for model in job.models)
    return int(4 * (untrained + changing) + moments)


def model_bytes(job: Job, dtype: str) -> int:
    policy = job.models[0]
    if dtype == "auto":
        dtype = "fp32" if policy.is_adapted else job.precision
    count = policy.changing if policy.is_adapted else policy.sizes.parameters
    return count * (4 if dtype == "fp32" else 2)
