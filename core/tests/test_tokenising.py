"""Workers and the cache give what one core gives, and a stale entry is never used."""

import errno
import importlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from datetime import date
from functools import partial
from importlib import metadata
from pathlib import Path

import attrs
import psutil
import pytest
import tiny

import graftwork as gw
from graftwork.config.resolve import option_layers, resolve
from graftwork.config.resumed import Beginning
from graftwork.data import cache_key, spool
from graftwork.data.cache import Cache
from graftwork.data.cache_key import NotCacheableError, parser_key
from graftwork.data.reader import RowReader
from graftwork.data.store import Store
from graftwork.inputs import tokenising
from graftwork.processes import workers
from graftwork.processes.group import Processes
from graftwork.training.preparation import prepare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
COUNT = 60
FEW = COUNT // 5
"""More rows than the first chunk has, which every start parses."""


def some_rows():
    rows = [{"prompt": f"Say {n % 50}", "completion": "ab" * (1 + n % 5)} for n in range(COUNT)]
    rows[17]["extra"] = "unused"
    rows[23]["completion"] = "long " * 40
    rows[31]["label"] = False
    rows[37]["prompt"] = "It ends in <|end|>"
    return rows


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@attrs.frozen
class Start:
    result: dict
    parsed_here: int
    forks: int

    @property
    def is_cached(self):
        return not self.forks and self.parsed_here < FEW


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path / "cache"))
    return Cache.open().folder


@pytest.fixture
def start(tmp_path, monkeypatch, model_folder, folder):
    """Prepares a run with two workers and small chunks; or, if `plainly`, row by row."""
    monkeypatch.setattr(spool, "CHUNK_BYTES", 500)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    parsed, forks, parse, fork = [], [], RowReader.parse, os.fork
    monkeypatch.setattr(RowReader, "parse", lambda *a: parsed.append(1) or parse(*a))
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    file = write(tmp_path / "rows.jsonl", some_rows())

    def unkeyed(*_):
        raise NotCacheableError

    def start(algorithm="sft", *, plainly=False, day=date(2030, 1, 1), **options):
        parsed.clear()
        forks.clear()
        given = {"model": model_folder, "tokenizer": tiny.tokenizer(), "dataset": file}
        layers = option_layers({**given, "max_length": 100, **options})
        recipe = resolve(algorithm, *layers, beginning=Beginning(day=day))
        with monkeypatch.context() as patch:
            if plainly:
                patch.setattr("graftwork.inputs.datasets.parser_key", unkeyed)
            run = prepare(recipe, Processes(), role="inspect")
        result = {
            "rows": run.dataset.rows(0, len(run.dataset)),
            "held out": list(run.held_out or ()),
            "tasks": list(run.inputs.tasks or ()),
            "facts": (run.dataset.fingerprint, run.dataset.most_tokens, run.dataset.column_names),
            "report": (run.inputs.as_json(), run.inputs.lines()),
            "labels": run.inputs.labels(2),
            "notices": [*run.notices, *run.advice],
        }
        return Start(result, len(parsed), len(forks))

    start.file, before = file, psutil.Process().children()
    yield start
    assert psutil.Process().children() == before


def algorithm_of(parser, options=None):
    return type("Mine", (), {"algorithm": gw.Algorithm(rows=parser, options=options)})()


def with_answer(row, encoder, answer):
    return gw.supervised_rows(gw.Row({**row.columns, "completion": answer}, row.place), encoder)


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "kto", "grpo"])
def test_one_core_and_workers_and_the_cache_agree(start, algorithm):
    rows = some_rows()
    if algorithm in ("dpo", "kto"):
        rows = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "ab"} for r in rows]
    rows[41] = {"nothing": 1}
    write(start.file, rows)
    options = {"skip_bad_rows": True, "eval_fraction": 0.1}
    plain = start(algorithm, plainly=True, **options)
    cold, warm = start(algorithm, **options), start(algorithm, **options)
    assert (plain.parsed_here, plain.forks) == (COUNT, 0)
    assert cold.forks == 2
    assert cold.parsed_here < FEW
    assert warm.is_cached
    assert plain.result == cold.result == warm.result
    assert plain.result["report"][0]["dataset"][0]["bad"]["count"] == 1


