"""Law E: a run that is stopped and resumed is the unbroken run."""

import json
import random
import shutil
from collections import Counter, deque

import attrs
import numpy as np
import pytest
import resuming
import tiny
import torch
import transformers
from resuming import checkpoints, signal_at
from scripted import varied

import graftwork as gw

ROWS = [tiny.row([9, 10 + i], [20 + i] * (1 + i % 3)) for i in range(10)]
PAIRS = [{"prompt": f"q{i}", "chosen": "yes" * (i + 1), "rejected": "no"} for i in range(5)]


@pytest.fixture
def start(train, model_folder, tmp_path):
    """The same command every time, as a requeued job has. With `stop`, SIGTERM comes."""

    def start(algorithm="sft", dataset=ROWS, *, stop=None, **options):
        usual = {"model": model_folder, "output_dir": tmp_path / "out", "resume": True}
        usual |= {"learning_rate": 0.01, "batch_size": 4, "shuffle": True}
        usual |= {} if "num_train_epochs" in options else {"max_steps": 5}
        if stop is None:
            return train(algorithm, dataset, **{**usual, **options})
        with pytest.raises(SystemExit, match="143"):
            train(algorithm, dataset, callbacks=[signal_at(stop)], **{**usual, **options})
        return None

    return start


@pytest.fixture(scope="module")
def kept():
    """Runs that the first case of a test makes, and that its other cases only read."""
    return {}


class Order:
    def __init__(self):
        self.seen = []

    @gw.hookimpl
    def graftwork_before_step(self, batch):
        self.seen.append([sequence.ids[1] for sequence in batch.sequences])


@pytest.mark.parametrize("stop", range(1, 10))
def test_no_row_is_skipped_or_repeated_wherever_an_epoch_is_cut(start, kept, tmp_path, stop):
    order, broken, options = Order(), Order(), {"num_train_epochs": 3, "warmup_steps": 2}
    if "epochs" not in kept:
        run = start(output_dir=tmp_path / "unbroken", plugins=[order], **options)
        kept["epochs"] = run.output_dir, order.seen
    unbroken, seen = kept["epochs"]
    start(stop=stop, plugins=[broken], **options)
    run = start(plugins=[broken], **options)
    assert broken.seen == seen
    assert [line["step"] for line in run.metrics] == list(range(1, 10))
    resuming.assert_identical(run.output_dir, unbroken)


