"""Each way of installing gives a working command, in a new environment outside the checkout.

The environments borrow this one's third-party packages, so that torch is not installed again.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import alone
import pytest
import workspace

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]


def call(*command, cwd, check=True, env=None):
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def environment(folder):
    call(sys.executable, "-m", "venv", folder, cwd=ROOT)
    call(folder / "bin/pip", "uninstall", "-y", "setuptools", cwd=folder)  # too old for torch
    (borrowed := folder / "borrowed-site-packages").mkdir()  # so that it counts as libraries' code
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "graftwork" not in path.name and not path.name.startswith("pip"):
            (borrowed / path.name).symlink_to(path)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin"


@pytest.fixture
def scripts(tmp_path):
    return environment(tmp_path / "env")


@pytest.mark.parametrize("way", ["folder", "git", "wheels"])
def test_install_train_and_uninstall(way, checkout, scripts, tmp_path, model_folder):
    targets = ["."]
    if way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            call("git", *command, cwd=checkout)
        targets = [f"git+{checkout.as_uri()}"]
    elif way == "wheels":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=checkout)
        shutil.rmtree(checkout)
        checkout.mkdir()
        targets = list((tmp_path / "dist").glob("*.whl"))
    call(scripts / "pip", "install", *targets, cwd=checkout)
    shutil.rmtree(checkout)

    listed = json.loads(call(scripts / "graftwork", "plugins", "--json", cwd=tmp_path).stdout)
    homes = ("plugins", "contrib") if way == "wheels" else ("plugins",)
    expected = {n for n, p in workspace.packages().items() if p.folder.parent.name in homes}
    assert {plugin["distribution"] for plugin in listed} == expected
    (tmp_path / "rows.jsonl").write_text('{"prompt": "q", "chosen": "yes", "rejected": "no"}')

    def train(algorithm, output, check=True):
        flags = ["--model", model_folder, "--dataset", "rows.jsonl", "--output_dir", output]
        return call(scripts / "graftwork", "train", algorithm, *flags, cwd=tmp_path, check=check)

    train("dpo", "first")
    call(scripts / "pip", "uninstall", "-y", "graftwork-dpo", cwd=tmp_path)
    refused = train("dpo", "second", check=False)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert "graftwork-dpo" in refused.stderr
    train("sft", "third")
    assert (tmp_path / "third/model.safetensors").is_file()


def algorithms(package):
    return [name for kind, name, _ in package.entry_points if kind == "algorithm"]


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("kept", [(), ("sft", "grpo", "reward")], ids=["none", "some"])
def test_deleting_algorithms_leaves_a_checkout_that_builds_and_passes(
    kept, checkout, scripts, tmp_path
):
    before = workspace.packages(checkout)
    doomed = [p for p in before.values() if algorithms(p) and p.folder.name not in kept]
    # As for someone who has run the tests before, nox has an environment with one of them in it.
    session = environment(tmp_path / "nox/tests")
    alone.add_scripts(session.parent, ["pytest"])
    pip = ("install", "--no-index", "--no-build-isolation")
    call(session / "pip", *pip, "--no-deps", "--editable", doomed[0].folder, cwd=checkout)
    for package in doomed:
        shutil.rmtree(package.folder)
    names = {package.name for package in doomed}
    left = {n for n, package in before.items() if n not in names and not package.needs & names}

    call(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", cwd=checkout)
    wheels = {workspace.name_of(f.name.partition("-")[0]) for f in tmp_path.glob("dist/*.whl")}
    assert wheels == {*left, "graftwork-suite"}
    call(scripts / "pip", *pip, "--dry-run", ".[contrib]", cwd=checkout)
    call(scripts / "pip", *pip, "-f", tmp_path / "dist", "graftwork-suite[contrib]", cwd=tmp_path)
    listed = json.loads(call(scripts / "graftwork", "plugins", "--json", cwd=tmp_path).stdout)
    assert {plugin["distribution"] for plugin in listed} == left - {"graftwork"}

    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "PIP_NO_INDEX": "1"}
    nox = (sys.executable, "-m", "nox", "--envdir", tmp_path / "nox")
    call(*nox, "--no-venv", "--no-install", "-s", "imports", cwd=checkout, env=variables)

    # With no algorithm, run the whole suite. With some, run the files that name another.
    quoted = re.compile("|".join(f'"{name}"' for p in doomed for name in algorithms(p)))
    files = [f for f in checkout.rglob("test_*.py") if kept and quoted.search(f.read_text("utf-8"))]
    tests = ("--force-venv-backend", "venv", "-s", "tests", "--", "-n", "0", "-q", *files)
    report = call(*nox, *tests, cwd=checkout, env=variables).stdout
    excused = set(re.findall(r'It names the algorithm "(.*?)", whose folder is gone', report))
    assert excused
    assert not excused & {*kept}