@pytest.mark.parametrize("is_apart", [False, True])
def test_the_tasks_among_held_out_rows_agree_too(start, is_apart):
    held = {"eval_dataset": [*some_rows(), {"prompt": "A mere task"}]}
    options = held if is_apart else {"eval_fraction": 0.2}
    start(**({} if is_apart else options))  # an entry that has no tasks
    options["reward_funcs"] = [lambda completions, **_: [0.0] * len(completions)]
    plain, cold, warm = start(plainly=True, **options), start(**options), start(**options)
    assert plain.result["tasks"]
    assert (cold.forks, warm.forks) == (2, 0)
    assert plain.result == cold.result == warm.result


def test_every_installed_algorithms_parser_has_a_key():
    for point in metadata.entry_points(group="graftwork.algorithms"):
        assert parser_key(point.load().algorithm.rows, None)


def other_vocabulary():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["Say"])
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"tokenizer": other_vocabulary()},
        lambda: {"tokenizer": tiny.tokenizer(metaspace=True)},
        lambda: {"tokenizer": tiny.tokenizer("Hi" + tiny.CHATML)},
        lambda: {"max_length": 50},
        lambda: {"chat": False},
        lambda: {"system_prompt": "Be brief."},
        lambda: {"completion_only_loss": False},
        lambda: {"quote_control_tokens": False},
        lambda: {"columns": {"label": ""}},
    ],
)
def test_what_changes_the_tokens_misses(start, change):
    before, after = start(), start(**change())
    assert after.result == start(plainly=True, **change()).result != before.result


