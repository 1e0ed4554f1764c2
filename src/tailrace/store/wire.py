"""Messages and payloads on a Unix socket. A small payload goes inline, and a large one as a descriptor."""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tailrace.errors import FormatError, InputError

MAX_INLINE = 2**17
MAX_MESSAGE = 2**30
MAGIC = b"trs1"
PREFIX = struct.Struct("<4sQI")  # magic, size of the message, number of payloads; their sizes follow it
_BY_DESCRIPTOR = -1  # in place of a size
_T = TypeVar("_T")


class File:
    """A descriptor that is closed with its last reference, so a reply in flight keeps it open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


Payload = bytes | memoryview | File


def is_own_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def listen(name: str) -> socket.socket:
    """An abstract address has no file to leave behind, and no permissions: both ends check the other's user."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(4096)
    return listener


def accept_all(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:  # out of descriptors: the client waits until another leaves
            time.sleep(0.05)
            continue
        if is_own_user(connection):
            threading.Thread(target=serve, args=(connection,), daemon=True).start()
        else:
            connection.close()


def send(connection: socket.socket, message: bytes, payloads: Sequence[Payload] = ()) -> None:
    sizes = [_BY_DESCRIPTOR if isinstance(payload, File) else len(payload) for payload in payloads]
    head = PREFIX.pack(MAGIC, len(message), len(sizes)) + struct.pack(f"<{len(sizes)}q", *sizes)
    pending: list[bytes | memoryview] = [head, message]  # joined, so that a small message is one system call
    for payload in payloads:
        if isinstance(payload, File) or len(pending) > 32:
            connection.sendall(b"".join(pending), socket.MSG_NOSIGNAL)
            pending = []
        if isinstance(payload, File):
            socket.send_fds(connection, [b"\0"], [payload.descriptor])
        else:
            pending.append(payload)
    if pending:
        connection.sendall(b"".join(pending), socket.MSG_NOSIGNAL)


def receive(
    connection: socket.socket, take: Callable[[File], _T], *, request: bool
) -> tuple[memoryview, list[memoryview | _T]]:
    """`take` gets each file as it arrives, so that few descriptors are open at once."""
    magic, size, count = PREFIX.unpack(_read(connection, PREFIX.size))
    if magic != MAGIC:
        raise FormatError(f"a message starts with {magic!r}, not {MAGIC!r}")
    if request and (size > MAX_MESSAGE or count > 1):
        raise FormatError(f"a message of {size:,} bytes and {count:,} payloads is too large")
    body = _read(connection, 8 * count + size)
    payloads: list[memoryview | _T] = []
    for length in struct.unpack_from(f"<{count}q", body):
        if length == _BY_DESCRIPTOR:
            byte, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            files = [File(descriptor) for descriptor in descriptors]
            if not byte:
                raise EOFError
            if not files:
                raise InputError("a payload's descriptor did not arrive: too many files may be open")
            payloads.append(take(files[0]))
        elif length < 0 or (request and length > MAX_INLINE):
            raise FormatError(f"an inline payload of {length:,} bytes is out of range")
        else:
            payloads.append(_read(connection, length))
    return body[8 * count :], payloads


def _read(connection: socket.socket, size: int) -> memoryview:
    # numpy leaves the memory untouched, so a size that is only claimed costs nothing.
    rest = whole = memoryview(bytearray(size)) if size <= MAX_INLINE else np.empty(size, np.uint8).data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return whole
