"""Which turn runs on which engine, and when.

A shell reports events through the methods, then carries out `commands()` until none are left. It answers each
`Fetch` with `issue`, each `Start` with exactly one `end`, and each `Score` with `judge`, as late as it likes.
After `Begin`, it `submit`s each episode's turns, and then calls `end_episode`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tailrace.rollout.core import policies
from tailrace.rollout.core.batching import Batching, Delivery
from tailrace.rollout.core.records import EngineState, Group, Outcome, Prompt, Turn, Verdict
from tailrace.rollout.engine import Specs


class Fetch(NamedTuple):
    """Read the prompts of these groups."""

    batching: Batching
    numbers: range


class Begin(NamedTuple):
    """Run an agent for each of the group's samples."""

    group: Group


class Start(NamedTuple):
    turn: Turn
    engine: EngineState


class Stop(NamedTuple):
    turn: Turn


class Score(NamedTuple):
    group: Group


class Withdraw(NamedTuple):
    """The group will be in no batch, so whatever still works on it can stop."""

    group: Group


class GroupReady(NamedTuple):
    """The group's place in the batch that is forming is sure, though earlier groups may still run."""

    group: Group


class BatchClosed(NamedTuple):
    batching: Batching
    delivery: Delivery


Command = Fetch | Begin | Start | Stop | Score | Withdraw | GroupReady | BatchClosed
ATTEMPTS = 8  # a turn fails its group after this many requests in a row that gave no token


