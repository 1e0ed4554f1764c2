"""The parent of one worker. It watches its memory, takes its output, and ends all that it started.

It runs none of the user's code, so it can still do that when the driver is killed. On Linux it adopts the
worker's orphans, so a daemon with a session of its own stays below it. It exits as the worker did.
"""

import codecs
import contextlib
import faulthandler
import os
import queue
import resource
import signal
import socket
import threading
import time
import traceback
from typing import NoReturn

from tailrace import _process_tree as tree
from tailrace._child import die_with, printable
from tailrace.rollout.scorer import worker
from tailrace.rollout.scorer.protocol import Status

_POLL_SECONDS = 0.02
_SCAN_SECONDS = 0.5
_MOST_DESCENDANTS = 128
_SHOWN_BYTES = 65536
_TAIL_BYTES = 1000


def main(driver: socket.socket) -> NoReturn:
    driver.setblocking(True)  # whatever the driver's default timeout
    page, stderr = socket.recv_fds(driver, 1, 2)[1]
    status = Status.of(page)
    os.close(page)
    tree.adopt_orphans()
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])  # block SIGTERM until it has a handler
    reading, writing = os.pipe()
    supervisor = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            die_with(supervisor)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            faulthandler.enable(os.dup(2))  # a crash's traceback goes to the driver, and not to the terminal
            os.dup2(writing, 1)
            os.dup2(writing, 2)
            for file in reading, writing, stderr:
                os.close(file)
            worker.main(driver, status)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status.pid = pid
    os.close(writing)
    signal.signal(signal.SIGTERM, lambda *_: tree.kill(pid))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    output = _Output(reading, stderr)
    try:
        code = _watch(pid, status)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tree.kill(-pid)
        tree.end_descendants()
        status.cleaned_up = True
    os.write(1, output.tail())
    tree.exit_as(code)


def _watch(pid: int, status: Status) -> int:
    """Return the worker's exit code."""
    scanned, watched = 0.0, [pid]
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return os.waitstatus_to_exitcode(ended[1])
        time.sleep(_POLL_SECONDS)
        if not status.base_memory:
            continue
        if time.monotonic() > scanned + _SCAN_SECONDS:
            children_of, scanned = tree.children(), time.monotonic()
            watched = tree.descendants(os.getpid(), children_of)
            orphans = len(children_of.get(os.getpid(), ())) - 1
            status.has_leftovers = orphans > status.base_orphans or len(watched) > _MOST_DESCENDANTS
        # The limit is for each process: forks share pages, which a sum would count many times.
        if max(map(tree.resident_bytes, watched), default=0) > status.base_memory + status.max_memory:
            status.out_of_memory = True
            tree.kill(pid)


class _Output:
    """Shows the beginning of the worker's output, and keeps its end. A full stderr never holds up the worker."""

    def __init__(self, pipe: int, stderr: int) -> None:
        self._tail = b""
        self._shown: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._read, args=(pipe,), daemon=True),
            threading.Thread(target=self._show, args=(stderr,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def tail(self) -> bytes:
        for thread in self._threads:
            thread.join(0.5)
        return self._tail

    def _read(self, pipe: int) -> None:
        room = _SHOWN_BYTES
        while data := os.read(pipe, 65536):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            if room > 0:
                self._shown.put(data[:room])
                if (room := room - len(data)) <= 0:
                    self._shown.put(b"\n[tailrace shows no more output of this scoring process]\n")
        self._shown.put(b"")

    def _show(self, stderr: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with contextlib.suppress(OSError):
            while data := self._shown.get():
                os.write(stderr, printable(decoder.decode(data)).encode())
