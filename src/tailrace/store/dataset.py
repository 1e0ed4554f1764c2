"""A task's rows as balanced micro-batches, for a torch DataLoader."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from tailrace.balance import plan
from tailrace.batch import Batch
from tailrace.errors import ExhaustedError
from tailrace.store import messages as m
from tailrace.store.claim import Claim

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
                with Claim(self._store, request, self._timeout) as meta:
                    lengths = sum(map(meta.lengths, request.by))
                    planned = plan(lengths, ranks=seat.ranks, max_tokens=self._max_tokens)
                    for step, part in enumerate(meta.cut(planned, seat.rank)):
                        batch = self._store.get(part, request.columns)
                        yield batch.with_info(step=step, steps=planned.steps)
            except ExhaustedError:
                return
