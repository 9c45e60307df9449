"""Which version of the policy samples for which step. A version is a number of steps taken."""

from math import ceil

import attrs

from graftwork.api.errors import OptionError
from graftwork.api.settings import CoreOptions

_NEUTRAL = {
    "sync_interval": 1,
    "sync_offset": 0,
    "steps_per_generation": 1,
    "num_iterations": 1,
    "replay_fraction": 0,
}
"""The options that make samples stale, and the values at which they do not."""


@attrs.frozen(kw_only=True)
class RolloutSchedule:
    """Steps come in rounds, whose batches are sampled together. A round's `start` is the version
    that its first step trains. Step N trains version N - 1, and

        staleness = trainer version - sampler version

    With rounds of 2 steps and an offset of 2:

        step        1  2  3  4  5  6
        trains      0  1  2  3  4  5
        sampled by  0  0  0  0  2  2
    """

    round_steps: int
    interval: int
    """Only versions that this divides are sampled from."""
    offset: int | None
    """If set, the versions are fixed. Else a round takes the newest that there is."""
    max_staleness: int | None

    def version(self, start: int) -> int:
        """The oldest version that may sample a round; with an offset, the one that does."""
        if self.offset is not None:
            return max(start - self.offset, 0) // self.interval * self.interval
        assert self.max_staleness is not None
        oldest = start + self.round_steps - 1 - self.max_staleness
        return max(ceil(oldest / self.interval), 0) * self.interval

    def oldest(self, start: int, total: int) -> int:
        """The oldest version that max_staleness lets a round train on."""
        last = min(start + self.round_steps, total) - 1
        return 0 if self.max_staleness is None else last - self.max_staleness

    @property
    def max_lag(self) -> int:
        """The most versions by which a round can begin after the one that sampled it."""
        first = ((self.offset or 0) + (self.max_staleness or 0)) // self.round_steps + 1
        starts = (self.round_steps * number for number in range(first, first + self.interval))
        return max(start - self.version(start) for start in starts)


def make_schedule(
    settings: CoreOptions, *, brings_old_turns: bool, defaults_version: int = 2
) -> RolloutSchedule:
    round_steps = settings.steps_per_generation * settings.num_iterations
    max_staleness, offset = settings.max_staleness, settings.sync_offset
    if offset is None and (settings.mode == "sync" or settings.replay_fraction):
        # Exploring as far ahead as max_staleness allows would leave nothing to replay.
        offset = int(settings.mode != "sync")
    fixed = RolloutSchedule(
        round_steps=round_steps,
        interval=settings.sync_interval,
        offset=offset or 0,
        max_staleness=None,
    )
    least = fixed.max_lag + round_steps - 1
    needs = least + round_steps * bool(settings.replay_fraction)
    if max_staleness is not None and max_staleness < needs:
        named = [name for name, value in _NEUTRAL.items() if (getattr(settings, name) or 0) > value]
        raise OptionError(
            f"max_staleness is {max_staleness}, but with {' and '.join(named)} a step trains on "
            f"samples that are {needs} steps old.\n"
            f"Raise max_staleness to {needs}, or lower those options."
        )
    has_use = settings.mode != "sync" or settings.replay_fraction or brings_old_turns
    if max_staleness is not None and max_staleness > least and not has_use:
        raise OptionError(
            "max_staleness would have no effect: in sync mode, nothing is sampled ahead.\n"
            "Set mode to async, or remove it."
        )
    if max_staleness is None and offset is None:
        max_staleness = max(least, round_steps)  # the least with which exploring overlaps training
    elif max_staleness is None and brings_old_turns and defaults_version > 1:
        max_staleness = needs + round_steps  # so that an episode may last into the next round
    return attrs.evolve(fixed, offset=offset, max_staleness=max_staleness)
