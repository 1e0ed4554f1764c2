"""Runs the user's agent for each sample of a call, within its limits.

The agent runs on the user's loop, or if it is a plain function on a thread. `_Run` is its counterpart on the
engines' loop, where the transcript is kept and each turn meets the scheduler.
"""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from tailrace.errors import InputError, LimitError
from tailrace.rollout.assemble import Assembler, Returned, Samples
from tailrace.rollout.chain import Chain, Completion, seed_of
from tailrace.rollout.core.records import Outcome, Turn
from tailrace.rollout.core.scheduler import Scheduler
from tailrace.rollout.coroutines import CLEANUP_SECONDS, Blocked, LoopLost
from tailrace.rollout.engine import Sampling
from tailrace.rollout.episode import Answer, Episode, Setting
from tailrace.rollout.scores import UserCode
from tailrace.rollout.threads import Mailbox, UserError
from tailrace.rollout.transcript import Limits, OpenTurn, Transcript
from tailrace.rollout.virtual import Owner

log = logging.getLogger("tailrace")

Agent = Callable[[Episode, dict[str, Any]], Any]
LARGEST_REWARD = 3e38  # rewards are stored in float32, where a larger one would be infinite
# The seconds for which an async agent may block the shared loop, before the others start again on a new one.
LONGEST_BLOCK = 10.0


@dataclass(frozen=True, kw_only=True)
class Agents:
    """What all the episodes of a rollout share."""

    agent: Agent
    limits: Limits
    setting: Setting
    places: asyncio.Semaphore  # for `limits.episodes`


class Host(Protocol):
    """What an episode needs of the runtime."""

    scheduler: Scheduler
    user: UserCode
    mailbox: Mailbox  # of the engines' loop

    def wake(self) -> None: ...
    def meaning(self, sampling: Sampling) -> str: ...


