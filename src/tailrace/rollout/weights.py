"""The versions of the weights, and how an engine comes to hold the current one."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tailrace.errors import EngineError, InputError
from tailrace.rollout.engine import Engine
from tailrace.weights import Weights

T = TypeVar("T")

SUFFIXES = (".safetensors", ".bin")


class WeightSource:
    """One version, known by identity. Those that engines start with, and those synced by the user, have no content."""

    def __init__(self, content: Path | Weights | None = None, before: "WeightSource | None" = None) -> None:
        self.content = content
        adapter = isinstance(content, Weights) and content.adapter
        self._base = before.whole if before and adapter else None
        self._stamps = _stamps(content) if isinstance(content, Path) else set()

    @property
    def whole(self) -> "WeightSource":
        """This version, or for an adapter the weights under it."""
        return self._base or self

    @property
    def changed(self) -> bool:
        """Whether its files have been written again, as by a trainer that saves to the same folder."""
        return isinstance(self.content, Path) and not self._stamps <= _stamps(self.content)

    @property
    def replayable(self) -> bool:
        """Whether an engine that comes late can still load it."""
        return self.content is not None and not self.changed

    def release(self, *successors: "WeightSource") -> None:
        """Let go of the snapshots that the successors do not need. Engines that lag may remember this version."""
        for source in {self, self.whole} - {*successors, *(one.whole for one in successors)}:
            source.content = None


@dataclass(eq=False)
class Holder:
    """An engine, and what it is known to hold."""

    engine: Engine
    weights: WeightSource | None  # None if it is stopped, or a load has not completed
    last_known: WeightSource | None = None  # what it held when it was lost, and holds if it has not restarted
    load_incomplete: bool = False  # a load has failed halfway
    losses: int = field(default=0, init=False)  # how often its weights have become unknown

    def lose(self) -> None:
        """Its weights are unknown until it has been started again, when it may prove to have kept them."""
        self.last_known, self.weights = self.weights or self.last_known, None
        self.losses += 1


class Versions:
    """The current weights and their `number`, which samples record for each token."""

    def __init__(self, seconds: float) -> None:
        """An engine has `seconds` for each load."""
        self.number = 0
        self.first = self.current = WeightSource()
        self._seconds = seconds

    def adopt(self, source: WeightSource) -> None:
        self.current.release(source)
        self.current = source

    async def ask(self, engine: Engine, work: Callable[[], Awaitable[T]]) -> T:
        """Call one of the engine's slow methods, with the deadline of a load."""
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                return await work()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise EngineError(f"{engine!r} gave no answer within {self._seconds:g} s") from None

    async def load(self, holder: Holder, source: WeightSource) -> None:
        """Take an engine that has no work to `source`, by way of the weights under an adapter if it lacks them."""
        for step in _steps(holder, source):
            await self._load(holder, step)

    async def catch_up(self, holder: Holder) -> str | None:
        """Take a running engine to the current version, or else say why it must wait for the next."""
        while holder.weights is not self.current:
            step = _steps(holder, self.current)[0]
            if not step.replayable:
                what = "weights" if step is self.current else "whole weights"
                why = f", since {step.content} has changed" if step.content else ""
                return f"it waits for the next update of the {what}{why}"
            await self._load(holder, step)
            if step.changed:  # while it was being read
                holder.weights = WeightSource()
        return None

    def restarted(self, holder: Holder, *, same_instance: bool) -> None:
        """Work out what an engine holds after a start. A new `WeightSource` stands for weights that are unknown."""
        if same_instance and holder.last_known:
            holder.weights = holder.last_known
        elif self.current.whole is self.first and not (same_instance and holder.load_incomplete):
            holder.weights = self.first
        else:  # a server may have outlived its client, so only a start before any update tells what it holds
            holder.weights = WeightSource()
        holder.last_known, holder.load_incomplete = None, False

    async def _load(self, holder: Holder, source: WeightSource) -> None:
        engine, content, held = holder.engine, source.content, holder.weights
        assert content is not None
        holder.lose()
        holder.last_known, holder.load_incomplete = None, True
        try:
            if isinstance(content, Path):
                await self.ask(engine, lambda: engine.load_weights(content))
            else:
                load = engine.load_adapter if content.adapter else engine.load_snapshot
                await self.ask(engine, lambda: load(content))
        except InputError:  # a refusal changes nothing
            holder.weights, holder.load_incomplete = held, False
            raise
        holder.weights, holder.load_incomplete = source, False


def _steps(holder: Holder, source: WeightSource) -> list[WeightSource]:
    has_base = source.whole is source or (holder.weights and holder.weights.whole is source.whole)
    return [source] if has_base else [source.whole, source]


def _stamps(folder: Path) -> set[tuple[str, int, int]]:
    """The name, size and time of each file of weights."""
    with suppress(OSError):  # whether a folder will do is for the engines to say
        stats = {path.name: path.stat() for path in folder.iterdir() if path.suffix in SUFFIXES}
        return {(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return set()
