"""Calls an environment plugin's hooks without a run, with a policy that follows a script."""

import asyncio
import inspect
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import tiny

import graftwork as gw


class Speaker:
    """A policy whose branch n says the lines of script n, text or ids, each with a stop token."""

    def __init__(self, encoder, scripts, lines=()):
        self.encoder, self.scripts = encoder, scripts
        self.lines = iter(lines)

    def branch(self, key):
        return Speaker(self.encoder, self.scripts, self.scripts[key])

    async def sample(self, context_ids, max_tokens=None):
        line = next(self.lines)
        ids = (*(self.encoder.encode(line) if isinstance(line, str) else line), tiny.END)
        same = {"logprobs": [0.0] * len(ids), "policy_version": 0, "finish_reason": "stop"}
        return gw.Turn(context_ids=context_ids, sampled_ids=ids, **same)


@contextmanager
def plugin_running(plugin, template=tiny.CHATML, max_length=None, **options):
    """Gives `play(*scripts, row=0)`, with the training `rows`, `metrics` and `notes`."""
    encoder = gw.Encoder(tiny.tokenizer(template), chat=None, max_length=max_length)
    run = SimpleNamespace(encoder=encoder, notes=[], metrics=defaultdict(list))
    shared = {"options": plugin.Options(**options), "encoder": encoder, "resources": {}}
    shared |= {"settings": gw.Settings(explores=True), "notify": run.notes.append}

    def call(hook, **more):
        return hook(**{n: (shared | more)[n] for n in inspect.signature(hook).parameters})

    def play(*scripts, row=0):
        step = gw.Step(number=1, total=1, log=lambda name, value: run.metrics[name].append(value))
        given = {"task": gw.Task(0, run.rows[row]), "policy": Speaker(encoder, scripts)}
        settings = gw.Settings(num_generations=len(scripts))
        return runner.run(call(plugin.graftwork_rollout, step=step, settings=settings, **given))

    run.play = play
    run.rows = [encoder.prompt(gw.Row(row)) for row in call(plugin.graftwork_dataset)["train"]]
    with asyncio.Runner() as runner:
        try:
            call(plugin.graftwork_setup, rows=run.rows)
            yield run
        finally:
            call(plugin.graftwork_teardown)


def marked(encoder, rollout):
    """The rollout's one sequence as text, with what is trained in square brackets."""
    (sequence,) = rollout.sequences()
    text, was_trained = "", False
    for token, is_trained in zip(sequence.ids, sequence.trained, strict=True):
        text += "" if is_trained == was_trained else "[" if is_trained else "]"
        text, was_trained = text + encoder.tokenizer.decode([token]), is_trained
    return text + "]"
