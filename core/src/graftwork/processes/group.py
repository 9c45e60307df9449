"""The processes of a run, and the few ways in which they keep in step.

Every process holds the whole step and calls the same hooks on it. Only the work is divided.
"""

import atexit
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import attrs
import torch
import torch.distributed as dist

from graftwork.api.errors import GraftworkError, LostProcessError, TrainingError, describe

T = TypeVar("T")
_SHARED = "graftwork_shared"


@attrs.frozen
class Processes:
    rank: int = 0
    count: int = 1
    _group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            with self.naming_lost_peers():
                dist.all_gather_object(values, value, self._group)
        return values

    def channel(self, timeout: float) -> "Processes":
        """The same processes on a connection of their own, whose messages cannot be mixed up with
        the training's, and on which they wait `timeout` seconds. All must call it."""
        if self.count == 1:
            return self
        self.gather(None)  # connecting must not outlast a short timeout
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        return Processes(self.rank, self.count, group)

    def on_all(self, function: Callable[[], T]) -> list[T]:
        """Each process's result. An error in one is raised in all, so that none is left waiting."""
        try:
            outcome: Any = function()
        except Exception as error:
            self.raise_in_others(error)
            raise
        outcomes = self.gather(outcome)
        for other in outcomes:
            if isinstance(other, GraftworkError | torch.OutOfMemoryError):
                raise other
        return outcomes

    def raise_in_others(self, error: Exception) -> None:
        """Raise an error in the other processes, which are in `on_all`."""
        if self.count == 1:
            return
        sent = error
        if not isinstance(error, GraftworkError | torch.OutOfMemoryError):
            sent = TrainingError(f"Process {self.rank} raised {describe(error)}")
        vars(error)[_SHARED] = vars(sent)[_SHARED] = True
        self.gather(sent)

    def is_shared(self, error: BaseException) -> bool:
        """Whether it came out of `on_all`, so that all processes are still in step."""
        return self.count == 1 or _SHARED in vars(error)

    def all_failed_with(self, error: BaseException) -> bool:
        """Whether every process has stopped at the same point, so that they can save together.

        Call it on a `channel`: the others may be in the middle of a collective.
        """
        if self.is_shared(error):
            return True
        if isinstance(error, LostProcessError | KeyboardInterrupt):
            return False
        try:
            return self.agree(describe(error))
        except LostProcessError:
            return False

    def on_main(self, function: Callable[[], T]) -> T:
        """The result, for all, of what only the main process does."""
        return cast(T, self.on_all(lambda: function() if self.is_main else None)[0])

    def made_on_main(self, function: Callable[[], T]) -> T | None:
        """An object that stays in the main process. The others get `None`, or its error."""
        made: list[T] = []
        self.on_main(lambda: made.append(function()))
        return made[0] if made else None

    def agree(self, value: Any) -> bool:
        return all(other == value for other in self.gather(value))

    @contextmanager
    def naming_lost_peers(self) -> Iterator[None]:
        """Names the failure of a collective for what it is. Gloo raises plain RuntimeErrors."""
        try:
            yield
        except Exception as error:
            if torch.accelerator.is_available():  # NCCL would wait for peers that wait for us
                atexit.unregister(_leave)
            if self.count == 1 or not isinstance(error, RuntimeError):
                raise
            if not re.search("gloo|nccl|c10d|connection", str(error), re.I):
                raise
            raise LostProcessError(
                f"Process {self.rank} lost contact with another, which has died or has not "
                "answered within ddp_timeout.\nCheck that process's output. To continue from the "
                "last checkpoint, rerun with --resume."
            ) from error


def _leave() -> None:
    if dist.is_initialized():
        # Gloo's threads need the GIL to free the last collective's tensors, and abort the process
        # if Python has begun to shut down by then.
        time.sleep(0.2)
        dist.destroy_process_group()


def launched() -> int:
    """How many processes a launcher such as torchrun has started, this one among them."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def join(device: torch.device, timeout: float) -> Processes:
    """Meet the launcher's other processes, if there are any."""
    if launched() == 1:
        return Processes()
    if not dist.is_initialized():
        # With it, transformers leaves the weights empty in every process but the first.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(
            "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}",
            init_method=os.environ.get("GRAFTWORK_RENDEZVOUS", "env://"),
            timeout=timedelta(seconds=timeout),
            rank=int(os.environ["RANK"]),
            world_size=launched(),
        )
        atexit.register(_leave)
    return Processes(dist.get_rank(), dist.get_world_size())
