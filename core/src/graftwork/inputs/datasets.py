"""A run's datasets, from its options."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from graftwork.api.errors import DataError, DropRow, OptionError, PluginError, suggest
from graftwork.api.formats import RowFormat, RowUse
from graftwork.api.records import Row
from graftwork.config.recipe import Recipe
from graftwork.config.sources import evaluation_sources, sources_of, training_sources
from graftwork.data import findings
from graftwork.data.cache_key import encoder_key, parser_key
from graftwork.data.columns import KNOWN, fold
from graftwork.data.dataset import Dataset, Parser, Part
from graftwork.data.encoder import Encoder
from graftwork.data.files import HELD_OUT
from graftwork.data.findings import Form
from graftwork.data.loading import LoadedSource, count_duplicates, count_overlap, hold_out
from graftwork.data.reader import RowReader
from graftwork.data.report import Report
from graftwork.data.sources import Source
from graftwork.inputs.held_out_tasks import Prompts
from graftwork.inputs.tokenising import Tokenising
from graftwork.registry.manager import Hooks, blame


def _with_plugin_rows(recipe: Recipe, hooks: Hooks) -> Recipe:
    if not hooks.all("graftwork_dataset"):
        return recipe
    dataset = hooks.one("graftwork_dataset")()
    return attrs.evolve(recipe, settings=attrs.evolve(recipe.settings, dataset=dataset))


def _formats(hooks: Hooks) -> tuple[RowFormat, ...]:
    """The add-ons' first, so that they can claim a row that a built-in format would."""
    formats: list[RowFormat] = []
    for provider in sorted(
        hooks.all("graftwork_formats"), key=lambda p: p.plugin.kind == "builtin"
    ):
        given = provider()
        if not isinstance(given, list | tuple) or not all(isinstance(f, RowFormat) for f in given):
            raise PluginError(f"{provider} must return a list of graftwork.RowFormat.")
        formats += given
    return tuple(formats)


