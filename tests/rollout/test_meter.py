from tailrace.rollout import meter
from tailrace.rollout.engine import Specs
from tailrace.rollout.records import Slot


def test_too_many_changes_of_load_are_thinned_and_still_cover_the_whole_time(monkeypatch):
    monkeypatch.setattr(meter, "HISTORY", 400)
    busy, quiet = slots = [Slot(index, Specs()) for index in range(2)]
    loads = meter.Meter(slots, 0.0)
    quiet.running = {"one": None}
    loads.observe(quiet, 0.0)
    for time in range(5000):
        busy.running = dict.fromkeys(range(time % 7))
        loads.observe(busy, time)
    kept = loads.take_loads()
    assert len(kept) <= 400 and (0.0, 1, 1) in kept and kept[-1] == (4999, 0, 4999 % 7)
    times = [time for time, _, _ in kept]
    assert times == sorted(times) and {time // 250 for time in times} == set(range(20))
