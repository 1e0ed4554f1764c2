"""Uneven rows between the ranks of a torch.distributed group. Without one, a process is the only rank.

Every rank of the group makes the same call. Bad input on one rank raises the same InputError on all of them,
and leaves the group fit for further calls.

Read in this order, after `tailrace/_ranks.py`, which moves the bytes:
    rows.py      gathers of tensors and lists
    layout.py    what the ranks must know of each other's columns
    batches.py   gathers, scatters and broadcasts of batches
    targets.py   which rank each row should go to, without I/O
    moves.py     `rebalance`, which sends them there
    steps.py     `micro_batches`
    streams.py   `scatter_stream`
"""

from tailrace.collectives.batches import broadcast_batch, gather_batch, scatter_batch
from tailrace.collectives.moves import Rebalanced, rebalance
from tailrace.collectives.rows import gather_lists, gather_rows
from tailrace.collectives.steps import MicroBatches, micro_batches
from tailrace.collectives.streams import scatter_stream

__all__ = [
    "MicroBatches",
    "Rebalanced",
    "broadcast_batch",
    "gather_batch",
    "gather_lists",
    "gather_rows",
    "micro_batches",
    "rebalance",
    "scatter_batch",
    "scatter_stream",
]
