"""Episodes in tokens: chains, limits, rewards, and agents that misbehave."""

import asyncio
import gc
import json
import threading
import time
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from architectures import forward_logprobs
from scripted import Scripted, wait_until

import tailrace as tr
from tailrace.engines import Costs, Simulated
from tailrace.rollout.core.policies import POLICIES

PROMPTS = [{"prompt_ids": [100 + row], "row": row} for row in range(6)]


def fixed(length=3, **options):
    return Scripted(length=lambda _: length, **options)


def run(agent, engine=None, prompts=PROMPTS[:1], n=1, sampling=None, options=None, **limits):
    with tr.Rollout(
        [engine or fixed()], n=n, agent=agent, sampling=sampling, limits=tr.Limits(**limits)
    ) as rollout:
        return rollout.generate(prompts, timeout=200, **options or {})


def turns(count, reward=1.0, wait=0):
    async def agent(episode, row):
        ids = episode.prompt_ids
        for _ in range(count):
            ids = [*ids, *(await episode.sample(ids)).tokens, 7, 8]
            await asyncio.sleep(wait)
        return reward

    return agent


def plain_turns(episode, row):
    ids = episode.prompt_ids
    for _ in range(3):
        ids = [*ids, *episode.sample(ids).tokens, 7, 8]
    return 1


@pytest.fixture(params=["real time", "virtual time"])
def engine(request):
    return fixed() if request.param == "real time" else Simulated(lambda *_: 3)


@pytest.mark.parametrize("agent", [turns(3), plain_turns, lambda *given: turns(3)(*given)])
def test_a_chain_is_one_row_with_the_ids_that_the_engine_saw(agent):
    engine = fixed()
    batch = run(agent, engine)
    (response,) = batch["response_ids"].tolist()
    assert [list(request.tokens) for request in engine.requests] == [
        [100, *response[:end]] for end in (0, 5, 10)
    ]
    assert batch["response_mask"].tolist() == [([True] * 3 + [False] * 2) * 2 + [True] * 3]
    assert batch["logprobs"].tolist() == [[-1, -1, -1, 0, 0] * 2 + [-1] * 3]
    assert batch["versions"].tolist() == [[0, 0, 0, -1, -1] * 2 + [0] * 3]
    assert [batch[name].tolist() for name in ("chain", "turns", "reward")] == [[0], [3], [1]]
    assert len({request.seed for request in engine.requests}) == 3
    with tr.Rollout([fixed()]) as rollout:
        assert rollout.generate(PROMPTS[:1])["response_ids"].tolist() == [response[:3]]


def test_branches_train_a_shared_turn_once_and_an_episode_counts_once():
    async def agent(episode, row):
        shared = [*episode.prompt_ids, *(await episode.sample(episode.prompt_ids)).tokens]
        if episode.id.endswith("-1"):
            return 0
        await asyncio.gather(episode.sample([*shared, 7]), episode.sample([*shared, 8]))
        await episode.sample([9])  # a history that was compacted
        return {"reward": 1, "note": "branched"}

    with tr.Rollout([fixed()], n=2, agent=agent) as rollout:
        batch = rollout.generate(PROMPTS[:1])
    assert batch.ids == ["g0-0", "g0-0.1", "g0-0.2", "g0-1"] and batch["chain"].tolist() == [0, 1, 2, 0]
    assert (
        batch["prompt_ids"].lengths.tolist() == [1, 5, 1, 1] and batch["response_mask"].values.sum() == 5 * 3
    )
    assert batch["reward"].tolist() == [1, 1, 1, 0] and batch["note"] == ["branched"] * 3 + [None]
    assert [rollout.metrics[name] for name in ("reward/mean", "turns/mean", "tokens")] == [0.5, 2.5, 15]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (lambda group: group["chain"] + 10, [11, 11, 5, 5]),  # for each row, of which the last counts
        (lambda group: [10, 20], [10, 10, 5, 5]),  # for each episode
        (tr.Scorer(lambda sample: sample["chain"] + sample["extra"], processes=1), [3, 3, 5, 5]),
    ],
)
def test_a_score_gives_the_rewards_that_the_agent_left_to_it(score, expected):
    async def agent(episode, row):
        await episode.sample([1]), await episode.sample([2])
        return {"extra": 2, "reward": 5 if episode.id.endswith("-1") else None}

    batch = run(agent, n=2, options={"score": score})
    assert batch["reward"].tolist() == expected and batch["extra"].tolist() == [2] * 4


