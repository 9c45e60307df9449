"""Checks each plugin with nothing but the core and what it declares. `nox -s alone` runs this.

An environment is links to the distributions of the running one, so torch is installed only once.
"""

import argparse
import ast
import collections
import functools
import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import workspace
from packaging.requirements import Requirement
from workspace import name_of

_IMPORT_ALL = """
import importlib, sys
extras, *names = sys.argv[1:]
for name in names:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:  # a private module may be for an extra
        if "._" not in name or error.name not in extras.split():
            raise
"""


@functools.cache
def installed():
    """Each distribution, and its files within site-packages."""
    found = {}
    for one in metadata.distributions():
        paths = (line.partition(",")[0] for line in (one.read_text("RECORD") or "").splitlines())
        files = [path for path in paths if "__pycache__" not in path and path[:2] != ".."]
        found.setdefault(name_of(one.name), (one, files))
    return found


@functools.cache
def _owners():
    owners = collections.defaultdict(set)
    for name, (_, files) in installed().items():
        for file in files:
            owners[file.partition("/")[0]].add(name)
    return owners


def _sources(package):
    return sorted((package.folder / "src").rglob("*.py"))


def undeclared(package):
    """The imports in its source, wherever they stand, that no dependency of its own provides.

    What the core happens to bring does not count: a later core may stop bringing it.
    """
    extras = package.project.get("optional-dependencies", {}).values()
    declared = set(map(name_of, itertools.chain(package.project["dependencies"], *extras)))
    # By name too, for an editable package and for an extra that is not installed.
    allowed = {*sys.stdlib_module_names, *package.modules, *(n.replace("-", "_") for n in declared)}
    allowed |= {top.partition(".")[0] for top, names in _owners().items() if names & declared}
    found = []
    for file in _sources(package):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [node.module]
            found += [
                f"{file}, line {node.lineno}: imports {name}, which {package.name} does not "
                f"declare. Add it to the dependencies in {package.folder / 'pyproject.toml'}."
                for name in names
                if name.partition(".")[0] not in allowed
            ]
    return found


def closure(requirements, packages):
    """The names of the distributions that pip would install. A deleted plugin is left out."""
    seen, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, within = waiting.pop()
        requirement, name = Requirement(line), name_of(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": within}):
            continue
        if workspace.is_ours(name) and name not in packages:
            continue
        if name not in installed():
            raise SystemExit(f"{line} is needed and is not installed. Run `nox -s alone`.")
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(own, extra) for own in _requires(name, extra, packages)]
    return {name for name, _ in seen}


def _requires(name, extra, packages):
    if name not in packages:
        return installed()[name][0].requires or []
    project = packages[name].project
    return project["optional-dependencies"][extra] if extra else project["dependencies"]


def add_scripts(environment, names):
    """The commands of these distributions, as the environment's own."""
    for name in names:
        for point in installed()[name][0].entry_points.select(group="console_scripts"):
            script = environment / "bin" / point.name
            script.write_text(
                f"#!{environment / 'bin/python'}\nimport sys, {point.module}\n"
                f"if __name__ == '__main__':\n    sys.exit({point.module}.{point.attr}())\n"
            )
            script.chmod(0o755)


def _link(environment, names):
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for name in names:
        distribution, files = installed()[name]
        tops = ((file, file.partition("/")[0]) for file in files)
        # A namespace, such as google/, is linked file by file, or it would bring its other owners.
        for path in {file if len(_owners()[top]) > 1 else top for file, top in tops}:
            if not (site / path).is_symlink():
                (site / path).parent.mkdir(parents=True, exist_ok=True)
                (site / path).symlink_to(distribution.locate_file(path))
    add_scripts(environment, names)


def check(package, packages, pytest_arguments):
    """What is wrong with the package, if anything. With `None`, its tests are not run."""
    if problems := undeclared(package):
        return "\n".join(problems)
    with tempfile.TemporaryDirectory() as folder:
        environment = Path(folder)
        venv.create(environment, symlinks=True)
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{variables['PATH']}"

        def run(*command, cwd):
            return subprocess.run(command, cwd=cwd, env=variables).returncode

        needed = closure(["graftwork", package.name], packages)
        _link(environment, needed)
        paths = (f.relative_to(package.folder / "src").with_suffix("") for f in _sources(package))
        modules = [".".join(p.parts).removesuffix(".__init__") for p in paths]
        modules = [module for module in modules if not module.endswith(".__main__")]
        extras = itertools.chain(*package.project.get("optional-dependencies", {}).values())
        optional = " ".join(name_of(line).replace("-", "_") for line in extras)
        if run(environment / "bin/python", "-c", _IMPORT_ALL, optional, *modules, cwd=environment):
            return f"{package.name} cannot be imported with only its dependencies. See above."
        if pytest_arguments is None:
            return None
        root = tomllib.loads((workspace.ROOT / "pyproject.toml").read_text(encoding="utf-8"))
        basics = root["dependency-groups"]["basics"]
        _link(environment, closure([*basics, *package.test_group], packages) - needed)
        tests = (environment / "bin/pytest", "-q", package.folder / "tests", *pytest_arguments)
        # 5 is pytest's code for "none selected".
        if run(*tests, cwd=workspace.ROOT) not in ((0, 5) if pytest_arguments else (0,)):
            return (
                f"The tests of {package.name} fail when it is alone. If they need a package, add "
                f"it to `test` under [dependency-groups] in {package.folder / 'pyproject.toml'}."
            )
    return None


def main(argv):
    parser = argparse.ArgumentParser(
        "nox -s alone --", epilog="Further flags go to pytest.", allow_abbrev=False
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a plugin's folder; else all")
    parser.add_argument("--imports", action="store_true", help="check imports, and run no tests")
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    flags = argv[len(names) :]
    if {"--imports", "--help", "-h"} & {*flags}:
        names, flags = parser.parse_args(argv).names, None
    packages, problems = workspace.packages(), []
    for package in workspace.select(names, [p for p in packages.values() if p.name != "graftwork"]):
        problem = check(package, packages, flags)
        print(f"{package.name}: {'FAILED' if problem else 'ok'}", flush=True)
        problems += [problem] if problem else []
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
