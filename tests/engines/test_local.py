"""The engine with its child process."""

import asyncio
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tiny
import torch

from tailrace import EngineError, InputError, Sampling
from tailrace.engines import Local, Request

CONTEXT = 400_000
ENDLESS = Sampling(ignore_eos=True)


def request(name, tokens=(0, 5, 6), budget=8, **more):
    return Request(id=name, tokens=tokens, budget=budget, sampling=ENDLESS, **more)


async def collect(stream):
    results = [result async for result in stream]
    return [token for result in results for token in result.tokens], results[-1].finish_reason


def process_of(engine):
    return psutil.Process(engine._link._child._process.pid)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield lambda awaitable: runner.run(asyncio.wait_for(awaitable, 120))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two sets of weights, with a context that no test can fill."""
    root = tmp_path_factory.mktemp("weights")
    for seed, name in enumerate(["old", "new"]):
        model = tiny.model(seed)
        model.config.max_position_embeddings = CONTEXT
        model.save_pretrained(root / name)
    return root


@pytest.fixture(scope="module")
def started(run, folders):
    engine = Local(folders / "old", dtype=torch.float64, device="cpu", threads=1, max_sequences=2)
    yield engine, run(engine.start())
    run(engine.close())


@pytest.fixture
def engine(started):
    return started[0]


def test_the_driver_loads_neither_torch_nor_transformers():
    code = "import sys, tailrace; tailrace.engines.Local('x'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"tailrace", "torch", "transformers"} & set(modules) == {"tailrace"}


@pytest.mark.parametrize(
    "options", [{"model": None}, {"dtype": "int8"}, {"threads": 0}, {"max_sequences": 0}, {"max_tokens": 1.5}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Local(**{"model": "x", **options})


def test_specs(started):
    specs = started[1]
    assert (specs.context, specs.vocabulary) == (CONTEXT, len(tiny.WORDS))
    assert (specs.max_sequences, specs.device) == (2, "cpu")
    assert specs.flops_per_token == 2 * tiny.model().num_parameters(exclude_embeddings=True)
    assert specs.costs.step > 0 <= min(vars(specs.costs).values())


def test_a_bad_request_fails_alone(run, engine):
    good = [request("list", [0, 5, 6]), request("numpy", np.array([0, 5, 6]), np.int64(8))]
    bad = [request("a", []), request("b", [99]), request("c", [0.5]), request("d", [2**70]), request("list")]
    bad += [request("e", budget=0), request("f", seed=-1), request("g", [3] * CONTEXT)]

    async def all_at_once():
        return await asyncio.gather(
            *(collect(engine.generate(r)) for r in good + bad), return_exceptions=True
        )

    first, second, *errors = run(all_at_once())
    assert first == second
    assert (len(first[0]), first[1]) == (8, "length")
    assert [type(error) for error in errors] == [InputError] * len(bad)


def test_cancel_and_early_close_stop_the_work(run, engine):
    async def scenario():
        cancelled, closed = (
            engine.generate(request(name, budget=CONTEXT)) for name in ("cancelled", "closed")
        )
        await asyncio.gather(anext(cancelled), anext(closed))
        await engine.cancel("unknown")
        await closed.aclose()
        # This one needs the closed request's place.
        await collect(engine.generate(request("next", budget=1)))
        await engine.cancel("cancelled")
        return await collect(cancelled)

    assert run(scenario())[1] == "abort"


def test_load_weights(run, engine, folders, monkeypatch):
    old = run(collect(engine.generate(request("old"))))
    monkeypatch.chdir(folders)
    with pytest.raises(InputError, match="absent"):
        run(engine.load_weights("absent"))
    run(engine.load_weights("new"))
    assert run(collect(engine.generate(request("new")))) != old
    run(engine.load_weights(folders / "old"))
    assert run(collect(engine.generate(request("old again")))) == old


def test_starting_twice_is_refused(run, engine):
    with pytest.raises(InputError, match="already started"):
        run(engine.start())
    assert run(collect(engine.generate(request("still there"))))[1] == "length"


@pytest.mark.slow
def test_death_ends_every_stream_and_a_restart_works(run, engine, capfd):
    async def scenario():
        before = await collect(engine.generate(request("before")))
        process_of(engine).suspend()
        waits = [asyncio.ensure_future(collect(engine.generate(request(f"{n}")))) for n in range(3)]
        waits.append(asyncio.ensure_future(engine.load_weights(".")))
        await asyncio.sleep(0.01)
        process_of(engine).kill()
        for wait in (*waits, collect(engine.generate(request("later")))):
            with pytest.raises(EngineError, match="signal 9"):
                await wait
        await engine.close()
        with pytest.raises(EngineError, match="not started"):
            await collect(engine.generate(request("closed")))
        await engine.start()
        assert await collect(engine.generate(request("after"))) == before

    run(scenario())
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_an_unknown_model_is_one_line(run, tmp_path):
    children = psutil.Process().children()
    with pytest.raises(InputError, match=r"^cannot load the model [^\n]*$"):
        run(Local(tmp_path).start())
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_commands_that_come_during_the_start_wait_for_it(run, tiny_model):
    async def scenario():
        starting = asyncio.ensure_future(engine.start())
        await asyncio.sleep(0)
        await engine.cancel("unknown")
        _, (tokens, _) = await asyncio.gather(starting, collect(engine.generate(request("early"))))
        return tokens

    engine = Local(tiny_model, threads=1)
    try:
        assert len(run(scenario())) == 8
    finally:
        run(engine.close())


def test_what_no_message_can_hold_is_refused(run, engine, tiny_model):
    with pytest.raises(EngineError, match="cannot be sent"):
        run(Local(tiny_model, max_tokens=2**64).start())
    with pytest.raises(InputError, match="cannot be sent"):
        run(engine.load_weights("not UTF-8: \udcff"))
    assert run(collect(engine.generate(request("unharmed"))))[1] == "length"


def test_a_cancelled_start_leaves_no_process(run, tiny_model):
    async def scenario():
        engine = Local(tiny_model)
        starting = asyncio.ensure_future(engine.start())
        await asyncio.sleep(0)
        process = process_of(engine)
        starting.cancel()
        await asyncio.wait([starting])
        await engine.close()
        return process

    assert not run(scenario()).is_running()
