import math

import pytest
import tiny
import torch
from scripted import varied

import graftwork as gw

ANSWERS = [[20], [21, 22, 23, 24], [25, 26]]


def evaluate(algorithm, rows, **options):
    usual = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "precision": "fp32"}
    return gw.evaluate(algorithm, dataset=rows, batch_size=2, **{**usual, **options})


def test_the_loss_is_the_mean_over_all_tokens_and_no_weight_moves():
    model = tiny.model()
    found = evaluate("sft", [tiny.row([9], answer) for answer in ANSWERS], model=model)
    expected = -torch.cat([tiny.logprobs(tiny.model(), [9], answer) for answer in ANSWERS]).mean()
    assert found["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert torch.equal(tiny.weights(model), tiny.weights(tiny.model()))


def test_a_trained_model_is_compared_with_ref_model(train):
    rows = [{"prompt_ids": [9], "chosen_ids": a, "rejected_ids": [30]} for a in ANSWERS]
    run = train("dpo", rows, eval_dataset=rows, learning_rate=0.01)
    assert evaluate("dpo", rows, model=run.model)["eval_loss"] == pytest.approx(math.log(2))
    found = evaluate("dpo", rows, model=run.model, ref_model=tiny.model())
    assert found["eval_loss"] == pytest.approx(run.metrics[-1]["eval_loss"], abs=1e-5)
    assert found["eval_loss"] < 0.68


def test_an_online_algorithm_gives_the_reward_that_a_run_would(train):
    rows, options = [{"prompt_ids": [9]}], {"reward_funcs": varied, "max_completion_length": 3}
    run = train("grpo", rows, eval_dataset=rows, learning_rate=0, **options)
    assert evaluate("grpo", rows, **options)["eval_reward"] == run.metrics[-1]["eval_reward"]


def test_options_for_a_run_are_refused(tmp_path):
    with pytest.raises(gw.OptionError, match="output_dir would have no effect"):
        evaluate("sft", [tiny.row([9], [5])], output_dir=tmp_path)
