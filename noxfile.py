"""Each session makes its own environment. `nox` alone runs the tests, the linters and mypy."""

import os
import tomllib
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint", "types"]
nox.options.reuse_existing_virtualenvs = True

ROOT = Path(__file__).parent
PLUGINS = sorted(
    f.parent for kind in ("plugins", "contrib") for f in ROOT.glob(f"{kind}/*/pyproject.toml")
)
PACKAGES = [ROOT / "core", *PLUGINS]
GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["dependency-groups"]
TORCH = os.environ.get("GRAFTWORK_TORCH", "torch==2.13.0")
TRL = "trl==1.20.0"
OLDER_TRL = "1.9.0"  # which still has the trainers that were dropped


def install(session: nox.Session, *more: str) -> None:
    """The checkout's packages, editable. Sessions inherit PIP_*, HF_HUB_* and other variables."""
    # torch first, so that nothing else chooses a version; and one build environment for all.
    session.install(TORCH, "hatchling>=1.27", "editables")
    session.install("--no-build-isolation", *(f"--editable={package}" for package in PACKAGES))
    if more:
        session.install(*more)


@nox.session
def demo(session: nox.Session) -> None:
    """Post-train a small model. It downloads 270 MB the first time."""
    install(session)
    session.run("graftwork", "demo", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """The tests that need no network."""
    install(session, *GROUPS["test"])
    # By file, because a file's tests may share the processes that they start.
    session.run("pytest", "-n", "logical", "--maxprocesses=8", "--dist=loadfile", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, and the rules on what may import what."""
    session.install(*GROUPS["lint"])
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    # Written here, so that no file has to list the plugins.
    modules = [init.parent.name for plugin in PLUGINS for init in plugin.glob("src/*/__init__.py")]
    config = Path(session.create_tmp(), "importlinter.ini")
    rules = (ROOT / "imports.ini").read_text(encoding="utf-8")
    config.write_text(rules.format(plugins="\n    ".join(modules)), encoding="utf-8")
    path = os.pathsep.join(str(package / "src") for package in PACKAGES)
    session.run("lint-imports", "--no-cache", str(config), env={"PYTHONPATH": path})


@nox.session
def types(session: nox.Session) -> None:
    """mypy --strict on the source."""
    install(session, *GROUPS["types"])
    sources = [str(package / "src") for package in PACKAGES]
    session.run("mypy", "--strict", *sources, "hatch_build.py", "noxfile.py", "tasks.py")


@nox.session
def build(session: nox.Session) -> None:
    """Put a wheel of every package in dist/."""
    session.install("build")
    session.run("python", "-m", "build")


@nox.session(name="install")
def install_tests(session: nox.Session) -> None:
    """Install the project in each supported way outside the checkout, and train with it."""
    install(session, *GROUPS["test"], "build")
    session.run("pytest", "-m", "install", *session.posargs)


@nox.session
def parity(session: nox.Session) -> None:
    """Check losses against TRL's trainers, and masks against the stock templates that it ships."""
    install(session, *GROUPS["test"], TRL)
    env = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    older = f'peer(trl="{OLDER_TRL}")'
    session.run(
        "pytest", "-m", f"peer and not {older}", *session.posargs, env=env, success_codes=[0, 5]
    )
    folder = Path(session.create_tmp(), f"trl-{OLDER_TRL}").resolve()
    session.install("--no-deps", "--upgrade", f"--target={folder}", f"trl=={OLDER_TRL}")
    env["PYTHONPATH"] = str(folder)
    # 5 is pytest's code for "none selected", as when the arguments name one plugin.
    session.run("pytest", "-m", older, *session.posargs, env=env, success_codes=[0, 5])


@nox.session
def deepspeed(session: nox.Session) -> None:
    """The tests of several processes under DeepSpeed, which compiles an extension on first use."""
    install(session, *GROUPS["test"])
    session.install("--editable=core[deepspeed]")
    session.run("pytest", "-m", "deepspeed", *session.posargs)


@nox.session
def apart(session: nox.Session) -> None:
    """The tests that start explorers, servers or a Ray cluster. Some need PostgreSQL."""
    install(session, *GROUPS["test"])
    session.run("pytest", "-m", "apart", *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """`-- speed FOLDER` beside TRL, `-- data` or `-- overlap`: see docs/performance.md."""
    if not session.posargs:
        session.error("Name a benchmark: nox -s benchmark -- speed FOLDER, data or overlap")
    install(session, TRL)
    session.run("python", f"tests/benchmarks/{session.posargs[0]}.py", *session.posargs[1:])
