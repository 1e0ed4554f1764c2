"""Both engines against their fakes."""

import asyncio
import resource
import time
import traceback
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_servers import ORIGIN, REFUSING, SPOILING, STOPPING, FakeSGLang, FakeVLLM, decode, response

import tailrace as tr
from tailrace.engines import VLLM, Request, SGLang
from tailrace.engines.servers import server as shared

PROMPT = (0, 5, 6, 40)
REQUEST = Request(id="a", tokens=PROMPT, budget=20, seed=3, sampling=tr.Sampling(ignore_eos=True))
KEY = 'se"cr\\et-' + "k" * 40


@pytest.fixture(
    params=[FakeVLLM, FakeSGLang, lambda: FakeSGLang(incremental=False)], ids=["vllm", "sglang", "whole"]
)
def fake(request):
    with request.param() as server:
        yield server


@pytest.fixture
def weights(tmp_path):
    def make(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").touch()
        return tmp_path / name

    return make


def engine_for(fake, **options):
    return (VLLM if isinstance(fake, FakeVLLM) else SGLang)(fake.url, **options)


def driven(test):
    """Run an async test with a started engine."""

    def run(fake, weights):
        async def main():
            engine = engine_for(fake)
            await engine.start()
            try:
                await asyncio.wait_for(test(fake, engine, weights), 60)
            finally:
                await engine.close()

        asyncio.run(main())

    return run


def start(engine):
    async def main():
        try:
            return await engine.start()
        finally:
            await engine.close()

    return asyncio.run(main())


async def collect(engine, request=REQUEST, into=None):
    tokens, logprobs = into or ([], [])
    async for result in engine.generate(request):
        tokens += result.tokens
        logprobs += result.logprobs
    return tokens, logprobs, result.finish_reason


async def until(ready):
    while not ready():
        await asyncio.sleep(0.005)


def is_right(tokens, logprobs, weights=ORIGIN):
    return not tokens or (tokens, logprobs) == response(
        PROMPT, tokens[0], len(tokens), weights=weights, mean=0
    )


@driven
async def test_samples_stream_exactly_over_one_connection(fake, engine, _):
    for fake.burst in (1, 3, 64):
        tokens, logprobs, reason = await collect(engine)
        assert (len(tokens), reason, is_right(tokens, logprobs)) == (20, "length", True)
    assert fake.connections == 1
    for fake.burst in (1, 64):  # SGLang runs past them, and has to be stopped
        count = tokens.index(tokens[4]) + 1
        sampling = tr.Sampling(ignore_eos=True, stop_tokens=[tokens[4]])
        # A new id, or the abort of the one before could reach it.
        stopping = replace(REQUEST, id=f"stop{fake.burst:02}", budget=200, sampling=sampling)
        assert await collect(engine, stopping) == (tokens[:count], logprobs[:count], "stop")
        await until(lambda: not fake.running)


@driven
async def test_every_setting_is_sent_and_a_continuation_draws_afresh(fake, engine, _):
    sampling = tr.Sampling(temperature=0.5, top_p=0.9, stop_tokens=[2])
    seeds = set()
    for seed, offset in [(0, 0), (0, 1), (1, 0), (2**63 - 1, 2)]:
        await collect(engine, replace(REQUEST, sampling=sampling, seed=seed, offset=offset))
        *_, sent, settings = fake.read(fake.latest)
        seeds.add(sent)
    assert len(seeds) == 4
    assert max(seeds) < 2**63
    wanted = {"temperature": 0.5, "top_p": 0.9, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "n": 1}
    assert wanted.items() | {("ignore_eos", False)} <= {
        (name, settings[name]) for name in (*wanted, "ignore_eos")
    }
    assert settings["stop_token_ids"] == [2]


@driven
async def test_an_interval_changes_the_events_and_no_token(fake, engine, _):
    request = replace(REQUEST, budget=70)
    whole, repeats = await collect(engine, request), not getattr(fake, "incremental", True)
    for fake.intervals, interval in [(False, 8), (True, 1), (True, 8), (True, 40)]:
        asking = replace(request, interval=interval)
        least = max(interval, 32 * repeats)
        assert await collect(engine, asking) == whole
        assert fake.read(fake.latest)[-1]["stream_interval"] == least
        if fake.intervals:
            assert len([result async for result in engine.generate(asking)]) <= 2 + 69 // least


@driven
async def test_a_server_ends_at_a_stop_string_and_leaves_the_verdict_to_the_rollout(fake, engine, _):
    fake.intervals = True
    tokens, logprobs, _ = await collect(engine)
    stop = [decode(tokens[:7])[1:-1], "\udc80", *(f"never {number}" for number in range(40))]
    request = replace(REQUEST, sampling=replace(REQUEST.sampling, stop=stop), interval=4)
    assert await collect(engine, request) == (tokens[:7], logprobs[:7], "abort")
    assert await collect(engine, replace(request, budget=7)) == (tokens[:7], logprobs[:7], "length")


def test_only_the_tokenizer_of_the_rollout_ends_a_turn(fake):
    tokenizer = SimpleNamespace(decode=lambda tokens, **_: decode(tokens))
    sampling, fake.intervals = tr.Sampling(max_new_tokens=20, temperature=0, ignore_eos=True), True
    with tr.Rollout([engine_for(fake)], n=1, tokenizer=tokenizer) as rollout:
        whole = rollout.generate([PROMPT], sampling=sampling)["response_ids"][0].tolist()
        stop = decode(whole[:7])[1:-1]
        # The second server sees the string at every third token.
        for fake.decode in (decode, lambda tokens: stop * (len(tokens) == 3)):
            batch = rollout.generate([PROMPT], sampling=replace(sampling, stop=[stop]))
            assert (batch["response_ids"][0].tolist(), batch["finish_reason"][0]) == (whole[:7], "stop")


@driven
async def test_a_server_without_a_tokenizer_is_sent_no_stop_strings(fake, engine, _):
    whole, fake.decode = await collect(engine), None
    await engine.close()
    await engine.start()
    assert await collect(engine, replace(REQUEST, sampling=replace(REQUEST.sampling, stop=["<"]))) == whole
    assert fake.suffered == ({"stop"} if isinstance(fake, FakeVLLM) else set())  # SGLang is not even probed


def test_sglang_is_given_time_to_drain_before_it_empties_its_cache(weights):
    with FakeSGLang() as fake, tr.Rollout([SGLang(fake.url)]) as rollout:
        fake.draining, new = True, weights("new")
        rollout.update_weights(new)
        assert fake.cached == str(new)


@pytest.mark.parametrize("kind", ["raw", "after_temperature", "processed"])
def test_start_learns_the_server_and_undoes_a_pause(fake, kind):
    fake.kind, fake.paused = kind, True
    specs = start(engine_for(fake))
    assert (specs.logprobs, specs.max_sequences, specs.max_tokens) == (kind, 64, 64 * 256)
    assert specs.context == (256 if isinstance(fake, FakeVLLM) else 250)
    specs = start(engine_for(fake, max_sequences=5, logprobs="raw"))
    assert (specs.logprobs, specs.max_sequences) == ("raw", 5)


def test_vllm_generates_without_its_development_routes(weights):
    with FakeVLLM() as fake:
        fake.missing = {"/server_info", "/metrics", "/pause", "/resume", "/abort_requests"}
        with tr.Rollout([VLLM(fake.url + "/v1/")]) as rollout:
            with pytest.raises(tr.InputError, match="VLLM_SERVER_DEV_MODE=1"):
                rollout.update_weights(weights("new"))
            assert len(rollout.generate([PROMPT])) == 1
            assert rollout.progress()["engines"][0]["capacity"] == 256
        with pytest.raises(tr.InputError, match="it serves fake, not other"):
            start(VLLM(fake.url, model="other"))
        with pytest.raises(tr.EngineError, match="/model_info answered 404"):
            start(SGLang(fake.url))


@pytest.mark.parametrize("fault", ["no_ids", "no_logprobs", "lengths", "nan", "truncates"])
def test_a_misconfigured_server_is_refused_at_start(fake, fault):
    fake.fault = fault
    with pytest.raises(tr.EngineError, match=r"cannot be used: .*\. Run (vLLM|SGLang) .* --"):
        start(engine_for(fake))


def test_start_does_not_wait_for_ever(fake, monkeypatch):
    monkeypatch.setattr(shared, "START_SECONDS", 0.05)
    fake.fault = "hang"
    with pytest.raises(tr.EngineError, match=r"did not answer within 0\.05 s"):
        start(engine_for(fake))


@driven
async def test_no_fault_yields_a_wrong_token_or_a_finished_sample(fake, engine, _):
    fake.step, fake.elsewhere = 0.002, fake.url
    for number, fault in enumerate((*REFUSING, *SPOILING, *STOPPING)):
        fake.fault, got = fault if fault in REFUSING else None, ([], [])
        task = asyncio.create_task(collect(engine, replace(REQUEST, id=f"{number:02}", budget=200), got))
        if fault not in REFUSING:
            await until(lambda got=got: got[0])
            fake.fault = fault
        if fault in STOPPING:
            assert (await task)[2] == "abort"
        else:
            with pytest.raises(tr.EngineError, match=fake.url):
                await task
        assert is_right(*got)
        await engine.cancel(f"{number:02}")
        assert not fake.running


@driven
async def test_requests_that_cannot_be_served(fake, engine, _):
    for tokens, words in [((), "empty"), ((10**6,), "vocabulary"), ((5,) * 256, "no room in a context")]:
        with pytest.raises(tr.InputError, match=words):
            await collect(engine, replace(REQUEST, tokens=tokens))
    tokens, _, reason = await collect(engine, replace(REQUEST, tokens=(5,) * 245))
    assert (len(tokens), reason) == (11 if isinstance(fake, FakeVLLM) else 5, "length")
    await engine.check()


@driven
async def test_cancel_ends_an_open_stream_and_spares_the_others(fake, engine, _):
    fake.step = 0.002
    other = asyncio.create_task(collect(engine, replace(REQUEST, id="b", budget=50)))
    async with aclosing(engine.generate(replace(REQUEST, budget=200))) as results:
        async for result in results:
            await engine.cancel("a")
            reason = result.finish_reason
    await engine.cancel("unknown")
    assert (reason, (await other)[2], fake.running) == ("abort", "length", {})
    await engine.check()


@driven
async def test_close_leaves_nothing_running(fake, engine, _):
    fake.fault = "stall"
    task = asyncio.create_task(collect(engine))
    await until(lambda: fake.running)
    await engine.close()
    assert (await task, fake.running) == (([], [], "abort"), {})
    with pytest.raises(tr.EngineError, match="not started"):
        await collect(engine)


@pytest.mark.parametrize("fake", [FakeVLLM, FakeSGLang], indirect=True)
def test_thousands_run_at_once_under_a_low_limit_on_files_and_all_are_cancelled(fake):
    async def main():
        engine, names = engine_for(fake), [f"{number:04}" for number in range(1500)]
        await engine.start()
        fake.fault = "stall"
        tasks = [asyncio.create_task(collect(engine, replace(REQUEST, id=name))) for name in names]
        await until(lambda: len(fake.running) == len(names) or any(task.done() for task in tasks))
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*map(engine.cancel, names))
        assert not fake.running
        assert fake.calls.get("/abort_requests", 1) == 1
        await engine.close()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        asyncio.run(main())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@driven
