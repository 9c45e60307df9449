"""What the engine computes, and what it does not."""

import copy
import json

import pytest
import tiny
import torch
from scripted import Scripted
from torch.utils._python_dispatch import TorchDispatchMode

import graftwork as gw
from graftwork.model import hardware, scorer


def calls_of(module):
    """The number of tokens in each call of a module, once the run's own checks are over."""
    sizes = []

    class Start:
        @gw.hookimpl
        def graftwork_setup(self):
            module.register_forward_hook(lambda _, inputs, out: sizes.append(out[..., 0].numel()))

    return sizes, Start()


def test_a_shared_prompt_is_computed_once_and_the_head_only_at_trained_tokens(train):
    model, prompt = tiny.model(), list(range(10, 60))
    embedded, first = calls_of(model.model.embed_tokens)
    projected, second = calls_of(model.lm_head)
    first.__name__ = "first"
    rows = [tiny.row(prompt, [100 + i, 7, 2]) for i in range(8)]
    run = train("sft", rows, model=model, plugins=[first, second])
    assert embedded == [50 + 8 * 2]
    assert projected == [8 * 3]
    assert run.metrics[0]["num_tokens"] == 8 * 53


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_one_long_row_never_takes_a_microbatch_past_the_budget(family, gradient):
    rows = [tiny.row([10 + i], [7] * 9) for i in range(99)]
    rows.insert(50, tiny.row([9], [8] * 499))
    model = tiny.model(family)
    sizes, watch = calls_of(model.get_input_embeddings())
    _, ours = gradient("sft", rows, model, batch_size=100, microbatch_tokens=512, plugins=[watch])
    _, whole = gradient("sft", rows, tiny.model(family), batch_size=100, microbatch_tokens=9999)
    assert 499 <= max(sizes) <= 512
    tiny.close(ours, whole)


def test_a_group_without_signal_is_not_run_but_still_counts(gradient):
    flat = {"prompt_ids": [9, 9], "script": [([20, 2], 1.0), ([21, 22, 23, 2], 1.0)]}
    live = {"prompt_ids": [8, 8], "script": [([30, 2], 1.0), ([31, 32, 33, 2], 0.0)]}
    model = tiny.model()
    sizes, watch = calls_of(model.model.embed_tokens)
    _, both = gradient("grpo", [flat, live], model, rollout=Scripted(), plugins=[watch])
    _, alone = gradient("grpo", [live], rollout=Scripted())
    assert sizes == [2 + 1 + 3]
    tiny.close(both, alone / 2)


def test_the_old_policy_is_scored_only_off_policy_and_only_where_the_loss_reads_it(train):
    rows = [
        {"prompt_ids": [9 + i], "script": [([20, 2], 1.0), ([21, 2], r)]}
        for i, r in enumerate((1.0, 0.0))
    ]
    for iterations, passes in ((1, 2), (2, 3)):
        model = tiny.model()
        sizes, watch = calls_of(model.model.embed_tokens)
        train(
            "grpo",
            rows,
            model=model,
            rollout=Scripted(),
            plugins=[watch],
            max_steps=2,
            num_iterations=iterations,
        )
        assert sizes == [3] * passes


def test_reuse_trains_every_batch_equally_often(train):
    rows = [{"prompt_ids": [9] * n, "script": [([20], 1.0), ([21], 0.0)]} for n in (1, 2, 3)]
    options = {"batch_size": 1, "steps_per_generation": 2, "num_iterations": 2}
    run = train("grpo", rows, rollout=Scripted(), num_train_epochs=1, **options)
    assert [line["num_tokens"] for line in run.metrics] == [4, 10, 14, 20, 28, 36]


def test_skipping_a_whole_step_equals_a_gradient_of_zero(train):
    class Everything:
        @gw.hookimpl
        def graftwork_loss(self, scores):
            return gw.Loss({"nothing": gw.per_token(0 * scores["policy"].logprobs)})

    rows = [{"prompt_ids": [9], "script": [([20], 1.0), ([21], r)]} for r in (1.0, 0.0, 1.0)]
    options = {"rollout": Scripted(), "batch_size": 1, "max_steps": 3, "learning_rate": 0.01}
    skipped = train("grpo", rows, **options)
    computed = train("grpo", rows, plugins=[Everything()], **options)
    start = tiny.weights(tiny.model())
    tiny.close(tiny.weights(skipped.model) - start, tiny.weights(computed.model) - start)


