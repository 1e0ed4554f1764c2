"""`Simulated`: a `Roofline` behind the `Engine` interface."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace._checks import whole_number
from tailrace.engines.simulated.prefixes import Prefixes, Reuse
from tailrace.engines.simulated.roofline import Gain, Roofline
from tailrace.engines.simulated.traces import MAX_SEQUENCES, MAX_TOKENS, read_trace
from tailrace.rollout.engine import Costs, Engine, Request, Result, Specs
from tailrace.weights import Weights

VOCABULARY = 32_000
REPORT_EVERY = 32  # decode steps
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads a number's bits, as in Fibonacci hashing


class Simulated(Engine):
    """Makes up tokens, at the speed of `costs`. A pool of these alone runs in virtual time.

    `lengths` is a trace file, a run folder, a function of a prompt's token ids and a sample's seed, or None
    for a synthetic workload. A sample's length and tokens are the same wherever it runs. A turn that continues
    a finished one is spared that prefill, while the cache has room for it.

        tr.Rollout([tr.engines.Simulated(lambda prompt, seed: 100 + seed % 900) for _ in range(8)])
    """

    virtual = True

    def __init__(
        self,
        lengths: str | os.PathLike[str] | Callable[[Sequence[int], int], int] | None = None,
        *,
        costs: Costs | None = None,
        max_sequences: int = MAX_SEQUENCES,
        max_tokens: int | None = MAX_TOKENS,
    ) -> None:
        self._length = lengths if callable(lengths) else read_trace(lengths).length
        self._specs = Specs(
            max_sequences=whole_number("max_sequences", max_sequences, 1),
            max_tokens=None if max_tokens is None else whole_number("max_tokens", max_tokens, 1),
            costs=costs or Costs(),
        )
        self._roofline = Roofline[str](self._specs, REPORT_EVERY)
        self._streams: dict[str, asyncio.Queue[Gain[str] | None]] = {}
        self._timer: asyncio.Handle | None = None

    async def start(self, *, index: int = 0, count: int = 1) -> Specs:
        self._roofline = Roofline(self._specs, REPORT_EVERY)
        return self._specs

    async def generate(self, request: Request) -> AsyncGenerator[Result, None]:
        prompt, position = request.tokens[: len(request.tokens) - request.offset], request.offset
        length = max(int(self._length(prompt, request.seed)), position + 1)
        end = min(length, position + request.budget)
        gains = self._streams[request.id] = asyncio.Queue()
        noise = np.arange(position, end, dtype=np.uint64) + np.uint64(request.seed)
        noise = noise * _MIXER >> np.uint64(40)
        reuse = self._reuse(request.tokens, noise % VOCABULARY)
        now = asyncio.get_running_loop().time()
        self._roofline.add(request.id, len(request.tokens), end - position, now, reuse)
        self._schedule()
        try:
            while position < end:
                if (gain := await gains.get()) is None:
                    yield Result(finish_reason="abort")
                    return
                gained, noise = noise[: gain.tokens], noise[gain.tokens :]
                position += gain.tokens
                yield Result(
                    tokens=gained % VOCABULARY,  # type: ignore[arg-type]
                    logprobs=gained / -(2.0**23),  # type: ignore[arg-type]
                    finish_reason=None if position < end else "stop" if end == length else "length",
                    prefill_tokens=gain.prefill_tokens,
                    cached_tokens=gain.cached_tokens,
                    steps=gain.tokens,
                )
        finally:
            await self.cancel(request.id)

    async def cancel(self, request_id: str) -> None:
        if gains := self._streams.pop(request_id, None):
            gains.put_nowait(None)
            if self._roofline.remove(request_id, asyncio.get_running_loop().time()):
                self._schedule()

    async def load_weights(self, folder: str | os.PathLike[str]) -> None:
        await self.drop_cache()

    async def load_adapter(self, weights: Weights) -> None:
        await self.drop_cache()

    async def drop_cache(self) -> None:
        self._roofline.prefixes = Prefixes()

    def _reuse(self, given: Sequence[int], response: NDArray[np.uint64]) -> Reuse:
        """A prefix's name is a running sum that depends on each of its tokens and their places."""
        ids = np.concatenate([np.asarray(given, dtype=np.uint64), response])
        mixed = (ids + (np.arange(1, len(ids) + 1, dtype=np.uint64) << np.uint64(32))) * _MIXER
        sums = ((mixed ^ mixed >> np.uint64(29)) * _MIXER).cumsum()
        kept = filter(self._roofline.prefixes.sizes.__contains__, sums[: len(given)][::-1].tolist())
        return Reuse(continues=next(kept, None), becomes=int(sums[-1]))

    def _schedule(self) -> None:
        """Set the timer on the loop's next pass, when the requests that were sent together have all arrived."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._set_timer)

    def _set_timer(self) -> None:
        if (time := self._roofline.next_time()) < math.inf:
            self._timer = asyncio.get_running_loop().call_at(time, self._advance)

    def _advance(self) -> None:
        for gain in self._roofline.advance():
            self._streams[gain.key].put_nowait(gain)
        self._set_timer()