async def test_check_remembers_a_failure_until_the_next_start(fake, engine, _):
    for failing in (engine.check, lambda: collect(engine)):
        await engine.check()
        fake.die()
        with pytest.raises(tr.EngineError, match="connection failed"):
            await failing()
        fake.revive()
        with pytest.raises(tr.EngineError, match="connection failed"):
            await engine.check()
        await engine.close()
        await engine.start()
    await engine.check()


@driven
async def test_weights_load_whole_or_not_at_all(fake, engine, weights):
    new, fake.step = weights("new"), 0.002
    running = asyncio.create_task(collect(engine, replace(REQUEST, budget=200)))
    await until(lambda: fake.running)
    await engine.load_weights(new)
    tokens, logprobs, reason = await running
    assert (reason, is_right(tokens, logprobs)) == ("abort", True)
    with pytest.raises(tr.InputError, match="no weights in"):
        await engine.load_weights(new / "missing")
    assert is_right(*(await collect(engine))[:2], new)
    for fake.fault, folder, words in [(None, "damaged", "bad header"), ("stuck_cache", "newer", "cache")]:
        with pytest.raises(tr.EngineError, match=words):
            await engine.load_weights(weights(folder))
        with pytest.raises(tr.EngineError, match="did not finish loading"):
            await engine.check()
        fake.fault = None
        await engine.close()
        await engine.start()
        assert is_right(*(await collect(engine))[:2], ORIGIN)


