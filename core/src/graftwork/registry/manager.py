"""The plugins of one run: checks their hooks, and calls each with its own options and state."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import attrs

from graftwork.api import backends, hookspecs
from graftwork.api.errors import DropRow, GraftworkError, PluginError, describe, suggest
from graftwork.api.settings import Settings
from graftwork.processes import calls
from graftwork.registry import discovery

if TYPE_CHECKING:
    from graftwork.data.encoder import Encoder

HOOKS = {
    name: hook
    for name, hook in (vars(hookspecs) | vars(backends)).items()
    if name.startswith("graftwork_")
}
_MAY_WRITE_STATE = {
    f"graftwork_{name}" for name in ("setup", "select", "operate", "before_step", "event")
}
_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    "Options": lambda value: inspect.isclass(value) and attrs.has(value),
    "brings_old_turns": lambda value: isinstance(value, bool),
    "needs_whole_weights": lambda value: isinstance(value, bool),
    "reads_images": lambda value: isinstance(value, bool),
    "reward_weights": callable,
    "shares_device": callable,
    "state_is_paged": lambda value: isinstance(value, bool),
    "state_bytes": lambda value: isinstance(value, int | float) or callable(value),
    "template_prelude": callable,
}
"""What the core looks for on a plugin beside its hooks, and what such a value looks like."""
STATES: ContextVar[Mapping[str, dict[str, Any]]] = ContextVar("states")
"""In an explorer, the plugins' states as they were when the tasks in hand were ordered."""


@attrs.define(eq=False)
class Plugin:
    """A module or object with hooks, as one run uses it."""

    name: str
    target: Any
    packages: Mapping[str, str] = attrs.field(factory=dict)
    options: Any = None
    state: dict[str, Any] = attrs.field(factory=dict)
    kind: str = "addon"
    resources: dict[str, Any] = attrs.field(factory=dict)

    def put_state(self, state: Mapping[str, Any]) -> None:
        """In place, since a schedule or an optimiser may have kept the dict."""
        values = dict(state)
        self.state.clear()
        self.state.update(values)


def load_plugin(kind: str, reference: Any) -> Plugin:
    target, packages = discovery.load(kind, reference)
    if isinstance(reference, str | Path):
        name = Path(str(reference).rpartition(":")[2]).name.removesuffix(".py")
    else:
        name = getattr(target, "__name__", type(target).__name__).rpartition(".")[2]
    return Plugin(name, target, packages, kind=kind)


def builtin_plugins() -> list[Plugin]:
    """Those that every run has."""
    return [
        Plugin(f"graftwork.{name}", import_module(f"graftwork.builtin.{name}"), kind="builtin")
        for name in ("formats", "trackers", "samples", "hub")
    ]


def copy_states(plugins: Iterable[Plugin]) -> dict[str, dict[str, Any]]:
    copies = {}
    for plugin in plugins:
        with blame(f'Copying the state of the plugin "{plugin.name}"', copy.deepcopy):
            copies[plugin.name] = copy.deepcopy(plugin.state)
    return copies


@contextmanager
def blame(
    culprit: str, function: Callable[..., Any], *allowed: type[BaseException]
) -> Iterator[None]:
    """Report an exception from a plugin's or user's function as theirs, with its line."""
    try:
        yield
    except (Exception, SystemExit) as error:  # as when a reward runs code that calls exit()
        if isinstance(error, (GraftworkError, *allowed)):
            raise
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = describe(error, getattr(code, "co_filename", None))
        raise PluginError(f"{culprit} raised {place}") from error


async def settled(
    culprit: str, function: Callable[..., Any], result: Any, *allowed: type[BaseException]
) -> Any:
    """What a function that may be sync or async gave."""
    with blame(culprit, function, *allowed):
        try:
            return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is None or task.cancelling():  # by the run, and not from within
                raise
            raise RuntimeError("something that it awaited was cancelled") from error


@attrs.define
class RunArguments:
    """The hook arguments that are the same for every plugin of a run."""

    settings: Settings
    notify: hookspecs.Notify
    encoder: "Encoder | None" = None
    """`None` until the tokenizer is loaded."""
    reward_weights: Mapping[str, float] = attrs.field(factory=dict)


