"""The Ray store's processes: the ledger, a watcher that does its waiting, and a keeper on each node that writes.

A Ray object dies with the process that put it. So a writer hands its payload to its node's keeper, which puts it
and tells the ledger its key. The ledger owns the other actors, and all end with it.

A call to a plain actor with bytes costs little more than half of one to an async actor with objects. Hence the
ledger never waits, and its arguments are packed here.
"""

import asyncio
import contextlib
import queue
import secrets
import socket
import sys
import threading
import time
import zlib
from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
import ray
from numpy.typing import NDArray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.errors import InputError
from tailrace.store import messages as m
from tailrace.store import wire
from tailrace.store.ledger import Ledger
from tailrace.store.waits import Waits

MAX_INLINE = 100_000  # as with Ray's own results, a payload this small stays in its owner's memory
_SNAPSHOT_SECONDS = 30  # how long a snapshot's payloads are kept for its reader
_BUCKETS = 4096  # topics share these by their hash, so that the watcher's memory is bounded

Address = tuple[str, str]  # a node, and a key of its keeper


class Envelope(msgspec.Struct, array_like=True):
    message: bytes
    addresses: list[Address] = []
    owner: str | None = None
    changes: int = 0  # in a reply: how often the watcher was told of a change
    bucket: int = 0  # in a reply that says to wait: where the change will be told


pack, unpack = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Envelope).decode


def on_node(actor: type, node: str | None = None, **options: object) -> Any:
    """The actor's class, ready for `.remote()` on `node`, which by default is this process's."""
    where = NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), soft=False)
    options.update(num_cpus=0, enable_task_events=False, scheduling_strategy=where)
    return ray.remote(actor).options(**options)


class PayloadRef:
    """A payload, which its keeper frees when the ledger lets go of this."""

    def __init__(self, address: Address, freed: "queue.SimpleQueue[Address]") -> None:
        self.address, self._freed = address, freed

    def __del__(self) -> None:
        self._freed.put(self.address)


class LedgerActor:
    def __init__(self, settings: m.Settings, name: str) -> None:
        self._ledger, self._name = Ledger[PayloadRef](settings), name
        self._self = ray.get_runtime_context().current_actor
        self._watcher = on_node(Watcher, max_concurrency=1_000_000).remote(self._self)
        self._keepers: dict[str, ActorHandle] = {}
        self._changes, self._waits = 0, Waits(self._ledger)
        self._freed: queue.SimpleQueue[Address] = queue.SimpleQueue()
        threading.Thread(target=self._free, daemon=True).start()

    def call(self, data: bytes, liveness: list[ray.ObjectRef] | None = None) -> bytes:
        envelope = unpack(data)
        request = m.request(envelope.message)
        given = [PayloadRef(address, self._freed) for address in envelope.addresses]
        reply, found = self._ledger.handle(request, given, envelope.owner)
        bucket = 0
        if isinstance(reply, m.Waiting):
            bucket = _bucket(self._waits.add(request))
        elif not isinstance(request, m.Get):
            self._changed()
        if isinstance(reply, m.Granted):
            self._watcher.watch.remote(envelope.owner, liveness)
        if isinstance(reply, m.Contents):
            timer = threading.Timer(_SNAPSHOT_SECONDS, len, [found])  # does nothing but hold the payloads
            timer.daemon = True
            timer.start()
        return pack(Envelope(m.encode(reply), [kept.address for kept in found], None, self._changes, bucket))

    def abandon(self, owner: str) -> None:
        if owner in self._ledger.claims:
            self._ledger.abandon(owner)
            self._changed()

    def watcher(self) -> ActorHandle:
        return self._watcher

    def keeper(self, node: str) -> ActorHandle:
        if node not in self._keepers:
            keeper = on_node(Keeper, node, max_concurrency=8, max_restarts=-1, max_task_retries=2)
            self._keepers[node] = keeper.remote(self._self, node, socket_name(self._name, node))
        return self._keepers[node]

    def _changed(self) -> None:
        if topics := self._waits.changed():
            self._changes += 1
            self._watcher.changed.remote(list(map(_bucket, topics)), self._changes)

    def _free(self) -> None:
        while True:
            addresses = [self._freed.get()]
            time.sleep(0.05)  # so that one call frees many
            addresses += [self._freed.get() for _ in range(self._freed.qsize())]
            for node, keys in by_node(addresses).items():
                self._keepers[node].free.remote(keys)


class Watcher:
    """Waits, in the ledger's place, for changes and for claimants to leave or die."""

    def __init__(self, ledger: ActorHandle) -> None:
        self._ledger = ledger
        self._changes = [0] * _BUCKETS
        self._events: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._left: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def wait(self, bucket: int, changes: int, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._changes[bucket] <= changes:
                    await self._events[bucket].wait()

    async def changed(self, buckets: list[int], changes: int) -> None:
        for bucket in buckets:
            self._changes[bucket] = max(self._changes[bucket], changes)
            if event := self._events.pop(bucket, None):
                event.set()

    async def live(self, owner: str) -> None:
        """Runs until the claimant leaves. The claimant owns the call's ObjectRef, which fails if it dies."""
        await self._left[owner].wait()
        del self._left[owner]

    async def leave(self, owner: str) -> None:
        self._left[owner].set()

    async def watch(self, owner: str, liveness: list[ray.ObjectRef]) -> None:
        try:
            await liveness[0]
        except ray.exceptions.RayError:
            if owner in self._left:
                self._left[owner].set()
        self._ledger.abandon.remote(owner)


class Keeper:
    """Owns the payloads that were written on its node, so that they outlive their writers."""

    def __init__(self, ledger: ActorHandle, node: str, name: str) -> None:
        self._ledger, self._node = ledger, node
        self._kept: dict[str, bytes | ray.ObjectRef] = {}
        # Its own node also reaches the keeper on a socket: by actor calls a small put or get takes 1.6x as long.
        if sys.platform == "linux":
            listener = wire.listen(name)
            threading.Thread(target=wire.accept_all, args=(listener, self._serve), daemon=True).start()

    def put(self, message: bytes, payload: bytes | NDArray[np.uint8]) -> bytes:
        # The keeper tells the ledger, since a writer that died first would leave a payload that nobody frees.
        key = secrets.token_hex(12)
        self._kept[key] = payload if len(payload) <= MAX_INLINE else ray.put(payload)
        return bytes(ray.get(self._ledger.call.remote(pack(Envelope(message, [(self._node, key)])))))

    def read(self, keys: list[str]) -> list[bytes | ray.ObjectRef | None]:
        return [self._kept.get(key) for key in keys]

    def free(self, keys: list[str]) -> None:
        for key in keys:
            self._kept.pop(key, None)

    def _serve(self, connection: socket.socket) -> None:
        """A message with a payload is a put. One without has keys to read; a large payload is sent empty."""
        with connection, contextlib.suppress(EOFError, OSError, InputError, ray.exceptions.RayError):
            while True:
                message, payloads = wire.receive(connection, lambda _: b"", request=True)
                if payloads:
                    wire.send(connection, self.put(bytes(message), bytes(payloads[0])))
                else:
                    found = self.read(str(message, "latin-1").split())
                    wire.send(connection, b"", [kept if isinstance(kept, bytes) else b"" for kept in found])


def _bucket(topic: bytes) -> int:
    return zlib.crc32(topic) % _BUCKETS


def socket_name(store: str, node: str) -> str:
    return f"{store}-{node}"


def by_node(addresses: list[Address]) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for node, key in addresses:
        keys.setdefault(node, []).append(key)
    return keys
