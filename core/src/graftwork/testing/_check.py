"""`graftwork.check`: runs the checks that suit a plugin, and reports each result."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import importlib_metadata as metadata
from packaging.requirements import Requirement

from graftwork.api.errors import GraftworkError, PluginError
from graftwork.config.convert import Words, option_help, option_types
from graftwork.config.resolve import load_algorithm, option_layers, options_class
from graftwork.registry.manager import check_plugin
from graftwork.terminal.messages import silenced
from graftwork.testing import _laws, _rewards
from graftwork.testing._harness import Harness
from graftwork.testing._subject import Failure, PluginUnderTest, subjects


@attrs.frozen
class Line:
    text: str
    has_failed: bool = False


def check(plugin: Any, /, **options: Any) -> list[str]:
    """Run the conformance kit on tiny models. Returns its report, or raises it as a `PluginError`.

    `plugin` is an installed name, `file.py`, `file.py:name` or an object. The options are
    `train`'s, and beat those in the plugin's conformance.json. `images=True` gives rows images.
    """
    lines = list(report(plugin, options))
    if any(line.has_failed for line in lines):
        raise PluginError("\n".join(line.text for line in lines))
    return [line.text for line in lines]


def report(plugin: Any, options: Mapping[str, Any]) -> Iterator[Line]:
    given = {name: value for layer in option_layers(options) for name, value in layer.items()}
    for subject in subjects(plugin):
        kind = subject.plugin.kind
        yield Line(f"{subject.plugin.name} ({kind})")
        static = [_package] if subject.plugin.packages else []
        if kind not in ("reward", "reader", "processor", "exporter", "command"):
            static.append(_hooks)
        if kind not in ("reader", "exporter", "command"):
            static.append(_options)
        lines = {function: _run(function, subject) for function in static}
        yield from lines.values()
        cases = subject.cases
        if kind not in ("algorithm", "addon", "reward", "rollout"):
            yield Line(f"  not run  the kit does not run a {kind}")
        elif lines.get(_hooks, Line("")).has_failed:
            yield Line("  not run  the laws, until the hooks are right")
        elif isinstance(cases, str) and not given:
            yield Line(f"  not run  the laws: {cases}")
        else:
            for case in [{}] if isinstance(cases, str) else cases[:1] if given else cases:
                yield from _case(subject, {n.replace("-", "_"): v for n, v in case.items()}, given)


def _case(
    subject: PluginUnderTest, case: dict[str, Any], given: Mapping[str, Any]
) -> Iterator[Line]:
    is_changed = given.keys() - {"images"}
    case = {n: v for n, v in case.items() if not (is_changed and n == "first_step")} | {**given}
    shown = [
        f"{name}={' '.join(value.words) if isinstance(value, Words) else value!s:.30}"
        for name, value in case.items()
        if name != "first_step"
    ]
    if shown:
        yield Line(f"  with {' '.join(shown)}")
    if subject.plugin.kind == "reward":
        if case.pop("images", False):
            yield Line("  not run  the kit gives a reward no images")
        yield from _run_all(_rewards.CHECKS, _rewards.RewardHarness(subject, case))
        return
    with tempfile.TemporaryDirectory() as folder:
        harness = Harness(subject, case, Path(folder))
        yield from _run_all([*[_laws.images] * harness.has_images, *_laws.LAWS], harness)


def _run_all(checks: Iterable[Callable[[Any], None]], harness: Any) -> Iterator[Line]:
    """When several checks fail for one cause, report the cause only once."""
    causes = set()
    for function in checks:
        line = _run(function, harness)
        title, _, cause = line.text.partition("\n")
        yield Line(f"{title}: for the same reason", True) if cause in causes else line
        causes |= {cause} - {""}


def _run(function: Callable[[Any], None], argument: Any) -> Line:
    """A check's docstring is its title."""
    try:
        with silenced():
            function(argument)
    except (Failure, GraftworkError) as error:
        cause = "".join(f"\n{' ' * 11}{line}" for line in str(error).splitlines())
        return Line(f"  FAILED   {function.__doc__}{cause}", True)
    return Line(f"  passed   {function.__doc__}")


def _package(subject: PluginUnderTest) -> None:
    """the package names the range of the core that it needs"""
    for name in subject.plugin.packages:
        needs = map(Requirement, metadata.requires(name) or [])
        if not any(need.name.lower() == "graftwork" and need.specifier for need in needs):
            major = int(metadata.version("graftwork").partition(".")[0])
            raise Failure(
                f"{name} does not say which versions of graftwork it works with.\n"
                f'Add "graftwork>={major},<{major + 1}" to its dependencies, and install it again.'
            )


def _hooks(subject: PluginUnderTest) -> None:
    """hooks have known names and arguments"""
    check_plugin(subject.plugin)  # which refuses unknown names and arguments
    if subject.plugin.kind == "algorithm":
        _, algorithm = load_algorithm(subject.reference)
        wanted = ["graftwork_collate", "graftwork_loss"] if algorithm.online else ["graftwork_loss"]
    else:
        kind = subject.plugin.kind
        wanted = [] if kind == "addon" else [f"graftwork_{kind.replace('launcher', 'launch')}"]
    for hook in wanted:
        if not subject.has(hook):
            raise Failure(f"It lacks {hook}, which this {subject.plugin.kind} must implement.")


def _options(subject: PluginUnderTest) -> None:
    """every option has a type and a help text"""
    target = subject.plugin.target
    is_class = subject.plugin.kind == "reward" and isinstance(target, type) and attrs.has(target)
    cls = target if is_class else options_class(subject.plugin)
    if missing := [name for name in option_types(cls) if not option_help(cls).get(name)]:
        raise Failure(
            f"{cls.__name__} has no help text for {', '.join(missing)}.\n"
            "Put a docstring under each field: `--help` is made from it."
        )
