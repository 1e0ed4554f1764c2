"""The local store's transport.

A large payload is a file in memory that has no name, so it lasts only while some process holds it, and the size
of /dev/shm does not bound it. It is filled with write(), which fails cleanly, and never changes afterwards.
Readers map it copy-on-write.
"""

import ctypes
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import msgspec
import numpy as np

from tailrace._child import Child
from tailrace.errors import DeadlineError, StoreError
from tailrace.store import messages as m
from tailrace.store import wire
from tailrace.store.link import Answer, Channel, Link, Pieces

Transfer = tuple[memoryview, list[memoryview]]  # a message and its payloads
_MOST_IDLE = 8  # sockets kept for reuse
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
# Connections belong to the process, not to a handle: all handles of a store share them, and a fork has none.
_LINKS: "weakref.WeakValueDictionary[str, LocalLink]" = weakref.WeakValueDictionary()
_SOCKETS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def start(settings: m.Settings) -> tuple[Link, Callable[[], None]]:
    """A new store, and the way to stop it."""
    if sys.platform != "linux":
        raise StoreError(f"the local store needs Linux, not {sys.platform}: use Store.ray()")
    child = Child("tailrace.store.server")
    with child.socket:
        try:
            child.socket.sendall(msgspec.json.encode(settings))
            name = child.socket.recv(4096).decode()
        except OSError:
            name = ""
    if not name:
        raise StoreError(f"the store could not start: it {child.ended.result()}")
    link = reach(name)
    link.child = child

    def stop() -> None:
        link.child = None
        child.kill()
        child.ended.result()
        _close_all(link.idle)

    return link, stop


def reach(name: str) -> "LocalLink":
    return _LINKS.get(name) or _LINKS.setdefault(name, LocalLink(name))


class LocalLink(Link):
    def __init__(self, name: str) -> None:
        self.name = name
        self.child: Child | None = None
        self.idle: list[socket.socket] = []
        weakref.finalize(self, _close_all, self.idle)

    def channel(self) -> "LocalChannel":
        try:
            return LocalChannel(self, self.idle.pop())
        except IndexError:
            connection = socket.socket(socket.AF_UNIX)
        _SOCKETS.add(connection)
        connection.settimeout(None)
        if connection.connect_ex(f"\0{self.name}") or not wire.is_own_user(connection):
            connection.close()
            raise self.gone()
        return LocalChannel(self, connection)

    def gone(self) -> StoreError:
        try:
            if self.child:
                return StoreError(f"the store {self.child.ended.result(timeout=1)}")
        except TimeoutError:
            return StoreError("the store ended the connection")
        return StoreError("the store is closed, has died, or belongs to another machine or user")

    def __reduce__(self) -> tuple[object, ...]:
        return reach, (self.name,)


class LocalChannel(Channel):
    def __init__(self, link: LocalLink, connection: socket.socket) -> None:
        self._link, self._socket = link, connection
        self._reusable = True

    def exchange(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> Answer:
        data, found = self.transfer(m.encode(request), [] if pieces is None else [_payload(pieces)], timeout)
        reply = m.reply(data)
        # Closing the socket is what ends an unfinished claim, and the server may hang up after a refusal.
        self._reusable = not isinstance(reply, m.Granted | m.Refused)
        return reply, found

    def transfer(self, message: bytes, payloads: Sequence[wire.Payload], timeout: float | None) -> Transfer:
        self._reusable = False  # until the whole reply is read
        try:
            if timeout != self._socket.gettimeout():
                self._socket.settimeout(timeout)
            wire.send(self._socket, message, payloads)
            data, found = wire.receive(self._socket, _mapped, request=False)
        except TimeoutError:
            raise DeadlineError("timed out waiting for the store's process to answer") from None
        except (OSError, EOFError):
            raise self._link.gone() from None
        self._reusable = True
        return data, found

    def __exit__(self, *_: object) -> None:
        if self._reusable and len(self._link.idle) < _MOST_IDLE and self._socket.fileno() >= 0:
            self._link.idle.append(self._socket)
        else:
            self._socket.close()


def _payload(pieces: Pieces) -> wire.Payload:
    size = sum(map(len, pieces))
    if size <= wire.MAX_INLINE:
        return b"".join(pieces)
    try:
        file = wire.File(os.memfd_create("tailrace"))
        with os.fdopen(file.descriptor, "wb", closefd=False) as writer:
            writer.writelines(pieces)
    except OSError as error:
        raise StoreError(f"there is no shared memory for {size:,} bytes: {error}") from None
    return file


def _mapped(file: wire.File) -> memoryview:
    """The file, mapped until its last view goes. Python's own mmap would hold a descriptor as long."""
    size = os.fstat(file.descriptor).st_size
    address = _LIBC.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.descriptor, 0)
    if address == -1:
        raise StoreError(f"cannot map {size:,} bytes of the store: {os.strerror(ctypes.get_errno())}")
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    array = np.asarray(SimpleNamespace(__array_interface__=interface))
    weakref.finalize(array, _LIBC.munmap, address, size).atexit = False
    return array.data


def _close_all(connections: list[socket.socket]) -> None:
    while connections:
        connections.pop().close()


def _after_fork() -> None:
    """A fork's copy of a connection would mix replies, and hide the death of a claimant."""
    _close_all(list(_SOCKETS))
    for link in list(_LINKS.values()):
        link.child = None
        link.idle.clear()


os.register_at_fork(after_in_child=_after_fork)
