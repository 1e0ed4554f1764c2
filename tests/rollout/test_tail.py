import gc
import weakref
from collections import Counter, deque
from dataclasses import replace

import numpy as np
import pytest

from tailrace.engines.simulated import roofline, simulation
from tailrace.engines.simulated.simulation import Draw, Simulation
from tailrace.engines.simulated.traces import Trace
from tailrace.rollout.core import lengths
from tailrace.rollout.core.batching import Batching
from tailrace.rollout.core.lengths import CHANCES, Lengths
from tailrace.rollout.core.records import Group, Prompt
from tailrace.rollout.core.records import Turn as Sample
from tailrace.rollout.core.scheduler import BatchClosed, Fetch, Scheduler, Start, Stop
from tailrace.rollout.engine import Costs, Specs


class Shell:
    """Carries out commands, and leaves it to the test to finish samples."""

    def __init__(self, *engines, prompt_tokens=10):
        self.scheduler = Scheduler(engines, "tail")
        self.engines = self.scheduler.engines
        self.prompt_tokens = prompt_tokens
        self.started, self.stopped, self.delivered = deque(), [], 0

    def ask(self, size, samples, total=None, **options):
        batching = Batching(size=size, total=total or size, samples=samples, budget=30_000, **options)
        self.scheduler.ask(batching)
        self.carry_out()
        return batching

    def carry_out(self):
        while commands := self.scheduler.commands():
            for command in commands:
                match command:
                    case Fetch(batching, numbers):
                        prompts = [Prompt(row, row, range(self.prompt_tokens)) for row in numbers]
                        self.scheduler.issue(batching, prompts)
                    case Start(sample, engine):
                        assert engine.room >= 0
                        self.started.append(sample)
                    case Stop(sample):
                        self.stopped.append(sample)
                        self.started.remove(sample)
                        self.scheduler.end(sample, "abort")
                    case BatchClosed(_, delivery):
                        self.delivered += len(delivery.groups)

    def finish(self, sample, length=100):
        self.started.remove(sample)
        self.scheduler.advance(sample, max(length - sample.length, 1))
        self.scheduler.end(sample, "stop")

    def advance(self, count):
        for sample in self.started:
            self.scheduler.advance(sample, count)
        self.carry_out()

    def drain(self, length=lambda sample: 100):
        order = []
        while self.started:
            order.append(self.started[0])
            self.finish(order[-1], length(order[-1]))
            self.carry_out()
        return order

    def counts(self):
        return [len(engine.running) for engine in self.engines]


def test_siblings_spread():
    shell = Shell(*[Specs()] * 4)
    batching = shell.ask(16, 4)
    assert shell.counts() == [16] * 4
    assert all(len({sample.engine for sample in group.turns}) == 4 for group in batching.groups)


def test_admits_by_each_engines_capacity():
    shell = Shell(Specs(max_sequences=2), Specs(max_tokens=1000), Specs(max_sequences=5), prompt_tokens=300)
    shell.ask(8, 4)
    assert shell.counts() == [2, 3, 5]
    shell.drain()
    assert shell.delivered == 8


def test_sample_larger_than_every_cache_runs_alone():
    shell = Shell(Specs(max_tokens=100), Specs(max_tokens=200), prompt_tokens=500)
    shell.ask(2, 2)
    assert shell.counts() == [0, 1]
    shell.advance(1000)
    shell.drain()
    assert (shell.delivered, shell.stopped) == (2, [])


def test_overflow_is_taken_back():
    shell = Shell(Specs(max_tokens=1000))
    shell.ask(2, 4)
    shell.advance(200)
    assert shell.counts() == [4]
    shell.drain()
    assert shell.delivered == 2


def test_review_between_a_finish_and_its_report():
    shell = Shell(Specs())
    shell.ask(1, 2)
    for sample in shell.started:
        sample.finish_reason = "stop"
    shell.advance(1000)
    shell.drain()
    assert shell.delivered == 1


def test_oldest_batch_first():
    shell = Shell(Specs(max_sequences=3))
    shell.ask(4, 2, total=12, staleness=2)
    assert [sample.group.due for sample in shell.drain()] == [0] * 8 + [1] * 8 + [2] * 8


