"""`report_to`: copies a run's options and metrics to Accelerate's trackers.

metrics.jsonl is the truth. A tracker is sent whichever of its lines it lacks, and so catches up
after a failure, or when it joins a resumed run.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from graftwork.errors import OptionError
from graftwork.run.storage.files import read_stamped, write_stamped, writing
from graftwork.run.storage.folder import Folder
from graftwork.run.watching.links import OPENERS, Line, Link, stateless

IDS = "trackers.json"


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
        self._links: dict[str, Link] = {}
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
                with stateless():
                    link = OPENERS[kind](name, ids.get(kind), options, folder.path)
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

    def _send(self, kind: str, link: Link) -> None:
        try:
            with stateless():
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
                with stateless():
                    (link.abort if is_early and link.abort else link.tracker.finish)()
            except Exception as error:
                self._notify(f"{kind} could not be closed: {_cause(error)}.")
