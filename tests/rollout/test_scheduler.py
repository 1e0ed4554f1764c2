"""The scheduler's guarantees, under any order of events."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace.rollout.core.batching import Batching
from tailrace.rollout.core.policies import POLICIES
from tailrace.rollout.core.records import Prompt
from tailrace.rollout.core.scheduler import (
    BatchClosed,
    Fetch,
    GroupReady,
    Scheduler,
    Score,
    Start,
    Stop,
    Withdraw,
)
from tailrace.rollout.engine import Specs

BUDGET = 400
PICK = st.integers(0, 1000)


class User:
    """What the caller of one batching has seen, kept apart from the call's own books."""

    def __init__(self, batching, fates):
        self.batching, self.fates = batching, fates
        self.asked, self.deliveries, self.closed = -1, [], False

    def fate(self, number):
        return self.fates[number % len(self.fates)]

    @property
    def waiting(self):
        ended = self.deliveries and not self.deliveries[-1].groups
        return not (self.closed or ended) and len(self.deliveries) <= self.asked

    @property
    def may_ask(self):
        return not self.closed and self.asked < len(self.deliveries)


class Rollouts(RuleBasedStateMachine):
    @initialize(
        policy=st.sampled_from([*POLICIES, "queue:3"]),
        engines=st.lists(
            st.tuples(st.integers(1, 6), st.sampled_from([None, 50, 900])), min_size=1, max_size=3
        ),
        slow_reads=st.booleans(),
        size=st.integers(1, 4),
        total=st.integers(1, 24),
        samples=st.integers(1, 3),
        staleness=st.integers(0, 3),
        fates=st.lists(
            st.sampled_from(["kept", "kept", "filtered", "failed", "unservable"]), min_size=1, max_size=9
        ),
    )
    def begin(self, policy, engines, slow_reads, size, total, samples, staleness, fates):
        self.slow_reads, self.reading, self.stuck, self.placed = slow_reads, {}, [], []
        self.scheduler = Scheduler(
            [Specs(max_sequences=count, max_tokens=cap) for count, cap in engines], policy
        )
        batching = Batching(
            size=size, total=total, samples=samples, budget=BUDGET, staleness=staleness, scored=True
        )
        self.users = {batching: User(batching, fates)}
        self.stream = self.users[batching]
        self.running, self.stopping, self.scoring, self.first_start, self.gained = [], [], [], {}, {}
        self.ask()

    def carry_out(self):
        while commands := self.scheduler.commands():
            for command in commands:
                match command:
                    case Fetch(batching, numbers):
                        assert batching not in self.reading
                        self.reading[batching] = numbers
                        if not self.slow_reads:
                            self.read(batching, len(numbers))
                    case Start(sample, engine):
                        assert engine.up
                        assert not self.scheduler.paused
                        assert sample not in self.running
                        assert sample.finish_reason is None and sample.length < BUDGET
                        self.running.append(sample)
                        self.first_start.setdefault(sample, self.users[sample.group.call].asked)
                    case Stop(sample):
                        assert sample in self.running and sample not in self.stopping
                        self.stopping.append(sample)
                    case Score(group):
                        self.scoring.append(group)
                    case BatchClosed(batching, delivery):
                        self.users[batching].deliveries.append(delivery)
                        placed = [group for group in self.placed if group.call is batching]
                        assert delivery.groups == sorted(placed, key=lambda group: group.number)
                        self.placed = [group for group in self.placed if group.call is not batching]
                    case GroupReady(group):
                        self.placed.append(group)
                    case Withdraw(group) if group in self.stuck:
                        self.stuck.remove(group)

    def read(self, batching, count):
        prompts = [
            Prompt(
                row, row % 5, range(3), fault="no" if self.users[batching].fate(row) == "unservable" else None
            )
            for row in self.reading.pop(batching)[:count]
        ]
        self.scheduler.issue(batching, prompts)

    @precondition(lambda self: self.reading)
    @rule(pick=PICK, count=st.integers(1, 9))
    def some_prompts_are_read_late(self, pick, count):
        self.read(list(self.reading)[pick % len(self.reading)], count)
        self.carry_out()

    @precondition(lambda self: self.scoring)
    @rule(pick=PICK)
    def a_score_never_comes(self, pick):
        group = self.scoring.pop(pick % len(self.scoring))
        self.stuck += [group] * (group.verdict is None)

    def held_up(self, user):
        """A score that never comes may hold up its own batching, and no other."""
        return any(group.call is user.batching for group in self.stuck)

    def end(self, sample, reason):
        self.running.remove(sample)
        if sample in self.stopping:
            self.stopping.remove(sample)
        self.scheduler.end(sample, reason)
        self.carry_out()

    def gain(self, sample, count):
        count = min(count, BUDGET - sample.length)
        self.gained[sample] = self.gained.get(sample, 0) + count
        self.scheduler.advance(sample, count)

    @precondition(lambda self: self.stream.may_ask)
    @rule()
    def ask(self):
        self.stream.asked += 1
        self.scheduler.ask(self.stream.batching)
        self.carry_out()

    @precondition(lambda self: len(self.users) < 4)
    @rule(total=st.integers(0, 4))
    def evaluate(self, total):
        batching = Batching(size=max(total, 1), total=total, samples=2, budget=BUDGET)
        self.users[batching] = User(batching, ["kept"])
        self.users[batching].asked = 0
        self.scheduler.ask(batching)
        self.carry_out()

    @precondition(lambda self: len(self.users) > 1)
    @rule()
    def abandon_an_evaluation(self):
        user = list(self.users.values())[-1]
        user.closed = True
        self.scheduler.close(user.batching)
        self.carry_out()

    @precondition(lambda self: self.running)
    @rule(pick=PICK, count=st.integers(1, BUDGET))
    def advance(self, pick, count):
        self.gain(self.running[pick % len(self.running)], count)
        self.carry_out()

    @precondition(lambda self: self.running)
    @rule(picks=st.lists(PICK, min_size=1, max_size=8))
    def finish(self, picks):
        for pick in picks:
            if self.running:
                sample = self.running[pick % len(self.running)]
                self.gain(sample, 1)
                self.end(sample, "stop")

    @precondition(lambda self: self.running)
    @rule(pick=PICK)
    def abort(self, pick):
        samples = self.stopping or self.running
        self.end(samples[pick % len(samples)], "abort")

    @precondition(lambda self: self.scoring)
    @rule(picks=st.lists(PICK, min_size=1, max_size=4))
    def judge(self, picks):
        for pick in picks:
            if self.scoring:
                group = self.scoring.pop(pick % len(self.scoring))
                self.scheduler.judge(group, self.users[group.call].fate(group.number), "a reason")
                self.carry_out()

    @rule()
    def update_weights(self):
        self.scheduler.pause()
        self.carry_out()
        assert set(self.stopping) == set(self.running)
        while self.running:
            self.end(self.running[0], "abort")
        self.scheduler.resume()
        self.carry_out()

    @rule(pick=PICK, up=st.booleans(), evict=st.booleans())
    def an_engine_goes_or_comes(self, pick, up, evict):
        engines = self.scheduler.engines
        engine = self.scheduler.add(Specs(max_sequences=2)) if pick == 0 else engines[pick % len(engines)]
        self.scheduler.set_up(engine, up)
        if evict:
            self.scheduler.evict(engine)
        self.carry_out()

    @invariant()
    def nobody_waits_for_nothing(self):
        if not any(engine.up for engine in self.scheduler.engines):
            return
        waiting = any(user.waiting and not self.held_up(user) for user in self.users.values())
        assert self.running or self.scoring or self.reading or not waiting

    @invariant()
    def a_group_is_placed_as_soon_as_no_verdict_can_push_it_out(self):
        batching = self.stream.batching
        placed = [group for group in self.placed if group.call is batching]
        rivals = [group for group in placed if group not in batching.groups]
        rivals += [group for group in batching.groups if group.verdict in (None, "kept")]
        assert batching.ended or set(placed) == {group for group in rivals[: batching.size] if group.verdict}

    @invariant()
    def the_engines_books_add_up(self):
        for engine in self.scheduler.engines:
            assert set(engine.running) == {sample for sample in self.running if sample.running_on is engine}
            assert engine.tokens == sum(sample.size for sample in engine.running)

    @invariant()
    def batches_are_the_kept_groups_in_order_and_fresh_enough(self):
        for batching, user in self.users.items():
            kept = [number for number in range(batching.total) if user.fate(number) == "kept"]
            for index, delivery in enumerate(user.deliveries):
                assert [group.number for group in delivery.groups] == kept[
                    index * batching.size : (index + 1) * batching.size
                ]
                for group in delivery.groups:
                    assert len(group.turns) == batching.samples
                    for sample in group.turns:
                        assert sample.finish_reason and sample.length == self.gained[sample]
                        assert self.first_start[sample] >= index - batching.staleness

    def teardown(self):
        if not hasattr(self, "stream"):
            return
        self.an_engine_goes_or_comes(1, up=True, evict=False)
        for _ in range(10_000):
            self.nobody_waits_for_nothing()
            if self.reading:
                self.some_prompts_are_read_late(0, 9)
            elif self.running or self.scoring:
                self.judge([0])
                self.finish([0])
            elif self.stuck:  # the calls that they hold up are given up, as after a deadline
                user = self.users[self.stuck[0].call]
                user.closed = True
                self.scheduler.close(user.batching)
                self.carry_out()
            elif self.stream.closed:
                break
            elif self.stream.asked + 1 < len(self.stream.deliveries) or self.stream.deliveries[-1].groups:
                self.ask()
            else:
                break
        self.batches_are_the_kept_groups_in_order_and_fresh_enough()
        for batching, user in self.users.items():
            if not user.closed:
                fates = [user.fate(number) for number in range(batching.total)]
                counts = user.deliveries[-1].counts
                assert not user.deliveries[-1].groups
                assert (counts["delivered"], counts["filtered"]) == (
                    fates.count("kept"),
                    fates.count("filtered"),
                )
                failed = [number for delivery in user.deliveries for number in delivery.failures]
                assert failed == [
                    number for number, fate in enumerate(fates) if fate in ("failed", "unservable")
                ]
                assert counts["pending"] == 0


