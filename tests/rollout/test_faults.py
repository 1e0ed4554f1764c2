"""Engines that fail. Time is virtual, so the real deadlines apply."""

import asyncio
import itertools
from pathlib import Path

import pytest
from scripted import Scripted

import tailrace as tr
from tailrace.rollout.core.policies import POLICIES

PROMPTS = [[100 + row] for row in range(12)]


class Virtual(Scripted):
    virtual = True

    def __init__(self, **options):
        super().__init__(**{"length": lambda _: 30, "delay": lambda _: 0.1, "max_sequences": 8, **options})

    @property
    def served(self):
        return [request for request in self.requests if request.tokens[0]]  # the others are probes


def responses(engines, **options):
    with tr.Rollout(engines, n=2, **options) as rollout:
        batch = rollout.generate(PROMPTS)
        assert [engine["running"] for engine in rollout.progress()["engines"]] == [0] * len(engines)
    assert not any(engine.running for engine in engines)
    return batch["response_ids"].tolist()


def sleep(rollout, seconds):
    rollout._started[0].run(asyncio.sleep(seconds))


def dies(after):
    calls = itertools.count()
    engine = Virtual(fault=lambda _: setattr(engine, "dead", next(calls) >= after))
    return engine


def errs(every):
    calls = itertools.count()

    def fault(_):
        if next(calls) % every == 0:
            raise RuntimeError("HTTP 500")

    return Virtual(fault=fault)