def test_new_contents_of_the_same_size_and_time_miss(start):
    before, status = start(), start.file.stat()
    start.file.write_text(start.file.read_text().replace("Say 44", "Say 99"))
    os.utime(start.file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start().result == start(plainly=True).result != before.result


def test_bad_rows_that_one_run_skipped_stop_the_next(start):
    write(start.file, [*some_rows(), {"nothing": 1}])
    start(skip_bad_rows=True)
    with pytest.raises(gw.DataError, match="line 61"):
        start()


def test_other_options_and_another_day_hit(start, tmp_path):
    start()
    options = {"learning_rate": 0.5, "output_dir": tmp_path / "b", "seed": 7, "eval_fraction": 0.2}
    warm = start(day=date(2031, 2, 3), **options)
    assert warm.is_cached
    assert warm.result == start(plainly=True, **options).result


def test_a_sweep_of_beta_hits(start):
    rows = [{"prompt": f"Say {n}", "chosen": "a", "rejected": "b"} for n in range(COUNT)]
    start("dpo", dataset=rows, beta=0.1)
    assert start("dpo", dataset=rows, beta=0.2).is_cached


@attrs.frozen
class Prelude:
    text: str

    def template_prelude(self, options, encoder, notify):
        return self.text

    @gw.hookimpl
    def graftwork_teardown(self):
        pass


def test_another_prelude_misses(start):
    first = start(plugins=[Prelude("A")])
    assert start(plugins=[Prelude("A")]).is_cached
    assert start(plugins=[Prelude("B")]).result["rows"] != first.result["rows"]


@pytest.mark.parametrize("in_prelude", [False, True])
def test_a_template_that_prints_the_date(start, folder, in_prelude):
    def dated(call, **more):
        if in_prelude:
            return start(plugins=[Prelude("{{ " + call + " }}")], **more)
        return start(tokenizer=tiny.tokenizer("{{ " + call + " }}" + tiny.CHATML), **more)

    dated("strftime_now('%Y' ~ '')")  # which the run's date does not fix
    assert not [*folder.glob("*.rows")]
    call, later = "strftime_now('%Y')", date(2031, 1, 1)
    first = dated(call)
    assert dated(call).is_cached
    assert dated(call, day=later).result == dated(call, day=later, plainly=True).result
    assert dated(call, day=later).result != first.result


@pytest.mark.parametrize(
    "name", ["transformers.__version__", "tokenizers.__version__", f"{cache_key.__name__}._sources"]
)
@pytest.mark.apart
def test_other_code_misses(start, monkeypatch, name):
    start()
    monkeypatch.setattr(name, (lambda: "edited") if "_sources" in name else "99.0")
    assert not start().is_cached


def test_a_tokenizer_with_its_own_code_gets_workers_but_no_entry(start, folder, capsys):
    tokenizer = tiny.tokenizer()
    tokenizer.__class__ = type("Mine", (type(tokenizer),), {})
    assert start(tokenizer=tokenizer).forks == 2
    assert not [*folder.iterdir()]
    assert "the tokenizer has code of its own" in capsys.readouterr().err


CELL = """
import re, attrs, graftwork as gw
TABLE, PATTERN = {"a": "x"}, re.compile("b+")
@attrs.frozen
class Style:
    end: str = "!"
    def apply(self, text):
        return text + self.end + "1"
def make(prefix, style):
    def clean(text, times=2):
        return prefix + style.apply(PATTERN.sub("", "".join(TABLE.get(c, c) for c in text)) * times)
    def rows(row, encoder, options):
        columns = {**row.columns, "completion": clean(row.columns["completion"])}
        return gw.supervised_rows(gw.Row(columns, row.place), encoder)
    return rows
rows = make("p", Style())
"""


def from_cell(source):
    exec(source, names := {})  # its classes claim to be built in
    return names["rows"]


@pytest.mark.parametrize(
    "edit",
    [
        ('"x"', '"y"'),
        ("b+", "x+"),
        ('"!"', '"?"'),
        ('"1"', '"2"'),
        ("times=2", "times=3"),
        ('"p"', '"q"'),
        ("prefix + style", "2 * prefix + style"),
    ],
)
def test_every_part_of_a_notebooks_parser_is_in_its_key(edit):
    key = parser_key(from_cell(CELL), None)
    assert key == parser_key(from_cell("\n# moved down\n" + CELL), None)
    assert key != parser_key(from_cell(CELL.replace(*edit)), None)


def test_an_edited_module_that_a_parser_calls_misses(start, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (path := tmp_path / "edited_helpers.py").write_text("def answer():\n    return 'one'\n")
    helpers = importlib.import_module("edited_helpers")
    mine = algorithm_of(lambda row, encoder, _: with_answer(row, encoder, helpers.answer()))
    before = start(mine)
    assert start(mine).is_cached
    path.write_text("def answer():\n    return 'two'\n")
    importlib.reload(helpers)
    assert start(mine).result == start(mine, plainly=True).result != before.result


def _imports(*_):
    import secrets

    return secrets.token_hex()


def _sets(row, encoder, options):
    encoder.last = row


@pytest.mark.parametrize(
    "parser",
    [
        lambda *_: open("glossary"),  # noqa: SIM115
        lambda *_: Path("glossary").read_text(),
        partial(lambda path, *_: path.read_text(), Path("glossary")),
        partial(lambda generator, *_: generator.random(), random.Random(0)),
        lambda *_: random.random(),
        partial(lambda clock, *_: clock(), tiny.tokenizer().backend_tokenizer.get_vocab),
        lambda *_: time.time(),
        lambda *_: date.today(),
        lambda *_: os.environ["STYLE"],
        lambda *_: os.getenv("STYLE"),
        lambda *_: print("parsed"),
        lambda *_: [getattr(os, name) for name in "ab"],
        _imports,
        _sets,
    ],
)
def test_a_parser_that_reaches_outside_has_no_key(parser):
    with pytest.raises(NotCacheableError):
        parser_key(parser, None)


def test_a_parser_that_reads_a_file_runs_in_order_every_time(start, tmp_path, folder):
    (path := tmp_path / "answer").write_text("one")
    mine = algorithm_of(lambda row, encoder, _: with_answer(row, encoder, path.read_text()))
    run = start(mine)
    assert (run.parsed_here, run.forks) == (COUNT, 0)
    assert not [*folder.iterdir()]


def test_a_parser_that_comes_to_keep_state_goes_on_in_order(start, folder):
    seen = []

    def rows(row, encoder, options):
        if seen or "extra" in row.columns:  # which is well after the first chunk
            seen.append(row.place)
        return with_answer(row, encoder, str(len(seen)))

    run = start(algorithm_of(rows))
    assert (run.forks, len(seen)) == (2, COUNT - 17)
    seen.clear()
    assert run.result == start(algorithm_of(rows), plainly=True).result
    assert not [*folder.glob("*.rows")]


def test_saved_completions_of_one_task_stay_one_task_across_chunks(start):
    line = {"format_version": 1, "place": "", "passed": True, "columns": {}, "completion": "a"}
    rows = [{**line, "task": (n + 6) // 7, "prompt": f"Say {(n + 6) // 7}"} for n in range(COUNT)]
    plain, cold = start("grpo", dataset=rows, plainly=True), start("grpo", dataset=rows)
    assert len(plain.result["rows"]) == 10
    assert plain.result == cold.result == start("grpo", dataset=rows).result


class Live:
    def __eq__(self, other):
        return isinstance(other, Live)


def test_rows_with_objects_of_the_users_classes_are_not_cached(start, folder):
    rows = some_rows()
    rows[55]["thing"] = Live()
    assert start(dataset=rows).result == start(dataset=rows, plainly=True).result

    def adding(row, encoder, options):
        more = {"thing": lambda: 1} if "extra" in row.columns else {}
        return gw.supervised_rows(gw.Row({**row.columns, **more}, row.place), encoder)

    made = start(algorithm_of(adding)).result["rows"]
    assert [row.columns["thing"]() for row in made if "thing" in row.columns] == [1]
    assert not [*folder.glob("*.rows")]


@pytest.mark.parametrize("has_drops", [False, True])
@pytest.mark.apart
def test_a_stream_is_read_no_further_than_on_one_core(start, has_drops):
    def streamed(**more):
        rows = (
            {"prompt": f"Say {n}", "completion": "a", "label": not has_drops or n != 30}
            for n in itertools.count()
        )
        return start(dataset=rows, max_steps=15, batch_size=4, **more), next(rows)

    (plain, after), cold, warm = streamed(plainly=True), streamed(), streamed()
    assert (plain.result, after) == (cold[0].result, cold[1]) == (warm[0].result, warm[1])
    assert warm[0].is_cached != has_drops


def test_the_first_error_is_named_first(start, folder):
    def rows():
        yield from ({"nothing": n} if n in (29, 35) else r for n, r in enumerate(some_rows(), 1))
        raise RuntimeError("the source broke later")

    messages = []
    for plainly in (True, False):
        with pytest.raises(gw.DataError, match="row 29") as caught:
            start(dataset=rows(), max_steps=100, plainly=plainly)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    with pytest.raises(RuntimeError, match="broke later"):
        start(dataset=rows(), max_steps=100, skip_bad_rows=True)
    assert not [*folder.glob("*.rows")]


def test_a_small_dataset_has_no_workers_and_no_entry(start, folder):
    assert start(dataset=some_rows()[:10]).forks == 0
    assert not [*folder.iterdir()]


@pytest.mark.apart
def test_a_killed_worker_costs_only_time(start, monkeypatch):
    parent, parse = os.getpid(), RowReader.parse

    def dying(reader, place, value):
        if os.getpid() != parent and place.endswith("line 30"):
            os.kill(os.getpid(), signal.SIGKILL)
        return parse(reader, place, value)

    monkeypatch.setattr(RowReader, "parse", dying)
    assert start().result == start(plainly=True).result


@pytest.mark.parametrize("where", ["pickle.load", "os.replace"])
def test_ctrl_c_leaves_no_worker_and_no_entry(start, folder, monkeypatch, request, where):
    # A shell starts a background job with SIGINT ignored.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(where, lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            start()
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}
    assert start().forks == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"Say 44", b"Say 45")),
        lambda path: path.write_bytes(path.read_bytes().replace(b"rows 1\n", b"rows 2\n")),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
)
@pytest.mark.apart
def test_an_entry_that_is_damaged_or_open_to_others_is_rebuilt(start, folder, damage):
    cold = start()
    (entry,) = folder.glob("*.rows")
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    damage(entry)
    again = start()
    assert not again.is_cached
    assert again.result == cold.result
    assert start().is_cached