def test_a_server_that_restarts_rejoins_with_the_current_weights(fake, weights):
    new = weights("new")
    with tr.Rollout([engine_for(fake)], n=4, sampling=tr.Sampling(max_new_tokens=30), patience=5) as rollout:
        rollout.update_weights(new)
        fake.die()
        while not rollout.progress()["engines"][0]["fault"]:
            time.sleep(0.01)
        fake.revive()
        batch = rollout.generate([PROMPT])
    for row in range(4):
        tokens = batch["response_ids"][row].tolist()
        assert (tokens, batch["logprobs"][row].tolist()) == response(PROMPT, tokens[0], 30, weights=new)


def test_the_key_is_sent_and_never_shown(fake, monkeypatch):
    fake.key = KEY
    with pytest.raises(tr.EngineError, match=r"401: give the server's key as api_key or in \w+_API_KEY"):
        start(engine_for(fake, api_key="another"))
    monkeypatch.setenv("VLLM_API_KEY" if isinstance(fake, FakeVLLM) else "SGLANG_API_KEY", KEY + "\n")
    engine = engine_for(fake)
    start(engine)
    with FakeVLLM() as elsewhere:
        fake.elsewhere = elsewhere.url
        for fake.fault in ("echo", "not_http", "redirect"):
            with pytest.raises(tr.EngineError) as caught:
                start(engine)
            shown = "".join(traceback.format_exception(caught.value)) + repr(engine)
            assert "kkkk" not in shown
            assert "\x1b" not in shown
        assert not elsewhere.connections