FAULTY = {
    "dies": lambda: dies(after=20),
    "always errs": lambda: errs(every=1),
    "sometimes errs": lambda: errs(every=7),
    "never answers": lambda: Virtual(delay=lambda _: 1e9),
    "ignores one": lambda: Virtual(delay=lambda request: 1e9 if request.seed % 2 else 0.1),
    "crawls": lambda: Virtual(delay=lambda _: 50),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("fault", FAULTY)
def test_samples_continue_elsewhere_and_come_out_the_same(fault, policy):
    engines = [FAULTY[fault](), Virtual()]
    assert responses(engines, policy=policy) == responses([Virtual()])
    assert engines[0].served and engines[0].cancelled


def test_tokens_already_received_are_not_made_again():
    engines = [dies(after=20), Virtual()]
    responses(engines)
    assert sum(request.offset for request in engines[1].requests) == 21


def test_a_crawling_engine_does_not_set_the_pace():
    with tr.Rollout([FAULTY["crawls"](), Virtual()], n=2, policy="tiled") as rollout:
        rollout.generate(PROMPTS)
    assert rollout.metrics["seconds"] < 400  # alone it would take 1,500


def test_a_prompt_that_breaks_every_engine_fails_its_group_alone():
    def poison(request):
        if request.tokens[0] == 105:
            raise tr.EngineError("NaN logits")

    engines = [Virtual(fault=poison), Virtual(fault=poison)]
    with tr.Rollout(engines) as rollout:
        assert len(rollout.generate(PROMPTS, on_error="skip")) == 11
    assert "8 attempts failed" in rollout.failures[5] and "NaN logits" in rollout.failures[5]
    assert sum(request.tokens[0] == 105 for engine in engines for request in engine.requests) == 8


def test_with_every_engine_gone_the_error_comes_soon_and_keeps_what_finished():
    engines = [dies(after=300)]
    with tr.Rollout(engines, patience=30) as rollout:
        with pytest.raises(
            tr.RolloutError, match="no engine has served for 30 s: engine 0: it is dead"
        ) as caught:
            rollout.generate(PROMPTS)
        assert rollout.progress()["seconds"] < 35
        assert len(caught.value.finished) == 8
        engines[0].dead, engines[0].fault = False, None
        sleep(rollout, 10)
        assert len(rollout.generate(PROMPTS)) == 12


def test_an_engine_rejoins_only_with_the_current_weights():
    engines = [Virtual(), Virtual()]
    with tr.Rollout(engines) as rollout:
        rollout.update_weights("/first")
        engines[1].dead = True
        rollout.update_weights("/second")
        assert set(rollout.generate(PROMPTS)["engine"].tolist()) == {0}
        assert rollout.progress()["engines"][1]["fault"] == "it is dead"
        engines[1].dead = False
        sleep(rollout, 31)
        batch = rollout.generate(PROMPTS)
    assert set(batch["engine"].tolist()) == {0, 1} and set(batch["versions"].values.tolist()) == {2}
    assert engines[1].weights == [Path("/second")]


def test_an_idle_engine_that_restarts_is_noticed():
    engine = Virtual()
    with tr.Rollout([engine]) as rollout:
        rollout.update_weights("/first")
        engine.dead = True
        sleep(rollout, 5)
        engine.dead = False
        rollout.generate(PROMPTS)
    assert (engine.starts, engine.weights) == (2, [Path("/first")])


def test_after_a_sync_of_the_users_own_a_restarted_engine_waits_for_the_next():
    engines = [Virtual(), Virtual()]
    with tr.Rollout(engines) as rollout:
        engines[1].dead = True
        sleep(rollout, 5)
        with rollout.paused():
            pass
        engines[1].dead = False
        sleep(rollout, 60)
        assert set(rollout.generate(PROMPTS)["engine"].tolist()) == {0}
        with rollout.paused():
            pass
        assert set(rollout.generate(PROMPTS)["engine"].tolist()) == {0, 1}


@pytest.mark.parametrize("folder", ["half", "hangs"])
def test_weights_are_never_mixed(folder):
    class Picky(Virtual):
        async def load_weights(self, folder):
            if folder.name == "hangs" and self is engines[1]:
                await asyncio.sleep(1e9)
            if folder.name == "bad" or (folder.name == "half" and self is engines[1]):
                raise tr.InputError(f"no {folder.name}")

    def served():
        batch = rollout.generate(PROMPTS)
        return set(batch["engine"].tolist()), set(batch["versions"].values.tolist())

    engines = [Picky(), Picky()]
    with tr.Rollout(engines) as rollout:
        with pytest.raises(tr.InputError, match="no bad"):
            rollout.update_weights("bad")
        assert served() == ({0, 1}, {0})
        rollout.update_weights(folder)
        assert served() == ({0}, {1})
        rollout.update_weights("good")
        sleep(rollout, 1500)
        assert served() == ({0, 1}, {2})


def test_cancelling_reaches_the_live_engines_and_reports_the_dead_one(caplog):
    class Deaf(Virtual):
        async def cancel(self, request_id):
            raise tr.EngineError("connection refused")

    engines = [Virtual(), Deaf(), Virtual()]
    with tr.Rollout(engines, max_staleness=3, n=6, policy="tiled") as rollout:
        engines[0].length = engines[1].length = engines[2].length = lambda request: request.tokens[0] - 99
        next(rollout.stream(PROMPTS, groups=1, shuffle=False))
    assert engines[0].cancelled and engines[2].cancelled
    assert [record.args[0] for record in caplog.records if "could not cancel" in record.getMessage()] == [1]


@pytest.mark.parametrize("policy", POLICIES)
def test_engines_join_and_leave_during_a_run(policy):
    first, second = Virtual(), Virtual()
    with tr.Rollout([first], n=2, max_staleness=1, policy=policy) as rollout:
        stream = rollout.stream(PROMPTS, groups=3)
        batches = [next(stream)]
        rollout.update_weights("/new")
        assert rollout.add_engine(second) == 1 and second.weights == [Path("/new")]
        rollout.remove_engine(first)
        assert first.closed and not first.running
        batches += [next(stream) for _ in range(3)]
        assert "idle_share/0" not in rollout.metrics
        for misfit, message in [(second, "already"), (Virtual(logprobs="odd"), "logprobs are odd")]:
            with pytest.raises(tr.InputError, match=message):
                rollout.add_engine(misfit)
    with tr.Rollout([Virtual()], n=2) as rollout:
        expected = tr.Batch.concat(rollout.stream(PROMPTS, groups=3))
    assert tr.Batch.concat(batches)["response_ids"].equals(expected["response_ids"])
    assert set(batches[-1]["engine"].tolist()) == {1}


def test_after_a_sync_that_raised_nothing_is_generated_until_one_succeeds():
    with tr.Rollout([Virtual()]) as rollout:
        with pytest.raises(KeyError), rollout.paused():
            raise KeyError
        with pytest.raises(tr.RolloutError, match="next update of the weights"):
            rollout.generate(PROMPTS)
        rollout.update_weights("good")
        assert len(rollout.generate(PROMPTS)) == 12


def test_a_replacement_takes_the_place_that_is_free():
    class Placed(Virtual):
        async def start(self, **place):
            self.place = place
            return await super().start()

    engines = [Placed() for _ in range(4)]
    with tr.Rollout(engines[:2]) as rollout:
        rollout.remove_engine(engines[0])
        rollout.add_engine(engines[2])
        rollout.add_engine(engines[3])
    assert [engine.place for engine in engines[2:]] == [{"index": 0, "count": 2}, {"index": 2, "count": 3}]


def test_a_newcomer_with_a_smaller_vocabulary_is_refused():
    with tr.Rollout([Virtual(vocabulary=1000)]) as rollout, pytest.raises(tr.InputError, match="of 500"):
        rollout.add_engine(Virtual(vocabulary=500))


def test_an_engine_that_raises_a_cancellation_of_its_own_has_failed():
    def fault(request):
        if request.tokens[0] == 105:
            raise asyncio.CancelledError

    with tr.Rollout([Virtual(fault=fault)]) as rollout:
        assert len(rollout.generate(PROMPTS, on_error="skip", timeout=10)) == 11
    assert "8 attempts failed" in rollout.failures[5]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prompt_fails_only_if_every_engine_refuses_it(policy):
    def refusing(*prompts):
        def fault(request):
            if request.tokens[0] in prompts:
                raise tr.InputError("no room")

        return Virtual(fault=fault)

    engines = [refusing(*range(100, 112)), refusing(*range(100, 108)), refusing(105)]
    with tr.Rollout(engines, n=2, policy=policy) as rollout:
        batch = rollout.generate(PROMPTS, on_error="skip")
    expected = responses([Virtual()])
    assert batch["response_ids"].tolist() == expected[:10] + expected[12:]
    assert list(rollout.failures) == [5] and "no room" in rollout.failures[5]


def test_a_refused_prompt_is_not_sent_round_a_large_pool():
    def fault(_):
        raise tr.InputError("never")

    engines = [Virtual(fault=fault) for _ in range(40)]
    with tr.Rollout(engines) as rollout:
        assert not len(rollout.generate(PROMPTS[:1], on_error="skip"))
    assert sum(len(engine.requests) for engine in engines) == 8


@pytest.mark.parametrize("policy", POLICIES)
def test_an_engine_that_is_down_at_the_start_joins_later_with_its_own_specs(policy):
    engines = [Virtual(max_sequences=3), Virtual(max_tokens=10_000)]
    engines[0].dead = True
    with tr.Rollout(engines, policy=policy) as rollout:
        assert set(rollout.generate(PROMPTS)["engine"].tolist()) == {1}
        assert rollout.progress()["engines"][0]["fault"] == "it is dead"
        rollout.update_weights("/new")
        engines[0].dead = False
        sleep(rollout, 31)
        assert set(rollout.generate(PROMPTS)["engine"].tolist()) == {0, 1}
        assert rollout.progress()["engines"][0]["capacity"] == 3
    assert engines[0].weights == [Path("/new")]


def test_with_every_engine_down_at_the_start_the_error_comes_at_once():
    engines = [Virtual(), Virtual()]
    engines[0].dead = engines[1].dead = True
    with pytest.raises(tr.EngineError, match="it is dead"), tr.Rollout(engines):
        pass
    assert all(engine.closed for engine in engines)


class Launched(Virtual):
    """It runs a process of its own, whose later starts take `seconds` and then raise `error`, if any."""

    def __init__(self, seconds, error=None):
        super().__init__(restart_seconds=2000)
        self.seconds, self.error = seconds, error

    async def start(self, **place):
        if self.starts:
            await asyncio.sleep(self.seconds)
            if self.error:
                raise self.error
            self.dead, self.delay = False, lambda _: 0.1
        return await super().start(**place)


@pytest.mark.parametrize("fault", ["dies", "hangs but passes its health check"])
def test_a_lone_engine_is_waited_for_while_it_restarts(fault):
    with tr.Rollout([engine := Launched(1500)]) as rollout:
        rollout.update_weights("/new")
        engine.dead, engine.delay = fault == "dies", lambda _: 1e9
        assert len(rollout.generate(PROMPTS)) == 12
    assert (engine.starts, engine.weights) == (2, [Path("/new")])


@pytest.mark.parametrize(
    ("engine", "reason", "seconds"),
    [
        (lambda: Launched(300, tr.EngineError("no GPU")), "no GPU", 300),
        (lambda: Launched(1e9), "no answer", 2000),
    ],
)
def test_the_wait_ends_with_the_first_restart_that_fails(engine, reason, seconds):
    with tr.Rollout([engine := engine()]) as rollout:
        engine.dead = True
        with pytest.raises(tr.RolloutError, match=f"no engine has served.*{reason}"):
            rollout.generate(PROMPTS)
        assert rollout.progress()["seconds"] == pytest.approx(seconds, abs=10)