@pytest.mark.parametrize("stop", range(1, 6))
@pytest.mark.parametrize("adapter", [{}, {"use_peft": True}], ids=["full", "lora"])
def test_rollouts_that_were_not_yet_trained_on_are_kept(start, kept, tmp_path, stop, adapter):
    calls = []

    def noisy(completion_ids):
        calls.append(len(completion_ids))
        return [
            r + random.random() + np.random.rand() + torch.rand(()) for r in varied(completion_ids)
        ]

    options = {"reward_funcs": noisy, "num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    options |= {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 6, **adapter}
    if (key := ("rollouts", *adapter)) not in kept:
        run = start("grpo", output_dir=tmp_path / "unbroken", **options)
        kept[key], calls[:] = (run.output_dir, list(calls)), []
    unbroken, expected = kept[key]
    start("grpo", stop=stop, **options)
    resuming.assert_identical(start("grpo", **options).output_dir, unbroken)
    assert calls == expected


def test_a_kept_sequence_still_names_its_rollout(start):
    sources = {}

    class Watch:
        @gw.hookimpl
        def graftwork_loss(self, batch, step, scores):
            sources.setdefault(step.number, set()).update(s.source for s in batch.sequences)
            return gw.Loss({"watched": gw.per_token(scores["policy"].logprobs)})

    options = {"reward_funcs": "scripted:varied", "max_completion_length": 2, "num_iterations": 2}
    start("grpo", stop=1, max_steps=2, plugins=[Watch()], **options)
    start("grpo", max_steps=2, plugins=[Watch()], **options)
    assert sources[2] == sources[1] != {""}


@attrs.frozen(kw_only=True)
class CriticOptions:
    experts: object = None


class Critic:
    algorithm = gw.Algorithm(
        rows=gw.supervised_rows,
        options=CriticOptions,
        models={"value": gw.Model(trained=True, num_labels=1, learning_rate=0.03)},
        datasets={"experts": gw.supervised_rows},
    )

    @gw.hookimpl
    def graftwork_setup(self, state):
        state["past"] = deque(maxlen=2)

    @gw.hookimpl
    def graftwork_collate(self, rows, draw):
        return [gw.Example(row.sequences) for row in rows + draw("experts", 2)]

    @gw.hookimpl
    def graftwork_before_step(self, batch, score, state):
        state["past"].append(score(batch.sequences, "value").values.mean())

    @gw.hookimpl
    def graftwork_loss(self, scores, state):
        values, logprobs = scores["value"].values, scores["policy"].logprobs
        return gw.Loss({"both": gw.per_token((values - logprobs - sum(state["past"])) ** 2)})


@pytest.mark.parametrize("adapter", [{}, {"use_peft": True}], ids=["full", "lora"])
def test_a_second_model_a_second_dataset_and_state_are_resumed(start, tmp_path, adapter):
    options = {"experts": ROWS[:5], **adapter}
    start(Critic(), output_dir=tmp_path / "unbroken", **options)
    start(Critic(), stop=3, **options)
    with pytest.raises(gw.OptionError, match="experts has different rows"):
        start(Critic(), **{**options, "experts": ROWS[:4]})
    resuming.assert_identical(start(Critic(), **options).output_dir, tmp_path / "unbroken")


class Keeper:
    def __init__(self, value):
        self.value, self.found = value, None

    @gw.hookimpl
    def graftwork_before_step(self, state):
        self.found = state.setdefault("kept", self.value)


def test_state_comes_back_with_its_types(start):
    value = {
        (1, "a"): [float("-inf"), 0.1, None, True, {2}, Counter("aab"), {"tuple": "text"}],
        3: (np.float64(0.3), np.arange(3), torch.ones(2, dtype=torch.bfloat16), deque([1], 4)),
    }
    start(stop=1, plugins=[Keeper(value)])
    start(plugins=[second := Keeper(None)])
    assert repr(second.found) == repr(value)


def test_state_that_cannot_be_saved_is_refused_at_the_first_step(start, tmp_path):
    with pytest.raises(gw.PluginError, match=r"""Keeper.*state\['kept'\]\[1\] is a Random"""):
        start(plugins=[Keeper([1, random.Random()])])
    assert len(resuming.lines(tmp_path / "out")) == 1


def test_a_checkpoint_is_json_and_safetensors_and_loads_as_a_model(start, tmp_path):
    run = start(max_steps=4, save_steps=2)
    files = list((tmp_path / "out/checkpoint-4").iterdir())
    assert {file.suffix for file in files} == {".json", ".jsonl", ".safetensors", ".jinja"}
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-4")
    assert torch.equal(tiny.weights(saved), tiny.weights(run.model))


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gpt_neox", "qwen3_moe"])
def test_a_checkpoint_loads_where_saved_names_differ_from_those_in_memory(train, family):
    run = train("sft", ROWS, model=tiny.model(family), save_steps=1, learning_rate=0.01)
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.output_dir / "checkpoint-1")
    assert torch.equal(tiny.weights(saved), tiny.weights(run.model))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_reported_and_left_alone(start, capsys):
    first = start()
    before = contents(first.output_dir)
    again = start()
    assert "has already finished" in capsys.readouterr().err
    assert contents(first.output_dir) == before
    assert again.metrics == first.metrics
    assert torch.equal(tiny.weights(again.model), tiny.weights(first.model))


@pytest.mark.parametrize("stop", [2, None], ids=["stopped", "finished"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is 0.5"),
        ({"beta": 0.2, "seed": 1}, "seed was 42 and is 1; beta was 0.1 and is 0.2"),
        ({"max_steps": 4}, "has 5 steps, and cannot be shortened to 4"),
        ({"dataset": PAIRS[::-1]}, "dataset has different rows"),
        ({"eval_dataset": PAIRS}, "eval_dataset has different rows"),
        ({"algorithm": "sft", "dataset": ROWS}, "a run of dpo, not of sft"),
        ({"model": "other"}, "starts from now has different weights"),
        ({"resume": False}, "Add --resume"),
    ],
)
def test_a_change_is_refused_by_name_and_costs_nothing(
    start, kept, tmp_path, stop, change, message
):
    if ("dpo", stop) not in kept:
        start("dpo", PAIRS, stop=stop, output_dir=tmp_path / "first")
        kept["dpo", stop] = tmp_path / "first"
    shutil.copytree(kept["dpo", stop], tmp_path / "out")
    before = contents(tmp_path / "out")
    if "model" in change:
        change = {"model": tmp_path / "other"}
        tiny.model(seed=1).save_pretrained(change["model"])
        tiny.tokenizer().save_pretrained(change["model"])
    with pytest.raises(gw.OptionError, match=message):
        start(**{"algorithm": "dpo", "dataset": PAIRS, **change})
    assert contents(tmp_path / "out") == before


