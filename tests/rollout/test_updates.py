"""Snapshots, adapters, sleep and the drift check, on engines whose faults a test chooses. Time is virtual."""

import asyncio
import gc
import weakref

import pytest
import tiny
import torch
from safetensors.torch import load_file
from scripted import Scripted, token

import tailrace as tr

peft = pytest.importorskip("peft")

PROMPTS = [[100 + row] for row in range(12)]


class Released(Scripted):
    """It has only `load_weights`."""

    virtual = True

    def __init__(self):
        super().__init__(delay=lambda _: 0.1, max_sequences=8)


class Full(Released):
    def __init__(self, **errors):
        super().__init__()
        self.calls, self.errors, self.asleep = [], errors, False

    async def note(self, name, weights=None, *, asleep=False):
        assert self.asleep == asleep and not self.running
        await asyncio.sleep(2)
        if error := self.errors.pop(name, None):
            raise error
        self.calls.append(weights.id if weights else name)

    async def start(self, **place):
        self.asleep = False
        self.calls.append("start")
        return await super().start(**place)

    def generate(self, request):
        assert not self.asleep
        return super().generate(request)

    async def vet_weights(self, source):
        if error := self.errors.pop("vet", None):
            raise error

    async def load_snapshot(self, weights):
        await self.note("load", weights)

    async def load_adapter(self, weights):
        await self.note("adapter", weights)

    async def drop_cache(self):
        await self.note("drop")

    async def release_memory(self):
        await self.note("release")
        self.asleep = True

    async def restore_memory(self):
        await self.note("restore", asleep=True)
        self.asleep = False

    async def token_logprobs(self, tokens):
        return [self.errors.get("logprob", -1.0)] * (len(tokens) - 1)


def snapshot():
    return tr.Weights.of({"a": torch.ones(2)})


