"""Whole programs on the GPUs that there are. `make test-gpu` also runs tests/collectives on NCCL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import loopback
import pytest
import shapes
import tiny
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]
RANKS = min(max(torch.cuda.device_count(), 1), 2)  # NCCL needs a GPU for each rank

WORKERS = """
import sys, torch, torch.distributed as dist
import tailrace as tr
from tailrace.collectives import gather_rows

class Worker:
    @tr.register(dispatch="first")
    def gather(self, device):
        rows = gather_rows(torch.full((dist.get_rank() + 1,), dist.get_rank(), device=device))
        return "nccl" in dist.get_backend(), rows.device.type, rows.tolist()

with tr.WorkerGroup(Worker, size=int(sys.argv[2]), device=sys.argv[1]) as workers:
    print(workers.gather(sys.argv[1]))
"""


def python(*arguments, cwd=ROOT):
    with loopback.environment():
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_readme(shape, device, tmp_path):
    shapes.model(shape, device).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M))
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./model")
    (tmp_path / "readme.py").write_text(code)
    done = python("readme.py", cwd=tmp_path)
    assert "reward" in done.stdout
    assert "without CUDA graphs" not in done.stderr


def test_workers_gather_on_their_device(device):
    rows = [rank for rank in range(RANKS) for _ in range(rank + 1)]
    assert str((device == "cuda", device, rows)) in python("-c", WORKERS, device, RANKS).stdout


def test_the_torchrun_example_learns(device):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = python(
        "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *meeting, "examples/torchrun_balance.py"
    )
    losses = list(map(float, re.findall(r"loss (\S+)", done.stdout)))
    assert losses[-1] < losses[0]
