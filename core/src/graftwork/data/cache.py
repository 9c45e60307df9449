"""The folder in which tokenised rows are kept between runs.

An entry is one file: a stamp, a checksum, and the content. It appears by a rename, and a run copies
it before use, so that it can be deleted at any time. Nothing that goes wrong here stops a run.
"""

import hashlib
import math
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import attrs
from filelock import FileLock, Timeout

from graftwork.api.errors import OptionError

_STAMP = b"graftwork rows 1\n"
_HEAD = len(_STAMP) + hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}\.(rows|lock|\w+\.draft)")
_ABANDONED = 24 * 3600
"""Seconds after which a draft or a lock is taken to be that of a killed process."""


def _is_private(status: os.stat_result) -> bool:
    """An entry holds pickles, so whoever can write it can run code as this user."""
    return sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)


def _copy(sources: list[IO[bytes]], target: IO[bytes], key: str) -> bytes:
    """Gives the head that an entry of this key and content must have."""
    checksum = hashlib.sha256(key.encode())
    for source in sources:
        while block := source.read(1 << 20):
            checksum.update(block)
            target.write(block)
    return _STAMP + checksum.digest()


@attrs.frozen
class Cache:
    folder: Path
    max_bytes: float

    @classmethod
    def open(cls) -> "Cache | None":
        """`None` if it is turned off. Raises `OSError` if its folder cannot be used."""
        given = os.environ.get("GRAFTWORK_CACHE_GB") or "20"
        size = math.nan
        with suppress(ValueError):
            size = float(given)
        if not size >= 0:
            raise OptionError(
                f'GRAFTWORK_CACHE_GB is "{given}". Give a number of gigabytes, or 0 for no cache.'
            )
        if not size:
            return None
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "graftwork")
        root = os.path.expanduser(os.environ.get("GRAFTWORK_CACHE") or default)
        if root.startswith("~"):
            raise OSError("there is no home folder")
        folder = Path(root, "rows" if sys.platform == "win32" else f"rows-{os.getuid()}")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            raise OSError(f"other users have access to {folder}")
        return cls(folder, size * 1e9)

    def get(self, key: str, target: IO[bytes]) -> bool:
        """Copies the entry's content, and says whether it is there and sound."""
        path = self.folder / f"{key}.rows"
        with suppress(OSError), path.open("rb") as entry:
            if not _is_private(os.fstat(entry.fileno())):
                return False
            if entry.read(_HEAD) == _copy([entry], target, key):
                target.flush()
                with suppress(OSError):
                    os.utime(path)
                return True
        return False

    def put(self, key: str, content: list[IO[bytes]]) -> None:
        """Raises `OSError` if it is not kept."""
        size = _HEAD + sum(piece.seek(0, os.SEEK_END) for piece in content)
        if size > self.max_bytes:
            raise OSError(f"they take {size / 1e9:.2g} GB, which is over GRAFTWORK_CACHE_GB")
        self._evict(self.max_bytes - size)
        if size > shutil.disk_usage(self.folder).free / 2:  # checkpoints may need the disk
            raise OSError(f"the disk of {self.folder} is nearly full")
        descriptor, draft = tempfile.mkstemp(".draft", f"{key}.", self.folder)
        try:
            with os.fdopen(descriptor, "wb") as entry:
                for piece in content:
                    piece.seek(0)
                entry.seek(_HEAD)
                head = _copy(content, entry, key)
                entry.seek(0)
                entry.write(head)
            os.replace(draft, self.folder / f"{key}.rows")
        finally:
            Path(draft).unlink(missing_ok=True)
        self._evict(self.max_bytes)  # another run may have added one meanwhile

    @contextmanager
    def making(self, key: str, on_wait: Callable[[], object]) -> Iterator[bool]:
        """Holds an entry's lock and gives true, or waits until its holder lets go and gives false.

        A waiter does not keep the lock: if the holder fails, they should not fail one by one.
        """
        # A soft lock would outlive a killed holder on another machine.
        lock = FileLock(self.folder / f"{key}.lock", mode=0o600, fallback_to_soft=False)
        is_first = True
        with suppress(OSError):  # on a disk without locks, the work is merely done twice
            try:
                lock.acquire(blocking=False)
            except Timeout:
                is_first = False
                on_wait()
                lock.acquire()
                lock.release()
        try:
            yield is_first
        finally:
            lock.release()

    def _evict(self, room: float) -> None:
        """Delete the entries that were used longest ago, until the rest fit in `room`."""
        files = []
        for path in self.folder.iterdir():
            with suppress(OSError):
                if _OURS.fullmatch(path.name):
                    files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            room -= status.st_size
            is_abandoned = time.time() - status.st_mtime > _ABANDONED
            if room < 0 if path.suffix == ".rows" else is_abandoned:
                with suppress(OSError):
                    path.unlink()
