"""Weights for a server on another machine: a process group of its ranks and one sender here."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from tailrace._child import Child
from tailrace.errors import EngineError
from tailrace.weights import TensorSpec, Weights

T = TypeVar("T")
Bucket = dict[str, TensorSpec]  # neighbours of one dtype, which travel as one tensor of bytes

BUCKET_BYTES = 256 << 20
JOIN_SECONDS = 60


class Rendezvous(msgspec.Struct):
    """Where the sender waits for a server's ranks."""

    host: str
    port: int
    backend: str


def buckets_of(weights: Weights) -> list[Bucket]:
    buckets: list[Bucket] = []
    dtype, start = "", 0  # of the last bucket
    for name, spec in weights.specs.items():
        if spec.nbytes:
            if spec.dtype != dtype or spec.start + spec.nbytes - start > BUCKET_BYTES:
                dtype, start = spec.dtype, spec.start
                buckets.append({})
            buckets[-1][name] = spec
    return buckets


class Broadcast:
    """One group, which lasts from update to update. After any error it can only be closed."""

    def __init__(self, ranks: int) -> None:
        self.name, self.size = f"tailrace-{secrets.token_hex(8)}", 1 + ranks
        self._child = Child("tailrace.engines.servers.sender")
        self._child.socket.setblocking(False)

    async def connect(self, host: str, gpu: bool, invite: Callable[[Rendezvous], Awaitable[None]]) -> None:
        """`invite` has the server at `host` join, and returns once it has."""
        await self._tell([host, self.name, self.size, gpu])
        place = msgspec.json.decode(await self._hear(), type=Rendezvous)
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                await self._with_sender(invite(place))
        except TimeoutError:
            raise EngineError(
                f"the server at {host} did not join the broadcast within {JOIN_SECONDS} s: "
                f"it must be able to reach {place.host}, on any port"
            ) from None

    async def send(self, weights: Weights, receive: Callable[[list[Bucket]], Awaitable[T]]) -> T:
        """`receive` has the server take these buckets, in order. Returns its result."""
        (path,), buckets = weights.folder.glob("*.safetensors"), buckets_of(weights)
        specs = [list(bucket.values()) for bucket in buckets]
        await self._tell([str(path), [(each[0].start, each[-1].start + each[-1].nbytes) for each in specs]])
        return await self._with_sender(receive(buckets))

    async def close(self) -> None:
        self._child.kill()
        try:
            await asyncio.wrap_future(self._child.ended)
        finally:
            self._child.socket.close()

    async def _with_sender(self, server: Awaitable[T]) -> T:
        """Wait for the server and for the sender. Either may wait for ever once the other has failed."""
        tasks = asyncio.ensure_future(server), asyncio.ensure_future(self._hear())
        try:
            return (await asyncio.gather(tasks[0], tasks[1]))[0]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _tell(self, message: object) -> None:
        line = msgspec.json.encode(message) + b"\n"
        with suppress(OSError):  # `_hear` tells why
            await asyncio.get_running_loop().sock_sendall(self._child.socket, line)

    async def _hear(self) -> bytes:
        """The sender's next line. These are few and short, so they are read byte by byte."""
        line = b""
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._child.socket, 1):
                if data == b"\n":
                    return line
                line += data
        raise EngineError(f"the broadcast failed: its sender {await asyncio.wrap_future(self._child.ended)}")
