"""Runs the user's agent for each sample of a call, within its limits.

The agent runs on the user's loop, or if it is a plain function on a thread. `_Run` is its counterpart on the
engines' loop, where the transcript is kept and each turn meets the scheduler.
"""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from tailrace._checks import describe
from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError, LimitError
from tailrace.rollout.assemble import Assembler, Returned, Samples
from tailrace.rollout.chain import Chain, Completion, seed_of
from tailrace.rollout.chat import ChatFormat, ChatMessage, Conversation
from tailrace.rollout.core.records import Outcome, Turn
from tailrace.rollout.core.scheduler import Scheduler
from tailrace.rollout.coroutines import CLEANUP_SECONDS, Blocked, LoopLost
from tailrace.rollout.endpoint import Chat, Endpoint
from tailrace.rollout.engine import Sampling
from tailrace.rollout.episode import Episode, OnTurn
from tailrace.rollout.scores import UserCode
from tailrace.rollout.threads import Mailbox, UserError
from tailrace.rollout.transcript import Limits, OpenTurn, Transcript
from tailrace.rollout.virtual import Owner

log = logging.getLogger("tailrace")

Agent = Callable[[Episode, Row], object]
LARGEST_REWARD = 3e38  # rewards are stored in float32, where a larger one would be infinite
# The seconds for which an async agent may block the shared loop, before the others start again on a new one.
LONGEST_BLOCK = 10.0


@dataclass(frozen=True, kw_only=True)
class Agents:
    """What all the episodes of a rollout share."""

    agent: Agent
    limits: Limits
    format: ChatFormat | None  # None without a tokenizer
    endpoint: Endpoint
    places: asyncio.Semaphore  # keeps at most `limits.episodes` open at once


class Host(Protocol):
    """What an episode needs of the runtime."""

    scheduler: Scheduler
    user: UserCode
    mailbox: Mailbox  # of the engines' loop

    def wake(self) -> None: ...
    def meaning(self, sampling: Sampling) -> str: ...


async def run_episode(
    agents: Agents, host: Host, assembler: Assembler, owner: Owner, samples: Samples, index: int
) -> Outcome:
    """Fill in one of a group's episodes. Raises `UserError` if it fails."""
    seconds = agents.limits.seconds or math.inf
    async with agents.places:
        while True:
            run, given = _Run(agents, host, assembler, samples, index), None
            try:
                given = await host.user.coroutines.run(
                    run.run_agent(), owner, patience=min(seconds / 2, LONGEST_BLOCK), limit=seconds
                )
            except LoopLost:  # the episode starts again, and its seeds give it the same turns
                continue
            except Blocked as error:
                run.out_of_time(f"it blocks its event loop, in\n{error}")
            except UserError as error:
                if not run.transcript.spent or run.failure:
                    raise UserError(f"episode {run.episode.id}: {run.failure or error}") from error
            finally:
                run.end()
            return run.finish(given)