def test_earlier_epoch_puts_long_prompts_first():
    shell = Shell(Specs(max_sequences=4))
    shell.ask(8, 4)
    shell.drain(lambda sample: 5000 if sample.group.number == 5 else 100)
    shell.ask(8, 4)
    assert [sample.group.number for sample in shell.started] == [5] * 4


def test_first_siblings_reveal_the_long_group():
    shell = Shell(Specs(max_sequences=4))
    shell.ask(4, 4)
    assert [sample.index for sample in shell.started] == [0] * 4
    for sample in list(shell.started):
        shell.finish(sample, 20_000 if sample.group.number == 2 else 1000)
    shell.carry_out()
    assert [sample.group.number for sample in shell.started][:3] == [2] * 3


@pytest.mark.parametrize(("prefill", "counts"), [(3e-5, [4, 4]), (1.0, [8, 0])])
def test_moves_only_when_it_pays(prefill, counts):
    shell = Shell(*[Specs(costs=Costs(prefill=prefill))] * 2)
    shell.ask(16, 1)
    shell.advance(4000)
    for sample in list(shell.engines[1].running):
        shell.finish(sample)
    shell.carry_out()
    assert shell.counts() == counts
    assert len(shell.stopped) == counts[1]


@pytest.mark.parametrize("seats", [1, 4])
def test_jobs_take_turns(seats):
    shell = Shell(Specs(max_sequences=seats))
    batchings = shell.ask(8, 2), shell.ask(8, 2)
    turns = Counter(sample.group.call for sample in shell.drain()[seats : seats + 16])
    assert [turns[batching] for batching in batchings] == [8, 8]


def test_pause_and_close_lose_nothing_else():
    shell = Shell(*[Specs(max_sequences=3)] * 2)
    closed = shell.ask(8, 2)
    shell.ask(8, 2)
    shell.advance(50)
    shell.scheduler.pause()
    shell.carry_out()
    assert shell.counts() == [0, 0]
    shell.scheduler.close(closed)
    shell.scheduler.resume()
    shell.carry_out()
    assert not any(sample.group.call is closed for sample in shell.drain())
    assert shell.delivered == 8


@pytest.mark.parametrize("close", [False, True])
def test_holds_nothing_while_idle(close):
    shell = Shell(*[Specs(max_sequences=3)] * 2)
    batching = shell.ask(8, 2)
    if close:
        shell.scheduler.close(batching)
        shell.carry_out()
    shell.drain()
    shell.stopped.clear()
    batching = weakref.ref(batching)  # every sample leads to it
    gc.collect()
    assert batching() is None


def test_reviews_take_linear_work_with_a_backlog(monkeypatch):
    read, forecast = [], Lengths.forecast
    monkeypatch.setattr(
        Lengths, "forecast", lambda self, groups: read.extend(groups) or forecast(self, groups)
    )
    shell = Shell(Specs(max_sequences=16))
    shell.ask(1000, 4)
    for _ in range(100):
        shell.advance(1)
    assert len(read) == 1000
    shell.drain()
    assert shell.delivered == 1000
    assert len(read) < 8 * 1000


def group_of(key, done, going=()):
    group = Group(None, 0, Prompt(0, key, [1]), 0)
    group.turns = [Sample(group, 0, 10**6, length, finish_reason="stop") for length in done]
    group.turns += [Sample(group, 0, 10**6, length) for length in going]
    return group


def test_forecast_is_calibrated():
    random, model = np.random.default_rng(0), Lengths()
    drawn = np.exp(random.normal(7, 0.9, (1200, 1)) + random.normal(0, 0.4, (1200, 8))).astype(int)
    for key, row in enumerate(drawn[:600]):
        model.learn(group_of(key, row))
    rows = drawn[600:]
    _, left = model.forecast([group_of(-1, row[row <= 1000], [1000] * (row > 1000).sum()) for row in rows])
    exceeded = (rows[rows > 1000, None] - 1000 > left).mean(axis=0)
    assert exceeded == pytest.approx(1 - CHANCES.cumsum() + CHANCES / 2, abs=0.06)


def test_memory_of_prompts_is_bounded(monkeypatch):
    monkeypatch.setattr(lengths, "REMEMBERED", 4)
    model = Lengths()
    for key, length in enumerate([9000, 100, 100, 100, 9000]):
        model.learn(group_of(key, [length] * 2))
    forgotten, remembered, unseen = model.forecast([group_of(key, [], [0]) for key in (0, 4, 5)])[1] @ CHANCES
    assert remembered > 2 * unseen
    assert forgotten == pytest.approx(unseen)


