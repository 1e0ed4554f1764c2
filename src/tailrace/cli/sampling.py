"""Sampling what a run folder lacks. That is read from its samples, so nothing else has to survive a crash.

A prompt's new samples are stored together, so each prompt has its samples 0 to k - 1, for some k. Prompts with the
same k form one stream. For example, a run of `-n 2 --limit 100` grows to `-n 4 --limit 150` in two streams: samples
0 to 3 of prompts 100 to 149, and samples 2 and 3 of prompts 0 to 99.
"""

import logging
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tailrace.batch import Batch
from tailrace.cli import terminal
from tailrace.cli.model import Model
from tailrace.cli.recorder import Recorder
from tailrace.errors import InputError, RolloutError
from tailrace.prompts import Prompts
from tailrace.rollout import Rollout
from tailrace.rollout.sources import Source, Subset
from tailrace.runs import RunReader

log = logging.getLogger("tailrace")

CHECKED = 2000  # prompts before any engine starts; a bad one further on fails its own group
SHARDS = 4  # a shard holds a quarter of the samples that the engines can run at once


def check_prompts(prompts: Prompts, model: Model) -> None:
    source = Source(prompts, context=model.context, vocabulary=model.vocabulary)
    for row in range(min(len(source), CHECKED)):
        source.prompt(row)


def fill(
    recorder: Recorder, rollout: Rollout, prompts: Prompts, *, model: Model, max_failed: float, noun: str
) -> tuple[int, int]:
    """Bring each prompt to its n samples, which the display calls `noun`. With none to draw, no engine starts.

    Returns how many prompts still lack samples: those that failed, and those skipped as too long.
    """
    n, counts = recorder.settings["n"], _count_samples(recorder, len(prompts))
    subsets = []
    for count in np.unique(counts[counts < n]).tolist():
        if not _all_skipped(prompts, rows := np.flatnonzero(counts == count).tolist()):
            subsets.append(Subset(prompts, rows, first_sample=count))
    if subsets:
        total = sum(len(subset.rows) * (n - subset.first_sample) for subset in subsets)
        with rollout, terminal.showing(rollout.progress, lambda: recorder.mean_reward, total, noun):
            engines = rollout.progress()["engines"]
            for held in sorted({engine["model"] for engine in engines if not model.may_be(engine["model"])}):
                log.warning(
                    "a server holds %r, and the prompts are tokenized for --model %r", held, model.name
                )
            capacity = sum(engine["capacity"] for engine in engines)
            for subset in subsets:
                groups = max(capacity // (SHARDS * (n - subset.first_sample)), 1)
                _record_stream(recorder, rollout, subset, groups=groups, max_failed=max_failed)
        counts = _count_samples(recorder, len(prompts))
    skipped = int((counts[prompts.skipped] < n).sum())
    return int((counts < n).sum()) - skipped, skipped


def _count_samples(recorder: Recorder, prompts: int) -> NDArray[np.int64]:
    counts = np.zeros(prompts, np.int64)
    for shard in RunReader(recorder.run.path).shards(["group", "sample"]):
        np.maximum.at(counts, shard["group"].to_numpy(), shard["sample"].to_numpy() + 1)
    return counts


def _all_skipped(prompts: Prompts, rows: list[int]) -> bool:
    try:
        return all(prompts[row]["prompt_ids"] is None for row in rows)
    except InputError:  # a bad prompt fails its own group
        return False


def _record_stream(
    recorder: Recorder, rollout: Rollout, subset: Subset, *, groups: int, max_failed: float
) -> None:
    """Store each batch as it comes, and after an error or Ctrl-C also the groups that are whole."""
    recorded: dict[int, str] = {}  # failures

    def add(batch: Batch, metrics: dict[str, float], failures: dict[int, str], scoring: bool = True) -> None:
        loads = rollout.loads.copy()
        rollout.loads.clear()  # what is saved after an error has none of its own
        recorder.add(batch, metrics=metrics, loads=loads, failures=failures, scoring=scoring)
        recorded.update(failures)

    stream = rollout.stream(subset, groups=groups, shuffle=False, max_failed=max_failed)
    try:
        for batch in stream:
            add(batch, rollout.metrics, rollout.failures)
    except (RolloutError, KeyboardInterrupt) as error:
        failures = getattr(error, "failures", {})
        with suppress(RolloutError):
            now, finished = rollout.progress()["seconds"], stream.finished()
            if len(finished) or (failures and recorder.run.batches):
                metrics = {"time": now, "seconds": now - rollout.metrics.get("time", 0)}
                add(finished, metrics, failures, scoring=False)
        # A stream raises if all its prompts fail. Prompts that fail every time must not keep the run from growing.
        all_failed = failures and set(subset.rows) <= {*failures, *subset.prompts.skipped}
        if not (all_failed and recorder.run.batches):
            raise
    else:
        if last := {group: reason for group, reason in rollout.failures.items() if group not in recorded}:
            add(Batch(info=batch.info), {"seconds": 0}, last)