def test_files_may_move_and_memory_settings_may_change(start, tmp_path, model_folder):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    unbroken = start(output_dir=tmp_path / "unbroken", optim="sgd")
    start(stop=2, optim="sgd")
    moved = {"model": shutil.copytree(model_folder, tmp_path / "copy"), "optim": "sgd"}
    moved["output_dir"] = (tmp_path / "out").rename(tmp_path / "moved")
    run = start(dataset=tmp_path / "rows.json", microbatch_tokens=1, save_steps=1, **moved)
    tiny.close(tiny.weights(run.model), tiny.weights(unbroken.model), 1e-6)
    assert start(**{**moved, "model": model_folder}).metrics == run.metrics


def test_a_model_trained_in_place_goes_on_but_is_not_taken_for_its_own_reference(start, tmp_path):
    start(model=tiny.model(), output_dir=tmp_path / "unbroken")
    start(model=(model := tiny.model()), stop=2)
    resuming.assert_identical(start(model=model).output_dir, tmp_path / "unbroken")
    start("dpo", PAIRS, model=model, stop=2, output_dir=tmp_path / "dpo")
    with pytest.raises(gw.OptionError, match="reference starts from now has different weights"):
        start("dpo", PAIRS, model=model, output_dir=tmp_path / "dpo")


def test_a_model_trained_in_place_is_not_trained_twice_for_want_of_a_checkpoint(start, tmp_path):
    model = tiny.model()
    with pytest.raises(gw.TrainingError):
        start(model=model, plugins=[Fault()])
    shutil.rmtree(tmp_path / "out/checkpoint-3")
    with pytest.raises(gw.OptionError, match="weights have changed since it started"):
        start(model=model, plugins=[Fault()])


def test_two_runs_cannot_share_a_folder(start):
    def intrude(event):
        with pytest.raises(gw.OptionError, match="Another run is using"):
            start()

    assert len(start(callbacks=[intrude], max_steps=2).metrics) == 2


def test_another_programs_checkpoints_are_not_touched(start, tmp_path):
    (tmp_path / "out/checkpoint-500").mkdir(parents=True)
    with pytest.raises(gw.OptionError, match="another program's run"):
        start(save_steps=1, save_total_limit=1)
    assert checkpoints(tmp_path / "out") == [500]


class Fault:
    broken = True

    @gw.hookimpl
    def graftwork_loss(self, scores, step):
        factor = float("nan") if step.number == 4 and self.broken else 0
        return gw.Loss({"fault": gw.per_token(factor * scores["policy"].logprobs)})


def test_a_loss_that_is_not_finite_for_any_row_leaves_the_step_before(start, tmp_path):
    fault = Fault()
    with pytest.raises(gw.TrainingError, match="At step 4 the loss is nan"):
        start(plugins=[fault], save_steps=2, save_total_limit=1)
    assert checkpoints(tmp_path / "out") == [2, 3]
    fault.broken = False
    start(plugins=[fault], output_dir=tmp_path / "unbroken")
    resuming.assert_identical(start(plugins=[fault]).output_dir, tmp_path / "unbroken")


def test_a_full_disk_leaves_the_last_checkpoint(start, tmp_path):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(event):
        if event.step == 4:  # a real failure of write(), half-way through the weights
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, usual[1]))

    try:
        with pytest.raises(gw.TrainingError, match="Check its free space"):
            start(callbacks=[fill], save_steps=2, save_total_limit=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    left = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert left == ["checkpoint-2", "metrics.jsonl", "requirements.txt", "run.json"]
    start(output_dir=tmp_path / "unbroken")
    resuming.assert_identical(start().output_dir, tmp_path / "unbroken")


def test_a_damaged_checkpoint_is_named_and_the_one_before_still_serves(start, tmp_path):
    start(stop=3, save_steps=2)
    (tmp_path / "out/checkpoint-3/training.safetensors").write_bytes(b"cut short")
    with pytest.raises(
        gw.OptionError, match=r"training\.safetensors is missing or has the wrong size"
    ):
        start()
    shutil.rmtree(tmp_path / "out/checkpoint-3")
    start(output_dir=tmp_path / "unbroken")
    resuming.assert_identical(start().output_dir, tmp_path / "unbroken")


@pytest.mark.parametrize("file", ["run.json", "checkpoint-2/checkpoint.json"])
def test_a_later_format_is_refused(start, tmp_path, file):
    start(stop=2)
    path = tmp_path / "out" / file
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(gw.OptionError, match="Upgrade graftwork"):
        start()


def test_an_unfinished_run_is_not_a_model(start, train, tmp_path):
    start(stop=2)
    with pytest.raises(gw.ModelError, match="has not finished"):
        train("sft", ROWS, model=tmp_path / "out")
