"""Rows with images, and runs on them and on long prompts to compare between one process and two.

One launch of this file does them all: `seeing_runs.py FOLDER STRATEGY`.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import spread
import tiny
import torch
from resuming import signal_at
from towers import picture, save_seeing

from graftwork.model import cpu_linear, hardware, prefixes


def said(text):
    return [{"role": "assistant", "content": text}]


def row(words, images, answer="yes"):
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": words}]
    prompt = [{"role": "user", "content": parts}]
    return {"prompt": prompt, "completion": said(answer), "images": images}


ROWS = [
    row("What?", [picture(0)]),
    row("What?", [picture(1)], "a cat"),
    row("No picture", [], "no"),
    row("Alike?", [picture(2, 16, 32), picture(0)], "not at all"),
]
ASKED = [{"prompt": row["prompt"], "images": row["images"]} for row in ROWS]
PAIRS = [
    {**a, "chosen": r["completion"], "rejected": said("go")}
    for a, r in zip(ASKED, ROWS, strict=True)
]
LABELLED = [{**row, "label": n % 2 == 0} for n, row in enumerate(ROWS)]
STEPS = [{**row, "completions": ["a", "b"], "labels": [True, False]} for row in ASKED]


def inputs_for(processor, messages, images, **switches):
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **switches)
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


@torch.no_grad()
def logprobs(model, processor, row):
    """Of a row's answer, by transformers' own model and processor."""
    inputs = inputs_for(processor, row["prompt"] + row["completion"], row["images"])
    size = len(processor.tokenizer.encode(row["completion"][0]["content"])) + 1
    logits = model(**inputs, use_cache=False).logits[0, -size - 2 : -2]  # a line break ends it
    return logits.log_softmax(-1)[range(size), inputs["input_ids"][0, -size - 1 : -1]]


# In steps of two rows, each process gets one: first an image and text, then only text.
MIXED = [PAIRS[3], PAIRS[2], PAIRS[2], {**PAIRS[2], "rejected": said("stop")}]
SEEING = {"model": "qwen3_vl", "batch_size": 2}
ONLINE = {**spread.ONLINE, "max_completion_length": 3}
TOWERS, LORA = {"train_towers": True}, {"use_peft": True}
ONE_SIDED = {
    "frozen": ("dpo", MIXED, SEEING),
    "trained": ("dpo", MIXED, SEEING | TOWERS),
    "adapted": ("dpo", MIXED, SEEING | TOWERS | LORA),
    "an idle process": ("sft", ROWS, {**TOWERS, "model": "gemma3", "batch_size": 1}),
    "sampling, frozen": ("grpo", ASKED[1:], SEEING | ONLINE),
    "sampling, trained": ("grpo", ASKED[1:], SEEING | ONLINE | TOWERS),
    "a value model": (
        "ppo",
        ASKED[1:],
        SEEING | LORA | {"reward_funcs": spread.varied, "max_completion_length": 3},
    ),
}
# A pass holds one completion, so a group takes four. With three groups, the processes differ.
LONG = {**ONLINE, "num_generations": 4, "microbatch_tokens": 1}
TEXTS = [{"prompt_ids": [9, 10, 11 + n] * (90 + n)} for n in range(3)]
PICTURED = [row("Look. " * 45, images) for images in ([picture(0)], [])]
SAVING = {"gradient_checkpointing": True}
PREFIXED = {
    "prefix": ("grpo", TEXTS, LONG),
    "prefix, adapted": ("grpo", TEXTS[:2], LONG | LORA | SAVING),
    "prefix, an image": ("grpo", PICTURED, LONG | SEEING | LORA),
    "prefix, a trained tower": ("grpo", PICTURED, LONG | SEEING | TOWERS | SAVING),
}
CASES = ONE_SIDED | PREFIXED
IN_BF16 = "grpo", PICTURED, LONG | SEEING | TOWERS | {"precision": "bf16", "save_dtype": "fp32"}
RESUMED = (
    "grpo",
    ASKED[1:],
    SEEING
    | ONLINE
    | TOWERS
    | {"num_iterations": 2, "optim": "adamw_torch_fused", "learning_rate": 1e-3},
)


def save_models(folder):
    tiny.model().save_pretrained(folder / "llama")
    tiny.tokenizer().save_pretrained(folder / "llama")
    for family in ("qwen3_vl", "gemma3"):
        save_seeing(family, folder / family)


def train(folder, output, case, **more):
    return spread.train(folder, output, case, max_steps=2, **more)


def main(folder, strategy):
    cpu_linear.MIN_ELEMENTS = 0
    hardware.has_bf16 = lambda device: True
    continued, layout = set(), prefixes.Prefix.layout

    def watched(self, tree, device):
        if not isinstance(found := layout(self, tree, device), prefixes.PrefixLayout):
            continued.add(name)
        return found

    prefixes.Prefix.layout = watched
    for name, case in (CASES | ({} if strategy == "deepspeed" else {"bf16": IN_BF16})).items():
        train(folder, f"{strategy}/{name}", case, strategy=strategy)
    for output, stop in (("unbroken", None), ("broken", 1), ("broken", None)):
        with contextlib.suppress(SystemExit):
            more = {"strategy": strategy, "resume": True, "callbacks": [signal_at(stop)]}
            train(folder, f"{strategy}/{output}", RESUMED, **more)
    (folder / strategy / f"continued {os.environ['RANK']}").write_text(json.dumps([*continued]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
