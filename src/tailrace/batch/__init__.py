"""Rows of tensors, ragged sequences and cells, held without padding, and their formats.

No operation edits its input. Rows are known by unique ids. Every format reads back bit for bit, and runs no code.

Read in this order:
    indices   row numbers, lengths and offsets as int64 arrays
    tensors   taking and concatenating a tensor's rows, for every dtype
    ragged    `Ragged`
    ids       a batch's ids, and the checks of those that a rollout gives
    columns   each operation on one column, of any of the three kinds
    batch     `Batch`; `plans` has the bookkeeping of its `cut` and `restore`
    cells     cells and tensors as JSON values
    formats   the bytes and JSON formats; `parquet` has the third
    files     the choice of a format for a file
"""

from tailrace.batch.batch import Batch
from tailrace.batch.ragged import Ragged

__all__ = ["Batch", "Ragged"]
