"""Each session makes its own environment. `nox` alone runs the tests, the linters and mypy."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SUPPORT = ROOT / "tests/support"
sys.path.insert(0, str(SUPPORT))

import workspace  # noqa: E402

nox.options.sessions = ["tests", "lint", "types"]
nox.options.reuse_existing_virtualenvs = True

WITH_SUPPORT = {"PYTHONPATH": str(SUPPORT)}
PACKAGES = workspace.packages()
SOURCES = [str(package.folder / "src") for package in PACKAGES.values()]
TORCH = os.environ.get("GRAFTWORK_TORCH", "torch==2.13.0")
TRL = "trl==1.20.0"
OLDER_TRL = "1.9.0"  # which still has the trainers that were dropped
OLDER_TRANSFORMERS = ("transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.2")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By file, because a file's tests may share the processes that they start.
PYTEST_BY_FILE = ("pytest", "-n", "logical", "--maxprocesses=8", "--dist=loadfile")


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def for_tests() -> list[str]:
    """The root's test group and each plugin's, less the checkout's own packages."""
    own = (line for package in PACKAGES.values() for line in package.test_group)
    return sorted({line for line in (*group("test"), *own) if not workspace.is_ours(line)})


def install(session: nox.Session, *more: str, only: Iterable[workspace.Package] = ()) -> None:
    """The checkout's packages, editable. Sessions inherit PIP_*, HF_HUB_* and other variables."""
    # torch first, so that nothing else chooses a version; and one build environment for all.
    session.install(TORCH, "hatchling>=1.27", "editables")
    # A reused environment would keep the entry points of a plugin whose folder has been deleted.
    names = {
        workspace.name_of(found.name.partition("-")[0])
        for site in ("lib/*/site-packages", "Lib/site-packages")
        for scripts in session.bin_paths or ()  # none under --no-venv
        for found in Path(scripts).parent.glob(f"{site}/graftwork_*.dist-info")
    }
    if gone := sorted(names - PACKAGES.keys()):
        session.run_install("python", "-m", "pip", "uninstall", "--yes", *gone, silent=True)
    folders = (package.folder for package in only or PACKAGES.values())
    session.install("--no-build-isolation", *(f"--editable={folder}" for folder in folders))
    if more:
        session.install(*more)


