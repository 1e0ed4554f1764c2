"""The Ray store's processes: one actor around the ledger, and a keeper on each node that writes.

A Ray object dies with the process that put it. So a writer hands its payload to its node's keeper, which puts it
and sends the ledger a reference. The ledger owns the keepers, and all end with it.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.errors import FormatError
from tailrace.store import messages as m
from tailrace.store.ledger import Ledger

OPTIONS = {"num_cpus": 0, "max_concurrency": 1_000_000}  # waiting calls must never keep others out


class LedgerActor:
    def __init__(self, settings: m.Settings) -> None:
        self._ledger = Ledger(settings)
        self._changed = asyncio.Event()
        self._keepers: dict[str, Any] = {}
        self._left: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._lives: dict[str | None, asyncio.Future[Any]] = {}

    async def call(
        self, message: bytes, payloads: list[Any], owner: str | None = None, life: Any = None
    ) -> tuple[bytes, list[Any]]:
        try:
            request = m.request(message)
        except FormatError as error:
            return m.encode(m.refusal(error)[0]), []
        if life and owner not in self._lives:
            self._lives[owner] = asyncio.ensure_future(self._watch(owner, life[0]))
        deadline = time.monotonic() + getattr(request, "wait", 0)
        while isinstance((answer := self._ledger.handle(request, payloads, owner))[0], m.Waiting):
            if (left := deadline - time.monotonic()) <= 0:
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._changed.wait()
            if life and owner not in self._lives:
                break
        if not isinstance(request, m.Get) and not isinstance(answer[0], m.Waiting):
            self._wake()
        return m.encode(answer[0]), list(answer[1])

    async def live(self, owner: str) -> None:
        """Its result is an object of the claimant's, which fails when the claimant or its node dies."""
        await self._left[owner].wait()
        del self._left[owner]

    async def leave(self, owner: str) -> None:
        self._left[owner].set()

    async def keeper(self, node: str) -> Any:
        if node not in self._keepers:
            here = NodeAffinitySchedulingStrategy(node, soft=False)
            keeper = ray.remote(Keeper).options(
                scheduling_strategy=here, max_restarts=-1, max_task_retries=2, **OPTIONS
            )
            self._keepers[node] = keeper.remote(ray.get_runtime_context().current_actor)
        return self._keepers[node]

    async def _watch(self, owner: Any, life: Any) -> None:
        try:
            await life
        except ray.exceptions.RayError:
            if owner in self._left:
                self._left[owner].set()
        del self._lives[owner]
        self._ledger.abandon(owner)
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class Keeper:
    def __init__(self, ledger: Any) -> None:
        self._ledger = ledger

    async def put(self, message: bytes, payload: Any) -> Any:
        # Sent from here, not by the writer: Ray loses count of references that pass through a process that dies.
        return await self._ledger.call.remote(message, [ray.put(payload)])
