"""The run's losses as one function, and the plan that a step's micro-batches follow."""

from collections.abc import Callable, Mapping

import attrs
import torch
from torch import Tensor

from graftwork.batch import Batch, example_of
from graftwork.errors import PluginError
from graftwork.manager import Provider
from graftwork.model.scorer import ROUTER_LOSS, Scorer
from graftwork.records import Step
from graftwork.scores import Reading, Scores
from graftwork.terms import Loss, Term, per_sequence

OLD_LOGPROBS = Reading("old_logprobs", ("policy",))
LOGPROBS = Reading("logprobs", ("policy",))


@attrs.frozen(eq=False)
class Plan:
    """What a whole step needs, known before any model runs."""

    readings: list[Reading]
    differentiable: set[Reading]
    active: dict[str, Tensor]
    """For each term, which of the step's tokens, sequences or examples add to it."""
    denominators: dict[str, int]
    examples: list[int]
    """Those that add to some term."""


def active(term: Term) -> Tensor:
    flags = torch.ones_like(term.values, dtype=torch.bool)
    for mask in (term.mask, term.support):
        flags = flags if mask is None else flags & mask
    return flags


@attrs.frozen
class Objective:
    providers: list[Provider]
    scorer: Scorer
    router_coef: float

    def __call__(self, batch: Batch, read: Callable[[Reading], Tensor], step: Step) -> Loss:
        """Every provider's terms and metrics, checked."""
        terms: dict[str, Term] = {}
        metrics: dict[str, Tensor] = {}
        scores = Scores(read)
        for provider in self.providers:
            loss = provider(batch=batch, scores=scores, step=step)
            if not isinstance(loss, Loss) or not isinstance(loss.terms, Mapping):
                raise PluginError(f"{provider} must return graftwork.Loss({{name: term}}).")
            for name, term in loss.terms.items():
                if name in terms:
                    raise PluginError(f'{provider} gives a second term "{name}". Rename one.')
                _check_term(f'The term "{name}" from {provider}', term, batch)
                terms[name] = term
            for name, values in loss.metrics.items():
                if not isinstance(values, Tensor) or not values.dim():
                    raise PluginError(
                        f'The metric "{name}" from {provider} is a single number.\nGive the '
                        "unreduced values: a mean of micro-batch means depends on the split."
                    )
                metrics.setdefault(name, values)
        if self.router_coef:
            metrics["aux_loss"] = read(ROUTER_LOSS)
            terms["router"] = per_sequence(self.router_coef * metrics["aux_loss"])
        return Loss(terms, metrics=metrics)

    def plan(self, batch: Batch, step: Step) -> Plan:
        """Call the losses on the whole step with made-up scores, and watch what they do."""
        made_up: dict[Reading, Tensor] = {}
        generator = torch.Generator().manual_seed(0)

        def read(reading: Reading) -> Tensor:
            if reading not in made_up:
                made_up[reading] = self._make_up(reading, batch, generator)
            return made_up[reading]

        with torch.enable_grad():
            terms = self(batch, read, attrs.evolve(step, log=lambda name, value: None)).terms
            leaves = {reading: value for reading, value in made_up.items() if value.requires_grad}
            outputs = [term.values.sum() for term in terms.values() if term.values.requires_grad]
        if not outputs:
            raise PluginError(
                "No term of the loss depends on a trained model, so nothing would be learnt.\n"
                "Look for a stray detach() or item()."
            )
        gradients = torch.autograd.grad(outputs, list(leaves.values()), allow_unused=True)

        flags = {name: active(term) for name, term in terms.items()}
        # Count before splitting: a mean of micro-batch means overweights short answers.
        denominators = {
            name: len(term.values) if term.mask is None else int(term.mask.sum())
            for name, term in terms.items()
        }
        needed = torch.cat([example_of(batch, t.unit)[flags[name]] for name, t in terms.items()])
        return Plan(
            readings=list(made_up),
            differentiable={r for r, g in zip(leaves, gradients, strict=True) if g is not None},
            active=flags,
            denominators=denominators,
            examples=sorted(set(needed.tolist())),
        )

    def _make_up(self, reading: Reading, batch: Batch, generator: torch.Generator) -> Tensor:
        """Random, so that a mask made from scores will differ from the real one and be caught."""
        self.scorer.check(reading)
        if reading.field == OLD_LOGPROBS.field and reading != OLD_LOGPROBS:
            raise PluginError("Only the policy has old_logprobs. Read logprobs of other models.")
        networks = [self.scorer.networks[name] for name in reading.models]
        shape = [len(batch.example_of_sequence if reading == ROUTER_LOSS else batch.ids)]
        if reading.field == "outputs":
            shape.append(networks[0].model.config.num_labels)
        values = torch.empty(shape).exponential_(generator=generator).to(batch.ids.device)
        if reading.field == "greedy":
            return values > 1
        trained = reading != OLD_LOGPROBS and any(network.is_trained for network in networks)
        return (-values if "logprobs" in reading.field else values).requires_grad_(trained)


def _check_term(subject: str, term: Term, batch: Batch) -> None:
    if not isinstance(term, Term) or not isinstance(term.values, Tensor):
        raise PluginError(f"{subject} must be per_token, per_sequence or per_example of a tensor.")
    shape = example_of(batch, term.unit).shape
    if term.values.shape != shape:
        raise PluginError(
            f"{subject} has the shape {list(term.values.shape)}, not {list(shape)}.\n"
            f"Give one unreduced value per {term.unit}: the core takes the mean."
        )
    for mask in (term.mask, term.support):
        if mask is not None and (getattr(mask, "dtype", None) != torch.bool or mask.shape != shape):
            raise PluginError(f"{subject} needs one boolean per {term.unit} as mask and support.")