def test_a_folder_that_is_open_to_others_is_not_used(start, folder, capsys):
    start()
    folder.chmod(0o777)
    assert not start().is_cached
    assert "other users have access" in capsys.readouterr().err


@pytest.mark.parametrize("call", ["pathlib.Path.mkdir", "tempfile.mkstemp", "os.replace"])
@pytest.mark.apart
def test_a_full_or_read_only_disk_is_no_failure(start, folder, monkeypatch, capsys, call):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(call, refuse)
    assert start().result == start(plainly=True).result
    assert re.search("not cached: .*No space", capsys.readouterr().err)
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def test_it_can_be_turned_off(start, folder, monkeypatch):
    monkeypatch.setenv("GRAFTWORK_CACHE_GB", "0")
    assert start().forks == 2
    assert not [*folder.iterdir()]
    monkeypatch.setenv("GRAFTWORK_CACHE_GB", "lots")
    with pytest.raises(gw.OptionError, match="GRAFTWORK_CACHE_GB"):
        start()


@pytest.mark.apart
def test_the_entry_used_longest_ago_makes_room(start, folder, monkeypatch):
    start(max_length=90)
    (entry,) = folder.glob("*.rows")
    monkeypatch.setenv("GRAFTWORK_CACHE_GB", str(2.5 * entry.stat().st_size / 1e9))
    start(max_length=91)
    for path in (folder / "notes.txt", folder / f"{'0' * 64}.killed.draft"):
        path.touch()
        os.utime(path, (0, 0))
    assert start(max_length=90).is_cached
    start(max_length=92)
    assert len([*folder.glob("*.rows")]) == 2
    assert entry.exists()
    assert (folder / "notes.txt").exists()
    assert not [*folder.glob("*.draft")]


