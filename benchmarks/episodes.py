"""What an agent's turns cost the rollout, with engines that answer at once.

python benchmarks/episodes.py
"""

import asyncio
import gc
import statistics
import time

import aiohttp
import transformers
from targets import exit_with

import tailrace as tr
from tailrace.engines import Engine, Result

TOKENIZER = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = [
    *TOKENIZER.encode("I will look that up in the table, and then answer. " * 2),
    TOKENIZER.eos_token_id,
]
ANSWER = Result(tokens=TOKENS, logprobs=[-1.0] * len(TOKENS), finish_reason="stop")
RESULT = {"role": "tool", "content": "The table says that the code is 52."}


class Instant(Engine):
    async def generate(self, request):
        yield ANSWER


def rate(agent, episodes, at_once=512):
    prompts = tr.read_prompts(
        [{"prompt": f"What is code {row}?"} for row in range(episodes // 8)], tokenizer=TOKENIZER
    )
    limits = tr.Limits(episodes=at_once)
    with tr.Rollout(
        [Instant() for _ in range(8)], n=8, tokenizer=TOKENIZER, agent=agent, limits=limits
    ) as rollout:
        rollout.generate(prompts[:1])
        began = time.perf_counter()
        batch = rollout.generate(prompts)
        assert len(batch) == episodes, "each episode is one chain"
        return batch["turns"].sum().item() / (time.perf_counter() - began)


async def in_tokens(episode, row):
    ids = episode.prompt_ids
    for _ in range(8):
        ids = [*ids, *(await episode.sample(ids)).tokens, *range(10, 26)]


def in_messages(turns, seconds=None):
    async def agent(episode, row):
        messages = episode.messages
        for turn in range(turns):
            began = time.perf_counter()
            messages = [*messages, await episode.chat(messages), RESULT]
            if seconds:
                seconds[turn].append(time.perf_counter() - began)

    return agent


def over_http():
    clients, users = [], set()

    async def agent(episode, row):
        users.add(episode.id)
        clients[:] = clients or [aiohttp.ClientSession()]
        messages, key = episode.messages, {"Authorization": f"Bearer {episode.api_key}"}
        for _ in range(8):
            body = {"model": "any", "messages": messages}
            async with clients[0].post(
                f"{episode.base_url}/chat/completions", json=body, headers=key
            ) as reply:
                messages = [*messages, (await reply.json())["choices"][0]["message"], RESULT]
        users.remove(episode.id)
        if not users:
            await clients.pop().close()

    return agent


def all_open(count):
    """No episode goes on until all have begun."""
    begun, everyone = [], asyncio.Event()

    async def agent(episode, row):
        if not episode.id.startswith("g0-"):  # the warm-up
            begun.append(episode.id)
            if len(begun) == count:
                everyone.set()
            await everyone.wait()
        await in_messages(4)(episode, row)

    return agent


def main():
    seconds = [[] for _ in range(102)]
    rate(in_messages(102, seconds), 16, at_once=1)
    early, late = (statistics.median(seconds[turn - 1]) for turn in (10, 100))
    figures = [
        ("turns/s in tokens", rate(in_tokens, 1024), 2000),
        ("turns/s in messages", rate(in_messages(8), 1024), 2000),
        ("turns/s over HTTP, the client in the same process", rate(over_http(), 512), 500),
        ("turns/s with 2,000 episodes open", rate(all_open(2000), 2000, at_once=2000), 0),
    ]
    gc.freeze()  # or each full collection scans all of torch and transformers
    figures.append(("turns/s in messages, after gc.freeze()", rate(in_messages(8), 1024), 0))
    for what, figure, _ in figures:
        print(f"{figure:>8,.0f} {what}")
    print(
        f"A turn in messages takes {early * 1e6:.0f} us at turn 10, and {late / early:.1f}x that at turn 100"
    )
    results = [(f"{target:,} {what}", figure >= target) for what, figure, target in figures]
    exit_with([*results, ("turn 100 within 5x the time of turn 10", late <= 5 * early)])


if __name__ == "__main__":
    main()
