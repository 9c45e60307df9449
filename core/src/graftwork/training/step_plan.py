"""A dry run of the losses on placeholder scores, which shows what a whole step needs."""

from collections.abc import Callable, Mapping

import attrs
import torch
from torch import Tensor

from graftwork.api.batch import Batch, example_of, selector
from graftwork.api.errors import ModelError, PluginError, SplitError, describe
from graftwork.api.records import Sequence, Step
from graftwork.api.scores import Reading
from graftwork.api.terms import Term
from graftwork.learner.protocol import Learner, ModelInfo, lacks
from graftwork.model.scorer import CLASSIFIER_FIELDS, ROUTER_LOSS, named_model
from graftwork.training.objective import OLD_LOGPROBS, Objective, active


@attrs.frozen(eq=False)
class StepPlan:
    """What a whole step needs, known before any model runs."""

    readings: list[Reading]
    differentiable: set[Reading]
    active: dict[str, Tensor]
    """For each term, which of the step's tokens, sequences or examples add to it."""
    denominators: dict[str, int]
    counted: dict[str, Tensor]
    """For each term, the example of everything that its denominator counts."""
    examples: list[int]
    """Those that add to some term."""


def plan_step(objective: Objective, batch: Batch, step: Step) -> StepPlan:
    """Call the losses on the whole step with placeholder scores, and watch what they do."""
    placeholders: dict[Reading, Tensor] = {}
    step = attrs.evolve(step, log=lambda name, value: None)
    generator = torch.Generator().manual_seed(step.number)

    def read(reading: Reading) -> Tensor:
        if reading not in placeholders:
            reading = _validated(objective.learner, reading, batch)
            placeholders[reading] = _placeholder(objective.learner, reading, batch, generator)
        return placeholders[reading]

    with torch.enable_grad():
        terms = objective(batch, read, step).terms
        leaves = {reading: value for reading, value in placeholders.items() if value.requires_grad}
        outputs = [term.values.sum() for term in terms.values() if term.values.requires_grad]
    if not outputs:
        raise PluginError(
            "No term of the loss depends on a trained model, so nothing would be learnt.\n"
            "Look for a stray detach() or item()."
        )
    gradients = torch.autograd.grad(outputs, list(leaves.values()), allow_unused=True)

    flags = {name: active(term) for name, term in terms.items()}
    if len(batch.examples) > 1:
        _check_batch_independence(objective, batch, read, step, terms)
    # Count before splitting: a mean of micro-batch means overweights short answers.
    counted = {
        name: example_of(batch, term.unit)[... if term.mask is None else term.mask]
        for name, term in terms.items()
    }
    needed = torch.cat([example_of(batch, t.unit)[flags[name]] for name, t in terms.items()])
    examples = sorted(set(needed.tolist()))
    for model, context in {view for r in placeholders for view in r.views if view[1]}:
        sequences = [s for index in examples for s in batch.examples[index].sequences]
        _check_context(objective.learner, model, context, sequences)
    return StepPlan(
        readings=list(placeholders),
        differentiable={r for r, g in zip(leaves, gradients, strict=True) if g is not None},
        active=flags,
        denominators={name: len(examples) for name, examples in counted.items()},
        counted=counted,
        examples=examples,
    )


def _check_context(learner: Learner, model: str, context: str, sequences: list[Sequence]) -> None:
    limit = learner.models[model].context
    for sequence in sequences:
        if context not in sequence.contexts:
            raise PluginError(
                f'The loss reads the context "{context}", which a sequence lacks.\n'
                "Give it to each in collate, with Sequence.with_context."
            )
        if limit and (length := len(sequence.in_context(context).ids)) > limit:
            raise ModelError(
                f"The {model} model reads {limit} tokens, and a sequence has {length} in the "
                f'context "{context}".\nLower max_length or max_completion_length, or shorten '
                "what that context adds."
            )


