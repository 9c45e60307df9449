"""`evaluate` with several models, or with a run and its base."""

import json
import math
import shutil
import weakref

import attrs
import pytest
import tiny
import torch
from scripted import Scripted, varied

import graftwork as gw
from graftwork.cli.main import main
from graftwork.model.run_models import Models
from graftwork.planning.job import search_space
from graftwork.training import preparation

PAIRS = [{"prompt": f"q{n}", "chosen": "yes" * (n + 1), "rejected": "no"} for n in range(4)]
SHORT = {"reward_funcs": varied, "max_completion_length": 3, "num_generations": 2}


def evaluate(algorithm, rows, models, **options):
    return gw.evaluate(algorithm, dataset=rows, model=models, precision="fp32", **options)


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def save(tmp_path):
    def save(name, seed=0, **tokenizer):
        tiny.model(seed=seed).save_pretrained(tmp_path / name)
        tiny.tokenizer(**tokenizer).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


def test_each_model_scores_as_it_does_alone_and_only_one_is_in_memory(save, monkeypatch):
    models, loaded, load = [save("a"), save("b", 1), save("copy")], [], Models.load
    alone = [evaluate(None, PAIRS, model, **SHORT) for model in models[:2]]

    def watched(self, notify):
        assert not any(model() for model in loaded)
        found = load(self, notify)
        loaded.append(weakref.ref(found["policy"]))
        return found

    monkeypatch.setattr(Models, "load", watched)
    found = evaluate(None, iter(PAIRS), models, **SHORT)
    assert found.models == dict(zip(models, [*alone, alone[0]], strict=True))
    assert (found, len(loaded)) == (alone[0], 3)
    other, copy = found.differences.values()
    gap = alone[1]["eval_reward"] - alone[0]["eval_reward"]
    assert other["eval_reward"] == other["eval_rewards/varied/mean"] == pytest.approx(gap)
    assert copy["eval_reward/ci_low"] < copy["eval_reward"] == 0 != gap


def test_differences_are_paired_by_task_overall_and_in_each_source():
    class Turns(Scripted):
        """The second model solves what the first does, and two tasks of "hard" more."""

        calls = 0

        @gw.hookimpl
        def graftwork_setup(self):
            self.calls += 1

    def right(level):
        return [float(own <= rollout.calls) for own in level]

    def tasks(*levels):
        return [{"prompt_ids": [9], "script": [([20], 0)], "level": level} for level in levels]

    rollout, models = Turns(), [tiny.model(), tiny.model()]
    rows = [
        {"path": tasks(1, 1, 3, 3), "name": "easy"},
        {"path": tasks(2, 2, 3, 1), "name": "hard"},
    ]
    found = evaluate(
        None, rows, models, tokenizer=tiny.tokenizer(), rollout=rollout, reward_funcs=right
    )
    # Six ties and two wins, with one more win and one loss: a mean of 0.2 and a variance of 0.4.
    half, gap = 2.3646 * math.sqrt(0.4 / 10), found.differences["model 2"]
    ends = gap["eval_pass@1/ci_low"], gap["eval_pass@1/ci_high"]
    assert ends == pytest.approx((0.2 - half, 0.2 + half), abs=1e-4)
    assert (gap["eval_sources/easy/pass@1"], gap["eval_sources/hard/reward"]) == (0, 0.5)
    table = [" ".join(line.split()) for line in str(found).splitlines()]
    assert table[:4] == ["A: model 1", "B: model 2", "", "A B B - A"]
    assert "pass@1 0.375 0.625 +0.250 [-0.273, +0.673]" in table
    assert table[table.index("Source hard") + 1].startswith("reward 0.250 0.750 +0.500 [")


def test_a_task_that_one_tokenizer_drops_is_left_out_for_all(save, tmp_path):
    models = [save("a"), save("b", bos=True)]
    rows = [{"prompt": text} for text in ("abcdefg", "ab", "cd")]
    options, file = {"max_length": 8, "chat": False, **SHORT}, tmp_path / "c.jsonl"
    found = evaluate(None, rows, models, save_completions=file, **options)
    assert found.models == {model: evaluate(None, rows[1:], model, **options) for model in models}
    assert "1 of 3 tasks are left out for all models" in str(found)
    lines = [(line["model"], line["task"], line["prompt"]) for line in read(file)[::2]]
    assert lines == [(model, *task) for model in models for task in enumerate(("ab", "cd"))]


