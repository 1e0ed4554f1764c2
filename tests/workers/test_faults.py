"""Each test ends a group of its own."""

import atexit
import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import tailrace as tr

pytestmark = pytest.mark.slow


class Worker:
    def __init__(self, folder=None):
        if folder:
            (folder / str(os.getpid())).touch()
            dist.barrier()
            self.share = 1 / (1 - dist.get_rank())
            time.sleep(600)

    @tr.register
    def pid(self):
        return os.getpid()

    @tr.register
    def meet(self, instead):
        return instead() if dist.get_rank() == 1 else dist.barrier()


def assert_gone(pids):
    assert pids
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            for _ in range(400):
                gc.collect()  # an error and its traceback are a cycle, which may hold a group
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.05)
            else:
                pytest.fail(f"process {pid} is left")


def test_a_rank_is_killed_while_another_waits_for_it_in_a_collective(backend):
    with tr.WorkerGroup(Worker, 2, backend=backend) as group:
        pids = group.pid()
        call, queued = group.meet.submit(lambda: time.sleep(600)), group.pid.submit()
        with pytest.raises(tr.DeadlineError):
            call.result(0.3)
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(tr.WorkerError, match=r"rank 1 was (ended by signal 9|lost)") as error:
            call.result(20)
        assert error.value.rank == 1
        assert_gone(pids)
        for later in (queued.result, group.pid):
            with pytest.raises(tr.WorkerError, match="the group has ended: rank 1"):
                later()


def test_a_rank_raises_while_another_waits_for_it_in_a_collective(backend):
    with tr.WorkerGroup(Worker, 2, backend=backend, timeout=20) as group:
        pids = group.pid()
        with pytest.raises(tr.WorkerError, match=r"(?s)on rank 1.*ZeroDivisionError"):
            group.meet(lambda: 1 / 0)
        with pytest.raises(tr.WorkerError, match=r"Worker.meet failed, and still runs on rank 0"):
            group.pid()
    assert_gone(pids)


def test_a_reply_that_the_driver_has_no_memory_for_ends_the_call(monkeypatch):
    def fail(_):
        raise MemoryError

    with tr.WorkerGroup(Worker, timeout=60) as group:
        pids = group.pid()
        monkeypatch.setattr("multiprocessing.connection.Connection.recv_bytes", fail)
        with pytest.raises(tr.WorkerError, match="rank 0 was lost: the driver has no memory"):
            group.pid()
        assert_gone(pids)


def test_a_constructor_raises(tmp_path):
    with pytest.raises(tr.WorkerError, match=r"(?s)the start of Worker failed on rank 1.*ZeroDivisionError"):
        tr.WorkerGroup(Worker, 2, args=[tmp_path])
    assert_gone([int(path.name) for path in tmp_path.iterdir()])


def test_deadlines_and_a_group_that_nobody_closes():
    before = set(psutil.Process().children())
    with pytest.raises(tr.DeadlineError, match="the start of Worker"):
        tr.WorkerGroup(Worker, start_timeout=0.01)
    assert set(psutil.Process().children()) <= before
    group = tr.WorkerGroup(Worker, timeout=0.5)
    pids = group.pid.submit().result()
    os.kill(pids[0], signal.SIGSTOP)
    with pytest.raises(tr.DeadlineError, match=r"Worker.pid did not finish in 0.5 s: it waits for rank 0"):
        group.pid()
    os.kill(pids[0], signal.SIGCONT)
    failing = group.pid.submit("one argument too many")
    assert isinstance(failing.exception(), tr.WorkerError)
    del group, failing
    assert_gone(pids)


class Trainer:
    def __init__(self, report):
        gc.disable()  # or a collection that happens to run would hide a cycle
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters())
        group = weakref.ref(dist.group.WORLD)
        atexit.register(lambda: report.write_text("freed" if group() is None else "held"))

    @tr.register
    def step(self):
        self.model(torch.ones(1)).backward()
        self.optimizer.step()


def test_a_worker_frees_its_process_group_before_python_exits(tmp_path, monkeypatch):
    """Otherwise gloo's threads run on, and now and then abort the process."""
    monkeypatch.setattr("tailrace.workers.local._EXIT_SECONDS", 60)
    with tr.WorkerGroup(Trainer, device="cpu", args=[tmp_path / "report"]) as group:
        group.step()
    assert (tmp_path / "report").read_text() == "freed"


SCRIPT = """
import os, sys, time, tailrace as tr

class Sleeper:
    @tr.register
    def sleep(self):
        print("to standard error", file=sys.stderr)
        print("pid", os.getpid())
        time.sleep(600)

backend = sys.argv[1]
if backend == "ray":
    import ray
    ray.init(address=sys.argv[2])
group = tr.WorkerGroup(Sleeper, backend=backend)
group.sleep()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_workers_of_an_unguarded_script_print_and_end_with_it(request, backend, tmp_path, how):
    address = request.getfixturevalue("ray_cluster").address if backend == "ray" else ""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", script, backend, address], **pipes) as driver:
        pid = next(int(found[1]) for line in driver.stdout if (found := re.search(r"pid (\d+)", line)))
        assert any("to standard error" in line for line in driver.stderr)
        driver.send_signal(how)
        assert driver.wait(30) != 0
    assert_gone([pid])
