"""examples/torchrun_grpo.py on two ranks and the tiny model."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import loopback
import psutil
import pytest

from tailrace.runs import RunReader

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_grpo.py"


@pytest.mark.slow
def test_it_learns_and_resumes_after_a_kill(tiny_model, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", EXAMPLE]
    command += ["--model", tiny_model, "--out", tmp_path, "--lr", "3e-3", "--steps"]
    with loopback.environment(), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        with psutil.Popen([*command, "1000"], stdout=subprocess.PIPE) as run:
            try:
                assert any(line.startswith(b"step 4 ") for line in run.stdout)
            finally:
                ranks = run.children()
                for process in run, *ranks:
                    process.kill()
                psutil.wait_procs(ranks, timeout=5)
        done = len(list(RunReader(tmp_path).entries()))
        printed = subprocess.check_output([*command, str(done + 10)], text=True)
    metrics = [entry.metrics for entry in RunReader(tmp_path).entries()]
    assert printed.startswith(f"step {done + 1} ")
    assert [one["batch"] for one in metrics] == list(range(done + 10))
    rewards = [one["reward/mean"] for one in metrics]
    assert max(rewards[done : done + 2]) > rewards[0] + 0.1  # what was learnt has been loaded
    assert rewards[-1] > rewards[0] + 0.15
