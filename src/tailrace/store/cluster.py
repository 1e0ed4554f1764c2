"""The Ray store's transport."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.errors import DeadlineError, StoreError
from tailrace.store import messages as m
from tailrace.store.actors import OPTIONS, LedgerActor
from tailrace.store.link import Link, Pieces, Session

_NAMESPACE = "tailrace"


def start(settings: m.Settings) -> tuple[Link, Callable[[], None]]:
    """A new store, and the way to stop it."""
    _need_ray()
    link = reach(f"tailrace-{secrets.token_hex(12)}")
    # On its owner's node, whose loss would end the ledger anyway.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(LedgerActor).options(
        name=link.name, namespace=_NAMESPACE, scheduling_strategy=here, **OPTIONS
    )
    ledger = actor.remote(settings)
    with _translated():
        ray.get(link.keeper.__ray_ready__.remote())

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

    def session(self) -> Session:
        if os.getpid() != self._process:
            raise StoreError("Ray does not work in a forked process: give a DataLoader num_workers=0")
        _need_ray()
        return _Calls(self)

    @functools.cached_property
    def ledger(self) -> Any:
        try:
            return ray.get_actor(self.name, namespace=_NAMESPACE)
        except ValueError:
            raise StoreError("the store is closed, has died, or belongs to another cluster") from None

    @functools.cached_property
    def keeper(self) -> Any:
        return ray.get(self.ledger.keeper.remote(ray.get_runtime_context().get_node_id()))

    def __reduce__(self) -> tuple[Any, ...]:
        return reach, (self.name,)


class _Calls(Session):
    def __init__(self, link: RayLink) -> None:
        self._link = link
        self._claimant: tuple[Any, ...] = ()

    def exchange(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> m.Answer:
        message, ledger = m.encode(request), self._link.ledger
        with _translated():
            if isinstance(request, m.Claim) and not self._claimant:
                owner = secrets.token_hex(12)
                self._claimant = owner, [ledger.live.remote(owner)]
            if pieces is None:
                call = ledger.call.remote(message, [], *self._claimant)
            else:
                call = self._link.keeper.put.remote(message, _payload(pieces))
            data, references = ray.get(call, timeout=timeout)
            return m.reply(data), _fetch(references)

    def close(self) -> None:
        if self._claimant:
            self._link.ledger.leave.remote(self._claimant[0])


def _payload(pieces: Pieces) -> Any:
    if sum(map(len, pieces)) < 2**16:
        return b"".join(pieces)
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])  # Ray reads arrays in place


def _fetch(references: list[Any]) -> list[Any]:
    try:
        return [memoryview(payload).toreadonly() for payload in ray.get(references)] if references else []
    except ray.exceptions.ObjectLostError:
        return [None] if len(references) == 1 else [_fetch([reference])[0] for reference in references]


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
