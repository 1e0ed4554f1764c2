"""What vLLM and SGLang share: their start and their streams, all but the shape of the messages."""

import asyncio
import os
import secrets
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tailrace._checks import instance_of, one_of, whole_number
from tailrace.engines.servers.events import IGNORED_STOP, Event, Events, Refusal
from tailrace.engines.servers.launcher import Launcher
from tailrace.engines.servers.link import Key, Link, Unsent, checked_key, checked_url
from tailrace.errors import EngineError, InputError
from tailrace.rollout.engine import Engine, Request, Result, Sampling, Specs

if TYPE_CHECKING:
    import aiohttp

Body = dict[str, object]  # of a request, before it becomes JSON

KINDS = ("raw", "after_temperature", "processed")
START_SECONDS = 120  # a pool sets no deadline for a first start
CLOSE_SECONDS = 1  # for the last aborts
SEED_STRIDE = 0x9E3779B97F4A7C15


class Server(Engine):
    _VARIABLE: str  # the environment variable that holds the API key
    _ADVICE: str  # for replies that cannot be used
    _GENERATE: str
    _HEALTH: str
    _MOST_STOPS: int  # the server refuses a request with more stop strings

    def __init__(
        self, url: str, api_key: str | None, max_sequences: int | None, logprobs: str | None, seeds: bool
    ) -> None:
        self._url = checked_url(url, self._VARIABLE)
        self._key = checked_key("api_key", api_key, self._VARIABLE)
        self._logprobs = None if logprobs is None else one_of("logprobs", logprobs, KINDS)
        self._seeds = instance_of("seeds", seeds, bool, "True or False")
        self._capacity = None if max_sequences is None else whole_number("max_sequences", max_sequences, 1)
        self._link: Link | None = None
        self._launcher: Launcher | None = None
        self._context: int | None = None
        self._vocabulary: int | None = None
        self._stops = 0  # how many stop strings the server is sent
        self._streams: dict[str, aiohttp.ClientResponse | None] = {}  # by request; None until it is open
        self._aborts: dict[str, asyncio.Task[None]] = {}
        self._unsent: list[str] = []  # the ids that the newest task in `_aborts` has yet to send

    def __repr__(self) -> str:
        if self._launcher:
            return f"{type(self).__name__}.launch({self._launcher.model!r})"
        return f"{type(self).__name__}({self._url!r})"

    @abstractmethod
    async def _describe(self, link: Link) -> Specs:
        """The server's limits and its `model`."""

    @abstractmethod
    def _body(self, request: Request, budget: int, seed: int | None, sampling: Body) -> Body:
        """`sampling` holds the settings that both dialects spell alike."""

    @abstractmethod
    def _parse(self, data: bytes, request: Request, seen: int) -> Event:
        """Read an event that follows `seen` tokens. Raises `Refusal`, or `ValueError` if it cannot be used."""

    @abstractmethod
    def _work(self, data: bytes) -> Result | None:
        """The `cached_tokens` and `steps` that a stream's last event reports, if it does. May raise `ValueError`."""

    @abstractmethod
    async def _abort(self, link: Link, ids: Sequence[str]) -> None:
        """Abort these requests. Their connections close too, so the route may be missing. May raise `Unsent`."""

    @abstractmethod
    async def _prepare(self, link: Link, specs: Specs) -> Specs:
        """Have the server awake, unpaused and holding whole weights."""

    @abstractmethod
    async def _clean_up(self, link: Link) -> None:
        """Undo what was set up on the server, as far as it still answers."""

    def _keys(self) -> list[Key]:
        return [Key(self._key, f"give the server's key as api_key or in {self._VARIABLE}")]

    def _renew_keys(self) -> dict[str, str]:
        """Fresh keys for a launch, by the variables that carry them."""
        self._key = secrets.token_hex(24)
        return {self._VARIABLE: self._key}

    @property
    def _start_seconds(self) -> float:
        return self._launcher.timeout if self._launcher else START_SECONDS

    async def start(self, *, index: int = 0, count: int = 1) -> Specs:
        if self._link is not None:
            raise InputError(f"{self} is already started; each rollout needs an object of its own")
        if self._launcher:
            self._url = self._launcher.begin(self._renew_keys())
        link = self._link = Link(self._url, self._keys(), count)
        self._stops = self._MOST_STOPS
        try:
            if self._launcher:
                await self._launcher.wait(lambda: _is_ready(link))
            async with asyncio.timeout(self._start_seconds):
                await link.call(self._HEALTH)
                specs = await self._describe(link)
            specs = await self._prepare(link, specs)
            self._context, self._vocabulary = specs.context, specs.vocabulary
            async with asyncio.timeout(self._start_seconds):
                try:
                    kind = await self._probe()
                except InputError as error:
                    raise EngineError(f"a probe was refused by {error}") from None
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError):
                silent = f"it did not answer within {self._start_seconds:g} s"
                raise link.error(f"{link.shortage}: raise `ulimit -n`" if link.shortage else silent) from None
            raise
        capacity = min(self._capacity or specs.max_sequences, link.share.size)
        restart = self._launcher.timeout if self._launcher else None
        return replace(specs, logprobs=kind, max_sequences=capacity, restart_seconds=restart)

    async def generate(self, request: Request) -> AsyncGenerator[Result, None]:
        link, streams = self._started(), self._streams
        body, budget = self._request(request)
        events = Events(self._parse, request, budget)
        response = streams[request.id] = None  # `cancel` removes this entry
        admitted, needs_abort = False, False
        try:
            await link.share.acquire()
            admitted = True
            if request.id not in streams:
                raise Unsent
            needs_abort = True
            response = await link.open(self._GENERATE, body, wait=lambda: request.id in streams)
            if response.status != 200:
                data, needs_abort = await response.read(), False
                raise link.error(link.explain(self._GENERATE, response.status, data), response.status)
            if request.id in streams:
                streams[request.id] = response
            while request.id in streams and events.reason != IGNORED_STOP:
                if not (data := await response.content.readany()):
                    break
                events.feed(data)
                # The last result waits for the body's end, without which the connection cannot be used again.
                if events.tokens and events.reason is None:
                    yield Result(tokens=events.tokens, logprobs=events.logprobs)
                    events.tokens, events.logprobs = [], []
            if events.reason is None and request.id in streams:
                raise link.error("its stream ended before the sample finished")
            needs_abort = events.reason in (None, IGNORED_STOP)
        except Unsent:  # `cancel` came while it waited for a socket
            pass
        except Refusal as refusal:
            raise link.error(*refusal.args) from None
        except link.failures as error:
            if request.id in streams:  # else `cancel` closed it
                raise link.broken(error) from None
        except InputError:
            raise
        except ValueError as error:
            raise link.error(f"its reply cannot be used: {error}. {self._ADVICE}") from None
        finally:
            if response is not None:
                response.release()  # which closes the connection, unless the body has ended
            if admitted:
                link.share.release()
            if not needs_abort:
                streams.pop(request.id, None)
            self._stop(request.id)
        last = Result(tokens=events.tokens, logprobs=events.logprobs, finish_reason=events.finish_reason)
        with suppress(ValueError):  # a sample is worth more than its figures
            if work := self._work(events.last):
                cached = min(work.cached_tokens, size := len(request.tokens))
                last = replace(last, prefill_tokens=size - cached, cached_tokens=cached, steps=work.steps)
        yield last

    async def cancel(self, request_id: str) -> None:
        self._stop(request_id)
        if (task := self._aborts.get(request_id)) is not None:
            await asyncio.wait([task])  # unlike `await task`, this never cancels it for the others
            if not task.cancelled():
                task.result()

    async def check(self) -> None:
        link = self._started()
        if link.restart_reason:
            raise link.error(link.restart_reason)
        with link.restart_on_failure("it failed a health check"), suppress(Unsent):
            await link.call(self._HEALTH, wait=False)

    async def close(self) -> None:
        for request_id in list(self._streams):
            self._stop(request_id)
        link, tasks = self._link, set(self._aborts.values())
        self._link, reason = None, link.restart_reason if link else ""
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
            if link is not None:
                await self._clean_up(link)
        finally:
            for task in tasks:
                task.cancel()
            self._unsent = []
            try:
                if link is not None:
                    await link.close()
            finally:
                if self._launcher:
                    await self._launcher.end(reason)

    def _started(self) -> Link:
        if self._link is None:
            raise EngineError(f"{self} is not started")
        return self._link

    def _request(self, request: Request) -> tuple[Body, int]:
        """The body, and the budget that fits the context."""
        budget, sampling = request.budget, request.sampling
        self._check_tokens(request.tokens)
        if (context := self._context) is not None:
            if len(request.tokens) >= context:
                raise InputError(f"{len(request.tokens)} tokens leave no room in a context of {context}")
            budget = min(budget, context - len(request.tokens))
        settings: Body = {  # all of them, since a server fills gaps from the model's generation config
            "n": 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop_token_ids": sampling.stop_tokens,
            "ignore_eos": sampling.ignore_eos,
        }
        # Stop strings only spare the server work, so those that JSON cannot carry (a lone surrogate) are left out.
        stop = [one for one in sampling.stop[: self._stops] if one.encode(errors="replace").decode() == one]
        if stop:
            settings["stop"] = stop
        # With the same seed, a sample that continues would draw its first random numbers again.
        seed = (request.seed + request.offset * SEED_STRIDE) % 2**63
        return self._body(request, budget, seed if self._seeds else None, settings), budget

    def _check_tokens(self, tokens: Sequence[int]) -> None:
        """A token outside the vocabulary would end an SGLang server."""
        if self._vocabulary and (highest := max(tokens, default=0)) >= self._vocabulary:
            raise InputError(f"token {highest} is outside the vocabulary of {self._vocabulary}")

    async def _probe(self) -> str:
        """Find the kind of the server's logprobs, from the likeliest token's at temperature 2 and a tiny top-p.

        If it is -1.0 when greedy, a raw one stays there, one after temperature falls, and a processed one rises to 0.
        """
        greedy = Sampling(temperature=0, stop=[f"<stop {number}>" for number in range(self._stops)])
        try:
            plain = await self._likeliest(greedy)
        except InputError:  # as from a server without a tokenizer
            self._stops = 0
            plain = await self._likeliest(greedy)
        if self._logprobs:
            return self._logprobs
        warm = await self._likeliest(Sampling(temperature=2, top_p=1e-6))
        if abs(warm - plain) < 0.1:  # rounding varies with the batch
            return "raw"
        return "processed" if warm > plain else "after_temperature"

    async def _likeliest(self, sampling: Sampling) -> float:
        request = Request(id=os.urandom(8).hex(), tokens=(0,), budget=1, sampling=sampling)
        logprobs = [value async for result in self.generate(request) for value in result.logprobs]
        if not logprobs:
            raise self._started().error("it answered a probe with no token")
        return logprobs[0]

    def _stop(self, request_id: str) -> None:
        """Close a stream and abort its request. Those that stop in the same turn of the loop share a task."""
        if request_id not in self._streams:
            return
        if (response := self._streams.pop(request_id)) is not None:
            response.close()
        if self._unsent:
            task = self._aborts[self._unsent[0]]
        else:
            link, ids = self._started(), self._unsent

            async def send() -> None:
                self._unsent = []
                with suppress(Unsent):  # the closed connections tell the server too
                    await self._abort(link, ids)

            def forget(task: "asyncio.Task[None]") -> None:
                for one in ids:
                    self._aborts.pop(one, None)
                if not task.cancelled():
                    task.exception()  # nobody may be waiting; the next `check` tells of it

            task = asyncio.create_task(send())
            task.add_done_callback(forget)
        self._unsent.append(request_id)
        self._aborts[request_id] = task


async def _is_ready(link: Link) -> bool:
    try:
        return (await link.fetch("/health"))[0] == 200
    except EngineError:  # it does not listen yet
        link.restart_reason = ""
        return False