def test_a_run_outlives_the_entry_that_it_started_from(start, folder, model_folder):
    def inspected():
        return gw.inspect("sft", model=model_folder, dataset=start.file)

    cold, warm = inspected(), inspected()
    for entry in folder.glob("*.rows"):
        entry.write_bytes(b"")
    shutil.rmtree(folder)
    assert list(warm) == list(cold)


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_process_waits_for_the_one_that_makes_the_entry(start, folder, monkeypatch, succeeds):
    cold = start()
    (entry,) = folder.glob("*.rows")
    aside, is_held, is_waiting = (
        entry.rename(folder / "aside"),
        threading.Event(),
        threading.Event(),
    )

    def make():
        with Cache.open().making(entry.stem, pytest.fail):
            is_held.set()
            assert is_waiting.wait(20)
            if succeeds:
                aside.rename(entry)

    monkeypatch.setattr(
        tokenising, "say", lambda text: "Waiting for another process" in text and is_waiting.set()
    )
    (holder := threading.Thread(target=make)).start()
    is_held.wait(20)
    waiter = start()
    holder.join()
    assert is_waiting.is_set()
    assert (waiter.is_cached, waiter.result) == (succeeds, cold.result)


def test_every_field_of_a_sequence_is_stored():
    sequence = gw.Sequence([1, 2], [False, True], extras={"weight": [0.5]}, source="here")
    (store := Store()).append(gw.Row({}, "", [sequence]))
    assert attrs.asdict(store[0].sequences[0]) == attrs.asdict(sequence)


@pytest.mark.apart
@pytest.mark.parametrize("shares_disk", [True, False])
def test_ranks_tokenise_once_for_each_disk_and_outwait_ddp_timeout(
    model_folder, tmp_path, shares_disk
):
    class Rows:
        """Sets up each rank as it reads."""

        def __len__(self):
            return 400

        def __iter__(self):
            from graftwork.data.cache import Cache

            rank, put = os.environ["RANK"], Cache.put
            os.environ["GRAFTWORK_CACHE"] = str(tmp_path / ("both" if shares_disk else rank))

            def slow_put(*arguments):
                (tmp_path / f"made-by-{rank}").touch()
                time.sleep(25 if rank == "1" and not shares_disk else 0)
                put(*arguments)

            Cache.put = slow_put
            return ({"text": f"Row {n}", "padding": "x" * 4000} for n in range(400))

    options = {"max_steps": 1, "num_processes": 2, "ddp_timeout": 20}
    run = gw.train("sft", model=model_folder, dataset=Rows(), output_dir=tmp_path / "o", **options)
    assert len(run.metrics) == 1
    assert len([*tmp_path.glob("made-by-*")]) == (1 if shares_disk else 2)
