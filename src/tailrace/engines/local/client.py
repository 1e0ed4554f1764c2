"""The driver's side of the local engine. It imports neither torch nor transformers."""

import asyncio
import contextlib
import dataclasses
import itertools
import operator
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tailrace._checks import one_of, whole_number
from tailrace._child import Child
from tailrace.engines.local import messages
from tailrace.errors import EngineError, InputError
from tailrace.rollout.engine import Engine, Request, Result, Specs
from tailrace.weights import Weights, encode_handle

if TYPE_CHECKING:
    import torch

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_COMMAND = msgspec.msgpack.Decoder(messages.Command)
_Replies = asyncio.Queue[messages.Reply]


class Local(Engine):
    """A transformers causal model (a hub name or a folder) in a child process, batched continuously.

        with tr.Rollout([tr.engines.Local("Qwen/Qwen2.5-0.5B")], n=8) as rollout: ...

    Args:
        dtype: By default float32 on a CPU, and the checkpoint's on a GPU.
        device, threads: By default the engines of a pool take the GPUs in turn, or else share the cores.
        max_sequences: So many requests run at once, and the others wait in order.
        max_tokens: What the cache holds. By default it takes a share of the device's memory.
        drafts: The most tokens to guess ahead for a sample in one step, or None for as many as pay.
            Drafts change no token.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: "str | torch.dtype | None" = None,
        device: "str | torch.device | None" = None,
        threads: int | None = None,
        max_sequences: int = 64,
        max_tokens: int | None = None,
        drafts: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub name or a folder, not {model!r:.80}")
        self._options = messages.Start(
            model=str(os.fspath(model)),
            dtype=None if dtype is None else one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES),
            device=None if device is None else str(device),
            threads=None if threads is None else whole_number("threads", threads, 1),
            max_sequences=whole_number("max_sequences", max_sequences, 1),
            max_tokens=None if max_tokens is None else whole_number("max_tokens", max_tokens, 1),
            drafts=None if drafts is None else whole_number("drafts", drafts, 0),
        )
        self._link: _Link | None = None

    def __repr__(self) -> str:
        return f"Local({self._options.model!r})"

    async def start(self, *, index: int = 0, count: int = 1) -> Specs:
        if self._link is not None:
            raise InputError(f"{self} is already started; a pool needs a separate Local for each engine")
        index, count = whole_number("index", index, 0), whole_number("count", count, 1)
        link = self._link = _Link(repr(self))
        try:
            reply = await link.call(msgspec.structs.replace(self._options, index=index, count=count))
        except BaseException:
            if self._link is link:
                await self.close()
            raise
        assert isinstance(reply, messages.Ready)
        return reply.specs

    async def generate(self, request: Request) -> AsyncGenerator[Result, None]:
        link = self._started()
        finished = False
        with link.exchange(messages.Generate(_plain(request)), request.id) as replies:
            try:
                while not finished:
                    reply = await link.next(replies)
                    assert isinstance(reply, messages.Progress)
                    finished = reply.result.finish_reason is not None
                    yield reply.result
            finally:
                if not finished:
                    link.send(messages.Cancel(request.id))

    async def cancel(self, request_id: str) -> None:
        if self._link is not None:
            self._link.send(messages.Cancel(request_id))

    async def check(self) -> None:
        self._started().check()

    async def vet_weights(self, source: Path | Weights) -> None:
        await self._load(source, only_vet=True)

    async def load_weights(self, folder: str | os.PathLike[str]) -> None:
        await self._load(Path(folder))

    async def load_snapshot(self, weights: Weights) -> None:
        await self._load(weights)

    async def load_adapter(self, weights: Weights) -> None:
        await self._load(weights)

    async def drop_cache(self) -> None:
        await self._started().call(messages.DropCache())

    async def release_memory(self) -> None:
        await self._started().call(messages.Sleep(asleep=True))

    async def restore_memory(self) -> None:
        await self._started().call(messages.Sleep(asleep=False))

    async def token_logprobs(self, tokens: Sequence[int]) -> Sequence[float]:
        reply = await self._started().call(messages.Score(_token_ids(tokens)))
        assert isinstance(reply, messages.Done)
        return reply.logprobs

    async def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    async def _load(self, source: Path | Weights, *, only_vet: bool = False) -> None:
        if isinstance(source, Path):
            call = messages.Load(folder=str(source.absolute()), only_vet=only_vet)
        else:
            call = messages.Load(snapshot=encode_handle(source), only_vet=only_vet)
        await self._started().call(call)

    def _started(self) -> "_Link":
        if self._link is None:
            raise EngineError(f"{self} is not started")
        return self._link


def _token_ids(tokens: Sequence[int]) -> list[int]:
    try:
        return [operator.index(token) for token in tokens]
    except TypeError as error:
        raise InputError(f"token ids must be whole numbers: {error}") from None


def _plain(request: Request) -> Request:
    """The request in Python's own integers, since numpy's do not encode."""
    return dataclasses.replace(
        request,
        tokens=_token_ids(request.tokens),
        budget=whole_number("budget", request.budget, 1),
        seed=whole_number("seed", request.seed, 0),
        offset=whole_number("offset", request.offset, 0),
    )


class _Link:
    """One child, and the exchanges that are open with it. Each ends when the child does."""

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._child = Child("tailrace.engines.local.server")
        except OSError as error:
            raise EngineError(f"{name} cannot start its process: {error}") from error
        self._open: dict[str, _Replies] = {}
        self._outbox: list[msgspec.Raw] = []
        self._calls = itertools.count()
        self._failure: str | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener = asyncio.create_task(self._listen())

    def send(self, command: messages.Command) -> None:
        if self._failure is not None:
            return
        # The command is decoded here, where its sender can be told. A malformed one would end the child.
        try:
            _COMMAND.decode(data := msgspec.msgpack.encode(command))
        except (OverflowError, TypeError, ValueError, msgspec.ValidationError) as error:
            kind = EngineError if isinstance(command, messages.Start) else InputError
            raise kind(f"{self._name} cannot be sent {command!r:.200}: {error}") from None
        # What is sent in one turn of the loop travels together, and so joins the same step.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(msgspec.Raw(data))

    def check(self) -> None:
        if self._failure is not None:
            raise EngineError(self._failure)

    @contextlib.contextmanager
    def exchange(self, command: messages.Command, key: str) -> Iterator[_Replies]:
        self.check()
        if key in self._open:
            raise InputError(f"request id {key!r} is already in use")
        self._open[key] = asyncio.Queue()
        try:
            self.send(command)
            yield self._open[key]
        finally:
            del self._open[key]

    @staticmethod
    async def next(replies: _Replies) -> messages.Reply:
        reply = await replies.get()
        if isinstance(reply, messages.Failed):
            raise InputError(reply.reason) if reply.bad_input else EngineError(reply.reason)
        return reply

    async def call(self, command: messages.Start | messages.Call) -> messages.Reply:
        key = f"\0call {next(self._calls)}"  # unlike any request's id
        with self.exchange(msgspec.structs.replace(command, id=key), key) as replies:
            return await self.next(replies)

    async def close(self) -> None:
        self._fail(f"{self._name} was closed")
        self._child.kill()  # it holds nothing that needs saving
        await asyncio.wrap_future(self._child.ended)
        await self._listener

    def _flush(self) -> None:
        if self._writer and self._outbox and self._failure is None:
            self._writer.write(messages.frame(self._outbox))
            self._outbox = []

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[messages.Reply])
        try:
            reader, self._writer = await asyncio.open_unix_connection(sock=self._child.socket)
            self._flush()
            while True:
                (size,) = messages.HEADER.unpack(await reader.readexactly(messages.HEADER.size))
                for reply in decoder.decode(await reader.readexactly(size)):
                    if reply.id in self._open:
                        self._open[reply.id].put_nowait(reply)
        except (asyncio.IncompleteReadError, OSError):
            self._fail(f"the process of {self._name} {await asyncio.wrap_future(self._child.ended)}")
        finally:
            self._fail(f"{self._name} lost touch with its process")
            self._child.kill()
            if self._writer:
                self._writer.transport.abort()

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            for key, replies in self._open.items():
                replies.put_nowait(messages.Failed(key, reason, bad_input=False))
