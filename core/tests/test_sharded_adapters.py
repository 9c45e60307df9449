"""Experts, token rows and towers in two processes against one. `python FILE FOLDER` is a rank."""

import os
import subprocess
import sys
from pathlib import Path

import families
import pytest
import resuming
import tiny
import torch
import towers
from scripted import varied

import graftwork as gw

PAIRS = [{"prompt": f"q{i}", "chosen": "yes<up>" * (i + 1), "rejected": "no"} for i in range(4)]
LORA = {"use_peft": True, "add_tokens": ["<up>"]}
ONLINE = {"reward_funcs": varied, "num_generations": 3, "max_completion_length": 4}
CASES = {
    "experts": ("dpo", "gpt_oss", LORA),
    "experts, recomputed": ("sft", "gpt_oss", {**LORA, "gradient_checkpointing": True}),
    "experts, sampling": (
        "grpo",
        "gpt_oss",
        {**LORA, **ONLINE, "lora_target_modules": "all-linear"},
    ),
    "tied rows and a tower": ("dpo", "gemma4", LORA),
    "all but the tower": ("sft", "qwen3_5", {}),
}
STRATEGIES = ("ddp", "fsdp")


def train(folder, case, output, **more):
    algorithm, model, options = CASES[case]
    usual = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "precision": "fp32"}
    paths = {"model": folder / model, "output_dir": folder / output / case}
    gw.train(algorithm, dataset=PAIRS, save_steps=1, **usual, **paths, **options, **more)
    return paths["output_dir"]


@pytest.mark.apart
def test_two_processes_train_what_one_does(tmp_path):
    models = {name: towers.make(name) for name in ("gemma4", "qwen3_5")}
    for name, model in {**models, "gpt_oss": families.make("gpt_oss")}.items():
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    environment = {"PYTHONPATH": str(Path(tiny.__file__).parent), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, *meeting, __file__, str(tmp_path)]
    subprocess.run(command, env=os.environ | environment, check=True)
    for case in CASES:
        expected = resuming.weights(train(tmp_path, case, "alone"))
        for strategy in STRATEGIES:
            ours = resuming.weights(tmp_path / strategy / case)
            torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    for strategy in STRATEGIES:
        for case in CASES:
            train(Path(sys.argv[1]), case, strategy, strategy=strategy)
