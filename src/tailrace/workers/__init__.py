"""Groups of worker processes, and functions that take their rows from a store.

Workers fetch and store their own rows, so no payload passes through the driver. Results are matched to rows by
id, no rank stores unless all have succeeded, and a call ends when a worker dies. Read in this order:

- `conversion`: `through_store`, from BatchMeta to Batch and back. `rows` matches a result to its input.
- `dispatch`: `register`, which splits a call's rows into shards and joins their results.
- `group`: `WorkerGroup`. `calls` sends its calls, one at a time, to the `host` on each rank.
- `local` and `actors`: the ranks as child processes, and as Ray actors.
"""

from tailrace.workers.conversion import through_store
from tailrace.workers.dispatch import register
from tailrace.workers.group import WorkerGroup

__all__ = ["WorkerGroup", "register", "through_store"]