@pytest.mark.parametrize("kind", [VLLM, SGLang])
def test_bad_arguments(kind):
    for url in ("127.0.0.1:8000", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://a b", None):
        with pytest.raises(tr.InputError, match="URL must"):
            kind(url)
    secrets = [{"url": "http://me:secret@127.0.0.1"}, {"url": "http://127.0.0.1?key=secret"}]
    for options in (*secrets, {"url": "http://127.0.0.1", "api_key": "secret\r\nHost: other"}):
        with pytest.raises(tr.InputError, match="_API_KEY") as caught:
            kind(**options)
        assert "secret" not in str(caught.value)
    for name, value in [("max_sequences", 0), ("logprobs", "logits")]:
        with pytest.raises(tr.InputError, match=f"{name} must .* not {value!r}"):
            kind("http://127.0.0.1", **{name: value})


@pytest.mark.parametrize("fault", ["cut", "503"])
def test_vllm_keeps_synced_weights_through_a_broken_connection_but_not_a_restart(fault):
    sampling = tr.Sampling(max_new_tokens=30, ignore_eos=True)
    with FakeVLLM() as fake, tr.Rollout([VLLM(fake.url)], sampling=sampling, patience=2) as rollout:
        with rollout.paused():
            fake.weights = fake.cached = "synced"
        fake.fault, stream = fault, rollout.stream([PROMPT], groups=1, timeout=0.01)
        while fake.calls["/health"] < 2 or not rollout.progress()["engines"][0]["fault"]:
            with pytest.raises(tr.DeadlineError):
                next(stream)
        stream.close()
        fake.fault = None
        batch = rollout.generate([PROMPT])
        assert is_right(batch["response_ids"][0].tolist(), batch["logprobs"][0].tolist(), "synced")
        fake.die()
        while not rollout.progress()["engines"][0]["fault"]:
            time.sleep(0.01)
        fake.revive()
        with pytest.raises(tr.RolloutError, match="waits for the next update"):
            rollout.generate([PROMPT])
