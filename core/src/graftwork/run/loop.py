"""The one training loop."""

import time
from collections.abc import Callable, Iterator

from graftwork.records import Step
from graftwork.run.feed import Feed
from graftwork.run.metrics import Means, losses
from graftwork.run.optimiser import Optimiser
from graftwork.run.trainer import Trainer

PATIENCE = 10
"""How many steps in a row may have no gradient before the user is told."""


def steps(
    feed: Feed, trainer: Trainer, optimiser: Optimiser, notify: Callable[[str], None]
) -> Iterator[dict[str, float]]:
    """Train, yielding each step's line of metrics."""
    total, tokens, idle = feed.total_steps, 0, 0
    for number in range(1, total + 1):
        start, terms, metrics = time.perf_counter(), Means(), Means()
        step = Step(number=number, total=total, log=metrics.log)
        work = feed.next(step)
        trainer.accumulate(work, step, terms, metrics, learn=True)
        line = {"step": number, **losses(terms)}
        line |= optimiser.step(number, line["loss"])
        tokens += sum(len(sequence.ids) for sequence in work.batch.sequences)
        line |= {"step_time": time.perf_counter() - start, "num_tokens": tokens}
        line |= {name: value for name, value in metrics.result().items() if name not in line}

        idle = 0 if line["grad_norm"] else idle + 1
        if idle == min(PATIENCE, total):
            notify(
                f"Nothing was learnt in steps {number - idle + 1} to {number}: the gradient was 0. "
                "Check that rewards differ within a group, and that not everything is masked."
            )
        yield line
