"""`report_to`: copies a run's options and metrics to Accelerate's trackers.

metrics.jsonl is the truth. A tracker is sent whichever of its lines it lacks, and so catches up
after a failure, or when it joins a resumed run.
"""

import json
import logging
import os
import re
import secrets
import sys
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs

from graftwork.errors import OptionError
from graftwork.model.copies import replaced
from graftwork.run.storage.files import read_stamped, write_stamped, writing
from graftwork.run.storage.folder import Folder

Line = Mapping[str, float]
IDS = "trackers.json"
PROJECT = "graftwork"


@attrs.define
class _Link:
    """One tracker, open."""

    tracker: Any
    id: str | None = None
    """By which the next start of the run finds it again."""
    has: int = -1
    """The last step that it had when it was opened."""
    send: Callable[[dict[str, float], int], object] | None = None
    """In place of the tracker's `log`."""
    abort: Callable[[], object] | None = None
    """In place of its `finish`, where it can mark a run that ended early."""
    unsent: deque[Line] = attrs.field(factory=deque)
    failures: int = 0
    next_try: float = 0


@contextmanager
def _stateless() -> Iterator[Any]:
    """Accelerate's trackers, without its `PartialState`, which their logger would demand.

    Making that state may start a process group, set a device and change the environment, for good.
    """
    tracking = import_module("accelerate.tracking")
    with replaced(vars(tracking), "logger", logging.getLogger(tracking.__name__)):
        yield tracking


def _started(kind: str, *args: Any, **kwargs: Any) -> Any:
    # Trackers record the command line, which may hold a token or a database's password.
    argv, orig_argv = (replaced(vars(sys), name, sys.argv[:1]) for name in ("argv", "orig_argv"))
    with _stateless() as tracking, argv, orig_argv:
        tracker = tracking.LOGGER_TYPE_TO_CLASS[kind](*args, **kwargs)
        tracker.main_process_only = False  # or it asks the state which process this is
        tracker.start()
    return tracker


def _tensorboard(name: str, _: str | None, options: dict[str, Any], folder: Path) -> _Link:
    home, suffix = folder / "tensorboard", ".graftwork"
    for stale in home.glob(f"*/events.out.tfevents.*{suffix}"):
        stale.unlink()
    name = re.sub(r"^\.|[^\w.-]", "_", name)
    # The purge is for a TensorBoard that is running, and has read the files that were there.
    tracker = _started("tensorboard", name, home, filename_suffix=suffix, purge_step=0)
    # As a block of code, since text is shown as Markdown. Hyperparameters would be a second run.
    tracker.log({"options": textwrap.indent(json.dumps(options, indent=2), "    ")}, step=0)
    return _Link(tracker)


def _wandb(name: str, known: str | None, options: dict[str, Any], _: Path) -> _Link:
    theirs = import_module("wandb").run
    project = theirs.project if theirs else os.environ.get("WANDB_PROJECT", PROJECT)
    more = {"reinit": "create_new"} if theirs else {}
    if known and os.environ.get("WANDB_MODE") != "offline":  # which cannot resume
        more |= {"id": known, "resume": "allow"}
    tracker = _started("wandb", project, name=name, config=options, **more)
    run = tracker.tracker
    return _Link(
        tracker,
        None if run.offline else run.id,
        has=run.step - 1,
        send=lambda values, step: tracker.log(values, step=step, commit=True),
        abort=lambda: run.finish(exit_code=1),
    )


def _mlflow(name: str, known: str | None, options: dict[str, Any], _: Path) -> _Link:
    mlflow = import_module("mlflow")

    def allowed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {re.sub(r"[^\w/. -]", "_", k.replace("@", "_at_")): v for k, v in values.items()}

    try:
        is_there = known and mlflow.get_run(known).info.lifecycle_stage == "active"
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        is_there = False
    more = {"run_id": known if is_there else None, "nested_run": bool(mlflow.active_run())}
    tracker = _started("mlflow", PROJECT, run_name=name, **more)
    run = tracker.tracker
    try:
        new = {k: str(v)[:500] for k, v in allowed(options).items() if k not in run.data.params}
        tracker.store_init_configuration(new)  # a parameter cannot be changed
        losses = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    except BaseException:
        mlflow.end_run("FAILED")
        raise
    return _Link(
        tracker,
        run.info.run_id,
        has=max((loss.step for loss in losses), default=-1),
        send=lambda values, step: tracker.log(allowed(values), step=step),
        abort=lambda: mlflow.end_run("FAILED"),
    )


