"""A training run in virtual time: the real scheduler, on engines that are `Roofline`s."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailrace.engines.simulated.episodes import Agents, RecordedEpisode, RecordedTurn, continues
from tailrace.engines.simulated.prefixes import Prefixes
from tailrace.engines.simulated.roofline import DRAFT_ACCEPTANCE, Gain, Roofline, with_drafts
from tailrace.rollout.core import scheduler
from tailrace.rollout.core.batching import Batching, Delivery
from tailrace.rollout.core.records import Group, Prompt, Turn
from tailrace.rollout.engine import Specs
from tailrace.rollout.meter import Meter


class Draw(NamedTuple):
    """One group of a workload. Only the engines see `lengths`, or the `episodes` that take their place."""

    key: Hashable
    prompt_tokens: int
    lengths: Sequence[int]
    kept: bool = True
    episodes: Sequence[RecordedEpisode] = ()

    def turns(self) -> Sequence[RecordedEpisode]:
        """The turns of each sample."""
        return self.episodes or [[RecordedTurn(self.prompt_tokens, length)] for length in self.lengths]


class Step(NamedTuple):
    """One training step of a simulation."""

    delivery: Delivery
    metrics: dict[str, float]
    loads: list[tuple[float, int, int]]
    trained: float  # the time at which training on it ends


@dataclass(frozen=True, kw_only=True)
class Simulation:
    draws: Sequence[Draw]
    groups: int  # in a batch
    engines: Sequence[Specs]
    max_new_tokens: int
    max_staleness: int = 0
    train_seconds: float = 0.0
    parts: int = 1  # in which a batch is trained on, each for its share of the tokens, as by `in_parts`
    update_weights: bool = False  # after each training step, which interrupts the running samples
    tokens_per_step: float = 1.0  # above 1, the engines check drafts
    draft_acceptance: float = DRAFT_ACCEPTANCE
    lockstep: bool = False  # a batch's episodes all finish a turn, then all call their tools, and so on

    def drafting_engines(self) -> list[Specs]:
        """The engines as they run. A policy is told only `engines`, as with real ones."""
        return [with_drafts(specs, self.tokens_per_step, self.draft_acceptance) for specs in self.engines]

    def run(self, policy: str) -> Iterator[Step]:
        return _Run(self, policy).steps()

    def lower_bound(self) -> float:
        """Seconds that no policy can beat, even one that knows every length.

        A run of batches cannot start before staleness allows, and then needs both its work spread perfectly over
        full engines, and its longest sample run alone.
        """
        specs = self.drafting_engines()[0]
        costs = specs.costs
        kept = [draw for draw in self.draws if draw.kept]
        work, longest = [0.0], []  # in seconds: the running total of work, and each batch's longest sample
        for start in range(0, len(kept), self.groups):
            needs = [need for draw in kept[start : start + self.groups] for need in self._needs(draw)]
            read, lengths, cached, waits = np.array(needs, dtype=float).T
            own = costs.prefill * read + costs.sequence * lengths + costs.token * cached
            steps = [lengths.sum() / specs.max_sequences, cached.sum() / (specs.max_tokens or math.inf)]
            work.append(work[-1] + (own.sum() + costs.step * np.array(steps)) / len(self.engines))
            longest.append((own + costs.step * lengths + waits).max())
        asked, whole = [0.0], 0.0  # when each batch can first be asked for, and when the latest is whole
        exposed = self.train_seconds if self.parts == 1 else 0.0  # at best, parts hide all of the training
        for last in range(len(longest)):
            allowed = [asked[max(first - self.max_staleness, 0)] for first in range(last + 1)]
            spread = (start + np.max(work[last + 1] - work[first]) for first, start in enumerate(allowed))
            whole = max(asked[last], allowed[last] + longest[last], *spread)
            asked.append(max(whole + exposed, asked[last] + self.train_seconds))
        return float(whole)

    def _needs(self, draw: Draw) -> Iterator[tuple[float, float, float, float]]:
        """For each sample: the least prefill, the steps, the cached tokens summed over those, and the tools' time."""
        for episode in draw.turns():
            read = steps = cached = 0.0
            for number, turn in enumerate(episode):
                length = min(turn.length, self.max_new_tokens)
                if continues(episode, number):
                    read += turn.given - episode[number - 1].given - episode[number - 1].length
                else:  # a sibling may have read an episode's prompt
                    read += max(turn.given - draw.prompt_tokens, 0) if draw.episodes else turn.given
                steps += length
                cached += length * (turn.given + (length - 1) / 2)
            yield read, steps, cached, sum(turn.wait for turn in episode)


