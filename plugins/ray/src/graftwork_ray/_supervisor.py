"""Runs in the user's process: starts the members, replaces dead explorers, and sees all end."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import graftwork as gw
from graftwork_ray._cluster import connected
from graftwork_ray._mailbox import Arrival, Failure, Mailbox, Name, Orders, Output
from graftwork_ray._member import GRACE, POLL, Explorer, Job, make_job
from graftwork_ray._options import Options
from graftwork_ray._resources import Plan, make_plan
from graftwork_ray._trainer import fit

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RESUME = "To go on from the last checkpoint, start the run again with resume."


def launch(
    train: Callable[[], object],
    explore: Callable[[], object] | None,
    interrupt: Callable[[int], bool],
    options: Options,
    settings: Mapping[str, Any],
) -> None:
    training = make_job((train, interrupt), options.env_vars, settings)
    exploring = make_job(explore, options.env_vars, settings) if explore else None
    received: list[int] = []
    # Twice, because ray.init puts in a handler of its own and never takes it out.
    with _noted(received), connected(options.address) as is_own, _noted(received):
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        machines = [node["Resources"] for node in nodes if node["Alive"]]
        plan = make_plan(options, settings, machines, explores=bool(explore), is_own=is_own)
        _wait_for_room(plan, received)
        if not received:
            Supervisor(plan, options, settings, exploring, received).run(training)
    for number in received:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _noted(received: list[int]) -> Iterator[None]:
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _wait_for_room(plan: Plan, received: list[int]) -> None:
    notice = time.monotonic() + GRACE
    while not received and not plan.fits(ray.available_resources()):
        if time.monotonic() > notice:
            notice = float("inf")
            _show("stderr", "Waiting for other work on the Ray cluster to make room.\n")
        time.sleep(POLL)


def _show(stream: str, text: str, *, over_bar: bool = True) -> None:
    file = getattr(sys, stream)
    file.write("\r\x1b[K" * (over_bar and file.isatty()) + text)
    file.flush()


def check_buffer(settings: Mapping[str, Any], machines: Collection[str]) -> None:
    buffer = settings.get("buffer") or "sqlite"
    is_sqlite = isinstance(buffer, str) and buffer.startswith("sqlite")
    if settings.get("mode") == "async" and is_sqlite and len(machines) > 1:
        raise gw.OptionError(
            f"Ray has put the run on several machines ({', '.join(sorted(machines))}), and SQLite "
            "is not safe across them.\nSet buffer to a postgresql:// URL."
        )


def cause(failures: list[tuple[str, Failure]]) -> gw.GraftworkError:
    """The first failure that does not merely quote another, as the buffer makes each side do."""
    messages = {failure.message for _, failure in failures}
    role, first = next(
        (role, failure)
        for role, failure in failures
        if not any(failure.message.endswith(other) for other in messages - {failure.message})
    )
    if not first.trace:
        return first.kind(first.message)
    error = first.kind(f"A Ray {role} failed: {first.message}")
    error.add_note(first.trace)
    return error


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        options: Options,
        settings: Mapping[str, Any],
        exploring: Job | None,
        received: list[int],
    ) -> None:
        self._plan, self._settings, self._received = plan, settings, received
        self._exploring = ray.put(exploring)
        limit = options.max_restarts
        self._max_restarts = 3 * plan.explorers if limit is None else limit
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = (
            ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        )
        self._orders = Orders()
        self._machines: dict[Name, str] = {}
        self._explorers: dict[Any, Any] = {}
        """Each running explorer's actor, by the reference to its result."""
        self._started = 0
        self._failures: list[tuple[str, Failure]] = []
        self._deadline = float("inf")
        """For the other workers, which may be waiting in a collective for one that has failed."""

    def run(self, training: Job) -> None:
        fitted: Future[None] = Future()

        def train() -> None:  # in a thread, also so that Ray Train leaves Ctrl-C alone
            try:
                fit(training, self._mailbox, self._plan, self._settings["ddp_timeout"])
                fitted.set_result(None)
            except BaseException as error:
                fitted.set_exception(error)

        threading.Thread(target=train, daemon=True).start()
        try:
            while not fitted.done():
                self._read()
                self._heed_signals()
                self._tend_explorers()
                time.sleep(POLL)
            self._read()
            if (error := fitted.exception()) and not self._orders.stopped:
                self._fail(gw.TrainingError(f"{_death(error)}\n{_RESUME}"))
            # What an explorer meets from here on cannot harm the run.
            failures = list(self._failures)
            self._stop_explorers()
        except ray.exceptions.RayError as error:
            raise gw.TrainingError(f"The Ray cluster has failed.\n{_RESUME}") from error
        finally:
            for actor in (*self._explorers.values(), self._mailbox):
                ray.kill(actor)  # a worker that finds no mailbox leaves
            if training.is_terminal:
                _show("stderr", "\x1b[?25h", over_bar=False)  # the cursor, which the bar hides
        if failures:
            raise cause(failures)

    def _read(self) -> None:
        for name, letter in ray.get(self._mailbox.collect.remote(self._orders)):
            if isinstance(letter, Output):
                is_bar = name == ("worker", 0) and letter.stream == "stderr"
                _show(letter.stream, letter.text, over_bar=not is_bar)
            elif isinstance(letter, Arrival):
                self._admit(name, letter.machine)
            elif not self._orders.at_once:
                self._failures.append((name.role, letter))
                if name.role == "worker":
                    self._deadline = min(self._deadline, time.monotonic() + 2 * GRACE)
                self._orders.stopped.add("worker")
        if time.monotonic() > self._deadline:
            self._orders.at_once = True

    def _admit(self, name: Name, machine: str) -> None:
        self._machines[name] = machine
        try:
            check_buffer(self._settings, set(self._machines.values()))
        except gw.OptionError as error:
            self._fail(error)
        if len(self._machines) >= self._plan.workers and not self._orders.stopped:
            self._orders.admitted = set(self._machines)
            # Only now, or they could take so much of each machine that no worker fits.
            while self._started < self._plan.explorers:
                self._start_explorer()

    def _fail(self, error: gw.GraftworkError) -> None:
        self._failures.append(("launcher", Failure.of(error)))
        self._orders.stopped.add("worker")

    def _heed_signals(self) -> None:
        if self._received and not self._orders.stopped:
            _show("stderr", "Stopping, with a checkpoint. Ctrl-C again stops now.\n")
            self._orders.stopped.add("worker")
        if self._received.count(signal.SIGINT) > 1:
            self._orders.at_once = True

    def _start_explorer(self) -> None:
        wanted = dict(self._plan.explorer)
        own = {"num_cpus": wanted.pop("CPU"), "num_gpus": wanted.pop("GPU")}
        own["memory"] = wanted.pop("memory", 0)
        actor: Any = ray.remote(Explorer).options(resources=wanted, **own).remote()
        name, has_gpu = Name("explorer", self._started), own["num_gpus"] > 0
        self._explorers[actor.run.remote(name, self._exploring, self._mailbox, has_gpu)] = actor
        self._started += 1

    def _tend_explorers(self) -> None:
        running = list(self._explorers)
        for result in ray.wait(running, num_returns=len(running) or 1, timeout=0)[0]:
            try:
                has_died = not ray.get(result)
            except ray.exceptions.RayError:
                has_died = True
            ray.kill(self._explorers.pop(result))
            if not has_died or self._orders.stopped:
                continue
            deaths = self._started - self._plan.explorers + 1
            if deaths > self._max_restarts:
                self._fail(
                    gw.TrainingError(
                        f"An explorer died, and ray.max_restarts ({self._max_restarts}) is used "
                        f"up. It may have run out of memory.\n{_RESUME}"
                    )
                )
            else:
                count = f"restart {deaths} of {self._max_restarts}"
                _show("stderr", f"An explorer died. Another takes its place ({count}).\n")
                self._start_explorer()

    def _stop_explorers(self) -> None:
        """Gently, so that they take their adapters off a server and leave the buffer."""
        self._orders.stopped.add("explorer")
        self._read()
        if running := list(self._explorers):
            ray.wait(running, num_returns=len(running), timeout=2 * GRACE)
        self._read()


def _death(error: BaseException) -> str:
    if isinstance(error, ray.train.WorkerGroupError):
        ranks = ", ".join(map(str, sorted(error.worker_failures)))
        return f"The trainer lost a worker (rank {ranks}). It may have run out of memory."
    lines = str(getattr(error, "controller_failure", error)).strip().splitlines()
    return f"Ray Train could not run the workers: {lines[-1] if lines else repr(error)}"
