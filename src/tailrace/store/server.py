"""The local store's process: the ledger behind a lock, and a thread for each connection."""

import contextlib
import os
import resource
import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from tailrace.errors import InputError
from tailrace.store import messages as m
from tailrace.store import wire
from tailrace.store.ledger import Ledger


class Server:
    def __init__(self, settings: m.Settings, most_files: int) -> None:
        self._ledger = Ledger(settings)
        self._changed = threading.Condition(threading.Lock())
        self._most_files = most_files

    def serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            try:
                while True:
                    self._answer(connection)
            except InputError as error:  # where the next message starts is unknown now
                wire.send(connection, m.encode(m.refusal(error)[0]))
            finally:
                with self._changed:
                    self._ledger.abandon(connection)
                    self._changed.notify_all()

    def _answer(self, connection: socket.socket) -> None:
        data, payloads = wire.receive(connection, self._take, request=True)
        reply, found = self._handle(m.request(data), payloads, connection)
        wire.send(connection, m.encode(reply), found)

    def _handle(self, request: m.Request, payloads: Sequence[Any], connection: socket.socket) -> m.Answer:
        deadline = time.monotonic() + getattr(request, "wait", 0)
        with self._changed:
            while isinstance((answer := self._ledger.handle(request, payloads, connection))[0], m.Waiting):
                if not self._changed.wait(deadline - time.monotonic()) or _has_left(connection):
                    return answer
            if not isinstance(request, m.Get):
                self._changed.notify_all()
            return answer

    def _take(self, file: wire.File) -> Any:
        """Descriptors are dealt lowest first. Once they run short, payloads move to this process's memory."""
        if file.descriptor < self._most_files:
            return file
        with os.fdopen(file.descriptor, "rb", closefd=False) as reader:
            reader.seek(0)
            return reader.read()


def _has_left(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def main(parent: socket.socket) -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    server = Server(msgspec.json.decode(parent.recv(4096), type=m.Settings), limit // 2)
    listener = wire.listen(name := f"tailrace-{secrets.token_hex(12)}")
    parent.sendall(name.encode())
    wire.accept_all(listener, server.serve)
