"""Chooses the settings that never change a run's result, so that it fits."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

import attrs

from graftwork.api.errors import OptionError
from graftwork.model.savings import Savings, listed
from graftwork.planning import estimate
from graftwork.planning.estimate import Choices, Job
from graftwork.sampling.decoding import CACHE_SHARE

USABLE = 0.875
"""The share of a device that a plan may fill. The rest covers the runtime and fragmentation."""
ROOMY = 0.65
"""The share of a device up to which micro-batches are enlarged for speed."""
LARGE_PASSES = (16384, 8192, 4096)


@attrs.frozen(kw_only=True)
class SearchSpace:
    """What the plan may choose."""

    start: Choices
    fixed: Collection[str]
    """The options that stay as they are in `start`."""
    strategies: Sequence[str | None]
    """The strategies to try with several processes, in order of preference."""
    ruled_out: Collection[str]
    """The options in `fixed` that the device or the adapter does not support."""
    possible: Sequence[str]
    """The strategies that would be tried if the user had not set one."""
    is_shardable: bool
    """Whether FSDP could shard the weights, given an optimiser that allows it."""
    avoids_fsdp: bool
    """Whether to take DDP wherever it fits, even if FSDP would be faster."""


def _candidates(job: Job, space: SearchSpace, strategy: str | None) -> Iterator[Choices]:
    """The choices for one strategy, from the fastest to the one that needs least memory."""
    savings: Any = space.start.savings
    while savings is not None:
        yield attrs.evolve(space.start, savings=savings, strategy=strategy)
        savings = savings.escalated(job.longest, job.own_tokens, space.fixed)


def _enlarged(job: Job, choices: Choices, memory: int) -> Choices:
    """Use larger micro-batches if there is room. Each one launches every kernel and casts or
    gathers every weight. With checkpointing, that overhead matters only under FSDP."""
    savings = choices.savings
    is_free = savings.microbatch_tokens is None and not job.on_cpu
    if not is_free or (savings.gradient_checkpointing and choices.strategy != "fsdp"):
        return choices
    for tokens in (n for n in LARGE_PASSES if job.longest < n < 2 * job.own_tokens):
        larger = attrs.evolve(choices, savings=attrs.evolve(savings, microbatch_tokens=tokens))
        if estimate.device(job, larger).total() <= ROOMY * memory:
            return larger
    return choices


def _sampler_rows(job: Job, choices: Choices, memory: int) -> int:
    """The most completions whose KV cache fits in its share of the free memory."""
    one = estimate.sampling(job, attrs.evolve(choices, sampler_rows=1))
    if not one:
        return choices.sampler_rows
    free = memory - one.total() + estimate.cache_bytes(job, 1)
    room, rows = CACHE_SHARE * free, range(1, choices.sampler_rows + 1)
    return max(bisect_right(rows, room, key=partial(estimate.cache_bytes, job)), 1)


def sampler_memory(job: Job, choices: Choices, memory: int) -> int:
    """The bytes for a sampler on the trainer's device: all that is free between two steps."""
    left = USABLE * memory - estimate.resident(job, choices.strategy).total()
    return int(max(left, estimate.sampling(job, choices)["sampler"]))


def choose(job: Job, space: SearchSpace, memory: int) -> Choices:
    """The fastest choices that fit with a margin, or else those that need least memory."""
    found = []
    for strategy in space.strategies if job.processes > 1 else [None]:
        candidates = list(_candidates(job, space, strategy))
        sizes = [estimate.training(job, candidate).total() for candidate in candidates]
        enough = USABLE * memory if min(sizes) <= USABLE * memory else 1.01 * min(sizes)
        choices = next(c for c, size in zip(candidates, sizes, strict=True) if size <= enough)
        is_slowed = choices not in candidates[:2]  # by more than gradient checkpointing
        choices = attrs.evolve(choices, sampler_rows=_sampler_rows(job, choices, memory))
        size = max(estimate.training(job, choices).total(), USABLE * memory)
        is_too_large = estimate.sampling(job, choices).total() > memory
        found.append(((is_too_large, size, is_slowed), choices))
        if space.avoids_fsdp and not is_too_large and size <= memory:
            break
    return _enlarged(job, min(found, key=lambda pair: pair[0])[1], memory)


