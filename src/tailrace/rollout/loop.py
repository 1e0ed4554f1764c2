"""The engines' event loop, in a thread of its own, so that a rollout works alike in a script and a notebook."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from tailrace.errors import DeadlineError, RolloutError
from tailrace.rollout.threads import in_user_code, post
from tailrace.rollout.virtual import Clock, EnginesLoop

T = TypeVar("T")

FORKED = "a rollout cannot be used in a forked process: make one there, or call it from the parent"


class _Wait(Generic[T]):
    """A caller's wait. It blocks on a bare lock, which Ctrl-C, unlike a `Condition`, cannot leave held."""

    def __init__(self, work: Coroutine[object, None, T]) -> None:
        self.work, self.nested = work, in_user_code()
        self.task: asyncio.Task[T] | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Loop:
    def __init__(self, *, virtual: bool) -> None:
        self.clock = Clock(virtual=virtual)
        self._loop = EnginesLoop(self.clock)
        self._waits: set[_Wait[Any]] = set()
        self._ended, self._pid = False, os.getpid()
        self._thread = threading.Thread(target=self._serve, name="tailrace-rollout", daemon=True)
        self._thread.start()

    @property
    def forked(self) -> bool:
        """Whether this is a forked process, into which the loop's thread did not come along."""
        return os.getpid() != self._pid

    def run(
        self, work: Coroutine[object, None, T], timeout: float | None = None, waited: Callable[[], str] = str
    ) -> T:
        """Wait for `work`. A deadline or Ctrl-C cancels it. `waited` says what a deadline was missed for."""
        wait = _Wait(work)
        self._waits.add(wait)  # first, so that a loop that ends just after the check below still releases it
        try:
            if self._ended or self.forked or threading.current_thread() is self._thread:
                work.close()
                raise RolloutError(self._refusal())
            post(self._loop, lambda: self._begin(wait))
            if not wait.done.acquire(timeout=-1 if timeout is None else timeout):
                raise DeadlineError(waited())
            if wait.task is None or not wait.task.done() or wait.task.cancelled():
                work.close()
                raise RolloutError("the rollout is closed")
            return wait.task.result()
        finally:
            self._waits.discard(wait)
            if wait.task is None or not wait.task.done():
                self.post(lambda: wait.task and wait.task.cancel())

    def call(self, function: Callable[[], T]) -> T:
        async def work() -> T:
            return function()

        return self.run(work())

    def post(self, function: Callable[[], object]) -> None:
        """Have the loop call a function soon, if it still runs. Safe in a finalizer, on any thread."""
        if not self.forked:
            post(self._loop, function)

    def close(self, last: Callable[[], Coroutine[object, None, None]]) -> None:
        """Do a last piece of work, then end the thread."""

        def finish() -> None:
            self._loop.create_task(last()).add_done_callback(lambda _: self._loop.stop())

        self.post(finish)
        if not self.forked and threading.current_thread() is not self._thread:
            self._thread.join()

    def _refusal(self) -> str:
        if self.forked:
            return FORKED
        return "the rollout is closed" if self._ended else "an engine cannot wait for its own rollout"

    def _begin(self, wait: _Wait[Any]) -> None:
        def end(_: object) -> None:
            self.clock.callers.remove(wait.nested)
            wait.done.release()

        self.clock.callers.append(wait.nested)
        wait.task = self._loop.create_task(wait.work)
        wait.task.add_done_callback(end)

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_forever()
        finally:
            self._ended = True
            for wait in list(self._waits):
                if wait.done.locked():
                    wait.done.release()
