"""The driver's limit on open files. Each stream is a socket, so the servers in one process share that limit."""

import asyncio
import errno
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import ClassVar
from weakref import WeakSet

from tailrace._files import raise_open_file_limit

log = logging.getLogger("tailrace")

SPARE = 1 / 8  # of the limit, for the files that the program opens later
CONTROL = 2  # connections to each server beside its streams, for health checks and aborts
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Share:
    """One server's even share of the open files. Streams beyond it wait in order, so no server starves another.

    With a limit of 1,024 and 16 files open, two servers get (1,024 - 128 - 16) / 2 - 2 = 438 streams each.
    """

    # These are global because the limit belongs to the whole process.
    _shares: ClassVar["WeakSet[Share]"] = WeakSet()
    _other_files: ClassVar[int] = 0  # open before the first server started
    _warned: ClassVar[bool] = False

    def __init__(self, servers: int) -> None:
        """The pool has at least `servers`, though some may be down."""
        self._servers, self._streams = servers, 0
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._limit = raise_open_file_limit()
        if not Share._shares:
            Share._warned, Share._other_files = False, 0
            with suppress(OSError):
                Share._other_files = len(list(Path("/dev/fd").iterdir()))
        Share._shares.add(self)

    @property
    def size(self) -> int:
        room = self._limit - int(self._limit * SPARE) - Share._other_files
        return max(room // max(self._servers, len(Share._shares)) - CONTROL, 1)

    async def acquire(self) -> None:
        async with self._queue:  # so that a freed place wakes one stream, not all
            while self._streams >= self.size:
                self._freed.clear()
                await self._freed.wait()
            self._streams += 1
        if self._streams == self.size:
            self.warn(
                f"the limit of {self._limit} open files allows each server {self.size} requests at once"
            )

    def release(self) -> None:
        self._streams -= 1
        self._freed.set()

    def close(self) -> None:
        Share._shares.discard(self)

    def warn(self, cause: str) -> None:
        if not Share._warned:
            Share._warned = True
            log.warning("%s, so further requests wait: raise `ulimit -n`, or lower max_sequences", cause)


def shortage(error: OSError, *, reachable: bool) -> str:
    """What this machine lacked, if that is why a connection could not be opened."""
    # An address that this machine has no means to reach gives the same error as a lack of ports.
    if error.errno == errno.EADDRNOTAVAIL and reachable:
        return "the driver has no free port (see net.ipv4.ip_local_port_range)"
    code = error.errno
    if code not in EXHAUSTED:  # a name that could not be looked up hides the cause
        try:
            socket.socket().close()
        except OSError as own:
            code = own.errno
    return f"the driver cannot open a socket ({os.strerror(code)})" if code and code in EXHAUSTED else ""
