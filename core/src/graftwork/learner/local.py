"""The learner whose models are in the run's own processes."""

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import attrs
import importlib_metadata as metadata
import torch

from graftwork.api.records import Sequence
from graftwork.api.scores import ModelScores, Reading
from graftwork.api.settings import CoreOptions
from graftwork.learner.engine import Engine
from graftwork.learner.loss_scale import LossScale
from graftwork.learner.optimizer import Optimizer
from graftwork.learner.protocol import MicrobatchLoss, ModelInfo, Results
from graftwork.learner.tensors import describe_state, load_optimizer_state, save_tensors
from graftwork.model.adapters import is_adapted
from graftwork.model.casts import in_one_dtype
from graftwork.model.dropout import Dropout
from graftwork.model.embeddings import Embed
from graftwork.model.hardware import DTYPES, is_out_of_memory, peak_memory
from graftwork.model.loading import context_length
from graftwork.model.prefixes import Prefix
from graftwork.model.saving import Saver
from graftwork.model.scorer import FILLER
from graftwork.model.tensor_files import Read
from graftwork.run_folder.files import writing
from graftwork.run_folder.weights import load_weights
from graftwork.sampling.samplers import ModelSampler, Sampler, write_probe

_SCALE = "loss_scale"


class LocalLearner:
    """Without an optimiser and a saver, it can only score and sample."""

    unsupported_scores: Collection[str] = ()
    finish_may_fail = False

    def __init__(
        self,
        engine: Engine,
        settings: CoreOptions,
        sampler: ModelSampler | None,
        router_coefficient: float,
        *,
        optimizer: Optimizer | None = None,
        saver: Saver | None = None,
        changing: Mapping[str, Collection[str]] | None = None,
        uses_dropout: bool = False,
        size: str = "",
        fixed: Collection[str] = (),
    ) -> None:
        """`fixed` names the savings that may not be added when memory runs out."""
        self._fixed, self._released = fixed, None
        self._scale = LossScale() if engine.scorer.precision == "fp16" else None
        self._engine, self._scorer, self._settings = engine, engine.scorer, settings
        self._sampler, self._optimizer, self._saver = sampler, optimizer, saver
        self._changing, self._uses_dropout = changing or {}, uses_dropout
        self.processes, self.device = self._scorer.processes, self._scorer.device
        self.router_coefficient = router_coefficient
        self.can_sample = sampler is not None
        self.is_adapter = is_adapted(engine.policy.model)
        self.models: Mapping[str, ModelInfo] = {
            name: ModelInfo(
                is_trained=network.is_trained,
                is_classifier=network.classifier,
                outputs=network.width,
                embeddings=network.embeddings,
                context=context_length(network.config),
                placeholder=network.embedder.processor.token_id if network.embedder else None,
            )
            for name, network in self._scorer.networks.items()
        }
        precision, strategy = self._scorer.precision, engine.strategy
        spread = f", with {self.processes.count} processes under {strategy}" if strategy else ""
        self.description = f"on {self.device.type} in {precision}{spread}.\n{size}"
        is_used = {
            "bitsandbytes": getattr(engine.policy.model, "is_loaded_in_4bit", False),
            "deepspeed": strategy == "deepspeed",
        }
        self.record: Mapping[str, Any] = {
            "device": str(self.device),
            "precision": precision,
            "strategy": strategy,
            "packages": {name: metadata.version(name) for name in is_used if is_used[name]},
        }

    def policy(self, *, is_finished: bool = False) -> Any:
        model = self._released if self._engine.is_sharded else self._engine.policy.model
        return in_one_dtype(model) if is_finished and model is not None else model

    def score(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        return self._scorer.score(sequences, model)

    def read(self, sequences: list[Sequence], readings: list[Reading]) -> Results:
        return self._scorer.frozen(sequences, readings)

    def split(self, examples: Iterable[Iterable[Sequence]], *, shared: bool) -> list[list[int]]:
        return self._scorer.split(examples, shared=shared)

    def forward_backward(
        self,
        microbatches: list[list[Sequence]],
        readings: list[Reading],
        differentiable: Collection[Reading],
        loss: MicrobatchLoss,
        step: int | None,
        embed: Embed | None = None,
    ) -> None:
        """After a failure it goes on with empty micro-batches, so that no process waits."""
        engine, learns = self._engine, step is not None
        failure = _Failure(is_alone=self.processes.count == 1)
        if step is not None and self._uses_dropout:
            policy = self._scorer.networks["policy"]
            policy.dropout = Dropout(policy, [self._settings.seed, step], self.device)

        def forward(sequences: list[Sequence], prefix: Prefix | None = None) -> Results:
            scorer, wanted = (engine.forward, differentiable) if learns else (self._scorer, ())
            return dict(
                scorer(
                    sequences or [FILLER], readings, wanted, prefix, embed if sequences else None
                )
            )

        passes = zip(microbatches, self._scorer.prefixes(microbatches), strict=True)
        with engine.step(), torch.set_grad_enabled(learns):
            for index, (sequences, prefix) in enumerate(passes):
                last = index == len(microbatches) - 1
                with engine.microbatch(last=last):
                    if failure.error is None:
                        with failure.held(unless=engine.is_sharded):
                            results = forward(sequences, prefix)
                    if failure.error is not None:
                        sequences, results = [], forward([])
                    # 0, but it makes every process's backward pass visit the same models.
                    anchors = [value[:0].sum() for value in results.values() if value.requires_grad]
                    total = sum(anchors, torch.zeros((), device=self.device))
                    if sequences:
                        with failure.held():
                            total = total + loss(index, results)
                    if learns:
                        with failure.held(unless=engine.communicates_in_backward(last=last)):
                            engine.backward(total * self._scale.value if self._scale else total)
        self.processes.on_all(failure.reraise)

    def gradient_norm(self) -> float:
        return self._engine.norm(self._scale.value if self._scale else 1)

    def lower_loss_scale(self) -> bool:
        return self._scale is not None and self._scale.lower()

    def use_less_memory(self, longest: int, tokens: int) -> str | None:
        savings = self._scorer.savings.escalated(longest, tokens, self._fixed)
        if savings is not None:
            self._scorer.use(savings)
        return None if savings is None else str(savings)

    def discard_gradient(self) -> None:
        self._engine.update(apply=False)

    def step(self, number: int, rate_factor: float, norm: float) -> dict[str, float]:
        assert self._optimizer is not None
        rate = self._optimizer.scale_rates(rate_factor)
        # A step that teaches nothing changes nothing, by momentum or by decay.
        self._engine.update(apply=norm > 0)
        if number == 1:  # a state that cannot be saved should not come to light days later
            for parameter in self._engine.parameters["policy"].values():
                if parameter.requires_grad:
                    describe_state(self._engine, parameter)
        if self._settings.sync_ref_model and number % self._settings.ref_model_sync_steps == 0:
            self._sync_reference()
        metrics = {"grad_norm": norm, "learning_rate": rate}
        if self._scale:
            metrics["loss_scale"] = self._scale.value
            self._scale.stepped()
        if self.device.type != "cpu":
            metrics["peak_memory_gb"] = max(self.processes.gather(peak_memory(self.device))) / 1e9
        return metrics

    @torch.no_grad()
    def _sync_reference(self) -> None:
        """reference <- (1 - alpha) * reference + alpha * policy, from TR-DPO (arXiv:2404.09656)."""
        policy, reference = (self._engine.parameters[name] for name in ("policy", "reference"))
        for name in self._changing["reference"]:
            is_alike = type(reference[name]) is type(policy[name])  # an adapter's is not sharded
            target = policy[name] if is_alike else self._engine.whole(policy[name])
            reference[name].lerp_(target, self._settings.ref_model_mixup_alpha)

    @contextmanager
    def sampler(self, version: int) -> Iterator[Sampler]:
        assert self._sampler is not None
        with self._engine.gathered(), self._sampler.at(version):
            yield self._sampler

    def publish(self, folder: Path, probe: tuple[int, ...] | None) -> None:
        # Another program expects the starting checkpoint's tensor names, which may not be ours.
        dtype = self._dtype("auto" if probe is None else self._scorer.precision)
        sees = probe is not None and self._engine.policy.embedder is not None
        self._write_model(folder, dtype, tokenizer=sees, weights=probe is not None)
        if probe is None:
            save_tensors(self._engine, {"policy": self._changing["policy"]}, folder, moments=False)
        else:
            write_probe(self._scorer, probe, folder)

    def save(self, folder: Path) -> Any:
        self._write_model(folder, torch.float32, weights=False)
        layout = self._saver.layout if self._saver else None
        if layout and layout.is_part:  # its checkpoints are of the language model alone
            layout = None
        saved = save_tensors(self._engine, self._changing, folder, layout=layout)
        return saved | ({_SCALE: [self._scale.value, self._scale.steps]} if self._scale else {})

    def restore(self, folder: Path, saved: Any) -> None:
        self.load(folder, self._changing)
        load_optimizer_state(folder, self._engine, {k: v for k, v in saved.items() if k != _SCALE})
        if self._scale and _SCALE in saved:
            self._scale = LossScale(*saved[_SCALE])

    def load(self, folder: Path, names: Mapping[str, Collection[str]]) -> None:
        """These weights of each model, from a checkpoint."""
        with self._engine.loading():
            for model, keys in names.items():
                load_weights(folder, model, self._scorer.networks[model].model, keys)

    def finish(self, best: Path | None) -> Callable[[Path], None]:
        if best is not None:
            self.load(best, {"policy": self._changing["policy"]})

        def write(folder: Path) -> None:
            self._write_model(folder, self._dtype(self._settings.save_dtype))
            self.release()

        return write

    def release(self) -> None:
        """A model that the user passed in gets its sharded weights back."""
        self._released = self._engine.release()

    def _dtype(self, name: str) -> torch.dtype:
        usual = "fp32" if self.is_adapter else self._scorer.precision
        return DTYPES[usual if name == "auto" else name]

    def _write_model(
        self, folder: Path, dtype: torch.dtype, *, tokenizer: bool = True, weights: bool = True
    ) -> None:
        """An adapter's weights are written in any case."""

        def write(read: Read) -> None:
            assert self._saver is not None  # the main process has one
            model = self._engine.policy.model
            with writing(folder):
                self._saver.write(
                    model, folder, dtype, read if weights else None, tokenizer=tokenizer
                )

        with self._engine.gathered(trained_only=True) if self.is_adapter else nullcontext():
            self._engine.on_main_reading(write)


@attrs.define
class _Failure:
    """An error in one of several processes, held back until the step's collectives are over."""

    is_alone: bool
    error: Exception | None = None

    @contextmanager
    def held(self, *, unless: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_alone or unless:
                raise
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # which hold the activations
                self.error = self.error or torch.OutOfMemoryError(str(error))
            self.error = self.error or error

    def reraise(self) -> None:
        if self.error is not None:
            raise self.error
