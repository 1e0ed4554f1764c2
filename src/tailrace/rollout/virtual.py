"""The rollout's clock. For a pool of simulated engines it is virtual, and jumps to the next timer."""

import asyncio
import math
import selectors
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Events = list[tuple[selectors.SelectorKey, int]]


@dataclass(eq=False)
class Owner:
    """The call of `generate` or `stream` on whose behalf some of the user's code runs."""

    closed: bool = False
    overdue: bool = False  # it is closed or has missed a deadline, so its code may be stuck


class Clock:
    """Virtual time passes only while a caller waits and none of the user's code runs, so that code takes none."""

    def __init__(self, *, virtual: bool) -> None:
        self.virtual = virtual
        self.now = 0.0  # in virtual time
        self.waited = 0.0  # in real time: the seconds in which the engines' loop had nothing to do
        # One flag for each blocked caller: True for a `score` that waits in `generate`, which lets time advance.
        self.callers: list[bool] = []
        self.holds: dict[object, Owner] = {}  # the user's code that is running, which stops virtual time
        # Async code that waits for the real world, such as a socket. Time then passes only for busy engines.
        self.outside: dict[object, Owner] = {}
        self.engines_busy: Callable[[], bool] = bool

    def hold(self, future: "asyncio.Future[T]", owner: Owner) -> None:
        """Let no virtual time pass until the future is done."""
        if self.virtual:
            self.holds[future] = owner
            future.add_done_callback(lambda _: self.holds.pop(future, None))

    def may_advance(self) -> bool:
        if any(self.callers):
            return True
        held = any(not owner.overdue for owner in self.holds.values())
        outside = any(not owner.overdue for owner in self.outside.values())
        return bool(self.callers) and not held and (not outside or self.engines_busy())


class _Selector(selectors.DefaultSelector):
    """Where the event loop would sleep until its next timer, this moves the virtual clock there instead."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> Events:
        clock = self._clock
        if timeout == 0:
            return super().select(0)
        if not clock.virtual:
            began = time.monotonic()
            events = super().select(timeout)
            clock.waited += time.monotonic() - began
            return events
        if timeout is None or not clock.may_advance():
            return super().select(None)
        if not (events := super().select(0)):
            clock.now = math.nextafter(clock.now + timeout, math.inf)
        return events


class EnginesLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: Clock) -> None:
        self._rollout_clock = clock
        super().__init__(_Selector(clock))

    def time(self) -> float:
        return self._rollout_clock.now if self._rollout_clock.virtual else time.monotonic()

    def run_in_executor(
        self, executor: Executor | None, func: Callable[[*Ts], T], *args: *Ts
    ) -> "asyncio.Future[T]":
        future = super().run_in_executor(executor, func, *args)
        self._rollout_clock.hold(future, Owner())
        return future
