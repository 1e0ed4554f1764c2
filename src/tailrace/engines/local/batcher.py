"""Continuous batching: requests join and leave between steps, and start in the order they came.

A step gives every running request at least one token, and reads a bounded chunk of the prompts that are
waiting. When the cache is full, the newest request is evicted and waits. It later continues exactly, since a
token's random number depends only on its seed and position.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tailrace.engines.local.attention import Span
from tailrace.engines.local.cache import Cache, Row
from tailrace.engines.local.drafts import Drafter, Text
from tailrace.engines.local.messages import Failed, Progress
from tailrace.engines.local.runner import Runner
from tailrace.engines.local.sampler import sample, uniform
from tailrace.errors import InputError
from tailrace.rollout.engine import Request, Result
from tailrace.weights import Weights

_CPU_CHUNK, _GPU_CHUNK = 512, 2048  # the most prompt tokens that one step reads


@dataclass(eq=False)
class _Job:
    """A request, with its place in the cache and its text for drafts."""

    request: Request
    row: Row
    text: Text
    limit: int  # the row's length when its budget or the context is used up
    stops: frozenset[int]
    isolated: bool = False  # it has met a NaN, and now takes neither drafts nor others' pages
    # Not yet reported: the tokens that it read, and those that it found cached, since it was admitted.
    prefilled: int = 0
    found: int = 0
    decoding: bool = False  # it has drawn a token since it was admitted


class Batcher:
    def __init__(self, runner: Runner, drafter: Drafter) -> None:
        self._runner, self._drafter = runner, drafter
        self._chunk = _CPU_CHUNK if runner.model.device.type == "cpu" else _GPU_CHUNK
        self._cache = Cache(runner.pages.count - 1)
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []  # oldest first
        self._asleep = False

    @property
    def idle(self) -> bool:
        return self._asleep or not (self._waiting or self._running)

    def add(self, request: Request) -> None:
        tokens, model = self._checked(request.tokens), self._runner.model
        context = model.context or math.inf
        if len(tokens) >= context:
            raise InputError(f"a prompt of {len(tokens)} tokens leaves no room in a context of {context}")
        limit = int(min(len(tokens) + request.budget, context))
        if limit > self._runner.max_tokens:
            raise InputError(
                f"a prompt of {len(tokens)} tokens and {limit - len(tokens)} new ones "
                f"do not fit max_tokens={self._runner.max_tokens}"
            )
        stops = frozenset(request.sampling.stop_tokens)
        if not request.sampling.ignore_eos:
            stops |= model.end_tokens
        text = self._drafter.open(tokens, request.offset, limit - len(tokens))
        self._waiting.append(_Job(request, Row(tokens), text, limit, stops))

    def cancel(self, request_id: str) -> list[Progress]:
        for job in (*self._running, *self._waiting):
            if job.request.id == request_id:
                if job in self._running:
                    self._release(job)
                else:
                    self._waiting.remove(job)
                return [Progress(request_id, Result(finish_reason="abort"))]
        return []

    def vet(self, source: str | Weights) -> None:
        self._runner.model.vet(source)

    def load_weights(self, source: str | Weights) -> None:
        self._require_awake()
        self._runner.load_weights(source)
        self.drop_cache()

    def drop_cache(self) -> None:
        """The running requests go on, after reading all their tokens again."""
        while self._running:
            self._evict(self._running[-1])
        self._cache.forget()

    def set_asleep(self, asleep: bool) -> None:
        """Requests wait while the engine sleeps."""
        if asleep and not self._asleep:
            self.drop_cache()
            self._runner.release_memory()
        elif self._asleep and not asleep:
            self._runner.restore_memory()
        self._asleep = asleep

    def logprobs(self, tokens: Sequence[int]) -> list[float]:
        self._require_awake()
        if len(tokens) > (most := min(self._runner.model.context or math.inf, self._runner.max_tokens)):
            raise InputError(f"{len(tokens)} tokens are more than the {most} that it can read")
        return self._runner.logprobs(self._checked(tokens))

    def step(self) -> list[Progress | Failed]:
        if self._asleep or not (spans := self._schedule()):
            return []
        logits = self._runner.forward(list(spans.values()), self._cache.take_fresh())
        places = [
            (job.request, job.request.offset + len(job.row.tokens) - len(job.request.tokens) + ahead)
            for job, span in spans.items()
            for ahead in range(span.logits)
        ]
        samplings = [request.sampling for request, _ in places]
        uniforms = [uniform(request.seed, position) for request, position in places]
        draws = zip(*sample(logits, samplings, uniforms), strict=True) if places else iter(())
        replies: list[Progress | Failed] = []
        broken = []
        for job, span in spans.items():
            drawn = [next(draws) for _ in range(span.logits)]
            if not all(math.isfinite(logprob) for _, logprob in drawn):
                broken.append(job)
            elif drawn:
                replies.append(self._record(job, span, drawn))
            else:
                job.row.cached = span.end
        return [*replies, *self._isolate(broken)] if broken else replies

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        if not tokens:
            raise InputError("the prompt is empty")
        vocabulary = self._runner.model.vocabulary
        for token in min(tokens), max(tokens):
            if not 0 <= token < vocabulary:
                raise InputError(f"token id {token} is outside the model's vocabulary of {vocabulary}")
        return list(tokens)

    def _require_awake(self) -> None:
        if self._asleep:
            raise InputError("the engine is asleep")

    def _schedule(self) -> dict[_Job, Span]:
        """The spans of the next step, with pages for all of them."""
        for job in list(self._running):
            while job.row.pages and not self._cache.grow(job.row, len(job.row.tokens)):
                self._evict(self._running[-1])
        spans, chunk = {}, self._chunk
        for job in self._in_turn():
            row = job.row
            end = len(row.tokens) if job.decoding else min(len(row.tokens), row.cached + chunk)
            wants_logits = end == len(row.tokens)
            spans[job] = Span(row.tokens[row.cached : end], row.cached, row.pages, int(wants_logits))
            self._cache.publish(row, end)
            if not job.decoding:
                job.prefilled += end - row.cached
                chunk -= end - row.cached
                if not chunk:
                    break
        return spans | self._with_drafts([job for job in spans if job.decoding])

    def _in_turn(self) -> Iterator[_Job]:
        """The running requests, then waiting ones. Each of those is admitted only when the caller takes it."""
        yield from self._running
        while self._waiting and len(self._running) < self._runner.max_sequences:
            job = self._waiting[0]
            # A page to spare for each running request, or the newcomer would soon be evicted again.
            if not self._cache.admit(job.row, spare=len(self._running), share=not job.isolated):
                return
            job.found += job.row.cached
            self._running.append(self._waiting.popleft())
            yield job

    def _with_drafts(self, jobs: list[_Job]) -> dict[_Job, Span]:
        if not jobs:
            return {}
        limits = [0 if job.isolated else job.limit - len(job.row.tokens) - 1 for job in jobs]
        context = sum(len(job.row.tokens) for job in jobs)
        drafts = self._drafter.propose([job.text for job in jobs], limits, context)
        return {
            job: Span([job.row.tokens[-1], *draft], job.row.cached, job.row.pages, 1 + len(draft))
            for job, draft in zip(jobs, drafts, strict=True)
            if draft and self._cache.grow(job.row, len(job.row.tokens) + len(draft))
        }

    def _record(self, job: _Job, span: Span, drawn: list[tuple[int, float]]) -> Progress:
        """Accept drafts: keep the drawn tokens up to the first that differs from the draft, that one included.

        A sample ends in 5 and has the draft [6, 7, 8]. The step reads [5, 6, 7, 8] and draws a token after each,
        say [6, 9, 2, 4]. The 6 was drawn after 5, and the 9 after 5, 6, just as without a draft: both are kept.
        The 2 was drawn after a 7 that is wrong, so it and the 4 are dropped. The next step reads the 9 into the
        place of the 7 in the cache.
        """
        draft = span.tokens[len(span.tokens) - span.logits + 1 :]
        row, finish, count = job.row, None, 0
        for count, (token, _) in enumerate(drawn, 1):
            row.tokens.append(token)
            self._drafter.extend(job.text, token)
            finish = "stop" if token in job.stops else "length" if len(row.tokens) == job.limit else None
            if finish or draft[count - 1 : count] != [token]:
                break
        row.cached = len(row.tokens) - 1
        result = Result(
            tokens=row.tokens[-count:],
            logprobs=[logprob for _, logprob in drawn[:count]],
            finish_reason=finish,
            prefill_tokens=job.prefilled,
            cached_tokens=job.found,
            steps=1,
        )
        job.prefilled, job.found, job.decoding = 0, 0, True
        if finish:
            self._release(job)
        return Progress(job.request.id, result)

    def _isolate(self, broken: list[_Job]) -> list[Failed]:
        """Run requests that met a NaN once more, on their own tokens alone, and fail those that meet it again.

        A NaN spreads to the earlier tokens of its span, so it may have come from a draft or a shared page.
        """
        failed = []
        for job in reversed(broken):
            if job.isolated:
                self._release(job)
                reason = f"the model's logits are NaN or infinite after {len(job.row.tokens)} tokens"
                failed.append(Failed(job.request.id, reason, bad_input=False))
            else:
                job.isolated = True
                self._evict(job)
        self._cache.forget()
        return failed

    def _evict(self, job: _Job) -> None:
        self._release(job)
        job.decoding = False
        self._waiting.appendleft(job)

    def _release(self, job: _Job) -> None:
        self._running.remove(job)
        self._cache.release(job.row)
        if not self._running:
            self._cache.audit([])
