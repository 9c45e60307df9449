"""Callbacks: users' code that watches a run, and may ask it to save or to stop."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from graftwork import registry
from graftwork.errors import PluginError, suggest
from graftwork.manager import blame

_EVENTS = ("on_start", "on_step", "on_evaluate", "on_save", "on_end")


@attrs.frozen(kw_only=True, eq=False)
class Event:
    """What a callback is given. Callbacks run in the main process only."""

    step: int
    """How many optimiser steps have been taken."""
    total_steps: int
    metrics: Mapping[str, float]
    """The latest line of metrics.jsonl."""
    model: Any
    """The policy; `None` while it is sharded."""
    tokenizer: Any
    output_dir: Path
    checkpoint: Path | None = None
    """In `on_save`, the checkpoint."""
    state: dict[str, Any] = attrs.field(factory=dict)
    """The callback's own, which checkpoints keep as they do a plugin's. `on_save` comes too late
    to change it for its own checkpoint."""
    _requests: set[str] = attrs.field(factory=set, repr=False)

    def save(self) -> None:
        """From `on_step` or `on_evaluate`: save a checkpoint of this step."""
        self._request("save")

    def stop(self) -> None:
        """From `on_step` or `on_evaluate`: make this step the last."""
        self._request("stop")

    def _request(self, what: str) -> None:
        if "closed" in self._requests:
            raise PluginError(f"A callback can call {what}() only in on_step and on_evaluate.")
        self._requests.add(what)


class Callbacks:
    def __init__(self, references: Iterable[Any]) -> None:
        self._methods: dict[str, dict[str, Callable[[Event], Any]]] = {}
        self.states: dict[str, dict[str, Any]] = {}
        for reference in references:
            callback = registry.import_object(reference)
            callback = callback() if _is_bare_class(callback) else callback
            name = getattr(callback, "__name__", type(callback).__name__)
            methods = {n: getattr(callback, n) for n in dir(callback) if n.startswith("on_")}
            for method in methods.keys() - {*_EVENTS}:
                raise PluginError(
                    f'The callback "{name}" has {method}, which is never called.'
                    f"{suggest(method, _EVENTS)}\nThe events are {', '.join(_EVENTS)}; each method "
                    "takes one graftwork.Event."
                )
            methods = methods or {"on_step": callback}
            for method in methods.values():
                _check(name, method)
            while name in self._methods:
                name += "'"
            self._methods[name], self.states[name] = methods, {}

    def call(self, names: Iterable[str], event: Event) -> set[str]:
        """Returns what the callbacks asked for."""
        requests: set[str] = set()
        for name in names:
            own = requests if name in ("on_step", "on_evaluate") else {"closed"}
            for owner, methods in self._methods.items():
                if name in methods:
                    with blame(f'The callback "{owner}"', methods[name]):
                        methods[name](attrs.evolve(event, state=self.states[owner], requests=own))
        return requests


def _is_bare_class(callback: Any) -> bool:
    return inspect.isclass(callback) and not inspect.signature(callback).parameters


def _check(name: str, method: Any) -> None:
    try:
        inspect.signature(method).bind(None)
        if inspect.iscoroutinefunction(method) or inspect.isclass(method):
            raise TypeError("it is async, or a class that needs arguments")
    except TypeError as error:
        raise PluginError(
            f'The callback "{name}" cannot be called with an event: {error}.\n'
            "Give a plain function of one graftwork.Event, or an object with such methods."
        ) from error
