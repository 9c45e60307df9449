"""The run's `reward_funcs`, as a plugin that calls them by TRL's convention."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from types import SimpleNamespace
from typing import Any

from graftwork import registry
from graftwork.data.columns import fold
from graftwork.errors import PluginError, suggest
from graftwork.hookspecs import hookimpl
from graftwork.manager import blame, settled
from graftwork.records import Group, Step


class RewardFuncs:
    def __init__(self, references: Iterable[Any]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.packages: dict[str, str] = {}
        for reference in references:
            function, package = registry.load("reward", reference)
            if (
                not callable(function)
                or hasattr(function, "state_dict")
                or inspect.isclass(function)
            ):
                raise PluginError(
                    f"reward_funcs has {reference!r:.100}, which is not a function.\n"
                    "Give a callable, file.py:function, module:function or an installed name."
                )
            inner = getattr(function, "func", function)  # of a functools.partial
            name = reference if package else getattr(inner, "__name__", type(inner).__name__)
            number, unique = 1, name
            while unique in self.functions:
                number += 1
                unique = f"{name}_{number}"
            self.functions[unique] = function
            self.packages |= package

    def check(self, columns: Iterable[str]) -> None:
        """Before a model loads: is there a column for every argument that a function needs?"""
        offered = dict.fromkeys((*columns, *_STANDARD))
        for name, function in self.functions.items():
            _arguments(name, function, offered)

    @hookimpl
    def graftwork_reward(self, groups: list[Group], step: Step) -> Awaitable[dict[str, Any]]:
        """Calls the sync functions now, and leaves the async ones to be awaited together."""
        pairs = [(group.task.row, rollout) for group in groups for rollout in group.rollouts]
        columns = [{**row.columns, **rollout.info} for row, rollout in pairs]
        names = dict.fromkeys(name for own in columns for name in own if name != "prompt")

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for (_, rollout), value in zip(pairs, values, strict=True):
                rollout.info[column] = value

        def call(name: str) -> Any:
            function = self.functions[name]
            offered: dict[str, Any] = {n: [own.get(n) for own in columns] for n in names}
            offered |= {
                "prompts": [row.columns.get("prompt") for row, _ in pairs],
                "completions": [rollout.completion for _, rollout in pairs],
                "completion_ids": [list(rollout.sampled_ids) for _, rollout in pairs],
                "trainer_state": SimpleNamespace(global_step=step.number - 1, max_steps=step.total),
                "log_metric": step.log,
                "log_extra": log_extra,
            }
            arguments = _arguments(name, function, offered)
            with blame(_culprit(name), function):
                return function(**arguments)

        order = sorted(self.functions, key=lambda n: inspect.iscoroutinefunction(self.functions[n]))
        return self._settle({name: call(name) for name in order})

    async def _settle(self, results: dict[str, Any]) -> dict[str, Any]:
        calls = (settled(_culprit(n), f, results[n]) for n, f in self.functions.items())
        return dict(zip(self.functions, await asyncio.gather(*calls), strict=True))


def _culprit(name: str) -> str:
    return f'The reward function "{name}"'


_STANDARD = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def _arguments(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Everything, for a function with `**kwargs`; else only what it names."""
    parameters = inspect.signature(function).parameters.values()
    arguments = dict(offered) if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        key = parameter.name if parameter.name in offered else fold(parameter.name)
        if key in offered:
            arguments[parameter.name] = offered[key]
        elif parameter.default is parameter.empty:
            raise PluginError(
                f'The reward function "{name}" needs "{parameter.name}", which is not a column.'
                f"{suggest(parameter.name, offered)}\nIt may ask for {', '.join(offered)}."
            )
    return arguments
