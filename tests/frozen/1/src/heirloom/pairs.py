"""Offline: a preference loss around a running baseline, a second trained model, and a second dataset."""

from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F

import graftwork as gw


@attrs.frozen(kw_only=True)
class Options:
    beta: float = attrs.field(default=0.5, validator=attrs.validators.gt(0))
    """The scale of the margin."""
    shape: Literal["sigmoid", "square"] = "sigmoid"
    """The loss of a margin."""
    lessons: Any = None
    """Demonstrations, of which each step imitates one."""


def duels(row, encoder, options):
    """A row is a "duel": "question|better answer|worse answer"."""
    parts = row.columns["duel"].split("|")
    if len(parts) != 3:
        raise gw.DataError("A duel has three parts.")
    if parts[1] == parts[2]:
        raise gw.DropRow("the duel is a draw")
    question, *answers = map(encoder.encode, parts)
    sequences = [
        gw.Sequence(question + answer, [False] * len(question) + [True] * len(answer))
        for answer in answers
    ]
    return [row.with_sequences(sequences)]


algorithm = gw.Algorithm(
    options=Options,
    rows=duels,
    models={"reference": gw.REFERENCE, "twin": gw.Model(trained=True, learning_rate=0.02)},
    datasets={"lessons": gw.supervised_rows},
    defaults={"learning_rate": 0.05, "optim": "sgd"},
)


@gw.hookimpl
def graftwork_setup(rows, state, notify):
    state.update(baseline=0.0, rows=len(list(rows)))
    notify("The duels begin.")


@gw.hookimpl
def graftwork_collate(rows, draw):
    examples = [
        gw.Example(
            [sequence.with_extras(sign=sign) for sequence, sign in zip(row.sequences, (1.0, -1.0))],
            extras={"is_duel": True},
        )
        for row in rows
    ]
    for row in draw("lessons", 1):
        examples.append(gw.Example([s.with_extras(is_lesson=True) for s in row.sequences]))
    return examples


@gw.hookimpl
def graftwork_before_step(batch, score, state, step):
    drift = score(batch.sequences).logprobs - score(batch.sequences, "reference").logprobs
    state["baseline"] = 0.5 * state["baseline"] + 0.5 * drift.mean().item()
    step.log("baseline", state["baseline"])
    step.log("rows", state["rows"])


@gw.hookimpl
def graftwork_loss(batch, scores, options, state):
    policy = scores["policy"].logprobs
    lead = batch.sum_examples((policy - scores["reference"].logprobs) * batch.extras["sign"])
    margin = options.beta * (lead - state["baseline"])
    duel = -F.logsigmoid(margin) if options.shape == "sigmoid" else (margin - 1) ** 2
    twin = batch.mean_sequences(-scores["twin"].logprobs)
    terms = {
        "duel": gw.per_example(duel, mask=batch.example_extras["is_duel"]),
        "lesson": gw.per_token(-policy, mask=batch.extras["is_lesson"]),
        "twin": gw.per_sequence(twin),
    }
    return gw.Loss(
        terms,
        metrics={"lead": lead, "twin_nll": twin},
        minima={"least_logprob": policy},
        maxima={"greatest_lead": torch.abs(lead)},
    )
