"""No engine serves under a version that it does not hold. Time is virtual."""

import asyncio

import pytest
from scripted import Scripted

import tailrace as tr

PROMPTS = [[100 + row] for row in range(12)]


class Virtual(Scripted):
    virtual = True

    def __init__(self):
        super().__init__(delay=lambda _: 0.1, max_sequences=8)


def sleep(rollout, seconds):
    rollout._started[0].run(asyncio.sleep(seconds))


def serving(rollout):
    return set(rollout.generate(PROMPTS)["engine"].tolist())


def restart(rollout, engine):
    engine.dead = True
    sleep(rollout, 5)
    engine.dead = False
    sleep(rollout, 60)


@pytest.mark.parametrize("updated", [False, True])
def test_an_engine_that_restarts_in_a_paused_block_does_not_count_as_synced(updated):
    class Failing(Virtual):
        """Its first health check fails at once, and the second, the mending's, after 10 s."""

        checks = ()

        async def check(self):
            if self.checks:
                await asyncio.sleep(self.checks.pop(0))
                raise tr.EngineError("it has restarted")

    engines = [Virtual(), Failing()]
    with tr.Rollout(engines) as rollout:
        if updated:
            rollout.update_weights("/old")
        engines[1].checks = [0, 10]
        sleep(rollout, 5)
        with rollout.paused():
            sleep(rollout, 60)
        sleep(rollout, 60)
        assert engines[1].starts == 2 and serving(rollout) == {0}


def test_a_paused_block_has_the_engines_to_itself():
    engines = [Virtual(), Virtual()]
    with tr.Rollout(engines) as rollout:
        rollout.update_weights("/old")
        engines[1].dead = True
        sleep(rollout, 5)
        with rollout.paused():
            engines[1].dead = False
            sleep(rollout, 60)
            assert engines[1].starts == 1 and not engines[1].requests
        sleep(rollout, 60)
        assert engines[1].starts == 2


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("how", ["restarts", "joins"])
def test_a_folder_that_was_written_again_is_not_taken_for_the_current_weights(tmp_path, when, how):
    class Late(Virtual):
        racing = False

        async def load_weights(self, folder):
            if self.racing:
                weights.write_text("the next")
            await super().load_weights(folder)

    weights, late = tmp_path / "model.safetensors", Late()
    weights.write_text("first")
    with tr.Rollout([Virtual(), late] if how == "restarts" else [Virtual()]) as rollout:
        rollout.update_weights(tmp_path)
        if when == "before":
            weights.write_text("the next")
        late.racing = when == "during"
        if how == "restarts":
            restart(rollout, late)
        else:
            rollout.add_engine(late)
            sleep(rollout, 60)
        assert serving(rollout) == {0}
        assert "has changed" in rollout.progress()["engines"][1]["fault"]
        late.racing = False
        rollout.update_weights(tmp_path)
        sleep(rollout, 60)
        assert serving(rollout) == {0, 1}


def test_other_files_in_the_folder_may_change(tmp_path):
    for name in ("model.safetensors", "state.json"):
        (tmp_path / name).write_text("first")
    with tr.Rollout([engine := Virtual()]) as rollout:
        rollout.update_weights(tmp_path)
        for name in ("optimizer.bin", "state.json"):
            (tmp_path / name).write_text("the next")
        restart(rollout, engine)
        assert serving(rollout) == {0} and engine.weights == [tmp_path]


def test_an_update_that_no_engine_answers_ends():
    class Stuck(Virtual):
        async def load_weights(self, folder):
            await asyncio.sleep(10_000)

    with tr.Rollout([Stuck()], patience=30) as rollout:
        with pytest.raises(tr.EngineError, match="no answer within 300 s"):
            rollout.update_weights("/new")
        assert set(rollout.generate(PROMPTS)["versions"].values.tolist()) == {0}
        with pytest.raises(tr.EngineError, match="no answer within 300 s"):
            rollout.update_weights("/new")


def test_an_update_of_an_empty_pool_does_not_make_it_wait_for_good():
    with tr.Rollout([engine := Virtual()]) as rollout:
        rollout.remove_engine(engine)
        rollout.update_weights("/new")
        with pytest.raises(tr.RolloutError, match="no engine has served"):
            rollout.generate(PROMPTS, timeout=10)
