"""Finds plugins: installed ones through their metadata, others by file or module name."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import importlib_metadata as metadata

from graftwork.api.errors import PluginError, describe, suggest

BACKENDS = ("sampler", "buffer", "learner", "launcher")
KINDS: tuple[str, ...] = ("algorithm", "addon", "reward", "rollout", *BACKENDS)
KINDS += ("optimizer", "reader", "processor", "exporter", "command")
"""The entry points of a kind are in the group `graftwork.<kind>s`."""

_SILENCE = "GRAFTWORK_SILENCE_EXPERIMENTAL"
_STATUSES = {"5": "stable", "6": "stable", "7": "retired"}  # by "Development Status" classifier


@attrs.frozen(kw_only=True)
class PluginInfo:
    """An installed plugin, as its package describes it."""

    name: str
    kind: str
    distribution: str
    version: str
    status: str
    """"stable", "experimental", "retired", or "incompatible" with this version of the core."""
    summary: str
    replacement: str | None = None
    """What to use instead of a retired one, from its package's keyword `replaced-by:NAME`."""


def plugins() -> list[PluginInfo]:
    """The installed plugins, without those that ship with the core. None of them is imported."""
    found = metadata.entry_points()
    groups = (re.fullmatch(r"graftwork\.(\w+)s", group) for group in sorted(found.groups))
    return [
        _info(point, kind)
        # A plugin may define a kind of its own.
        for kind in dict.fromkeys([*KINDS, *(group[1] for group in groups if group)])
        for point in sorted(found.select(group=f"graftwork.{kind}s"), key=lambda p: p.name)
        if not point.module.startswith("graftwork.builtin.")
    ]


def _info(point: metadata.EntryPoint, kind: str) -> PluginInfo:
    assert point.dist is not None
    return _described(point.name, kind, point.dist.metadata)


def _described(name: str, kind: str, fields: Any) -> PluginInfo:
    status = "experimental"
    for classifier in fields.get_all("Classifier") or []:
        if classifier.startswith("Development Status :: "):
            status = _STATUSES.get(classifier.removeprefix("Development Status :: ")[:1], status)
    named = re.search(r"replaced-by:\s*([\w.-]+)", fields.get("Keywords") or "")
    unmet = _unmet_core_requirement(fields.get_all("Requires-Dist") or [])
    return PluginInfo(
        name=name,
        kind=kind,
        distribution=fields["Name"],
        version=fields["Version"],
        status="incompatible" if unmet else status,
        summary=fields.get("Summary") or "",
        replacement=named[1] if named and status == "retired" else None,
    )


def lifecycle_notices(used: Iterable[tuple[str, str, Mapping[str, str]]]) -> list[str]:
    """For plugins by kind, name and package: one on the experimental, and one on each retired."""
    infos = [
        _described(name, kind, metadata.metadata(package))
        for kind, name, packages in used
        for package in packages
    ]
    notices = [
        f"{info.name} is retired: {info.distribution} {info.version} keeps working, and gets no "
        f"more releases.{f' Use {info.replacement} instead.' if info.replacement else ''}"
        for info in infos
        if info.status == "retired"
    ]
    new = [info.name for info in infos if info.status == "experimental"]
    if new and os.environ.get(_SILENCE, "").lower() in ("", "0", "false"):
        notices.append(
            f"{' and '.join(new)} {'are' if new[1:] else 'is'} experimental: less proven than the "
            f"stable plugins. {_SILENCE}=1 silences this."
        )
    return notices


def _unmet_core_requirement(requirements: list[str]) -> str | None:
    from packaging.requirements import InvalidRequirement, Requirement

    for line in requirements:
        if not line.lower().startswith("graftwork"):
            continue
        try:
            needed = Requirement(line)
        except InvalidRequirement:
            return line
        applies = needed.marker is None or needed.marker.evaluate({"extra": ""})
        fits = needed.specifier.contains(metadata.version("graftwork"), prereleases=True)
        if applies and needed.name.lower() == "graftwork" and not fits:
            return line
    return None


def load(kind: str, reference: Any) -> tuple[Any, dict[str, str]]:
    """What `reference` names, and the version of the package that holds it, if there is one.

    A reference is an installed name, `file.py`, `file.py:name`, `module:name`, or the thing itself.
    """
    if isinstance(reference, Path):
        reference = str(reference)
    if not isinstance(reference, str):
        return reference, _package_of(reference)
    if reference.endswith(".py"):
        return import_location(reference), {}
    if ":" not in reference:
        return _load_installed(kind, reference)
    location, _, name = reference.rpartition(":")
    module = import_location(location)
    if not hasattr(module, name):
        raise PluginError(f'{location} defines no "{name}".{suggest(name, vars(module))}')
    return getattr(module, name), _package_of(module)


