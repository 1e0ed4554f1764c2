import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import loopback

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_balance.py"


def test_the_torchrun_example_balances_and_learns():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    with loopback.environment(), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        output = subprocess.check_output(
            [*torchrun, f"--master-port={port}", EXAMPLE], text=True, timeout=120
        )
    steps = re.findall(r"tokens (\[.*\]) -> (\[.*\]), .* loss (.*)", output)
    assert len(steps) == 5 and float(steps[-1][2]) < float(steps[0][2]) / 2
    for before, after, _ in ([*map(json.loads, step)] for step in steps):
        assert sum(after) == sum(before) and max(after) <= 1.01 * sum(after) / 2
