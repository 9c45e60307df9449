"""What rollouts sample from: a model in this process, or a plugin's sampler, which is checked."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import nan
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np
import torch

from graftwork.api import backends
from graftwork.api.errors import DropRow, ModelError, OptionError, PluginError
from graftwork.api.media import media_in, with_media
from graftwork.api.records import Turn
from graftwork.api.settings import CoreOptions
from graftwork.model.hardware import autocast
from graftwork.model.network import Network
from graftwork.model.scorer import Scorer, named_model
from graftwork.registry.manager import Provider, settled
from graftwork.run_folder.files import writing
from graftwork.run_folder.weights import load_weights
from graftwork.sampling.batching import BatchSampler
from graftwork.sampling.choice import MakeDecoder, choose_decoder
from graftwork.sampling.draws import Sampling
from graftwork.sampling.overrides import NO_OVERRIDES, POLICY, Overrides

PROBE = "probe.npz"  # servers take every .safetensors file for weights
_DRAWS = 4
"""Tokens drawn at each place of the probe."""
_NOISES = 3
"""How many times the mean error of bf16 a token's log-prob may be off without counting."""


class Sampler(Protocol):
    version: int | None
    """Of the weights that it has: the number of steps that they had taken."""

    @property
    def keeps_versions(self) -> bool:
        """Whether samples that have begun go on undisturbed during `load`."""

    async def load(self, weights: Path, version: int) -> None: ...

    def begin_batch(self) -> None:
        """New tasks are about to be rolled out."""

    async def sample(
        self, context: tuple[int, ...], max_tokens: int, seed: list[int], overrides: Overrides
    ) -> Turn: ...

    async def close(self) -> None: ...


def sampling_for(settings: CoreOptions, stop_ids: frozenset[int]) -> Sampling:
    return Sampling(
        stop_ids=stop_ids,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
    )


@attrs.frozen
class _OtherModels:
    """The run's models beside the policy. Each is probed when it is first sampled from."""

    _scorer: Scorer
    _mode: str
    _decoders: dict[str, MakeDecoder] = attrs.field(factory=dict)

    def __call__(self, name: str) -> tuple[Network, MakeDecoder]:
        asked = f'policy.sample was given the model "{name}"'
        if self._mode != "sync" and name not in self._scorer.networks:
            raise OptionError(f"{asked}, and an explorer has only the policy.\nUse sync mode.")
        network = named_model(self._scorer.networks, name)
        if network.classifier:
            raise PluginError(f"{asked}, which is a classifier. Name a language model.")
        if self._scorer.in_lockstep:
            raise OptionError(
                f"{asked}, and under fsdp only the policy is gathered for sampling.\n"
                "Set strategy to ddp or deepspeed, with use_peft if the models do not fit."
            )
        if name not in self._decoders:
            self._decoders[name] = choose_decoder(network)
        return network, self._decoders[name]


class ModelSampler:
    """Samples from the trainer's own policy, or from an explorer's copy of it."""

    keeps_versions = False

    def __init__(
        self,
        policy: Network,
        settings: CoreOptions,
        stop_ids: frozenset[int],
        scorer: Scorer,
        rows: int,
    ) -> None:
        """Unless the policy decodes as a tree, it must have its weights now, for a probe."""
        self.version: int | None = 0
        self._policy, self._in_flight = policy, 0
        self._batch: BatchSampler | None = None
        """With the key-value cache, which holds for one version."""
        self._new_batch: Callable[..., BatchSampler] = partial(
            BatchSampler,
            policy,
            sampling_for(settings, stop_ids),
            max_rows=rows,
            decoder=choose_decoder(policy),
            budget=scorer.budget,
            precision=scorer.precision,
            other_model=_OtherModels(scorer, settings.mode),
        )

    @contextmanager
    def at(self, version: int) -> Iterator[None]:
        """For a policy that is trained in place. The cache is freed before it trains on."""
        self.version = version
        try:
            yield
        finally:
            self._batch = None

    async def load(self, weights: Path, version: int) -> None:
        model, self.version, self._batch = self._policy.model, None, None
        trained = [name for name, p in model.named_parameters() if p.requires_grad]
        load_weights(weights, "policy", model, trained)
        self.version = version

    def begin_batch(self) -> None:
        """With an empty cache, an explorer's samples round exactly as the trainer's would."""
        if not self._in_flight:
            self._batch = None

    async def sample(
        self, context: tuple[int, ...], max_tokens: int, seed: list[int], overrides: Overrides
    ) -> Turn:
        self._batch = self._batch or self._new_batch(version=self.version)
        self._in_flight += 1
        try:
            return await self._batch.sample(context, max_tokens, seed, overrides)
        finally:
            self._in_flight -= 1

    async def close(self) -> None:
        self._batch = None


