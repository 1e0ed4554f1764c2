"""Ranks as child processes of this one."""

import contextlib
import os
import socket
import sys
from concurrent.futures import Future
from multiprocessing.connection import Connection

import torch

from tailrace._child import Child
from tailrace._threads import in_thread
from tailrace.workers.host import Host

_EXIT_SECONDS = 5


class Ranks:
    """A backend of a group. If a rank dies, its reply fails with a ConnectionError that says how."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def gpus(self) -> int:
        return torch.cuda.device_count()

    def add(self, gpu: bool) -> None:
        self._children.append(child := Child(__name__))
        socket.send_fds(child.socket, [b"."], [1, 2])  # stdout and stderr, so that it prints where we do

    def ask(self, rank: int, message: bytes) -> Future[bytes]:
        return in_thread(lambda: _exchange(self._children[rank], message), __name__)

    def stop(self, idle: bool) -> None:
        """Idle ranks get a few seconds to exit by themselves. Busy ones are killed at once."""
        for child in self._children if idle else ():
            with contextlib.suppress(OSError):
                child.socket.shutdown(socket.SHUT_WR)
        try:
            with contextlib.suppress(TimeoutError):
                for child in self._children:
                    child.ended.result(_EXIT_SECONDS if idle else 0)
        finally:
            for child in self._children:
                child.kill()
        for child in self._children:
            child.ended.result()
            child.socket.close()


def _exchange(child: Child, message: bytes) -> bytes:
    try:
        with _connection(child.socket) as connection:
            connection.send_bytes(message)
            return connection.recv_bytes()
    except (EOFError, OSError):
        raise ConnectionError(child.ended.result()) from None
    except MemoryError:  # the rest of the reply is unread, so the socket is of no more use
        raise ConnectionError("was lost: the driver has no memory for its reply") from None


def _connection(end: socket.socket) -> "Connection[bytes, bytes]":
    end.setblocking(True)  # whatever the process's default timeout
    return Connection(end.dup().detach())


def main(driver: socket.socket) -> None:
    for ours, theirs in enumerate(socket.recv_fds(driver, 1, 2)[1], start=1):
        os.dup2(theirs, ours)
        os.close(theirs)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with contextlib.closing(Host()) as host, _connection(driver) as connection, contextlib.suppress(EOFError):
        while True:
            connection.send_bytes(host.answer(connection.recv_bytes()))
