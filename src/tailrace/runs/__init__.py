"""The run folder: batches as Parquet shards, with a journal of their metrics.

Adding a batch is all or nothing, also under a kill or a full disk. All shards have one schema, so pandas reads the
folder as one table. Importing this package loads neither torch nor pyarrow. Read its files in this order:

- `layout`: the folder's files, its settings, and how all shards are replaced at once.
- `journal`: a line for each batch.
- `run`: `Run`, the writer. `revisable` adds what the command needs to grow a run or score it again.
- `shards`: a batch as a shard, in the schema of the others.
- `reader`: `RunReader`. `work` sums what the engines reported.
- `report`: the folder as an HTML page.
"""

from tailrace.runs.journal import Entry
from tailrace.runs.reader import RunReader
from tailrace.runs.run import Run

__all__ = ["Entry", "Run", "RunReader"]
