"""Finding plugins, and refusing those that break their contract."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from scripted import Scripted

import graftwork as gw

ROWS = [tiny.row([9], [20, 21, 2]), tiny.row([8], [22, 2])]
ALGORITHM = """
import graftwork as gw
algorithm = gw.Algorithm(rows=gw.supervised_rows)

@gw.hookimpl
def graftwork_collate(rows):
    return [gw.Example(row.sequences) for row in rows]

@gw.hookimpl
def graftwork_loss(*, scores, batch=None):
    return gw.Loss({"nll": gw.per_sequence(-batch.sum_sequences(scores["policy"].logprobs))})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on the path, laid out as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, point, source, requires="graftwork>=1", group="algorithms"):
        info = tmp_path / f"{package}-0.3.dist-info"
        info.mkdir()
        fields = (
            f"Metadata-Version: 2.1\nName: {package}\nVersion: 0.3\nRequires-Dist: {requires}\n"
        )
        (info / "METADATA").write_text(fields)
        (info / "entry_points.txt").write_text(f"[graftwork.{group}]\n{point}\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.delitem(sys.modules, package, raising=False)

    return install


def test_an_installed_algorithm_is_listed_trains_and_is_recorded(install, train):
    install("third", "mine = third", ALGORITHM)
    (info,) = [info for info in gw.plugins() if info.name == "mine"]
    assert (info.kind, info.version, info.status) == ("algorithm", "0.3", "experimental")
    assert "third" not in sys.modules
    run = train("mine", ROWS)
    assert json.loads((run.output_dir / "run.json").read_text())["packages"]["third"] == "0.3"


def test_a_file_is_a_plugin_without_packaging(tmp_path, train):
    (tmp_path / "mine.py").write_text(ALGORITHM)
    per_sequence, per_token = (
        train(a, ROWS).metrics[0]["loss"] for a in (tmp_path / "mine.py", "sft")
    )
    assert per_sequence == pytest.approx(per_token * 5 / 2)


def test_an_installed_reward_is_used_by_name(install, train):
    install("prize", "five = prize:f", "def f(prompts): return [5] * len(prompts)", group="rewards")
    run = train("grpo", [{"prompt": "a"}], reward_funcs="five", max_completion_length=2)
    assert run.metrics[0]["rewards/five/mean"] == 5


def test_a_broken_plugin_fails_only_the_runs_that_name_it(install, train):
    before = train("sft", ROWS).metrics[0]["loss"]
    install("broken", "broken = broken", "import not_there")
    install("meddler", "meddler = meddler", "raise SystemExit", group="addons")
    assert train("sft", ROWS).metrics[0]["loss"] == before
    with pytest.raises(gw.PluginError, match=r"\(broken 0.3\) failed to import.*not_there"):
        train("broken", ROWS)
    with pytest.raises(gw.PluginError, match="failed to import"):
        train("sft", ROWS, plugins=["meddler"])


def test_the_core_version_is_checked_before_import(install, train):
    install("future", "future = future", "raise AssertionError", requires="graftwork>=9")
    assert [info.status for info in gw.plugins() if info.name == "future"] == ["incompatible"]
    with pytest.raises(gw.PluginError, match="needs graftwork>=9, but this is graftwork 1"):
        train("future", ROWS)


@pytest.mark.needs("sft")
def test_two_packages_cannot_share_a_name(install, train):
    install("rival", "sft = rival", ALGORITHM)
    with pytest.raises(
        gw.PluginError, match='graftwork-sft and rival both provide the algorithm "sft"'
    ):
        train("sft", ROWS)


def test_a_kind_that_a_plugin_defines_is_listed(install):
    install("maps", "atlas = maps", "", group="worlds")
    assert [info.kind for info in gw.plugins() if info.name == "atlas"] == ["world"]


def test_the_manuals_reader_is_listed_passes_the_kit_and_trains(install, train, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/plugins.md").read_text(encoding="utf-8")
    source = re.search(r"(?s)## File readers.*?```python\n(.*?)```", manual)[1]
    file = tmp_path / "rows.TOML.gz"
    file.write_bytes(gzip.compress(b'[[rows]]\ntext = "one"\n[[rows]]\ntext = "two"'))
    with pytest.raises(gw.DataError, match="or install a reader plugin for its extension"):
        train("sft", file)
    install("tomes", "toml = tomes:read", source, group="readers")
    assert [info.name for info in gw.plugins() if info.kind == "reader"] == ["toml"]
    assert "passed   the package names the range" in gw.check("toml")[1]
    runs = [train("sft", rows) for rows in (file, [{"text": "one"}, {"text": "two"}])]
    assert runs[0].metrics[0]["loss"] == runs[1].metrics[0]["loss"]


READER = """
import graftwork as gw

def read(file, sample_by):
    file.note(f"read by {sample_by}")
    for number, word in enumerate(file.text.read().split(), 1):
        if word == "stop":
            raise gw.DataError(f"word {number}: the rest is lost.")
        if word == "bug":
            yield {}["oops"]
        yield f"word {number}", gw.DataError("not a word.") if word == "?" else {"text": word}
"""


@pytest.fixture
def read_words(install, model_folder, tmp_path, monkeypatch):
    install("wordy", "words = wordy:read\ncsv = wordy:read", READER, group="readers")
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()

    def read_words(text, dataset="set", **options):
        Path("set/a.words").write_text(text)
        return gw.inspect("sft", model=model_folder, dataset=dataset, skip_bad_rows=True, **options)

    return read_words


def test_a_readers_places_bad_rows_and_notes_reach_the_report(read_words):
    found = read_words("one ? two", sample_by="document")
    assert [row.place for _, row in found] == ["set/a.words, word 1", "set/a.words, word 3"]
    assert "skipped set/a.words, word 2: not a word." in str(found)
    assert "set/a.words: read by document" in str(found)


def test_a_reader_that_gives_up_or_breaks_stops_the_run(read_words):
    with pytest.raises(gw.DataError, match=r"^set/a.words, word 2: the rest is lost.$"):
        read_words("one stop")
    with pytest.raises(gw.PluginError, match=r"\.words files failed on set/a.words: KeyError"):
        read_words("bug")


def test_installing_a_reader_adds_no_rows_to_a_folder_and_replaces_no_reader(read_words):
    Path("set/b.txt").write_text("kept")
    assert [row.columns["text"] for _, row in read_words("one")] == ["kept"]
    Path("set/c.csv").write_text("text\nkept")
    with pytest.raises(gw.PluginError, match='graftwork and wordy both provide the reader "csv"'):
        read_words("one")


@pytest.mark.parametrize("arguments", [["plugins"], ["plugins", "--json"], []])
@pytest.mark.needs("demo")
def test_listing_imports_no_plugin_and_no_torch(arguments):
    code = (
        f"import sys; from graftwork.cli.main import main; main({arguments});"
        "print([m for m in sys.modules if m.startswith(('torch', 'numpy', 'graftwork_'))])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "demo" in output
    assert output.endswith("[]\n")


def test_every_public_name_can_be_had():
    assert "train" in gw.__all__
    assert all(getattr(gw, name) is not None for name in gw.__all__)


def addon(name, function, marked=True):
    return type("Faulty", (), {name: staticmethod(gw.hookimpl(function) if marked else function)})()


def loss(make):
    return addon(
        "graftwork_loss", lambda batch, scores, state: make(batch, scores["policy"], state)
    )


def term(values, **masks):
    return gw.Loss({"extra": gw.per_token(values, **masks)})


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (addon("graftwork_los", lambda: 0), 'not a hook. Did you mean "graftwork_loss"'),
        (addon("graftwork_loss", lambda: 0, marked=False), "without @graftwork.hookimpl"),
        (addon("other", lambda: 0, marked=False), "has no hooks"),
        (addon("graftwork_loss", lambda score: 0), 'asks for "score". Did you mean "scores"'),
        (addon("graftwork_collate", lambda rows: rows), "must return a list of graftwork.Example"),
        (addon("graftwork_loss", lambda scores: scores["teacher"].logprobs), "Declare it"),
        (loss(lambda b, p, s: p.logprobs.mean()), "must return graftwork.Loss"),
        (loss(lambda b, p, s: term(p.logprobs.mean())), r"shape \[\], not \[5\]"),
        (loss(lambda b, p, s: term(p.logprobs, mask=b.ids)), "one boolean per token"),
        (loss(lambda b, p, s: term(p.logprobs, mask=p.logprobs > -1)), "depends on scores"),
        (loss(lambda b, p, s: term(p.logprobs - p.logprobs.mean())), "different values alone"),
        (
            addon(
                "graftwork_loss",
                lambda batch, scores: scores.map_logits(
                    lambda logits: logits[:, 0] + batch.ids, "policy"
                ),
            ),
            "map_logits raised",
        ),
        (
            addon(
                "graftwork_loss",
                lambda scores: scores.map_logits(lambda logits: logits.sum(), "policy"),
            ),
            "map_logits gave",
        ),
        (loss(lambda b, p, s: term(p.values)), "language model and has no values"),
        (loss(lambda b, p, s: gw.Loss({"sft": gw.per_token(p.logprobs)})), "second term"),
        (loss(lambda b, p, s: gw.Loss({}, metrics={"m": p.entropy.mean()})), "single number"),
        (loss(lambda b, p, s: s.update(a=1)), r'"Faulty" raised AttributeError.*test_plugins.py'),
    ],
)
def test_a_broken_contract_is_explained(train, plugin, message):
    with pytest.raises(gw.PluginError, match=message):
        train("sft", ROWS, plugins=[plugin])


def test_a_second_provider_of_a_one_provider_hook_is_refused(train):
    with pytest.raises(gw.PluginError, match='"dpo" and "Faulty" each implement'):
        train("dpo", ROWS, plugins=[addon("graftwork_collate", lambda rows: [])])


def test_a_loss_without_a_gradient_is_refused(tmp_path, train):
    (tmp_path / "mine.py").write_text(ALGORITHM.replace(".logprobs", ".logprobs.detach()"))
    with pytest.raises(gw.PluginError, match="nothing would be learnt"):
        train(tmp_path / "mine.py", ROWS)


def test_a_function_of_logits_can_have_the_tokens_and_a_taken_metric_name_is_prefixed(train):
    def nll(logits, ids):
        return -logits.log_softmax(-1)[range(len(ids)), ids]

    def extra(scores):
        values = scores.map_logits(nll, "policy")
        return gw.Loss({"extra": gw.per_token(values)}, metrics={"entropy": values})

    line = train(
        "sft", [tiny.row([9], [50, 40, 30])], plugins=[addon("graftwork_loss", extra)]
    ).metrics[0]
    assert [line["loss/extra"], line["Faulty/entropy"]] == pytest.approx([line["loss/sft"]] * 2)


def test_add_ons_join_those_of_the_algorithm(tmp_path, train):
    (tmp_path / "own.py").write_text(
        "import graftwork as gw\n@gw.hookimpl"
        + ALGORITHM.split("@gw.hookimpl")[-1].replace("nll", "own")
    )
    defaults = f"_rows, defaults={{'plugins': [{str(tmp_path / 'own.py')!r}]}})"
    (tmp_path / "mine.py").write_text(ALGORITHM.replace("_rows)", defaults))
    line = train(
        tmp_path / "mine.py", ROWS, plugins=[loss(lambda b, p, s: term(p.logprobs))]
    ).metrics[0]
    assert {"loss/nll", "loss/own", "loss/extra"} <= line.keys()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_rows)", "_rows, models={'reference': 'path'})", "must give {name: graftwork.Model"),
        ("_rows)", "_rows, datasets={'experts': len})", "Declare it in its options"),
        ("_rows)", "_rows, options=__import__('attrs').make_class('O', ['x']))", "x needs a type"),
        ("collate(rows)", "collate(groups)", "online=True"),
        ("row.sequences", "[gw.Sequence([5, -100], [0, 1])]", "token id outside"),
    ],
)
def test_a_wrong_declaration_is_explained(tmp_path, train, old, new, message):
    (tmp_path / "mine.py").write_text(ALGORITHM.replace(old, new))
    with pytest.raises(gw.PluginError, match=message):
        train(tmp_path / "mine.py", ROWS)


def test_a_rollout_for_an_offline_algorithm_is_refused(train):
    with pytest.raises(gw.OptionError, match="sft does not sample"):
        train("sft", ROWS, plugins=[Scripted()])