def test_the_difference_in_loss_has_students_interval_over_batches(save):
    answers = [[20, 21], [22, 23], [24, 25]]
    rows, models = [tiny.row([9], answer) for answer in answers], [save("a"), save("b", 1)]
    (gap,) = evaluate("sft", rows, models, batch_size=1).differences.values()
    first, other = (
        torch.stack([-tiny.logprobs(model, [9], answer).mean() for answer in answers])
        for model in (tiny.model(), tiny.model(seed=1))
    )
    mean, half = (other - first).mean().item(), 4.3027 * (other - first).std().item() / 3**0.5
    found = [gap[f"eval_loss{end}"] for end in ("/ci_low", "", "/ci_high")]
    assert found == pytest.approx([mean - half, mean, mean + half], abs=1e-4)
    assert gap["eval_mean_token_accuracy/ci_high"] > gap["eval_mean_token_accuracy"]


@pytest.mark.apart
def test_losses_over_other_tokens_or_against_other_references_are_not_compared(save):
    models = [save("a"), save("b", 1, metaspace=True)]
    found = evaluate("sft", [{"text": "a b"}, {"text": "c d"}], models)
    assert found.differences == {models[1]: {}}
    assert "is averaged over different tokens" in str(found)
    models[1] = save("c", 1)
    assert "has a different reference model" in str(evaluate("dpo", PAIRS, models))
    assert "eval_loss" in evaluate("dpo", PAIRS, models, ref_model=models[0]).differences[models[1]]


def test_the_base_scores_as_it_did_before_the_first_step(train, model_folder, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("<|end|>", "<|new|>"))
    own = {"system_prompt": "go", "beta": 0.5, "learning_rate": 0.01, "eval_on_start": True}
    own |= {"use_peft": True, "eos_token": "<|new|>", "chat_template_path": tmp_path / "t.jinja"}
    run = train("dpo", PAIRS, model=model_folder, eval_dataset=PAIRS, **own, **SHORT)
    found = evaluate("dpo", PAIRS, run, with_base=True, **SHORT)
    assert [*found.models] == [str(model_folder), str(run)]
    for name in ("eval_reward", "eval_loss", "eval_logps/chosen"):
        logged = [run.metrics[0][name], run.metrics[-1][name]]
        assert [own[name] for own in found.models.values()] == pytest.approx(logged, abs=2e-4)
    assert found.differences[str(run)]["eval_loss"] == pytest.approx(
        run.metrics[-1]["eval_loss"] - math.log(2), abs=2e-4
    )
    steps = evaluate("dpo", PAIRS, run, with_base=True, checkpoints=True, **SHORT)
    assert steps.checkpoints == dict(enumerate(found.models.values()))
    assert str(steps).splitlines()[0].endswith("loss - step 0")


@pytest.mark.apart
def test_a_base_that_has_changed_or_gone_is_an_error(train, save):
    run = train("sft", PAIRS, model=save("start"))
    start = save("start", 1)
    with pytest.raises(gw.ModelError, match="base model has changed"):
        evaluate("sft", PAIRS, run, with_base=True)
    shutil.rmtree(start)
    with pytest.raises(gw.ModelError, match=r"The base of .* is gone"):
        evaluate("sft", PAIRS, run, with_base=True)


def test_an_adapters_base_is_found_from_another_folder(train, save, tmp_path, monkeypatch):
    start = save("start")
    monkeypatch.chdir(tmp_path)
    run = train("dpo", PAIRS, model="start", use_peft=True)
    monkeypatch.chdir(run.output_dir)
    assert [*evaluate("dpo", PAIRS, ".", with_base=True).models] == [start, "."]