class _Run:
    def __init__(self, simulation: Simulation, policy: str) -> None:
        self._simulation, self._draws = simulation, simulation.draws
        self._scheduler = scheduler.Scheduler(simulation.engines, policy)
        self._meter = Meter(self._scheduler.engines, 0.0)
        # Real engines report every token. 32 reports for a typical turn serve any policy, and are far quicker.
        lengths = [turn.length for draw in self._draws for episode in draw.turns() for turn in episode]
        report_every = max(int(np.minimum(lengths, simulation.max_new_tokens).mean()) // 32, 1)
        self._engines = [Roofline[Turn](specs, report_every) for specs in simulation.drafting_engines()]
        self._agents = Agents(self._scheduler, simulation.lockstep)
        self._events: list[tuple[float, int]] = []  # a heap of (time, engine); stale unless in `_next_times`
        self._next_times = [math.inf] * len(self._engines)
        self._closed_batches: deque[Delivery] = deque()
        self._ready_groups: deque[Group] = deque()
        self._now = 0.0

    def steps(self) -> Iterator[Step]:
        simulation = self._simulation
        batching = Batching(
            size=simulation.groups,
            total=len(self._draws),
            samples=len(self._draws[0].lengths),
            budget=simulation.max_new_tokens,
            staleness=simulation.max_staleness,
            scored=True,
            agents=bool(self._draws[0].episodes),
        )
        before = self._meter.read(0.0)
        kept = [number for number, draw in enumerate(self._draws) if draw.kept]
        for first in range(0, len(kept), simulation.groups):
            self._scheduler.ask(batching)
            self._run_commands()
            left = self._train_on_early_parts(kept[first : first + simulation.groups])
            while not self._closed_batches:
                self._next_event()
            delivery, after = self._closed_batches.popleft(), self._meter.read(self._now)
            metrics = self._meter.metrics(delivery, before, after)
            metrics["tokens_per_step"] = simulation.tokens_per_step
            yield Step(delivery, metrics, self._meter.take_loads(), self._now + left)
            before = after
            self._train(left)
            if simulation.update_weights:
                self._scheduler.pause()
                self._run_commands()
                for engine in self._engines:
                    engine.prefixes = Prefixes()
                self._scheduler.resume()

    def _train_on_early_parts(self, numbers: list[int]) -> float:
        """Take the batch of these draws. Returns the seconds of training that its last part needs."""
        simulation = self._simulation
        tokens = {number: self._tokens(self._draws[number]) for number in numbers}
        size, total, seconds = math.ceil(simulation.groups / simulation.parts), sum(tokens.values()), 0.0
        for first in range(0, len(numbers), size):
            self._train(seconds)
            count = min(size, len(numbers) - first)
            while len(self._ready_groups) < count:
                self._next_event()
            share = sum(tokens[self._ready_groups.popleft().number] for _ in range(count)) / total
            seconds = share * simulation.train_seconds
        return seconds

    def _tokens(self, draw: Draw) -> int:
        """The tokens that a trainer reads: those of each chain, whose last turn holds them all."""
        return sum(
            turn.given + min(turn.length, self._simulation.max_new_tokens)
            for episode in draw.turns()
            for number, turn in enumerate(episode, 1)
            if number == len(episode) or not continues(episode, number)
        )

    def _train(self, seconds: float) -> None:
        trained = self._now + seconds
        while min(self._engines_time(), self._agents.next_time()) < trained:
            self._next_event()
        self._now = trained

    def _engines_time(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def _next_event(self) -> None:
        if (time := self._agents.next_time()) < self._engines_time():
            self._now = max(self._now, time)
            while self._agents.next_time() == time:
                self._agents.advance()
            self._run_commands()
            return
        time, index = heapq.heappop(self._events)
        if time == self._next_times[index]:
            self._now, self._next_times[index] = max(self._now, time), math.inf
            for gain in self._engines[index].advance():
                self._record(gain, stopped=False)
            self._run_commands(index)

    def _record(self, gain: Gain[Turn], *, stopped: bool) -> None:
        turn, state = gain.key, gain.key.running_on
        self._scheduler.advance(turn, gain.tokens)
        self._meter.work.prefill_tokens += gain.prefill_tokens
        self._meter.work.cached_tokens += gain.cached_tokens
        if gain.finished or stopped:
            assert state is not None
            reason = "length" if turn.length == turn.budget else "stop"
            self._scheduler.end(turn, reason if gain.finished else "abort")
            self._meter.observe(state, self._now)
            if turn.finish_reason:
                self._agents.ended(turn, self._now)

    def _start(self, turn: Turn, engine: Roofline[Turn]) -> None:
        if turn.group.call.agents:
            length, reuse = self._agents.request(turn)
        else:
            length, reuse = self._draws[turn.group.number].lengths[turn.index], None
        engine.add(turn, turn.size, min(length, turn.budget) - turn.length, self._now, reuse)

    def _run_commands(self, *changed: int) -> None:
        touched, withdrawn = set(changed), []
        while commands := self._scheduler.commands():
            for command in commands:
                match command:
                    case scheduler.Start(turn, state):
                        self._start(turn, self._engines[state.index])
                        self._meter.observe(state, self._now)
                        touched.add(state.index)
                    case scheduler.Stop(turn):
                        if gain := self._engines[turn.engine].remove(turn, self._now):
                            self._record(gain, stopped=True)
                        touched.add(turn.engine)
                    case scheduler.Fetch(batching, numbers):
                        draws = [(number, self._draws[number]) for number in numbers]
                        prompts = [Prompt(row, draw.key, range(draw.prompt_tokens)) for row, draw in draws]
                        self._scheduler.issue(batching, prompts)
                    case scheduler.Begin(group):
                        self._agents.begin(group, self._draws[group.number].episodes, self._now)
                    case scheduler.Withdraw(group):
                        withdrawn.append(group)
                    case scheduler.Score(group):
                        self._scheduler.judge(group, "kept" if self._draws[group.number].kept else "filtered")
                    case scheduler.GroupReady(group):
                        self._ready_groups.append(group)
                    case scheduler.BatchClosed(_, delivery):
                        self._closed_batches.append(delivery)
        for group in withdrawn:
            self._agents.withdraw(group, self._now)
        for index in touched:
            time = self._engines[index].next_time()
            if time != self._next_times[index]:
                self._next_times[index] = time
                if time < math.inf:
                    heapq.heappush(self._events, (time, index))
