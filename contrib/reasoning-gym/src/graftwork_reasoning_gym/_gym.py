"""Asks a reasoning-gym dataset, which lives in a process of its own, for questions and scores.

Some scorers evaluate an answer as an expression. Only killing the process ends one like 9**9**9.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import graftwork as gw

_START_SECONDS = 600.0
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # some datasets draw from sets of strings
    "OPENBLAS_NUM_THREADS": "1",  # each thread's buffer counts against the worker's memory limit
}


class GymError(Exception):
    """The dataset raised an error."""


class LostError(GymError):
    """Its process ran out of time, or ended."""


class Gym:
    def __init__(self, task: str, config: dict[str, Any], timeout: float) -> None:
        if find_spec("reasoning_gym") is None:
            raise gw.PluginError(
                "The package reasoning-gym is not installed.\n"
                'Run `pip install "graftwork-reasoning-gym[tasks]"`.'
            )
        self._task, self._config, self._timeout = task, config, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1)  # so that waiting for its turn is not timed
        self._is_closed = False

    def question(self, seed: int, index: int) -> tuple[str, str | None, str]:
        """The question, its answer, and a text that every wording of its puzzle shares."""
        question, answer, puzzle = self._ask(["question", seed, index])
        return question, answer, puzzle

    async def score(
        self, seed: int, index: int, expected: str | None, answers: list[str | None]
    ) -> list[tuple[float, bool]]:
        """Each answer's score, and whether it was code that the scorer was kept from running."""
        request = ["score", seed, index, expected, answers]
        return list(await asyncio.wrap_future(self._thread.submit(self._ask, request)))

    def close(self) -> None:
        self._is_closed = True
        if process := self._process:
            process.kill()  # which ends the request in hand
        self._thread.shutdown(cancel_futures=True)
        self._stop()

    def _ask(self, request: list[Any]) -> Any:
        if self._process is None:
            self._start()
        return self._exchange(request, self._timeout)

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the run, which may finish its step
        )
        try:
            self._exchange(["open", self._task, self._config], _START_SECONDS)
        except GymError as error:
            raise gw.OptionError(
                f'reasoning-gym cannot use the task "{self._task}": {error}\n'
                "Change reasoning-gym.task or reasoning-gym.config."
            ) from error

    def _exchange(self, request: list[Any], timeout: float) -> Any:
        process, line = self._process, b""
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(0 if self._is_closed else timeout, give_up)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            timer.cancel()
        if is_late.is_set() or not line.endswith(b"\n"):
            self._stop()
            late = f"it took more than {timeout:g} seconds"
            raise LostError(late if is_late.is_set() else "its process ended")
        reply = json.loads(line)
        if "error" in reply:
            raise GymError(reply["error"])
        return reply["result"]

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()
