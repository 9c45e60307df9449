"""What a run would train on and what it would need, found without loading a model."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from graftwork.api.errors import OptionError
from graftwork.api.records import Row
from graftwork.config.recipe import Recipe
from graftwork.config.resolve import option_layers, resolve
from graftwork.planning.plan import Plan
from graftwork.processes.group import Processes
from graftwork.terminal.messages import silenced
from graftwork.training.preparation import prepare


class Inspection:
    """Iterating gives `(number, row)` for each kept row, with all its sequences in `row.sequences`.

    Numbers count from 1 over all the rows read, so a row that is dropped or held out leaves a gap.
    """

    def __init__(self, recipe: Recipe) -> None:
        with silenced():
            run = prepare(recipe, Processes(), role="inspect")
        self.tokenizer = run.encoder.tokenizer
        self._inputs, self._dataset = run.inputs, run.dataset
        self._notices = [*run.notices, *run.advice]

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        before = 0
        for part, report in zip(self._dataset.parts, self._inputs.reports["dataset"], strict=True):
            for number, indices in groupby(part.indices.tolist(), part.numbers.__getitem__):
                rows = [part.store[index] for index in indices]
                sequences = [sequence for row in rows for sequence in row.sequences]
                yield before + int(number), rows[0].with_sequences(sequences)
            before += report.read

    def labels(self, number: int) -> list[dict[str, Any]]:
        """For each sequence of a row: its `side` of a pair, its `label`, or its `step_labels`."""
        return self._inputs.labels(number)

    @property
    def report(self) -> list[dict[str, Any]]:
        """For each source of `dataset`, the counts that `train` stores in run.json."""
        return [report.as_json() for report in self._inputs.reports["dataset"]]

    def __str__(self) -> str:
        return "\n".join([*self._inputs.lines(), *self._notices])


def inspect(algorithm: Any, /, **options: Any) -> Inspection:
    """Encode a dataset as `train` would, and refuse what it would, without loading weights."""
    return Inspection(resolve(algorithm, *option_layers(options)))


def plan(algorithm: Any, /, **options: Any) -> Plan:
    """The memory and disk that `train` would need with these options, and what it would choose.

    It reads the configs and the data, but no weights. `output_dir` is optional.
    """
    recipe = resolve(algorithm, *option_layers(options))
    with silenced():
        found = prepare(recipe, Processes(), role="plan").plan
    if found is None:
        raise OptionError(
            "A learner plugin holds the model, so there is no local memory to plan. Remove the "
            "learner."
        )
    return found