class PluginSampler:
    """Holds a plugin's sampler to its contract, and to the trainer's log-probs."""

    def __init__(
        self, provider: Provider, settings: CoreOptions, device: torch.device, memory: int | None
    ) -> None:
        self._sampler: backends.Sampler = provider(device=device, memory=memory)
        self._is_asleep = False
        self._name, self._settings = f'The sampler "{provider.plugin.name}"', settings
        assert provider.shared.encoder is not None
        self._encoder = provider.shared.encoder
        self._reads_images = getattr(provider.plugin.target, "reads_images", False)
        self._takes = inspect.signature(self._sampler.sample).parameters
        self.version: int | None = None

    @property
    def keeps_versions(self) -> bool:
        return self._sampler.keeps_versions

    async def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await settled(self._name, method, method(*args, **kwargs), DropRow)

    async def load(self, weights: Path, version: int) -> None:
        if self._settings.min_p and "min_p" not in self._takes:
            raise OptionError(f"{self._name} does not apply min_p. Remove one of the two.")
        probe = dict(np.load(weights / PROBE)) if (weights / PROBE).exists() else None
        await self._call(self._sampler.load, weights)
        self.version = version
        await self.wake()
        if probe is not None:
            try:
                await self._check(probe, version)
            except DropRow as drop:
                raise ModelError(f"{self._name} failed on a test prompt: {drop.reason}.") from None

    async def sleep(self) -> None:
        if sleep := getattr(self._sampler, "sleep", None):
            self._is_asleep = True
            await self._call(sleep)

    async def wake(self) -> None:
        if self._is_asleep and (wake := getattr(self._sampler, "wake", None)):
            await self._call(wake)
        self._is_asleep = False

    def begin_batch(self) -> None:
        pass

    def _changes(self, overrides: Overrides) -> dict[str, float]:
        """The settings that are not the run's. Refuses what the sampler would pass over."""
        run = self._settings
        changes = {name: v for name, v in overrides.settings.items() if v != getattr(run, name)}
        refused = [name for name in changes if name not in self._takes]
        refused += ["model"] * (overrides.models != POLICY)
        refused += ["logits_processor"] * (overrides.logits_processor is not None)
        if refused:
            raise OptionError(
                f"policy.sample was given {' and '.join(refused)}, which needs the built-in "
                f"sampler.\n{self._name} does not support that. Remove one of the two."
            )
        return changes

    async def sample(
        self,
        context: tuple[int, ...],
        max_tokens: int,
        seed: list[int],
        overrides: Overrides = NO_OVERRIDES,
    ) -> Turn:
        changes = self._changes(overrides)
        version, number = self.version, int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)
        if max_tokens <= 0:
            empty: Any = {"sampled_ids": (), "logprobs": (), "finish_reason": "length"}
            return Turn(context_ids=context, policy_version=version, **empty)
        if not self._reads_images and media_in(context):
            raise PluginError(f"{self._name} takes only text, and a context has an image.")
        turn = await self._call(
            self._sampler.sample, context, max_tokens=max_tokens, seed=number, **changes
        )
        if not isinstance(turn, Turn) or turn.context_ids != context:
            raise PluginError(f"{self._name} must return a graftwork.Turn with its context.")
        if not 0 < len(turn.sampled_ids) == len(turn.logprobs) <= max_tokens:
            raise PluginError(
                f"{self._name} gave {len(turn.sampled_ids)} ids and {len(turn.logprobs)} "
                f"log-probs, and was asked for 1 to {max_tokens} of each."
            )
        if changes and turn.full_logprobs is None:  # or `logprobs` would pass for the policy's
            turn = attrs.evolve(turn, full_logprobs=[nan] * len(turn.logprobs))
        if overrides.has_stop:
            turn = _stopped(turn, overrides.has_stop)
        return attrs.evolve(turn, policy_version=version)

    async def _check(self, probe: dict[str, np.ndarray], version: int) -> None:
        """Draw single tokens where the trainer has written down the whole distribution."""
        read = self._encoder.read_image
        images = {int(at): read(file.tobytes()) for at, file in probe.items() if at.isdigit()}
        ids, full = with_media(probe["ids"].tolist(), images), torch.as_tensor(probe["logprobs"])
        cut = sampling_for(self._settings, frozenset())
        cut = attrs.evolve(cut, temperature=1.0 if cut.temperature else 0.0)  # the probe has it
        kept = cut.probabilities(full).log()
        draws = [(place, n) for place in range(len(full)) for n in range(_DRAWS)]
        turns = await asyncio.gather(
            *(self.sample(ids[: probe["lengths"][at]], 1, [version, at, n]) for at, n in draws)
        )
        gaps = []
        for (place, _), turn in zip(draws, turns, strict=True):
            token, slack = turn.sampled_ids[0], _NOISES * float(probe["noise"][place])
            for given, expected in ((turn.logprobs, kept), (turn.full_logprobs, full)):
                if given and not np.isnan(given[0]):
                    ours = float(expected[place, token]) if token < full.shape[1] else -np.inf
                    # At most 2: rounding may let a token through at the edge of a truncation.
                    gaps.append(max(min(abs(given[0] - ours), 2.0) - slack, 0.0))
        if not gaps or np.mean(gaps) > self._settings.sampler_tolerance:
            found = f"differ from the trainer's by {np.mean(gaps):.2f}" if gaps else "are missing"
            also = " It must prepare images as the run's processor does." if images else ""
            raise ModelError(
                f"{self._name} has loaded the weights of step {version}, and its log-probs {found}."
                "\nCheck that it serves the run's model, and applies temperature before it takes "
                "log-probs. If it is quantised on purpose, raise sampler_tolerance."
                f"{also}"
            )

    async def close(self) -> None:
        await self._call(self._sampler.close)


