"""A run's sides in processes of their own. They are forked, which spares each its imports."""

import gc
import multiprocessing
import os
import time
import warnings

import sqlalchemy as sa
from scripted import varied

import graftwork as gw

ROWS = [{"prompt_ids": [9 + n, 20]} for n in range(5)]
USUAL = {
    "dataset": ROWS,
    "reward_funcs": varied,
    "batch_size": 2,
    "num_generations": 4,
    "max_completion_length": 3,
    "max_steps": 6,
    "learning_rate": 0.01,
    "precision": "fp32",
}


class Side:
    def __init__(self, mode, algorithm="grpo", **options):
        self._errors, sender = multiprocessing.Pipe(duplex=False)

        def work():
            gc.freeze()  # or it would close the files of the parent's earlier runs
            try:
                gw.train(algorithm, mode=mode, **options)
            except gw.GraftworkError as error:
                sender.send(error)

        self.process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        self._sender = sender  # left open, so that only an error can be read
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.process.start()

    def wait(self):
        """Its exit code. Raises what it raised."""
        self.process.join(120)
        if self._errors.poll():
            raise self._errors.recv()
        return self.process.exitcode


def apart(algorithm="grpo", **options):
    """Train here, with a forked explorer."""
    explorer = Side("explore", algorithm, **options)
    try:
        run = gw.train(algorithm, mode="train", **options)
        assert explorer.wait() == 0
    finally:
        explorer.process.kill()
    return run


def query(buffer, sql):
    url = buffer if isinstance(buffer, str) else f"sqlite:///{buffer}/buffer.sqlite"
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    try:
        with engine.connect() as connection:
            return [tuple(row) for row in connection.exec_driver_sql(sql)]
    finally:
        engine.dispose()


def stored(buffer):
    sql = "select number, outcome from graftwork_tasks where state = 'stored'"
    return {number: bytes(outcome) for number, outcome in query(buffer, sql)}


def uses(buffer):
    return query(buffer, "select task, step from graftwork_uses order by task, step")


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def once(marker):
    """True for the first caller, in whichever process."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def results(run):
    """The metrics, but for those of time."""
    timed = ("step_time", "idle/trainer", "idle/explorer")
    return [{name: v for name, v in line.items() if name not in timed} for line in run.metrics]
