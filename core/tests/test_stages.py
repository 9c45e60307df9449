"""Several algorithms in one config, each starting from the last."""

import json
import shutil

import pytest
import resuming
import tiny
import torch
import transformers
from resuming import signal_at

import graftwork as gw
from graftwork.cli.main import main

CONFIG = """
model: {model}
output_dir: out
precision: fp32
learning_rate: 0.01
num_train_epochs: 2
{more}
stages:
  - algorithm: sft
    dataset: answers.json
  - algorithm: dpo
    dataset: pairs.json
    max_steps: 3
    beta: 0.5
  - algorithm: grpo
    dataset: answers.json
    reward_funcs: scripted:varied
    max_completion_length: 3
"""
NAMES = ["1-sft", "2-dpo", "3-grpo"]


@pytest.fixture
def config(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "answers.json").write_text('[{"prompt": "q", "completion": "yes"}]')
    (tmp_path / "pairs.json").write_text('[{"prompt": "q", "chosen": "yes", "rejected": "no"}]')

    def config(more="", change=lambda text: text):
        (tmp_path / "all.yaml").write_text(change(CONFIG.format(model=model_folder, more=more)))
        return "all.yaml"

    return config


@pytest.mark.parametrize("adapter", [{}, {"use_peft": True, "lora_r": 4}], ids=["full", "lora"])
def test_stages_equal_the_runs_done_by_hand(config, tmp_path, model_folder, adapter):
    more = "\n".join(f"{name}: {value}" for name, value in adapter.items())
    assert main(["train", "--config", config(more)]) == 0
    usual, run = {"precision": "fp32", "learning_rate": 0.01, **adapter}, model_folder
    online = {"reward_funcs": "scripted:varied", "max_completion_length": 3}
    for name, own in zip(
        NAMES,
        [
            {"dataset": "answers.json", "max_steps": 2},
            {"dataset": "pairs.json", "max_steps": 3, "beta": 0.5},
            {"dataset": "answers.json", "max_steps": 2, **online},
        ],
        strict=True,
    ):
        run = gw.train(name[2:], model=run, output_dir=name, **usual, **own)
        resuming.assert_identical(tmp_path / "out" / name, tmp_path / name)
    resuming.assert_identical(tmp_path / "out", tmp_path / name)
    exported = transformers.AutoModelForCausalLM.from_pretrained(gw.export("out", to="merged"))
    tiny.close(tiny.logits(exported, [9, 10]), tiny.logits(run.model, [9, 10]), 1e-4)


def test_a_restart_skips_what_has_finished_and_resumes_the_rest(config, tmp_path):
    unbroken, steps = gw.train(config=config(), output_dir="unbroken"), []

    def note(event):
        steps.append((event.output_dir.name, event.step))

    with pytest.raises(SystemExit):
        gw.train(config=config(), callbacks=lambda e: e.total_steps == 3 and signal_at(2)(e))
    run = gw.train(config=config(), callbacks=note)
    gw.train(config=config(), callbacks=note)
    assert steps == [("2-dpo", 3), ("3-grpo", 1), ("3-grpo", 2)]
    resuming.assert_identical(run.output_dir, unbroken.output_dir)
    assert torch.equal(tiny.weights(run.model), tiny.weights(unbroken.model))
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "finished"


def test_a_stage_can_be_added_but_none_changed_or_pulled_from_under_another(config, tmp_path):
    gw.train(config=config(change=lambda text: text.partition("  - algorithm: grpo")[0]))
    with pytest.raises(gw.OptionError, match=r"Stage 2: .*beta was 0\.5 and is 0\.7"):
        gw.train(config=config(change=lambda text: text.replace("0.5", "0.7")))
    assert "reward" in gw.train(config=config()).metrics[0]
    shutil.rmtree(tmp_path / "out/2-dpo")
    with pytest.raises(gw.OptionError, match="3-grpo started from a stage that is no longer"):
        gw.train(config=config())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("beta:", "betta:", 'Stage 2: Unknown option "betta"'),
        ("pairs.json", "answers.json", "Stage 2: answers.json"),
        ("scripted:varied", "scripted:missing", "Stage 3: scripted defines no"),
        ("beta: 0.5", "output_dir: x", "Stage 2: output_dir cannot be set per stage"),
        ("beta: 0.5", "strategy: fsdp", "Stage 2: strategy would have no effect"),
        ("- algorithm: dpo", "- name: dpo", "Stage 2: it names no algorithm"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first(config, tmp_path, old, new, message):
    with pytest.raises(gw.GraftworkError, match=message):
        gw.train(config=config(change=lambda text: text.replace(old, new)))
    assert not (tmp_path / "out").exists()


def test_the_folder_may_move(config, tmp_path):
    first = gw.train(config=config()).metrics
    assert gw.train(config=config(), output_dir=(tmp_path / "out").rename("moved")).metrics == first


def test_an_export_has_the_precision_of_the_last_stage(config, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork.model.hardware.has_bf16", lambda device: True)
    file = config(change=lambda text: text + "    precision: bf16\n")
    assert main(["train", "--config", file]) == 0
    weights = resuming.weights(gw.export("out", tmp_path / "export"))
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}


def test_flags_beat_every_stage(config, tmp_path):
    assert main(["train", "--config", config(), "--max_steps", "1"]) == 0
    assert [len(resuming.lines(tmp_path / "out" / name)) for name in NAMES] == [1, 1, 1]


def test_stages_and_single_runs_keep_out_of_each_others_folders(config, model_folder):
    single = {"model": model_folder, "dataset": "answers.json", "resume": True}
    gw.train("sft", output_dir="single", **single)
    gw.train(config=config())
    with pytest.raises(gw.OptionError, match="it has run sft"):
        gw.train(config=config(), output_dir="single")
    with pytest.raises(gw.OptionError, match="a run of stages"):
        gw.train("sft", output_dir="out", **single)
