import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import loopback

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_balance.py"


def test_the_torchrun_example_balances_and_learns():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # Port 0, since one that was free a moment ago may be taken.
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with loopback.environment(), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        output = subprocess.check_output([*torchrun, *meeting, EXAMPLE], text=True, timeout=240)
    steps = re.findall(r"tokens (\[.*\]) -> (\[.*\]), .* loss (.*)", output)
    assert len(steps) == 5 and float(steps[-1][2]) < float(steps[0][2]) / 2
    for before, after, _ in ([*map(json.loads, step)] for step in steps):
        assert sum(after) == sum(before) and max(after) <= 1.01 * sum(after) / 2
