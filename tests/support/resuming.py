"""Stops runs as a scheduler would, and compares what they leave with an unbroken run's."""

import json
import signal

import safetensors.torch
import torch


def signal_at(step, number=signal.SIGTERM):
    def send(event):
        if event.step == step:
            signal.raise_signal(number)

    return send


def weights(folder):
    files = [*folder.glob("*.safetensors")]
    assert files
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def lines(folder):
    """The metrics, but for the time."""
    read = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "step_time"} for line in read]


def assert_identical(folder, unbroken):
    assert lines(folder) == lines(unbroken)
    assert any(line["grad_norm"] for line in lines(folder)[1:])
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))
