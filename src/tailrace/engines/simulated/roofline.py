"""An engine that batches continuously, as arithmetic on its `Costs`. The caller supplies the time."""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from tailrace.engines.simulated.prefixes import Prefixes, Reuse
from tailrace.rollout.engine import Specs

K = TypeVar("K")

DRAFT_ACCEPTANCE = 0.15  # the share of drafted tokens that are right: 4 are checked for 1.6 tokens a step


def with_drafts(specs: Specs, tokens_per_step: float, acceptance: float) -> Specs:
    """An engine that drafts, as one whose costs are those of gaining one token for each sequence.

    At 1.6 tokens a step and an acceptance of 0.15, a step checks 0.6 / 0.15 = 4 drafted tokens for each sequence,
    each at the cost of a token of prefill. One token then takes 1 / 1.6 of that dearer step.
    """
    if tokens_per_step == 1:
        return specs
    costs, drafted = specs.costs, (tokens_per_step - 1) / acceptance
    per_token = replace(
        costs,
        step=costs.step / tokens_per_step,
        sequence=(costs.sequence + drafted * costs.prefill) / tokens_per_step,
        token=costs.token / tokens_per_step,
    )
    return replace(specs, costs=per_token)


@dataclass(eq=False, slots=True)
class _Sequence(Generic[K]):
    key: K
    size: int  # tokens, as of step `since`
    end: int  # its size when it finishes
    reported: int  # its size when it was last reported
    reuse: Reuse | None
    since: int | None = None  # None while it is out of the cache
    prefilled: int = 0  # since it was last reported
    found: int = 0  # in the cache, likewise


class Gain(NamedTuple, Generic[K]):
    """What has happened to a sequence since it was last reported."""

    key: K
    tokens: int
    finished: bool
    prefill_tokens: int
    cached_tokens: int


class Roofline(Generic[K]):
    """Jumps over many decode steps at a time, to the next finish, eviction or report of progress."""

    def __init__(self, specs: Specs, report_every: int) -> None:
        self._specs, self._report_every = specs, report_every
        self._time = 0.0  # when step `_steps` ended
        self._steps = self._last_report = 0  # the decode steps so far, and the one at which it last reported
        self._cached = 0  # the tokens of the running sequences
        self._sequences: dict[K, _Sequence[K]] = {}
        self._running: dict[_Sequence[K], None] = {}
        self._waiting: deque[_Sequence[K]] = deque()
        self._ends: list[tuple[int, int, _Sequence[K]]] = []  # a heap of (last step, order, sequence)
        self._order = itertools.count()
        self.prefixes = Prefixes()

    def add(self, key: K, size: int, tokens: int, now: float, reuse: Reuse | None = None) -> None:
        """Start a sequence of `size` tokens that will gain `tokens` more. Without `reuse`, it is all read in."""
        self._run_until(now)
        sequence = self._sequences[key] = _Sequence(key, size, size + tokens, size, reuse)
        self._waiting.append(sequence)
        self._admit()

    def remove(self, key: K, now: float) -> Gain[K] | None:
        if key not in self._sequences:
            return None
        self._run_until(now)
        sequence = self._sequences.pop(key)
        if sequence.since is None:
            self._waiting.remove(sequence)
        else:
            self._release(sequence)
        self._admit()
        return self._gain(sequence)

    def next_time(self) -> float:
        """When `advance` next has something to do."""
        return self._time + self._seconds(self._steps_to_event()) if self._running else math.inf

    def advance(self) -> list[Gain[K]]:
        """Run until `next_time`."""
        self._run(self._steps_to_event())
        gains = []
        while self._next_end() == self._steps:
            sequence = heapq.heappop(self._ends)[2]
            self._release(sequence)
            gains.append(self._gain(self._sequences.pop(sequence.key)))
        if self._steps >= self._last_report + self._report_every:
            self._last_report = self._steps
            gains += [self._gain(sequence) for sequence in self._running]
        while self._room() < len(self._running) > 1:  # the next step would not fit: evict, but never the last
            newest = next(reversed(self._running))
            self._release(newest)
            self._waiting.appendleft(newest)
            gains.append(self._gain(newest))
        self._admit()
        return gains

    def _room(self) -> float:
        return math.inf if self._specs.max_tokens is None else self._specs.max_tokens - self._cached

    def _next_end(self) -> float:
        while self._ends:
            end, _, sequence = self._ends[0]
            if sequence.since is not None and end == sequence.since + sequence.end - sequence.size:
                return end
            heapq.heappop(self._ends)
        return math.inf

    def _steps_to_event(self) -> int:
        steps = min(self._next_end(), self._last_report + self._report_every) - self._steps
        if len(self._running) > 1:
            steps = min(steps, self._room() / len(self._running))
        return max(int(steps), 0)

    def _slopes(self) -> tuple[float, float]:
        """The next step's seconds, and what each later one adds."""
        costs, count = self._specs.costs, len(self._running)
        return costs.step + costs.sequence * count + costs.token * self._cached, costs.token * count

    def _seconds(self, steps: int) -> float:
        first, growth = self._slopes()
        return steps * (first + growth * (steps - 1) / 2)

    def _run(self, steps: int) -> None:
        self._time += self._seconds(steps)
        self._steps += steps
        self._cached += steps * len(self._running)

    def _run_until(self, now: float) -> None:
        """Finish the step that is under way at `now`. Its number solves `_seconds(steps) = gap`, a quadratic."""
        if not self._running:
            self._time = max(self._time, now)
        elif (gap := now - self._time) > 0:
            first, growth = self._slopes()
            linear = first - growth / 2
            root = linear + math.sqrt(linear**2 + 2 * growth * gap)
            steps = self._steps_to_event()
            self._run(min(math.ceil(2 * gap / root - 1e-9), steps) if root else steps)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._specs.max_sequences:
            if self._running and self._room() <= self._waiting[0].size + len(self._running):
                return
            sequence = self._waiting.popleft()
            sequence.since = self._steps
            self._running[sequence] = None
            found = self._find(sequence.reuse, sequence.size) if sequence.reuse else 0
            self._cached += sequence.size
            sequence.found += found
            sequence.prefilled += sequence.size - found
            self._time += self._specs.costs.prefill * (sequence.size - found)
            last_step = self._steps + sequence.end - sequence.size
            heapq.heappush(self._ends, (last_step, next(self._order), sequence))

    def _find(self, reuse: Reuse, size: int) -> int:
        """The tokens that need no prefill. The last is always read, for its logits."""
        self.prefixes.trim(self._room())
        shared = min(self.prefixes.take(reuse.prompt), reuse.prompt_tokens)
        self.prefixes.keep(reuse.prompt, reuse.prompt_tokens)
        return min(max(self.prefixes.take(reuse.continues), shared), max(size - 1, 0))

    def _release(self, sequence: _Sequence[K]) -> None:
        assert sequence.since is not None
        sequence.size += self._steps - sequence.since
        sequence.since = None
        del self._running[sequence]
        if sequence.reuse:
            self.prefixes.trim(self._room())
            self.prefixes.keep(sequence.reuse.becomes, sequence.size)
        self._cached -= sequence.size

    def _gain(self, sequence: _Sequence[K]) -> Gain[K]:
        size = sequence.size if sequence.since is None else sequence.size + self._steps - sequence.since
        tokens, sequence.reported = size - sequence.reported, size
        prefilled, found, sequence.prefilled, sequence.found = sequence.prefilled, sequence.found, 0, 0
        return Gain(sequence.key, tokens, size == sequence.end and sequence.since is None, prefilled, found)
