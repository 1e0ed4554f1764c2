"""The driver's own lack of sockets is no engine's fault."""

import asyncio
import errno
import os
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from fake_servers import FakeSGLang, FakeVLLM

import tailrace as tr
from tailrace.engines import VLLM, Request, SGLang
from tailrace.engines.servers import files
from tailrace.engines.servers import server as shared

SAMPLING = tr.Sampling(max_new_tokens=8, ignore_eos=True)


@pytest.fixture
def limit(monkeypatch):
    """A limit that leaves room for at most 40 sockets. The real one would bind the fakes too."""
    most = int((len(list(Path("/dev/fd").iterdir())) + 40) / (1 - files.SPARE))
    monkeypatch.setattr(files, "raise_open_file_limit", lambda: most)


@pytest.fixture
def failing(monkeypatch):
    """While this list holds an error number, each new connection fails with it."""
    codes, connect = [], socket.socket.connect

    def attempt(self, address):
        if codes:
            raise OSError(codes[0], os.strerror(codes[0]))
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", attempt)
    return codes


@asynccontextmanager
async def closing(engine):
    try:
        yield engine
    finally:
        await engine.close()


async def collect(engine, name):
    request = Request(id=name, tokens=(5, 40), budget=8, sampling=SAMPLING)
    results = [result async for result in engine.generate(request)]
    return sum(len(result.tokens) for result in results), results[-1].finish_reason


async def until(ready):
    async with asyncio.timeout(60):
        while not ready():
            await asyncio.sleep(0.005)


def test_servers_of_both_kinds_share_a_low_limit(limit, caplog):
    with FakeVLLM(step=0.001) as one, FakeSGLang(step=0.001) as other:
        engines = [VLLM(one.url), SGLang(other.url)]
        with tr.Rollout(engines, n=8, sampling=SAMPLING) as rollout:
            assert len(rollout.generate([[5, 40]] * 16)) == 128
            assert 2 <= sum(engine["capacity"] for engine in rollout.progress()["engines"]) <= 40
    assert ["ulimit -n" in message for message in caplog.messages] == [True]


def test_streams_beyond_the_share_wait_and_can_be_cancelled(limit):
    async def main(fake):
        async with closing(VLLM(fake.url)) as engine:
            size = (await engine.start()).max_sequences
            fake.paused, before = True, fake.calls[fake.GENERATE]
            tasks = [asyncio.create_task(collect(engine, f"{number:03}")) for number in range(size + 3)]
            await until(lambda: len(fake.running) == size)
            await engine.cancel(f"{size:03}")
            tasks.pop(size + 1).cancel()
            assert len(fake.running) == size
            fake.paused = False
            assert await asyncio.gather(*tasks) == [*[(8, "length")] * size, (0, "abort"), (8, "length")]
            assert fake.calls[fake.GENERATE] - before == size + 1

    with FakeVLLM() as fake:
        asyncio.run(main(fake))


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL])
@pytest.mark.parametrize(("server", "kind"), [(FakeVLLM, VLLM), (FakeSGLang, SGLang)])
def test_requests_wait_for_a_socket_and_the_server_stays_well(server, kind, code, failing, caplog):
    async def main(fake):
        async with closing(kind(fake.url)) as engine:
            await engine.start()
            fake.paused = True
            tasks = [asyncio.create_task(collect(engine, "a"))]  # takes the one idle connection
            await until(lambda: fake.running)
            failing.append(code)
            tasks += [asyncio.create_task(collect(engine, name)) for name in "bc"]
            await until(lambda: caplog.messages)
            await engine.check()
            await engine.cancel("b")
            assert await tasks[1] == (0, "abort")
            failing.clear()
            fake.paused = False
            assert [await tasks[0], await tasks[2]] == [(8, "length")] * 2
            await engine.check()

    with server() as fake:
        asyncio.run(main(fake))
    assert ["ulimit -n" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("code", "words"), [(errno.EMFILE, "ulimit -n"), (errno.EADDRNOTAVAIL, "connection failed")]
)
def test_a_start_that_gets_no_socket_says_why(code, words, failing, monkeypatch):
    monkeypatch.setattr(shared, "START_SECONDS", 0.5)
    with FakeVLLM() as fake:
        failing.append(code)
        with pytest.raises(tr.EngineError, match=words):
            asyncio.run(VLLM(fake.url).start())