class _Run:
    """One attempt at an episode. It is the `Runner` that the agent's `Episode` calls."""

    def __init__(
        self, agents: Agents, host: Host, assembler: Assembler, samples: Samples, index: int
    ) -> None:
        self._agents, self._host, self._assembler = agents, host, assembler
        self._samples, self._index = samples, index
        prompt, source = samples.group.prompt, assembler.source
        self.transcript = Transcript(
            prompt=tuple(prompt.tokens),
            limits=agents.limits,
            context=source.context,
            vocabulary=source.vocabulary,
        )
        name = assembler.numbering.id(samples.group.number, index)
        sampling = prompt.sampling or assembler.sampling
        self.episode = Episode(name, prompt.tokens, sampling, assembler.tokenizer, self)
        self.failure: str | None = None
        self._open: dict[OnTurn, tuple[OpenTurn, Turn]] = {}
        self._deferred: dict[OnTurn, tuple[tuple[int, ...], Sampling]] = {}  # until open turns have ended
        self._conversation: Conversation | None = None
        self._credentials: tuple[str, str] | None = None
        self._ended, self._in_thread, self._lock = False, False, threading.Lock()
        # The agent's own time is that with no turn open, on its loop's clock: (the seconds so far, when this
        # stretch began, or None during a turn). It is one tuple, since two threads use it.
        self._clock: Callable[[], float] = float
        self._own_time: tuple[float, float | None] = (0.0, None)

    # Called on the agent's side.

    async def run_agent(self) -> object:
        """Run the agent until it returns or its time is spent. Either way it gets to clean up."""
        self._clock = asyncio.get_running_loop().time
        self._own_time = 0.0, self._clock()
        limit = self._agents.limits.seconds
        work = asyncio.create_task(self._call_agent())
        try:
            while not work.done():
                if limit is not None and self._seconds() >= limit:
                    self.out_of_time(f"it is waiting in\n{_where(work)}")
                    return None
                await asyncio.wait([work], timeout=limit and max(limit - self._seconds(), limit / 64))
            outcome = work.result()
            if isinstance(outcome, UserError):
                raise outcome
            return outcome
        finally:
            if not work.done():
                self._host.mailbox.post(self.end)
                if not self._in_thread:  # a thread cannot be cancelled, but its turns now raise
                    work.cancel()
                # An agent that has spent its time may well be stuck, and its group should not wait for it.
                if self.transcript.spent != "time":
                    await asyncio.wait([work], timeout=CLEANUP_SECONDS)
                    work.cancel()

    async def _call_agent(self) -> object:
        """What the agent returns. An error is returned too, since SystemExit from a task would end the loop."""
        agent, prompt = self._agents.agent, self._samples.group.prompt

        def call() -> object:
            return agent(self.episode, self._assembler.source.row(prompt))

        try:
            self._in_thread = not any(map(inspect.iscoroutinefunction, (agent, type(agent).__call__)))
            outcome = await asyncio.to_thread(call) if self._in_thread else call()
            self._in_thread = False
            return await outcome if isinstance(outcome, Awaitable) else outcome
        except BaseException as error:
            # An agent that hangs in `except` or `finally` might yet have recovered, so its error is only logged.
            handling = isinstance(error, asyncio.CancelledError) and error.__context__
            if handling and self.transcript.spent == "time":
                log.warning("episode %s was then handling %s", self.episode.id, describe(handling))
            return UserError.of(error)

    def messages(self) -> list[ChatMessage]:
        return self._assembler.source.messages(self._samples.group.prompt, self._assembler.tokenizer)

    def conversation(self) -> Conversation:
        if self._agents.format is None:
            raise InputError("chat needs a chat template: give the Rollout a `tokenizer`")
        with self._lock:
            if self._conversation is None:
                prompt = self._assembler.source.chat(self._samples.group.prompt)
                self._conversation = Conversation(self._agents.format, prompt, self.transcript.prompt)
            return self._conversation

    def credentials(self, chat: Chat) -> tuple[str, str]:
        """The endpoint's URL, and a key whose requests go to `chat`."""
        self.conversation()
        with self._lock:
            if self._credentials is None:
                if self._ended:
                    raise LimitError("ended")
                self._credentials = self._agents.endpoint.open(chat)
                # The episode may have ended just now: `end` takes no lock, since the engines' loop must not wait.
                if self._ended:
                    self._agents.endpoint.revoke(self._credentials[1])
            return self._credentials

    def submit(self, ids: tuple[int, ...], sampling: Sampling, on_turn: OnTurn) -> None:
        if self._ended:
            raise LimitError(self.transcript.spent or "ended")
        self._host.mailbox.post(self._submit, ids, sampling, on_turn)

    def cancel(self, on_turn: OnTurn) -> None:
        self._host.mailbox.post(self._drop, on_turn)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def out_of_time(self, how: str) -> None:
        self.transcript.spent = "time"
        log.warning("episode %s has spent its %g s: %s", self.episode.id, self._agents.limits.seconds, how)

    def _seconds(self) -> float:
        past, since = self._own_time
        return past if since is None else past + self._clock() - since

    # Called on the engines' loop.

    def end(self) -> None:
        self._ended = True
        if self._credentials:
            self._agents.endpoint.revoke(self._credentials[1])
        for on_turn in [*self._deferred, *self._open]:
            self._drop(on_turn)
            on_turn(LimitError(self.transcript.spent or "ended"))

    def finish(self, given: object) -> Outcome:
        try:
            if self.failure:
                raise InputError(self.failure)
            columns = _columns(given, self.episode.columns)
        except InputError as error:
            raise UserError(f"episode {self.episode.id}: {error}") from None
        samples, index = self._samples, self._index
        samples.episodes[index], outcome = self.transcript.finish()
        fallback = self._agents.limits.reward if self.transcript.spent else None
        samples.returned[index] = Returned(columns, fallback)
        return replace(outcome, seconds=self._seconds())

    def _submit(self, ids: tuple[int, ...], sampling: Sampling, on_turn: OnTurn) -> None:
        group, assembler = self._samples.group, self._assembler
        try:
            if self._ended or group.verdict is not None:
                raise LimitError(self.transcript.spent or "ended")
            if self.transcript.must_wait(sampling.max_new_tokens):
                self._deferred[on_turn] = ids, sampling
                return
            if self._index == assembler.n:  # the extra, greedy sample that is the group's baseline
                sampling = replace(sampling, temperature=0.0)
            elif sampling is not self.episode.sampling and self._host.meaning(sampling) != assembler.logprobs:
                raise InputError(f"under {sampling}, the engines' logprobs would not be {assembler.logprobs}")
            opened = self.transcript.open(ids, sampling.max_new_tokens)
        except Exception as error:
            on_turn(error)
            return
        turn = Turn(
            group, self._index, opened.budget, given=len(ids), engine=opened.engine, cached=opened.cached
        )
        seed = assembler.numbering.seed_for(group.number, self._index)
        self._samples.completions[turn] = Completion(
            turn,
            Chain(opened.ids),
            seed_of(f"{seed} {opened.number}") if opened.number else seed,
            sampling,
            assembler.tokenizer,
            partial(self._finished, on_turn),
        )
        if self._credentials:
            self._host.user.coroutines.use_real_time()
        self._own_time = self._seconds(), None
        self._open[on_turn] = opened, turn
        self._host.scheduler.submit(turn)
        self._host.wake()

    def _finished(self, on_turn: OnTurn, _: Turn) -> None:
        if on_turn in self._open:
            opened, turn = self._open[on_turn]
            chain = self._pop_open(on_turn).chain
            self.transcript.close(opened, chain, turn.moves)
            on_turn(chain)
            self._resubmit()

    def _drop(self, on_turn: OnTurn) -> None:
        self._deferred.pop(on_turn, None)
        if on_turn in self._open:
            opened, turn = self._open[on_turn]
            self._pop_open(on_turn)
            self.transcript.close(opened, None)
            self._host.scheduler.drop(turn)
            self._host.wake()
            self._resubmit()

    def _resubmit(self) -> None:
        deferred, self._deferred = self._deferred, {}
        for on_turn, (ids, sampling) in deferred.items():
            self._submit(ids, sampling, on_turn)

    def _pop_open(self, on_turn: OnTurn) -> Completion:
        _, turn = self._open.pop(on_turn)
        if not self._open:
            self._own_time = self._seconds(), self._clock()
        return self._samples.completions.pop(turn)


def _columns(given: object, earlier: Mapping[str, Cell]) -> dict[str, object]:
    """What an agent returned, over what it had put in `episode.columns`, as cells."""
    cells = dict(earlier)
    if given is not None:
        cells.update(given if isinstance(given, Mapping) else {"reward": given})
    if (reward := cells.pop("reward", None)) is None:
        return cells
    try:
        number = math.nan if isinstance(reward, str | bytes) else float(reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not abs(number) <= LARGEST_REWARD:
        raise InputError(f"an agent returns a finite reward, a dict of columns or None, not {reward!r:.80}")
    return {"reward": number, **cells}


def _where(task: asyncio.Task[object]) -> str:
    """The lines at which a task's coroutines wait, the innermost last."""
    lines, step = [], getattr(task.get_coro(), "cr_await", None)
    while frame := getattr(step, "cr_frame", None):
        lines.append(f"  {frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}")
        step = getattr(step, "cr_await", None)
    return "\n".join(lines[-6:])
