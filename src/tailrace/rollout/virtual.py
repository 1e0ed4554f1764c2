"""An event loop whose clock jumps to the next timer, for pools of simulated engines."""

import asyncio
import math
import selectors
from typing import Any


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time passes only while a user waits and no thread works for the loop, so all else takes none.

    `waits` has an entry for each wait: whether it comes from the working thread, which then works no more.
    """

    def __init__(self, waits: list[bool]) -> None:
        self._now = 0.0
        self._threads = 0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
                if not timeout:
                    return super().select(timeout)
                if not (any(waits) if loop._threads else waits):
                    return super().select(None)
                if not (events := super().select(0)):
                    loop._now = math.nextafter(loop._now + timeout, math.inf)
                return events

        super().__init__(Selector())

    def time(self) -> float:
        return self._now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        def done(_: object) -> None:
            self._threads -= 1

        future = super().run_in_executor(executor, func, *args)
        self._threads += 1
        future.add_done_callback(done)
        return future
