"""Ranks as child processes of this one."""

import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection

import torch

from tailrace._child import Child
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
        reply: Future[bytes] = Future()
        threading.Thread(target=_exchange, args=(self._children[rank], message, reply), daemon=True).start()
        return reply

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


def _exchange(child: Child, message: bytes, reply: Future[bytes]) -> None:
    try:
        with _connection(child.socket) as connection:
            connection.send_bytes(message)
            reply.set_result(connection.recv_bytes())
    except (EOFError, OSError):
        reply.set_exception(ConnectionError(child.ended.result()))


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
