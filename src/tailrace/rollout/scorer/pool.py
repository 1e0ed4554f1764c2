"""A Scorer's processes, as a rollout uses them: from any thread, and only for as long as it needs them."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import cloudpickle

from tailrace._checks import describe
from tailrace.errors import InputError
from tailrace.rollout.scorer.dispatch import Dispatcher
from tailrace.rollout.scorer.groups import Group, Sample, Scored, Settings


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may call `release` while this lock is held
        self._users = 0
        self._dispatcher: Dispatcher | None = None
        self._stop: Callable[[], object] = lambda: None
        self._pid = os.getpid()

    def submit(self, samples: Sequence[Mapping[str, object]], rank: int) -> Future[Scored]:
        """Score a group, lowest rank first. The future can be cancelled until it is done.

        It has an `InputError` if a sample cannot be pickled or the function cannot be loaded, and a
        `RolloutError` if the pool is closed first.
        """
        group = Group(len(samples), rank, self._settings)
        pickled = []
        for row, sample in enumerate(samples):
            name = sample.get("id", row)
            try:
                pickled.append(Sample(group, row, name, cloudpickle.dumps(sample)))
            except Exception as error:
                why = describe(error)
                group.abandon(InputError(f"sample {name!r} cannot be pickled for a Scorer: {why}"))
                return group.future
        if pickled:
            self._started().add(pickled)
        return group.future

    def acquire(self) -> None:
        """Start the processes in the background, and keep them until the last `release`."""
        with self._locked():
            self._users += 1
        self._started()

    def release(self) -> None:
        with self._locked():
            self._users = max(0, self._users - 1)
            if self._users:
                return
            self._dispatcher, stop = None, self._stop
        stop()

    def close(self) -> None:
        """End the processes, whoever uses them. The next `submit` starts others."""
        with self._locked():
            self._dispatcher, stop = None, self._stop
        stop()

    def _started(self) -> Dispatcher:
        with self._locked():
            if self._dispatcher is None or self._dispatcher.stopped:
                self._dispatcher = Dispatcher(self._settings)
                self._stop = weakref.finalize(self, _stop, self._dispatcher, self._pid)
            return self._dispatcher

    def _locked(self) -> "threading.RLock":
        if self._pid != os.getpid():  # a fork leaves its parent's processes alone, and starts its own
            self._reset()
        return self._lock

    def __reduce__(self) -> tuple[object, ...]:
        return Pool, (self._settings,)


def _stop(dispatcher: Dispatcher, pid: int) -> None:
    if os.getpid() == pid:
        dispatcher.stop()