def adapter():
    return tr.Weights.of(peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"])))


def sleep(rollout, seconds):
    rollout._started[0].run(asyncio.sleep(seconds))


def served(rollout):
    batch = rollout.generate(PROMPTS)
    return set(batch["engine"].tolist()), set(batch["versions"].values.tolist())


def restart(rollout, engine):
    engine.dead = True
    sleep(rollout, 5)
    engine.dead = False
    engine.calls.clear()
    sleep(rollout, 60)


def test_an_engine_with_only_load_weights_gets_a_folder():
    with tr.Rollout([engine := Released()]) as rollout:
        rollout.update_weights(folder=tiny.model())
        assert load_file(engine.weights[0] / "model.safetensors").keys() == tiny.model().state_dict().keys()
        with pytest.raises(tr.InputError, match="cannot load an adapter"):
            rollout.update_weights(adapter())
        with rollout.asleep():
            pass
        assert served(rollout) == ({0}, {1})
        drift = rollout.check_drift([[1]], [[2]], [[-1.0]])
        assert not drift.ok and not drift.drifted and "cannot give" in drift.unchecked[0]


def test_a_refusal_comes_before_any_pause():
    engines = [Full(), Full(vet=tr.InputError("half a model"))]
    engines[0].length = engines[1].length = lambda request: 20 * max(request.tokens[0] - 99, 1)
    with tr.Rollout(engines, max_staleness=3) as rollout:
        next(stream := rollout.stream(PROMPTS, groups=1, shuffle=False))
        with pytest.raises(tr.InputError, match="half a model"):
            rollout.update_weights(snapshot())
        assert any(engine.running for engine in engines)
        assert all(not engine.cancelled and engine.calls == ["start"] for engine in engines)
        assert "weights/idle_seconds" not in rollout.metrics
        rollout.update_weights(snapshot())
        next(stream)
        assert rollout.metrics["weights/idle_seconds"] == pytest.approx(2)
        next(stream)
        assert rollout.metrics["weights/idle_seconds"] == 0


def test_generate_reports_the_update_before_it():
    with tr.Rollout([Full()]) as rollout:
        for updates in (1, 0, 2):
            for _ in range(updates):
                rollout.update_weights(snapshot())
            rollout.generate(PROMPTS[:1])
            assert rollout.metrics["weights/idle_seconds"] == pytest.approx(2 * updates)


def test_an_engine_that_restarts_or_joins_reads_the_snapshot_and_the_latest_adapter():
    with tr.Rollout([Full(), engine := Full()]) as rollout:
        rollout.update_weights(first := adapter())
        restart(rollout, engine)
        assert engine.calls == ["start", first.id]
        ids = []
        for make in snapshot, adapter, adapter:
            rollout.update_weights(weights := make())
            ids.append(weights.id)
        del weights
        restart(rollout, engine)
        rollout.add_engine(late := Full())
        assert engine.calls == late.calls == ["start", ids[0], ids[2]]
        assert served(rollout) == ({0, 1, 2}, {4})


def test_an_adapter_does_not_make_up_for_weights_that_an_engine_lacks():
    with tr.Rollout([Full(), engine := Full()]) as rollout:
        with rollout.paused():
            pass
        rollout.update_weights(adapter())
        restart(rollout, engine)
        rollout.update_weights(adapter())
        sleep(rollout, 60)
        assert served(rollout) == ({0}, {3}) and "whole weights" in rollout.progress()["engines"][1]["fault"]


def test_a_snapshot_is_held_only_while_an_engine_may_need_it():
    def update(make):
        rollout.update_weights(weights := make())
        return weakref.ref(weights)

    def held():
        sleep(rollout, 1)
        return [reference() is not None for reference in references]

    gc.disable()  # gigabytes must not wait for the collector
    try:
        with tr.Rollout([Full(), lagging := Full()]) as rollout:
            references = [update(snapshot)]
            lagging.dead = True
            sleep(rollout, 5)
            references += [update(snapshot), update(adapter), update(adapter)]
            assert held() == [False, True, False, True]
            with rollout.asleep():
                references += [update(snapshot), update(snapshot)]
            assert held() == [False] * 5 + [True]
        assert references[-1]() is None
    finally:
        gc.enable()


def test_an_engine_that_fails_halfway_stays_out_until_it_has_whole_weights():
    engine = Full(load=tr.EngineError("out of memory"))
    engine.specs = tr.engines.Specs(instance="outlives its client")
    with tr.Rollout([engine]) as rollout:
        with pytest.raises(tr.EngineError, match="out of memory"):
            rollout.update_weights(snapshot())
        with pytest.raises(tr.RolloutError, match="waits for the next update"):
            rollout.generate(PROMPTS)
        rollout.update_weights(snapshot())
        assert served(rollout) == ({0}, {1})


def test_caches_are_dropped_after_a_paused_block():
    engines = [Full(), Full(drop=tr.EngineError("refused"))]
    with tr.Rollout(engines) as rollout:
        with rollout.paused():
            assert engines[0].calls == ["start"]
        assert engines[0].calls == ["start", "drop"]
        sleep(rollout, 60)
        assert served(rollout) == ({0}, {1})


@pytest.mark.parametrize("fails", [None, "release", "restore", "the block"])
def test_running_samples_survive_sleep(fails):
    engines = [Full(), Full(**{fails: tr.EngineError("it broke")} if fails else {})]
    engines[0].length = engines[1].length = lambda request: 20 * max(request.tokens[0] - 99, 1)
    with tr.Rollout(engines, max_staleness=1) as rollout:
        next(stream := rollout.stream(PROMPTS, groups=1, shuffle=False))
        try:
            with rollout.asleep():
                rollout.update_weights(weights := snapshot())
                sleep(rollout, 600)
                assert (
                    engines[0].asleep and (engines[1].asleep or engines[1].closed) and engines[1].starts == 1
                )
                for call in lambda: next(stream), lambda: rollout.check_drift([[1]], [[2]], [[-1.0]]):
                    with pytest.raises(tr.RolloutError, match="asleep"):
                        call()
                if fails == "the block":
                    raise KeyError
        except KeyError:
            pass
        assert engines[0].calls == ["start", "release", "restore", weights.id]
        batch = next(stream)
        seed = next(one.seed for engine in engines for one in engine.requests if one.tokens[0] == 101)
        assert batch["response_ids"].tolist() == [[token([101], seed, place) for place in range(40)]]
        assert set(batch["versions"].values.tolist()) == {0, 1}
        sleep(rollout, 60)
        assert served(rollout) == ({0, 1}, {1}) and engines[1].calls[-1] == weights.id


def test_if_one_engine_cannot_sleep_the_others_wake():
    with tr.Rollout([engine := Full(), Full(release=tr.InputError("no sleep mode"))]) as rollout:
        with pytest.raises(tr.InputError, match="no sleep mode"), rollout.asleep():
            pytest.fail("the block ran")
        assert engine.calls == ["start", "release", "restore"] and served(rollout) == ({0, 1}, {0})


def test_the_drift_check_names_the_engine():
    engines = [Full(), Full(logprob=-1.5), Full(logprob=float("nan")), Full()]
    engines[3].dead = True
    with tr.Rollout(engines) as rollout:
        responses = tr.Ragged.from_list([[3, 4], []])
        drift = rollout.check_drift([[1, 2], [1]], responses, [torch.tensor([-1.0, -1.02]), []])
        assert drift.drifted == [1, 2] and drift.gaps[0] == pytest.approx(0.01, abs=1e-6)
        assert drift.unchecked == {3: "it is dead"}
        for wrong in ([[1]], [[2, 3]], [[-1.0]]), ([1], [2], [-1.0]), ([[]], [[2]], [[-1.0]]), ([], [], []):
            with pytest.raises(tr.InputError):
                rollout.check_drift(*wrong)
