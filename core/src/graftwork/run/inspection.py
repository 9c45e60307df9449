"""What a run would train on, found without loading a model."""

from collections.abc import Iterator
from typing import Any

from graftwork.errors import ModelError
from graftwork.model.loading import Loader
from graftwork.records import Row, Sequence
from graftwork.run.inputs import Inputs
from graftwork.run.recipe import Recipe, resolve
from graftwork.run.vocabulary import make_encoder


class Inspection:
    """Iterating gives `(number, row)` for each kept row, with all its sequences in `row.sequences`.

    Numbers count from 1 over all the rows read, so a row that is left out leaves a gap.
    """

    def __init__(self, recipe: Recipe) -> None:
        settings = recipe.settings
        loader = Loader(settings.model_init_kwargs, settings.trust_remote_code)
        try:
            config = loader.config(settings.model)
        except ModelError:  # a tokenizer alone will do
            config = None
        self._recipe = recipe
        self._notices: list[str] = []
        self._encoder, _ = make_encoder(settings, loader, config, self._notices.append)
        self._finished: Inputs | None = None
        self.tokenizer = self._encoder.tokenizer

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        inputs, before = Inputs(self._recipe, self._encoder), 0
        for source in inputs.training_sources():
            kept = inputs.rows("dataset", source, self._recipe.algorithm.rows)
            report = inputs.reports["dataset"][-1]
            for rows in kept:
                sequences: list[Sequence] = [s for row in rows for s in row.sequences]
                yield before + report.read, rows[0].with_sequences(sequences)
            report.hold_out(self._recipe.settings.eval_fraction)
            before += report.read
        inputs.review()
        self._finished = inputs

    def _inputs(self) -> Inputs:
        if self._finished is None:
            for _ in self:
                pass
        assert self._finished is not None
        return self._finished

    @property
    def report(self) -> list[dict[str, Any]]:
        """For each source, the counts that `train` stores in run.json."""
        reports: list[dict[str, Any]] = self._inputs().as_json()["dataset"]
        return reports

    def __str__(self) -> str:
        return "\n".join([*self._inputs().lines(), *self._notices, *self._inputs().review()])


def inspect(algorithm: Any, /, **options: Any) -> Inspection:
    """Encode a dataset as `train` would with the same options, loading only the tokenizer."""
    return Inspection(resolve(algorithm, options))
