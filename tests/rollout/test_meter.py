import pytest

import tailrace as tr
from tailrace.rollout import meter
from tailrace.rollout.core.records import EngineState
from tailrace.rollout.engine import Result, Specs


def test_too_many_changes_of_load_are_thinned_and_still_cover_the_whole_time(monkeypatch):
    monkeypatch.setattr(meter, "HISTORY", 400)
    busy, quiet = engines = [EngineState(index, Specs()) for index in range(2)]
    loads = meter.Meter(engines, 0.0)
    quiet.running = {"one": None}
    loads.observe(quiet, 0.0)
    for time in range(5000):
        busy.running = dict.fromkeys(range(time % 7))
        loads.observe(busy, time)
    kept = loads.take_loads()
    assert len(kept) <= 400 and (0.0, 1, 1) in kept and kept[-1] == (4999, 0, 4999 % 7)
    times = [time for time, _, _ in kept]
    assert times == sorted(times) and {time // 250 for time in times} == set(range(20))


class Reporting(tr.engines.Engine):
    """Gives six tokens in two results, with the work that each is to report."""

    def __init__(self, first, last):
        self.first, self.last = first, last

    async def generate(self, request):
        yield Result(tokens=[5] * 4, logprobs=[-1.0] * 4, **self.first)
        yield Result(tokens=[5] * 2, logprobs=[-1.0] * 2, finish_reason="stop", **self.last)


WORK = ("prefill_tokens", "cached_tokens", "cached_share", "tokens_per_step")
READ = {"prefill_tokens": 1, "cached_tokens": 3}


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([({}, {})], [None, None, None, None]),
        ([(READ, {})], [4, 12, 0.75, None]),
        ([(READ | {"steps": 2}, {"steps": 2})], [4, 12, 0.75, 1.5]),
        ([({}, {"steps": 4})], [None, None, None, 1.5]),  # all the steps at the end
        ([(READ, {"steps": 4}), ({}, {})], [2, 6, 0.75, 1.5]),  # a silent engine does not dilute the figures
    ],
)
def test_each_batch_has_the_work_that_engines_reported_for_it(reports, expected):
    with tr.Rollout([Reporting(*pair) for pair in reports], n=4, policy="tiled") as rollout:
        for _ in range(2):
            rollout.generate([[1, 2, 3, 4]])
            assert [rollout.metrics.get(name) for name in WORK] == expected
