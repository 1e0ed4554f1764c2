"""Rollouts on real child processes."""

import pytest
import torch

import tailrace as tr
from tailrace.rollout.core.policies import POLICIES

pytestmark = pytest.mark.slow

PROMPTS = [[0, 3 + row, *range(5, 5 + 2 * row)] for row in range(5)]
SAMPLING = tr.Sampling(max_new_tokens=40, temperature=0.9)


class Lent(tr.engines.Engine):
    """One running engine for many rollouts, since each start costs seconds."""

    def __init__(self, owner, engine):
        self.owner, self.engine = owner, engine

    async def start(self, **_):
        return tr.engines.Specs(max_sequences=4)

    async def generate(self, request):
        stream = self.engine.generate(request)
        try:
            while result := await self.owner(anext(stream, None)):
                yield result
        finally:
            await self.owner(self.engine.cancel(request.id))

    async def load_weights(self, folder):
        await self.owner(self.engine.load_weights(folder))


@pytest.fixture(scope="module")
def pool(tiny_model):
    import asyncio

    engines = [tr.engines.Local(tiny_model, dtype=torch.float64) for _ in range(3)]
    with tr.Rollout(engines) as host:
        loop = host._started[0]._loop

        async def owner(work):
            async def wait():
                return await work

            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(wait(), loop))

        yield host, lambda count: [Lent(owner, engine) for engine in engines[:count]]


def test_every_policy_and_engine_count_gives_the_same_tokens(pool):
    host, lend = pool
    expected = host.generate(PROMPTS, n=3, sampling=SAMPLING)["response_ids"].tolist()
    assert len(set(map(tuple, expected))) == 15, "siblings differ"
    for policy in POLICIES:
        for count in (1, 2, 3):
            with tr.Rollout(lend(count), n=3, sampling=SAMPLING, policy=policy) as rollout:
                batch = rollout.generate(PROMPTS)
            assert batch["response_ids"].tolist() == expected, (policy, count)
            assert len(set(batch["engine"].tolist())) == count
    with tr.Rollout(lend(1), n=3, sampling=SAMPLING, seed=1) as rollout:
        assert rollout.generate(PROMPTS)["response_ids"].tolist() != expected
