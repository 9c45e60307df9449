"""A learner holds a run's weights, here or elsewhere. The rest of the core sees only this.

A plugin implements the much smaller `graftwork.Learner`, which `RemoteLearner` adapts to it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from graftwork.api.errors import OptionError
from graftwork.api.records import Sequence
from graftwork.api.scores import ModelScores, Reading
from graftwork.model.embeddings import Embed
from graftwork.model.scorer import FILLER
from graftwork.processes.group import Processes
from graftwork.sampling.samplers import Sampler

Results = dict[Reading, Tensor]
MicrobatchLoss = Callable[[int, Results], Tensor]
"""From a micro-batch's index and its scores to its share of the step's loss."""


@attrs.frozen(kw_only=True)
class ModelInfo:
    is_trained: bool
    is_classifier: bool
    outputs: int
    """At each token: logits, or a classifier's labels."""
    embeddings: int
    context: int | None
    placeholder: int | None = None
    """The token that stands for images, if it reads any."""


class Learner(Protocol):
    """Every process calls every method."""

    processes: Processes
    device: torch.device
    """Of the tensors that it takes and gives."""
    models: Mapping[str, ModelInfo]
    unsupported_scores: Collection[str]
    """What it cannot compute, of "entropy", "greedy" and "logits"."""
    router_coefficient: float
    """The weight of a mixture of experts' load-balancing loss."""
    can_sample: bool
    is_adapter: bool
    """Whether what it publishes is an adapter's size, so that several versions may be kept."""
    finish_may_fail: bool
    """Whether the model has to be fetched, so that a checkpoint should be saved first."""
    description: str
    """Where and how it trains, for the user."""
    record: Mapping[str, Any]
    """The same for run.json, with the `packages` that only it uses."""

    def policy(self, *, is_finished: bool = False) -> Any:
        """The model, if it is whole and in this process."""

    def score(self, sequences: Iterable[Sequence], model: str = "policy") -> ModelScores:
        """The `score` that hooks are offered."""

    def read(self, sequences: list[Sequence], readings: list[Reading]) -> Results:
        """Scores without gradients, for any number of sequences."""

    def split(self, examples: Iterable[Iterable[Sequence]], *, shared: bool) -> list[list[int]]:
        """This process's micro-batches, as indices into `examples`. Some may be empty.

        With `shared`, a common prefix counts once.
        """

    def forward_backward(
        self,
        microbatches: list[list[Sequence]],
        readings: list[Reading],
        differentiable: Collection[Reading],
        loss: MicrobatchLoss,
        step: int | None,
        embed: Embed | None,
    ) -> None:
        """Score each micro-batch, and add its loss's gradient. Without a `step`, only score."""

    def gradient_norm(self) -> float:
        """Clips the gradient, and gives its norm before that."""

    def lower_loss_scale(self) -> bool:
        """After a gradient that is not finite: whether the step may do better if it is repeated."""

    def use_less_memory(self, longest: int, tokens: int) -> str | None:
        """For a step of so many tokens, and its longest sequence. Says how, if it can."""

    def discard_gradient(self) -> None: ...

    def step(self, number: int, rate_factor: float, norm: float) -> dict[str, float]:
        """Update the weights. Gives the metrics `grad_norm` and `learning_rate`."""

    def sampler(self, version: int) -> AbstractContextManager[Sampler]:
        """If it `can_sample`: from the policy as it is now, each process at its own pace."""

    def publish(self, folder: Path, probe: tuple[int, ...] | None) -> None:
        """Write the weights for a sampler. `probe` is a prompt, if that is another program."""

    def save(self, folder: Path) -> Any:
        """Its part of a checkpoint. Gives JSON, which `restore` gets back."""

    def restore(self, folder: Path, saved: Any) -> None: ...

    def finish(self, best: Path | None) -> Callable[[Path], None]:
        """Gives the function that writes the model: that of the checkpoint `best`, if any."""


def lacks(what: str) -> OptionError:
    return OptionError(
        f"The run needs {what}, but a learner plugin gives only the log-probs of the current and "
        "the initial policy.\nChoose other options or another algorithm, or remove the learner."
    )


def has_finite_outputs(learner: Learner) -> bool:
    """Whether the trained models give finite numbers for two tokens that come from no row."""
    readings = [
        Reading("values" if model.is_classifier else "logprobs", (name,))
        for name, model in learner.models.items()
        if model.is_trained
    ]
    return all(values.isfinite().all() for values in learner.read([FILLER], readings).values())
