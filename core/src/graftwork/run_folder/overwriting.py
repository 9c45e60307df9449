"""The option `overwrite`, which acts before any of a run's other processes or buffers start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graftwork.api.settings import CoreOptions
from graftwork.model.hardware import choose_device
from graftwork.processes.group import join, launched
from graftwork.run_folder.aside import run_set_aside
from graftwork.run_folder.folder import output_path
from graftwork.terminal.messages import say

_FROM_FOLDERS = ("model", "ref_model", "tokenizer", "processor", "chat_template_path")


@contextmanager
def overwriting(settings: CoreOptions) -> Iterator[dict[str, Any]]:
    """Gives the options that named something which has moved, with its new place."""
    if not settings.overwrite:
        yield {}
        return
    folder = output_path(settings.output_dir)
    with run_set_aside(folder, join(choose_device(launched()), settings.ddp_timeout)) as earlier:
        moved: dict[str, Any] = {}
        if earlier:
            say(f"Moved the previous contents of {folder} to {earlier}.")
            for name in _FROM_FOLDERS:
                value = getattr(settings, name)
                if not (place := _new_place(getattr(value, "name_or_path", value), earlier)):
                    continue
                if isinstance(value, str | os.PathLike):
                    moved[name] = place
                else:  # what is saved takes its files from there
                    value.name_or_path = place
        yield moved


def _new_place(value: Any, earlier: Path) -> str | None:
    if not value or not isinstance(value, str | os.PathLike):
        return None
    path, folder = Path(value).expanduser().resolve(), earlier.parent.resolve()
    if not path.is_relative_to(folder):
        return None
    place = earlier.resolve() / path.relative_to(folder)
    return str(place) if place.exists() else None