@torch.no_grad()
def _check_batch_independence(
    objective: Objective,
    batch: Batch,
    read: Callable[[Reading], Tensor],
    step: Step,
    terms: Mapping[str, Term],
) -> None:
    """One example's values must not depend on the others, or they would depend on the split."""
    alone, where = selector(batch)([0])

    def read_alone(reading: Reading) -> Tensor:
        return read(reading)[where["sequence" if reading == ROUTER_LOSS else "token"]]

    for name, term in objective(alone, read_alone, step).terms.items():
        if name in terms:
            flags, together = active(term), terms[name].values[where[term.unit]]
            if not term.values[flags].allclose(together[flags], 1e-3, 1e-4, equal_nan=True):
                raise SplitError(
                    f'The term "{name}" gives an example different values alone and in a '
                    "batch, so the gradient would depend on microbatch_tokens.\n"
                    "Take statistics across examples in graftwork_before_step."
                )


def _validated(learner: Learner, reading: Reading, batch: Batch) -> Reading:
    """Refuses what the models cannot give, and notes what a function of logits detaches."""
    models = [named_model(learner.models, name) for name in reading.models]
    for name, model in zip(reading.models, models, strict=True):
        if model.is_classifier != (reading.field in CLASSIFIER_FIELDS):
            kind = "classifier" if model.is_classifier else "language model"
            raise PluginError(
                f'The model "{name}" is a {kind} and has no {reading.field}.\n'
                "A Model with `num_labels` is a classifier."
            )
    if reading.function is not None and "logits" in learner.unsupported_scores:
        raise lacks("a model's logits")
    if reading.field == OLD_LOGPROBS.field and reading != OLD_LOGPROBS:
        raise PluginError(
            "old_logprobs exists only for the policy in its default context. Read logprobs instead."
        )
    return reading if reading.function is None else _try_function(reading, models, batch)


def _placeholder(
    learner: Learner, reading: Reading, batch: Batch, generator: torch.Generator
) -> Tensor:
    """Random, so that a mask made from scores will differ from the real one and be caught."""
    models = [learner.models[name] for name in reading.models]
    shape = [len(batch.example_of_sequence if reading == ROUTER_LOSS else batch.ids)]
    if reading.field == "outputs":
        shape.append(models[0].outputs)
    values = torch.empty(shape).exponential_(generator=generator).to(batch.ids.device)
    if reading.field == "greedy":
        return values > 1
    trained = reading != OLD_LOGPROBS and any(model.is_trained for model in models)
    trained = trained and not reading.detached.issuperset(reading.views)
    return (-values if "logprobs" in reading.field else values).requires_grad_(trained)


def _try_function(reading: Reading, models: list[ModelInfo], batch: Batch) -> Reading:
    """Notes the logits that get no gradient. On this many rows a function cannot use the batch."""
    rows, device = 3 if len(batch.ids) == 2 else 2, batch.ids.device
    logits = [
        torch.ones(rows, m.outputs, device=device, requires_grad=m.is_trained) for m in models
    ]
    remedy = (
        "It gets [n, vocabulary] logits for each model, and `ids` if it has that parameter. It "
        "must return [n]."
    )
    try:
        result = reading.apply(logits, torch.zeros(rows, dtype=torch.long, device=device))
    except Exception as error:
        raise PluginError(
            f"The function for map_logits raised {describe(error)}\n{remedy}"
        ) from error
    if not isinstance(result, Tensor) or result.shape != (rows,):
        raise PluginError(f"The function for map_logits gave {result!r:.60}.\n{remedy}")
    leaves = [(v, own) for v, own in zip(reading.views, logits, strict=True) if own.requires_grad]
    followed = set()
    if result.requires_grad and leaves:
        gradients = torch.autograd.grad(result.sum(), [own for _, own in leaves], allow_unused=True)
        followed = {view for (view, _), g in zip(leaves, gradients, strict=True) if g is not None}
    return attrs.evolve(reading, detached=frozenset(reading.views) - followed)
