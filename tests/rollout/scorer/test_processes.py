"""A Scorer's processes: their start, output, memory and end."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scoring import LONG, evaluate, rows, score
from scripted import wait_until

import tailrace as tr
from tailrace.rollout.scorer import Scorer, pool_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def module(tmp_path, monkeypatch):
    def make(text):
        (tmp_path / "user_rewards.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("user_rewards")

    yield make
    sys.modules.pop("user_rewards", None)


def test_printing_reading_forking_and_alarms_harm_nothing(capfd):
    with Scorer(evaluate, processes=1, timeout=LONG) as scorer:
        scored = score(
            scorer,
            "print('hello\\x1b[2J', 'x' * 20_000_000) or 1",
            "len(sys.stdin.read()) + 1",
            "1 if (pid := os.fork()) and os.waitpid(pid, 0) else 5",
            "1 if (pid := os.fork()) and os.waitpid(pid, 0)[1] == 3 << 8 else sys.exit(3)",
            "signal.alarm(100) + 1",
            "signal.alarm(0) + 1",
            "(os.fork() or time.sleep(999), os._exit(1))",
        )
    assert (scored.columns, scored.crashes) == ({"reward": [1] * 6 + [0]}, 1)
    out, err = capfd.readouterr()
    assert not out and err.startswith("hello [2J") and len(err) < 100_000


@linux
@pytest.mark.slow
def test_a_slow_leak_costs_nothing_and_a_fast_one_its_sample():
    kept = []

    def leak(sample):
        kept.append(b"x" * (sample["x"] << 20))
        time.sleep(999 * (sample["x"] > 100))
        return os.getpid()

    with Scorer(leak, processes=1, max_memory=100 << 20, timeout=LONG, on_timeout=None) as scorer:
        assert len(set(score(scorer, *[10] * 20).columns["reward"])) >= 3
        assert "max_memory" in score(scorer, 200).failure


DAEMON = "int(subprocess.check_output('setsid sleep 999 >/dev/null 2>&1 & echo $!', shell=True))"
CHILD = "subprocess.Popen(['sleep', '999'], start_new_session=True).pid"


@linux
def test_what_a_function_started_ends_with_its_process():
    with Scorer(evaluate, processes=1) as scorer:
        (daemon,) = score(scorer, DAEMON).columns["reward"]
        wait_until(lambda: not alive(daemon))
        (child,) = score(scorer, CHILD).columns["reward"]
        assert alive(child)  # it may be a helper for later samples
        score(scorer, "os._exit(1)")
        assert not alive(child)
        pids = score(scorer, CHILD, DAEMON, "os.getpid()").columns["reward"]
    assert not any(map(alive, pids))


def test_the_last_release_ends_the_processes_and_later_use_starts_others():
    scorer = Scorer(evaluate, processes=1, timeout=999)
    pool = pool_of(scorer)
    pool.acquire()
    pool.acquire()
    (first,) = score(scorer, "os.getpid()").columns["reward"]
    pool.release()
    assert score(scorer, "os.getpid()").columns["reward"] == [first]
    hung = pool.submit(rows("time.sleep(999)"), 0)
    pool.release()
    assert not alive(first)
    with pytest.raises(tr.RolloutError, match="closed"):
        hung.result(0)
    (second,) = score(scorer, "os.getpid()").columns["reward"]
    with pickle.loads(pickle.dumps(scorer)) as copy:
        assert score(copy, "os.getpid()").columns["reward"] != [second]
    del scorer, pool, hung
    gc.collect()
    assert not alive(second)


DRIVER = f"""
import os, socket, subprocess, sys, time
from tailrace.rollout.scorer import Scorer, pool_of

def start(sample):
    if sample["hang"]:
        sum(range(10**15))
    return dict(reward=os.getpid(), supervisor=os.getppid(), child={CHILD})

socket.setdefaulttimeout(30)
pool = pool_of(Scorer(start, processes=1, timeout=999))
first = pool.submit([dict(hang=False)], 0).result().columns
if (fork := os.fork()) == 0:
    assert pool.submit([dict(hang=False)], 0).result().columns["reward"] != first["reward"]
    pool.close()
    sys.exit(0)
assert os.waitpid(fork, 0)[1] == 0
assert pool.submit([dict(hang=False)], 0).result().columns["reward"] == first["reward"]
pool.submit([dict(hang=True)], 0)
print(*(int(pid) for pid, in first.values()), flush=True)
sys.stdin.read()
"""


@linux
@pytest.mark.parametrize("end", ["exit", "kill"])
def test_the_processes_end_with_the_driver_and_not_with_its_fork(end):
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        pids = driver.stdout.readline().split()
        assert len(pids) == 3 and all(map(alive, pids))
        if end == "kill":
            driver.kill()
    assert driver.returncode == (0 if end == "exit" else -signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)))


@pytest.mark.slow
def test_loading_has_its_own_deadline(module):
    slow = module(
        f"import os, time\ntime.sleep(1.5 * (os.getpid() != {os.getpid()}))\ndef one(_): return 1"
    ).one
    with Scorer(slow, processes=1, timeout=1) as patient, Scorer(slow, start_timeout=0.5) as hasty:
        with pytest.raises(tr.InputError, match="start_timeout"):
            score(hasty, 0)
        assert score(patient, 0).columns == {"reward": [1]}


@pytest.mark.parametrize(
    ("fault", "said"), [("import absent", "No module named"), ("os._exit(7)", "status 7")]
)
def test_a_function_that_cannot_be_loaded_is_an_error(module, fault, said):
    function = module(f"import os\nif os.getpid() != {os.getpid()}: {fault}\ndef one(_): return 1").one
    with Scorer(function, processes=2) as scorer:
        for _ in range(2):
            with pytest.raises(tr.InputError, match=f"cannot be loaded.*{said}"):
                score(scorer, 0)