class Largest(TorchDispatchMode):
    """The most rows in any tensor that is as wide as the vocabulary."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (tiny.VOCABULARY,):
            self.rows = max(self.rows, result.numel() // tiny.VOCABULARY)
        return result


@pytest.mark.parametrize("chunks", [1, 3])
def test_logits_for_a_whole_batch_never_exist_and_few_are_kept(train, monkeypatch, chunks):
    monkeypatch.setattr(scorer, "KEPT", chunks * scorer.CHUNK * tiny.VOCABULARY * 2)
    rows = [
        {"prompt_ids": [9], "chosen_ids": [10 + i] * 120, "rejected_ids": [40 + i] * 120}
        for i in range(8)
    ]
    kept = []

    def keep(tensor):
        if tensor.shape[-1:] == (tiny.VOCABULARY,) and len(tensor) != 32:  # not the head's weight
            kept.append(len(tensor))
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        train("dpo", rows, eval_dataset=rows, microbatch_tokens=2048)
    assert 0 < largest.rows <= scorer.CHUNK < 8 * 240 / 4
    assert chunks - 1 < sum(kept) / scorer.CHUNK <= chunks


def test_a_score_does_not_depend_on_its_neighbours_or_on_eos_inside_the_text(train):
    model, found = tiny.model("gpt2"), []  # absolute positions
    short = gw.Sequence([9, tiny.EOS, 11, tiny.PAD, 12], [0, 0, 1, 1, 1])
    long = gw.Sequence([8] * 40, [0] + [1] * 39)
    expected = tiny.logprobs(model, short.ids[:2], short.ids[2:])

    class Scoring:
        @gw.hookimpl
        def graftwork_setup(self, score):
            found.extend([score([short]).logprobs, score([long, short]).logprobs[39:]])

    train("sft", [tiny.row([9], [2])], model=model, plugins=[Scoring()])
    tiny.close(found[0], expected)
    tiny.close(found[1], expected)


def test_small_updates_survive_mixed_precision(train, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    model = tiny.model(num_hidden_layers=1, hidden_size=8).bfloat16().requires_grad_(False)
    weight = model.model.norm.weight.requires_grad_()
    weight.register_hook(torch.ones_like)  # a steady push, so each AdamW step is 1e-5
    dtypes = set()
    model.lm_head.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    run = train(
        "sft",
        [tiny.row([9], [2])],
        model=model,
        precision="auto",
        max_steps=1000,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
    )
    assert torch.bfloat16 in dtypes
    assert run.model.model.norm.weight.tolist() == pytest.approx([0.99] * 8, abs=1e-4)


def test_bf16_is_used_only_where_the_hardware_has_it(train, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    run = train("sft", [tiny.row([9], [2])], precision="auto")
    assert json.loads((run.output_dir / "run.json").read_text())["precision"] == "fp32"
    with pytest.raises(gw.OptionError, match="no bf16 instructions"):
        train("sft", [tiny.row([9], [2])], precision="bf16")


def test_adamw_its_schedule_and_clipping_equal_a_plain_loop(train):
    rows = [([9, 10], [20, 21, 2]), ([9, 11], [22, 2]), ([12], [23, 24, 25, 2])]
    model = tiny.model()
    plain, start = copy.deepcopy(model), tiny.weights(model)
    groups = [
        {"params": [p for p in plain.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimiser, norms = torch.optim.AdamW(groups, eps=1e-4), []
    rates = [0.0, 0.01, 0.01 * 2 / 3, 0.01 / 3]
    for rate, batch in zip(rates, [rows[:2], rows[2:]] * 2, strict=True):
        tiny.backward(plain, -torch.cat([tiny.logprobs(plain, *row) for row in batch]).mean())
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0))
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()

    options = {"learning_rate": 0.01, "warmup_steps": 1, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    dataset = [tiny.row(*row) for row in rows]
    run = train("sft", dataset, model=model, batch_size=2, num_train_epochs=2, **options)
    assert [line["learning_rate"] for line in run.metrics] == pytest.approx(rates)
    tiny.close([line["grad_norm"] for line in run.metrics], norms)
    tiny.close(tiny.weights(run.model) - start, tiny.weights(plain) - start)
