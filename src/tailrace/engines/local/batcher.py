"""Continuous batching: requests join and leave between steps, and start in the order they came.

A request is admitted only with room for its whole budget, so none is ever evicted. It reads only the part of
its prompt that no running request starts with.
"""

import math
from collections import deque
from dataclasses import dataclass

import torch

from tailrace.engines.local.cache import Row
from tailrace.engines.local.messages import Failed, Progress
from tailrace.engines.local.model import Model
from tailrace.engines.local.sampler import sample, uniform
from tailrace.errors import InputError
from tailrace.rollout.engine import Request, Result

_PREFILL_TOKENS = 2048  # a step admits no more requests once it has this many tokens to read


@dataclass(frozen=True)
class _Job:
    request: Request
    row: Row
    limit: int  # the row's length when its budget or the context is used up
    stops: frozenset[int]


class Batcher:
    def __init__(self, model: Model, *, max_sequences: int, max_tokens: int | None) -> None:
        self._model = model
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens or math.inf
        self._cache = model.new_cache()
        self._waiting: deque[_Job] = deque()
        self._running: dict[Row, _Job] = {}  # oldest first

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request) -> None:
        tokens, model = list(request.tokens), self._model
        if not tokens:
            raise InputError("the prompt is empty")
        for token in min(tokens), max(tokens):
            if not 0 <= token < model.vocabulary:
                raise InputError(f"token id {token} is outside the model's vocabulary of {model.vocabulary}")
        limit = len(tokens) + request.budget
        if model.context is not None:
            if len(tokens) >= model.context:
                raise InputError(
                    f"a prompt of {len(tokens)} tokens leaves no room in a context of {model.context}"
                )
            limit = min(limit, model.context)
        if limit > self._max_tokens:
            raise InputError(
                f"a prompt of {len(tokens)} tokens and {limit - len(tokens)} new ones "
                f"do not fit max_tokens={self._max_tokens}"
            )
        stops = frozenset(request.sampling.stop_tokens)
        if not request.sampling.ignore_eos:
            stops |= model.end_tokens
        self._waiting.append(_Job(request, Row(tokens), limit, stops))

    @torch.inference_mode()
    def cancel(self, request_id: str) -> list[Progress]:
        for job in (*self._running.values(), *self._waiting):
            if job.request.id == request_id:
                if job.row in self._running:
                    self._release(job.row)
                else:
                    self._waiting.remove(job)
                return [Progress(request_id, Result(finish_reason="abort"))]
        return []

    def load_weights(self, folder: str) -> None:
        """The running requests go on, after reading all their tokens again."""
        self._model.load_weights(folder)
        self._cache = self._model.new_cache()
        for job in reversed(self._running.values()):
            self._waiting.appendleft(_Job(job.request, Row(job.row.tokens), job.limit, job.stops))
        self._running.clear()

    @torch.inference_mode()
    def step(self) -> list[Progress | Failed]:
        """Give each running request one more token."""
        self._admit()
        if not self._running:
            return []
        rows, logits = self._model.forward(self._cache, list(self._running))
        jobs = [self._running[row] for row in rows]
        tokens, logprobs = sample(
            logits,
            [job.request.sampling for job in jobs],
            [
                uniform(job.request.seed, job.request.offset + len(job.row.tokens) - len(job.request.tokens))
                for job in jobs
            ],
        )
        return [self._record(*drawn) for drawn in zip(jobs, tokens, logprobs, strict=True)]

    def _record(self, job: _Job, token: int, logprob: float) -> Progress | Failed:
        if not math.isfinite(logprob):
            self._release(job.row)
            reason = f"the model's logits are NaN or infinite after {len(job.row.tokens)} tokens"
            return Failed(job.request.id, reason, bad_input=False)
        job.row.tokens.append(token)
        finish = "stop" if token in job.stops else "length" if len(job.row.tokens) == job.limit else None
        if finish:
            self._release(job.row)
        return Progress(job.request.id, Result(tokens=(token,), logprobs=(logprob,), finish_reason=finish))

    def _release(self, row: Row) -> None:
        del self._running[row]
        self._cache.remove(row)

    def _admit(self) -> None:
        room = self._max_tokens - sum(job.limit for job in self._running.values())
        unread = 0
        while self._waiting and len(self._running) < self._max_sequences and self._waiting[0].limit <= room:
            row = self._waiting[0].row
            shared, donor = self._longest_prefix(row.tokens[:-1])  # the last is read anyway, for its logits
            if unread >= _PREFILL_TOKENS and shared < len(row.tokens) - 1:
                break
            row.cached, row.donor = shared, donor
            job = self._running[row] = self._waiting.popleft()
            room -= job.limit
            unread += len(row.tokens) - shared

    def _longest_prefix(self, tokens: list[int]) -> tuple[int, Row | None]:
        best, donor = 0, None
        for row in reversed(self._running):  # a sibling is most likely the newest
            if best == len(tokens):
                break
            if row.tokens[: best + 1] == tokens[: best + 1]:
                most = min(len(tokens), len(row.tokens))
                best, donor = next((i for i in range(best, most) if row.tokens[i] != tokens[i]), most), row
        return best, donor
