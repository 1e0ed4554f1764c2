"""The policy `tail`, which keeps engines from waiting for a few long answers.

Turns wait here until an engine has room: the oldest batch first, then the likely-long, then one of each
group before a second of any, so that the first show how long their siblings are. `lengths` forecasts what each
has left, `speeds` finds slow engines, and `placement` says where each turn goes.

A *review* renews all forecasts, and interrupts the running turns for which that pays: to move them when nothing
waits, and otherwise to free their cache for longer ones. It reads every turn, so it comes only after a fixed share
of them has changed. A *survey* reads only the engines, and stops the turns that have overflowed a cache.
"""

from collections.abc import Iterable, Iterator

from tailrace.rollout.core.lengths import Lengths
from tailrace.rollout.core.policies.base import Policy, Waiting
from tailrace.rollout.core.policies.placement import Estimate, Placement
from tailrace.rollout.core.records import EngineState, Group, Turn

GROWTH = 32  # a review or a survey is due when the caches have grown by one part in this many
TURNOVER = 4  # and a review when one turn in this many has come or gone
AGENT_TURNOVER = 64  # but with agents no fewer turns than this, since theirs come and go one at a time


class Tail(Policy):
    def __init__(self, engines: list[EngineState]) -> None:
        super().__init__(engines)
        self._lengths = Lengths()
        self._placement = Placement(engines)
        self._waiting = Waiting()
        self._estimates: dict[Turn, Estimate] = {}  # of every unfinished turn
        self._default = Estimate(1.0, 0.0, 0)  # a new turn's estimate, until its first review
        self._stops: list[Turn] = []
        self._targets: dict[Turn, EngineState] = {}  # of the turns that are being stopped in order to move
        self._moved: list[tuple[Turn, EngineState]] = []  # stopped, and yet to start on their targets
        self._blocked = False  # the first waiting turn fits on no engine
        self._outdated = False  # an engine is new, or has come back with other specs
        self._next_review = self._next_survey = 0  # in tokens generated
        self._turnover_left = self._least_turnover = 0  # how many turns may come or go before a review

    def put(self, groups: list[Group]) -> None:
        for group in groups:
            for turn in group.turns:
                self._put_new(turn)

    def put_turn(self, turn: Turn) -> None:
        self._put_new(turn)
        self._least_turnover = AGENT_TURNOVER

    def put_back(self, turn: Turn) -> None:
        if target := self._targets.pop(turn, None):
            self._moved.append((turn, target))
        else:
            self._wait(turn)

    def turn_ended(self, turn: Turn, engine: EngineState) -> None:
        self._placement.unbook(turn)
        self._placement.read(engine)
        self._blocked = False
        if turn.finish_reason is not None or not turn.wanted:
            self._estimates.pop(turn, None)
            self._targets.pop(turn, None)
            self._turnover_left -= 1
            if turn.wanted and turn.group.call.agents:
                self._lengths.learn_turn(turn)
            elif turn.wanted and turn.group.unfinished == 1:
                self._lengths.learn(turn.group)

    def engine_changed(self, engine: EngineState) -> None:
        self._blocked, self._next_survey = False, 0
        self._outdated |= self._placement.specs[engine.index : engine.index + 1] != [engine.specs]

    def starts(self) -> Iterator[tuple[Turn, EngineState]]:
        if self._outdated:
            booked, self._placement = self._placement.booked, Placement(self.engines)
            self._placement.booked, self._turnover_left, self._outdated = booked, 0, False
        if self._moved:
            yield from self._start_moved()
        if not self._placement.booked and not self._waiting.peek():
            self._estimates.clear()
            self._turnover_left = min(self._turnover_left, self._least_turnover)
            return
        if self._turnover_left <= 0 or self.generated >= self._next_review:
            self._review()
        elif self.generated >= self._next_survey or not self._placement.booked:
            self._survey()
        siblings: dict[Group, list[int]] = {}
        while not self._blocked and (turn := self._waiting.peek()):
            estimate, taken = self._estimates[turn], siblings.setdefault(turn.group, [])
            if engine := self._placement.place(turn, estimate, taken):
                self._placement.book(turn, engine.index, estimate)
                taken.append(engine.index)
                if len(taken) == len(self.engines):
                    taken.clear()
                yield self._waiting.pop(), engine
                self._waiting.rotate(turn.group.call)
            else:
                self._blocked = True

    def stops(self) -> Iterable[Turn]:
        stops, self._stops = self._stops, []
        return stops

    def _put_new(self, turn: Turn) -> None:
        self._estimates[turn] = self._default
        self._wait(turn)
        self._turnover_left -= 1
        self._blocked = False

    def _wait(self, turn: Turn) -> None:
        self._waiting.push(turn, (turn.group.due, -self._estimates[turn].left, turn.index))

    def _start_moved(self) -> Iterator[tuple[Turn, EngineState]]:
        moved, self._moved = self._moved, []
        for turn, engine in moved:
            if turn.wanted and self._placement.fits(turn, engine):
                self._placement.book(turn, engine.index, self._estimates[turn])
                yield turn, engine
            elif turn.wanted:
                self._wait(turn)
            self._placement.read(engine)

    def _survey(self) -> None:
        self._placement.read_all()
        self._blocked = False
        self._next_survey = self.generated + self._interval()
        for engine in self.engines:
            # An engine evicts its newest turns when its cache overflows, and would prefill them again and again.
            if engine.specs.max_tokens and engine.tokens > engine.specs.max_tokens:
                staying = [turn for turn in engine.running if not turn.stopping]
                tokens = sum(turn.size for turn in staying)
                while tokens > engine.specs.max_tokens and len(staying) > 1:
                    tokens -= staying[-1].size
                    self._stops.append(staying.pop())

    def _review(self) -> None:
        self._survey()
        # A shell may note that a turn has finished some time before it reports that it has left.
        unfinished = (turn for turn in self._estimates if turn.wanted and turn.finish_reason is None)
        groups = list({turn.group: None for turn in unfinished})
        if not groups:
            self._placement.booked.clear()
            return
        turns, left = self._lengths.forecast(groups)
        review = self._placement.review(turns, left)
        self._estimates = review.estimates
        newest = min(reversed(turns), key=lambda turn: turn.length) if groups[-1].call.agents else turns[-1]
        self._default = review.estimates[newest]._replace(left=0)
        self._waiting.clear()
        for turn in turns:
            if turn.running_on is None:
                self._wait(turn)
        running = len(self._placement.booked)
        backlog = max(len(turns) - sum(engine.specs.max_sequences for engine in self.engines), 0)
        turnover = (len(turns) + len(self.engines)) // TURNOVER + backlog // 2 + 1
        self._turnover_left = max(turnover, self._least_turnover)
        interval = self._interval() * len(turns) // running if running else 0
        least = GROWTH * (len(turns) + 2 * backlog + len(self.engines))
        self._next_review = self.generated + max(interval, least)
        if running < len(turns):
            self._stops += self._placement.preemptions(review)
        elif not self._stops and not any(turn.stopping for turn in turns):
            self._targets = dict(self._placement.moves(review))
            self._stops += self._targets

    def _interval(self) -> int:
        """The tokens to generate until the next survey."""
        return sum(engine.tokens for engine in self.engines) // GROWTH + GROWTH * len(self.engines)
