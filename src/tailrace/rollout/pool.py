"""The engines' health.

An engine gets work only while it is well and holds the current weights. One that faults rests, is started again
if it fails its health check, and is probed with a real request. Its samples meanwhile continue elsewhere.
"""

import asyncio
import itertools
import logging
import secrets
import statistics
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tailrace._checks import describe
from tailrace.errors import EngineError, InputError
from tailrace.rollout.core.records import EngineState
from tailrace.rollout.core.scheduler import Scheduler
from tailrace.rollout.engine import Engine, Request, Sampling, Specs
from tailrace.rollout.weights import Holder, Versions, WeightSource

log = logging.getLogger("tailrace")

T = TypeVar("T")

BEATS = 60  # checks of each engine within one `patience`
FIRST_REST = 1 / 1200  # of `patience`; it doubles with each fault, up to LONGEST_REST
LONGEST_REST = 1 / 4
LOADING = 10  # times `patience`, for an engine that returns to start or to load weights
CRAWL = 20  # times slower for each sample than the others; a full engine is about 5 times slower than an empty one


@dataclass(eq=False, kw_only=True)
class Member(Holder):
    """An engine in the pool."""

    state: EngineState
    place: dict[str, int]  # the arguments of its `start`
    fault: str = ""  # why it is out of service
    backoff_level: int = 0
    recovering: "asyncio.Task[None] | None" = None
    attempt: asyncio.Lock = field(default_factory=asyncio.Lock)  # held during each attempt at recovery
    watching: "asyncio.Task[None] | None" = None
    pace: float | None = None  # tokens for each running sample and beat, lately


