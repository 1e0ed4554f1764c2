"""`Scorer`: what users call."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

import cloudpickle

from tailrace._checks import describe, real_number, whole_number
from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.scorer.groups import Settings
from tailrace.rollout.scorer.pool import Pool

if TYPE_CHECKING:
    from tailrace.batch import Batch

_DEFAULT_PROCESSES = 8  # or one for each core, if there are fewer
_SCALARS = {str, int, float, bool, bytes, type(None)}


class Scorer:
    """Calls `function(sample)` for each sample, in the main thread of a process that can be killed.

        score = tr.Scorer(lambda sample: float(sample["answer"] in sample["response"]), timeout=5)
        batch = rollout.generate(prompts, score=score)

    A sample is a dict of one row's columns, and `id`. The function returns a number, or a dict of numbers with
    "reward". A sample that takes longer than `timeout` seconds or crashes its process is tried `retries` more
    times, and then has the reward `on_timeout`; with None, its group fails. An exception fails the group, after
    the same retries. An async function runs on up to `concurrency` samples at once, over all `processes`.

    A process may grow by `max_memory` bytes after loading the function, for which it has `start_timeout`
    seconds. This is not a sandbox: the function can do whatever its user can.
    """

    def __init__(
        self,
        function: Callable[[Row], object],
        *,
        processes: int | None = None,
        timeout: float = 10,
        on_timeout: float | None = 0.0,
        retries: int = 0,
        concurrency: int = 64,
        max_memory: int | None = None,
        start_timeout: float = 120,
    ) -> None:
        if not callable(function) or isinstance(function, Scorer):
            raise InputError(f"a Scorer takes a function of one sample, not {function!r:.80}")
        if processes is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
            processes = min(cores or 1, _DEFAULT_PROCESSES)
        processes = whole_number("processes", processes, 1)
        if max_memory is None:
            max_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * processes)
        settings = Settings(
            processes=processes,
            timeout=real_number("timeout", timeout, 0, above=True),
            on_timeout=None if on_timeout is None else real_number("on_timeout", on_timeout, -float("inf")),
            retries=whole_number("retries", retries, 0),
            concurrency=whole_number("concurrency", concurrency, 1),
            max_memory=int(real_number("max_memory, in bytes,", max_memory, 2**20, 2**60)),
            start_timeout=real_number("start_timeout", start_timeout, 0, above=True),
            is_async=_is_async(function),
            function=_pickled(function),
        )
        self._pool = Pool(settings)

    def __call__(self, group: "Batch") -> dict[str, list[float]]:
        """Score a batch, and return its new columns. Where a group would fail, raise `RolloutError`."""
        future = self._pool.submit(samples_of(group), 0)
        try:
            scored = future.result()
        finally:
            future.cancel()  # after Ctrl-C
        if scored.failure is not None:
            raise RolloutError(scored.failure)
        return scored.columns

    def close(self) -> None:
        """End the processes and all that they started. Later use starts new ones."""
        self._pool.close()

    def __enter__(self) -> Self:
        self._pool.acquire()  # so that the processes outlast each rollout in the block
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.release()
        self.close()


def pool_of(scorer: Scorer) -> Pool:
    return scorer._pool  # noqa: SLF001 (a rollout needs the pool, which users should not see)


def samples_of(batch: "Batch") -> list[Row]:
    """Each row in plain Python values, with its `id` unless a column has that name. Rows may share cells."""
    from tailrace.batch.batch import need_batch

    columns = {"id": list(need_batch("what a Scorer scores", batch).ids)}
    done: dict[int, Cell] = {}  # by id(), since siblings share their prompt's cells
    columns |= {name: _plain(column, done) for name, column in batch.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _plain(value: Cell, done: dict[int, Cell]) -> Cell:
    """The value with lists for arrays, at every depth, so that unpickling it imports neither torch nor numpy."""
    if id(value) not in done:
        done[id(value)] = plain = value  # what a cell that contains itself will find
        if type(value) is dict:
            plain = {
                key: cell if type(cell) in _SCALARS else _plain(cell, done) for key, cell in value.items()
            }
        elif isinstance(value, list) or type(value) is tuple:
            cells = [cell if type(cell) in _SCALARS else _plain(cell, done) for cell in value]
            plain = cells if isinstance(value, list) else tuple(cells)
        elif hasattr(type(value), "tolist"):
            plain = value.tolist()
        done[id(value)] = plain
    return done[id(value)]


def _unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    while isinstance(function, partial):
        function = function.func
    return function


def _is_async(function: Callable[..., object]) -> bool:
    function = _unwrapped(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _pickled(function: Callable[..., object]) -> bytes:
    # A module that was loaded from a path cannot be imported by its name, so its code travels too.
    name = getattr(_unwrapped(function), "__module__", None) or "__main__"
    by_value = (
        name != "__main__"
        and name in sys.modules
        and name not in cloudpickle.list_registry_pickle_by_value()
        and not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    )
    if by_value:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise InputError(
            f"the Scorer's function cannot be pickled for its processes: {describe(error)}. "
            "Make locks, clients and open files inside the function, or in a module that it imports."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])
