"""Which rows a run trains on, and when."""

import json
from collections import Counter

import pytest
import tiny

import graftwork as gw


class Recorder:
    algorithm = gw.Algorithm(rows=gw.supervised_rows)

    def __init__(self):
        self.batches = []

    @gw.hookimpl
    def graftwork_collate(self, rows):
        self.batches.append([row.columns["text"] for row in rows])
        return [gw.Example(row.sequences) for row in rows]

    @gw.hookimpl
    def graftwork_loss(self, scores):
        return gw.Loss({"nll": gw.per_token(-scores["policy"].logprobs)})


def rows(letter, count, column="text"):
    return [{column: f"{letter}{number}"} for number in range(count)]


@pytest.fixture
def batches(train):
    def batches(dataset, **options):
        recorder = Recorder()
        train(recorder, dataset, **options)
        return recorder.batches

    return batches


def test_every_epoch_has_every_row_once_in_an_order_set_by_the_seed(batches):
    options = {"batch_size": 4, "num_train_epochs": 2, "shuffle": True}
    seen = batches(rows("a", 10), **options)
    first, second = ([text for batch in part for text in batch] for part in (seen[:3], seen[3:]))
    assert list(map(len, seen)) == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == [f"a{n}" for n in range(10)]
    assert first != second
    assert batches(rows("a", 10), **options) == seen != batches(rows("a", 10), seed=1, **options)


def test_without_weights_sources_are_joined(batches):
    mixture = [rows("a", 2), {"path": rows("b", 1, "body"), "columns": {"text": "body"}}]
    assert batches(mixture) == [["a0", "a1", "b0"]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_set_the_shares_and_no_row_repeats_before_its_source_is_used_up(batches, shuffle):
    mixture = [{"path": rows("a", 2), "weight": 3}, {"path": rows("b", 6), "weight": 1}]
    seen = batches(mixture, batch_size=8, num_train_epochs=3, shuffle=shuffle)
    assert [sum(text[0] == "a" for text in batch) for batch in seen] == [6, 6, 6]
    counts = Counter(text for batch in seen for text in batch)
    assert counts == {"a0": 9, "a1": 9, **{f"b{n}": 1 for n in range(6)}}


@pytest.mark.parametrize(
    ("second", "message"),
    [({}, "Only some of dataset have a weight"), ({"wieght": 1}, 'Did you mean "weight"')],
)
def test_a_bad_mixture_is_explained(batches, second, message):
    with pytest.raises(gw.OptionError, match=message):
        batches([{"path": rows("a", 2), "weight": 3}, {"path": rows("b", 2), **second}])


def test_held_out_rows_are_evaluated_and_never_trained(batches):
    trained, _, held = batches(rows("a", 10), eval_fraction=0.3, max_steps=2)
    assert (len(held), sorted(trained + held)) == (3, [f"a{n}" for n in range(10)])


def test_eval_split_is_taken_from_the_same_dataset(batches, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.txt").write_text("aa")
    (tmp_path / "set/test.txt").write_text("bb")
    assert batches(tmp_path / "set", eval_split="test") == [["aa"], ["bb"]]


def test_a_column_may_hold_any_object(train):
    dataset = [{"prompt": "a", "check": lambda: 4}]
    run = train(
        "grpo", dataset, reward_funcs=lambda check: [c() for c in check], max_completion_length=1
    )
    assert run.metrics[0]["reward"] == 4


def test_nothing_stale_survives_a_change_of_tokenizer_template_limit_or_file(train, tmp_path):
    file = tmp_path / "rows.jsonl"

    def outcome(answer="yes cat", **options):
        file.write_text(json.dumps({"prompt": "q", "completion": answer}))
        run = train("sft", file, chat=True, **options)
        return json.loads((run.output_dir / "run.json").read_text())[
            "data_fingerprint"
        ], run.metrics[0]["loss"]

    first = outcome()
    others = [
        outcome(tokenizer=tiny.tokenizer(metaspace=True)),
        outcome(tokenizer=tiny.tokenizer("<s>" + tiny.CHATML)),
        outcome(max_length=22),
        outcome("yes dog"),
    ]
    assert [len(set(column)) for column in zip(first, *others, strict=True)] == [5, 5]
    assert outcome() == first
