"""The local store's process: the ledger behind a lock, and a thread for each connection."""

import contextlib
import os
import resource
import secrets
import select
import socket
import sys
import threading
import time
import weakref

import msgspec

from tailrace.errors import InputError
from tailrace.store import messages as m
from tailrace.store import wire
from tailrace.store.ledger import Ledger
from tailrace.store.waits import ROOM, Waits
from tailrace.store.wire import Payload


class Server:
    def __init__(self, settings: m.Settings, most_files: int) -> None:
        self._ledger = Ledger[Payload](settings)
        self._lock = threading.Lock()
        self._waits = Waits(self._ledger)
        self._conditions = weakref.WeakValueDictionary[bytes, threading.Condition]()  # by topic
        self._most_files = most_files

    def serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            try:
                while True:
                    data, payloads = wire.receive(connection, self._take, request=True)
                    reply, found = self._handle(m.request(data), payloads, connection)
                    wire.send(connection, m.encode(reply), found)
                    del data, payloads, found  # or an idle connection would keep freed payloads in memory
            except InputError as error:  # where the next message starts is unknown now
                wire.send(connection, m.encode(m.refusal(error)))
            finally:
                with self._lock:
                    self._ledger.abandon(connection)
                    self._wake(self._waits.changed())

    def _handle(self, request: m.Request, payloads: list[Payload], peer: socket.socket) -> m.Answer[Payload]:
        deadline = time.monotonic() + getattr(request, "wait", 0)
        topic = None
        with self._lock:
            while isinstance((answer := self._ledger.handle(request, payloads, peer))[0], m.Waiting):
                topic = self._waits.add(request)
                if (left := deadline - time.monotonic()) <= 0:
                    return answer
                self._conditions.setdefault(topic, threading.Condition(self._lock)).wait(left)
                if _has_left(peer):
                    break
            if topic is not None:
                self._wake([topic])
            if not isinstance(request, m.Get):
                self._wake(self._waits.changed())
            return answer

    def _wake(self, topics: list[bytes]) -> None:
        """Of equal claims only one is woken, which wakes the next once it stops waiting."""
        for topic in topics:
            if condition := self._conditions.get(topic):
                condition.notify(sys.maxsize if topic == ROOM else 1)

    def _take(self, file: wire.File) -> Payload:
        """Once descriptors run short, which a high number shows, payloads move to this process's memory."""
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
