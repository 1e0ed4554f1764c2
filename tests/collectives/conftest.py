"""A test that takes `group` runs on every rank of it. One set of processes serves a whole module.

Run as a script, this file is those processes: it loads the module once, and forks the ranks.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, wait

import loopback
import pytest
import torch
import torch.distributed as dist

WORLD = 4
MEMBERS = [(0,), (1, 3), (1, 2, 3), (0, 1, 2, 3)]  # mostly subgroups, whose ranks differ from the world's


class Processes(contextlib.ExitStack):
    def __init__(self, module, backend):
        super().__init__()
        self.module, self.backend, self.pipes = module, backend, []
        self.size = WORLD if backend == "gloo" else min(WORLD, torch.cuda.device_count())

    def start(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        with loopback.environment():
            environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HOME": folder}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        self.pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(self.size)), strict=True)
        fds = [pipe.fileno() for pipe in theirs]
        command = [sys.executable, __file__, self.module, self.backend, folder, *map(str, fds)]
        process = subprocess.Popen(command, env=environment, pass_fds=fds, start_new_session=True)
        self.callback(process.wait)
        self.callback(os.killpg, process.pid, signal.SIGKILL)
        for ours, pipe in zip(self.pipes, theirs, strict=True):
            self.enter_context(ours)
            pipe.close()

    def run(self, name, members, arguments):
        if not self.pipes:
            self.start()
        waiting = [self.pipes[rank] for rank in members]
        try:
            for pipe in waiting:
                pipe.send((name, members, arguments))
            while waiting:
                ready = wait(waiting, 120)
                assert ready, f"ranks {list(map(self.pipes.index, waiting))} hang"
                if failure := ready[0].recv():
                    pytest.fail(f"rank {self.pipes.index(ready[0])}:\n{failure}", pytrace=False)
                waiting.remove(ready[0])
        except BaseException:  # the others may be stuck in a collective
            self.close()
            self.pipes = []
            raise


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def processes(request):
    if request.param == "nccl" and not (dist.is_nccl_available() and torch.cuda.device_count()):
        pytest.skip("NCCL needs a GPU")
    with Processes(str(request.path), request.param) as running:
        yield running


@pytest.fixture(params=[1, 2, 3, 4], ids="{} ranks".format)
def group(request, processes):
    if request.param > processes.size:
        pytest.skip(f"there are only {processes.size} GPUs")
    return members_of(request.param, processes.size)


def members_of(size, world):
    return MEMBERS[size - 1] if world == WORLD else tuple(range(world - size, world))


def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.funcargs:
        return None
    arguments = {name: value for name, value in pyfuncitem.callspec.params.items() if name != "processes"}
    arguments.pop("group")
    pyfuncitem.funcargs["processes"].run(pyfuncitem.originalname, pyfuncitem.funcargs["group"], arguments)
    return True


def serve(tests, backend, folder, rank, fds):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=len(fds))
    subgroups = [members_of(size, len(fds)) for size in range(1, len(fds))]
    groups = {members: dist.new_group(list(members)) for members in subgroups}
    pipe = Connection(fds[rank])
    while True:
        name, members, arguments = pipe.recv()
        try:
            tests[name](group=groups.get(members, dist.group.WORLD), **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


if __name__ == "__main__":
    module, backend, folder, *fds = sys.argv[1:]
    tests, fds = runpy.run_path(module), list(map(int, fds))
    for rank in range(len(fds)):
        multiprocessing.get_context("fork").Process(
            target=serve, args=(tests, backend, folder, rank, fds)
        ).start()
    for fd in fds:
        os.close(fd)
