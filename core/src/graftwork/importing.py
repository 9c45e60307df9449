"""Imports a user's file or module by its name."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from graftwork.errors import PluginError, describe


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
