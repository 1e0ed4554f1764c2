"""Calls a user's function, plain or async."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue


async def call(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A plain function gets a thread, so that it holds up no other episode."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    outcome = await asyncio.to_thread(function, *args, **kwargs)
    return await outcome if inspect.isawaitable(outcome) else outcome


class OneThread:
    """Calls plain functions on one thread, for objects that work only where they were made, as sqlite's do.

    It is a daemon, unlike an executor's, so that a function that hangs lets the program exit.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], object], Future[object]] | None] = SimpleQueue()
        self._last: Future[object] | None = None

    async def call(self, function: Callable[..., object], /, *args: object) -> object:
        # If an earlier call is stuck on the thread, this one gets another: it may be the `close` that frees it.
        if inspect.iscoroutinefunction(function) or (self._last and not self._last.done()):
            return await call(function, *args)
        if self._last is None:
            threading.Thread(target=self._serve, name=threading.current_thread().name, daemon=True).start()
        self._last = Future()
        self._queue.put((partial(contextvars.copy_context().run, function, *args), self._last))
        return await call(self._last.result)

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        for function, future in iter(self._queue.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
