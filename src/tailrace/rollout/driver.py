"""The shell that carries out the scheduler's commands on engines. All of it runs on one event loop."""

import asyncio
import inspect
import itertools
import os
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from tailrace.errors import EngineError, InputError, RolloutError
from tailrace.rollout.call import Call
from tailrace.rollout.engine import Engine, Request, Specs
from tailrace.rollout.job import Job
from tailrace.rollout.meter import Meter, Reading
from tailrace.rollout.records import Group, Sample, Slot
from tailrace.rollout.scheduler import Deliver, Fetch, Scheduler, Score, Start, Stop

CANCEL_SECONDS = 10


class Driver:
    def __init__(self, engines: Sequence[Engine], policy: str, peak: float | None = None) -> None:
        self.version = 0
        self._engines, self._policy, self._peak = engines, policy, peak
        self._calls: dict[Job, Call] = {}
        self._starting: list[asyncio.Task[Specs]] = []
        self._running: dict[Sample, asyncio.Task[None]] = {}
        self._scoring: set[asyncio.Task[None]] = set()
        # One thread, so that a user's `score` need not be thread-safe. An async one runs many at a time.
        self._scorer = ThreadPoolExecutor(1, thread_name_prefix="tailrace-score")
        self._attempts = itertools.count(secrets.randbits(62))  # servers may have other clients
        self._finished = 0
        self._due = False
        self._news = asyncio.Event()
        self._broken: BaseException | None = None
        self._mixed: str | None = None  # why the engines' weights differ

    async def start(self) -> None:
        """Start all engines at once. The first failure stops the others."""
        self._loop = asyncio.get_running_loop()
        kinds = Counter(map(type, self._engines))
        places = {kind: itertools.count() for kind in kinds}
        self._starting = [
            asyncio.create_task(engine.start(index=next(places[type(engine)]), count=kinds[type(engine)]))
            for engine in self._engines
        ]
        specs = await asyncio.gather(*self._starting)
        if len(meanings := {spec.logprobs for spec in specs}) > 1:
            raise InputError(
                f"these engines' logprobs mean different things: {' and '.join(sorted(meanings))}"
            )
        self.logprobs = specs[0].logprobs
        # The smallest, so that no sample depends on where it runs.
        self.context = min((spec.context for spec in specs if spec.context), default=None)
        self.vocabulary = min((spec.vocabulary for spec in specs if spec.vocabulary), default=None)
        self._scheduler = Scheduler(specs, self._policy)
        self.meter = Meter(self._scheduler.slots, self._loop.time(), self._peak)

    def reading(self) -> Reading:
        return self.meter.read(self._loop.time())

    async def wait_for(self, call: Call) -> Reading:
        """Ask for the call's next batch, unless that was done before, and wait until it is ready."""
        if not call.job.ended:
            self._calls[call.job] = call
        if call.job.asked < call.handed:
            self._scheduler.ask(call.job)
            self._wake()
        await self._until(lambda: bool(call.ready or self._mixed or call.job.ended))
        if not call.ready:
            raise RolloutError(self._mixed or "this stream is closed; opening a stream closes the one before")
        return self.reading()

    def drop(self, call: Call) -> None:
        self._scheduler.close(call.job)
        self._calls.pop(call.job, None)
        call.ready.clear()
        self._news.set()
        self._wake()

    async def pause(self) -> None:
        if self._scheduler.paused and not self._mixed:
            raise RolloutError("the rollout is already paused")
        self._scheduler.pause()
        self._wake()
        try:
            await self._until(lambda: not self._running)
        except asyncio.CancelledError:
            self.resume(changed=False)
            raise

    def resume(self, *, changed: bool) -> None:
        if changed:
            self.version += 1
            self._mixed = None
        if not self._mixed:
            self._scheduler.resume()
        self._news.set()
        self._wake()

    async def update_weights(self, folder: str | os.PathLike[str]) -> None:
        await self.pause()
        before, changed = self._mixed, False
        mixed: str | None = (
            "an update of the weights did not finish on every engine: call update_weights again"
        )
        try:
            loads = (engine.load_weights(folder) for engine in self._engines)
            outcomes = await asyncio.gather(*loads, return_exceptions=True)
            errors = [outcome for outcome in outcomes if outcome is not None]
            changed = not errors
            if len(errors) == len(outcomes):
                mixed = before
            if errors:
                raise errors[0]
        finally:
            self._mixed = mixed
            self.resume(changed=changed)

    def progress(self) -> dict[str, Any]:
        reading = self.reading()
        engines = [
            {"running": len(slot.running), "tokens": slot.generated, "idle_seconds": reading.idle[slot.index]}
            for slot in self._scheduler.slots
        ]
        return {"seconds": reading.time, "samples": self._finished, "engines": engines}

    async def close(self) -> None:
        self._break(RolloutError("the rollout is closed"))
        tasks = [*self._starting, *self._running.values(), *self._scoring]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._scorer.shutdown(wait=False, cancel_futures=True)
        await asyncio.gather(*(engine.close() for engine in self._engines))

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not self._broken and not ready():
            self._news.clear()
            await self._news.wait()
        if self._broken:
            raise self._broken

    def _break(self, error: BaseException) -> None:
        self._broken = self._broken or error
        self._news.set()

    def _wake(self) -> None:
        """Carry out commands once this turn's events are all in."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._carry_out)

    def _carry_out(self) -> None:
        self._due = False
        try:
            while not self._broken and (commands := self._scheduler.commands()):
                for command in commands:
                    match command:
                        case Start(sample, slot):
                            self._start(sample, slot)
                        case Stop(sample) if sample in self._running:
                            self._running[sample].cancel()
                        case Fetch(job, numbers):
                            self._scheduler.issue(job, self._calls[job].fetch(numbers))
                        case Score(group) if group.verdict is None:
                            task = self._loop.create_task(self._judge(self._calls[group.job], group))
                            self._scoring.add(task)
                            task.add_done_callback(self._scoring.discard)
                        case Deliver(job, delivery) if job in self._calls:
                            self._calls[job].ready.append(delivery)
                            self._news.set()
        except Exception as error:  # nobody awaits a callback, so the waiting users must be told
            self._break(error)

    def _start(self, sample: Sample, slot: Slot) -> None:
        request = self._calls[sample.group.job].request(sample, next(self._attempts))
        if not sample.versions or sample.versions[-1][0] != self.version:
            sample.versions.append((self.version, sample.length))
        task = self._running[sample] = self._loop.create_task(self._run(sample, slot, request))
        # A callback, because a task that is cancelled before its first step runs no code of its own.
        task.add_done_callback(lambda _: self._end(sample, slot, task))
        self.meter.observe(slot, self._loop.time())

    async def _run(self, sample: Sample, slot: Slot, request: Request) -> None:
        engine = self._engines[slot.index]
        try:
            async with aclosing(engine.generate(request)) as results:
                async for result in results:
                    if count := len(result.tokens):
                        if count != len(result.logprobs) or sample.length + count > sample.budget:
                            raise EngineError(
                                f"it sent {count} tokens and {len(result.logprobs)} logprobs, "
                                f"with {sample.budget - sample.length} left in the budget"
                            )
                        tokens, logprobs = _array("q", result.tokens), _array("f", result.logprobs)
                        sample.tokens += tokens
                        sample.logprobs += logprobs
                        self._scheduler.advance(sample, count)
                        self._wake()
                    if result.finish_reason == "abort" and sample.length > request.offset:
                        return
                    if result.finish_reason not in (None, "abort"):
                        sample.finish_reason = result.finish_reason
                        return
            raise EngineError("its stream ended before the sample finished")
        finally:
            if sample.finish_reason is None:
                with suppress(EngineError, TimeoutError):  # a dead engine has nothing left to cancel
                    await asyncio.wait_for(engine.cancel(request.id), CANCEL_SECONDS)

    def _end(self, sample: Sample, slot: Slot, task: asyncio.Task[None]) -> None:
        del self._running[sample]
        if not task.cancelled() and (error := task.exception()):
            self._scheduler.judge(sample.group, "failed", f"engine {slot.index}: {describe(error)}")
        self._finished += sample.finish_reason is not None
        self._scheduler.end(sample, sample.finish_reason or "abort")
        self.meter.observe(slot, self._loop.time())
        if not self._running:
            self._news.set()
        self._wake()

    async def _judge(self, call: Call, group: Group) -> None:
        try:
            if call.score and group.verdict is None:
                rows, baseline = call.batch([group]), None
                greedy = call.rows(group.samples[call.n :], {}) if call.job.samples > call.n else None
                given = await self._apply(call.score, rows)
                if greedy is not None:
                    baseline = await self._apply(call.score, greedy)
                group.scores = call.scores(rows, given, baseline)
            if group.verdict is None:
                rows = call.batch(
                    [group]
                )  # also where nobody reads it, so that bad scores fail this group alone
                kept = call.keep is None or await self._apply(call.keep, rows)
                self._scheduler.judge(group, "kept" if kept else "filtered")
        except Exception as error:
            self._scheduler.judge(group, "failed", f"scoring: {describe(error)}")
        self._wake()

    async def _apply(self, function: Callable[[Any], Any], rows: Any) -> Any:
        outcome = await self._loop.run_in_executor(self._scorer, function, rows)
        return await outcome if inspect.isawaitable(outcome) else outcome


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EngineError | InputError) else f"{type(error).__name__}: {error}"


def _array(code: str, values: Sequence[Any]) -> "array[Any]":
    return array(
        code, values.astype(code, copy=False).tobytes() if isinstance(values, np.ndarray) else values
    )
