"""The files that stand for weights on the service. The weights last as long as their file."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import attrs

import graftwork as gw
from graftwork_tinker._service import Service, printable

_NAME = "tinker.json"
_FORMAT = 1


@attrs.frozen
class Pointer:
    path: str = attrs.field(validator=attrs.validators.matches_re(r"tinker://[!-~]+"))
    probe_ids: list[int] = attrs.Factory(list)
    probe_logprobs: list[float] = attrs.Factory(list)
    """The learner's, for the last so many of `probe_ids`."""

    def write(self, folder: Path) -> None:
        text = json.dumps({"format_version": _FORMAT, **attrs.asdict(self)})
        try:
            (folder / _NAME).write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise gw.TrainingError(
                f"{folder / _NAME} cannot be written: {error.strerror}.\nMake room, then resume."
            ) from error


def read_pointer(folder: Path) -> Pointer:
    file = folder / _NAME
    try:
        content = dict(json.loads(file.read_bytes()))
        if (version := content.pop("format_version")) != _FORMAT:
            raise gw.OptionError(
                f"{file} has format {version!r}, and this graftwork-tinker reads {_FORMAT}.\n"
                "Upgrade graftwork-tinker."
            )
        return Pointer(**content)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise gw.OptionError(
            f"{file} is missing or damaged.\nRestore it, or delete its folder, then resume."
        ) from error


class Holdings:
    """The run's weights on the service. The core deletes folders without telling a learner."""

    def __init__(self, root: Path, service: Service, notify: Callable[[str], None]) -> None:
        self._root, self._service, self._notify = root, service, notify
        self._paths: set[str] = set()
        for folder in self._folders():
            with suppress(gw.OptionError):  # an old checkpoint's damage need not stop the run
                self._paths.add(read_pointer(folder).path)

    def _folders(self) -> list[Path]:
        return [
            file.parent for depth in ("*", "*/*") for file in self._root.glob(f"{depth}/{_NAME}")
        ]

    def add(self, path: str) -> None:
        self._paths.add(path)

    def sweep(self) -> list[str]:
        """Delete those that no file points to any more. Returns those that could not be."""
        try:
            texts = [(folder / _NAME).read_bytes() for folder in self._folders()]
        except OSError:
            return []
        if not self._root.is_dir():  # moved, with its checkpoints
            return []
        unused = sorted(p for p in self._paths if not any(p.encode() in text for text in texts))
        while unused and self._service.delete(unused[0]):
            self._paths.remove(unused.pop(0))
        return unused

    def close(self) -> None:
        if left := self.sweep():
            self._notify(
                "Tinker did not delete weights that the run no longer needs. Run: tinker "
                f"checkpoint delete {' '.join(map(printable, left))}"
            )
