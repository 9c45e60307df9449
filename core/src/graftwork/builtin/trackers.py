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
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import attrs

import graftwork as gw

Line = Mapping[str, float]
IDS = "trackers.json"
PROJECT = "graftwork"


@attrs.define
class Client:
    """One tracker, open."""

    tracker: Any
    id: str | None = None
    """By which the next start of the run finds it again."""
    last_logged_step: int = -1
    """When it was opened."""
    send: Callable[[dict[str, float], int], object] | None = None
    """In place of the tracker's `log`."""
    abort: Callable[[], object] | None = None
    """In place of its `finish`, where it can mark a run that ended early."""
    unsent: deque[Line] = attrs.field(factory=deque)
    failures: int = 0
    next_try: float = 0


def _is_installed(module: str) -> bool:
    """A folder of logs called wandb or tensorboard can be imported too, but has no origin."""
    return getattr(find_spec(module), "origin", None) is not None


def _cause(error: Exception) -> str:
    """Without the user and password in a server's address."""
    text = re.sub(r"(?<=://)\S*@", "<hidden>@", f"{type(error).__name__}: {error}")
    return text[:500].strip().rstrip(".")


@gw.hookimpl
def graftwork_event(
    event: gw.Event, settings: gw.Settings, resources: gw.Resources, notify: gw.Notify
) -> None:
    kinds = [name for name in dict.fromkeys(settings.report_to) if name != "none"]
    if event.name == "check":
        for kind in kinds:
            if not (_is_installed(kind) or (kind == "tensorboard" and _is_installed(f"{kind}X"))):
                raise gw.OptionError(
                    f"report_to names {kind}, which is not installed.\nRun `pip install {kind}`."
                )
    elif event.name == "start" and kinds:
        resources["trackers"] = trackers = _Trackers(notify)
        trackers.open(kinds, settings.run_name or event.output_dir.resolve().name, event)
    elif "trackers" in resources:
        resources["trackers"].catch_up(event.history)
        if event.name in ("end", "close"):
            resources.pop("trackers").close(is_early=event.record["status"] != "finished")


def _read_ids(path: Path) -> dict[str, str | None]:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > 1:
            raise gw.OptionError(
                f"{path} has a newer format than this release.\nUpgrade graftwork."
            )
        return dict(content.get("runs", {}))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise gw.OptionError(
            f"{path} is malformed ({error}).\nDelete it, and the trackers will start new runs."
        ) from error


