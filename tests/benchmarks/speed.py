"""Tokens a second and peak memory beside TRL, on the same GSM8K rows, each in a fresh process.

    python tests/benchmarks/speed.py FOLDER [sft] [dpo] [grpo]

FOLDER holds train.jsonl and model_solutions.jsonl (example_model_solutions.jsonl) from
github.com/openai/grade-school-math. Both trainers run in fp32 without checkpointing.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = {"sft": 8, "dpo": 4, "grpo": 2}
GENERATIONS, COMPLETION = 8, 128
TRAINERS = ["graftwork", "trl-1", "trl-2"]  # TRL with micro-batches of that many rows


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def rows(folder, work):
    def user(row):
        return [{"role": "user", "content": row["question"]}]

    def assistant(text):
        return [{"role": "assistant", "content": text}]

    if work == "sft":
        train = read(folder / "train.jsonl")
        return [{"prompt": user(row), "completion": assistant(row["answer"])} for row in train]
    if work == "grpo":
        return [{"prompt": user(row)} for row in read(folder / "train.jsonl")]
    return [
        {
            "prompt": user(row),
            "chosen": assistant(row["ground_truth"]),
            "rejected": assistant(row["6b_finetuning"]["solution"]),
        }
        for row in read(folder / "model_solutions.jsonl")
        if not row["6b_finetuning"]["is_correct"]
    ]


def variety(completions, **_):
    """Differs within every group, so that Graftwork skips no rollout."""
    texts = [completion[-1]["content"] for completion in completions]
    return [len(set(text.split())) + len(text) / 1000 for text in texts]


def run_graftwork(work, data, steps, output):
    import graftwork

    online = {
        "reward_funcs": [variety],
        "num_generations": GENERATIONS,
        "max_completion_length": COMPLETION,
    }
    run = graftwork.train(
        work,
        model=MODEL,
        dataset=data,
        output_dir=output,
        batch_size=BATCH[work],
        max_steps=steps,
        shuffle=False,
        precision="fp32",
        **(online if work == "grpo" else {}),
    )
    return [(line["step_time"], line["num_tokens"], line["loss"]) for line in run.metrics]


def run_trl(work, data, steps, output, micro):
    import datasets
    import torch
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    sequences = BATCH[work] * (GENERATIONS if work == "grpo" else 1)
    online = {
        "num_generations": GENERATIONS,
        "max_completion_length": COMPLETION,
        "shuffle_dataset": False,
    }
    config = getattr(trl, f"{work.upper()}Config")(
        output_dir=output,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=sequences // micro,
        max_steps=steps,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **(online if work == "grpo" else {"train_sampling_strategy": "sequential"}),
    )
    trainer = getattr(trl, f"{work.upper()}Trainer")(
        model=MODEL,
        args=config,
        train_dataset=datasets.Dataset.from_list(data),
        callbacks=[Clock()],
        **({"reward_funcs": [variety]} if work == "grpo" else {}),
    )
    trainer.train()
    return [
        (end - start, line["num_tokens"], line["loss"])
        for (start, end), line in zip(pairwise(ends), trainer.state.log_history, strict=False)
    ]


def measure(folder, work, trainer, steps):
    data = rows(folder, work)[: steps * BATCH[work]]
    with tempfile.TemporaryDirectory() as output:
        if trainer == "graftwork":
            lines = run_graftwork(work, data, steps, output)
        else:
            lines = run_trl(work, data, steps, output, int(trainer[-1]))
    seconds, tokens, losses = zip(*lines, strict=True)
    return {
        "tokens_per_second": round((tokens[-1] - tokens[0]) / sum(seconds[1:]), 1),  # 1 warms up
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
        "tokens": tokens[-1],
        "first_loss": round(losses[0], 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", nargs="*", default=list(BATCH))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trainers", nargs="+", default=TRAINERS, choices=TRAINERS)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(json.dumps(measure(args.folder, args.work[0], args.trainers[0], args.steps)))
        return
    for work in args.work:
        for trainer in args.trainers:
            command = [sys.executable, __file__, args.folder, work, f"--steps={args.steps}"]
            child = subprocess.run(
                [*command, "--here", "--trainers", trainer],
                env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
                capture_output=True,
                text=True,
            )
            if child.returncode:
                sys.exit(child.stderr)
            print(f"{work:<5}{trainer:<10}{child.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
