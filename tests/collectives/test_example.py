"""Run as a script, this file is one rank of the example."""

import contextlib
import gc
import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import loopback
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_balance.py"


@pytest.mark.slow
def test_the_torchrun_example_balances_learns_and_ends_its_threads():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # Port 0, since one that was free a moment ago may be taken.
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with loopback.environment(), mock.patch.dict(os.environ, settings):
        output = subprocess.check_output([*torchrun, *meeting, __file__], text=True, timeout=240)
    steps = re.findall(r"tokens (\[.*\]) -> (\[.*\]), .* loss (.*)", output)
    assert len(steps) == 5 and float(steps[-1][2]) < float(steps[0][2]) / 2
    for before, after, _ in ([*map(json.loads, step)] for step in steps):
        assert sum(after) == sum(before) and max(after) <= 1.01 * sum(after) / 2


def gloo_threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            names.append(path.read_text().strip())
    return [name for name in names if "gloo" in name]


def one_rank():
    """A gloo thread that outlives its group aborts the process now and then. Here it fails every time."""
    import torch.distributed as dist

    def destroy(real=dist.destroy_process_group):
        assert gloo_threads() or sys.platform != "linux", "gloo's threads have other names now"
        real()
        deadline = time.monotonic() + 60  # Linux lists a thread for a moment after it was joined
        while left := gloo_threads():
            assert time.monotonic() < deadline, f"something still holds the process group: {left}"
            time.sleep(0.01)

    gc.disable()  # or a collection that happens to run would hide a cycle
    with mock.patch.object(dist, "destroy_process_group", destroy):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert not dist.is_initialized()


if __name__ == "__main__":
    one_rank()
