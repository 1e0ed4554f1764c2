"""Drives the local engine's batcher without its child process."""

from collections import defaultdict

from tailrace import Sampling
from tailrace.engines import Request
from tailrace.engines.local.batcher import Batcher
from tailrace.engines.local.drafts import Drafter
from tailrace.engines.local.messages import Failed
from tailrace.engines.local.runner import Runner

ENDLESS = Sampling(ignore_eos=True)


class Run:
    """A batcher, and all that it has produced."""

    def __init__(self, model, max_sequences=64, max_tokens=8192, drafts=0, drafter=None):
        runner = Runner(model, max_sequences=max_sequences, max_tokens=max_tokens)
        self.batcher = Batcher(runner, drafter or Drafter(drafts, lambda tokens, context: 1 + tokens / 20))
        self.steps, self.read, self.found = defaultdict(int), defaultdict(int), defaultdict(int)
        self.widths = []  # how many tokens each forward pass read

        def forward(spans, fresh, real=runner.forward):
            self.widths.append(sum(len(span.tokens) for span in spans))
            return real(spans, fresh)

        runner.forward = forward
        self.tokens, self.logprobs, self.ends = defaultdict(list), defaultdict(list), {}

    def add(self, name, tokens, budget, sampling=ENDLESS, **more):
        self.batcher.add(Request(id=name, tokens=tokens, budget=budget, sampling=sampling, **more))
        return self

    def step(self, times=1):
        for _ in range(times):
            replies = self.batcher.step()
            for reply in replies:
                assert reply.id not in self.ends
                if isinstance(reply, Failed):
                    self.ends[reply.id] = reply.reason
                    continue
                self.tokens[reply.id] += reply.result.tokens
                self.logprobs[reply.id] += reply.result.logprobs
                self.steps[reply.id] += reply.result.steps
                self.read[reply.id] += reply.result.prefill_tokens
                self.found[reply.id] += reply.result.cached_tokens
                if reply.result.finish_reason:
                    self.ends[reply.id] = reply.result.finish_reason
        return {reply.id for reply in replies}

    def finish(self):
        while not self.batcher.idle:
            self.step()
        return self
