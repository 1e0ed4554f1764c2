"""Shared memory that has no name, so that the kernel frees it when its last holder lets go or is killed.

Another process opens it as /proc/PID/fd/N, which only the same user may do. A process that sends that address
holds the memory until the receiver has opened it, and says so through a pipe.
"""

import os
import secrets
import select
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tailrace.errors import InputError

SHARED = Path("/dev/shm")
UNREAD = 4  # how many of the latest segments a process holds for addresses that nobody has opened
_TICKET = 16  # bytes
_FOLDERS = "tailrace-weights-"
_CLOSING = "tailrace-freeing"


class Address(msgspec.Struct, frozen=True):
    """An open file of some process."""

    machine: str
    pid: int
    descriptor: int
    inode: tuple[int, int]  # to tell it from a later file, since process ids and descriptors are reused

    @classmethod
    def of(cls, descriptor: int) -> "Address":
        stat = os.fstat(descriptor)
        return cls(machine(), os.getpid(), descriptor, (stat.st_dev, stat.st_ino))

    @property
    def path(self) -> Path:
        return Path(f"/proc/{self.pid}/fd/{self.descriptor}")

    def open(self, flags: int) -> int | None:
        """A descriptor of our own, or None if the file is out of reach or closed."""
        with suppress(OSError):
            if self.machine == machine() and self._is(self.path.stat()):
                descriptor = os.open(self.path, flags | os.O_NONBLOCK)
                if self._is(os.fstat(descriptor)):
                    return descriptor
                os.close(descriptor)
        return None

    def _is(self, stat: os.stat_result) -> bool:
        return (stat.st_dev, stat.st_ino) == self.inode


class Receipt(msgspec.Struct, frozen=True):
    """How to tell a sender that it may let go."""

    pipe: Address
    ticket: bytes

    def sign(self) -> None:
        if (pipe := self.pipe.open(os.O_WRONLY)) is not None:
            with suppress(OSError):
                os.write(pipe, self.ticket)
            os.close(pipe)


class Segment:
    """This process's hold on one piece of shared memory."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._folder: Path | None = None
        weakref.finalize(self, _close_soon, descriptor).atexit = False
        _held[self.address.machine, self.address.inode] = self

    @classmethod
    def create(cls) -> "Segment":
        if not (SHARED.is_dir() and Path("/proc/self/fd").is_dir()):
            raise InputError(f"a snapshot needs Linux's {SHARED} and /proc: update the weights from a folder")
        for thread in threading.enumerate():  # the new one may need the room that these are freeing
            if thread.name == _CLOSING and thread.is_alive():
                thread.join()
        with tempfile.TemporaryFile(dir=SHARED) as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def open(cls, address: Address) -> "Segment | None":
        """None if the memory is on another machine, or gone."""
        if held := _held.get((address.machine, address.inode)):
            return held
        descriptor = address.open(os.O_RDONLY)
        return None if descriptor is None else cls(descriptor)

    @property
    def address(self) -> Address:
        return Address.of(self.descriptor)

    def lend(self) -> Receipt:
        """Stay open until the receipt is signed."""
        global _lender
        with _lock:
            _lender = _lender or _Lender()
            return _lender.lend(self)

    def folder(self, name: str, files: Mapping[str, bytes]) -> Path:
        """A private folder of small `files`, and a link of this `name` to the memory."""
        with _lock:
            if self._folder is None or not self._folder.is_dir():
                _remove_dead_folders()
                folder = Path(tempfile.mkdtemp(prefix=f"{_FOLDERS}{machine()}-{os.getpid()}-"))
                weakref.finalize(self, _remove, folder, os.getpid())
                (folder / name).symlink_to(self.address.path)
                for file, content in files.items():
                    (folder / file).write_bytes(content)
                self._folder = folder
            return self._folder


class _Lender:
    """Holds the segments whose addresses are on their way, until each receiver has sent its ticket back."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._lent: dict[Segment, set[bytes]] = {}  # oldest first
        threading.Thread(target=self._collect, name="tailrace-weights", daemon=True).start()

    def lend(self, segment: Segment) -> Receipt:
        ticket = secrets.token_bytes(_TICKET)
        self._lent[segment] = self._lent.pop(segment, set()) | {ticket}
        self._lent = dict(list(self._lent.items())[-UNREAD:])
        return Receipt(Address.of(self._writer), ticket)

    def _collect(self) -> None:
        while data := os.read(self._reader, select.PIPE_BUF):  # writes this short are never split
            signed = {data[at : at + _TICKET] for at in range(0, len(data), _TICKET)}
            with _lock:
                self._lent = {one: left for one, sent in self._lent.items() if (left := sent - signed)}


# These are global because descriptors belong to the whole process.
_held: "weakref.WeakValueDictionary[tuple[str, tuple[int, int]], Segment]" = weakref.WeakValueDictionary()
_lender: _Lender | None = None
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock, _lender
    _lock, _lender = threading.Lock(), None  # a fork has none of its parent's threads


os.register_at_fork(after_in_child=_after_fork)


def machine() -> str:
    """The same for processes that know each other by the same ids."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{boot.read_text()[:8] if boot.exists() else ''}{Path('/proc/self/ns/pid').stat().st_ino:x}"


def require(needed: int) -> None:
    """Refuse unless there is room. Shared memory's own limit is often above the memory that the machine has left."""
    free = shutil.disk_usage(SHARED).free
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith("MemAvailable:"):
            free = min(free, int(line.split()[1]) * 1024)
    if needed > free:
        raise shortage(needed, f"{free / 1e6:,.1f} MB are free")


def shortage(needed: int, cause: str) -> InputError:
    return InputError(
        f"too little shared memory for a snapshot, which needs {needed / 1e6:,.1f} MB more of {SHARED}: {cause}. "
        "It must hold two snapshots during an update. Enlarge it (docker run --shm-size), or update from a folder"
    )


def _close_soon(descriptor: int) -> None:
    """The last close frees the pages, at about 6 GB a second. Neither a trainer nor paused engines wait for that."""
    try:
        threading.Thread(target=os.close, args=[descriptor], name=_CLOSING, daemon=True).start()
    except RuntimeError:  # no thread can start
        os.close(descriptor)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_dead_folders() -> None:
    """Remove the folders of killed processes. They hold a config and a dead link."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDERS}{machine()}-*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not Path("/proc", folder.name.split("-")[3]).exists():
                shutil.rmtree(folder)
