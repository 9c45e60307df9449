"""Law A: the gradient is the same however a step is split. Law B: step 0 is exactly neutral."""

import copy
import math

import peft
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted, Watcher, varied

from graftwork.model import hardware

tokens = st.lists(st.integers(5, 8), min_size=1, max_size=12)  # few, so that prefixes are shared
tasks = st.lists(
    st.tuples(tokens, st.lists(tokens, min_size=2, max_size=3, unique_by=tuple)),
    min_size=1,
    max_size=4,
)
CASES = {
    "sft": ("sft", {}),
    "dft": ("sft", {"loss_type": "dft"}),
    "dpo": ("dpo", {"beta": 0.5}),
    "dapo": ("grpo", {}),
    "grpo": ("grpo", {"loss_type": "grpo", "beta": 0.5}),
    "dr_grpo": ("grpo", {"loss_type": "dr_grpo", "max_completion_length": 12, "num_iterations": 2}),
}


def dataset(algorithm, tasks):
    if algorithm == "sft":
        return [tiny.row(prompt, answers[0]) for prompt, answers in tasks]
    if algorithm == "dpo":
        return [{"prompt_ids": p, "chosen_ids": a[0], "rejected_ids": a[1]} for p, a in tasks]
    return [
        {"prompt_ids": p, "script": [(a, n % 2) for n, a in enumerate(own)]} for p, own in tasks
    ]


def both_ways(gradient, case, tasks, budget, **more):
    algorithm, options = CASES[case]
    options = {**options, **more, **({"rollout": Scripted()} if algorithm == "grpo" else {})}
    # Two steps, so that the second meets a policy that differs from its reference.
    options |= {"max_steps": 2, "learning_rate": 0.02}
    rows = dataset(algorithm, tasks)
    line, whole = gradient(algorithm, rows, **options)
    other, split = gradient(algorithm, rows, microbatch_tokens=budget, **options)
    assert whole.any()
    torch.testing.assert_close(split, whole, atol=0.02 * 2e-5, rtol=1e-4)
    del line["step_time"], other["step_time"]
    assert other == pytest.approx(line, abs=2e-5, rel=2e-5)


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=12)
@given(tasks=tasks, budget=st.integers(1, 60))
def test_gradient_and_metrics_do_not_depend_on_the_microbatch_budget(gradient, case, tasks, budget):
    both_ways(gradient, case, tasks, budget)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("budget", [1, 36])
def test_very_unequal_answers_and_a_short_last_batch(gradient, case, budget):
    lengths = [1, 9, 2, 30, 3, 20]
    tasks = [([10 + i], [[20] * n, [21, 22]]) for i, n in enumerate(lengths)]
    both_ways(gradient, case, tasks, budget, batch_size=4)


def with_dropout():
    return tiny.model("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5).train()


def with_trained_adapter():
    config = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, task_type="CAUSAL_LM")
    return peft.get_peft_model(tiny.model(), config)


MODELS = [
    with_dropout,
    lambda: tiny.model(
        "opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.5, attention_dropout=0.5
    ).train(),
    lambda: tiny.model("bloom", hidden_dropout=0.5, attention_dropout=0.5).train(),
    with_trained_adapter,
]
setups = st.fixed_dictionaries(
    {
        "model": st.sampled_from(MODELS).map(lambda make: make()),
        "microbatch_tokens": st.integers(1, 60),
        "gradient_checkpointing": st.booleans(),
        "precision": st.sampled_from(["fp32", "bf16"]),
    }
)


@given(tasks=tasks, setup=setups)
def test_dpo_starts_at_ln_2(train, monkeypatch, tasks, setup):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    line = train("dpo", dataset("dpo", tasks), **copy.deepcopy(setup)).metrics[0]
    assert line["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert line["rewards/chosen"] == pytest.approx(0, abs=1e-6)


@given(prompt=tokens, setup=setups, temperature=st.floats(0.3, 2), iterations=st.integers(1, 2))
def test_grpo_starts_at_ratio_1_and_kl_0(
    train, monkeypatch, prompt, setup, temperature, iterations
):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    watcher = Watcher()
    run = train(
        "grpo",
        [{"prompt_ids": prompt}],
        reward_funcs=varied,
        beta=0.1,
        temperature=temperature,
        num_iterations=iterations,
        num_generations=3,
        max_completion_length=5,
        plugins=[watcher],
        **copy.deepcopy(setup),
    )
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert watcher.calls
    for _, logprobs, old in watcher.calls:
        torch.testing.assert_close(logprobs, old, atol=1e-5, rtol=0)


def test_dropout_stays_in_the_saved_config(train):
    run = train("dpo", dataset("dpo", [([9], [[5], [6]])]), model=with_dropout())
    assert '"attn_pdrop": 0.5' in (run.output_dir / "config.json").read_text()