async def run_episode(
    agents: Agents,
    host: Host,
    assembler: Assembler,
    owner: Owner,
    samples: Samples,
    index: int,
) -> Outcome:
    """Fill in one of a group's episodes. Raises `UserError` if it fails."""
    seconds = agents.limits.seconds or math.inf
    async with agents.places:
        while True:
            run, given = _Run(agents, host, assembler, samples, index), None
            try:
                given = await host.user.coroutines.run(
                    run.act(), owner, patience=min(seconds / 2, LONGEST_BLOCK), limit=seconds
                )
            except LoopLost:  # its seeds are the same, so its turns will be too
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
    def __init__(
        self,
        agents: Agents,
        host: Host,
        assembler: Assembler,
        samples: Samples,
        index: int,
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
        self.episode = Episode(
            id=assembler.numbering.id(samples.group.number, index),
            prompt_ids=prompt.tokens,
            messages=partial(source.messages, prompt, assembler.tokenizer),
            chat=partial(source.chat, prompt),
            sampling=prompt.sampling or assembler.sampling,
            setting=agents.setting,
            turns=self,
        )
        self.failure: str | None = None
        self._open: dict[Answer, tuple[OpenTurn, Turn]] = {}
        self._deferred: dict[Answer, tuple[tuple[int, ...], Sampling]] = {}  # until open turns have ended
        self._ended = False
        # The agent's own time, on its loop's clock: what is past, and since when it has had no turn open.
        self._clock: Callable[[], float] = float
        self._own: tuple[float, float | None] = (0.0, None)

    # Called on the agent's side.

    async def act(self) -> object:
        """Run the agent until it returns or its time is spent. Either way it gets to clean up."""
        self._clock = asyncio.get_running_loop().time
        self._own = 0.0, self._clock()
        limit = self._agents.limits.seconds
        work, plain = self._call()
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
                if not plain():  # a thread cannot be cancelled, but its turns now raise
                    work.cancel()
                # One that has spent its time may well be stuck, and its group should not wait for it.
                if self.transcript.spent != "time":
                    await asyncio.wait([work], timeout=CLEANUP_SECONDS)
                    work.cancel()

    def _call(self) -> "tuple[asyncio.Task[object], Callable[[], bool]]":
        """The agent's task, and whether it is in a thread just now."""
        agent, in_thread = self._agents.agent, False

        def call() -> object:
            return agent(self.episode, self._assembler.source.row(self._samples.group.prompt))

        async def work() -> object:
            nonlocal in_thread
            try:
                in_thread = not (
                    inspect.iscoroutinefunction(agent) or inspect.iscoroutinefunction(type(agent).__call__)
                )
                outcome = await asyncio.to_thread(call) if in_thread else call()
                in_thread = False
                return await outcome if isinstance(outcome, Awaitable) else outcome
            except BaseException as error:
                return UserError.of(error)

        return asyncio.create_task(work()), lambda: in_thread

    def submit(self, ids: tuple[int, ...], sampling: Sampling, answer: Answer) -> None:
        if self._ended:
            raise LimitError(self.transcript.spent or "ended")
        self._host.mailbox.post(self._submit, ids, sampling, answer)

    def cancel(self, answer: Answer) -> None:
        self._host.mailbox.post(self._drop, answer)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def out_of_time(self, how: str) -> None:
        self.transcript.spent = "time"
        log.warning("episode %s has spent its %g s: %s", self.episode.id, self._agents.limits.seconds, how)

    def _seconds(self) -> float:
        past, since = self._own
        return past if since is None else past + self._clock() - since

    # Called on the engines' loop.

    def end(self) -> None:
        self._ended = True
        self.episode._end()
        for answer in [*self._deferred, *self._open]:
            self._drop(answer)
            answer(LimitError(self.transcript.spent or "ended"))

    def finish(self, given: object) -> Outcome:
        try:
            if self.failure:
                raise InputError(self.failure)
            columns = _columns(given, self.episode.columns)
        except InputError as error:
            raise UserError(f"episode {self.episode.id}: {error}") from None
        samples, index = self._samples, self._index
        samples.episodes[index], outcome = self.transcript.finish()
        samples.returned[index] = Returned(
            columns, self._agents.limits.reward if self.transcript.spent else None
        )
        return replace(outcome, seconds=self._seconds())

    def _submit(self, ids: tuple[int, ...], sampling: Sampling, answer: Answer) -> None:
        group, assembler = self._samples.group, self._assembler
        try:
            if self._ended or group.verdict is not None:
                raise LimitError(self.transcript.spent or "ended")
            if self.transcript.must_wait(sampling.max_new_tokens):
                self._deferred[answer] = ids, sampling
                return
            if self._index == assembler.n:  # the baseline
                sampling = replace(sampling, temperature=0.0)
            elif sampling is not self.episode.sampling and self._host.meaning(sampling) != assembler.logprobs:
                raise InputError(f"under {sampling}, the engines' logprobs would not be {assembler.logprobs}")
            opening = self.transcript.open(ids, sampling.max_new_tokens)
        except Exception as error:
            answer(error)
            return
        turn = Turn(
            group, self._index, opening.budget, given=len(ids), engine=opening.engine, cached=opening.cached
        )
        seed = assembler.numbering.seed_for(group.number, self._index)
        self._samples.completions[turn] = Completion(
            turn,
            Chain(opening.ids),
            seed_of(f"{seed} {opening.number}") if opening.number else seed,
            sampling,
            assembler.tokenizer,
            partial(self._finished, answer),
        )
        if self.episode._opened:
            self._host.user.coroutines.use_real_time()
        self._own = self._seconds(), None
        self._open[answer] = opening, turn
        self._host.scheduler.submit(turn)
        self._host.wake()

    def _finished(self, answer: Answer, _: Turn) -> None:
        if answer in self._open:
            opening, turn = self._open[answer]
            chain = self._forget(answer).chain
            self.transcript.close(opening, chain, turn.moves)
            answer(chain)
            self._resubmit()

    def _drop(self, answer: Answer) -> None:
        self._deferred.pop(answer, None)
        if answer in self._open:
            opening, turn = self._open[answer]
            self._forget(answer)
            self.transcript.close(opening, None)
            self._host.scheduler.drop(turn)
            self._host.wake()
            self._resubmit()

    def _resubmit(self) -> None:
        deferred, self._deferred = self._deferred, {}
        for answer, (ids, sampling) in deferred.items():
            self._submit(ids, sampling, answer)

    def _forget(self, answer: Answer) -> Completion:
        _, turn = self._open.pop(answer)
        if not self._open:
            self._own = self._seconds(), self._clock()
        return self._samples.completions.pop(turn)


def _columns(given: Any, earlier: Mapping[str, Any]) -> dict[str, object]:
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


def _where(task: "asyncio.Task[object]") -> str:
    """The lines at which a task's coroutines wait, the innermost last."""
    lines, step = [], getattr(task.get_coro(), "cr_await", None)
    while frame := getattr(step, "cr_frame", None):
        lines.append(f"  {frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}")
        step = getattr(step, "cr_await", None)
    return "\n".join(lines[-6:])
