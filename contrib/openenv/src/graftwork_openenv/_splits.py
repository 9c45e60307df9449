"""Chooses the seeds of `train` and `test`.

Different seeds may give the same task, so a task's first observation decides its split. That needs
no record of what was trained on, and so holds across processes, resumes and later evaluations.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from zlib import crc32

import attrs

import graftwork as gw
from graftwork_openenv._options import Options
from graftwork_openenv._server import Json, Server, ServerError
from graftwork_openenv._text import observation_text

OVER_AT_RESET = "the episode was over as soon as it was reset"
UNSEEDED = (
    "reset gave different observations for the same seed. Make reset use its seed, or hide the "
    "fields that vary with openenv.observation_fields"
)
_BATCH = 100
"""The seeds that are reset together. The first batch shows whether the tasks can be split."""
_MIN_OPENINGS = 10
"""With fewer first observations, holding one out could mean never playing one side of a game."""
_PATIENCE = 500
"""The search for held-out tasks ends after this many seeds in a row bring no new one."""


def is_held_out(opening: str) -> bool:
    return int(sha256(opening.encode()).hexdigest(), 16) % 10 == 0


@attrs.frozen
class Probe:
    """Finds the first observations of seeds, before the run."""

    url: str
    options: Options
    notify: gw.Notify

    def openings(self, seeds: range) -> Iterator[tuple[int, str | None]]:
        """Resets only as far as it is read. A seed that gives no episode has `None`."""
        for start in range(0, len(seeds), _BATCH):
            batch = seeds[start : start + _BATCH]
            with ThreadPoolExecutor(1) as thread:  # a notebook's thread has an event loop already
                results = thread.submit(asyncio.run, self._reset_all(batch)).result()
            if failures := [result for result in results if isinstance(result, gw.DropRow)]:
                if len(failures) == len(seeds[:_BATCH]):
                    raise gw.DataError(
                        f"No seed from {batch[0]} to {batch[-1]} gives a task: {failures[0]}.\n"
                        "Check the environment and openenv.reset."
                    )
                self.notify(f"Some seeds give no task: {failures[0]}")
            for seed, result in zip(batch, results, strict=True):
                yield seed, result if isinstance(result, str) else None

    async def _reset_all(self, seeds: range) -> list[str | gw.DropRow]:
        server = Server(self.url, self.options, self.notify)
        return await asyncio.gather(*(self._reset(server, seed) for seed in seeds))

    async def _reset(self, server: Server, seed: int, retries: int = 2) -> str | gw.DropRow:
        try:
            async with server.session({**self.options.reset, "seed": seed}) as (_, first):
                if first.get("done"):
                    return gw.DropRow(OVER_AT_RESET)
                return observation_text(first["observation"], self.options)
        except gw.DropRow as error:
            if retries:
                return await self._reset(server, seed, retries - 1)
            if isinstance(error, ServerError) and error.code != "CAPACITY_REACHED":
                return error
            raise gw.DataError(  # leaving the seed out would make the splits depend on timing
                f"Resetting the environment with the seed {seed} failed: {error}.\n"
                "Check the server, or raise openenv.timeout."
            ) from error


def split_rows(probe: Probe, run_seed: int, *, needs_test: bool) -> dict[str, list[Json]]:
    """The columns of each split's rows. Training seeds are checked only when they are played."""
    options = probe.options
    first = 10**6 + crc32(str(run_seed).encode()) // 4  # above those of test, far below 2**31
    seeds = range(first, first + options.size)
    is_split = options.hold_out == "observation" and _can_split(probe)
    splits = {"train": [{"seed": seed, "skips_held_out": is_split} for seed in seeds]}
    if needs_test:
        splits["test"] = _held_out_rows(probe) if is_split else _overlapping_rows(probe, seeds)
    return splits


def _can_split(probe: Probe) -> bool:
    sample = dict(probe.openings(range(_BATCH)))
    if any(opening != sample[seed] for seed, opening in probe.openings(range(10))):
        raise gw.DataError(f"The OpenEnv server's {UNSEEDED}.")
    openings = [opening for opening in sample.values() if opening is not None]
    held_out = sum(map(is_held_out, openings))
    return len(set(openings)) >= _MIN_OPENINGS and 0 < held_out < len(openings) / 2


def _held_out_rows(probe: Probe) -> list[Json]:
    """One seed for each task, since repeats would make the confidence intervals too narrow."""
    size, last_new = probe.options.eval_size, 0
    seeds: dict[str, int] = {}
    for seed, opening in probe.openings(range(2**31)):
        if opening is not None and is_held_out(opening) and opening not in seeds:
            seeds[opening] = last_new = seed
        if len(seeds) == size or seed - last_new >= _PATIENCE:
            break
    if len(seeds) < size:
        probe.notify(
            f"The OpenEnv server has {len(seeds):,} different held-out tasks, of the {size:,} "
            "requested. If tasks that start alike differ in hidden state, set openenv.hold_out to "
            "seed."
        )
    return [{"seed": seed} for seed in seeds.values()]


def _overlapping_rows(probe: Probe, training_seeds: range) -> list[Json]:
    """Other seeds than training's, and whether each starts as a training task does."""
    openings = dict(probe.openings(range(probe.options.eval_size)))
    unseen = set(openings.values()) - {None}
    for _, opening in probe.openings(training_seeds):
        unseen.discard(opening)
        if not unseen:
            break
    overlaps = {seed: text not in unseen for seed, text in openings.items() if text is not None}
    if count := sum(overlaps.values()):
        probe.notify(
            f"{count:,} of the {len(overlaps):,} test tasks have the same first observation as a "
            "training task (`eval_tasks/overlap_ratio`). Unless they differ in hidden state, the "
            "evaluation measures training tasks, and its results are not held out."
        )
    return [{"seed": seed, "overlaps": overlap} for seed, overlap in overlaps.items()]
