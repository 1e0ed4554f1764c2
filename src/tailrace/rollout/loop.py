"""An event loop in a thread of its own, so that a rollout works the same in a script and in a notebook."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from typing import Any, TypeVar

from tailrace.errors import DeadlineError, RolloutError
from tailrace.rollout.scores import scoring
from tailrace.rollout.virtual import VirtualLoop

T = TypeVar("T")


class Loop:
    def __init__(self, *, virtual: bool) -> None:
        self.virtual = virtual
        self._waits: list[bool] = []
        self._loop = VirtualLoop(self._waits) if virtual else asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="tailrace-rollout", daemon=True)
        self._thread.start()

    def run(
        self, work: Coroutine[Any, Any, T], timeout: float | None = None, waited: Callable[[], str] = str
    ) -> T:
        """Wait for `work`. A deadline or Ctrl-C cancels it."""
        if self._loop.is_closed() or self.here():
            work.close()
            raise RolloutError(
                "an async score cannot wait for its rollout" if self.here() else "the rollout is closed"
            )
        future = asyncio.run_coroutine_threadsafe(self._waited(work, scoring()), self._loop)
        try:
            if not wait([future], timeout).done:
                raise DeadlineError(f"waited {timeout:g} s for {waited()}")
            return future.result()
        except CancelledError:
            raise RolloutError("the rollout is closed") from None
        finally:
            future.cancel()

    def call(self, function: Callable[[], T]) -> T:
        async def work() -> T:
            return function()

        return self.run(work())

    def post(self, function: Callable[[], object]) -> None:
        """Have it called soon, if the loop still runs. Safe in a finalizer, on any thread."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)

    def here(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do a last piece of work, then end the thread."""

        def finish() -> None:
            self._loop.create_task(last()).add_done_callback(lambda _: self._loop.stop())

        self.post(finish)
        if not self.here():
            self._thread.join()

    async def _waited(self, work: Coroutine[Any, Any, T], nested: bool) -> T:
        self._waits.append(nested)
        try:
            return await work
        finally:
            self._waits.remove(nested)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
