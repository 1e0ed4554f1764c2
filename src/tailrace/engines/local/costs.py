"""A model's rough speed, from a handful of timed steps."""

import time

import torch

from tailrace.engines.local.cache import Row
from tailrace.engines.local.model import Model
from tailrace.rollout.engine import Costs


@torch.inference_mode()
def measure_costs(model: Model) -> Costs:
    # A GPU needs far more work than a CPU before the work shows beside the cost of a step.
    many, prompt, long = (8, 32, 512) if model.device.type == "cpu" else (64, 1024, 8192)
    prompt, long = (min(length, model.context or length) for length in (prompt, long))
    lengthy = 2

    def seconds(count: int, length: int, unread: int) -> float:
        cache, rows, best = model.new_cache(), [Row([0] * length) for _ in range(count)], float("inf")
        for _ in range(2):  # the first also allocates and warms up
            for row in rows:
                row.cached = length - unread  # reading a blank cache takes as long as reading a real one
            began = time.perf_counter()
            model.forward(cache, rows)[1][0, 0].item()
            best = min(best, time.perf_counter() - began)
        return best

    alone = seconds(1, 1, 1)
    sequence = max(0.0, seconds(many, 1, 1) - alone) / (many - 1)
    token = max(0.0, seconds(lengthy, long, 1) - alone - (lengthy - 1) * sequence) / (lengthy * long)
    prefill = max(0.0, seconds(1, prompt, prompt) - alone) / prompt
    return Costs(step=max(alone - sequence, alone / 2), sequence=sequence, token=token, prefill=prefill)
