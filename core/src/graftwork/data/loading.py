"""Stores every row before the first step, and holds some out."""

from array import array
from typing import IO, Any

import attrs
import numpy as np

from graftwork.data import duplicates
from graftwork.data.dataset import Part
from graftwork.data.reader import Dropped, Outcome
from graftwork.data.report import Report, Tally
from graftwork.data.sources import Source
from graftwork.data.store import Store

_UNLABELLED, _PAIR, _LABELLED = range(3)


class LoadedSource:
    """All the rows that were kept of one source. Each array has an entry for each such row."""

    def __init__(self, report: Report) -> None:
        self.report, self.store, self.labelling = report, Store(), bytearray()
        self._numbers, self._starts, self._keys = array("q"), array("q"), array("q")
        self.only_tasks: list[int] = []
        """The numbers of the rows that have no loss."""
        self.dropped_an_image = False

    def add(self, outcome: Outcome) -> None:
        """Of the row that the report has counted last."""
        if isinstance(outcome, str):
            self.report.bad.add(outcome)
            return
        if isinstance(outcome, Dropped):
            self.report.drop(outcome.place, outcome.reason, outcome.needs)
            self.dropped_an_image |= outcome.has_images
            return
        found = outcome.found
        self.report.count(outcome.place, *outcome.measures, found)
        self.report.add_unused(outcome.unused)
        is_labelled = found.labels == "column"
        has_rejected = bool({"rejected", "rejected_ids"}.intersection(found.columns))
        is_pair = found.labels is None and has_rejected and outcome.has_two_sequences
        self.labelling.append(_LABELLED if is_labelled else _PAIR if is_pair else _UNLABELLED)
        if found.is_only_task:
            self.only_tasks.append(self.report.read)
        self._keys.extend(outcome.keys)
        self._starts.append(len(self.store))
        for row in outcome.rows:
            self._numbers.append(self.report.read)
            self.store.add(row)

    def saved(self) -> list[IO[bytes]]:
        counts = attrs.asdict(self.report, recurse=False)
        del counts["remarks"]  # they are about the files, which every run reads
        arrays = (self.labelling, self.only_tasks, self._numbers, self._starts, self._keys)
        return self.store.saved((counts, arrays))

    def restore(self, file: IO[bytes]) -> None:
        self.store, (counts, arrays) = Store.restore(file)
        self.labelling, self.only_tasks, self._numbers, self._starts, self._keys = arrays
        for name, value in counts.items():
            setattr(self.report, name, value)

    def finish(self, source: Source) -> None:
        indices, numbers = np.arange(len(self.store)), np.asarray(self._numbers)
        self.part = Part(self.store, indices, source.weight, numbers, source.is_stream, source.name)
        self.starts = np.asarray(self._starts)
        """Each row's first index in the store: a row parser may make several rows of one."""
        self.row_keys, self.prompt_keys = np.asarray(self._keys).reshape(-1, 2).T
        self.is_held: duplicates.Mask = np.zeros(len(self.starts), bool)

    def split(self) -> tuple[Part, Part]:
        """The rows to train on, and those held out."""
        held = np.repeat(self.is_held, np.diff(self.starts, append=len(self.part.store)))
        trained = attrs.evolve(self.part, indices=np.flatnonzero(~held))
        return trained, attrs.evolve(self.part, indices=np.flatnonzero(held), weight=None)

    def tally(self, mask: duplicates.Mask) -> Tally:
        places = (self.part.store[int(start)].place for start in self.starts[mask])
        return Tally.of(int(mask.sum()), places)

    def labels(self, number: int) -> list[dict[str, Any]]:
        """For each sequence of the source's row `number`, what it is an example of."""
        start, stop = np.searchsorted(self.part.numbers, [number, number + 1]).tolist()
        labelling = self.labelling[np.searchsorted(self.starts, start)]
        labels: list[dict[str, Any]] = []
        for row in map(self.part.store.__getitem__, range(start, stop)):
            for index, sequence in enumerate(row.sequences):
                if labelling == _PAIR:
                    labels.append({"side": ("chosen", "rejected")[index]})
                elif labelling == _LABELLED:
                    labels.append({"label": row.columns.get("label")})
                elif isinstance(steps := sequence.extras.get("label"), tuple):
                    labels.append({"step_labels": list(steps)})
                else:
                    labels.append({})
        return labels


def hold_out(
    sources: list[LoadedSource], fraction: float, seed: int, defaults_version: int
) -> None:
    """Mark a share of each source as held out."""
    counts = [source.report.rows_to_hold_out(fraction) for source in sources]
    rows, prompts = [s.row_keys for s in sources], [s.prompt_keys for s in sources]
    if defaults_version == 1:  # which did not keep duplicates together
        ends = np.cumsum([*map(len, rows)])
        rows = prompts = np.split(np.arange(ends[-1]), ends[:-1])
    for source, mask in zip(sources, duplicates.hold_out(rows, prompts, counts, seed), strict=True):
        source.is_held, source.report.held_out = mask, int(mask.sum())


def count_duplicates(sources: list[LoadedSource]) -> None:
    """Report the rows that repeat an earlier one, over all the sources of one option."""
    is_repeat = duplicates.repeats(np.concatenate([source.row_keys for source in sources]))
    ends = np.cumsum([len(source.starts) for source in sources])
    for source, mask in zip(sources, np.split(is_repeat, ends[:-1]), strict=True):
        source.report.duplicates = source.tally(mask)


def count_overlap(sources: list[LoadedSource]) -> None:
    """Report the held-out rows that are trained on too, or whose prompt is."""
    held = [source for source in sources if source.is_held.any()]
    if not held:
        return
    rows = np.concatenate([source.row_keys[~source.is_held] for source in sources])
    prompts = np.concatenate([source.prompt_keys[~source.is_held] for source in sources])
    for source in held:
        is_trained = source.is_held & np.isin(source.row_keys, rows)
        has_prompt = source.is_held & np.isin(source.prompt_keys, prompts)
        source.report.overlap = source.tally(is_trained)
        source.report.prompt_overlap = source.tally(has_prompt & ~is_trained)