def test_a_baseline_is_a_greedy_episode():
    engine = fixed()
    batch = run(turns(2), engine, n=2, options={"baseline": True})
    assert [request.sampling.temperature for request in engine.requests].count(0) == 2
    assert batch["baseline_reward"].tolist() == [1, 1] and batch["baseline_ids"].lengths.tolist() == [8, 8]


@pytest.mark.parametrize(
    ("limits", "context", "reason", "written"),
    [
        ({"turns": 2}, None, "turns", 12),
        ({"tokens": 10}, None, "length", 10),
        ({}, 12, "length", 9),
        ({}, 9, "length", 6),
    ],
)
@pytest.mark.parametrize("score", [None, lambda group: [7.0]])
def test_a_spent_limit_ends_the_episode_whatever_the_agent_raises(limits, context, reason, written, score):
    async def agent(episode, row):
        try:
            await turns(9)(episode, row)
        except tr.LimitError as error:
            raise KeyError from error

    batch = run(agent, fixed(6, context=context), options={"score": score}, reward=-1, **limits)
    assert batch["finish_reason"] == [reason] and batch["response_mask"].values.sum() == written
    assert batch["reward"].tolist() == [7 if score else -1]


def test_turns_that_run_side_by_side_share_the_token_limit():
    async def agent(episode, row):
        return len(await asyncio.gather(*(episode.sample([token]) for token in (1, 2, 3))))

    batch = run(agent, tokens=10)
    assert batch["response_ids"].lengths.tolist() == [3, 3, 3] and batch["reward"].tolist() == [3] * 3


@pytest.mark.parametrize("how", ["awaits", "blocks", "blocks in a thread", "plain"])
@pytest.mark.slow
def test_an_agent_that_hangs_costs_its_own_episode(engine, how, caplog):
    gate = threading.Event()

    async def agent(episode, row):
        await episode.sample(episode.prompt_ids)
        if row["row"] == 1 and how == "awaits":
            await asyncio.Event().wait()
        elif row["row"] == 1:
            gate.wait() if how == "blocks" else await asyncio.to_thread(gate.wait)
        return await turns(2)(episode, row)

    def plain(episode, row):
        episode.sample(episode.prompt_ids)
        return row["row"] != 1 or gate.wait()

    try:
        batch = run(plain if how == "plain" else agent, engine, PROMPTS[:3], seconds=4)
    finally:
        gate.set()
    first = batch.take([row for row, chain in enumerate(batch["chain"]) if not chain])
    assert first["finish_reason"] == ["stop", "time", "stop"] and first["reward"].tolist() == [1, 0, 1]
    assert len(first["response_ids"][1]) == 3 and "episode g1-0 has spent its 4 s" in caplog.text


def test_the_error_of_an_agent_that_hangs_in_its_cleanup_is_logged(caplog):
    async def agent(episode, row):
        try:
            raise KeyError("sandbox")
        finally:
            await asyncio.sleep(1000)

    assert run(agent, Simulated(lambda *_: 3), seconds=100)["finish_reason"] == ["time"]
    wait_until(lambda: "episode g0-0 was then handling KeyError: 'sandbox'" in caplog.text)


def test_waiting_for_an_engine_spends_no_time_and_a_tool_holds_no_place():
    engine = Simulated(lambda *_: 100, costs=Costs(step=1, sequence=0, token=0, prefill=0), max_sequences=1)
    with tr.Rollout([engine], agent=turns(2, wait=100), limits=tr.Limits(seconds=250)) as rollout:
        assert rollout.generate(PROMPTS)["finish_reason"] == ["stop"] * 6
    assert rollout.metrics["seconds"] == pytest.approx(12 * 100 + 100, abs=20)
    assert rollout.metrics["tool_seconds/mean"] == pytest.approx(200, abs=1)


