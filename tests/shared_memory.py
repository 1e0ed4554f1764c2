"""Who holds a snapshot's memory. It has no name, so it is gone once no process does."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def inode(weights):
    return (weights.folder / "model.safetensors").stat().st_ino


def open_snapshots(pid="self"):
    """The inodes of the nameless shared memory that a process has open or mapped."""
    found = set()
    with suppress(OSError):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(path.readlink()).startswith("/dev/shm/#"):
                    found.add(path.stat().st_ino)
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        found |= {int(line.split()[4]) for line in maps if "/dev/shm/#" in line}
    return found


def holders(number):
    """Those of this process and its descendants that hold the memory of this inode."""
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return [pid for pid in pids if number in open_snapshots(pid)]
