"""The learner behind a plugin's service, which gives only log-probs. The loss runs here."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from math import nan
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork.api import backends
from graftwork.api.algorithm import REFERENCE, Model
from graftwork.api.errors import OptionError, PluginError
from graftwork.api.records import Sequence
from graftwork.api.scores import ModelScores, Reading
from graftwork.learner.protocol import MicrobatchLoss, ModelInfo, Results, lacks
from graftwork.model.embeddings import Embed
from graftwork.model.loading import Loader, is_name
from graftwork.model.saving import Saver
from graftwork.model.scorer import in_context, named_model
from graftwork.processes.group import Processes
from graftwork.run_folder.files import writing
from graftwork.sampling.samplers import Sampler


def check_remote(
    declared: Mapping[str, Model], model: Any, loader: Loader, new_ids: list[int], processes: int
) -> None:
    usual = {"policy": Model(trained=True), "reference": REFERENCE}
    for name, spec in declared.items():
        if spec != usual.get(name):
            raise lacks(f'a custom model "{name}"')
    if not is_name(model) or loader.adapter(model) or new_ids or processes > 1:
        raise OptionError(
            "A learner plugin needs a full model (not an adapter) given by name, no new tokens, "
            "and a single process.\nChange the run to match, or remove the learner."
        )


class RemoteLearner:
    unsupported_scores: Collection[str] = ("entropy", "greedy", "logits")
    router_coefficient = 0.0
    can_sample = False
    is_adapter = True
    finish_may_fail = True
    description = "on the learner."

    def __init__(
        self,
        service: backends.Learner,
        names: Iterable[str],
        vocabulary: int,
        learning_rate: float,
        saver: Saver,
        generation_config: Any,
    ) -> None:
        self._service, self._rate = service, learning_rate
        self._saver, self._generation_config = saver, generation_config
        self._gradients: list[tuple[list[Sequence], Tensor]] = []
        self.processes, self.device = Processes(), torch.device("cpu")
        self.record: Mapping[str, Any] = dict.fromkeys(("device", "precision", "strategy"))
        self.models: Mapping[str, ModelInfo] = {
            name: ModelInfo(
                is_trained=name == "policy",
                is_classifier=False,
                outputs=vocabulary,
                embeddings=vocabulary,
                context=None,
            )
            for name in names
        }

    def policy(self, *, is_finished: bool = False) -> None:
        return None

    def score(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        named_model(self.models, model)
        results = self.read(list(sequences), [Reading("logprobs", (model,))])

        def read(reading: Reading) -> Tensor:
            if reading not in results:
                raise lacks(f"the {model}'s {reading.field}")
            return results[reading]

        return ModelScores(model, read)

    def read(self, sequences: list[Sequence], readings: list[Reading]) -> Results:
        size, results = sum(sequence.num_trained for sequence in sequences), {}
        for reading in readings:
            model, read = reading.models[0], in_context(sequences, reading.contexts[0])
            logprobs = self._service.logprobs(read, model) if sequences else torch.zeros(0)
            if logprobs.shape != (size,):
                raise PluginError(f"The learner gave {len(logprobs)} log-probs for {size} tokens.")
            results[reading] = logprobs.detach().float()
        return results

    def split(self, examples: Iterable[Iterable[Sequence]], *, shared: bool) -> list[list[int]]:
        return [list(range(len(list(examples))))]  # memory is the service's concern

    def forward_backward(
        self,
        microbatches: list[list[Sequence]],
        readings: list[Reading],
        differentiable: Collection[Reading],
        loss: MicrobatchLoss,
        step: int | None,
        embed: Embed | None = None,
    ) -> None:
        assert embed is None  # refused with the options
        for index, sequences in enumerate(microbatches):
            if not sequences:
                continue
            results = self.read(sequences, readings)
            leaves = {r: results[r].requires_grad_() for r in results if r in differentiable}
            with torch.set_grad_enabled(step is not None):
                total = loss(index, results)
            if leaves and total.requires_grad:
                gradients = torch.autograd.grad(total, [*leaves.values()])
                for reading, gradient in zip(leaves, gradients, strict=True):
                    self._gradients.append((in_context(sequences, reading.contexts[0]), gradient))

    def gradient_norm(self) -> float:
        """Of the gradient for the log-probs: enough to tell whether it is finite, and not 0."""
        return float(sum(gradient.norm() for _, gradient in self._gradients))

    def lower_loss_scale(self) -> bool:
        return False

    def use_less_memory(self, longest: int, tokens: int) -> str | None:
        return None

    def discard_gradient(self) -> None:
        self._gradients = []

    def step(self, number: int, rate_factor: float, norm: float) -> dict[str, float]:
        gradients, self._gradients, rate = self._gradients, [], self._rate * rate_factor
        if norm > 0:
            for sequences, gradient in gradients:
                self._service.backward(sequences, gradient)
            reported = self._service.step(rate)
            norm = nan if reported is None else reported
        return {"grad_norm": norm, "learning_rate": rate}

    def sampler(self, version: int) -> AbstractContextManager[Sampler]:
        raise lacks("the model itself, to sample from")

    def publish(self, folder: Path, probe: tuple[int, ...] | None) -> None:
        self._service.publish(folder)

    def save(self, folder: Path) -> None:
        self._service.save(folder)

    def restore(self, folder: Path, saved: Any) -> None:
        self._service.restore(folder)

    def finish(self, best: Path | None) -> Callable[[Path], None]:
        if best is not None:
            self._service.restore(best)

        def write(folder: Path) -> None:
            with writing(folder):
                self._service.export(folder)
                self._saver.write_tokenizer(folder)
                self._generation_config.to_json_file(folder / "generation_config.json")

        return write
