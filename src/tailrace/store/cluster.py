"""The Ray store's transport."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Callable, Iterator

import numpy as np
import ray
from ray.actor import ActorHandle

from tailrace.errors import DeadlineError, StoreError
from tailrace.store import actors, local
from tailrace.store import messages as m
from tailrace.store.actors import Address, Envelope
from tailrace.store.link import Answer, Channel, Link, Pieces, Received

_NAMESPACE = "tailrace"


def start(settings: m.Settings) -> tuple[Link, Callable[[], None]]:
    """A new store, and the way to stop it."""
    _need_ray()
    link = reach(f"tailrace-{secrets.token_hex(12)}")
    # On its owner's node, whose loss would end the ledger anyway.
    actor = actors.on_node(actors.LedgerActor, name=link.name, namespace=_NAMESPACE)
    ledger = actor.remote(settings, link.name)
    with _translated():
        ray.get([actor.__ray_ready__.remote() for actor in (link.keeper(), link.watcher)])

    def stop() -> None:
        if ray.is_initialized():
            ray.kill(ledger)
            with contextlib.suppress(ray.exceptions.RayError):  # the kill is not done until a call fails
                while True:
                    ray.get(ledger.__ray_ready__.remote())

    return link, stop


@functools.lru_cache(maxsize=64)  # all handles of a store share one look-up of its actors
def reach(name: str) -> "RayLink":
    return RayLink(name)


class RayLink(Link):
    def __init__(self, name: str) -> None:
        self.name, self._process = name, os.getpid()
        self._keepers: dict[str, ActorHandle] = {}

    def channel(self) -> Channel:
        if os.getpid() != self._process:
            raise StoreError("Ray does not work in a forked process: give a DataLoader num_workers=0")
        _need_ray()
        return RayChannel(self)

    @functools.cached_property
    def ledger(self) -> ActorHandle:
        try:
            return ray.get_actor(self.name, namespace=_NAMESPACE)
        except ValueError:
            raise StoreError("the store is closed, has died, or belongs to another cluster") from None

    @functools.cached_property
    def watcher(self) -> ActorHandle:
        return ray.get(self.ledger.watcher.remote())

    @functools.cached_property
    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def keeper(self, node: str | None = None) -> ActorHandle:
        """The keeper on `node`, by default this process's own."""
        if (node := node or self.node) not in self._keepers:
            self._keepers[node] = ray.get(self.ledger.keeper.remote(node))
        return self._keepers[node]

    @functools.cached_property
    def _socket(self) -> local.LocalLink:
        return local.reach(actors.socket_name(self.name, self.node))

    def _by_socket(self, message: bytes, pieces: Pieces, timeout: float | None) -> local.Transfer | None:
        """Ask this node's keeper on its socket. After None, an actor call does the same, more slowly."""
        if sys.platform == "linux":
            with contextlib.suppress(StoreError), self._socket.channel() as channel:
                return channel.transfer(message, pieces, timeout)
        return None

    def put(self, message: bytes, pieces: Pieces, timeout: float | None) -> bytes:
        if sum(map(len, pieces)) > actors.MAX_INLINE:  # Ray reads arrays in place
            payload: object = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])
        elif answer := self._by_socket(message, [payload := b"".join(pieces)], timeout):
            return bytes(answer[0])
        return bytes(ray.get(self.keeper().put.remote(message, payload), timeout=timeout))

    def fetch(self, addresses: list[Address]) -> list[Received]:
        kept: dict[str, memoryview | ray.ObjectRef] = {}
        near = [key for node, key in addresses if node == self.node]
        if near and (answer := self._by_socket(" ".join(near).encode(), [], None)):
            kept = {key: payload for key, payload in zip(near, answer[1], strict=True) if payload}
        keys = actors.by_node([(node, key) for node, key in addresses if key not in kept])
        for node, call in [(node, self.keeper(node).read.remote(own)) for node, own in keys.items()]:
            with contextlib.suppress(ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError):
                kept.update(zip(keys[node], ray.get(call), strict=True))
        if len(objects := [value for value in kept.values() if isinstance(value, ray.ObjectRef)]) > 1:
            ray.wait(objects, num_returns=len(objects))  # pulls them side by side
        return [_buffer(kept.get(key)) for _, key in addresses]

    def __reduce__(self) -> tuple[object, ...]:
        return reach, (self.name,)


class RayChannel(Channel):
    def __init__(self, link: RayLink) -> None:
        self._link = link
        self._owner: str | None = None
        self._liveness: ray.ObjectRef | None = None  # ready once the claim's block has ended, or its process

    def exchange(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> Answer:
        with _translated():
            if isinstance(request, m.Claim) and not self._owner:
                self._owner = secrets.token_hex(12)
                self._liveness = self._link.watcher.live.remote(self._owner)
            missing: set[Address] = set()
            while True:
                envelope = actors.unpack(self._call(request, pieces, timeout))
                payloads = self._link.fetch(envelope.addresses)
                # A payload may have been freed since the answer. If the ledger names it again, it is lost.
                pairs = zip(envelope.addresses, payloads, strict=True)
                before, missing = missing, {address for address, payload in pairs if payload is None}
                if missing <= before or pieces is not None:
                    break
            reply = m.reply(envelope.message)
            if isinstance(reply, m.Waiting) and (seconds := getattr(request, "wait", 0)):
                change = self._link.watcher.wait.remote(envelope.bucket, envelope.changes, seconds)
                ray.get(change, timeout=timeout)
            return reply, payloads

    def _call(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> bytes:
        if pieces is not None:
            return self._link.put(m.encode(request), pieces, timeout)
        envelope = actors.pack(Envelope(m.encode(request), [], self._owner))
        more = [[self._liveness]] if isinstance(request, m.Claim) else []  # Ray would wait for a bare ref
        return bytes(ray.get(self._link.ledger.call.remote(envelope, *more), timeout=timeout))

    def __exit__(self, *_: object) -> None:
        if self._liveness is not None and ray.is_initialized():
            self._link.watcher.leave.remote(self._owner)


def _buffer(kept: memoryview | ray.ObjectRef | None) -> Received:
    try:
        payload = ray.get(kept) if isinstance(kept, ray.ObjectRef) else kept
    except ray.exceptions.ObjectLostError:
        return None
    return None if payload is None else memoryview(payload).toreadonly()


def _need_ray() -> None:
    if not ray.is_initialized():  # or Ray would start a cluster of its own
        raise StoreError("this process is not connected to Ray: call ray.init() first")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise DeadlineError("timed out waiting for the store's actors to answer") from None
    except ray.exceptions.RayActorError as error:
        raise StoreError("the store is closed, or has died") from error
    except ray.exceptions.RayError as error:
        raise StoreError(f"Ray failed the store: {error}") from error
