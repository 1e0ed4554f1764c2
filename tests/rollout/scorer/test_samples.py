"""What a Scorer's function gets and returns, its faults, and the order of samples."""

import asyncio
import concurrent.futures
import math
import re
import sys
import threading
import time

import numpy as np
import pytest
import torch
from scoring import LONG, evaluate, rows, score, wait_for_file
from scripted import wait_until

import tailrace as tr
from tailrace.rollout.scorer import Scorer, pool_of, samples_of


def test_a_sample_is_plain_values_and_its_own_copy():
    shared = {"tests": [1], "vector": torch.arange(2), "more": (np.float32(2),)}
    batch = tr.Batch(
        {"tokens": tr.Ragged.from_list([[1, 2], [3]]), "group": torch.tensor([7, 7]), "cell": [shared] * 2},
        ids=["a", "b"],
    )
    cell = {"tests": [1], "vector": [0, 1], "more": (2.0,)}
    assert samples_of(batch)[1] == {"id": "b", "tokens": [3], "group": 7, "cell": cell}
    assert samples_of(tr.Batch({"id": [5]}, ids=["a"])) == [{"id": 5}]

    def edit(sample):
        sample["cell"]["tests"].append(2)
        heavy = {"torch", "numpy"} & set(sys.modules)
        main = threading.current_thread() is threading.main_thread()
        return {"reward": len(sample["cell"]["tests"]), "heavy": len(heavy), "main": main}

    with Scorer(edit, processes=1) as scorer:
        assert scorer(batch) == {"reward": [2, 2], "heavy": [0, 0], "main": [1, 1]}
        assert scorer(batch[:0]) == {"reward": []}
    assert shared["tests"] == [1]


@pytest.mark.slow
def test_numbers_of_every_kind_are_rewards_and_nothing_else_is():
    good = ["True", "2", "__import__('numpy').bool_(1)", "__import__('torch').tensor(0.5)"]
    bad = ["None", "'1'", "float('nan')", "[1.0]", "{'a': 1}", "{'reward': 1, 'a': 'b'}", "10**400"]
    with Scorer(evaluate, processes=1, timeout=LONG) as scorer:
        assert score(scorer, *good).columns == {"reward": [1, 2, 1, 0.5]}
        for expression in bad:
            assert re.match(
                "sample 's1' got the score .* must return", score(scorer, "1", expression).failure
            )
        columns = score(scorer, "1", "{'reward': 0, 'format': 3}").columns
    assert columns["reward"] == [1, 0]
    assert math.isnan(columns["format"][0]) and columns["format"][1] == 3


def test_an_exception_fails_its_group_with_the_users_traceback(tmp_path):
    def divide(sample):
        with (tmp_path / "calls").open("a") as file:
            file.write(".")
        return 1 / sample["x"]

    with Scorer(divide, processes=1, retries=2) as scorer:
        first, *rest = score(scorer, 0).failure.splitlines()
        assert (tmp_path / "calls").read_text() == "..."
        assert score(scorer, 2).columns == {"reward": [0.5]}
        with pytest.raises(tr.RolloutError, match="in divide"):
            scorer(tr.Batch({"x": [0]}))
    assert first == "sample 's0' raised ZeroDivisionError: division by zero"
    assert rest[1].endswith("in divide")


@pytest.mark.parametrize(
    ("fault", "counted", "said"),
    [
        ("sum(range(10**15))", "timeouts", "timeout of 1 s"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "timeouts", "timeout of 1 s"),
        ("__import__('ctypes').string_at(0)", "crashes", "in string_at"),
        ("(print('last words'), os._exit(0))", "crashes", "status 0. Its last output:\nlast words"),
        ("sys.exit(3)", "crashes", "SystemExit: 3"),
        ("bytearray(2**60)", "crashes", "MemoryError"),
        ("os.killpg(0, signal.SIGKILL)", "crashes", "signal 9"),
    ],
)
@pytest.mark.slow
def test_a_fault_costs_that_sample_alone(fault, counted, said):
    with (
        Scorer(evaluate, processes=1, timeout=1, on_timeout=-1) as lenient,
        Scorer(evaluate, processes=1, timeout=1, on_timeout=None) as strict,
    ):
        failed = pool_of(strict).submit(rows("1", fault), 0)
        scored = score(lenient, *["1"] * 100, fault, *["2"] * 100)
        failure = failed.result(LONG).failure
    assert scored.columns == {"reward": [1] * 100 + [-1] + [2] * 100}
    assert getattr(scored, counted) == scored.timeouts + scored.crashes == 1
    assert scored.seconds >= scored.timeouts
    assert failure.startswith("sample 's1' ") and said in failure


