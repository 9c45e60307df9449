"""A run as the user asked for it: its algorithm, add-ons and options."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import attrs

from graftwork.api.algorithm import Algorithm, Model
from graftwork.api.settings import (
    CoreOptions,
    OnlineOptions,
    SamplingOptions,
    Settings,
)
from graftwork.config.resumed import Beginning
from graftwork.config.schedule import RolloutSchedule, make_schedule
from graftwork.config.sources import SourceRewards
from graftwork.data.parsers import prompt_rows
from graftwork.registry.manager import Plugin

NO_ALGORITHM = Algorithm(rows=prompt_rows, models={"policy": Model()})
"""What `evaluate` has in place of one, when it only generates."""


@attrs.frozen(kw_only=True)
class Recipe:
    algorithm: Algorithm
    plugins: list[Plugin]
    """The algorithm, and then its add-ons, each with its options."""
    rewards: list[Plugin]
    """The entries of `reward_funcs`, and then those of the sources."""
    weights: list[float | None]
    """For each of them, if one was given."""
    source_rewards: SourceRewards
    """Empty unless a source has rewards of its own."""
    settings: CoreOptions
    given: Mapping[str, Any] = attrs.field(factory=dict)
    """The options that the user set, as they were written."""
    only_evaluates: bool = False
    """Whether all of `dataset` is held out."""
    beginning: Beginning = attrs.field(factory=Beginning)

    @property
    def defaults_version(self) -> int:
        return self.beginning.defaults_version

    @property
    def started(self) -> date:
        return self.beginning.day

    @property
    def has_loss(self) -> bool:
        return self.algorithm is not NO_ALGORITHM

    @property
    def is_rewarded(self) -> bool:
        return bool(self.rewards or self.settings.rollout is not None)

    @property
    def generates(self) -> bool:
        """If the algorithm is offline, only to evaluate."""
        return self.algorithm.online or self.is_rewarded or not self.has_loss

    @property
    def options(self) -> Any:
        return self.plugins[0].options

    @property
    def brings_rows(self) -> bool:
        """Whether a plugin gives the dataset."""
        return any(hasattr(plugin.target, "graftwork_dataset") for plugin in self.plugins)

    @property
    def brings_old_turns(self) -> bool:
        return any(getattr(plugin.target, "brings_old_turns", False) for plugin in self.plugins)

    @property
    def schedule(self) -> RolloutSchedule:
        return make_schedule(
            self.settings,
            brings_old_turns=self.brings_old_turns,
            defaults_version=self.defaults_version,
        )

    def under_adapter(self) -> "Recipe":
        """With the default learning rate of an adapter, whose update starts at 0 and is small."""
        if "learning_rate" in {*self.given, *self.beginning.options} or self.defaults_version == 1:
            return self
        rate = float(f"{10 * self.settings.learning_rate:.12g}")
        return attrs.evolve(self, settings=attrs.evolve(self.settings, learning_rate=rate))

    def hook_settings(self, *, is_explorer: bool = False) -> Settings:
        settings, schedule = self.settings, self.schedule
        lags = settings.mode != "sync" and schedule.max_lag > 0
        is_stale = bool(lags or settings.replay_fraction or self.brings_old_turns)
        return Settings.of(
            settings,
            on_policy=not is_stale and schedule.round_steps == 1 and not schedule.max_lag,
            stale_samples=is_stale,
            max_staleness=schedule.max_staleness,
            explores=self.generates and (is_explorer or settings.mode == "sync"),
            only_evaluates=self.only_evaluates,
        )

    def reward_weights(self, names: Iterable[str]) -> dict[str, float]:
        """Of the `reward_funcs`, which have these names, and of the plugins' own rewards."""
        weights = {n: w for n, w in zip(names, self.weights, strict=True) if w is not None}
        for plugin in self.plugins:
            if weigh := getattr(plugin.target, "reward_weights", None):
                weights = {**weigh(plugin.options), **weights}
        return weights

    def core_options(self) -> dict[str, Any]:
        """The settings that apply to this algorithm, by name."""
        groups = () if self.generates else (SamplingOptions, OnlineOptions)
        unused = {name for group in groups for name in attrs.fields_dict(group)}
        values = attrs.asdict(self.settings, recurse=False)
        return {name: value for name, value in values.items() if name not in unused}
