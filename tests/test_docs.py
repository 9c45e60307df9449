"""The manual's examples run as they are written, and its site is whole."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import attrs
import pytest
import workspace

import graftwork as gw
import graftwork.testing
from graftwork.api import backends, hookspecs
from graftwork.api.settings import CoreOptions
from graftwork.cli.main import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def first_example(page, folder, name):
    code = re.search(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    (folder / name).write_text(code[1], encoding="utf-8")
    return str(folder / name)


def test_the_example_algorithm_trains(train, tmp_path):
    rows = [{"prompt": "q", "chosen": "yes", "rejected": "no"}]
    plugin = first_example("plugins.md", tmp_path, "hinge.py")
    run = train(plugin, rows, margin=2, max_steps=4, learning_rate=0.01)
    assert [run.metrics[0]["loss"], run.metrics[-1]["loss"]] == pytest.approx([2, 0])


@pytest.mark.needs("dpo")
def test_the_readmes_algorithm_is_dpo(train, tmp_path):
    rows = [{"prompt": "q", "chosen": "yes", "rejected": "no"}]
    ours, shipped = (
        [line["loss"] for line in train(name, rows, max_steps=3, learning_rate=0.01).metrics]
        for name in (first_example("../README.md", tmp_path, "my_dpo.py"), "dpo")
    )
    assert ours == pytest.approx(shipped, rel=1e-4)
    assert ours[-1] < 0.9 * ours[0]


def test_the_example_reward_is_called(train, tmp_path):
    reward = first_example("rewards.md", tmp_path, "rewards.py") + ":exact"
    rows = [{"prompt": "q", "answer": ""}]  # met by a blank or a stop token, a few in a hundred
    options = {"max_completion_length": 1, "num_generations": 200}
    assert 0 < train("grpo", rows, reward_funcs=reward, **options).metrics[0]["reward"] < 0.5


@pytest.mark.needs("grpo", "agents")
def test_the_example_tool_and_environment_run_by_their_commands(
    model_folder, tmp_path, monkeypatch
):
    page = (DOCS / "agents.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code, encoding="utf-8")
    for name, row in zip(("tasks", "doors"), re.findall("`({.*})`:", page), strict=True):
        Path(f"{name}.jsonl").write_text(row, encoding="utf-8")
    commands = re.findall("```sh([^`]*)```", page)
    tools, door, export = (command.replace("\\\n", "").split()[1:] for command in commands)
    # A turn that is cut off ends the episode, so the door is tried once.
    for command, output, reward in ((tools, "tools", 0), (door, "door", -0.1)):
        given = {"M": str(model_folder), "out": output}
        small = ["--max_steps", "1", "--max_completion_length", "2", "--num_generations", "2"]
        template = ["--chat_template_path", str(DOCS / "examples/agent/tools.jinja")]
        assert main([*(given.get(word, word) for word in command), *small, *template]) == 0
        line = json.loads(Path(output, "metrics.jsonl").read_text())
        assert line["reward"] == pytest.approx(reward)
    assert main([{"out": "tools"}.get(word, word) for word in export]) == 0
    assert Path("mine/chat_template.jinja").exists()


def test_the_workflow_and_the_guide_name_every_session_of_tests():
    noxfile = (ROOT / "noxfile.py").read_text(encoding="utf-8")
    found = re.findall(r'@nox\.session(?:\(name="(\w+)"\))?\n(?:@.*\n.*\n\)\n)?def (\w+)', noxfile)
    sessions = {name or function for name, function in found}
    workflow = (ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8")
    run = set(", ".join(re.findall(r"session: \[(.*)\]", workflow)).split(", "))
    assert run == sessions - {"benchmark", "build", "demo", "imports", "reference", "surface"}
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    assert [name for name in run if not re.search(rf"`{name}`|tasks.py {name}", guide)] == []


def generate(root, script, *words, **variables):
    command = [sys.executable, f"docs/generator/{script}.py", *words]
    sources = [str(package.folder / "src") for package in workspace.packages(root).values()]
    path = [*sources, str(root / "tests/support"), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), **variables}
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    return done.returncode, re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)


def build(root):
    code, printed = generate(root, "build")
    assert code == 0, printed
    return root / "site"


def dead_links(site):
    return [
        (page.name, link)
        for page in site.rglob("*.html")
        if page.name != "404.html"  # whose links start at a server's root
        for link in re.findall(r'<[^<>]* (?:href|src)="([^"#]+)', page.read_text(encoding="utf-8"))
        if not urlsplit(link).scheme and not (page.parent / link).exists()
    ]


@pytest.fixture
def checkout(tmp_path):
    unwanted = (".git", ".nox", ".venv", ".*_cache", "out", "site", "dist", "build")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(*unwanted))


@pytest.mark.manual
def test_the_site_has_no_dead_link_and_loads_nothing_from_elsewhere(checkout):
    site = build(checkout)
    assert dead_links(site) == []
    for page in site.rglob("*.html"):
        text = page.read_text(encoding="utf-8")
        assert not re.search(r'<(script|link|img)\b[^>]*(src|href)="(https?:)?//', text), page


@pytest.mark.manual
def test_every_page_is_in_the_menu_and_a_new_one_needs_no_entry(checkout):
    for new in ("docs/new.md", "docs/reference/new.md"):
        (checkout / new).write_text("# New\n", encoding="utf-8")
    site = build(checkout)
    home = (site / "index.html").read_text(encoding="utf-8").partition("<article")[0]
    pages = {page.relative_to(site).as_posix() for page in site.rglob("*.html")}
    assert "docs/reference/new.html" in pages
    left = pages - set(re.findall(r'href="(?:\./)?([^"]+)"', home)) - {"404.html"}
    assert [page for page in left if not page.startswith("source/")] == []


@pytest.mark.manual
def test_the_references_have_every_public_name_hook_option_and_entry_point():
    def names(page, pattern=r"^### `(\w+)`"):
        return sorted(re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE))

    assert names(DOCS / "reference/api.md") == sorted([*gw.__all__, *graftwork.testing.__all__])
    declared = {n for m in (hookspecs, backends) for n in vars(m) if n.startswith("graftwork_")}
    assert names(DOCS / "reference/hooks.md") == sorted({*declared, "every_hook"})
    options = names(DOCS / "reference/options.md", r"^\| `(\w+)`")
    assert options == sorted(attrs.fields_dict(CoreOptions))
    for package in list(workspace.packages().values())[1:]:
        provided = names(package.folder / "REFERENCE.md", r"^## The \S+ `(.*)`")
        assert provided == sorted(name for _, name, _ in package.entry_points)


@pytest.mark.manual
def test_a_changed_docstring_fails_the_check_until_the_pages_are_written_again(checkout):
    source = checkout / "core/src/graftwork/api/hookspecs.py"
    old = hookspecs.graftwork_teardown.__doc__.splitlines()[0]
    source.write_text(source.read_text("utf-8").replace(old, "Takes <b> or *args."), "utf-8")
    code, printed = generate(checkout, "reference", "--check", COLUMNS="40", FORCE_COLOR="1")
    assert code == 1
    assert "Out of date: docs/reference/hooks.md.\nRun `python3 tasks.py reference`" in printed
    assert generate(checkout, "reference")[0] == 0
    assert r"Takes &lt;b> or \*args." in (checkout / "docs/reference/hooks.md").read_text("utf-8")


@pytest.mark.manual
@pytest.mark.parametrize("kinds", [{"algorithm"}, {"command", "exporter"}], ids=min)
def test_the_check_passes_and_the_site_builds_with_plugins_deleted(checkout, kinds):
    for package in list(workspace.packages(checkout).values())[1:]:
        if kinds & {kind for kind, _, _ in package.entry_points}:
            shutil.rmtree(package.folder)
    code, printed = generate(checkout, "reference", "--check")
    assert code == 0, printed
    site = build(checkout)
    assert dead_links(site) == []
    left = {package.folder.name for package in workspace.packages(checkout).values()} - {"core"}
    assert {page.parent.name for page in site.glob("*/*/REFERENCE.html")} == left


@pytest.mark.manual
@pytest.mark.parametrize("link", ["nowhere.md", "training.md#no-such-heading", "#nor-this"])
def test_a_broken_link_or_anchor_fails_the_build(checkout, link):
    with (checkout / "docs/data.md").open("a", encoding="utf-8") as page:
        page.write(f"\n[here]({link})\n")
    code, printed = generate(checkout, "build")
    assert code != 0
    assert link in printed
