"""Whatever a score, a keep or a sequence of prompts does, engines, deadlines, later calls and exit go on."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from scripted import Scripted, wait_until
from torch.utils.data import IterableDataset

import tailrace as tr

PROMPTS = [{"prompt_ids": [100 + row], "row": row} for row in range(8)]


def one(group):
    return [1.0] * len(group)


async def one_async(group):
    return one(group)


@pytest.fixture(params=["real time", "virtual time"])
def engine(request):
    return Scripted() if request.param == "real time" else tr.engines.Simulated(lambda *_: 3)


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def stuck_scores(gate):
    async def blocks(group):
        gate.wait()

    async def blocks_in_a_task(group):
        await asyncio.gather(blocks(group))

    async def waits_for_a_thread(group):
        await asyncio.to_thread(gate.wait)

    return [lambda group: gate.wait(), blocks, blocks_in_a_task, waits_for_a_thread]


@pytest.mark.parametrize("kind", range(4))
@pytest.mark.parametrize("call", ["generate", "stream"])
def test_a_stuck_score_stalls_no_deadline_and_no_later_call(engine, gate, kind, call):
    options = {"score": stuck_scores(gate)[kind], "timeout": 0.5}
    with tr.Rollout([engine]) as rollout:
        stream = rollout.stream(PROMPTS, groups=2, **options)
        with pytest.raises(tr.DeadlineError, match=r"waited 0\.5 s for batch 0"):
            next(stream) if call == "stream" else rollout.generate(PROMPTS, **options)
        for score in one, one_async:
            assert rollout.generate(PROMPTS, score=score, timeout=120)["reward"].tolist() == [1.0] * 8


def test_a_deadline_says_that_it_waited_for_the_score(gate):
    with tr.Rollout([Scripted()]) as rollout:
        called = threading.Event()
        stream = rollout.stream(PROMPTS, groups=1, score=lambda _: called.set() or gate.wait(), timeout=0.1)
        while not called.is_set():
            with pytest.raises(tr.DeadlineError):
                next(stream)
        with pytest.raises(tr.DeadlineError, match="wait for `score`"):
            next(stream)


@pytest.mark.slow
def test_stuck_code_lets_the_program_exit():
    program = """
import asyncio, threading, tailrace as tr
hang = threading.Event().wait
async def blocks(group): hang()
async def in_thread(group): await asyncio.to_thread(hang)
class Slow(list):
    def __getitem__(self, row): hang()
with tr.Rollout([tr.engines.Simulated(lambda *_: 3)]) as rollout:
    for prompts, score in ([[1]], lambda _: hang()), ([[1]], in_thread), ([[1]], blocks), (Slow([1]), None):
        try: rollout.generate(prompts, score=score, timeout=0.3)
        except tr.DeadlineError: print("late")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=200) == "late\n" * 4


def test_the_scores_of_two_calls_never_overlap():
    inside = []

    def score(group):
        inside.append(group)
        time.sleep(0.002)
        assert len(inside) == 1
        return one(inside.pop())

    with tr.Rollout([Scripted()]) as rollout, ThreadPoolExecutor(3) as threads:
        assert (
            list(threads.map(lambda _: len(rollout.generate(PROMPTS * 3, score=score)), range(3))) == [24] * 3
        )


def test_async_scores_share_one_loop_and_may_use_sockets(engine):
    loops = set()

    async def score(group):
        loops.add(asyncio.get_running_loop())
        async with asyncio.timeout(100):  # which virtual time must not run out while the process works
            await (await asyncio.create_subprocess_shell("sleep 0.05")).wait()  # which has no pipe
            process = await asyncio.create_subprocess_exec("echo", "3", stdout=subprocess.PIPE)
            return [float((await process.communicate())[0])]

    with tr.Rollout([engine]) as rollout:
        for _ in range(2):
            assert rollout.generate(PROMPTS[:2], score=score)["reward"].tolist() == [3, 3]
    assert len(loops) == 1