@attrs.frozen
class Provider:
    """One plugin's implementation of one hook."""

    hook: str
    plugin: Plugin
    function: Callable[..., Any]
    shared: RunArguments

    def __str__(self) -> str:
        return f'{self.hook} of the plugin "{self.plugin.name}"'

    @property
    def arguments(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @property
    def is_wanted(self) -> bool:
        if (when := getattr(self.function, "graftwork_when", None)) is None:
            return True
        with blame(f"The `when` of {self}", when):
            return bool(when(self.plugin.options))

    @property
    def _allowed(self) -> tuple[type[BaseException], ...]:
        return {"graftwork_rollout": (DropRow,), "graftwork_launch": (SystemExit,)}.get(
            self.hook, ()
        )

    def __call__(self, **offered: Any) -> Any:
        state = STATES.get({}).get(self.plugin.name, self.plugin.state)
        offered |= attrs.asdict(self.shared, recurse=False)
        offered |= {"options": self.plugin.options, "resources": self.plugin.resources}
        offered["state"] = state if self.hook in _MAY_WRITE_STATE else MappingProxyType(state)
        with blame(str(self), self.function, *self._allowed):
            return self.function(**{name: offered[name] for name in self.arguments})

    def awaited(self, **offered: Any) -> Coroutine[Any, Any, Any]:
        """Call a hook that may be sync or async. A sync one runs now, and not on the loop."""
        with self._running():
            result = self(**offered)

        async def settle() -> Any:
            with self._running():
                return await settled(str(self), self.function, result, *self._allowed)

        return settle()

    def _running(self) -> AbstractContextManager[None]:
        if type(self.plugin.target).__module__.startswith("graftwork."):  # it only passes calls on
            return nullcontext()
        is_reward = self.hook == "graftwork_reward"
        limit = self.shared.settings.reward_limit if is_reward else None
        return calls.running(str(self), limit)


def hook_arguments(hook: str) -> list[str]:
    """All that an implementation may ask for."""
    names = [*inspect.signature(HOOKS[hook]).parameters]
    names += inspect.signature(hookspecs.every_hook).parameters
    return [name for name in names if (hook, name) != ("graftwork_launch", "encoder")]


def check_plugin(plugin: Plugin) -> None:
    """Refuse whatever the core would otherwise pass over in silence."""
    subject, target = f'The plugin "{plugin.name}"', plugin.target
    if inspect.isclass(target):
        raise PluginError(f"{subject} is a class. Pass an instance of it.")
    members = {name: inspect.getattr_static(target, name, None) for name in dir(target)}
    for attribute, looks_right in _ATTRIBUTES.items():
        if attribute not in members and not (attribute == "Options" and "algorithm" in members):
            for name in get_close_matches(attribute, members, cutoff=0.85):
                if not name.startswith("_") and looks_right(members[name]):
                    raise PluginError(
                        f'{subject} has "{name}", which nothing reads. Name it {attribute}.'
                    )
    hooks = [
        name
        for name, member in members.items()
        if (inspect.isroutine(member) and hasattr(member, "graftwork_when"))
        or (name.startswith("graftwork_") and callable(getattr(target, name)))
    ]
    if not hooks:
        raise PluginError(
            f"{subject} has no hooks. Mark them with @graftwork.hookimpl.\n"
            "A reward function is named as file.py:function."
        )
    for name in hooks:
        function = getattr(target, name)
        if name not in HOOKS:
            raise PluginError(
                f'{subject} implements "{name}", which is not a hook.{suggest(name, HOOKS)}\n'
                f"The hooks are {', '.join(HOOKS)}."
            )
        if not hasattr(function, "graftwork_when"):
            raise PluginError(f"{subject} has {name} without @graftwork.hookimpl. Add it.")
        if inspect.iscoroutinefunction(function) and not name.endswith(("rollout", "reward")):
            raise PluginError(f"{subject}: {name} cannot be async. Make it a plain function.")
        offered = hook_arguments(name)
        for argument in inspect.signature(function).parameters:
            if argument not in offered:
                raise PluginError(
                    f'{subject}: {name} asks for "{argument}".{suggest(argument, offered)}\n'
                    f"It may ask for any of {', '.join(offered)}."
                )


class Hooks:
    """A run's own plugin manager. It knows only the plugins that the run names."""

    def __init__(self, plugins: Iterable[Plugin], shared: RunArguments) -> None:
        self.plugins: list[Plugin] = []
        self.shared = shared
        for plugin in plugins:
            self.add(plugin)

    def add(self, plugin: Plugin) -> None:
        if any(p.name == plugin.name or p.target is plugin.target for p in self.plugins):
            raise PluginError(f'The run names the plugin "{plugin.name}" twice. Remove one.')
        check_plugin(plugin)
        self.plugins.append(plugin)

    def plugins_with(self, *hooks: str) -> list[Plugin]:
        return list(dict.fromkeys(provider.plugin for hook in hooks for provider in self.all(hook)))

    def state_dict(self) -> dict[str, Any]:
        return {plugin.name: plugin.state for plugin in self.plugins}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for plugin in self.plugins:
            plugin.put_state(state.get(plugin.name, plugin.state))

    def all(self, hook: str) -> list[Provider]:
        """The providers of a hook, in the order that the run names them."""
        providers = (
            Provider(hook, plugin, getattr(plugin.target, hook), self.shared)
            for plugin in self.plugins
            if callable(getattr(plugin.target, hook, None))
        )
        return [provider for provider in providers if provider.is_wanted]

    def one(self, hook: str) -> Provider:
        providers = self.all(hook)
        if not providers:
            name = next(plugin.name for plugin in self.plugins if plugin.kind != "builtin")
            raise PluginError(f'The algorithm "{name}" must implement {hook}.')
        if len(providers) > 1:
            names = " and ".join(f'"{provider.plugin.name}"' for provider in providers)
            raise PluginError(f"{names} each implement {hook}, and a run takes one. Remove one.")
        return providers[0]