def seconds(run, policy):
    return list(run.run(policy))[-1].metrics["time"]


@pytest.mark.parametrize("staleness", [0, 1])
def test_beats_least_in_flight(staleness):
    draws = Trace.synthetic().draw(groups=32, n=8, steps=6, seed=0)
    engines = [Specs(max_tokens=350_000)] * 4
    run = Simulation(draws=draws, groups=32, engines=engines, max_new_tokens=16_000, max_staleness=staleness)
    assert run.lower_bound() < seconds(run, "tail") < seconds(run, "least-in-flight")


def test_slow_engine_gets_less_work(monkeypatch):
    engines = [Specs(), Specs()]

    class Secretly(roofline.Roofline):
        def __class_getitem__(cls, _):
            return cls

        def __init__(self, specs, report_every):
            slow = replace(
                specs, costs=Costs(**{name: 10 * cost for name, cost in vars(specs.costs).items()})
            )
            super().__init__(slow if specs is engines[0] else specs, report_every)

    monkeypatch.setattr(simulation, "Roofline", Secretly)
    draws = Trace.synthetic().draw(groups=8, n=4, steps=6, seed=0)
    run = Simulation(draws=draws, groups=8, engines=engines, max_new_tokens=8000)
    assert 4 * seconds(run, "tail") < seconds(run, "least-in-flight")


def test_equal_lengths_and_free_engines():
    free = Specs(max_sequences=4, max_tokens=50, costs=Costs(step=0, sequence=0, token=0, prefill=0))
    run = Simulation(draws=[Draw(0, 5, [20, 20])] * 12, groups=4, engines=[free] * 2, max_new_tokens=20)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        assert [step.metrics["tokens"] for step in run.run("tail")] == [160] * 3


def submit(shell, group, index, **options):
    turn = Sample(group, index, 1000, **options)
    shell.scheduler.submit(turn)
    shell.carry_out()
    return turn


@pytest.mark.parametrize(("load", "cached", "engine"), [(0, 50, 1), (1, 20_000, 1), (30, 50, 0)])
def test_next_turn_stays_with_its_cache_unless_moving_pays(load, cached, engine):
    shell = Shell(Specs(), Specs())
    (group,) = shell.ask(1, load + 1, agents=True).groups
    shell.scheduler.set_up(shell.engines[0], False)
    for index in range(load):
        submit(shell, group, index, given=50)
    shell.scheduler.set_up(shell.engines[0], True)
    assert submit(shell, group, load, given=cached + 10, engine=1, cached=cached).engine == engine


def test_next_turn_leaves_a_full_engine_rather_than_wait():
    shell = Shell(Specs(max_sequences=1), Specs(max_sequences=1))
    (group,) = shell.ask(1, 2, agents=True).groups
    turns = [submit(shell, group, index, given=20_000, engine=1, cached=19_990) for index in range(2)]
    assert [turn.engine for turn in turns] == [1, 0]


def test_forecast_of_turns_is_calibrated():
    drawn, model = np.exp(np.random.default_rng(0).logistic(5, 0.4, 6000)).astype(int), Lengths()
    for length in drawn[:3000]:
        model.learn_turn(group_of(0, [length]).turns[0])
    _, left = model.forecast([group_of(0, [], [200])])
    rest = drawn[3000:][drawn[3000:] > 200]
    assert (rest[:, None] - 200 > left).mean(axis=0) == pytest.approx(
        1 - CHANCES.cumsum() + CHANCES / 2, abs=0.06
    )


def test_lone_episode_is_not_reviewed_at_every_turn(monkeypatch):
    forecast, reviews = Lengths.forecast, []
    monkeypatch.setattr(Lengths, "forecast", lambda *arguments: reviews.append(1) or forecast(*arguments))
    shell = Shell(Specs())
    (group,) = shell.ask(1, 1, agents=True).groups
    for number in range(200):
        shell.finish(submit(shell, group, 0, given=10 + number, engine=0, cached=9 + number), 1)
        shell.carry_out()
    assert len(reviews) < 20 and len(group.turns) == 1
