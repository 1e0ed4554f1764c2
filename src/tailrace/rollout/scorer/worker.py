"""The process that runs the user's function, in its main thread."""

import contextlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from tailrace import _process_tree as tree
from tailrace._dynamic import Row
from tailrace.rollout.scorer import protocol, results
from tailrace.rollout.scorer.protocol import Answer, Frames, Reply, Request, Score, Status

HEARTBEAT_SECONDS = 0.25
_IDLE_GRACE_SECONDS = 2.0


class Worker:
    """What plain and async functions share: the socket to the driver, and the decision to retire."""

    def __init__(self, driver: socket.socket, status: Status) -> None:
        self.socket, self.status = driver, status
        self.timeout = 0.0
        self.retired = False
        self._pid = os.getpid()
        self._poll = select.poll()
        self._poll.register(driver, select.POLLIN)
        self._frames: Frames[Request] = Frames(msgspec.msgpack.Decoder(Request))

    def receive(self) -> list[Request]:
        """What has arrived, without waiting."""
        try:
            data = self.socket.recv(1 << 18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        if not data:
            os._exit(0)
        return self._frames.feed(data)

    def wait(self) -> list[Request]:
        self._poll.poll(HEARTBEAT_SECONDS * 1000)
        return self.receive()

    def send(self, reply: Reply) -> None:
        self.socket.sendall(protocol.framed(reply))

    def idle(self, now: float) -> None:
        """No sample runs. If this is not said again in time, something that a sample left has hung the process."""
        self.status.enter(protocol.NO_SAMPLE, now, now + self.timeout + _IDLE_GRACE_SECONDS)

    def exit_if_forked(self, error: BaseException | None) -> None:
        """A fork that comes back out of the user's function must not go on as a second worker."""
        if os.getpid() != self._pid:
            code = error.code or 0 if isinstance(error, SystemExit) else int(error is not None)
            os._exit(code if isinstance(code, int) else 1)

    def answer(self, answer: Answer) -> None:
        # Retire goes first, or the driver could send more work in between.
        self.retire_if_unhealthy(answer.outcome in ("crash", "timeout"))
        self.send(answer)

    def retire_if_unhealthy(self, faulted: bool = False) -> None:
        """Ask to be replaced. A leak does that at half the memory limit, so that a slow one never costs a sample."""
        leaked = _peak_bytes() - self.status.base_memory > self.status.max_memory / 2
        if not self.retired and (faulted or leaked or self.status.has_leftovers):
            self.retired = True
            self.send(protocol.Retire())


def main(driver: socket.socket, status: Status) -> None:
    driver.set_inheritable(False)
    os.register_at_fork(after_in_child=driver.close)
    # Output is flushed line by line, since a worker is always ended by a signal.
    sys.stdout, sys.stderr = (
        os.fdopen(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2)
    )
    with contextlib.suppress(OSError):  # short of memory, Linux should end this rather than the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    worker = Worker(driver, status)
    while not (requests := worker.wait()):
        pass
    (load,) = requests
    assert isinstance(load, protocol.Load)
    worker.timeout = load.timeout
    try:
        function = pickle.loads(load.function)
    except BaseException as error:
        worker.exit_if_forked(error)
        worker.send(protocol.Loaded(results.with_traceback(error)))
        return
    worker.exit_if_forked(None)
    if load.is_async:
        from tailrace.rollout.scorer.async_worker import AsyncWorker

        serve = AsyncWorker(worker, function).serve
    else:
        serve = _PlainWorker(worker, function).serve
    status.base_orphans = max(0, len(tree.children().get(os.getppid(), ())) - 1)
    status.base_memory = _peak_bytes()
    worker.idle(time.monotonic())
    worker.send(protocol.Loaded(None))
    serve()


class _PlainWorker:
    def __init__(self, worker: Worker, function: Callable[[Row], object]) -> None:
        self._worker, self._function = worker, function
        self._run_async: Callable[[Awaitable[object]], object] | None = None

    def serve(self) -> None:
        worker = self._worker
        while True:
            worker.idle(time.monotonic())
            worker.retire_if_unhealthy()
            for request in worker.wait():
                if isinstance(request, Score):
                    self._score_all(request)

    def _score_all(self, request: Score) -> None:
        worker = self._worker
        for index, (number, sample) in enumerate(request.samples):
            # The clock is read after the last answer went out. So once `start_by` has passed, the driver knows
            # that only the first unanswered sample can be running, and gives the rest to other processes.
            now = time.monotonic()
            if worker.retired or (index and now > request.start_by):
                worker.send(protocol.Unstarted(request.start_by))
                return
            worker.status.enter(number, now, now + worker.timeout)
            answer = self._score(number, sample)
            signal.alarm(0)  # an alarm that the function left would hit the next sample
            worker.idle(ended := time.monotonic())
            answer.seconds = ended - now
            worker.answer(answer)

    def _score(self, number: int, sample: bytes) -> Answer:
        try:
            result = self._function(pickle.loads(sample))
            if isinstance(result, Awaitable):  # as from a lambda around an async function
                if self._run_async is None:
                    import asyncio

                    self._run_async = asyncio.new_event_loop().run_until_complete
                result = self._run_async(result)
            self._worker.exit_if_forked(None)
            return results.returned(number, result)
        except BaseException as error:
            self._worker.exit_if_forked(error)
            return results.raised(number, error)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
