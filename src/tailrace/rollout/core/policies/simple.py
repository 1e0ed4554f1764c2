"""The placements that other systems use."""

from collections import deque
from collections.abc import Iterator

from tailrace.rollout.core.policies.base import Lightest, Policy, Waiting
from tailrace.rollout.core.records import EngineState, Group, Turn


class Contiguous(Policy):
    """Each engine gets a block of neighbours at once, and queues what it cannot run."""

    def __init__(self, engines: list[EngineState]) -> None:
        super().__init__(engines)
        self._placed: deque[tuple[Turn, EngineState]] = deque()
        self._first = 0  # the engine that gets the next block

    def order(self, groups: list[Group]) -> list[Turn]:
        return [turn for group in groups for turn in group.turns]

    def put(self, groups: list[Group]) -> None:
        turns, count = self.order(groups), len(self.engines)
        blocks = min(count, len(turns))
        for place, turn in enumerate(turns):
            self._placed.append((turn, self.engines[(self._first + place * blocks // len(turns)) % count]))
        self._first += blocks  # or groups that come one at a time would all go to the first engines

    def put_turn(self, turn: Turn) -> None:
        if turn.engine < 0:
            turn.engine = self.first_engine(turn) % len(self.engines)
        self.put_back(turn)

    def first_engine(self, turn: Turn) -> int:
        return turn.group.number

    def put_back(self, turn: Turn) -> None:
        self._placed.append((turn, self.engines[turn.engine]))

    def starts(self) -> Iterator[tuple[Turn, EngineState]]:
        while self._placed:
            turn, engine = self._placed.popleft()
            while not engine.up:
                self._first += 1
                engine = self.engines[self._first % len(self.engines)]
            if turn.wanted:
                yield turn, engine


class Tiled(Contiguous):
    """As `Contiguous`, in the order a0 b0 a1 b1 rather than a0 a1 b0 b1, so that siblings run apart."""

    def order(self, groups: list[Group]) -> list[Turn]:
        return sorted(super().order(groups), key=lambda turn: turn.index)

    def first_engine(self, turn: Turn) -> int:
        return turn.group.number + turn.index


class LeastInFlight(Policy):
    """Each turn goes to the engine with the fewest, and waits here while all are full.

    An agent's later turns stick to the engine of its first, unless that is full.
    """

    def __init__(self, engines: list[EngineState]) -> None:
        super().__init__(engines)
        self._waiting = Waiting()
        self._lightest = Lightest(engines, lambda one: (not one.up, one.room <= 0, len(one.running)))

    def put(self, groups: list[Group]) -> None:
        for group in groups:
            for turn in group.turns:
                self.put_back(turn)

    def put_back(self, turn: Turn) -> None:
        self._waiting.push(turn, (turn.group.number,))

    def turn_ended(self, turn: Turn, engine: EngineState) -> None:
        self._lightest.touch(engine)

    def engine_changed(self, engine: EngineState) -> None:
        self._lightest.touch(engine)

    def starts(self) -> Iterator[tuple[Turn, EngineState]]:
        while (turn := self._waiting.peek()) and (engine := self._lightest.get()).room > 0:
            if turn.cached and turn.engine >= 0 and not turn.length and self.engines[turn.engine].room > 0:
                engine = self.engines[turn.engine]
            yield self._waiting.pop(), engine
            self._waiting.rotate(turn.group.call)


class Queue(LeastInFlight):
    """Engines pull from one shared queue, `prompts` whole groups at a time, whenever they have room."""

    def __init__(self, engines: list[EngineState], prompts: int = 1) -> None:
        super().__init__(engines)
        self._prompts = prompts

    def starts(self) -> Iterator[tuple[Turn, EngineState]]:
        while first := self._waiting.peek():
            engine, call = self._lightest.get(), first.group.call
            if engine.running and engine.room < self._prompts * call.samples:
                return
            groups: set[Group] = set()
            while (turn := self._waiting.peek()) and turn.group.call is call:
                groups.add(turn.group)
                if len(groups) > self._prompts:
                    break
                yield self._waiting.pop(), engine
            self._waiting.rotate(call)
