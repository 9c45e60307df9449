"""Tokens a second and peak memory beside TRL, on the same GSM8K rows.

It first searches for TRL's best settings. Then Graftwork with its defaults and TRL with those take
turns, each time in a fresh process. A figure is the median of all steps but each process's first.
The ratio is to the faster of TRL's two columns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from workloads import MODEL, WORKS


class TrialError(Exception):
    pass


def trial(task, **job):
    child = subprocess.run(
        [sys.executable, Path(__file__).with_name("trial.py"), task, json.dumps(job)],
        env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise TrialError(f"exit code {child.returncode}: {child.stderr.strip()[-2000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def measure(job, library, settings, steps):
    found = trial("measure", **job, library=library, settings=settings, steps=steps)
    first = found["steps"][0]
    found["steps"] = found["steps"][1:] or found["steps"]
    rates = " ".join(f"{step['tokens'] / step['seconds']:.0f}" for step in found["steps"])
    loss = f", first loss {first['loss']:.4f}" if "loss" in first else ""
    said = f"{job['work']}, {library} {settings}: {rates} tokens/s, {found['peak'] / 1e9:.2f} GB"
    print(said + loss, file=sys.stderr, flush=True)
    return found


def rate(runs):
    return median(step["tokens"] / step["seconds"] for run in runs for step in run["steps"])


def search(job):
    """Double the micro-batch until that has twice not helped; then try the other ways."""
    work, rates = WORKS[job["work"]], {}
    sequences, is_cpu = work.sequences * job["scale"], job["device"] == "cpu"

    def attempt(settings):
        try:  # a step of GRPO is long enough on a CPU for its warming up not to matter
            steps = 1 if work.algorithm == "grpo" and is_cpu else 2
            rates[json.dumps(settings)] = rate([measure(job, "theirs", settings, steps)])
        except TrialError as error:
            print(f"{job['work']}, theirs {settings} fails: {error}", file=sys.stderr, flush=True)

    def best():
        return json.loads(max(rates, key=rates.get))

    if work.algorithm == "sample":
        attempt({})
        if job["precision"] == "bf16":
            attempt({"bf16_weights": True})
        attempt(best() | {"cache_implementation": "static"})
        return best()
    for micro in (2**power for power in range(10) if sequences % 2**power == 0):
        attempt({"micro": micro})
        if best()["micro"] < micro / 2:
            break
    if work.algorithm == "sft":
        attempt({"micro": min(best()["micro"] * 2, sequences), "padding_free": True})
        for length in (512, 1024) if is_cpu else (1024, 4096):
            attempt({"micro": 1, "packing": True, "max_length": length})
    if work.lora and job["precision"] == "bf16":  # only frozen weights can be in bf16 without loss
        attempt(best() | {"model_init_kwargs": {"dtype": "bfloat16"}})
    if work.algorithm == "grpo":
        # Left to itself on a CPU, it fails to size its cache.
        sizes = {"num_blocks": 64, "max_batch_tokens": 512, "auto_switch_to_flash": False}
        batching = {"transformers_continuous_batching_config": sizes} if is_cpu else {}
        attempt(best() | {"use_transformers_continuous_batching": True} | batching)
    return best()


def compare(job, tuned, args, limit):
    work, ours, best = WORKS[job["work"]], [], []
    steps = args.steps or (work.steps if job["device"] == "cpu" else 10)
    for _ in range(args.rounds):
        ours.append(measure(job, "ours", {}, steps))
        best.append(measure(job, "theirs", tuned, steps))
    plain = {"micro": min(8, work.sequences * job["scale"]), "gradient_checkpointing": True}
    plain = {} if work.algorithm == "sample" else plain
    try:
        defaults = best if plain == tuned else [measure(job, "theirs", plain, 2)]
    except TrialError as error:
        print(error, file=sys.stderr)
        defaults = None

    def figures(runs):
        return (
            f"{rate(runs):.0f} ({max(run['peak'] for run in runs) / 1e9:.1f})" if runs else "fails"
        )

    trained = [step for run in ours for step in run["steps"] if "flops" in step]
    shares = [step["flops"] / step["training_seconds"] / limit for step in trained]
    return [
        work.title,
        *map(figures, (ours, best, defaults)),
        f"{rate(ours) / max(rate(best), rate(defaults or best)):.1f}",
        f"{median(shares):.0%}" if shares else "",
        " ".join(f"{name}={value}" for name, value in tuned.items()),
    ]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", nargs="*", help=f"some of {', '.join(WORKS)}; by default all")
    add("--data", help="a folder with GSM8K's train.jsonl; by default it comes from the Hub")
    add("--model", default=MODEL)
    add("--random", action="store_true", help="random weights: the model needs no weight files")
    add("--precision", default="auto", choices=["auto", "fp32", "bf16"], help="for both")
    add("--scale", type=int, default=1, help="multiplies the rows of a step, to fill a GPU")
    add("--steps", type=int, help="in each process: by default 2 or 3 on a CPU, and else 10")
    add("--rounds", type=int, default=2, help="how often the two take turns; 0 only searches")
    add("--tuned", type=Path, help="a JSON file that keeps TRL's best settings between calls")
    args = parser.parse_args()
    for name in set(args.work) - WORKS.keys():
        parser.error(f"there is no work {name}: choose among {', '.join(WORKS)}")
    if args.data and not Path(args.data, "train.jsonl").is_file():
        parser.error(f"{args.data} has no train.jsonl")
    return args


def main(args, scratch):
    if args.random:
        trial("randomise", model=args.model, to=scratch)
    machine = trial("machine", precision=args.precision)
    limit = machine.pop("limit")
    shared = {"model": scratch if args.random else args.model, "data": args.data, **machine}
    tuned = json.loads(args.tuned.read_bytes()) if args.tuned and args.tuned.exists() else {}
    print(f"{machine['device']}, {machine['precision']}\n")
    print(
        "| Work | Graftwork | Their best | Their defaults | Ratio | Of the limit | Best settings |"
    )
    print("|---" * 7 + "|", flush=True)
    for name in args.work or WORKS:
        job = shared | {"work": name, "scale": args.scale}
        key = f"{name} x{args.scale}, {args.model}, {machine['device']}, {machine['precision']}"
        if key not in tuned:
            tuned[key] = search(job)
            if args.tuned:
                args.tuned.write_text(json.dumps(tuned, indent=1), encoding="utf-8")
        if args.rounds:
            # On a shared machine, one reading can be low, and would flatter the share.
            limit = max(limit, trial("machine", precision=args.precision)["limit"])
            print(f"| {' | '.join(compare(job, tuned[key], args, limit))} |", flush=True)
    print(f"\nGEMM limit: {limit / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(arguments(), folder)