class _Trackers:
    def __init__(self, notify: gw.Notify) -> None:
        self._clients: dict[str, Client] = {}
        self._notify, self._seen = notify, 0

    def open(self, kinds: Iterable[str], name: str, event: gw.Event) -> None:
        path, lines = event.output_dir / IDS, event.history
        done = int(lines[-1]["step"]) if lines else 0
        ids = _read_ids(path) if lines and path.exists() else {}
        options = {"algorithm": event.record["algorithm"], **event.record["options"]}
        self._seen = len(lines)
        for kind in kinds:
            try:
                with _stateless():
                    client = _OPENERS[kind](name, ids.get(kind), options, event.output_dir)
            except Exception as error:
                problem = f"{kind} could not be started: {_cause(error)}."
                if not lines:
                    raise gw.OptionError(
                        f"{problem}\nCheck its login and settings, or remove it from report_to."
                    ) from error
                self._notify(f"{problem}\nThe run continues without it.")  # as a requeued job must
                continue
            self._clients[kind], ids[kind] = client, client.id
            if client.last_logged_step > done:
                self._notify(
                    f"{kind} cannot overwrite logged steps. The run resumed from step {done}, so "
                    f"up to step {client.last_logged_step} it shows the earlier attempt's values. "
                    "metrics.jsonl has the new ones."
                )
            client.unsent.extend(line for line in lines if line["step"] > client.last_logged_step)
            self._send(kind, client)
        if (ids := {kind: known for kind, known in ids.items() if known}) or path.exists():
            draft = path.with_name(f".{IDS}")
            with draft.open("w", encoding="utf-8") as file:
                file.write(json.dumps({"runs": ids, "format_version": 1}, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def catch_up(self, history: Sequence[Line]) -> None:
        for line in history[self._seen :]:
            for kind, client in self._clients.items():
                if line["step"] > client.last_logged_step:
                    client.unsent.append(line)
                if line["step"] >= client.next_try:
                    self._send(kind, client)
        self._seen = len(history)

    def _send(self, kind: str, client: Client) -> None:
        try:
            with _stateless():
                while client.unsent:
                    values = dict(client.unsent[0])
                    step = int(values.pop("step"))
                    (client.send or client.tracker.log)(values, step)
                    client.unsent.popleft()
            client.failures = 0
        except Exception as error:
            if not client.next_try:
                self._notify(
                    f"{kind} failed: {_cause(error)}.\n"
                    "The run continues, and will send the missing steps when it can."
                )
            client.failures += 1  # a client may take minutes to give up, so ask ever less often
            client.next_try = client.unsent[-1]["step"] + 2**client.failures

    def close(self, *, is_early: bool) -> None:
        while self._clients:
            kind, client = self._clients.popitem()
            if client.unsent and not is_early:  # else the next start sends them
                self._send(kind, client)
            if client.unsent:
                first = client.unsent[0]["step"]
                self._notify(f"{kind} is missing step {first} and later. metrics.jsonl has them.")
            try:
                with _stateless():
                    (client.abort if is_early and client.abort else client.tracker.finish)()
            except Exception as error:
                self._notify(f"{kind} could not be closed: {_cause(error)}.")


@contextmanager
def _stateless() -> Iterator[Any]:
    """Accelerate's trackers, without its `PartialState`, which their logger would demand.

    Making that state may start a process group, set a device and change the environment, for good.
    """
    tracking = import_module("accelerate.tracking")
    with patch.object(tracking, "logger", logging.getLogger(tracking.__name__)):
        yield tracking


def _started(kind: str, *args: Any, **kwargs: Any) -> Any:
    # Trackers record the command line, which may hold a token or a database's password.
    argv, orig_argv = (patch.object(sys, name, sys.argv[:1]) for name in ("argv", "orig_argv"))
    with _stateless() as tracking, argv, orig_argv:
        tracker = tracking.LOGGER_TYPE_TO_CLASS[kind](*args, **kwargs)
        tracker.main_process_only = False  # or it asks the state which process this is
        tracker.start()
    return tracker


def _tensorboard(name: str, _: str | None, options: dict[str, Any], folder: Path) -> Client:
    home, suffix = folder / "tensorboard", ".graftwork"
    for stale in home.glob(f"*/events.out.tfevents.*{suffix}"):
        stale.unlink()
    name = re.sub(r"^\.|[^\w.-]", "_", name)
    # The purge is for a TensorBoard that is running, and has read the files that were there.
    tracker = _started("tensorboard", name, home, filename_suffix=suffix, purge_step=0)
    # As a block of code, since text is shown as Markdown. Hyperparameters would be a second run.
    tracker.log({"options": textwrap.indent(json.dumps(options, indent=2), "    ")}, step=0)
    return Client(tracker)


def _wandb(name: str, known: str | None, options: dict[str, Any], _: Path) -> Client:
    theirs = import_module("wandb").run
    project = theirs.project if theirs else os.environ.get("WANDB_PROJECT", PROJECT)
    more = {"reinit": "create_new"} if theirs else {}
    if known and os.environ.get("WANDB_MODE") != "offline":  # which cannot resume
        more |= {"id": known, "resume": "allow"}
    tracker = _started("wandb", project, name=name, config=options, **more)
    run = tracker.tracker
    return Client(
        tracker,
        None if run.offline else run.id,
        last_logged_step=run.step - 1,
        send=lambda values, step: tracker.log(values, step=step, commit=True),
        abort=lambda: run.finish(exit_code=1),
    )


def _mlflow(name: str, known: str | None, options: dict[str, Any], _: Path) -> Client:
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
    return Client(
        tracker,
        run.info.run_id,
        last_logged_step=max((loss.step for loss in losses), default=-1),
        send=lambda values, step: tracker.log(allowed(values), step=step),
        abort=lambda: mlflow.end_run("FAILED"),
    )


def _trackio(name: str, known: str | None, options: dict[str, Any], _: Path) -> Client:
    name = known or f"{name}-{secrets.token_hex(3)}"  # it resumes the latest run of a name
    project = os.environ.get("TRACKIO_PROJECT", PROJECT)
    # Embedded in a notebook, its dashboard would be a server, and on Colab a public one.
    tracker = _started("trackio", project, name=name, config=options, resume="allow", embed=False)
    return Client(tracker, name, last_logged_step=getattr(tracker.tracker, "_next_step", 0) - 1)


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow, "trackio": _trackio}
