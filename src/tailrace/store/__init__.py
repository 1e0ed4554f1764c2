"""Rows that workers share by reference, on one machine or on Ray.

A put is seen whole or not at all. A task gets each row until it acknowledges it or the row fails, also if a
claimant dies. The ledger, which knows where rows are, reads no payload, and nothing is pickled. Read in this order:

- `api` has `Store`, and `meta` has `BatchMeta`. `claim` and `dataset` hand a task its rows.
- `messages` is what a client and the ledger say to each other, and `chunks` lays out the payloads beside it.
- `ledger` answers, with no I/O: `table` has a partition's rows, `task` a task's queue, `samples` keeps rollouts
  apart, and `waits` says whom a change wakes.
- `link` is the transport: `local`, `wire` and `server` on one machine, `cluster` and `actors` on Ray.
- `checkpoint` is the file of `save` and `load`.
"""

from typing import TYPE_CHECKING

from tailrace import _lazy

if TYPE_CHECKING:
    from tailrace.store.api import Store
    from tailrace.store.meta import BatchMeta
else:  # the store's own processes import this package, and need no torch
    __getattr__ = _lazy.exports(__name__, {"BatchMeta": "meta", "Store": "api"})

__all__ = ["BatchMeta", "Store"]
