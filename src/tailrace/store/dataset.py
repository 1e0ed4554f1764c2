"""A task's rows as balanced micro-batches, for a torch DataLoader."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from tailrace.balance import Plan, plan
from tailrace.batch import Batch
from tailrace.errors import ExhaustedError, InputError
from tailrace.store import messages as m
from tailrace.store.claim import Claim
from tailrace.store.meta import BatchMeta

if TYPE_CHECKING:
    from tailrace.store.api import Store


class Dataset(IterableDataset[Batch]):
    """All ranks join the same claim and make the same plan of it, so they need not talk to each other."""

    def __init__(
        self, store: "Store", request: m.Claim, seat: m.Seat, max_tokens: int | None, timeout: float | None
    ) -> None:
        self._store, self._request, self._seat = store, request, seat
        self._max_tokens, self._timeout = max_tokens, timeout

    def __iter__(self) -> Iterator[Batch]:
        # A DataLoader visits its workers in turn, so worker n of every rank must get the same claims.
        seat, worker = self._seat, get_worker_info()
        request = msgspec.structs.replace(
            self._request, seat=m.Seat(worker.id if worker else 0, seat.rank, seat.ranks)
        )
        while True:
            try:
                # A wrong `by` or `max_tokens` must not fail the rows that happened to come first.
                with Claim(self._store, request, self._timeout, free=(InputError,)) as meta:
                    planned = self._plan(meta)
                    for step, part in enumerate(meta.cut(planned, seat.rank)):
                        batch = self._store.get(part, request.columns)
                        yield batch.with_info(step=step, steps=planned.steps)
            except ExhaustedError:
                return

    def _plan(self, meta: BatchMeta) -> Plan:
        lengths, cap = np.sum([meta.lengths(name) for name in self._request.by], axis=0), self._max_tokens
        if cap and lengths[row := int(lengths.argmax())] > cap:  # `plan` knows only a row's number
            raise InputError(f"row {meta.ids[row]!r} has {lengths[row]} tokens, more than max_tokens={cap}")
        return plan(lengths, ranks=self._seat.ranks, max_tokens=cap)
