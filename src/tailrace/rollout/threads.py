"""Threads for the user's plain functions, which never run on the engines' loop.

Python cannot end a thread. So these are daemons, which the program's exit does not wait for, and each call of
`generate` or `stream` has its own, so that one that is stuck holds up no later call.
"""

import asyncio
import inspect
import itertools
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import PriorityQueue
from typing import Any, TypeVar

from tailrace._checks import describe
from tailrace.errors import RolloutError
from tailrace.rollout.virtual import Clock, Owner

T = TypeVar("T")

USER_THREAD = "tailrace-user"
GRACE = 1.0  # seconds for which the code of an overdue call may still hold up others
_LIBRARY = (str(Path(__file__).parents[1]), str(Path(asyncio.__file__).parent))
_FRAMES = 12  # in an error's message


class UserError(RolloutError):
    """Whatever the user's code raised, even `SystemExit`, in a form that passes through a future."""

    @staticmethod
    def of(error: BaseException) -> "UserError":
        """Its message has the error, then the user's own part of the traceback."""
        if isinstance(error, UserError):
            return error
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY)]
        lines = traceback.format_list(own[-_FRAMES:])
        wrapped = UserError(f"{describe(error)}\n{''.join(lines)}".rstrip())
        wrapped.__cause__ = error
        return wrapped


def in_user_code() -> bool:
    return threading.current_thread().name.startswith(USER_THREAD)


def post(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """Have a loop call `function` soon, unless that loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function)


class Mailbox:
    """Like `post`, but the loop is woken once for all that arrives before it looks. A wake costs a system call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._scheduled = loop, False
        self._calls: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        self._calls.append((function, arguments))
        if not self._scheduled:
            self._scheduled = True
            post(self._loop, self._deliver)

    def _deliver(self) -> None:
        self._scheduled = False
        for _ in range(len(self._calls)):
            function, arguments = self._calls.popleft()
            function(*arguments)


def settle(future: "asyncio.Future[Any]", outcome: object = None, *, error: Exception | None = None) -> None:
    """Give a future its result or its error, from any thread."""

    def give() -> None:
        if future.done():
            if inspect.iscoroutine(outcome):
                outcome.close()  # or Python would warn that it was never awaited
        elif error is not None:
            future.set_exception(error)
        else:
            future.set_result(outcome)

    post(future.get_loop(), give)


class Worker:
    """A thread that runs functions for one call, lowest rank first. One whose future is cancelled is skipped."""

    def __init__(self, clock: Clock, owner: Owner) -> None:
        self._clock, self._owner = clock, owner
        self._queue: PriorityQueue[tuple[float, int, Callable[[], object], asyncio.Future[Any] | None]]
        self._queue, self._arrivals = PriorityQueue(), itertools.count()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], T], rank: int = 0) -> "asyncio.Future[T]":
        future = asyncio.get_running_loop().create_future()
        self._clock.hold(future, self._owner)
        self._queue.put((rank, next(self._arrivals), function, future))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=USER_THREAD, daemon=True)
            self._thread.start()
        return future

    def close(self) -> None:
        self._queue.put((-math.inf, next(self._arrivals), bool, None))  # without a future, it ends the thread

    def _serve(self) -> None:
        # `_run` has a frame of its own, so that an idle thread holds no group.
        while self._run(*self._queue.get()[2:]):
            pass

    @staticmethod
    def _run(function: Callable[[], object], future: "asyncio.Future[Any] | None") -> bool:
        if future is not None and not future.done():
            try:
                settle(future, function())
            except BaseException as error:
                settle(future, error=UserError.of(error))
        return future is not None


@dataclass(eq=False)
class _Entry:
    owner: Owner
    began: float = math.inf


class Gate:
    """A lock, so that scores need not be thread-safe. It stops waiting for a holder that is stuck."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._queue: list[_Entry] = []
        self._changed = threading.Condition()

    @contextmanager
    def entered(self, owner: Owner) -> Iterator[None]:
        entry = _Entry(owner)
        with self._changed:
            self._queue.append(entry)
            while not all(map(self._stuck, self._queue[: self._queue.index(entry)])):
                self._changed.wait(GRACE / 4)
            entry.began = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._queue.remove(entry)
                self._changed.notify_all()

    def _stuck(self, entry: _Entry) -> bool:
        return time.monotonic() - entry.began > (GRACE if entry.owner.overdue else self._patience)
