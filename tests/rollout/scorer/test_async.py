"""A Scorer of an async function."""

import asyncio
import contextlib
import ctypes
import functools
import os
import sys
import time

import pytest
from scoring import LONG, score

from tailrace.rollout.scorer import Scorer


class Judge:
    """No call returns until four are running."""

    running = most = 0

    async def __call__(self, sample, extra=0):
        self.running += 1
        self.most = max(self.most, self.running)
        while self.most < 4:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.02)
        self.running -= 1
        return self.most + extra


@pytest.mark.parametrize(("judge", "reward"), [(Judge(), 4), (functools.partial(Judge(), extra=1), 5)])
def test_async_functions_run_together_up_to_the_limit(judge, reward):
    with Scorer(judge, processes=1, concurrency=4, timeout=LONG) as scorer:
        assert score(scorer, *range(20)).columns == {"reward": [reward] * 20}


def test_a_lambda_may_return_a_coroutine():
    with Scorer(lambda sample: asyncio.sleep(0, sample["x"]), processes=1) as scorer:
        assert score(scorer, 1, 2).columns == {"reward": [1, 2]}


async def misbehave(sample):
    async def block():
        sum(range(10**15))

    await asyncio.sleep(0.05)
    match sample["x"]:
        case "waits":
            await asyncio.sleep(999)
        case "resists":
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(999)
        case "blocks in a task":
            await asyncio.gather(block())
        case "blocks in steps":
            while True:
                time.sleep(0.3)
                await asyncio.sleep(0)
        case "crashes":
            ctypes.string_at(0)
        case "crashes in a callback":
            asyncio.get_running_loop().call_soon(os._exit, 1)
            await asyncio.sleep(999)
        case "exits":
            sys.exit(1)
    for _ in range(4):
        await asyncio.sleep(0.02)
    return 1


@pytest.mark.parametrize(
    "fault",
    ["waits", "resists", "blocks in a task", "blocks in steps", "crashes", "crashes in a callback", "exits"],
)
@pytest.mark.slow
def test_an_async_fault_costs_that_sample_alone(fault):
    with Scorer(misbehave, processes=1, timeout=1) as scorer:
        scored = score(scorer, "", "", fault, "", "")
    assert scored.columns == {"reward": [1, 1, 0, 1, 1]}
    crashes = fault.startswith(("crashes", "exits"))
    assert (scored.timeouts, scored.crashes) == (not crashes, crashes)


@pytest.mark.slow
def test_an_async_judge_over_http():
    async def ask(sample):
        import aiohttp
        from aiohttp import test_utils, web

        async def grade(request):
            return web.json_response(len(await request.text()))

        app = web.Application()
        app.router.add_post("/", grade)
        async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as session:
            return await (await session.post(server.make_url("/"), data=sample["x"])).json()

    with Scorer(ask, processes=1, timeout=LONG) as scorer:
        assert score(scorer, "a", "abc").columns == {"reward": [1, 3]}
