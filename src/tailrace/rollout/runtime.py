"""Carries out the scheduler's commands. All of it runs on the engines' loop, and none of the user's code does."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from tailrace._checks import describe
from tailrace.errors import EngineError, InputError, RolloutError
from tailrace.rollout.agent import Agents, run_episode
from tailrace.rollout.chain import Completion
from tailrace.rollout.core import scheduler
from tailrace.rollout.core.records import Call, EngineState, Group, Turn
from tailrace.rollout.curriculum import Selection
from tailrace.rollout.engine import Engine, Request, Sampling
from tailrace.rollout.meter import Meter, Reading
from tailrace.rollout.pool import Pool
from tailrace.rollout.scores import UserCode
from tailrace.rollout.session import Ready, Session, in_issue_order
from tailrace.rollout.state import Selected
from tailrace.rollout.threads import Mailbox
from tailrace.rollout.updates import Updates
from tailrace.rollout.virtual import Clock

T = TypeVar("T")

CANCEL_SECONDS = 5
# A result costs the driver the same however many tokens it has. So with 256 turns running, engines send 8 at a time.
TURNS_PER_HELD_TOKEN = 32
LONGEST_INTERVAL = 32
LONGEST_INTERVAL_WITH_STOPS = 8  # an engine may miss a stop string, and runs on until its tokens arrive here


class Runtime:
    """The shell of one rollout: it tells the scheduler what engines, prompts and scores do, and obeys it."""

    def __init__(
        self, clock: Clock, policy: str, patience: float, peak: float | None, agents: Agents | None
    ) -> None:
        self._agents = agents
        self.scheduler = scheduler.Scheduler([], policy)
        self.pool = Pool(self.scheduler, patience, self._notify, self._logprob_kinds)
        self.updates = Updates(self, patience)
        self.user = UserCode(clock, patience)
        self._clock, self._peak, self._patience = clock, peak, patience
        self._sessions: dict[Call, Session] = {}
        self._running: dict[Turn, asyncio.Task[None]] = {}
        self._token_objects: dict[int, int] = {}  # see `Completion.request`
        self._interval = 1  # for new requests
        self._finished = 0  # samples
        self._wake_pending = False
        self._changed = asyncio.Event()  # set whenever a condition that `_until` waits for may have come true
        self._error: BaseException | None = None  # what every wait raises from now on
        clock.engines_busy = lambda: (
            bool(self._running) or self.scheduler.paused or not self.scheduler.serving
        )

    async def start(self, engines: Sequence[Engine]) -> None:
        self._loop = asyncio.get_running_loop()
        self.mailbox = Mailbox(self._loop)
        await self.pool.start(engines)
        self.meter = Meter(self.scheduler.engines, self._loop.time(), self._peak)

    def reading(self) -> Reading:
        return self.meter.read(self._loop.time(), None if self._clock.virtual else self._clock.waited)

    def meaning(self, sampling: Sampling) -> str:
        return self.pool.logprobs(sampling)

    def open(self, session: Session) -> None:
        self._sessions[session.batching] = session

    async def wait_for(self, session: Session, groups: int | None = None) -> None:
        """Ask for the session's next batch, unless that was done before, and wait for it or for `groups` of it."""
        session.owner.overdue = session.batching not in self._sessions
        batching, selection = session.batching, session.selection

        def over() -> bool:
            return bool(session.next_ready() or self.pool.outage or session.error or batching.ended) or (
                groups is not None and len(session.placed()) >= groups
            )

        if batching.asked <= session.bookmark.position.number:
            if selection:
                await self._choose(session, selection, selection.ahead())
            self.scheduler.ask(batching)
            self.wake()
        await self._until(lambda: over() or batching.needs_choices)
        while selection and not over():
            await self._choose(session, selection, selection.more())
            await self._until(lambda: over() or batching.needs_choices)

    async def observe(self, session: Session, ready: Ready) -> Selected | None:
        """Show a closed batch to the session's curriculum, if it has one."""
        if session.selection is None or ready.delivery.error:
            return None
        groups = in_issue_order([*ready.placed, *ready.filtered])
        return await self._on_reader(session, partial(session.selection.observe, groups, ready.delivery))

    def drop(self, session: Session) -> None:
        self.scheduler.close(session.batching)
        self._sessions.pop(session.batching, None)
        session.close()
        self._notify()

    async def pause(self) -> None:
        if self.scheduler.paused:
            raise RolloutError("the rollout is already paused")
        self.scheduler.pause()
        self.wake()
        try:
            await self._until(lambda: not self._running)
        except asyncio.CancelledError:
            self.resume()
            raise

    def resume(self) -> None:
        self.scheduler.resume()
        self.wake()

    async def add_engine(self, engine: Engine) -> int:
        index = await self.pool.add(engine)
        self.meter.observe(self.scheduler.engines[index], self._loop.time())
        return index

    async def remove_engine(self, engine: Engine) -> None:
        member = self.pool.retire(engine)
        self.meter.observe(member.state, self._loop.time())
        await self._until(lambda: not member.state.running)
        await self.pool.release(member)

    def progress(self) -> dict[str, Any]:
        reading = self.reading()
        engines = [
            {
                "running": len(member.state.running),
                "capacity": member.state.specs.max_sequences,
                "tokens": member.state.generated,
                "idle_seconds": idle,
                "fault": None if member.state.up else member.fault,
                "model": member.state.specs.model,
            }
            for member, idle in zip(self.pool.members, reading.idle, strict=True)
        ]
        return {"seconds": reading.time, "samples": self._finished, "engines": engines}

    async def close(self) -> None:
        self._fail(RolloutError("the rollout is closed"))
        for session in self._sessions.values():
            session.close()
        await asyncio.sleep(0)  # lets the cancelled episodes answer their agents' open turns
        tasks = list(self._running.values())
        for task in tasks:
            if not task.cancelling():  # a second cancellation would interrupt its call of `engine.cancel`
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(self.pool.close(), self.user.close())
        if self._agents:
            self._agents.endpoint.close()

    async def _choose(self, session: Session, selection: Selection, until: int) -> None:
        if not session.batching.ended and (
            choice := await self._on_reader(session, partial(selection.choose, until, session.owner))
        ):
            self.scheduler.choose(session.batching, *choice)
            self.wake()

    async def _on_reader(self, session: Session, function: Callable[[], T]) -> T | None:
        """Call a function on the session's reader thread. Returns None if the session is closed first."""
        future = session.reader.call(function)
        future.add_done_callback(lambda _: self._changed.set())
        try:
            await self._until(lambda: future.done() or session.owner.closed)
            return future.result() if future.done() else None
        finally:
            future.cancel()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not self._error and not ready():
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    def _logprob_kinds(self) -> list[tuple[Sampling, str]]:
        """Each open call's sampling and kind of logprobs, which an engine that joins must match."""
        return [(one.assembler.sampling, one.assembler.logprobs) for one in self._sessions.values()]

    def _notify(self) -> None:
        self._changed.set()
        self.wake()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()

    def wake(self) -> None:
        """Carry out commands once this pass of the loop has brought all its events."""
        if not self._wake_pending:
            self._wake_pending = True
            self._loop.call_soon(self._carry_out)

    def _carry_out(self) -> None:
        self._wake_pending = False
        try:
            while not self._error and (commands := self.scheduler.commands()):
                # The bound by `patience` keeps an engine that makes a token a second from seeming silent.
                load = (len(self._running) + len(commands)) // TURNS_PER_HELD_TOKEN
                self._interval = max(min(load, LONGEST_INTERVAL, int(self._patience) // 2), 1)
                for command in commands:
                    self._execute(command)
        except Exception as error:  # nobody awaits this callback, so the error goes to the waiting callers
            self._fail(error)

    def _execute(self, command: scheduler.Command) -> None:
        sessions = self._sessions
        match command:
            case scheduler.Start(turn, state):
                self._start(sessions[turn.group.call].completion(turn), state)
            case scheduler.Begin(group) if group.verdict is None:
                for index in range(group.call.samples):
                    sessions[group.call].spawn(self._episode(sessions[group.call], group, index), group)
            case scheduler.Stop(turn) if turn in self._running:
                self._running[turn].cancel()
            case scheduler.Fetch(batching, numbers):
                sessions[batching].spawn(self._fetch(sessions[batching], numbers))
            case scheduler.Score(group) if group.verdict is None:
                sessions[group.call].spawn(self._judge(sessions[group.call], group), group)
            case scheduler.Withdraw(group) if group.call in sessions:
                sessions[group.call].withdraw(group)
                if sessions[group.call].batching.needs_choices:
                    self._changed.set()
            case scheduler.GroupReady(group) if group.call in sessions:
                sessions[group.call].place(group)
                self._changed.set()
            case scheduler.BatchClosed(batching, delivery) if batching in sessions:
                sessions[batching].close_batch(delivery)
                self._changed.set()

    async def _fetch(self, session: Session, numbers: range) -> None:
        try:
            self.scheduler.issue(session.batching, await session.read(numbers))
        except Exception as error:
            session.error = describe(error)
            self._changed.set()
        self.wake()

    async def _episode(self, session: Session, group: Group, index: int) -> None:
        assert self._agents is not None
        try:
            samples = session.samples(group)
            outcome = await run_episode(self._agents, self, session.assembler, session.owner, samples, index)
            self._finished += 1
            if group.verdict is None:
                self.scheduler.end_episode(group, outcome)
        except Exception as error:
            self.scheduler.judge(group, "failed", describe(error))
        self.wake()

    def _start(self, completion: Completion, state: EngineState) -> None:
        turn, interval = completion.turn, self._interval
        if completion.sampling.stop:
            interval = min(interval, LONGEST_INTERVAL_WITH_STOPS)
        request = completion.request(self.pool.request_id(), interval, self._token_objects)
        completion.chain.mark(self.pool.versions.number)
        task = self._running[turn] = self._loop.create_task(self._run(completion, state, request))
        # A callback, because a task that is cancelled before its first step runs no code of its own.
        task.add_done_callback(partial(self._end, completion, state))
        self.meter.observe(state, self._loop.time())

    async def _run(self, completion: Completion, state: EngineState, request: Request) -> None:
        turn, member, work = completion.turn, self.pool.members[state.index], self.meter.work
        # The turn's first `counted` tokens are in `work.step_tokens` or came from earlier requests.
        counted = turn.length
        engine_finished = False  # else the request must be cancelled, as after a stop string
        try:
            async with aclosing(member.engine.generate(request)) as results:
                async for result in results:
                    reason = result.finish_reason
                    if len(result.tokens):
                        stopped = completion.add(result)
                        self.scheduler.advance(turn, len(completion.chain.tokens) - turn.length)
                        self.wake()
                        reason = "stop" if stopped else reason
                    work.prefill_tokens += result.prefill_tokens
                    work.cached_tokens += result.cached_tokens
                    if result.steps:
                        work.steps += result.steps
                        work.step_tokens += turn.length - counted
                        counted = turn.length
                    if reason == "abort" and turn.length > request.offset:  # without progress, it is a fault
                        return
                    if reason not in (None, "abort"):
                        turn.finish_reason = reason
                        engine_finished = result.finish_reason not in (None, "abort")
                        return
            raise EngineError("its stream ended before the sample finished")
        except InputError as error:
            self.scheduler.refuse(turn, f"engine {state.index}: {error}")
        except (Exception, asyncio.CancelledError) as error:
            # A cancellation that we did not ask for is the engine's fault, or the turn would be tried without end.
            if isinstance(error, asyncio.CancelledError) and self._running[turn].cancelling():
                raise
            if turn.finish_reason is None:
                self.scheduler.fault(turn, f"engine {state.index}: {describe(error)}")
            self.pool.fault(member, describe(error))
        finally:
            if not engine_finished:
                try:
                    async with asyncio.timeout(min(CANCEL_SECONDS, self._patience)):
                        await member.engine.cancel(request.id)
                except Exception as error:
                    self.pool.fault(member, f"it could not cancel a request: {describe(error)}")

    def _end(self, completion: Completion, state: EngineState, _: object) -> None:
        turn = completion.turn
        del self._running[turn]
        self._finished += turn.finish_reason is not None and not turn.group.call.agents
        self.scheduler.end(turn, turn.finish_reason or "abort")
        completion.chain.finish_reason, completion.chain.engine = turn.finish_reason, turn.engine
        if turn.finish_reason:
            completion.finished(turn)
        self.meter.observe(state, self._loop.time())
        if not state.running:
            self._changed.set()
        self.wake()

    async def _judge(self, session: Session, group: Group) -> None:
        try:
            kept = await session.scoring.kept(session.samples(group), group.number)
            self.scheduler.judge(group, "kept" if kept else "filtered")
        except Exception as error:
            self.scheduler.judge(group, "failed", f"scoring: {describe(error)}")
        self.wake()
