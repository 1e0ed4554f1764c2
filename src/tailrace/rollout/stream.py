"""The iterator that `Rollout.stream` returns, and the order in which it issues prompts."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from tailrace.batch import Batch


def epoch_order(rows: int, seed: str | None) -> Callable[[int], int]:
    """The row of each group number: every row once in each epoch, shuffled unless `seed` is None."""

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
        words = np.frombuffer(hashlib.blake2b(f"{seed} {epoch}".encode()).digest(), "<u4")
        return np.random.RandomState(words).permutation(rows)  # the one generator that numpy never changes

    return lambda number: number % rows if seed is None else int(shuffled(number // rows)[number % rows])


class Stream(Iterator[Batch]):
    """Not a generator, which a deadline or Ctrl-C would end for good. Dropping it stops its work."""

    def __init__(
        self, take: Callable[[], Batch | None], finished: Callable[[], Batch], stop: Callable[[], None]
    ) -> None:
        self._take, self._finished = take, finished
        self._turn = threading.Lock()
        self._stop = weakref.finalize(self, stop)

    def __next__(self) -> Batch:
        with self._turn:  # or two threads would both get the same batch
            batch = self._take() if self._stop.alive else None
            if batch is None:
                self.close()
                raise StopIteration
        return batch

    def finished(self) -> Batch:
        """The kept groups that are whole but not yet yielded, for saving what can be saved before giving up."""
        return self._finished()

    def close(self) -> None:
        self._stop()
