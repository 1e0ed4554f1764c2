"""Agents that replay recorded episodes, for the simulator."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engines.simulated.prefixes import Reuse
from tailrace.rollout.core.records import Group, Outcome, Turn
from tailrace.rollout.core.scheduler import Scheduler


class RecordedTurn(NamedTuple):
    given: int  # the whole context
    length: int
    wait: float = 0.0  # the tool's seconds after it


RecordedEpisode = Sequence[RecordedTurn]


def continues(episode: RecordedEpisode, number: int) -> bool:
    """Whether a turn continues the chain of the one before. It cannot if its context is too short to hold that."""
    return number > 0 and episode[number].given >= episode[number - 1].given + episode[number - 1].length


@dataclass(eq=False, slots=True)
class _Round:
    """Episodes that go on together: once all their turns have ended, and then all their tools."""

    generating: int = 0
    done: list["_Episode"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Episode:
    group: Group
    index: int
    recorded: RecordedEpisode
    round: _Round
    turns: list[Turn] = field(default_factory=list)
    chain: object = None  # its name in the caches


class Agents:
    """Each episode goes at its own pace, or in `lockstep` with those of its batch that began with it."""

    def __init__(self, scheduler: Scheduler, lockstep: bool) -> None:
        self._scheduler, self._lockstep = scheduler, lockstep
        self._open: dict[Turn, _Episode] = {}
        self._rounds: dict[int, _Round] = {}  # of the groups that begin at `_began`, by batch
        self._began = 0.0
        self._tools: list[tuple[float, int, _Round]] = []
        self._order = itertools.count()

    def begin(self, group: Group, episodes: Sequence[RecordedEpisode], now: float) -> None:
        if now > self._began:
            self._began, self._rounds = now, {}
        for index, recorded in enumerate(episodes):
            together = self._rounds.setdefault(group.due, _Round()) if self._lockstep else _Round()
            self._submit(_Episode(group, index, recorded, together))

    def request(self, turn: Turn) -> tuple[int, Reuse]:
        """A turn's length, which only the engines see, and its names in their caches."""
        episode, group = self._open[turn], turn.group
        reuse = Reuse(episode.chain, episode.chain, group, min(len(group.prompt.tokens), turn.given))
        return episode.recorded[len(episode.turns) - 1].length, reuse

    def ended(self, turn: Turn, now: float) -> None:
        """A turn has finished, or its group is withdrawn."""
        if episode := self._open.pop(turn, None):
            together = episode.round
            together.generating -= 1
            together.done.append(episode)
            if not together.generating:
                wait = max(one.recorded[len(one.turns) - 1].wait for one in together.done)
                heapq.heappush(self._tools, (now + wait, next(self._order), together))

    def withdraw(self, group: Group, now: float) -> None:
        for turn in [turn for turn in self._open if turn.group is group]:
            self.ended(turn, now)

    def next_time(self) -> float:
        """When the next tool returns."""
        return self._tools[0][0] if self._tools else math.inf

    def advance(self) -> None:
        """Run until `next_time`."""
        together = heapq.heappop(self._tools)[2]
        done, together.done = together.done, []
        for episode in done:
            if episode.group.verdict is not None:
                continue
            if len(turns := episode.turns) < len(episode.recorded):
                self._submit(episode)
                continue
            length, moves = sum(turn.length for turn in turns), sum(turn.moves for turn in turns)
            seconds = sum(turn.wait for turn in episode.recorded)
            outcome = Outcome(length, turns[-1].finish_reason or "stop", moves, len(turns), seconds)
            self._scheduler.end_episode(episode.group, outcome)

    def _submit(self, episode: _Episode) -> None:
        group, number = episode.group, len(episode.turns)
        given = episode.recorded[number].given
        turn = Turn(group, episode.index, group.call.budget, given=given)
        if number:
            turn.engine = episode.turns[-1].engine
        if continues(episode.recorded, number):
            turn.cached = episode.turns[-1].size
        else:
            turn.cached, episode.chain = min(len(group.prompt.tokens), given), object()
        episode.turns.append(turn)
        episode.round.generating += 1
        self._open[turn] = episode
        self._scheduler.submit(turn)
