"""The tutorial runs as it is written, outside the checkout, where only the core is installed.

The environments borrow this one's third-party packages, and pip is given no index.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import graftwork as gw

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]


class Shell:
    """An empty folder, and a new environment that lacks pytest and hypothesis."""

    def __init__(self, root):
        self.folder, self.borrowed = root / "work", root / "borrowed"
        self.folder.mkdir()
        self.borrowed.mkdir()
        subprocess.run([sys.executable, "-m", "venv", root / "env"], check=True)
        # Before Python 3.12 a new environment has its own setuptools, too old for torch.
        subprocess.run([root / "env/bin/pip", "uninstall", "-y", "setuptools"], check=True)
        (next(root.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(self.borrowed))
        self.borrow(lambda name: not re.search("graftwork|pytest|hypothesis|xdist|^pip", name))
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.env["PATH"] = f"{root / 'env/bin'}{os.pathsep}{os.defpath}"
        # To pip, 0 here means "no isolation": it builds with the borrowed hatchling.
        self.env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}

    def borrow(self, is_wanted):
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if is_wanted(path.name):
                (self.borrowed / path.name).symlink_to(path)

    def __call__(self, script, *, fails=False):
        if "pip install pytest" in script:
            self.borrow(re.compile(r"_?pytest(-.*)?").fullmatch)
        done = subprocess.run(
            ["bash", "-ec", script], cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        output = done.stdout + done.stderr
        assert bool(done.returncode) == fails, f"{script}\n{output}"
        assert "Traceback" not in output
        return output


@pytest.fixture(scope="module")
def core_wheel(tmp_path_factory):
    """Built from the sdist, so both must have the templates."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT / "core"]
    subprocess.run(build, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def shell(tmp_path, core_wheel):
    shell = Shell(tmp_path)
    shell(f"pip install --quiet '{core_wheel}'")
    for absent in ("pytest", "hypothesis"):
        shell(f"python -c 'import {absent}' 2>/dev/null", fails=True)
    return shell


def edit(folder, diff):
    name, old, new = diff.splitlines()
    file = folder / name.removeprefix("--- ")
    assert file.read_text().count(old[1:]) == 1
    file.write_text(file.read_text().replace(old[1:], new[1:]))


def test_new_install_check_train_uninstall(shell, model_folder):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    page = page.replace("HuggingFaceTB/SmolLM2-135M", f"'{model_folder}'")
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            assert (
                shell.folder / "graftwork-focal/src/graftwork_focal/__init__.py"
            ).read_text() == text
        elif language == "diff":
            edit(shell.folder, text)
        elif language == "console":  # a command that fails, and some of what it says
            command, *lines = text.splitlines()
            output = shell(command.removeprefix("$ "), fails=True)
            assert all(part in output for line in lines for part in line.split("...")), output
        else:
            assert language == "sh"
            shell(text)

    out = shell.folder / "out"
    first, *_, last = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert last["nll"] < first["nll"]
    assert "graftwork-focal" in (out / "run.json").read_text()
    assert (out / "model.safetensors").is_file()
    assert json.loads(shell("graftwork plugins --json")) == []


@pytest.mark.parametrize(("kind", "name"), [("reward", "near_miss"), ("rollout", "try-again")])
def test_the_other_kinds_pass_the_kit_and_their_tests_and_build(kind, name, shell):
    shell(f"graftwork new {name} --kind {kind}")
    shell.folder /= f"graftwork-{name}"
    readme = (shell.folder / "README.md").read_text()
    install_and_check, _, run_tests = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    shell(install_and_check)
    (plugin,) = json.loads(shell("graftwork plugins --json"))
    assert (plugin["name"], plugin["kind"], plugin["status"]) == (name, kind, "experimental")
    shell(run_tests)
    shell("python -m build --no-isolation")
    with zipfile.ZipFile(next(shell.folder.glob("dist/*.whl"))) as wheel:
        files = {Path(file).name for file in wheel.namelist()}
    assert files >= {file.name for file in shell.folder.glob("src/*/*.*")} >= {"py.typed"}


@pytest.fixture
def packages(tmp_path):
    """With the longest and the shortest of names, on which the layout of code might depend."""
    names = {"algorithm": "a" * 40, "reward": "r" * 40, "rollout": "z"}
    return [gw.new(name, kind=kind, directory=tmp_path) for kind, name in names.items()]


def test_the_packages_pass_their_own_linters(packages, tmp_path):
    pytest.importorskip("ruff")
    pytest.importorskip("mypy")
    env = {**os.environ, "MYPY_CACHE_DIR": str(tmp_path / "cache")}
    for folder in packages:
        for command in ("ruff check .", "ruff format --check .", "mypy"):
            subprocess.run(
                [sys.executable, "-m", *command.split()], cwd=folder, env=env, check=True
            )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint(packages):
    subprocess.run(["git", "init", "--quiet"], cwd=packages[0], check=True)
    subprocess.run(["actionlint"], cwd=packages[0], check=True)
