"""The one training loop."""

import copy
import time
from collections.abc import Iterator

from graftwork.data.dataset import Dataset
from graftwork.manager import Plugin
from graftwork.records import Step
from graftwork.run.feed import Feed
from graftwork.run.metrics import Means
from graftwork.run.optimiser import Optimiser
from graftwork.run.trainer import Trainer


def steps(
    feed: Feed,
    trainer: Trainer,
    optimiser: Optimiser,
    plugins: list[Plugin],
    held_out: Dataset | None,
    eval_steps: int | None,
) -> Iterator[dict[str, float]]:
    """Train, yielding each step's line of metrics."""
    total, tokens = feed.total_steps, 0
    for number in range(1, total + 1):
        start, terms, metrics = time.perf_counter(), Means(), Means()
        step = Step(number=number, total=total, log=metrics.log)
        work = feed.next(step)
        trainer.accumulate(work, step, terms, metrics, learn=True)
        line = {"step": number, **_losses(terms)}
        line |= optimiser.step(number, line["loss"])
        tokens += sum(len(sequence.ids) for sequence in work.batch.sequences)
        line |= {"step_time": time.perf_counter() - start, "num_tokens": tokens}
        line |= {name: value for name, value in metrics.result().items() if name not in line}
        if held_out is not None and (number == total or number % (eval_steps or total) == 0):
            line |= _evaluate(feed, trainer, plugins, held_out, number)
        yield line


def _losses(terms: Means) -> dict[str, float]:
    means = terms.result()
    parts = {f"loss/{name}": value for name, value in means.items()} if len(means) > 1 else {}
    return {"loss": sum(means.values(), 0.0), **parts}


def _evaluate(
    feed: Feed, trainer: Trainer, plugins: list[Plugin], dataset: Dataset, number: int
) -> dict[str, float]:
    """Each term is averaged over the whole set, and plugins work on a copy of their state."""
    terms, metrics = Means(), Means()
    step = Step(number=number, total=feed.total_steps, log=metrics.log)
    states = [plugin.state for plugin in plugins]
    for plugin in plugins:
        plugin.state = copy.deepcopy(plugin.state)
    for work in feed.held_out(dataset, step, metrics):
        trainer.accumulate(work, step, terms, metrics, learn=False)
    for plugin, state in zip(plugins, states, strict=True):
        plugin.state = state
    return {f"eval_{name}": value for name, value in (metrics.result() | _losses(terms)).items()}
