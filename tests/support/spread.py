"""Runs to compare between one process and several. Starting processes is slow, so one launch of
this file does them all: `spread.py FOLDER STRATEGY`."""

import contextlib
import json
import os
import random
import sys
import threading
from pathlib import Path

import overheads
import tiny
import torch
from resuming import signal_at
from scripted import Scripted, varied

import graftwork as gw
from graftwork.model import cpu_linear, hardware

UNEVEN = [tiny.row([9], [20]), tiny.row([8, 7], [21] * 9)]
ROWS = [tiny.row([9, 10 + i], [20 + i] * (1 + 7 * i % 13)) for i in range(7)]
PAIRS = [{"prompt": f"q{i}", "chosen": "yes" * (i + 1), "rejected": "no"} for i in range(5)]
PROMPTS = [{"prompt_ids": [9, 10], "n": 0}, {"prompt_ids": [9, 10], "n": 1}, {"prompt_ids": [8]}]
ONLINE = {"reward_funcs": varied, "num_generations": 3, "max_completion_length": 6, "beta": 0.1}


class Critic:
    """A second trained model, which odd steps leave out; scores in hooks; and state."""

    algorithm = gw.Algorithm(
        rows=gw.supervised_rows, models={"value": gw.Model(trained=True, num_labels=1)}
    )

    @gw.hookimpl
    def graftwork_collate(self, rows, score):
        examples = [
            gw.Example([s.with_extras(old=score([s], "value").values) for s in row.sequences])
            for row in rows
        ]
        random.shuffle(examples)
        # Its one long sequence is a micro-batch in which no token is trained.
        return [*examples, gw.Example([gw.Sequence([5] * 40, [False] * 40)])]

    @gw.hookimpl
    def graftwork_before_step(self, batch, score, state):
        weights = torch.arange(len(batch.ids)) / len(batch.ids) ** 2
        state["mean"] = state.get("mean", 0) + score(batch.sequences).logprobs.cpu() @ weights

    @gw.hookimpl
    def graftwork_loss(self, batch, scores, state, step):
        total = batch.sum_examples(scores["policy"].logprobs) / state["mean"].item()
        terms = {"policy": gw.per_example(total)}
        if step.number % 2 == 0:
            terms["value"] = gw.per_token((scores["value"].values - batch.extras["old"] - 1) ** 2)
        return gw.Loss(terms, metrics={"old": batch.extras["old"]})


class Choosy:
    """Tasks that fail, groups that are left out, and an `info` that cannot be sent."""

    @gw.hookimpl
    async def graftwork_rollout(self, task, policy, step):
        if task.number % 4 == 1:
            raise gw.DropRow("out of order")
        step.log("number", task.number)
        turns = [await policy.branch(n).sample(task.prompt_ids) for n in range(3)]
        return [gw.Rollout([turn], "", info={"live": threading.Lock()}) for turn in turns]

    @gw.hookimpl
    def graftwork_operate(self, groups):
        return [group for group in groups if random.random() < 0.6]


class Cramped:
    """In the last process, memory runs out whenever a pass has more than two examples."""

    algorithm = gw.Algorithm(rows=gw.supervised_rows)

    @gw.hookimpl
    def graftwork_loss(self, batch, scores):
        logprobs = scores["policy"].logprobs
        if os.environ.get("RANK") == "1" and logprobs.grad_fn and len(batch.examples) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return gw.Loss({"nll": gw.per_token(-logprobs)})


class Hinted:
    """The policy teaches itself from another context, and its embeddings have noise."""

    algorithm = gw.Algorithm(rows=gw.supervised_rows)

    @gw.hookimpl
    def graftwork_collate(self, rows):
        return [gw.Example(s.with_context("hint", s.ids) for s in row.sequences) for row in rows]

    @gw.hookimpl
    def graftwork_embed(self, embeddings, generator):
        return embeddings + torch.empty_like(embeddings).uniform_(-0.1, 0.1, generator=generator)

    @gw.hookimpl
    def graftwork_loss(self, scores):
        def gap(ours, theirs):
            return (ours - theirs.detach()).square().mean(-1)

        return gw.Loss({"gap": gw.per_token(scores.map_logits(gap, "policy", ("policy", "hint")))})


def distinct(completion_ids, log_metric):
    """Logs a number that two groups would share if their processes shared a seed."""
    log_metric(f"first/{sum(map(sum, completion_ids[:3]))}", 1)
    return varied(completion_ids)


def one_sided(trainer_state, completions):
    if os.environ.get("RANK") == "1":
        raise ValueError("only here")
    return [0.0] * len(completions)


