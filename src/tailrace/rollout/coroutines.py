"""An event loop for the user's async functions, apart from the engines', since any of them may block it.

All calls share one loop, so that an HTTP client made in one works in the next. A watchdog thread times each step
of a task. Say job A calls `time.sleep(60)`, with a patience of 10 s and a limit of 30 s. At second 10 the loop is left
to A, and the other jobs get `LoopLost`, upon which they start again on a new one. At second 30, A gets `Blocked`.
"""

import asyncio
import contextvars
import inspect
import math
import selectors
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Set
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tailrace.rollout.threads import GRACE, USER_THREAD, Mailbox, UserError, post, settle
from tailrace.rollout.virtual import Clock, Events, Owner

T = TypeVar("T")

CLEANUP_SECONDS = 10.0  # for the `finally` blocks of cancelled coroutines
_WATCH_SECONDS = 0.1


class LoopLost(Exception):
    """Another coroutine has blocked the loop that this one was on."""


class Blocked(Exception):
    """The coroutine has blocked its loop for longer than its limit. The message says where."""


def wake(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """From the engines' loop, have any other loop call `function`."""
    loop.send(function) if isinstance(loop, _UserLoop) else post(loop, function)


@dataclass(eq=False)
class _Job:
    work: Awaitable[object]
    owner: Owner
    patience: float  # the seconds for which it may block others
    limit: float  # and for which it may block at all
    future: asyncio.Future[Any]  # on the engines' loop
    task: asyncio.Task[None] | None = None


_JOB = contextvars.ContextVar[_Job]("job")


class Coroutines:
    """Runs jobs on the user's loop, and replaces a loop that is blocked. It is called on the engines' loop."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._loops: list[_UserLoop] = []  # the last is in use, and any others were blocked

    async def run(self, work: Awaitable[T], owner: Owner, *, patience: float, limit: float = math.inf) -> T:
        """Await `work` on the user's loop. Whatever it raises comes as a `UserError`."""
        if not self._loops or self._loops[-1].lost:
            self._loops = [*(loop for loop in self._loops if not loop.is_closed()), _UserLoop(self._clock)]
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._loops[-1].add(_Job(work, owner, patience, limit, future))
        return await future

    def use_real_time(self) -> None:
        """For code that calls the endpoint: it may block its loop on a turn, which needs virtual time to pass."""
        for loop in self._loops:
            loop.use_real_time()

    async def close(self) -> None:
        loops, self._loops = self._loops, []
        for loop in loops:
            loop.retire()
        if loops and not loops[-1].lost:
            try:
                await asyncio.to_thread(loops[-1].join)
            except RuntimeError:  # at the program's exit, executors take no more work
                loops[-1].join()


class _Selector(selectors.DefaultSelector):
    def __init__(self, wait: Callable[[Callable[[float | None], Events], float | None], Events]) -> None:
        super().__init__()
        self._wait = wait

    def select(self, timeout: float | None = None) -> Events:
        return self._wait(super().select, timeout)


class _UserLoop(asyncio.SelectorEventLoop):
    """The loop of the user's coroutines, on a thread of its own.

    With simulated engines it follows their virtual clock, so `await asyncio.sleep(100)` takes no real time. While it
    waits for a socket, thread or process it follows the real clock, so an HTTP call's timeout does not fire early.
    """

    def __init__(self, clock: Clock) -> None:
        self._rollout_clock, self._engines = clock, asyncio.get_running_loop()
        self._sockets = _Selector(self._select)
        self.lost = False
        self._virtual = clock.virtual
        self._jobs: set[_Job] = set()
        self._job_of: weakref.WeakKeyDictionary[object, _Job] = weakref.WeakKeyDictionary()  # by task
        self._busy_since = math.inf
        # Its time is an offset from one of two clocks, and changes between them without a jump.
        self._time: tuple[Callable[[], float], float]
        self._time = (lambda: clock.now) if clock.virtual else time.monotonic, 0.0
        self._threads = 0  # how many threads the jobs are waiting for
        self._sent = self._received = 0  # calls from the engines' loop
        self._processes: weakref.WeakSet[asyncio.SubprocessTransport] = weakref.WeakSet()
        self._timer: asyncio.TimerHandle | None = None
        super().__init__(self._sockets)
        self._mailbox = Mailbox(self)
        self.set_task_factory(self._new_task)
        self._thread = threading.Thread(target=self._serve, name=USER_THREAD, daemon=True)
        self._thread.start()
        threading.Thread(target=self._watchdog, name="tailrace-watch", daemon=True).start()

    # Called on the engines' loop.

    def add(self, job: _Job) -> None:
        def ended(_: object) -> None:
            self._jobs.discard(job)
            if job.future.cancelled() or isinstance(job.future.exception(), LoopLost):
                self.send(lambda: job.task and job.task.cancel())
            if self.lost and not self._jobs:
                self.retire()

        self._jobs.add(job)
        job.future.add_done_callback(ended)
        self.send(lambda: self._start(job))

    def send(self, function: Callable[[], object]) -> None:
        """Have this loop call `function`. No virtual time passes until the loop is idle again."""
        self._sent += 1
        if self._virtual:
            self._rollout_clock.holds[self] = Owner()
        self._mailbox.post(self._receive, function)

    def use_real_time(self) -> None:
        if self._virtual:
            self._virtual = False
            self._follow(time.monotonic)
            self._rollout_clock.holds.pop(self, None)
            self._rollout_clock.outside[self] = Owner()
            post(self, bool)  # wake the loop, which may be waiting for a virtual timer

    def retire(self) -> None:
        """End the loop, once its coroutines have been cancelled and have cleaned up."""
        self.use_real_time()
        self._rollout_clock.outside.pop(self, None)

        async def drain() -> None:
            # The jobs go first, since their cleanup may need the other tasks.
            await _cancel({job.task for job in self._job_of.values() if job.task})
            await _cancel({task for task in asyncio.all_tasks() if task is not asyncio.current_task()})
            self.stop()

        self.send(lambda: self.create_task(drain()))

    def _note_idle(self, received: int, wake: float | None, outside: bool) -> None:
        """Let virtual time pass, up to this loop's next timer, unless it has been sent more since it went idle."""
        clock = self._rollout_clock
        if received == self._sent and self._virtual:
            clock.holds.pop(self, None)
            clock.outside.pop(self, None)
            if outside and self._jobs:
                clock.outside[self] = Owner()
            if self._timer:
                self._timer.cancel()
            self._timer = None if wake is None else self._engines.call_at(wake, self.send, bool)

    def _leave_to(self, blocker: _Job) -> None:
        if self.lost:
            return
        self.lost = True
        self.use_real_time()
        self._rollout_clock.outside[self] = blocker.owner
        for job in self._jobs - {blocker}:
            if not job.future.done():
                job.future.set_exception(LoopLost())
        if not self._jobs:
            self.retire()

    # Called on other threads.

    def join(self) -> None:
        deadline = time.monotonic() + CLEANUP_SECONDS
        while self._thread.is_alive() and not self.lost and time.monotonic() < deadline:
            self._thread.join(_WATCH_SECONDS)

    def _watchdog(self) -> None:
        # One pass of the loop runs a step of many tasks, and each answers only for its own step.
        step, since = (0, math.inf), math.inf
        while self._thread.is_alive():
            time.sleep(_WATCH_SECONDS)
            task = asyncio.current_task(self)
            if step != (step := (id(task), self._busy_since)):
                since = time.monotonic()
            if (job := self._job_of.get(task) if task else None) is None:
                continue
            blocked, overdue = time.monotonic() - since, job.owner.overdue or job.future.done()
            if blocked > (min(GRACE, job.patience) if overdue else job.patience):
                post(self._engines, partial(self._leave_to, job))
            frames = sys._current_frames() if blocked > job.limit else {}  # noqa: SLF001 (Python documents it)
            if frame := frames.get(self._thread.ident or 0):
                settle(job.future, error=Blocked("".join(traceback.format_stack(frame, 3)).rstrip()))
            if self.lost and job.future.done():
                return

    # Called on this loop.

    def time(self) -> float:
        source, offset = self._time
        return source() + offset

    def _receive(self, function: Callable[[], object]) -> None:
        self._received += 1
        function()

    def _follow(self, source: Callable[[], float]) -> None:
        self._time = source, self.time() - source()

    def run_in_executor(
        self, executor: Executor | None, func: Callable[..., T], *args: object
    ) -> asyncio.Future[T]:
        """As `asyncio.to_thread` does, but on a daemon, so that a function that hangs lets the program exit."""

        def run() -> None:
            try:
                settle(future, func(*args))
            except Exception as error:  # a future cannot carry StopIteration
                settle(future, error=UserError.of(error) if isinstance(error, StopIteration) else error)
            except BaseException as error:
                settle(future, error=UserError.of(error))

        def ended(_: object) -> None:
            self._threads -= 1

        future = self.create_future() if executor is None else super().run_in_executor(executor, func, *args)
        self._threads += 1
        future.add_done_callback(ended)
        if executor is None:
            threading.Thread(target=run, name=USER_THREAD, daemon=True).start()
        return future

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return self._started(await super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return self._started(await super().subprocess_shell(*args, **options))

    def _started(self, process: tuple[asyncio.SubprocessTransport, object]) -> object:
        self._processes.add(process[0])  # it may have no pipe, or outlive its pipes
        return process

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **options)
        if job := _JOB.get(None):  # so that a job answers for the tasks that it starts
            self._job_of[task] = job
            # A job's error has a traceback that holds its tasks, so weak keys alone would keep both for ever.
            task.add_done_callback(self._job_of.pop)
        return task

    def _start(self, job: _Job) -> None:
        async def run() -> None:
            try:
                settle(job.future, await job.work)
            except BaseException as error:
                settle(job.future, error=UserError.of(error))

        def ended(_: object) -> None:
            job.task = None
            if inspect.iscoroutine(job.work):
                job.work.close()  # it may have been cancelled before its first step

        context = contextvars.Context()
        context.run(_JOB.set, job)
        job.task = context.run(self.create_task, run())
        job.task.add_done_callback(ended)

    def _select(self, select: Callable[[float | None], Events], timeout: float | None) -> Events:
        self._busy_since = math.inf
        try:
            if not self._virtual:
                if self._time[0] is not time.monotonic:  # `use_real_time` raced with the `_follow` below
                    self._follow(time.monotonic)
                return select(timeout)
            if (events := select(0)) or timeout == 0:
                return events
            # The first socket is the loop's own. With no timer, only something outside can end the wait.
            outside = timeout is None or self._threads > 0 or len(self._sockets.get_map()) > 1
            outside = outside or any(process.get_returncode() is None for process in self._processes)
            wake = None if outside or timeout is None else self._rollout_clock.now + timeout + 1e-6
            received = self._received
            self._follow(time.monotonic if outside else lambda: self._rollout_clock.now)
            post(self._engines, lambda: self._note_idle(received, wake, outside))
            return select(timeout if outside else None)
        finally:
            self._busy_since = time.monotonic()

    def _serve(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # raised by a job's task, so the job gets it too
                self.run_forever()
                break
        self.close()


async def _cancel(tasks: Set[asyncio.Task[object]]) -> None:
    for task in tasks:
        if not task.cancelling():  # a second cancel would cut its cleanup short
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
