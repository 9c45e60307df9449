"""`sync` beside `async` with `max_staleness 2`, under a reward that waits half a second.

By default a tiny random model learns the parity task. Usage: overlap.py [STEPS [MODEL]]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
WAIT, BOUND = 0.5, 2


def parity(completion_ids, parity):
    time.sleep(WAIT)
    pairs = zip(completion_ids, parity, strict=True)
    return [statistics.fmean(token % 2 == wanted for token in ids) for ids, wanted in pairs]


def measure(folder, job, name, *flags):
    command = [sys.executable, "-m", "graftwork", "train", "grpo", "--config", job, *flags]
    start = time.perf_counter()
    subprocess.run([*command, "--output_dir", folder / name], check=True)
    whole = time.perf_counter() - start
    lines = [json.loads(line) for line in (folder / name / "metrics.jsonl").open()]
    rewards = [line["reward"] for line in lines]
    return {
        "whole command, s": whole,
        "step after the first, s": statistics.fmean(line["step_time"] for line in lines[1:]),
        "reward, first 5 steps": statistics.fmean(rewards[:5]),
        "reward, last 5 steps": statistics.fmean(rewards[-5:]),
        "staleness/max": max(line["staleness/max"] for line in lines),
    }


def main(steps="60", model=None):
    import learning
    import tiny

    with tempfile.TemporaryDirectory() as private:
        folder = Path(private)
        job = {"max_steps": int(steps), "batch_size": 2, "num_generations": 16}
        job |= {"max_completion_length": 2, "lr_scheduler_type": "constant", "precision": "fp32"}
        job |= {"reward_funcs": f"{os.path.abspath(__file__)}:parity", "dataset": learning.ROWS}
        if model is None:
            tiny.model().save_pretrained(folder / "model")
            tiny.tokenizer().save_pretrained(folder / "model")
            job |= {"model": str(folder / "model"), "learning_rate": 0.005}
        else:
            job |= {"model": model, "learning_rate": 0.001, "use_peft": True}
        (config := folder / "job.yaml").write_text(json.dumps(job))
        synced = measure(folder, config, "sync")
        apart = measure(folder, config, "async", "--mode=async", f"--max_staleness={BOUND}")
    print(f"{'':26}{'sync':>8}{'async':>8}{'ratio':>8}")
    for name, first in synced.items():
        ratio = f"{first / apart[name]:8.2f}" if name.endswith(", s") else ""
        print(f"{name:26}{first:8.2f}{apart[name]:8.2f}{ratio}")
    return apart["staleness/max"] > BOUND


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
