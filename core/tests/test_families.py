"""Every way of running a model equals its own forward pass, one row at a time."""

import copy
import json

import peft
import pytest
import tiny
import torch
from families import FAMILIES, PLAIN, TREE, make
from scripted import Watcher, varied

import graftwork as gw
from graftwork.model import cpu_linear, prefixes, scorer, tree_attention
from graftwork.model.probe import prepare
from graftwork.sampling import kv_cache

# Shared stems, a repeated row, a second root, and lengths on both sides of every window above.
STEM = [9, 10, 11, 12, 13, 14]
ROWS = [
    (STEM, [20, 21, 22, 23, 24, 25, 26, 27, 28, 2]),
    (STEM, [20, 21, 30, 2]),
    (STEM, [20, 21, 30, 2]),
    (STEM, [40, 41, 42, 43, 44, 45, 2]),
    (STEM[:3], [50, 2]),
    ([60], [61, 62, 63, 64, 65, 66, 67, 68, 2]),
]
DATASET = [tiny.row(*row) for row in ROWS]


def plain_step(model):
    model = copy.deepcopy(model)
    loss = -torch.cat([tiny.logprobs(model, *row) for row in ROWS]).mean()
    return loss, tiny.backward(model, loss)


@pytest.mark.parametrize("small", [False, True], ids=["whole", "in pieces"])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradient_equal_the_plain_forward(name, small, gradient, monkeypatch, tmp_path):
    model = make(name)
    loss, expected = plain_step(model)
    if small:
        monkeypatch.setattr(tree_attention, "BLOCK", 3)
        monkeypatch.setattr(scorer, "CHUNK", 5)
        monkeypatch.setattr(scorer, "KEPT", 0)
        monkeypatch.setattr(cpu_linear, "MIN_ELEMENTS", 0)
        monkeypatch.setattr(prefixes, "LEAST_SAVED", 1)
    options = (
        {"gradient_checkpointing": True, "microbatch_tokens": 17, "shuffle": False} if small else {}
    )
    line, ours = gradient("sft", DATASET, model, output_dir=tmp_path / "out", **options)
    tiny.close(line["loss"], loss)
    tiny.close(ours, expected)
    notices = json.loads((tmp_path / "out/run.json").read_text())["notices"]
    assert any("without prefix sharing" in notice for notice in notices) == (name in PLAIN)


@pytest.mark.parametrize(
    ("name", "on_cpu"), [*((name, True) for name in FAMILIES), *((name, False) for name in TREE)]
)
def test_the_sampler_reports_the_plain_forward(name, on_cpu, train, monkeypatch):
    if on_cpu:
        monkeypatch.setattr(cpu_linear, "MIN_ELEMENTS", 0)
        monkeypatch.setattr(kv_cache, "PAGE", 4)
    else:
        monkeypatch.setattr(kv_cache, "uses_bag_attention", lambda device: False)
    model, watcher = make(name), Watcher()
    before = copy.deepcopy(model)
    # With longrope, a row's early tokens change once it passes the switch: keep to either side.
    prompts = [STEM[:2], STEM[:4], STEM * 3]
    run = train(
        "grpo",
        [{"prompt_ids": prompt} for prompt in prompts],
        model=model,
        reward_funcs=varied,
        num_generations=3,
        max_completion_length=7,
        temperature=0.7,
        sampler_rows=4,
        plugins=[watcher],
    )
    assert len(watcher.rollouts) == 9
    notices = json.loads((run.output_dir / "run.json").read_text())["notices"]
    ways = [
        notice.partition("own generate(), ")[2] for notice in notices if "own generate" in notice
    ]
    is_padded = name in ("bloom", "falcon/alibi", "llama4_text", "phi3/longrope")
    is_padded |= name == "falcon" and name in PLAIN
    assert ways == ["in padded batches."] * is_padded
    for (turn,) in (rollout.turns for rollout in watcher.rollouts):
        expected = tiny.logprobs(before, turn.context_ids, turn.sampled_ids, 0.7)
        tiny.close(turn.logprobs, expected, 3e-5)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2", "qwen3_next", "mamba2"])
def test_packed_rows_do_not_see_one_another(name):
    networks = {"policy": prepare(make(name))}
    score = scorer.Scorer(networks, precision="fp32", temperature=1).score
    b = gw.Sequence([9, 50, 51, 52], [0, 1, 1, 1])
    alone = score([b]).logprobs
    for a in ([9, 20, 21, 22], [9, 23, 24, 25], [8, 20, 21, 22]):
        together = score([gw.Sequence(a, [0, 1, 1, 1]), b]).logprobs
        tiny.close(together[3:], alone)
        tiny.close(together[:3], tiny.logprobs(networks["policy"].model, a[:1], a[1:]))


def test_the_attention_soft_cap_holds_where_transformers_would_leave_it_out(gradient):
    model = make("gemma2")
    loss, expected = plain_step(model)
    model.config._attn_implementation = "sdpa"
    line, ours = gradient("sft", DATASET, model)
    tiny.close(line["loss"], loss)
    tiny.close(ours, expected)


def test_state_that_the_config_does_not_declare_is_found_by_the_probe():
    model = tiny.model()
    # Far below any tolerance that a comparison of outputs could use.
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 1e-9 * out.cumsum(1))
    assert "would leak between" in prepare(model).why_no_tree


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(gw.ModelError, match="not causal"):
        prepare(tiny.model("bert"))


def test_an_adapter_on_the_head_is_part_of_the_loss(gradient):
    config = peft.LoraConfig(
        target_modules=["lm_head", "q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tiny.model(), config).eval()
    loss, expected = plain_step(model)
    line, ours = gradient("sft", DATASET, model)
    tiny.close(line["loss"], loss)
    tiny.close(ours, expected)


@pytest.mark.parametrize("budget", [1, 2048])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "qwen3_next"])
def test_the_router_loss_is_the_models_own(name, budget, gradient):
    model = tiny.model(name, **FAMILIES[name], output_router_logits=True, router_aux_loss_coef=0.5)
    plain = copy.deepcopy(model)
    balance = torch.stack([plain(torch.tensor([p + a])).aux_loss for p, a in ROWS]).mean()
    loss = -torch.cat([tiny.logprobs(plain, *row) for row in ROWS]).mean() + 0.5 * balance
    line, ours = gradient("sft", DATASET, model, microbatch_tokens=budget)
    tiny.close([line["loss"], line["aux_loss"]], torch.stack([loss, balance]))
    tiny.close(ours, tiny.backward(plain, loss))


def test_the_model_is_left_as_an_ordinary_model(train, monkeypatch):
    monkeypatch.setattr(cpu_linear, "MIN_ELEMENTS", 0)
    model = tiny.model()
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    train("sft", DATASET, model=model, gradient_checkpointing=True)
    assert {name: set(vars(module)) for name, module in model.named_modules()} == before
    assert model.config._attn_implementation == "sdpa"