QLORA = {"model": "wide", "use_peft": True, "load_in_4bit": True}
FOLLOWING = {"sync_ref_model": True, "ref_model_sync_steps": 1}
BEST = {"eval_dataset": ROWS, "eval_steps": 1, "load_best_model_at_end": True}
WITHOUT_DEEPSPEED = "qlora", "qlora, sampling", "bf16", "bf16, tied", "fp16", "fp16, sampling"
IN_16_BITS = {
    "bf16": ("dpo", PAIRS, {"model": "bf16", "precision": "bf16", "save_dtype": "fp32"}),
    "bf16, tied": ("dpo", PAIRS, {"model": "tied", "precision": "bf16", "save_dtype": "fp32"}),
    "fp16": ("dpo", PAIRS, {"model": "mixtral", "precision": "fp16", "use_peft": True}),
    "fp16, sampling": ("grpo", PROMPTS, {**ONLINE, "precision": "fp16", "save_dtype": "fp32"}),
}
CASES = {
    "one token against nine": ("sft", UNEVEN, {}),
    "an idle process": ("sft", UNEVEN, {"batch_size": 1}),
    "unequal micro-batch counts": ("sft", ROWS, {"microbatch_tokens": 12, "eval_dataset": ROWS}),
    "sft, generating": (
        "sft",
        ROWS,
        {"eval_dataset": ROWS[:3], "eval_on_start": True, "reward_funcs": varied}
        | {"num_generations": 2, "max_completion_length": 3},
    ),
    "dpo": ("dpo", PAIRS, {"batch_size": 3, "gradient_checkpointing": True, "max_grad_norm": 0.1}),
    "lora": ("dpo", PAIRS, {"use_peft": True, "use_dora": True, "eval_dataset": PAIRS[:1]}),
    "a reference that follows": ("dpo", PAIRS, FOLLOWING),
    "new tokens": ("sft", PAIRS, {"use_peft": True, "chat": True, "chat_template_path": "donor"}),
    "lora dropout": ("sft", ROWS, {"use_peft": True, "lora_dropout": 0.5}),
    "qlora": ("dpo", PAIRS, QLORA),
    "qlora, sampling": ("grpo", PROMPTS, {**ONLINE, **QLORA, "use_bnb_nested_quant": True}),
    "a bf16 base": ("dpo", PAIRS, {"model": "bf16", "use_peft": True, "mlp_tile_tokens": 4}),
    "a bf16 reference": ("dpo", PAIRS, {"model": "bf16", "activation_offloading": True}),
    "an adapter's reference that follows": ("dpo", PAIRS, {**FOLLOWING, "use_peft": True}),
    "the best checkpoint": ("sft", ROWS, {**BEST, "greater_is_better": True}),
    "a context and noise": (Hinted(), ROWS, {"batch_size": 3, "microbatch_tokens": 20}),
    "tied weights": ("sft", ROWS, {"model": "tied"}),
    "a tied reference": ("dpo", PAIRS, {"model": "tied"}),
    "a tied base": ("dpo", PAIRS, {"model": "tied", "use_peft": True}),
    "plain rows": ("dpo", PAIRS, {"model": "bloom"}),
    "experts": ("sft", ROWS, {"model": "mixtral", "router_aux_loss_coef": 0.1}),
    "grpo": ("grpo", PROMPTS, {**ONLINE, "eval_dataset": PROMPTS[:1], "eval_steps": 1}),
    "grpo, reused": ("grpo", PROMPTS, {**ONLINE, "num_iterations": 2, "use_peft": True}),
    "grpo, no signal": (
        "grpo",
        [{"prompt_ids": [9], "script": [([20], 1), ([21, 22], n)]} for n in (0, 1, 0)],
        {"rollout": Scripted(), "batch_size": 1},
    ),
    "refills": ("grpo", PROMPTS, {**ONLINE, "rollout": Choosy(), "batch_size": 3}),
    "out of memory": (Cramped(), ROWS, {}),
    "critic": (Critic(), ROWS, {"batch_size": 3}),
}
RESUMED = {
    "sft": ("sft", ROWS, {"batch_size": 3, "weight_decay": 0.1}),
    "grpo": ("grpo", PROMPTS, {**ONLINE, "num_iterations": 3, "use_peft": True}),
}
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "wide": {"hidden_size": 64, "intermediate_size": 128},
    "bloom": {"family": "bloom"},
    "mixtral": {"family": "mixtral"},
}


def save_models(folder):
    for name, changes in MODELS.items():
        tiny.model(**changes).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    tiny.model().bfloat16().save_pretrained(folder / "bf16")
    tiny.tokenizer().save_pretrained(folder / "bf16")
    donor = tiny.tokenizer(tiny.CHATML.replace("start|", "open|").replace("end|", "close|"))
    donor.add_special_tokens({"eos_token": "<|close|>", "extra_special_tokens": ["<|open|>"]})
    donor.save_pretrained(folder / "donor")


def train(folder, output, case, **more):
    """Under SGD, the change of the weights is the gradient."""
    algorithm, dataset, options = case
    usual = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 3}
    options = {**usual, "precision": "fp32", "shuffle": False, "model": "llama", **options, **more}
    options |= {n: folder / options[n] for n in ("model", "chat_template_path") if n in options}
    return gw.train(algorithm, dataset=dataset, output_dir=folder / output, **options)


def train_resumable(folder, output, name, *, stop=None, **more):
    options = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "adam_epsilon": 1e-3}
    options |= {"max_steps": 5, "resume": True, "callbacks": [signal_at(stop)], **more}
    with contextlib.suppress(SystemExit):
        train(folder, output, RESUMED[name], **options)


def main(folder, strategy):
    overheads.cut()
    cpu_linear.MIN_ELEMENTS = 0  # so that tiny layers run as real ones do
    hardware.has_bf16 = lambda device: True
    for name, case in (CASES | IN_16_BITS).items():
        if name in WITHOUT_DEEPSPEED and strategy == "deepspeed":
            continue
        train(folder, f"{strategy}/{name}", case, strategy=strategy)
    for name in RESUMED:
        train_resumable(folder, f"{strategy}/unbroken {name}", name, strategy=strategy)
        for output in ("broken", "handed on"):
            train_resumable(folder, f"{strategy}/{output} {name}", name, stop=2, strategy=strategy)
        for output in ("broken", "taken over"):
            train_resumable(folder, f"{strategy}/{output} {name}", name, strategy=strategy)
    case = "grpo", PROMPTS[:2], {**ONLINE, "reward_funcs": distinct}
    train(folder, f"{strategy}/seeds", case, strategy=strategy, max_steps=1)
    try:
        train(folder, f"{strategy}/failure", case, strategy=strategy, reward_funcs=one_sided)
    except gw.PluginError as error:
        (folder / strategy / f"error {os.environ['RANK']}").write_text(json.dumps(str(error)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
