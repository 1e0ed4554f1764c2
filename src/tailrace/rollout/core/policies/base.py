"""The interface of a policy, and the two structures that policies are built from."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from tailrace.rollout.core.records import Call, EngineState, Group, Turn

Rank = tuple[int, ...]  # lower comes first


class Policy(ABC):
    def __init__(self, engines: list[EngineState]) -> None:
        self.engines = engines
        self.generated = 0  # tokens so far, on all engines; a policy has no other measure of time

    @abstractmethod
    def put(self, groups: list[Group]) -> None:
        """Take new groups, in issue order."""

    def put_turn(self, turn: Turn) -> None:
        """Take an agent's turn. `turn.engine` has `turn.cached` tokens of its input, unless it is -1."""
        self.put_back(turn)

    @abstractmethod
    def put_back(self, turn: Turn) -> None:
        """Take a turn that was interrupted."""

    @abstractmethod
    def starts(self) -> Iterator[tuple[Turn, EngineState]]:
        """Yield the turns to start now. Each is on its engine by the time that the next is asked for."""

    def turn_ended(self, turn: Turn, engine: EngineState) -> None:  # noqa: B027
        """A turn has left an engine, finished or not."""

    def engine_changed(self, engine: EngineState) -> None:  # noqa: B027
        """An engine is new, or has gone up or down. One that is down has no room, and must get nothing."""

    def stops(self) -> Iterable[Turn]:
        """The running turns to interrupt."""
        return ()


class Waiting:
    """Waiting turns, lowest rank first within each call. Calls are served round-robin, so that none starves."""

    def __init__(self) -> None:
        self._heaps: dict[Call, list[tuple[Rank, int, Turn]]] = {}
        self._arrivals = itertools.count()

    def push(self, turn: Turn, rank: Rank) -> None:
        heapq.heappush(self._heaps.setdefault(turn.group.call, []), (rank, next(self._arrivals), turn))

    def peek(self) -> Turn | None:
        while self._heaps:
            call, heap = next(iter(self._heaps.items()))
            while heap:
                if heap[0][2].wanted:
                    return heap[0][2]
                heapq.heappop(heap)
            del self._heaps[call]
        return None

    def pop(self) -> Turn:
        """Remove the turn that `peek` has just shown."""
        return heapq.heappop(next(iter(self._heaps.values())))[2]

    def clear(self) -> None:
        """Remove every turn, but keep the order of the calls."""
        self._heaps = {call: [] for call in self._heaps}

    def rotate(self, call: Call) -> None:
        """Move a call that has just been served behind the others."""
        if call in self._heaps:
            self._heaps[call] = self._heaps.pop(call)


class Lightest:
    """The engine with the least load, in logarithmic time. Call `touch` when an engine's load falls."""

    def __init__(self, engines: list[EngineState], load: Callable[[EngineState], Rank]) -> None:
        self._engines, self._load = engines, load
        self.rebuild()

    def rebuild(self) -> None:
        self._heap = sorted((self._load(engine), engine.index) for engine in self._engines)

    def touch(self, engine: EngineState) -> None:
        heapq.heappush(self._heap, (self._load(engine), engine.index))
        if len(self._heap) > 4 * len(self._engines) + 16:
            self.rebuild()

    def get(self) -> EngineState:
        while True:
            # An entry is never above its engine's load, so the top one is right once it is up to date.
            noted, index = self._heap[0]
            load = self._load(self._engines[index])
            if load <= noted:
                return self._engines[index]
            heapq.heapreplace(self._heap, (load, index))