class Scheduler:
    def __init__(self, engines: Sequence[Specs], policy: str) -> None:
        self.engines = [EngineState(index, specs) for index, specs in enumerate(engines)]
        self.paused = False
        self.serving = len(self.engines)  # how many are up
        self._policy = policies.choose(policy)(self.engines)
        self._changed: dict[Batching, None] = {}  # an ordered set: the calls to settle in `commands`
        self._commands: list[Command] = []

    def add(self, specs: Specs) -> EngineState:
        """A new engine, which is not up yet."""
        self.engines.append(EngineState(len(self.engines), specs, up=False))
        self._policy.engine_changed(self.engines[-1])
        return self.engines[-1]

    def set_up(self, engine: EngineState, up: bool) -> None:
        self.serving += up - engine.up
        engine.up = up
        self._policy.engine_changed(engine)

    def evict(self, engine: EngineState) -> None:
        for turn in engine.running:
            self._stop(turn)

    def fault(self, turn: Turn, reason: str) -> None:
        """A turn's request has failed. The shell calls `end` next."""
        turn.faults += 1
        if turn.faults >= ATTEMPTS:
            self.judge(turn.group, "failed", f"{ATTEMPTS} attempts failed, the last with: {reason}")

    def refuse(self, turn: Turn, reason: str) -> None:
        """A turn's engine cannot serve it, though another may. The shell calls `end` next."""
        turn.refusals += (turn.engine,)
        if len(turn.refusals) >= ATTEMPTS or not self._other_engine(turn):
            self.judge(turn.group, "failed", reason)

    def ask(self, batching: Batching) -> None:
        """The user asks for the call's next batch."""
        batching.asked += 1
        self._changed[batching] = None

    def choose(self, batching: Batching, chosen: int, last: bool) -> None:
        """The call's curriculum has chosen this many groups in all. After the `last`, it will choose no more."""
        batching.chosen, batching.total = chosen, chosen if last else None
        self._changed[batching] = None

    def issue(self, batching: Batching, prompts: Sequence[Prompt]) -> None:
        self._launch(batching.issue(prompts))
        self._changed[batching] = None

    def submit(self, turn: Turn) -> None:
        """An agent asks for a turn, which replaces its sample's finished one in `group.turns`."""
        group = turn.group
        group.turns = [one for one in group.turns if one.index != turn.index or not one.finish_reason]
        group.turns.append(turn)
        self._policy.put_turn(turn)

    def drop(self, turn: Turn) -> None:
        turn.dropped = True
        self._stop(turn)
        turn.group.turns = [one for one in turn.group.turns if one is not turn]

    def advance(self, turn: Turn, count: int) -> None:
        """A running turn has gained tokens."""
        engine = turn.running_on
        assert engine is not None
        turn.length += count
        turn.faults = 0
        engine.tokens += count
        engine.generated += count
        self._policy.generated += count

    def end(self, turn: Turn, finish_reason: str) -> None:
        """A turn has left its engine. After "abort" it keeps its tokens and waits to continue."""
        engine, group = turn.running_on, turn.group
        assert engine is not None
        del engine.running[turn]
        engine.tokens -= turn.size
        turn.running_on, turn.stopping = None, False
        if finish_reason != "abort":
            turn.finish_reason = finish_reason
        elif turn.length == turn.budget:
            turn.finish_reason = "length"
        self._policy.turn_ended(turn, engine)
        if not turn.wanted:
            return
        if turn.finish_reason is None:
            self._policy.put_back(turn)
        elif not group.call.agents:
            self.end_episode(group)

    def end_episode(self, group: Group, outcome: Outcome | None = None) -> None:
        """A sample has ended. Only an agent's has an `outcome`: any other is described by its one turn."""
        if outcome:
            group.outcomes.append(outcome)
        group.unfinished -= 1
        if group.unfinished == 0 and group.call.scored:
            self._commands.append(Score(group))
        elif group.unfinished == 0:
            self.judge(group, "kept")

    def judge(self, group: Group, verdict: Verdict, reason: str = "") -> None:
        """Record the group's outcome, unless it has one: a score may arrive after a discard."""
        if group.verdict is None:
            assert isinstance(group.call, Batching)
            group.reason = reason
            group.call.judge(group, verdict)
            self._changed[group.call] = None
            if verdict != "kept":
                self._withdraw(group)

    def close(self, batching: Batching) -> None:
        batching.ended = True
        for group in batching.groups:
            if group.verdict is None:
                group.verdict = "discarded"
                self._withdraw(group)

    def pause(self) -> None:
        """Stop every running turn, and start none until `resume`."""
        self.paused = True
        for engine in self.engines:
            self.evict(engine)

    def resume(self) -> None:
        self.paused = False

    def commands(self) -> list[Command]:
        changed, self._changed = self._changed, {}
        for batching in changed:
            self._settle(batching)
        if self.serving and not self.paused:
            for turn, engine in self._policy.starts():
                refused = engine.index in turn.refusals  # rare enough that no policy needs to know
                self._start(turn, (refused and self._other_engine(turn)) or engine)
            for turn in self._policy.stops():
                self._stop(turn)
        commands, self._commands = self._commands, []
        return commands

    def _settle(self, batching: Batching) -> None:
        ready, discarded, reissued = batching.settle()
        for one in ready:
            self._commands.append(GroupReady(one) if isinstance(one, Group) else BatchClosed(batching, one))
        for group in discarded:
            self._withdraw(group)
        if batching.ended:
            self.close(batching)
        self._launch([group for group in reissued if group.verdict is None])
        if numbers := batching.fetch():
            self._commands.append(Fetch(batching, numbers))

    def _launch(self, groups: list[Group]) -> None:
        for group in groups:
            if group.prompt.fault:
                self.judge(group, "failed", group.prompt.fault)
            elif group.prompt.skipped:
                self.judge(group, "filtered")
        if groups := [group for group in groups if group.verdict is None]:
            if groups[0].call.agents:
                self._commands += map(Begin, groups)
            else:
                self._policy.put(groups)

    def _other_engine(self, turn: Turn) -> EngineState | None:
        """The engine with the most room, of those that have not refused the turn."""
        others = (engine for engine in self.engines if engine.up and engine.index not in turn.refusals)
        return max(others, key=lambda engine: engine.room, default=None)

    def _start(self, turn: Turn, engine: EngineState) -> None:
        group = turn.group
        if group.started is None:
            group.started = group.call.asked
        turn.moves += turn.length > 0 and turn.engine != engine.index
        turn.running_on, turn.engine = engine, engine.index
        engine.running[turn] = None
        engine.tokens += turn.size
        self._commands.append(Start(turn, engine))

    def _stop(self, turn: Turn) -> None:
        if turn.running_on is not None and not turn.stopping:
            turn.stopping = True
            self._commands.append(Stop(turn))

    def _withdraw(self, group: Group) -> None:
        for turn in group.turns:
            self._stop(turn)
        group.turns = []  # a policy drops its waiting turns by itself, as they are no longer `wanted`
        self._commands.append(Withdraw(group))