class Inputs:
    """Reads, checks and encodes the datasets of one run, and keeps a report on each."""

    def __init__(self, recipe: Recipe, encoder: Encoder, hooks: Hooks) -> None:
        recipe = _with_plugin_rows(recipe, hooks)
        settings = recipe.settings
        self._recipe, self._settings, self._encoder = recipe, settings, encoder
        self.reports: dict[str, list[Report]] = {}
        """By the option that names the dataset."""
        self.tasks: Dataset | None = None
        """The held-out rows to generate from, once they are loaded."""
        self._formats = _formats(hooks)
        self._trained = training_sources(settings, recipe.defaults_version)
        self._loaded: dict[str, list[LoadedSource]] = {}
        # A plugin's rows are in their final form, and may be placeholders.
        self._is_users = not recipe.brings_rows
        is_apart = settings.eval_dataset is not None or settings.eval_split is not None
        self._held = "eval_dataset" if is_apart else "dataset"
        self._prompts = None
        if recipe.generates and recipe.has_loss and not recipe.algorithm.online:
            self._prompts = Prompts(encoder, all_held_out=not settings.eval_fraction)

    def _is_held_out(self, option: str) -> bool:
        return option == ("dataset" if self._recipe.only_evaluates else "eval_dataset")

    def _use(self, option: str) -> RowUse:
        recipe, chat = self._recipe, self._encoder.chat
        is_online = recipe.algorithm.online or not recipe.has_loss
        tasks = is_online and option in ("dataset", "eval_dataset")
        return RowUse(
            chat=bool(self._encoder.tokenizer.chat_template) and chat is not False,
            tasks=tasks,
            rewards=tasks or (recipe.generates and option == self._held),
            note=findings.note,
        )

    def _checked(self, parser: Callable[..., Any]) -> Parser:
        vocabulary, processor = len(self._encoder.tokenizer), self._encoder.processor

        def parse(row: Row) -> list[Row]:
            with blame(f"{row.place}: the algorithm's row parser", parser, DropRow):
                rows = list(parser(row, self._encoder, self._recipe.options))
            if not all(isinstance(parsed, Row) for parsed in rows):
                raise PluginError("The algorithm's row parser must return a list of graftwork.Row.")
            for ids in (sequence.ids for parsed in rows for sequence in parsed.sequences):
                if min(ids) < 0 or max(ids) >= vocabulary:
                    raise DataError(
                        f"a token id is outside the vocabulary of {vocabulary}.\n"
                        "Tokenise with the model's own tokenizer."
                    )
                if processor and processor.token_id in ids:
                    raise DataError(
                        f"the token {processor.token_id} is an image placeholder, but the row has "
                        'no image.\nGive "messages" and "images" in place of token ids.'
                    )
            return rows

        return parse

    def _read(self, option: str, source: Source, parser: Callable[..., Any]) -> LoadedSource:
        settings, version, limit = self._settings, self._recipe.defaults_version, None
        if source.is_stream and not self._is_held_out(option):
            if settings.max_steps is None:
                raise OptionError(
                    f"{source.title} may never end. Set max_steps, or make it a list."
                )
            trained = settings.max_steps * settings.batch_size
            limit = round(trained / (1 - settings.eval_fraction)) + bool(settings.eval_fraction)
        use, splits = self._use(option), (*HELD_OUT, *filter(None, [settings.eval_split]))
        report = Report(source.title, has_rewards=use.rewards)
        self.reports.setdefault(option, []).append(report)
        prompts, parse = self._prompts if option == self._held else None, self._checked(parser)

        def key() -> str:
            return f"{parser_key(parser, self._recipe.options)} {prompts and prompts.all_held_out}"

        reader = RowReader(
            source,
            use,
            prompts.allowing_prompt_only(parse) if prompts else parse,
            self._encoder._media,
            formats=self._formats,
            held_out_splits=() if self._is_held_out(option) else splits,
            converts=version > 1 and (self._is_users or option != "dataset"),
            skip_bad_rows=settings.skip_bad_rows,
            keeps_originals=prompts is not None,
            defaults_version=version,
        )
        loaded, encoding = LoadedSource(report), (self._encoder, self._recipe.started)
        Tokenising(reader, loaded, limit, key, partial(encoder_key, *encoding)).run()
        loaded.finish(source)
        return loaded

    def _load(
        self, option: str, sources: list[Source], parser: Callable[..., Any], fraction: float = 0
    ) -> tuple[list[Part], list[Part]]:
        """The parts to train on, and the parts held out."""
        if self._is_held_out(option) and any(source.weight is not None for source in sources):
            raise OptionError(f"{option} does not support weights. Remove them.")
        loaded = self._loaded[option] = [self._read(option, source, parser) for source in sources]
        if self._is_users or option != "dataset":
            count_duplicates(loaded)
        else:
            loaded[0].report.unused.clear()
        if fraction:
            hold_out(loaded, fraction, self._settings.seed, self._recipe.defaults_version)
        if self._is_held_out(option):
            for one in loaded:
                one.is_held[:] = True
        parts = [one.split() for one in loaded]
        return [trained for trained, _ in parts], [held for _, held in parts]

    def _mix(self, option: str, parts: list[Part]) -> Dataset:
        dataset = Dataset(parts, shuffle=self._settings.shuffle, seed=self._settings.seed)
        for part, quota, report in zip(parts, dataset.quotas, self.reports[option], strict=True):
            if not quota:
                raise OptionError(
                    f"The weight of {report.name} is so low that none of its rows is drawn in an "
                    "epoch. Raise it."
                )
            if part.weight is not None:
                report.share = quota / len(dataset)
                report.remarks.append(f"{quota:,} of its rows are drawn in each epoch")
        return dataset

    def load(self) -> tuple[Dataset, Dataset | None, dict[str, Dataset]]:
        """The rows to train on, those to evaluate on, and the algorithm's further datasets."""
        settings, algorithm = self._settings, self._recipe.algorithm
        version = self._recipe.defaults_version
        parts, held = self._load("dataset", self._trained, algorithm.rows, settings.eval_fraction)
        if self._recipe.only_evaluates:
            parts = held
        elif self._held == "eval_dataset":
            _, held = self._load(
                "eval_dataset", evaluation_sources(settings, version), algorithm.rows
            )
        if self._prompts:
            held, tasks = self._prompts.split(held, self._loaded[self._held])
            self.reports["eval_tasks"] = [self._prompts.report]
            self.tasks = Dataset(tasks, shuffle=False, seed=settings.seed)
        evaluation = Dataset(held, shuffle=False, seed=settings.seed) or None
        if self._recipe.generates and not self._prompts:
            self.tasks = evaluation
        further = {}
        for option, parser in algorithm.datasets.items():
            if (value := getattr(self._recipe.options, option)) is not None:
                sources = sources_of(option, value, settings, version)
                if any(source.reward_funcs for source in sources):
                    raise OptionError(
                        f"The rows of {option} are never scored by rewards. Remove its "
                        "reward_funcs."
                    )
                trained, _ = self._load(option, [attrs.evolve(s, name="") for s in sources], parser)
                further[option] = self._mix(option, trained)
        count_overlap([source for sources in self._loaded.values() for source in sources])
        rows = evaluation if self._recipe.only_evaluates else None
        return rows or self._mix("dataset", parts), evaluation, further

    @property
    def all_reports(self) -> list[Report]:
        return [report for reports in self.reports.values() for report in reports]

    def review(self) -> list[str]:
        """Having read the rows: refuse options that changed none, and return any advice."""
        settings, reports, given = self._settings, self.all_reports, self._recipe.given
        forms = {form for report in reports for form in report.forms}
        is_custom = Form.CUSTOM in forms
        if not is_custom and not any(report.has_conversations for report in reports):
            for name in ("chat", "system_prompt", "chat_template_kwargs", "train_template_ending"):
                if getattr(settings, name) and name in given:
                    shapes = sorted({shape for report in reports for shape in report.shapes})
                    raise OptionError(
                        f"{name} would have no effect: the rows are {'; '.join(shapes)}. "
                        "Remove it, or give rows that have a prompt and set chat."
                    )
        algorithm = self._recipe.algorithm
        if settings.train_template_ending and algorithm.online and not algorithm.datasets:
            raise OptionError("train_template_ending would have no effect on samples. Remove it.")
        is_cut = not settings.split_long_text and "split_long_text" in given
        if is_cut and not is_custom and Form.RAW_TEXT not in forms:
            raise OptionError(
                "split_long_text would have no effect: no row is raw text. Remove it."
            )
        if self._recipe.generates or is_custom:
            return []
        mapped = [item for source in self._trained for item in source.columns.items()]
        seen = {fold(n) for s in self._loaded["dataset"] for n in s.part.store.column_names}
        set_aside = {name for name, path in mapped if not path and fold(name) in seen}
        unknown = sorted({name for name, _ in mapped} - {*KNOWN} - set_aside)
        return [
            f'columns names "{n}", which is not a column of any dataset format.{suggest(n, KNOWN)}'
            for n in unknown
        ]

    def labels(self, number: int) -> list[dict[str, Any]]:
        """Of each sequence of a kept row, counted from 1 over all the rows read for `dataset`."""
        for source in self._loaded["dataset"]:
            if number <= source.report.read:
                return source.labels(number)
            number -= source.report.read
        raise IndexError("there is no such row")

    def lines(self) -> list[str]:
        return [line for report in self.all_reports for line in report.lines()]

    def as_json(self) -> dict[str, Any]:
        return {name: [r.as_json() for r in group] for name, group in self.reports.items()}