@pytest.mark.parametrize(
    "bad", [KeyError("sandbox"), SystemExit(1), asyncio.CancelledError(), "1", float("nan")]
)
def test_a_crash_fails_the_group_and_is_no_reward(engine, bad):
    async def sandbox(episode, row):
        await episode.sample([1])
        if row["row"] == 1 and isinstance(bad, BaseException):
            raise bad
        return bad if row["row"] == 1 else 1

    with pytest.raises(tr.RolloutError, match="group 1: episode g1-") as caught:
        run(sandbox, engine, PROMPTS[:3], n=2)
    assert caught.value.finished["row"] == [0, 0, 2, 2]
    assert ("in sandbox" if isinstance(bad, BaseException) else "finite reward") in str(caught.value)


@pytest.mark.parametrize(
    ("ids", "message"), [([], "empty"), ("text", "use chat"), ([50], "vocabulary"), ([1.5], "token ids")]
)
def test_bad_turns_are_refused(ids, message):
    with pytest.raises(tr.RolloutError, match=message):
        run(lambda episode, row: episode.sample(ids), fixed(vocabulary=10), [[1]])


def test_a_turn_that_the_agent_gives_up_is_cancelled():
    engine = fixed(delay=lambda request: 1000 * (request.tokens[0] == 1))

    async def agent(episode, row):
        slow = asyncio.create_task(episode.sample([1]))
        await asyncio.to_thread(wait_until, lambda: engine.running)
        await episode.sample([2])
        slow.cancel()
        await episode.sample([3])

    batch = run(agent, engine)
    assert batch["prompt_ids"].tolist() == [[2], [3]] and engine.cancelled and "reward" not in batch


@pytest.mark.parametrize("plain", [False, True])
def test_every_agent_cleans_up_side_by_side_when_the_rollout_closes(plain):
    engine, cleaned, together = fixed(delay=lambda _: 1000), [], threading.Barrier(6)

    async def agent(episode, row):
        try:
            await episode.sample([1])
        finally:
            await asyncio.wait_for(asyncio.to_thread(together.wait), 100)
            cleaned.append(row["row"])

    def plain_agent(episode, row):
        try:
            episode.sample([1])
        finally:
            together.wait(100)
            cleaned.append(row["row"])

    with (
        tr.Rollout([engine], agent=plain_agent if plain else agent) as rollout,
        ThreadPoolExecutor(1) as other,
    ):
        call = other.submit(rollout.generate, PROMPTS)
        wait_until(lambda: engine.running == 6)
        rollout.close()
    assert sorted(cleaned) == list(range(6)) and isinstance(call.exception(), tr.RolloutError)


def test_no_more_episodes_are_open_than_the_limit():
    now, counts = set(), []

    async def agent(episode, row):
        now.add(episode.id)
        counts.append(len(now))
        await episode.sample([1])
        now.remove(episode.id)

    assert len(run(agent, prompts=PROMPTS, n=4, episodes=5)) == 24 and max(counts) == 5


def test_new_weights_during_a_tools_wait():
    waiting, go = threading.Event(), threading.Event()

    def agent(episode, row):
        first = episode.sample([1])
        waiting.set(), go.wait()
        episode.sample([1, *first.tokens, 7])

    with tr.Rollout([fixed()], agent=agent) as rollout, ThreadPoolExecutor(1) as other:
        call = other.submit(rollout.generate, [[1]])
        waiting.wait(), rollout.update_weights("new"), go.set()
        assert call.result()["versions"].tolist() == [[0, 0, 0, -1, 1, 1, 1]]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_stream_of_episodes_depends_on_neither_speeds_nor_faults_nor_a_restart(policy):
    async def agent(episode, row):
        first = await episode.sample(episode.prompt_ids)
        await turns(first.tokens[0] % 3, wait=first.tokens[0] % 7)(episode, row)
        return first.tokens[0] % 2

    def batches(steps, state=None, take=99, **options):
        engines = [
            Simulated(lambda _, seed: 1 + seed % 99, costs=Costs(step=step), max_sequences=3)
            for step in steps
        ]
        with tr.Rollout(engines, n=2, agent=agent, **options) as rollout:
            if state:
                rollout.load_state_dict(json.loads(json.dumps(state)))
            stream, found = rollout.stream(PROMPTS, groups=2, epochs=4, keep=tr.rewards_differ), []
            for _, batch in zip(range(take), stream, strict=False):
                found.append(batch.drop("engine", "versions"))
                rollout.update_weights("anywhere")
                if len(found) == 1 and len(engines) > 1:
                    rollout.remove_engine(engines[0])
            return found, rollout.state_dict()

    expected, _ = batches([0.01])
    first, state = batches([0.001, 0.1, 0.02], take=2, max_staleness=2, policy=policy)
    rest, _ = batches([0.3, 0.01], state, max_staleness=1, policy=policy)
    assert len(expected) == len(first + rest) > 3 and all(map(tr.Batch.equals, expected, first + rest))


