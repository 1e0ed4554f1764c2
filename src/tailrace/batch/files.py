"""Batches in files. A reader sees the old file or the whole new one, also after a crash."""

import os
from pathlib import Path

import numpy as np

from tailrace._files import replacing
from tailrace.batch import formats
from tailrace.batch.columns import Parts


def save(parts: Parts, path: str | os.PathLike[str]) -> None:
    path = Path(path)
    with replacing(path) as file:
        if path.suffix.lower() == ".parquet":
            from tailrace.batch import parquet  # pyarrow is slow to load

            parquet.write(parts, file)
        elif path.suffix.lower() == ".json":
            file.write(formats.to_json(parts))
        else:
            file.writelines(formats.to_pieces(parts))


def load(path: str | os.PathLike[str]) -> Parts:
    """Read a file of any format, which is known by its first bytes."""
    what = f"{os.fspath(path)!r} as a batch"
    with Path(path).open("rb") as file:
        start = file.read(4)
        file.seek(0)
        if start == b"PAR1":
            from tailrace.batch import parquet

            return parquet.read(file, what)
        if start.lstrip().startswith(b"{"):
            return formats.from_json(file.read(), what)
        return formats.from_bytes(np.fromfile(file, np.uint8), what)
