"""The processes below one, as Linux's /proc shows them. Elsewhere none is found."""

import contextlib
import mmap
import os
from pathlib import Path


def children() -> dict[int, list[int]]:
    """The living children of every process."""
    found: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if Path("/proc/self/stat").exists() else ()):  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", 0) as file:  # noqa: PTH123
            fields = file.read().rpartition(b")")[2].split()
            state, parent, *_ = fields
            if state != b"Z" or int(fields[17]) > 1:  # a process also shows Z once its first thread has ended
                found.setdefault(int(parent), []).append(int(name))
    return found


def descendants(pid: int, children_of: dict[int, list[int]]) -> list[int]:
    found = list(children_of.get(pid, ()))
    for child in found:
        found += children_of.get(child, ())
    return found


def resident_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except (OSError, IndexError):
        return 0