def _package_of(target: Any) -> dict[str, str]:
    """For a plugin that is installed, but was not named by its entry point."""
    module = (
        target.__name__ if isinstance(target, ModuleType) else getattr(target, "__module__", "")
    )
    return dict(_providing(str(module).partition(".")[0]))


@cache
def _providing(module: str) -> tuple[tuple[str, str], ...]:
    points = (point for point in metadata.entry_points() if point.group.startswith("graftwork."))
    homes = (point.dist for point in points if point.module.partition(".")[0] == module)
    return tuple({home.name: home.version for home in homes if home}.items())


def import_object(reference: Any) -> Any:
    """What `file.py:name` or `module:name` stands for. Anything but text is returned as it is."""
    if isinstance(reference, str) and ":" not in reference:
        raise PluginError(f'Name "{reference}" as file.py:name or module:name.')
    return load("", reference)[0]


def _load_installed(kind: str, name: str) -> tuple[Any, dict[str, str]]:
    installed = metadata.entry_points(group=f"graftwork.{kind}s")
    points = list(installed.select(name=name))
    if not points:
        raise PluginError(_not_installed(kind, name, sorted(installed.names)))
    packages = [_info(point, kind) for point in points]
    if len(points) > 1:
        owners = " and ".join(sorted(package.distribution for package in packages))
        raise PluginError(f'{owners} both provide the {kind} "{name}". Uninstall one of them.')
    (point,), (package,) = points, packages
    assert point.dist is not None
    origin = f'The {kind} "{name}" ({package.distribution} {package.version})'
    if needed := _unmet_core_requirement(point.dist.requires or []):
        raise PluginError(
            f"{origin} needs {needed}, but this is graftwork {metadata.version('graftwork')}.\n"
            "Install compatible versions of the two."
        )
    try:
        return point.load(), {package.distribution: package.version}
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{origin} failed to import: {describe(error)}\n"
            f"Reinstall or update {package.distribution}. Other plugins are not affected."
        ) from error


def _not_installed(kind: str, name: str, installed: list[str]) -> str:
    problem = f'No {kind} "{name}" is installed (installed: {", ".join(installed) or "none"}).'
    if kind == "reward":
        remedy = "Name your own function as file.py:function or module:function."
    elif kind == "buffer":
        remedy = (
            "Give sqlite, sqlite:///FILE or a postgresql:// URL. They are in the package "
            "graftwork-buffer: in a checkout, run `pip install ./plugins/buffer`."
        )
    elif kind == "optimizer" and installed:  # a similar name would be another algorithm
        return (
            f'The optimiser "{name}" is not available.\nChoose adamw_torch_fused, adamw_torch, '
            f"sgd, {', '.join(installed)}, or write an add-on with graftwork_optimizer."
        )
    elif kind == "optimizer":
        remedy = (
            "The core has adamw_torch_fused, adamw_torch and sgd. Muon and the others are in "
            "graftwork-optimizers: in a checkout, run `pip install ./plugins/optimizers`."
        )
    elif kind == "exporter":
        remedy = (
            "The core writes the format safetensors. gguf and ollama are in the package "
            "graftwork-gguf: in a checkout, run `pip install ./plugins/gguf`."
        )
    elif kind != "algorithm":  # whose package may hold several, under another name
        remedy = (
            "Install its package: in a checkout, `pip install .` gives every stable plugin, and "
            '`pip install ".[contrib]"` the others.'
        )
    else:
        remedy = (
            f"It would be in the package graftwork-{name}: "
            f"in a checkout, run `pip install ./plugins/{name}`, or `./contrib/{name}`."
        )
    return f"{problem}{suggest(name, installed)}\n{remedy}"


def import_location(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    is_file = location.endswith(".py")
    if is_file and not path.is_file():
        raise PluginError(f"There is no file {location} (looked for {path}). Check the path.")
    # As under `python file.py` and `python -m module`, neighbouring modules can be imported.
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return _import_file(path) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise PluginError(f"{location} failed to import: {describe(error, str(path))}") from error


def _import_file(path: Path) -> ModuleType:
    # Named by content: two functions of one file share a module, and an edited file is run anew.
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
