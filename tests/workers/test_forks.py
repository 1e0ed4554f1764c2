import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import os, signal, sys, time
from pathlib import Path
import tailrace as tr

class Worker:
    @tr.register(dispatch="first")
    def ping(self, path):
        while not path.exists():
            time.sleep(0.01)
        return "pong"

go = Path(sys.argv[1])
with tr.Store.local() as store, tr.WorkerGroup(Worker, device="cpu") as group:
    pending = group.ping.submit(go)
    if not (child := os.fork()):
        signal.alarm(60)
        for use in (lambda: group.ping(go), pending.result):
            try:
                use()
            except tr.WorkerError as error:
                print("forked process" in str(error))
        store.put(tr.Batch({"x": [1]}))
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    go.touch()
    print(status, pending.result(60), group.ping(go), store.stats()["rows"])
"""


def test_a_fork_gets_errors_and_leaves_the_workers_and_the_store_to_its_parent(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "go"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.stdout.split() == ["True", "True", "0", "pong", "pong", "1"], result.stderr
