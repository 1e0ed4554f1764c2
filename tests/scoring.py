"""What the tests of `Scorer` share. Its processes import this too, so it stays light."""

import os
import time

from tailrace.rollout.scorer import pool_of

LONG = 60


def rows(*values):
    return [{"id": f"s{row}", "x": value} for row, value in enumerate(values)]


def score(scorer, *values):
    return pool_of(scorer).submit(rows(*values), 0).result(LONG)


def evaluate(sample):
    """Each sample is an expression, so that one process serves many cases."""
    return eval(
        sample["x"], {name: __import__(name) for name in ("os", "sys", "time", "signal", "subprocess")}
    )


def wait_for_file(sample):
    log, gate, name = sample["x"]
    with log.open("a") as file:
        file.write(name)
    while gate and not gate.exists():
        time.sleep(0.01)
    return os.getpid()
