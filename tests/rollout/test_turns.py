"""The scheduler's guarantees with agents, whose turns come, overlap and go at any time."""

from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace.rollout.core.batching import Batching
from tailrace.rollout.core.policies import POLICIES
from tailrace.rollout.core.records import Group, Outcome, Prompt, Turn
from tailrace.rollout.core.scheduler import BatchClosed, Begin, Fetch, Scheduler, Score, Start, Stop, Withdraw
from tailrace.rollout.engine import Specs

BUDGET = 400
PICK = st.integers(0, 1000)
PICKS = st.lists(PICK, min_size=1, max_size=8)


def one_of(items, pick):
    return items[pick % len(items)]


@dataclass(eq=False)
class Episode:
    group: Group
    index: int
    open: list[Turn] = field(default_factory=list)
    done: list[Turn] = field(default_factory=list)


class Episodes(RuleBasedStateMachine):
    @initialize(
        policy=st.sampled_from([*POLICIES, "tail", "tail", "queue:3"]),
        engines=st.lists(
            st.tuples(st.integers(1, 6), st.sampled_from([None, 50, 900])), min_size=1, max_size=3
        ),
        size=st.integers(1, 3),
        total=st.integers(1, 16),
        samples=st.integers(1, 3),
        staleness=st.integers(0, 2),
        scored=st.booleans(),
        fates=st.lists(st.sampled_from(["kept", "kept", "filtered", "failed"]), min_size=1, max_size=9),
    )
    def begin(self, policy, engines, size, total, samples, staleness, scored, fates):
        self.scheduler = Scheduler(
            [Specs(max_sequences=count, max_tokens=cap) for count, cap in engines], policy
        )
        self.batching = Batching(
            size=size,
            total=total,
            samples=samples,
            budget=BUDGET,
            staleness=staleness,
            scored=scored,
            agents=True,
        )
        fates = [one_of(fates, number) for number in range(total)]
        self.fates = [fate if scored or fate == "failed" else "kept" for fate in fates]
        self.episodes, self.running, self.stopping, self.scoring, self.deliveries = [], [], [], [], []
        self.begun, self.withdrawn, self.dropped, self.first_start, self.gained = {}, set(), set(), {}, {}
        self.asked = -1
        self.ask()

    def carry_out(self):
        while commands := self.scheduler.commands():
            for command in commands:
                match command:
                    case Fetch(batching, numbers):
                        self.scheduler.issue(batching, [Prompt(row, row % 5, range(3)) for row in numbers])
                    case Begin(group):
                        assert group not in self.begun
                        self.begun[group] = [Episode(group, index) for index in range(self.batching.samples)]
                        self.episodes += self.begun[group]
                    case Start(turn, engine):
                        assert engine.up and not self.scheduler.paused
                        assert turn not in self.running and turn not in self.dropped
                        assert turn.group not in self.withdrawn
                        assert turn.finish_reason is None and turn.length < BUDGET
                        self.running.append(turn)
                        self.first_start.setdefault(turn.group, self.asked)
                    case Stop(turn):
                        assert turn in self.running and turn not in self.stopping
                        self.stopping.append(turn)
                    case Score(group):
                        assert group not in self.scoring and group not in self.withdrawn
                        assert not any(episode.group is group for episode in self.episodes)
                        self.scoring.append(group)
                    case Withdraw(group):  # its agents go on until they notice
                        self.withdrawn.add(group)
                    case BatchClosed(_, delivery):
                        self.deliveries.append(delivery)

    def open_turns(self):
        return [turn for episode in self.episodes for turn in episode.open]

    def episode_of(self, turn):
        return self.begun[turn.group][turn.index]

    def gain(self, turn, count):
        count = min(count, BUDGET - turn.length)
        self.gained[turn] = self.gained.get(turn, 0) + count
        self.scheduler.advance(turn, count)

    def end(self, turn, reason):
        self.running.remove(turn)
        if turn in self.stopping:
            self.stopping.remove(turn)
        self.scheduler.end(turn, reason)
        episode = self.episode_of(turn)
        if turn.finish_reason and turn in episode.open:
            episode.open.remove(turn)
            episode.done.append(turn)
        self.carry_out()

    def drop(self, turn):
        self.episode_of(turn).open.remove(turn)
        self.dropped.add(turn)
        self.scheduler.drop(turn)

    @precondition(lambda self: self.asked < len(self.deliveries) and not self.batching.ended)
    @rule()
    def ask(self):
        self.asked += 1
        self.scheduler.ask(self.batching)
        self.carry_out()

    @precondition(lambda self: self.episodes)
    @rule(picks=PICKS, added=st.sampled_from([0, 5, 300]), continues=st.booleans(), together=st.booleans())
    def submit(self, picks, added, continues, together):
        for pick in picks:
            episode = one_of(self.episodes, pick)
            last = episode.done[-1] if episode.done else None
            cached = last.size if last and continues else 3
            engine = last.engine if last else -1
            turn = Turn(
                episode.group, episode.index, BUDGET, given=cached + added, engine=engine, cached=cached
            )
            episode.open.append(turn)
            self.scheduler.submit(turn)
            if not together:
                self.carry_out()
        self.carry_out()

    @precondition(lambda self: self.open_turns())
    @rule(pick=PICK)
    def an_agent_gives_up_a_turn(self, pick):
        self.drop(one_of(self.open_turns(), pick))
        self.carry_out()

    @precondition(lambda self: self.episodes)
    @rule(picks=PICKS)
    def episodes_end(self, picks):
        for pick in picks[: len(self.episodes)]:
            episode = one_of(self.episodes, pick)
            self.episodes.remove(episode)
            for turn in list(episode.open):
                self.drop(turn)
            if self.fates[episode.group.number] == "failed":
                self.scheduler.judge(episode.group, "failed", "its agent raised")
            elif episode.group.verdict is None:
                length = sum(turn.length for turn in episode.done)
                self.scheduler.end_episode(episode.group, Outcome(length, "stop", 0, len(episode.done)))
            self.carry_out()

    @precondition(lambda self: self.episodes)
    @rule(picks=PICKS)
    def whole_groups_run(self, picks):
        """Without such strides, few runs would get as far as a discard."""
        for pick in picks:
            if self.episodes:
                group = one_of(self.episodes, -pick).group
                for episode in [one for one in self.episodes if one.group is group]:
                    self.submit([self.episodes.index(episode)], 5, continues=True, together=False)
                    if episode.open[-1] in self.running:
                        self.finish([self.running.index(episode.open[-1])])
                    self.episodes_end([self.episodes.index(episode)])
                self.judge([-1])

    @precondition(lambda self: self.running)
    @rule(picks=PICKS, count=st.integers(1, BUDGET))
    def advance(self, picks, count):
        for pick in picks:
            self.gain(one_of(self.running, pick), count)
        self.carry_out()

    @precondition(lambda self: self.running)
    @rule(picks=PICKS)
    def finish(self, picks):
        for pick in picks:
            if self.running:
                turn = one_of(self.running, pick)
                self.gain(turn, 1)
                self.end(turn, "stop")

    @precondition(lambda self: self.running)
    @rule(pick=PICK)
    def abort(self, pick):
        self.end(one_of(self.stopping or self.running, pick), "abort")

    @precondition(lambda self: self.scoring)
    @rule(picks=PICKS)
    def judge(self, picks):
        for pick in picks[: len(self.scoring)]:
            group = self.scoring.pop(pick % len(self.scoring))
            self.scheduler.judge(group, self.fates[group.number])
            self.carry_out()

    @rule()
    def pause_or_resume(self):
        if self.scheduler.paused:
            self.scheduler.resume()
        else:
            self.scheduler.pause()
        self.carry_out()

    @rule(pick=PICK, up=st.booleans(), evict=st.booleans())
    def an_engine_goes_or_comes(self, pick, up, evict):
        engine = (
            self.scheduler.add(Specs(max_sequences=2)) if pick == 0 else one_of(self.scheduler.engines, pick)
        )
        self.scheduler.set_up(engine, up)
        if evict:
            self.scheduler.evict(engine)
        self.carry_out()

    @invariant()
    def no_turn_waits_while_all_engines_are_idle(self):
        if self.scheduler.serving and not self.scheduler.paused and not self.running:
            assert all(turn.group in self.withdrawn for turn in self.open_turns())

    @invariant()
    def the_user_never_waits_for_nothing(self):
        if len(self.deliveries) <= self.asked and not self.batching.ended:
            assert self.scoring or any(episode.group not in self.withdrawn for episode in self.episodes)

    @invariant()
    def only_awaited_turns_hold_a_place(self):
        for turn in self.running:
            if self.scheduler.paused or turn in self.dropped or turn.group in self.withdrawn:
                assert turn in self.stopping
        for engine in self.scheduler.engines:
            assert set(engine.running) == {turn for turn in self.running if turn.running_on is engine}
            assert engine.tokens == sum(turn.size for turn in engine.running)

    @invariant()
    def batches_are_the_kept_groups_in_order_whole_and_fresh_enough(self):
        batching, kept = self.batching, [number for number, fate in enumerate(self.fates) if fate == "kept"]
        for index, delivery in enumerate(self.deliveries):
            assert [group.number for group in delivery.groups] == kept[
                index * batching.size : (index + 1) * batching.size
            ]
            for group in delivery.groups:
                lengths = [sum(self.gained[turn] for turn in episode.done) for episode in self.begun[group]]
                assert sorted(outcome.length for outcome in group.outcomes) == sorted(lengths)
                assert self.first_start.get(group, index) >= index - batching.staleness

    def teardown(self):
        """Every turn that is still awaited gets to finish, and then every prompt is accounted for."""
        if not hasattr(self, "batching"):
            return
        self.scheduler.resume()
        self.an_engine_goes_or_comes(1, up=True, evict=False)
        for _ in range(10_000):
            self.no_turn_waits_while_all_engines_are_idle()
            self.the_user_never_waits_for_nothing()
            if self.running:
                self.finish([0])
            elif self.episodes:
                self.episodes_end([0])
            elif self.scoring:
                self.judge([0])
            elif not self.batching.ended:
                self.ask()
            else:
                break
        self.batches_are_the_kept_groups_in_order_whole_and_fresh_enough()
        counts = self.deliveries[-1].counts
        assert [counts[state] for state in ("delivered", "filtered", "failed", "pending")] == [
            self.fates.count(fate) for fate in ("kept", "filtered", "failed", "pending")
        ]


TestEpisodes = Episodes.TestCase
TestEpisodes.settings = settings(max_examples=200, stateful_step_count=50)
