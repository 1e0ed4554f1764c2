"""The times at which engines generate nothing: an update of the weights, a `paused` block, and sleep."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tailrace._checks import describe
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.meter import Meter
from tailrace.rollout.pool import Member, Pool
from tailrace.rollout.weights import WeightSource
from tailrace.weights import Weights


class Pausable(Protocol):
    pool: Pool
    meter: Meter

    async def pause(self) -> None: ...

    def resume(self) -> None: ...


class Updates:
    """Each update pauses the runtime, works on the engines, and has the pool adopt the weights that result."""

    def __init__(self, runtime: Pausable, patience: float) -> None:
        self._runtime, self._pool, self._patience = runtime, runtime.pool, patience
        self._versions = runtime.pool.versions
        self._paused_at = 0.0
        self._synced: dict[Member, int] = {}  # in a `paused` block: the running engines, and their `losses`
        self._sleepers: list[Member] = []
        # While the engines fall asleep: the error of each, if any.
        self._releases: asyncio.Future[list[BaseException | None]] | None = None
        self._deferred: list[WeightSource] | None = None  # the updates since the engines fell asleep

    async def update(self, content: Path | Weights) -> None:
        await self._vet(content)
        if self._deferred is not None:
            before = self._deferred[-1] if self._deferred else self._versions.current
            self._deferred.append(source := WeightSource(content, before))
            if before is not self._versions.current:
                before.release(source, self._versions.current)
            self._versions.number += 1
            return
        await self._pause()
        try:
            self._versions.number += 1
            await self._load(WeightSource(content, self._versions.current), counted=1)
        finally:
            self._resume()

    async def begin_sync(self) -> None:
        """The user has the engines, which are idle, until `end_sync`."""
        await self._pause()
        self._pool.suspend_recovery()
        self._synced = {one: one.losses for one in self._pool.present if one.weights is not None}

    async def end_sync(self, well: bool) -> None:
        """Only engines that ran throughout were synced. After a failure, none is known to be."""
        source = WeightSource()
        members = [member for member, losses in self._synced.items() if member.losses == losses]

        async def finish(member: Member) -> None:
            try:
                await self._versions.ask(member.engine, member.engine.drop_cache)
                member.weights = source
            except Exception as error:
                member.fault = f"it did not drop its cache: {describe(error)}"

        try:
            for member in members:
                member.weights = WeightSource()
            await self._each(members if well else [], finish)
        finally:
            self._versions.number += 1
            self._pool.adopt(source)
            self._resume()

    async def sleep(self) -> None:
        """Pause, and set the engines releasing their memory. `fall_asleep` waits for that, and `wake` must follow."""
        await self._runtime.pause()
        self._pool.suspend_recovery()
        self._deferred = []

        async def put_to_sleep(member: Member) -> None:
            async with member.attempt:  # a start or a load that is under way takes memory too
                if member.weights is None:
                    return await self._stop(member, member.fault)
                try:
                    await self._versions.ask(member.engine, member.engine.release_memory)
                    self._sleepers.append(member)
                except InputError:
                    raise
                except Exception as error:
                    await self._stop(member, f"it did not release its memory: {describe(error)}")

        self._releases = asyncio.gather(
            *(self._pool.spawn(put_to_sleep(member)) for member in self._pool.present), return_exceptions=True
        )

    async def fall_asleep(self) -> None:
        assert self._releases is not None
        # Shielded, so that after Ctrl-C `wake` still learns which engines sleep.
        if refusal := next(filter(None, await asyncio.shield(self._releases)), None):
            raise refusal

    async def wake(self) -> None:
        """Restore the engines, and load the latest update of the meantime."""

        async def restore(member: Member) -> None:
            try:
                await self._versions.ask(member.engine, member.engine.restore_memory)
            except Exception as error:
                await self._stop(member, f"it did not wake: {describe(error)}")

        assert self._releases is not None
        await self._releases
        sleepers, self._sleepers = [one for one in self._sleepers if not one.state.removed], []
        await asyncio.gather(*(self._pool.spawn(restore(member)) for member in sleepers))
        deferred, self._deferred, self._paused_at = self._deferred, None, _now()
        if not deferred:
            self._pool.adopt(self._versions.current)
            return self._runtime.resume()
        try:
            await self._load(deferred[-1], counted=len(deferred))
        finally:
            self._resume()

    async def logprobs(self, sequences: Sequence[Sequence[int]]) -> dict[int, list[Sequence[float]] | str]:
        """Each engine's logprobs for the sequences, or why it gave none."""
        if self._deferred is not None:
            raise RolloutError("the engines are asleep: check for drift after the `asleep` block")
        members = [member for member in self._pool.present if member.state.up]
        found: dict[int, list[Sequence[float]] | str] = {
            member.state.index: "no answer in time" if member.state.up else member.fault
            for member in self._pool.present
        }

        async def score(member: Member) -> None:
            try:
                async with asyncio.timeout(self._patience):
                    found[member.state.index] = [await member.engine.token_logprobs(one) for one in sequences]
            except Exception as error:
                found[member.state.index] = describe(error)

        await self._each(members, score)
        return found

    async def _vet(self, content: Path | Weights) -> None:
        """Raise the first refusal. An engine that fails otherwise is left for the load to find."""
        running = [member for member in self._pool.present if member.weights is not None]
        errors = await self._each(
            [member for member in running if member.state.up] or running,
            lambda member: self._versions.ask(member.engine, lambda: member.engine.vet_weights(content)),
        )
        if refusal := next((error for error in errors if isinstance(error, InputError)), None):
            raise refusal

    async def _load(self, source: WeightSource, counted: int) -> None:
        """Load on the engines in service; the others catch up later. If all fail, undo `counted` versions."""

        async def load(member: Member) -> None:
            try:
                await self._versions.load(member, source)
            except Exception as error:
                member.fault = f"it did not load {source.content}: {describe(error)}"
                raise

        members = [member for member in self._pool.present if member.state.up]
        try:
            errors = await self._each(members, load)
            if members and len(errors) == len(members):
                refused, source = source, self._versions.current
                refused.release(source)
                self._versions.number -= counted
                raise errors[0]
        finally:
            self._pool.adopt(source)

    async def _each(
        self, members: list[Member], work: Callable[[Member], Awaitable[object]]
    ) -> list[BaseException]:
        """Work on all at once, and return the errors. After the first success, the rest have `patience` more."""

        async def run(member: Member) -> None:
            await work(member)

        tasks = [self._pool.spawn(run(member)) for member in members]
        try:
            pending = set(tasks)
            while pending and not any(task.done() and not task.exception() for task in tasks):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending:
                await asyncio.wait(pending, timeout=self._patience)
            return [error for task in tasks if task.done() and (error := task.exception())]
        finally:
            for task in tasks:
                task.cancel()

    async def _stop(self, member: Member, reason: str) -> None:
        """Close an engine, which frees its memory too. It is started again once the engines are awake."""
        member.lose()
        self._pool.fault(member, reason)
        with suppress(Exception):
            await self._versions.ask(member.engine, member.engine.close)

    async def _pause(self) -> None:
        began = _now()
        await self._runtime.pause()
        self._paused_at = began

    def _resume(self) -> None:
        work = self._runtime.meter.work
        work.update_seconds = (work.update_seconds or 0) + _now() - self._paused_at
        self._runtime.resume()


def _now() -> float:
    return asyncio.get_running_loop().time()
