"""Tokenises a source on every core, or finds its rows in the cache. Both give what one core would.

Ranks need no messages for this: the first to want an entry makes it, and the others on that disk
wait for its lock.
"""

import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

import attrs

from graftwork.data.cache import Cache
from graftwork.data.cache_key import NotCacheableError, digest
from graftwork.data.loading import LoadedSource
from graftwork.data.reader import Kept, Outcome, RowReader
from graftwork.data.spool import Spool, Value
from graftwork.processes import workers
from graftwork.terminal.messages import say
from graftwork.terminal.progress import counted

MIN_CHUNKS = 8
"""Less, which is about a second's work, is worth neither workers nor an entry."""
_MANY_ROWS = 10_000


@attrs.define
class Tokenising:
    reader: RowReader
    loaded: LoadedSource
    limit: int | None
    """How many rows to keep of a stream."""
    parser_key: Callable[[], str]
    """Changes if the parser keeps state. Raises `NotCacheableError` if that could go unseen."""
    encoder_key: Callable[[], str]
    _fresh_parser: str = attrs.field(default="", init=False)

    def run(self) -> None:
        report = self.loaded.report
        values, label = self.reader.values(report.remark), f"Reading {report.name}"
        try:
            self._fresh_parser = self.parser_key()
        except NotCacheableError as error:
            self._add(counted(values, label))
            if report.read >= _MANY_ROWS:
                say(f"The row parser ran on one core and is not cached, because {error}.")
        else:
            spool, has_begun = Spool(values, self.limit), False
            for _ in counted(spool.fill(), label):
                if len(spool) and not has_begun:  # a mistake in every row should be named at once
                    has_begun = True
                    self._add(spool[0])
            chunks = range(int(has_begun), len(spool))
            if len(spool) < MIN_CHUNKS or not self._is_stateless():
                self._add(counted(chain.from_iterable(spool[i] for i in chunks), label))
            else:
                self._add_large(spool, chunks)
            if not self._is_full():
                self._add(counted(spool.rest(), label))
        if self._is_full():
            report.remarks.append(f"only the first {report.read:,} rows of the stream are read")
        report.refuse_empty()

    def _is_full(self) -> bool:
        """The second bound ends an endless stream of which nothing can be used."""
        if not (limit := self.limit):
            return False
        report = self.loaded.report
        return len(report.lengths) >= limit or report.read >= 100 * limit + 10_000

    def _is_stateless(self) -> bool:
        with suppress(NotCacheableError):
            return self.parser_key() == self._fresh_parser
        return False

    def _add(self, values: Iterable[Value]) -> None:
        for place, value in values:
            self.loaded.report.read += 1
            self.loaded.add(self.reader.parse(place, value))
            if self._is_full():
                break

    def _add_large(self, spool: Spool, chunks: range) -> None:
        name, cache, key = self.loaded.report.name, None, ""
        try:
            may_be_kept = not (spool.is_cut_short or self.loaded.report.image_rows)
            if may_be_kept and (cache := Cache.open()):
                parts = (self._fresh_parser, self.encoder_key(), self.reader.settings, self.limit)
                key = digest((spool.digest, name, *parts))
        except (NotCacheableError, OSError) as error:
            say(f"The tokens of {name} are not cached: {error}.")
        if not cache or not key:
            self._add_in_parallel(spool, chunks, has_lock=False)
            return
        if self._restore(cache, key):
            return
        on_wait = partial(say, f"Waiting for another process to finish tokenising {name}.")
        with cache.making(key, on_wait) as has_lock:
            if self._restore(cache, key):
                return
            self._add_in_parallel(spool, chunks, has_lock=has_lock)
            is_whole = spool.count != self.limit or self._is_full()
            if is_whole and self._is_stateless() and self._is_all_text():
                try:
                    cache.put(key, self.loaded.saved())
                except OSError as error:
                    say(f"The tokens of {name} are not cached: {error}.")

    def _is_all_text(self) -> bool:
        """The key covers neither image files nor the processor, which may also have lost a row."""
        store, report = self.loaded.store, self.loaded.report
        may_have_lost_one = self.loaded.dropped_an_image or (
            self.reader.reads_images and report.bad.count
        )
        return store.is_plain and not (
            store.largest_image or report.image_rows or may_have_lost_one
        )

    def _restore(self, cache: Cache, key: str) -> bool:
        with suppress(OSError), ExitStack() as stack:
            if cache.get(key, copy := stack.enter_context(tempfile.TemporaryFile())):
                self.loaded.restore(copy)
                stack.pop_all()
                say(f"The tokens of {self.loaded.report.name} are from {cache.folder}.")
                return True
        return False

    def _add_in_parallel(self, spool: Spool, chunks: range, *, has_lock: bool) -> None:
        """Without the entry's lock, the machine's other ranks are doing the same."""

        def work(index: int) -> list[Outcome] | None:
            """`None` if this chunk can only be done in order, in the run's own process."""
            outcomes = [self.reader.parse(place, value) for place, value in spool[index]]
            rows = (row for one in outcomes if isinstance(one, Kept) for row in one.rows)
            is_plain = all(row.is_plain and (row.original or row).is_plain for row in rows)
            is_apart = is_plain and self._is_stateless() and not self.reader.remembers_rows
            return outcomes if is_apart else None

        def outcomes(results: Iterable[list[Outcome] | None]) -> Iterable[Outcome]:
            left = iter(chunks)
            for result in results:
                if result is None:
                    break
                next(left)
                yield from result
            stack.close()
            yield from (self.reader.parse(*value) for index in left for value in spool[index])

        report = self.loaded.report
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
        cores = workers.cores() if workers.CAN_FORK else 1
        count = min(cores // (1 if has_lock else ranks), len(chunks) // 2)
        with ExitStack() as stack:
            results = stack.enter_context(workers.forked(work, chunks, count)) if count > 1 else ()
            label = f"Tokenising {report.name}"
            for outcome in counted(outcomes(results), label, report.read, spool.count):
                report.read += 1
                self.loaded.add(outcome)
