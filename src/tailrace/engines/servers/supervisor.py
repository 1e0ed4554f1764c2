"""The process between the driver and a launched server. It ends the server's whole tree, however the driver ends.

The kernel signals only a direct child when its parent dies, and a server has children of its own.
The driver sends one line, a `Command`. The server's output goes back over the same socket.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec

from tailrace import _process_tree as tree
from tailrace._child import die_with

GRACE_SECONDS = 3  # between SIGTERM and SIGKILL, for a server to remove its files


class Command(msgspec.Struct):
    arguments: list[bytes]  # bytes, since neither arguments nor variables need be UTF-8
    environment: list[tuple[bytes, bytes]]
    scratch: bytes  # a folder to remove at the end


def main(driver: socket.socket) -> None:
    command = msgspec.json.decode(driver.makefile("rb").readline(), type=Command)
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    tree.adopt_orphans()
    try:
        server = subprocess.Popen(
            command.arguments,
            env=dict(command.environment),
            stdout=driver.fileno(),
            stderr=driver.fileno(),
            process_group=0,
            preexec_fn=partial(die_with, os.getpid()) if sys.platform == "linux" else None,
        )
        while not stops and server.poll() is None:
            time.sleep(0.05)
        tree.kill(-server.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        tree.kill(-server.pid)
        status = server.wait()
        tree.end_descendants()
    finally:
        shutil.rmtree(command.scratch, ignore_errors=True)
    tree.exit_as(status)