def test_the_oldest_group_is_scored_first_and_a_closed_stream_scores_no_more():
    engine = Scripted(length=lambda _: 1, max_sequences=8)
    scored, permits = [], threading.Semaphore(0)

    async def generate(request, real=engine.generate):
        while request.tokens[0] == 100 and not scored:
            await asyncio.sleep(0.005)
        async for result in real(request):
            yield result

    def score(group):
        scored.append(group["row"][0])
        permits.acquire()
        return [1.0]

    engine.generate = generate
    with tr.Rollout([engine], max_staleness=7) as rollout, ThreadPoolExecutor(1) as other:
        stream = rollout.stream(PROMPTS, groups=1, shuffle=False, score=score)
        first = other.submit(next, stream)
        wait_until(lambda: rollout.progress()["samples"] == 8)
        for _ in range(3):  # each trip lets the loop queue what has finished
            rollout.progress()
        permits.release(2)
        assert first.result()["row"] == [0] and scored[1] == 0
        wait_until(lambda: len(scored) == 3)
        stream.close()
        rollout.progress()
        permits.release(8)
        rollout.generate(PROMPTS, score=one)
    assert len(scored) == 3


class Odd(BaseException):
    pass


@pytest.mark.parametrize("error", [KeyError("answer"), Odd("odd"), SystemExit(3), KeyboardInterrupt()])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_failure_shows_the_users_traceback(engine, error, asynchronous, caplog):
    def look_up():
        raise error

    async def later(group):
        look_up()

    with tr.Rollout([engine]) as rollout, pytest.raises(tr.RolloutError) as caught:
        rollout.generate([[1]], score=later if asynchronous else lambda _: look_up(), timeout=120)
    for text in str(caught.value), caplog.text:
        assert type(error).__name__ in text and "in look_up" in text and "threads.py" not in text


@pytest.mark.parametrize(
    "wrap", [list, lambda rows: tr.Batch({name: [cell] for name, cell in rows[0].items()})]
)
def test_each_sample_gets_its_own_cells(wrap):
    rows = [{"prompt_ids": [1], "task": {"cases": [1, 2, 3]}}]
    with tr.Rollout([Scripted()], n=3) as rollout:
        score = lambda group: [task["cases"].pop() for task in group["task"]]  # noqa: E731
        batch = tr.Batch.concat(rollout.stream(wrap(rows), groups=1, epochs=2, score=score))
    assert batch["reward"].tolist() == [3] * 6
    assert list(batch["task"]) == [rows[0]["task"]] * 6 == [{"cases": [1, 2, 3]}] * 6


def test_rows_that_come_back_are_matched_by_id_or_refused():
    rewards = {"reward": torch.tensor([1.0, 0.0])}
    with tr.Rollout([Scripted()], n=2) as rollout:

        def scored(ids):
            return rollout.generate([[1]], score=lambda group: tr.Batch(rewards, ids=ids(group)))[
                "reward"
            ].tolist()

        assert scored(lambda group: None) == [1, 0]
        assert scored(lambda group: list(group.ids)[::-1]) == [0, 1]
        for ids in ["a", "b"], ["0" * 20, "1" * 20]:
            with pytest.raises(tr.RolloutError, match="not the group's"):
                scored(lambda group, ids=ids: ids)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_reward_for_each_token_must_be_finite(bad):
    def score(group):
        return {"reward": group["logprobs"].with_values(group["logprobs"].values * bad)}

    with tr.Rollout([Scripted()]) as rollout, pytest.raises(tr.RolloutError, match="NaN or infinite"):
        rollout.generate([[1]], score=score)


def test_rewards_differ_and_the_reward_metrics():
    rewards = [[0.1] * 8, [0.1] * 7 + [0.0], [1.0] * 8]
    options = {"groups": 3, "shuffle": False, "score": lambda group: rewards[group["row"][0]]}
    with tr.Rollout([Scripted()], n=8) as rollout:
        batch = next(rollout.stream(PROMPTS[:3], **options))
        assert rollout.metrics["reward/mean"] == pytest.approx(batch["reward"].mean().item())
        assert rollout.metrics["reward/std"] == pytest.approx(batch["reward"].std(correction=0).item())
        assert rollout.metrics["reward/equal_groups"] == 2 / 3
        assert rollout.metrics["score/seconds"] > 0 == rollout.metrics["score/timeouts"]
        assert set(next(rollout.stream(PROMPTS[:3], keep=tr.rewards_differ, **options))["row"]) == {1}
        with pytest.raises(tr.RolloutError, match="needs a `reward`"):
            next(rollout.stream(PROMPTS, groups=1, keep=tr.rewards_differ))


