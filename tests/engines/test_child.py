import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tailrace._child import Child

# No `__main__` guard, and a fork that keeps the socket open after the driver has gone.
DRIVER = """
import os, sys, time
from tailrace._child import Child
child = Child("stuck")
if sys.argv[1] == "working":
    child.socket.recv(1)
if (fork := os.fork()) == 0:
    time.sleep(100)
    os._exit(0)
print(child._process.pid, fork, flush=True)
time.sleep(100)
"""
# On Linux it sleeps with the interpreter's lock held, as native code may.
STUCK = """
import ctypes, sys
def main(parent):
    parent.send(b"!")
    (ctypes.PyDLL if sys.platform == "linux" else ctypes.CDLL)(None).sleep(100)
"""


def ends(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(1000):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.02)
        return False
    return True


@pytest.mark.parametrize("moment", ["starting", "working"])
def test_the_child_dies_with_a_killed_driver(tmp_path, moment):
    (tmp_path / "driver.py").write_text(DRIVER)
    (tmp_path / "stuck.py").write_text(STUCK)
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, tmp_path / "driver.py", moment]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={**os.environ, "TMPDIR": str(scratch)}
    ) as driver:
        child, fork = (psutil.Process(int(pid)) for pid in driver.stdout.readline().split())
        try:
            assert os.getsid(child.pid) != os.getsid(driver.pid)
            driver.kill()
            assert ends(child)
            assert fork.is_running()
            assert not list(scratch.iterdir())
        finally:
            for process in driver, fork, child:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_the_child_outlives_the_thread_that_made_it_and_its_end_is_described(tmp_path, monkeypatch, capfd):
    (tmp_path / "fragile.py").write_text(
        "def main(parent):\n"
        "    parent.send(b'!')\n"
        "    print('noise' * 100_000, flush=True)\n"
        "    raise ValueError(parent.recv(99).decode())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    children = []

    def make():
        children.append(Child("fragile"))
        children[0].socket.recv(1)

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    with children[0].socket as socket:
        socket.send(b"last\x1b words")
        assert socket.recv(1) == b""
    ending = children[0].ended.result(0)
    assert ending.startswith("exited with status 1")
    assert ending.endswith("ValueError: last  words")
    assert len(ending) < 3000
    assert capfd.readouterr() == ("", "")


def test_a_default_timeout_does_not_reach_the_socket(tmp_path, monkeypatch):
    code = "import os\ndef main(parent):\n    parent.send(b'%d' % os.get_blocking(parent.fileno()))"
    (tmp_path / "blocking.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    socket.setdefaulttimeout(0.001)
    try:
        child = Child("blocking")
    finally:
        socket.setdefaulttimeout(None)
    with child.socket:
        assert child.socket.recv(1) == b"1"