@nox.session
def demo(session: nox.Session) -> None:
    """Post-train a small model. It downloads 270 MB the first time."""
    if "graftwork-demo" not in PACKAGES:
        session.error("The demo, or a plugin that it depends on, is not in this checkout.")
    install(session, only=workspace.with_needs(PACKAGES["graftwork-demo"], PACKAGES))
    session.run("graftwork", "demo", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """The tests that need no network."""
    install(session, *for_tests())
    session.run(*PYTEST_BY_FILE, *session.posargs)


@nox.session
def lowest(session: nox.Session) -> None:
    """The tests, with each dependency but torch at the lower bound that the packages declare."""
    bounds = workspace.lowest(PACKAGES.values())
    del bounds["torch"]  # which GRAFTWORK_TORCH chooses, since its build depends on the machine
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text("".join(f"{name}=={bound}\n" for name, bound in bounds.items()), "utf-8")
    # All in one resolution: a bound that a test's dependency rules out must be an error.
    needs = (line for package in PACKAGES.values() for line in package.project["dependencies"])
    outside = sorted({line for line in needs if not workspace.is_ours(line)})
    session.install(f"--constraint={pins}", TORCH, *outside, *for_tests())
    install(session)
    session.run(*PYTEST_BY_FILE, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, and the rules on what may import what."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    check_imports(session)


@nox.session
def imports(session: nox.Session) -> None:
    """Only the rules on what may import what."""
    session.install(*group("lint"))
    check_imports(session)


def check_imports(session: nox.Session) -> None:
    # Written here, so that no file has to list the plugins.
    modules = [
        name for package in PACKAGES.values() for name in package.modules if name != "graftwork"
    ]
    config = Path(session.create_tmp(), "importlinter.ini")
    rules = (ROOT / "imports.ini").read_text(encoding="utf-8")
    config.write_text(rules.format(plugins="\n    ".join(modules)), encoding="utf-8")
    path = os.pathsep.join(SOURCES)
    session.run("lint-imports", "--no-cache", str(config), env={"PYTHONPATH": path})


@nox.session
def types(session: nox.Session) -> None:
    """mypy --strict on the source."""
    install(session, *group("types"))
    tools = ("hatch_build.py", "noxfile.py", "tasks.py", "docs/generator", workspace.__file__)
    session.run("mypy", "--strict", *SOURCES, *tools)


@nox.session
def surface(session: nox.Session) -> None:
    """Record what is newly public: `-- [NAME ...] [--unreleased]`. It refuses to record a break."""
    install(session, *for_tests())
    session.run("python", "-m", "surface", *session.posargs, env=WITH_SUPPORT)


@nox.session
def alone(session: nox.Session) -> None:
    """Import and test each plugin with only what it declares: `-- [NAME ...] [--imports]`."""
    install(session, *for_tests())
    session.run("python", str(SUPPORT / "alone.py"), *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Put a wheel of every package in dist/."""
    session.install("build")
    session.run("python", "-m", "build")


@nox.session(name="install")
def install_tests(session: nox.Session) -> None:
    """Install the project in each supported way outside the checkout, and train with it."""
    install(session, *for_tests(), *group("lint"), *group("types"), "build", "nox")
    session.run("pytest", "-m", "install", *session.posargs)


@nox.session
def parity(session: nox.Session) -> None:
    """Check losses against TRL's trainers, and masks against the stock templates that it ships."""
    install(session, *for_tests(), TRL)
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
def readers(session: nox.Session) -> None:
    """Give exports to transformers 4.57, llama.cpp and Ollama. It downloads 270 MB."""
    install(session, *for_tests(), "sentencepiece")
    folder = Path(session.create_tmp(), "transformers-4").resolve()
    session.install("--no-deps", "--upgrade", f"--target={folder}", *OLDER_TRANSFORMERS)
    session.install("requests")  # which that release of the Hub's client needs
    files = "config generation_config special_tokens_map tokenizer tokenizer_config"
    for name in ("model.safetensors", *(f"{stem}.json" for stem in files.split())):
        session.run("hf", "download", SMALL_MODEL, name)  # the tests themselves are offline
    env = {"GRAFTWORK_TRANSFORMERS_4": str(folder)}
    session.run("pytest", "-m", "readers", *session.posargs, env=env)


def outside_packages(package: workspace.Package) -> list[str]:
    groups = nox.project.load_toml(package.folder / "pyproject.toml").get("dependency-groups", {})
    return list(groups.get("real", ()))


@nox.session
@nox.parametrize(
    "name", [nox.param(n, id=p.folder.name) for n, p in PACKAGES.items() if outside_packages(p)]
)
def real(session: nox.Session, name: str) -> None:
    """A plugin against the outside packages of its group `real`, which may rule out another's."""
    package = PACKAGES[name]
    install(session, TORCH, *group("basics"), *outside_packages(package))
    session.run("pytest", "-m", "real", str(package.folder), *session.posargs)


@nox.session
def deepspeed(session: nox.Session) -> None:
    """The tests of several processes under DeepSpeed, which compiles an extension on first use."""
    install(session, *for_tests())
    session.install("--editable=core[deepspeed]")
    session.run("pytest", "-m", "deepspeed", *session.posargs)


@nox.session
def apart(session: nox.Session) -> None:
    """The slower tests: processes, servers, Ray and model families. Some need PostgreSQL."""
    install(session, *for_tests())
    session.run("pytest", "-m", "apart", *session.posargs)


@nox.session
def conformance(session: nox.Session) -> None:
    """The laws and the conformance kit, on the plugins that `tests` leaves out."""
    install(session, *for_tests())
    session.run(
        "pytest", "-n", "logical", "--maxprocesses=8", "-m", "conformance", *session.posargs
    )


@nox.session
def browser(session: nox.Session) -> None:
    """The report, in headless Chromium. It needs chromium and chromedriver on PATH."""
    install(session, *for_tests())
    session.run("pytest", "-m", "browser", *session.posargs, success_codes=[0, 5])


@nox.session
def watching(session: nox.Session) -> None:
    """Runs in a real Jupyter kernel, and with wandb, mlflow and trackio writing to local files."""
    install(session, *for_tests(), *group("watching"))
    session.run("pytest", "-m", "watching", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual in site/; fail on a stale reference or broken link. `-- serve` serves it."""
    install(session, *group("docs"))
    session.run("python", "docs/generator/reference.py", "--check", env=WITH_SUPPORT)
    session.run("python", "docs/generator/build.py", *session.posargs, env=WITH_SUPPORT)


@nox.session
def reference(session: nox.Session) -> None:
    """Write the reference pages from the code."""
    install(session)
    session.run("python", "docs/generator/reference.py", env=WITH_SUPPORT)


@nox.session
def manual(session: nox.Session) -> None:
    """The slower tests of the manual: its site, and the recipes that take many steps."""
    install(session, *for_tests(), *group("docs"), "lm-eval[hf]")
    session.run("pytest", "-m", "manual", *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Speed beside TRL; or `-- curves`, `memory`, `growth`, `data`, `overlap` or `export`."""
    given = session.posargs
    is_named = {*given[:1]} & {"curves", "memory", "growth", "data", "overlap", "export"}
    name, *rest = given if is_named else ["speed", *given]
    install(session, TRL, "matplotlib", "bitsandbytes>=0.50")
    session.run("python", f"tests/benchmarks/{name}.py", *rest)


@nox.session
def gpu(session: nox.Session) -> None:
    """The first checks to make on a GPU, or the same at toy sizes on a CPU: `-- [ITEM ...]`."""
    install(session, *group("basics"), "bitsandbytes>=0.50", TRL)
    session.run("python", "tests/benchmarks/gpu.py", *session.posargs)