def _trackio(name: str, known: str | None, options: dict[str, Any], _: Path) -> _Link:
    name = known or f"{name}-{secrets.token_hex(3)}"  # it resumes the latest run of a name
    project = os.environ.get("TRACKIO_PROJECT", PROJECT)
    # Embedded in a notebook, its dashboard would be a server, and on Colab a public one.
    tracker = _started("trackio", project, name=name, config=options, resume="allow", embed=False)
    return _Link(tracker, name, has=getattr(tracker.tracker, "_next_step", 0) - 1)


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow, "trackio": _trackio}


def _is_installed(module: str) -> bool:
    """A folder of logs called wandb or tensorboard can be imported too, but has no origin."""
    return getattr(find_spec(module), "origin", None) is not None


def _cause(error: Exception) -> str:
    """Without the user and password in a server's address."""
    text = re.sub(r"(?<=://)\S*@", "<hidden>@", f"{type(error).__name__}: {error}")
    return text[:500].strip().rstrip(".")


class Trackers:
    """Making one checks that the libraries are there. Only the main process opens them."""

    def __init__(self, names: Iterable[str], run_name: str | None) -> None:
        self._kinds = [name for name in dict.fromkeys(names) if name != "none"]
        self._run_name = run_name
        self._links: dict[str, _Link] = {}
        self._notify: Callable[[str], None]
        for kind in self._kinds:
            if not (_is_installed(kind) or (kind == "tensorboard" and _is_installed(f"{kind}X"))):
                raise OptionError(
                    f"report_to names {kind}, which is not installed.\nRun `pip install {kind}`."
                )

    @contextmanager
    def opened(
        self, folder: Folder, lines: Sequence[Line], notify: Callable[[str], None]
    ) -> Iterator[None]:
        """`lines` are those that the run resumes with."""
        self._notify = notify
        with ExitStack() as stack:
            if self._kinds:
                folder.processes.on_main(lambda: self._open(folder, lines, stack))
            yield

    def _open(self, folder: Folder, lines: Sequence[Line], stack: ExitStack) -> None:
        path, record = folder.path / IDS, folder.record
        remedy = "Delete it, and the trackers get new runs."
        ids = dict(read_stamped(path, remedy).get("runs", {})) if lines and path.exists() else {}
        name = self._run_name or folder.path.resolve().name
        options = {"algorithm": record["algorithm"], **record["options"]}
        done = int(lines[-1]["step"]) if lines else 0
        stack.push(lambda failure, *_: self._close(is_early=failure is not None))
        for kind in self._kinds:
            try:
                with _stateless():
                    link = _OPENERS[kind](name, ids.get(kind), options, folder.path)
            except Exception as error:
                problem = f"{kind} could not be started: {_cause(error)}."
                if not lines:
                    raise OptionError(
                        f"{problem}\nCheck its login and settings, or remove it from report_to."
                    ) from error
                self._notify(f"{problem}\nThe run goes on without it.")  # as a requeued job must
                continue
            self._links[kind], ids[kind] = link, link.id
            if link.has > done:
                self._notify(
                    f"{kind} cannot take steps back, so up to step {link.has} it keeps what it was "
                    f"sent before the run went back to step {done}. metrics.jsonl has the new."
                )
            link.unsent.extend(line for line in lines if line["step"] > link.has)
            self._send(kind, link)
        if (ids := {kind: known for kind, known in ids.items() if known}) or path.exists():
            with writing(folder.path):
                write_stamped(path, {"runs": ids})

    def log(self, line: Line) -> None:
        for kind, link in self._links.items():
            if line["step"] > link.has:
                link.unsent.append(line)
            if line["step"] >= link.next_try:
                self._send(kind, link)

    def _send(self, kind: str, link: _Link) -> None:
        try:
            with _stateless():
                while link.unsent:
                    values = dict(link.unsent[0])
                    step = int(values.pop("step"))
                    (link.send or link.tracker.log)(values, step)
                    link.unsent.popleft()
            link.failures = 0
        except Exception as error:
            if not link.next_try:
                self._notify(
                    f"{kind} failed: {_cause(error)}.\nThe run goes on, and sends it the missing "
                    "steps when it can."
                )
            link.failures += 1  # a client may take minutes to give up, so ask ever less often
            link.next_try = link.unsent[-1]["step"] + 2**link.failures

    def _close(self, *, is_early: bool) -> None:
        while self._links:
            kind, link = self._links.popitem()
            if link.unsent and not is_early:  # else the next start sends them
                self._send(kind, link)
            if link.unsent:
                first = link.unsent[0]["step"]
                self._notify(f"{kind} lacks the steps from {first} on. metrics.jsonl has them.")
            try:
                with _stateless():
                    (link.abort if is_early and link.abort else link.tracker.finish)()
            except Exception as error:
                self._notify(f"{kind} could not be closed: {_cause(error)}.")