def remedies(job: Job, space: SearchSpace, memory: int) -> list[str]:
    """The changes of which any one would make the job fit."""

    def adapted(bits: int | None) -> Job:
        own = [m for m in job.models if m is policy or m.shares_base]
        changed = (
            attrs.evolve(m, is_adapted=True, bits=bits) if m in own else m for m in job.models
        )
        return attrs.evolve(job, models=tuple(changed))

    def needs(job: Job, space: SearchSpace = space) -> float:
        """The job's peak bytes, or infinity if it does not fit with a margin."""
        choices = choose(job, space, memory)
        size = estimate.device(job, choices).total()
        fits = estimate.training(job, choices).total() <= USABLE * memory and size <= memory
        return size if fits else inf

    policy, changes = job.models[0], {}
    usual = attrs.evolve(job, state_bytes=8, state_is_paged=False)
    needs_whole = space.is_shardable and "fsdp" not in space.possible
    start = attrs.evolve(space.start, savings=Savings())
    unset = attrs.evolve(space, start=start, fixed=space.ruled_out, strategies=space.possible)
    changes["strategy and the memory options unset"] = needs(job, unset)
    if needs_whole:
        sharded = attrs.evolve(space, strategies=["fsdp"])
        changes["the default optim, which FSDP can shard"] = needs(usual, sharded)
    if job.state_bytes >= 8 and not policy.is_adapted:
        whole = attrs.evolve(space, strategies=["ddp"])
        size = 2.03 + 5.97 * policy.embedding_share  # whose moments stay in fp32
        changes["optim adamw_8bit"] = needs(attrs.evolve(usual, state_bytes=size), whole)
    if not policy.is_adapted:
        changes["use_peft"] = needs(adapted(None))
    if job.shares_device:
        apart = attrs.evolve(job, shares_device=False, completions=0)
        changes["the sampler on other devices"] = needs(apart)
        changes["no sampler"] = needs(attrs.evolve(job, shares_device=False))
    elif job.may_quantise and not policy.bits:
        changes["load_in_4bit" if policy.is_adapted else "use_peft and load_in_4bit"] = needs(
            adapted(4)
        )
    if job.explorer_rows:
        changes["the explorer on a device of its own"] = needs(attrs.evolve(job, explorer_rows=0))
    for rows in (2**power for power in range(10, -1, -1) if 2**power < job.explorer_rows):
        if (size := needs(attrs.evolve(job, explorer_rows=rows))) < inf:
            changes[f"sampler_rows {rows}"] = size
            break
    for tokens in (2**power for power in range(17, 8, -1) if 2**power < job.longest):
        shorter = attrs.evolve(job, longest=tokens, sampled_tokens=min(job.sampled_tokens, tokens))
        if (size := needs(shorter)) < inf:
            option = "max_completion_length" if job.is_online else "max_length"
            changes[f"a {option} that keeps examples within {tokens:,} tokens"] = size
            break
    for count in (2**power for power in range(1, 9) if 2**power > job.processes and not job.on_cpu):
        if (size := needs(attrs.evolve(job, processes=count))) < inf:
            changes[f"num_processes {count}"] = size
            break
    return [f"{change} ({gigabytes(size)})" for change, size in changes.items() if size < inf]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


@attrs.frozen(kw_only=True)
class Plan:
    """What a run needs, and what it would choose. Memory is for each process."""

    device: str
    precision: str
    device_memory: int
    device_bytes: int
    device_parts: Mapping[str, int]
    host_bytes: int
    disk_bytes: int
    """For the model, and the checkpoints that `save_steps` has yet to ask for."""
    checkpoint_bytes: int
    """A run also keeps a latest one: when it is stopped, every half hour, and at its end."""
    choices: Mapping[str, Any]
    """Options, by name."""
    problems: Sequence[str]
    """Why it does not fit, each with the changes that would make it."""
    advice: Sequence[str] = ()
    """What would make it faster."""

    @property
    def fits(self) -> bool:
        return not self.problems

    def check(self) -> None:
        if self.problems:
            raise OptionError("\n".join(self.problems))

    def as_json(self) -> dict[str, Any]:
        return {"fits": self.fits, **attrs.asdict(self)}

    @property
    def summary(self) -> str:
        settings = listed(self.choices)
        return (
            f"Plan: each {self.device} device needs about {gigabytes(self.device_bytes)}, and has "
            f"{gigabytes(self.device_memory)}.{f' It uses {settings}.' if settings else ''}"
        )

    def __str__(self) -> str:
        is_tight = self.device_bytes > USABLE * self.device_memory
        parts = [f"  {name:<18}{gigabytes(size):>10}" for name, size in self.device_parts.items()]
        return "\n".join(
            [
                self.summary,
                *parts,
                f"Precision: {self.precision}.",
                f"Host memory: {gigabytes(self.host_bytes)} for each process.",
                f"Disk: {gigabytes(self.disk_bytes)}, and {gigabytes(self.checkpoint_bytes)} more "
                "for the latest checkpoint, from which the run can be resumed or extended.",
                *(self.problems or ["It fits, with little to spare." if is_tight else "It fits."]),
                *self.advice,
            ]
        )
