"""A claim as a context manager, for `with` and for `async with`."""

import asyncio
import contextlib
import os
import threading
from types import TracebackType
from typing import cast

from tailrace._threads import in_thread
from tailrace.batch.ids import Ids
from tailrace.errors import InputError, StoreError
from tailrace.store import messages as m
from tailrace.store.link import Channel, Link, deadline_after
from tailrace.store.meta import BatchMeta, RowStore


class Claim:
    """Entering waits for the rows. Leaving acknowledges them, or after an exception gives them back."""

    def __init__(self, store: RowStore, link: Link, request: m.Claim, timeout: float | None) -> None:
        self._store, self._link, self._request, self._timeout = store, link, request, timeout
        self._channel: Channel | None = None
        self._cancelled = threading.Event()

    def __enter__(self) -> BatchMeta:
        if self._channel is not None:
            raise InputError("a claim is entered once: call store.claim() again")
        deadline = deadline_after(self._timeout)
        channel = self._channel = self._link.channel()
        self._process = os.getpid()
        with contextlib.ExitStack() as unless_granted:
            unless_granted.push(channel)
            granted = cast(m.Granted, channel.wait(self._request, deadline, self._cancelled.is_set))
            table = m.ints(granted.lengths, len(granted.ids), len(granted.columns)).T
            named = zip(granted.columns, table, strict=True)
            lengths = {name: own if own.min() >= 0 else None for name, own in named}
            meta = BatchMeta(self._store, self._request.partition, Ids.of(granted.ids), lengths, {})
            unless_granted.pop_all()
        return meta

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        assert self._channel is not None
        if os.getpid() != self._process:  # a fork leaves the block too, but the claim is still its parent's
            return
        with self._channel as channel:
            if error is None:
                channel.ask(m.Finish(True))
                return
            # Some errors are no fault of the rows, and cost them no attempt: an interrupt, a cancellation, and
            # a dataset's wrong `by` or `max_tokens`.
            bad_dataset = self._request.readers and isinstance(error, InputError)
            charged = isinstance(error, Exception) and not bad_dataset
            text = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()
            with contextlib.suppress(StoreError):  # the caller's own error matters more
                channel.ask(m.Finish(False, text if charged else None))

    async def __aenter__(self) -> BatchMeta:
        # A thread of its own: waiting claims must not fill the pool that the puts they wait for need.
        entered = in_thread(self.__enter__, "tailrace claim")

        def undo(_: object) -> None:
            if entered.exception() is None:
                self.__exit__(None, asyncio.CancelledError(), None)

        try:
            return await asyncio.wrap_future(entered)
        except asyncio.CancelledError:
            self._cancelled.set()
            entered.add_done_callback(undo)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.__exit__(kind, error, trace)  # one round trip, which a cancellation cannot cut short