def _stopped(turn: Turn, has_stop: Callable[[list[int]], bool]) -> Turn:
    """Up to the token that completes its first stop string."""
    ids: list[int] = []
    for token in turn.sampled_ids:
        ids.append(token)
        if has_stop(ids):
            return attrs.evolve(
                turn,
                sampled_ids=ids,
                logprobs=turn.logprobs[: len(ids)],
                full_logprobs=turn.full_logprobs and turn.full_logprobs[: len(ids)],
                finish_reason="stop",
            )
    return turn


def write_probe(scorer: Scorer, ids: tuple[int, ...], folder: Path) -> None:
    """The log-prob of every next token at a few places in a prompt, and how far bf16 moves them
    there. Servers mostly use it, and some models lose tenths of a nat to it."""
    lengths = sorted({max(len(ids) * quarter // 4, 1) for quarter in range(1, 5)})
    policy, images = scorer.networks["policy"], dict[str, Any]()
    if policy.embedder and (found := media_in(ids)):  # at its end, and after any three tokens
        read = policy.embedder.processor.plain_file
        images = {str(at): np.frombuffer(read(media), np.uint8) for at, media in found.items()}
        ids, lengths = (*ids, 5, 6, 7), [len(ids) + more for more in range(4)]

    def score(precision: str) -> torch.Tensor:
        with torch.no_grad(), autocast(scorer.device, precision):
            states = policy.states([ids], scorer.budget)
            logits = policy.head(states.hidden[states.nodes[0][np.array(lengths) - 1]]).float()
        return (logits / scorer.temperature).log_softmax(-1).cpu()

    exact, rounded = (scorer.through(partial(score, precision)) for precision in ("fp32", "bf16"))
    noise = (exact.exp() * (rounded - exact).abs().nan_to_num()).sum(-1)

    def write() -> None:
        with writing(folder):
            np.savez(
                folder / PROBE, ids=ids, lengths=lengths, logprobs=exact, noise=noise, **images
            )

    scorer.processes.on_main(write)