def test_a_scorer_through_a_rollout(engine):
    def check(sample):
        signal.alarm(0)  # only a main thread may
        if sample["row"] == 1 and sample["sample"] == 0:
            os._exit(1)
        if sample["row"] == 2:
            raise KeyError("answer")
        return {"reward": sample["row"] + 1, "pid": os.getpid()}

    with tr.Rollout([engine], n=2) as rollout:
        batch = rollout.generate(
            PROMPTS[:4], score=tr.Scorer(check, processes=1, timeout=60), on_error="skip"
        )
    assert batch["reward"].tolist() == [1, 1, 0, 2, 4, 4] and rollout.metrics["score/crashes"] == 1
    assert "in check" in rollout.failures[2]
    assert not any(psutil.pid_exists(int(pid)) for pid in batch["pid"].tolist() if pid > 0)


def test_slow_prompts_stall_no_engine_and_no_deadline(gate):
    class Slow(list):
        def __getitem__(self, row):
            gate.wait()
            return [1]

    with tr.Rollout([Scripted()]) as rollout:
        stream = rollout.stream(Slow([0, 1]), groups=2, timeout=0.2)
        for call in stream.__next__, lambda: rollout.generate(Slow([0]), timeout=0.2):
            with pytest.raises(tr.DeadlineError, match="prompts are still being read"):
                call()
        assert len(rollout.generate(PROMPTS, timeout=120)) == 8


def test_prompts_that_change_or_have_no_length():
    class Own(list):
        pass

    class Endless(IterableDataset):
        def __iter__(self):
            yield [1]

    with tr.Rollout([Scripted()]) as rollout:
        plain, own = list(PROMPTS), Own(PROMPTS)
        stream = rollout.stream(plain, groups=4, shuffle=False)
        next(stream), plain.clear()
        assert next(stream)["row"] == [4, 5, 6, 7]
        stream = rollout.stream(own, groups=4)
        next(stream), own.pop()
        with pytest.raises(tr.RolloutError, match="there were 8, now 7"):
            next(stream)
        with pytest.raises(tr.InputError, match="not a Endless"):
            rollout.stream(Endless(), groups=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_next_loses_no_batch():
    """The interrupt comes as the k-th function is entered, for each k until one call gets through."""

    def interrupt(frame, event, _):
        nonlocal left
        if "tailrace/rollout/" in frame.f_back.f_code.co_filename and not (left := left - 1):
            raise KeyboardInterrupt

    with tr.Rollout([tr.engines.Simulated(lambda *_: 2)]) as rollout:
        stream, groups = rollout.stream([[1]], groups=1, epochs=None, timeout=120), []
        for k in range(1, 1000):
            left = k
            try:
                sys.settrace(interrupt)
                batch = next(stream)
            except KeyboardInterrupt:
                batch = next(stream)
            finally:
                sys.settrace(None)
            groups += batch["group"].tolist()
            if left > 0:
                break
    assert 20 < k < 999 and groups == list(range(k))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_spares_the_parent():
    def use():
        with pytest.raises(tr.RolloutError, match="forked"):
            rollout.generate([[1]])
        rollout.close()

    with tr.Rollout([Scripted()]) as rollout:
        (child := multiprocessing.get_context("fork").Process(target=use)).start()
        child.join(120)
        assert child.exitcode == 0 and len(rollout.generate([[1]])) == 1


@pytest.mark.slow
def test_a_rollout_that_is_left_open_closes_its_engines_at_exit():
    program = """
import asyncio, tailrace as tr
class Engine(tr.engines.Simulated):
    virtual = False
    async def close(self): print(await asyncio.sleep(0.05, "closed"))
async def score(group): return [1]
rollout = tr.Rollout([Engine(lambda *_: 1)])
rollout.generate([[1]], score=score)
"""
    done = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True, timeout=200)
    assert done.stdout == "closed\n" and "Traceback" not in done.stderr


def test_a_scorer_that_is_made_for_one_call_ends_before_the_rollout():
    with tr.Rollout([Scripted()]) as rollout:
        batch = rollout.generate([[1]], score=tr.Scorer(lambda _: os.getpid(), processes=1))
        wait_until(lambda: not psutil.pid_exists(int(batch["reward"])))
