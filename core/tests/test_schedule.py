import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graftwork as gw
from graftwork.api.settings import CoreOptions
from graftwork.config.schedule import make_schedule


def schedule(**options):
    return make_schedule(CoreOptions(**options), brings_old_turns=False)


@pytest.mark.parametrize(
    ("interval", "offset", "versions"),
    [
        (1, 0, [0, 1, 2, 3, 4, 5, 6]),
        (1, 1, [0, 0, 1, 2, 3, 4, 5]),
        (2, 0, [0, 0, 2, 2, 4, 4, 6]),
        (3, 1, [0, 0, 0, 0, 3, 3, 3]),
    ],
)
def test_an_interval_and_an_offset_fix_each_steps_version(interval, offset, versions):
    fixed = schedule(sync_interval=interval, sync_offset=offset)
    assert [fixed.version(start) for start in range(7)] == versions


@settings(max_examples=300)
@given(
    span=st.integers(1, 5),
    interval=st.integers(1, 6),
    offset=st.none() | st.integers(0, 4),
    bound=st.integers(0, 12),
)
def test_a_bound_is_refused_exactly_if_it_cannot_be_kept(span, interval, offset, bound):
    options = {"num_iterations": span, "sync_interval": interval, "sync_offset": offset}
    starts = range(0, 60 * span, span)
    # The newest weights that a round could have, and the last step that trains on it.
    best = [
        max(v for v in range(0, s + 1, interval) if v <= max(s - (offset or 0), 0)) for s in starts
    ]
    if max(start + span - 1 - v for start, v in zip(starts, best, strict=True)) > bound:
        with pytest.raises(gw.OptionError, match="Raise max_staleness"):
            schedule(mode="async", max_staleness=bound, **options)
        return
    kept = schedule(mode="async", max_staleness=bound, **options)
    for start, newest in zip(starts, best, strict=True):
        assert start + span - 1 - bound <= kept.version(start) <= newest
        assert kept.version(start) % interval == 0


@pytest.mark.parametrize("options", [{}, {"num_iterations": 3}, {"sync_interval": 4}])
def test_by_default_exploring_overlaps_training(options):
    assert schedule(mode="async", **options).max_lag > 0


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 1),
        ({"num_iterations": 4}, 7),  # the last step of the next round
        ({"mode": "async", "sync_offset": 2}, 3),
        ({"replay_fraction": 0.5}, 2),
    ],
)
def test_old_turns_are_bounded_by_default_in_a_fixed_schedule(options, bound):
    given = CoreOptions(**options)
    assert make_schedule(given, brings_old_turns=True).max_staleness == bound
    assert make_schedule(given, brings_old_turns=False).max_staleness is None
    assert make_schedule(given, brings_old_turns=True, defaults_version=1).max_staleness is None
