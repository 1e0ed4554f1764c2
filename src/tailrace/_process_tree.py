"""What a supervisor does with the processes below it, as Linux's /proc shows them. Elsewhere none is found."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep every descendant below this process, even a daemon that has left its parent and its group."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    """Signal a process, or with `-pid` its group, unless it is gone."""
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def end_descendants() -> None:
    """Kill and reap every process below this one, including any that they start meanwhile."""
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in descendants(os.getpid(), children()):
                    kill(pid)
                time.sleep(0.002)


def exit_as(code: int) -> NoReturn:
    """End as a child did, by its status or its signal, so that the driver can tell how."""
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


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
