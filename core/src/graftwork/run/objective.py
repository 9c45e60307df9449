"""The run's losses as one function, and the plan that a step's micro-batches follow."""

from collections.abc import Callable, Mapping

import attrs
import torch
from torch import Tensor

from graftwork.batch import Batch, example_of, selector
from graftwork.errors import PluginError, SplitError, describe
from graftwork.manager import Provider
from graftwork.model.network import Network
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
        minima: dict[str, Tensor] = {}
        maxima: dict[str, Tensor] = {}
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
            for merged, own in (
                (metrics, loss.metrics),
                (minima, loss.minima),
                (maxima, loss.maxima),
            ):
                for name, values in own.items():
                    if not isinstance(values, Tensor) or not values.dim():
                        raise SplitError(
                            f'The metric "{name}" from {provider} is a single number.\nGive the '
                            "unreduced values: a mean of micro-batch means depends on the split."
                        )
                    taken = name in metrics or name in minima or name in maxima
                    merged[f"{provider.plugin.name}/{name}" if taken else name] = values
        if self.router_coef:
            metrics["aux_loss"] = read(ROUTER_LOSS)
            terms["router"] = per_sequence(self.router_coef * metrics["aux_loss"])
        return Loss(terms, metrics=metrics, minima=minima, maxima=maxima)

    def plan(self, batch: Batch, step: Step) -> Plan:
        """Call the losses on the whole step with made-up scores, and watch what they do."""
        made_up: dict[Reading, Tensor] = {}
        step = attrs.evolve(step, log=lambda name, value: None)
        generator = torch.Generator().manual_seed(step.number)

        def read(reading: Reading) -> Tensor:
            if reading not in made_up:
                made_up[reading] = self._make_up(reading, batch, generator)
            return made_up[reading]

        with torch.enable_grad():
            terms = self(batch, read, step).terms
            leaves = {reading: value for reading, value in made_up.items() if value.requires_grad}
            outputs = [term.values.sum() for term in terms.values() if term.values.requires_grad]
        if not outputs:
            raise PluginError(
                "No term of the loss depends on a trained model, so nothing would be learnt.\n"
                "Look for a stray detach() or item()."
            )
        gradients = torch.autograd.grad(outputs, list(leaves.values()), allow_unused=True)

        flags = {name: active(term) for name, term in terms.items()}
        if len(batch.examples) > 1:
            self._check_alone(batch, read, step, terms)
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

    @torch.no_grad()
    def _check_alone(
        self, batch: Batch, read: Callable[[Reading], Tensor], step: Step, terms: Mapping[str, Term]
    ) -> None:
        """One example's values must not depend on the others, or they would depend on the split."""
        alone, where = selector(batch)([0])

        def read_alone(reading: Reading) -> Tensor:
            return read(reading)[where["sequence" if reading == ROUTER_LOSS else "token"]]

        for name, term in self(alone, read_alone, step).terms.items():
            if name in terms:
                flags, together = active(term), terms[name].values[where[term.unit]]
                if not term.values[flags].allclose(together[flags], 1e-3, 1e-4, equal_nan=True):
                    raise SplitError(
                        f'The term "{name}" gives an example other values alone than among others, '
                        "so the gradient would depend on microbatch_tokens.\nTake statistics "
                        "across examples in graftwork_before_step."
                    )

    def _make_up(self, reading: Reading, batch: Batch, generator: torch.Generator) -> Tensor:
        """Random, so that a mask made from scores will differ from the real one and be caught."""
        self.scorer.check(reading)
        if reading.field == OLD_LOGPROBS.field and reading != OLD_LOGPROBS:
            raise PluginError("Only the policy has old_logprobs. Read logprobs of other models.")
        networks = [self.scorer.networks[name] for name in reading.models]
        shape = [len(batch.example_of_sequence if reading == ROUTER_LOSS else batch.ids)]
        if reading.field == "outputs":
            shape.append(networks[0].width)
        values = torch.empty(shape).exponential_(generator=generator).to(batch.ids.device)
        if reading.field == "greedy":
            return values > 1
        trained = reading != OLD_LOGPROBS and any(network.is_trained for network in networks)
        if reading.function is not None:
            trained = _try_function(reading, networks, len(batch.ids))
        return (-values if "logprobs" in reading.field else values).requires_grad_(trained)


def _try_function(reading: Reading, networks: list[Network], tokens: int) -> bool:
    """Whether a function of logits has a gradient. On this many rows it cannot use the batch."""
    rows, device = 3 if tokens == 2 else 2, networks[0].device
    logits = [
        torch.ones(rows, n.width, device=device, requires_grad=n.is_trained) for n in networks
    ]
    remedy = "It gets [n, vocabulary] for each model, and `ids` if it asks; it must give [n]."
    try:
        result = reading.apply(logits, torch.zeros(rows, dtype=torch.long, device=device))
    except Exception as error:
        raise PluginError(
            f"The function for map_logits raised {describe(error)}\n{remedy}"
        ) from error
    if not isinstance(result, Tensor) or result.shape != (rows,):
        raise PluginError(f"The function for map_logits gave {result!r:.60}.\n{remedy}")
    return result.requires_grad


def _check_term(subject: str, term: Term, batch: Batch) -> None:
    if not isinstance(term, Term) or not isinstance(term.values, Tensor):
        raise PluginError(f"{subject} must be per_token, per_sequence or per_example of a tensor.")
    shape = example_of(batch, term.unit).shape
    if term.values.shape != shape:
        raise SplitError(
            f"{subject} has the shape {list(term.values.shape)}, not {list(shape)}.\n"
            f"Give one unreduced value per {term.unit}: the core takes the mean."
        )
    for mask in (term.mask, term.support):
        if mask is not None and (getattr(mask, "dtype", None) != torch.bool or mask.shape != shape):
            raise PluginError(f"{subject} needs one boolean per {term.unit} as mask and support.")