class Pool:
    def __init__(
        self,
        scheduler: Scheduler,
        patience: float,
        changed: Callable[[], None],
        promised: Callable[[], Iterable[tuple[Sampling, str]]],
    ) -> None:
        """`changed` is told of each change of health. `promised` gives the logprobs' kind in each open call."""
        self.members: list[Member] = []
        self.versions = Versions(LOADING * patience)
        self.outage: str | None = None  # set once no engine has served for `patience`
        self._scheduler, self._patience, self._changed = scheduler, patience, changed
        self._promised = promised
        self._warned_of_raw = False
        self._adopted = asyncio.Event()
        self._suspended = False
        self._opened: dict[int, tuple[Engine, int]] = {}  # by id, with the `index` of its start
        self._tasks: set[asyncio.Task[object]] = set()
        self._alarm: asyncio.Task[None] | None = None  # which declares the outage
        self._request_ids = itertools.count(secrets.randbits(62))  # servers may have other clients

    def request_id(self) -> str:
        return f"{next(self._request_ids):016x}"  # of fixed width, since SGLang aborts by prefix

    async def start(self, engines: Sequence[Engine]) -> None:
        """Start them all at once. One that is down joins later, unless all are.

        Any other failure is raised at once, and `close` stops the others.
        """

        async def attempt(engine: Engine, place: dict[str, int]) -> Specs | EngineError:
            try:
                return await engine.start(**place)
            except EngineError as error:
                return error

        kinds = Counter(map(type, engines))
        indices = {kind: itertools.count() for kind in kinds}
        places = [{"index": next(indices[type(one)]), "count": kinds[type(one)]} for one in engines]
        self._opened = {id(one): (one, place["index"]) for one, place in zip(engines, places, strict=True)}
        outcomes = await asyncio.gather(*map(self.spawn, map(attempt, engines, places)))
        if not (specs := [one for one in outcomes if not isinstance(one, EngineError)]):
            raise next(one for one in outcomes if isinstance(one, EngineError))
        # The pool's limits are those of its smallest engine, so that no sample depends on where it runs.
        self.context = min((one.context for one in specs if one.context), default=None)
        self.vocabulary = min((one.vocabulary for one in specs if one.vocabulary), default=None)
        assumed = replace(specs[0], model=None, instance=None, restart_seconds=None)
        for engine, one, place in zip(engines, outcomes, places, strict=True):
            member = self._add_member(engine, assumed if isinstance(one, EngineError) else one, place)
            if isinstance(one, EngineError):
                member.weights = None
                self.fault(member, describe(one))

    async def add(self, engine: Engine) -> int:
        if id(engine) in self._opened:
            raise InputError(f"{engine!r} is already in the pool")
        # The newcomer gets the lowest free index, since an index stands for a GPU.
        taken = {index for other, index in self._opened.values() if type(other) is type(engine)}
        place = {"index": min(set(range(len(taken) + 1)) - taken), "count": len(taken) + 1}
        self._opened[id(engine)] = engine, place["index"]
        try:
            specs = self._compatible(await engine.start(**place))
            await self.versions.catch_up(held := Holder(engine, self.versions.first))
        except BaseException:
            del self._opened[id(engine)]
            await engine.close()
            raise
        return self._add_member(engine, specs, place, held.weights).state.index

    def retire(self, engine: Engine) -> Member:
        """Take an engine's work away for good. `release` closes it."""
        member = next((one for one in self.present if one.engine is engine), None)
        if member is None:
            raise InputError(f"{engine!r} is not in the pool")
        member.state.removed = True
        for task in (member.recovering, member.watching):
            if task:
                task.cancel()
        self._take_out(member, "it was removed", evict=True)
        return member

    async def release(self, member: Member) -> None:
        await asyncio.gather(*filter(None, (member.recovering, member.watching)), return_exceptions=True)
        del self._opened[id(member.engine)]
        await member.engine.close()

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members if not member.state.removed]

    def logprobs(self, sampling: Sampling) -> str:
        """What every engine's logprobs mean under this sampling."""
        meanings = sorted({member.state.specs.meaning(sampling) for member in self.present or self.members})
        if len(meanings) > 1:
            raise InputError(
                f"the engines' logprobs mean different things, {' and '.join(meanings)}: "
                "use one kind of engine, or temperature 1 without top-k and top-p"
            )
        if meanings[0] == "raw" and not self._warned_of_raw:
            self._warned_of_raw = True
            log.warning(
                "the engines' logprobs are from before temperature %g, so they will not match a trainer's: start "
                "vLLM with --logprobs-mode processed_logprobs, or SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB",
                sampling.temperature,
            )
        return meanings[0]

    def fault(self, member: Member, reason: str, *, evict: bool = False) -> None:
        """Give the engine no new work until it has been probed."""
        if member.state.removed:
            return
        if member.state.up:
            log.warning("engine %d is out of service: %r", member.state.index, reason)
        self._take_out(member, reason, evict=evict)
        if member.recovering is None:
            member.recovering = self.spawn(self._recover(member))

    def suspend_recovery(self) -> None:
        """Until the next `adopt`, recover no engine: a start, a load or a probe would cross the user's own work."""
        self._suspended = True

    def adopt(self, source: WeightSource) -> None:
        """Only engines that hold these weights serve from now on."""
        self.versions.adopt(source)
        self._suspended = False
        self._adopted.set()
        self._clear_alarm()  # engines that waited for new weights get a whole `patience` to load them
        for member in self.present:
            if member.weights is not source or not member.state.up:
                self.fault(member, member.fault or "it lacks the current weights", evict=True)
        self._set_alarm()  # there may be no engine left

    def spawn(self, work: Coroutine[object, None, T]) -> "asyncio.Task[T]":
        """A task that `close` ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(engine.close() for engine, _ in self._opened.values()), return_exceptions=True)
        self.versions.current.release()

    def _compatible(self, specs: Specs) -> Specs:
        """Refuse a newcomer that would change what the calls under way return."""
        for sampling, meaning in self._promised():
            if (own := specs.meaning(sampling)) != meaning:
                raise InputError(f"its logprobs are {own}, and those of the batches under way are {meaning}")
        for name in ("context", "vocabulary"):
            if (size := getattr(specs, name)) and size < (least := getattr(self, name) or 0):
                raise InputError(f"its {name} of {size} is below the pool's {least}")
        return specs

    def _add_member(
        self, engine: Engine, specs: Specs, place: dict[str, int], weights: WeightSource | None = None
    ) -> Member:
        member = Member(engine, weights or self.versions.first, state=self._scheduler.add(specs), place=place)
        self.members.append(member)
        member.watching = self.spawn(self._watch(member))
        if member.weights is self.versions.current:
            self._put_in(member)
        else:
            self.fault(member, "it lacks the current weights")
        return member

    def _put_in(self, member: Member) -> None:
        member.fault = ""
        self._clear_alarm()
        self._scheduler.set_up(member.state, True)
        self._changed()

    def _take_out(self, member: Member, reason: str, *, evict: bool) -> None:
        member.fault = reason
        self._scheduler.set_up(member.state, False)
        if evict:
            self._scheduler.evict(member.state)
        self._set_alarm()
        self._changed()

    def _set_alarm(self) -> None:
        if not self._alarm and not self._scheduler.serving:
            self._alarm = self.spawn(self._declare_outage())

    def _clear_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.outage = None

    async def _declare_outage(self) -> None:
        """Set `outage` after `patience` and any restart under way by then. An engine that serves cancels this.

        So with a patience of 120 s, a server that takes 300 s to start is waited for. If that start fails, the
        outage begins at 300 s, though further starts are tried.
        """
        await asyncio.sleep(self._patience)
        launched = [member for member in self.present if member.state.specs.restart_seconds]
        for member in [one for one in launched if one.attempt.locked()]:
            async with member.attempt:
                pass
        faults = "; ".join(f"engine {member.state.index}: {member.fault}" for member in self.members[:4])
        self.outage = f"no engine has served for {self._patience:g} s: {faults}"
        self._changed()

    async def _watch(self, member: Member) -> None:
        """Notice an engine that is dead, silent or crawling. Time without work does not count against it."""
        state, silent, slow = member.state, 0, 0
        while True:
            generated, running = state.generated, min(len(state.running), state.specs.max_sequences)
            await asyncio.sleep(self._patience / BEATS)
            gained, busy = state.generated - generated, bool(running and state.running)
            if busy or gained:
                # For an engine that was idle for a part of the beat, this is a lower bound.
                pace = gained / (running if busy else state.specs.max_sequences)
                member.pace = pace if member.pace is None else 0.9 * member.pace + 0.1 * pace
            silent = silent + 1 if busy and not gained else 0
            slow = slow + 1 if busy and self._crawls(member) else 0
            if silent >= BEATS:
                silence = f"sent no token for {self._patience:g} s"
                for turn in list(state.running):
                    self._scheduler.fault(turn, f"engine {state.index} {silence}")
                self.fault(member, f"it {silence}", evict=True)
            elif slow >= BEATS:
                self.fault(member, f"it is over {CRAWL} times slower than the others", evict=True)
            elif state.up and not self._scheduler.paused:
                member.backoff_level = max(member.backoff_level - (gained > 0 and not slow), 0)
                try:
                    async with asyncio.timeout(self._patience):
                        await member.engine.check()
                except Exception as error:
                    self.fault(member, describe(error), evict=True)
            silent, slow = silent % BEATS, slow % BEATS

    def _crawls(self, member: Member) -> bool:
        # A few neighbours are as good as all, and cost the same in any pool.
        near = self.members[max(member.state.index - 4, 0) : member.state.index + 5]
        paces = [other.pace for other in near if other is not member and other.state.up and other.pace]
        return bool(paces) and (member.pace or 0) * CRAWL < statistics.median(paces)

    async def _recover(self, member: Member) -> None:
        while True:
            rest = min(FIRST_REST * 2 ** min(member.backoff_level, 20), LONGEST_REST)
            await asyncio.sleep(self._patience * rest)
            member.backoff_level += 1
            try:
                while self._suspended or not await self._attempt_recovery(member):
                    self._adopted.clear()
                    await self._adopted.wait()
                if member.weights is self.versions.current:
                    break
            except Exception as error:
                member.fault = describe(error)
        log.info("engine %d is back in service", member.state.index)
        member.recovering = member.pace = None
        self._put_in(member)

    async def _attempt_recovery(self, member: Member) -> bool:
        """Have the engine running on the current weights, and probe it. False if it must wait for the next update."""
        async with member.attempt:
            try:
                async with asyncio.timeout(self._patience):
                    await member.engine.check()
                    if member.state.specs.restart_seconds and member.weights is self.versions.current:
                        with suppress(EngineError):  # only silence counts, as when a server's ranks hang
                            await self._probe(member.engine)
            except Exception:
                member.lose()
            if member.weights is not self.versions.current:
                self._take_out(member, member.fault, evict=True)
            if member.weights is None:
                await self._restart(member)
            if lacks := await self.versions.catch_up(member):
                member.fault = lacks
                return False
            async with asyncio.timeout(self._patience):
                await self._probe(member.engine)
            return True

    async def _restart(self, member: Member) -> None:
        with suppress(Exception):
            await member.engine.close()
        before = member.state.specs
        async with asyncio.timeout(max(LOADING * self._patience, before.restart_seconds or 0)):
            specs = member.state.specs = self._compatible(await member.engine.start(**member.place))
        same = bool(specs.instance) and specs.instance == before.instance
        self.versions.restarted(member, same_instance=same)

    async def _probe(self, engine: Engine) -> None:
        request = Request(id=self.request_id(), tokens=(0,), budget=1)
        async with aclosing(engine.generate(request)) as results:
            if not sum([len(result.tokens) async for result in results]):
                raise EngineError("it answered a probe with no token")
