"""The tasks in an offline algorithm's held-out rows, for evaluation by generating."""

from itertools import pairwise

import attrs
import numpy as np

from graftwork.api.errors import DataError, DropRow
from graftwork.api.records import Row
from graftwork.data import findings
from graftwork.data.dataset import Parser, Part
from graftwork.data.encoder import Encoder
from graftwork.data.loading import LoadedSource
from graftwork.data.report import Report
from graftwork.data.store import Store


def _reason(error: DataError | DropRow) -> str:
    return error.reason if isinstance(error, DropRow) else str(error).splitlines()[0].rstrip(".")


class Prompts:
    """Sees the sources of the held-out rows being parsed, and is then given their parts."""

    def __init__(self, encoder: Encoder, *, all_held_out: bool) -> None:
        self._encoder, self.all_held_out = encoder, all_held_out
        self.report = Report("The tasks among the held-out rows")

    def allowing_prompt_only(self, parse: Parser) -> Parser:
        """Wraps `parse`: a held-out row that it refuses is kept if a prompt can be read from it."""

        def parse_or_prompt(row: Row) -> list[Row]:
            try:
                return parse(row)
            except (DataError, DropRow) as error:
                if not self.all_held_out:
                    raise
                try:
                    task = self._encoder.prompt(row)
                except (DataError, DropRow):
                    raise error from None
                findings.note(f"used only for generation, not for eval_loss: {_reason(error)}")
                findings.current().is_only_task = True
                return [task]

        return parse_or_prompt

    def split(
        self, parts: list[Part], sources: list[LoadedSource]
    ) -> tuple[list[Part], list[Part]]:
        """The parts without the prompt-only rows, and a task for each row that has a prompt."""
        tasks, scored, starts = Store(), [], [0]
        for part, source in zip(parts, sources, strict=True):
            numbers = part.numbers[part.indices]
            for number in np.unique(numbers).tolist():  # a row may have become several
                self._add(part.store.original(int(np.searchsorted(part.numbers, number))), tasks)
            starts.append(len(tasks))
            has_loss = ~np.isin(numbers, source.only_tasks)
            scored.append(attrs.evolve(part, indices=part.indices[has_loss]))
        if not len(tasks):
            raise DataError(
                "No held-out row has a prompt to generate from. Give rows that have one.\n"
                + "\n".join(self.report.lines())
            )
        indices = np.arange(len(tasks))
        return scored, [
            Part(tasks, indices[start:stop], None, indices + 1, False, part.name)
            for part, (start, stop) in zip(parts, pairwise(starts), strict=True)
            if stop > start
        ]

    def _add(self, row: Row, tasks: Store) -> None:
        self.report.read += 1
        with findings.collect() as found:
            try:
                task = self._encoder.prompt(row)
            except (DataError, DropRow) as error:
                self.report.drop(row.place, _reason(error), getattr(error, "needs", None))
                return
        tasks.append(task)
        self.report.keep(row.place, [task], found)
