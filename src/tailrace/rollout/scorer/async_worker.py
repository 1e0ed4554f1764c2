"""Runs an async function on many samples at once, and charges each only for its own time.

Time in which another sample's code runs does not count against a sample. With a timeout of 10 s, one that
awaits a judge while its neighbour blocks the loop for 8 s has until second 18.
"""

import asyncio
import pickle
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace._dynamic import Row
from tailrace.rollout.scorer import results
from tailrace.rollout.scorer.protocol import Answer, Cancel, Score
from tailrace.rollout.scorer.worker import HEARTBEAT_SECONDS, Worker

_GRACE_SECONDS = 1.0  # for a sample to clean up after its time is over
_Coroutine = Coroutine[object, object, object]


@dataclass
class _Timer:
    """A sample is out of time at `deadline + AsyncWorker._busy`.

    Each step of any sample adds to `_busy`, which extends all the timers at once. A sample's own steps are taken
    off its `deadline`, so they extend only the others'.
    """

    number: int
    deadline: float


class AsyncWorker:
    def __init__(self, worker: Worker, function: Callable[[Row], Awaitable[object]]) -> None:
        self._worker, self._function = worker, function
        self._timer: ContextVar[_Timer] = ContextVar("timer")
        self._busy = 0.0
        self._calls: dict[int, asyncio.Task[Answer]] = {}
        self._waits: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()

    def serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.set_task_factory(self._new_task)
        self._loop.add_reader(self._worker.socket, self._read)
        self._heartbeat()
        self._loop.run_forever()

    def _heartbeat(self) -> None:
        self._worker.idle(time.monotonic())
        self._worker.retire_if_unhealthy()
        self._loop.call_later(HEARTBEAT_SECONDS, self._heartbeat)

    def _read(self) -> None:
        for request in self._worker.receive():
            if isinstance(request, Cancel) and request.number in self._calls:
                self._calls.pop(request.number).cancel()
            elif isinstance(request, Score):
                for number, sample in request.samples:
                    self._start(number, sample)

    def _start(self, number: int, sample: bytes) -> None:
        timer = _Timer(number, time.monotonic() + self._worker.timeout - self._busy)
        (context := copy_context()).run(self._timer.set, timer)
        call = self._calls[number] = context.run(self._loop.create_task, self._call(number, sample))
        self._waits.add(wait := self._loop.create_task(self._answer_in_time(call, timer)))
        wait.add_done_callback(self._waits.discard)

    async def _call(self, number: int, sample: bytes) -> Answer:
        try:
            result = await self._function(pickle.loads(sample))
            self._worker.exit_if_forked(None)
            return results.returned(number, result)
        except BaseException as error:
            self._worker.exit_if_forked(error)
            return results.raised(number, error)

    async def _answer_in_time(self, call: asyncio.Task[Answer], timer: _Timer) -> None:
        def left() -> float:
            return timer.deadline + self._busy - time.monotonic()

        began = time.monotonic()
        while not call.done() and left() > 0:
            await asyncio.wait([call], timeout=left())
        if left() <= 0:
            call.cancel()
            await asyncio.wait([call], timeout=_GRACE_SECONDS)
            answer = Answer(timer.number, "timeout")
        elif timer.number not in self._calls or call.cancelled():
            answer = Answer(timer.number, "skipped")
        else:
            answer = call.result()
        self._calls.pop(timer.number, None)
        answer.seconds = time.monotonic() - began
        self._worker.answer(answer)

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        """A task that a sample starts belongs to that sample."""
        if timer := self._timer.get(None):
            work = _Stepped(work, partial(self._step, timer))
        return asyncio.Task(work, loop=loop, **options)

    def _step(self, timer: _Timer, step: Callable[..., object], *given: object) -> object:
        """Run a sample's code up to its next await. If that hangs or crashes, the status names the sample."""
        began, worker = time.monotonic(), self._worker
        worker.status.enter(timer.number, began, max(timer.deadline + self._busy, began + _GRACE_SECONDS))
        try:
            return step(*given)
        finally:
            worker.exit_if_forked(None)
            worker.idle(ended := time.monotonic())
            self._busy += ended - began
            timer.deadline -= ended - began


class _Stepped(_Coroutine):
    """A coroutine whose every step goes through `around`."""

    def __init__(self, inner: _Coroutine, around: Callable[..., object]) -> None:
        self._inner, self._around = inner, around

    def send(self, value: object) -> object:
        return self._around(self._inner.send, value)

    def throw(self, *error: object) -> object:
        return self._around(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[object, None, object]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> object:  # anyio, and so httpx, looks at a task's `cr_frame`
        return getattr(self._inner, name)
