"""Replacing a file in one step, and the limit on open files."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

OPEN_FILES = 65_536  # the usual soft limit is 1,024, and each stream and each episode holds a socket


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which replaces `path` if the block ends without an error. A crash leaves either whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The temporary file is hidden and has another suffix, so that a reader of the folder skips it.
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def raise_open_file_limit() -> int:
    """Raise this process's soft limit to `OPEN_FILES`, as far as its hard limit allows. Returns the new limit."""
    import resource  # which Windows lacks, where batches can still be saved

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):
            most = OPEN_FILES if hard < 0 else min(hard, OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            soft = most
    return sys.maxsize if soft < 0 else soft