def test_a_deadline_names_the_episodes_that_are_in_their_agent():
    async def agent(episode, row):
        await asyncio.sleep(1000)

    with tr.Rollout([fixed()], agent=agent) as rollout:
        stream = rollout.stream([[1]], groups=1, timeout=0.2)
        wait_until(lambda: "['s0-0']" in str(pytest.raises(tr.DeadlineError, stream.__next__).value))  # noqa: RUF061


@pytest.mark.slow
def test_a_trainers_logprobs_of_a_chat_match_the_engines(tiny_model):
    async def agent(episode, row):
        messages = list(episode.messages)
        for result in "12", "3?", "":
            messages += [await episode.chat(messages), {"role": "user", "content": result}]

    tokenizer = tiny.tokenizer()
    prompts = tr.read_prompts([{"prompt": "what is 1+1?"}], tokenizer=tokenizer)
    engines = [tr.engines.Local(tiny_model, threads=1)]
    with tr.Rollout(
        engines, n=4, tokenizer=tokenizer, agent=agent, sampling=tr.Sampling(max_new_tokens=9)
    ) as rollout:
        batch = rollout.generate(prompts)
    assert batch["turns"].sum() == 12 and rollout.metrics["cached_share"] > 0.5
    for prompt, response, logprobs, mask in zip(
        *(batch[name] for name in ("prompt_ids", "response_ids", "logprobs", "response_mask")), strict=True
    ):
        expected = torch.tensor(forward_logprobs(tiny.model(), prompt.tolist(), response.tolist()))
        assert torch.allclose(logprobs[mask], expected[mask], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": 3}, "agent must"),
        ({"limits": tr.Limits()}, "give the Rollout an"),
        ({"agent": print, "limits": {}}, "Limits"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tr.InputError, match=message):
        tr.Rollout([fixed()], **options)


def test_a_client_that_blocks_its_loop_is_answered_in_virtual_time():
    async def agent(episode, row):
        body = json.dumps({"model": "any", "messages": episode.messages}).encode()
        headers = {"Authorization": f"Bearer {episode.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)
        loops.add(asyncio.get_running_loop())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status

    loops = set()
    with tr.Rollout([Simulated(lambda *_: 3)], n=2, tokenizer=tiny.tokenizer(), agent=agent) as rollout:
        batch = rollout.generate([{"prompt_ids": [5], "prompt": "hello"}])
    assert batch["reward"].tolist() == [200, 200] and len(loops) == 1


def test_episodes_that_end_by_raising_are_not_kept():
    alive = weakref.WeakSet()

    async def agent(episode, row):
        alive.add(episode)
        episode.columns["note"] = "kept"
        return await turns(2)(episode, row)

    with tr.Rollout([fixed()], n=4, agent=agent, limits=tr.Limits(turns=1)) as rollout:
        batch = rollout.generate(PROMPTS)
        assert batch["finish_reason"] == ["turns"] * 24 and batch["note"] == ["kept"] * 24
        wait_until(lambda: gc.collect() >= 0 and len(alive) <= 4)


def test_many_short_blocks_are_not_one_long_block(monkeypatch):
    monkeypatch.setattr("tailrace.rollout.agent.LONGEST_BLOCK", 1.0)
    begun = []

    async def agent(episode, row):
        begun.append(episode.id)
        time.sleep(0.02)
        return 1

    assert len(run(agent, n=100)) == len(begun) == 100
