"""A child process that never outlives its parent, with a private socket between the two.

The child is a fresh interpreter, so the parent's `__main__` is never run again. It has a session of its own,
so Ctrl-C reaches only the parent. Neither the socket nor the file of its output has a name to leave behind.
"""

import contextlib
import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from threading import Thread

_PR_SET_PDEATHSIG = 1
_TAIL_BYTES = 2000


class Child:
    """Runs `main(socket)` of `module`. The caller closes `socket`, which ends when the child does.

    The child gets `death_signal` when its parent dies. One that must clean up asks for a signal that it can catch.
    """

    def __init__(self, module: str, death_signal: int = signal.SIGKILL) -> None:
        self._death_signal = int(death_signal)
        self.socket, theirs = socket.socketpair()
        for end in self.socket, theirs:  # after `socket.setdefaulttimeout`, a read would not wait
            end.setblocking(True)
        self.ended: Future[str] = Future()  # how it ended, and its last output
        self.ended.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for all
        started: Future[subprocess.Popen[bytes]] = Future()
        Thread(target=self._supervise, args=(module, theirs, started), name=module, daemon=True).start()
        self._process = started.result()

    def kill(self) -> None:
        self._process.kill()

    def terminate(self) -> None:
        self._process.terminate()

    def _supervise(
        self, module: str, theirs: socket.socket, started: Future[subprocess.Popen[bytes]]
    ) -> None:
        # Linux kills the child when the *thread* that started it ends, so this one outlasts the child.
        with theirs, contextlib.ExitStack() as stack:
            try:
                output = stack.enter_context(tempfile.TemporaryFile())
                numbers = theirs.fileno(), os.getpid(), self._death_signal
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, module, *map(str, numbers)],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except Exception as error:
                self.socket.close()
                started.set_exception(error)
                return
            started.set_result(process)
            status = process.wait()
            output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
            self.ended.set_result(_describe_exit(status, output.read().decode(errors="replace").strip()))
            # Closing the child's end would not end the socket, since a fork of this process may hold a copy.
            with contextlib.suppress(OSError):
                theirs.shutdown(socket.SHUT_RDWR)


def _describe_exit(status: int, output: str) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"{how}. Its last output:\n{printable(output)}" if output else how


def printable(text: str) -> str:
    """The text without what a terminal would take for a command."""
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)


def die_with(parent: int, death_signal: int = signal.SIGKILL) -> None:
    """Have this process signalled when `parent` ends."""

    # The socket cannot show the parent's death: its forks keep that open, and a busy child does not read.
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), death_signal)

    if death_signal != signal.SIGKILL:  # the parent may have ignored or blocked it
        signal.signal(death_signal, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [death_signal])
    # The kernel's signal works even while native code holds the interpreter's lock.
    armed = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(death_signal)) == 0
    if not armed or os.getppid() != parent:
        Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    die_with(int(sys.argv[3]), int(sys.argv[4]))
    importlib.import_module(sys.argv[1]).main(socket.socket(fileno=int(sys.argv[2])))
