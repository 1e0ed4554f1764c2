"""A task's rows as balanced micro-batches, for a torch DataLoader."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace
from torch.utils.data import IterableDataset, get_worker_info

from tailrace.balance import Plan, plan
from tailrace.batch import Batch
from tailrace.errors import ExhaustedError, InputError
from tailrace.store import messages as m
from tailrace.store.claim import Claim
from tailrace.store.meta import BatchMeta


class Dataset(IterableDataset[Batch]):
    """All ranks join the same claim and make the same plan of it, so they need not talk to each other."""

    def __init__(self, claim: Callable[..., Claim], request: m.Claim, ranks: int, cap: int | None) -> None:
        self._claim, self._request, self._ranks, self._max_tokens = claim, request, ranks, cap

    def __iter__(self) -> Iterator[Batch]:
        # A DataLoader visits its workers in turn, so worker n of every rank must get the same claims.
        loader = worker.id if (worker := get_worker_info()) else 0
        request = replace(self._request, readers=m.Readers(loader, self._ranks))
        with contextlib.suppress(ExhaustedError):
            while True:
                with self._claim(request) as meta:
                    planned = self._plan(meta)
                    for step, part in enumerate(meta.cut(planned, request.rank)):
                        yield meta.store.get(part, request.columns).with_info(step=step, steps=planned.steps)

    def _plan(self, meta: BatchMeta) -> Plan:
        lengths, cap = np.sum([meta.lengths(name) for name in self._request.by], axis=0), self._max_tokens
        if cap and lengths[row := int(lengths.argmax())] > cap:  # `plan` knows only a row's number
            raise InputError(f"row {meta.ids[row]!r} has {lengths[row]} tokens, more than max_tokens={cap}")
        return plan(lengths, ranks=self._ranks, max_tokens=cap)