def test_a_crash_is_retried_and_a_stand_in_reward_warns_once(tmp_path, caplog):
    once = f"os.path.exists('{tmp_path}/seen') or (os.mkdir('{tmp_path}/seen'), os._exit(1))"
    with Scorer(evaluate, processes=1, retries=1) as scorer:
        scored = score(scorer, once, "os._exit(1)", "os._exit(1)")
    assert (scored.columns, scored.crashes) == ({"reward": [1, 0, 0]}, 5)
    assert len(caplog.records) == 1 and "'s1'" in caplog.text


def test_samples_behind_a_hung_one_go_elsewhere_and_each_runs_once(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with Scorer(wait_for_file, processes=2, timeout=999) as scorer:
        score(scorer, *[(log, None, "")] * 200)  # now known to be quick, they go many to a message
        slow = pool_of(scorer).submit(rows((log, gate, "!"), *[(log, None, ".")] * 300), 0)
        wait_until(lambda: log.read_text().count(".") == 300)
        gate.touch()
        assert slow.result(LONG).failure is None
    assert len(log.read_text()) == 301


@pytest.mark.slow
def test_samples_of_mixed_speeds_each_run_once(tmp_path):
    def note(sample):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{sample['x']} ")
        time.sleep({0: 0.1, 1: 0.11}.get(sample["x"] % 300, 0))  # about as long as a process may hold samples
        return sample["x"]

    with Scorer(note, processes=2, timeout=LONG) as scorer:
        assert score(scorer, *range(2000)).columns == {"reward": list(range(2000))}
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(2000))


def test_lower_ranks_go_first_and_cancelled_groups_never(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with Scorer(wait_for_file, processes=1, timeout=999) as scorer:
        submit = pool_of(scorer).submit
        submit(rows((log, gate, "-")), 9)
        wait_until(log.exists)
        futures = [submit(rows(*[(log, None, str(rank))] * 2), rank) for rank in (3, 0, 2, 1)]
        assert futures[1].cancel()
        gate.touch()
        assert not concurrent.futures.wait(futures, LONG).not_done
    assert log.read_text() == "-112233"


@pytest.mark.parametrize("kind", ["plain", "async", "blocking"])
@pytest.mark.slow
def test_a_cancelled_sample_that_hangs_gives_way(tmp_path, kind):
    async def wait(sample):
        if kind == "blocking" or not sample["x"][1]:
            return wait_for_file(sample)
        sample["x"][0].touch()
        await asyncio.sleep(999)

    log = tmp_path / "log"
    with Scorer(
        wait_for_file if kind == "plain" else wait, processes=1, concurrency=1, timeout=999
    ) as scorer:
        hung = pool_of(scorer).submit(rows((log, tmp_path / "never", "")), 0)
        wait_until(log.exists)
        assert hung.cancel()
        assert score(scorer, (log, None, "")).columns["reward"][0] > 0


def test_many_threads_get_their_own_scores():
    with Scorer(lambda sample: len(sample["x"]), processes=2) as scorer:
        sizes = [[*range(start, start + 200), 3_000_000] for start in range(8)]
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            scored = threads.map(lambda some: score(scorer, *["x" * size for size in some]), sizes)
            assert [one.columns["reward"] for one in scored] == sizes


def test_what_cannot_be_pickled_is_an_error():
    lock = threading.Lock()
    with pytest.raises(tr.InputError, match="cannot be pickled"):
        Scorer(lambda sample: lock.locked())
    future = pool_of(Scorer(len)).submit(rows(1, lock), 0)
    with pytest.raises(tr.InputError, match="sample 's1' cannot be pickled"):
        future.result(0)


@pytest.mark.parametrize(
    "option",
    [{"processes": 0}, {"timeout": None}, {"on_timeout": math.nan}, {"retries": -1}, {"max_memory": 4}],
    ids=str,
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(tr.InputError, match=next(iter(option))):
        Scorer(len, **option)


@pytest.mark.slow
def test_math_verify():
    math_verify = pytest.importorskip("math_verify")
    parse, verify = math_verify.parse, math_verify.verify
    with Scorer(lambda sample: verify(parse("0.5"), parse(sample["x"])), processes=1, timeout=LONG) as scorer:
        assert score(scorer, r"So it is $\frac{1}{2}$.", "It is 3.").columns == {"reward": [1, 0]}
