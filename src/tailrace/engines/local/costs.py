"""A model's speed, from a handful of timed steps."""

import time
from bisect import bisect_left
from dataclasses import dataclass

import torch

from tailrace.engines.local.attention import Span
from tailrace.engines.local.cache import pages_for
from tailrace.engines.local.runner import Runner
from tailrace.engines.local.sampler import sample
from tailrace.rollout.engine import Costs, Sampling


@dataclass(frozen=True)
class Timings:
    """A decode step is bound by memory at first and by arithmetic later, so its time is a bent line."""

    tokens: tuple[int, ...]  # rising
    times: tuple[float, ...]  # of steps that read so many tokens
    costs: Costs  # the straight line that a scheduler plans with

    def seconds(self, tokens: int, context: int) -> float:
        """The time of a decode step that reads `tokens` and attends to `context` tokens in all."""
        upper = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        slope = (self.times[upper] - self.times[upper - 1]) / (self.tokens[upper] - self.tokens[upper - 1])
        return self.times[upper] + slope * (tokens - self.tokens[upper]) + self.costs.token * context


@torch.inference_mode()
def measure(runner: Runner) -> Timings:
    """Time some steps, with their sampling. They use page 0 alone, which takes as long as any other."""
    model = runner.model
    # A GPU needs far more work than a CPU before the work shows beside the cost of a step.
    on_cpu = model.device.type == "cpu"
    usual, prompt, long = ((1, 4, 8, 16, 32), 32, 512) if on_cpu else ((1, 16, 64, 256), 512, 8192)
    prompt, long = (min(length, model.context or length, runner.max_tokens) for length in (prompt, long))
    counts = tuple(sorted({min(count, runner.most_decoded) for count in usual}))

    def seconds(spans: list[Span]) -> float:
        best = float("inf")
        for _ in range(3):  # the first also allocates and warms up
            began = time.perf_counter()
            logits = runner.forward(spans)
            sample(logits, [Sampling()] * len(logits), [0.5] * len(logits))
            best = min(best, time.perf_counter() - began)
        return best

    times: list[float] = []
    for count in counts:
        rows = min(count, runner.max_sequences)
        sizes = [(count + row) // rows for row in range(rows)]
        spans = [Span([0] * size, 0, [0], size) for size in sizes]
        # A step never gets cheaper with more tokens, whatever the noise.
        times.append(max(seconds(spans), 1.01 * times[-1] if times else 0.0))
    sequence = (times[-1] - times[0]) / (counts[-1] - 1)
    token = max(0.0, seconds([Span([0], long - 1, [0] * pages_for(long), 1)]) - times[0]) / long
    prefill = max(0.0, seconds([Span([0] * prompt, 0, [0] * pages_for(prompt), 1)]) - times[0]) / prompt
    step = max(times[0] - sequence, times[0] / 2)
    runner.pages.clear([0])
    return Timings(counts, tuple(times), Costs(step=step, sequence=sequence, token=token, prefill=prefill))