@pytest.mark.apart
def test_a_base_in_other_bits_than_the_runs_is_not_taken_for_another(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    stages = [{"algorithm": "sft"}, {"algorithm": "sft", "use_peft": True, "load_in_4bit": True}]
    usual = {"model": model_folder, "dataset": PAIRS, "max_steps": 1, "precision": "fp32"}
    run = gw.train(stages=stages, output_dir=tmp_path, **usual)
    for options in ({}, {"load_in_4bit": True, "use_peft": True}):
        found = evaluate("sft", PAIRS, run, with_base=True, **options)
        assert found.models[str(model_folder)] == evaluate("sft", PAIRS, model_folder, **options)


def test_batches_fill_the_rows_that_were_chosen_for_the_device(model_folder, monkeypatch):
    def counted(completions):
        lots.append(len(completions))
        return [len(completion) for completion in completions]

    def on_a_gpu(*arguments):
        free = search_space(*arguments)
        return attrs.evolve(free, start=attrs.evolve(free.start, sampler_rows=128))

    options = {"reward_funcs": counted, "num_generations": 72, "max_completion_length": 1}
    lots = []
    usual = evaluate(None, PAIRS + PAIRS[:1], model_folder, **options)
    monkeypatch.setattr(preparation, "search_space", on_a_gpu)
    assert evaluate(None, PAIRS + PAIRS[:1], model_folder, **options) == pytest.approx(usual)
    assert lots == [4 * 72, 72, 5 * 72]


@pytest.mark.parametrize(
    ("form", "system"),
    [({"system_prompt": "go"}, "<|start|>system\ngo<|end|>\n"), ({}, ""), ({"chat": False}, None)],
)
@pytest.mark.apart
def test_all_get_the_form_of_the_first_run(train, model_folder, form, system):
    class Reader:
        @gw.hookimpl
        def graftwork_reward(self, groups):
            seen.append(tiny.tokenizer().decode(groups[0].task.prompt_ids))
            return {}

    runs, seen = [train("sft", PAIRS, **form), train("sft", PAIRS, system_prompt="other")], []
    found = evaluate(None, PAIRS[:1], [model_folder, *runs], plugins=[Reader()], **SHORT)
    chat = f"{system}<|start|>user\nq0<|end|>\n<|start|>assistant\n"
    assert seen == ["q0" if system is None else chat] * 3
    assert found.notes == (
        f"{runs[1]} was trained with options that differ from this evaluation's.",
    )


def test_a_mistake_in_a_later_model_is_found_before_any_is_loaded(save, tmp_path, monkeypatch):
    monkeypatch.setattr(Models, "load", lambda *_: pytest.fail("a model was loaded"))
    first, empty = save("a"), save("empty")
    (tmp_path / "empty/model.safetensors").unlink()
    for later, options, message in [
        (tmp_path / "typo", {}, "There is no folder .*typo"),
        (empty, {}, "empty has no weights"),
        (save("plain", template=None), {}, "a would get conversations and .*plain plain text"),
        (first, {}, "twice"),
        (empty, {"with_base": True}, "with_base takes one run"),
    ]:
        with pytest.raises(gw.GraftworkError, match=message):
            evaluate(None, PAIRS, [first, later], **options, **SHORT)


@pytest.mark.apart
def test_each_line_of_json_names_its_model(save, tmp_path, capsys):
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    a, b = save("a"), save("b", 1)
    assert main(f"evaluate sft --model {a} {b} --dataset {tmp_path}/d.jsonl --json".split()) == 0
    first, other = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["model"], other["model"], other["baseline"]) == (a, b, a)
    gap = other["eval_loss"] - first["eval_loss"]
    assert other["difference"]["eval_loss"] == pytest.approx(gap)


def test_a_source_has_a_section_or_a_column_and_stays_out_of_the_overall_results():
    line = {"eval_loss": 2.5, "eval_sources/a/loss": 1.5, "eval_sources/a/accuracy": 0.5}
    found = gw.Evaluation(line | {"eval_sources/a/entropy": 3})
    expected = ["loss 2.5", "", "Source a", "loss 1.5", "accuracy 0.5"]
    assert [" ".join(row.split()) for row in str(found).splitlines()] == expected
    found.checkpoints = {1: line}
    assert str(found).split() == ["step", "loss", "a/loss", "1", "2.5", "1.5"]