TestRollouts = Rollouts.TestCase
TestRollouts.settings = settings(max_examples=150, stateful_step_count=50)


@pytest.mark.parametrize("policy", ["least-in-flight", "queue", "tail"])
def test_jobs_take_turns(policy):
    scheduler = Scheduler([Specs(max_sequences=2)], policy)
    batchings = [Batching(size=50, total=50, samples=2, budget=9) for _ in range(2)]
    started, running = [], []
    for batching in batchings:
        scheduler.ask(batching)
    while len(started) < 40:
        for command in scheduler.commands():
            if isinstance(command, Fetch):
                scheduler.issue(command.batching, [Prompt(row, row, range(3)) for row in command.numbers])
            elif isinstance(command, Start):
                started.append(command.turn.group.call)
                running.append(command.turn)
        if running:
            scheduler.end(running.pop(0), "stop")
    assert 15 <= started.count(batchings[0]) <= 25


def test_spares_that_are_read_after_their_batch_has_closed_wait_for_the_next_ask():
    batching = Batching(size=1, total=None, samples=1, budget=9, scored=True)
    batching.asked = 0

    def issue(numbers):
        return batching.issue([Prompt(row, row, range(3)) for row in numbers])

    while len(groups := issue(batching.fetch())) < 3:  # until the keep rate asks for spares
        for group in groups:
            batching.judge(group, "filtered")
        batching.settle()
    for group in groups[:-1]:
        batching.judge(group, "filtered")
    batching.settle()
    assert (numbers := batching.fetch())
    batching.judge(groups[-1], "kept")
    assert batching.settle().ready[-1].groups == groups[-1:]
    assert issue(numbers) == []
    batching.asked = 1
    assert issue(batching.fetch())[0].number == numbers[0]
