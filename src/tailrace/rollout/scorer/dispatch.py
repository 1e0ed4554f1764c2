"""The thread that gives samples to processes, lowest rank first, and replaces the processes that end.

Quick samples of a plain function go many to a message, since each message costs this thread a wait for the
interpreter's lock. They are only leased: if a process gets 50 and the third hangs, the other 47 go back to the queue
after 0.1 s. The worker reads the same clock and starts none of them later, so no sample runs twice.
"""

import contextlib
import heapq
import itertools
import logging
import math
import select
import socket
import threading
import time
from collections import deque

from tailrace._checks import describe
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.scorer.groups import Sample, Settings
from tailrace.rollout.scorer.process import Process
from tailrace.rollout.scorer.protocol import Answer, Cancel, Reply, Retire, Score, Unstarted

log = logging.getLogger("tailrace")

_TICK_SECONDS = 0.02
_LEASE_SECONDS = 0.1  # how long a sample may wait in a process, behind another
_MOST_SAMPLES, _MOST_BYTES = 256, 1 << 20  # in one message
_CANCELLED_SECONDS = 1.0  # a cancelled sample may run so long before its process is restarted
_BLOCKED_SECONDS = 0.5  # an async worker whose loop has not turned for so long gets no more samples
_RESTART_SECONDS = 5.0  # after a process could not start
_STOP_SECONDS = 15.0


class Dispatcher:
    """Starts its processes at once. Other threads call only `add`, `stop` and `stopped`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._inbox: deque[list[Sample]] = deque()
        self._waiting: list[tuple[int, int, Sample]] = []  # a heap, by rank and number
        self._numbers = itertools.count()
        self._processes: list[Process] = []
        self._mean_seconds = _LEASE_SECONDS  # of a sample, as a moving average
        self._load_error: str | None = None
        self._start_after = 0.0
        self._warned: set[str] = set()
        self._stop_reason: str | None = None
        self._woken = False
        self._wake_in, self._wake_out = socket.socketpair()
        self._wake_out.setblocking(False)
        self._wake_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="tailrace-dispatch", daemon=True)
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self._stop_reason is not None

    def add(self, samples: list[Sample]) -> None:
        self._inbox.append(samples)
        if self.stopped:
            samples[0].group.abandon(RolloutError(str(self._stop_reason)))
        elif not self._woken:
            self._wake()

    def stop(self) -> None:
        """Return when the processes, and all that they started, are gone."""
        self._stop_reason = self._stop_reason or "the Scorer was closed"
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)

    def _wake(self) -> None:
        self._woken = True
        with self._wake_lock, contextlib.suppress(OSError):
            self._wake_out.send(b".")

    def _run(self) -> None:
        try:
            self._start_processes(time.monotonic())
            while not self.stopped:
                self._step()
        except BaseException as error:
            self._stop_reason = f"the Scorer broke: {describe(error)}"
            log.exception("a Scorer broke")
        finally:
            self._shut_down()

    def _step(self) -> None:
        now = self._poll()
        self._read_inbox()
        for process in self._processes:
            self._check(process, now)
        if self._peek():
            self._start_processes(now)
            if self._settings.is_async:
                self._assign_async(now)
            else:
                self._assign_plain()
        if self._load_error and not self._processes:
            self._abandon_waiting(InputError(f"the Scorer's function cannot be loaded: {self._load_error}"))
            self._load_error = None

    def _poll(self) -> float:
        """Wait, then send and receive. Return a time before which every answer that was sent has been read."""
        poll = select.poll()
        poll.register(self._wake_in, select.POLLIN)
        for process in self._processes:
            poll.register(process.socket, select.POLLIN | (select.POLLOUT if process.unsent else 0))
        if not self._waiting and all(one.ready and not one.samples for one in self._processes):
            poll.poll()  # no deadline needs watching
        now = time.monotonic()
        events = dict(poll.poll(_TICK_SECONDS * 1000))
        if self._wake_in.fileno() in events:
            self._wake_in.recv(4096)
            self._woken = False
        for process in list(self._processes):
            event = events.get(process.socket.fileno(), 0)
            if event & select.POLLOUT:
                process.flush()
            if event & ~select.POLLOUT:
                if (replies := process.receive()) is None:
                    self._remove(process, now)
                for reply in replies or ():
                    self._handle(process, reply, now)
        return now

    def _read_inbox(self) -> None:
        while self._inbox:
            for sample in self._inbox.popleft():
                sample.number = next(self._numbers)
                self._queue(sample)

    def _queue(self, sample: Sample) -> None:
        heapq.heappush(self._waiting, (sample.group.rank, sample.number, sample))

    def _peek(self) -> Sample | None:
        """The first waiting sample whose group still wants it."""
        while self._waiting and self._waiting[0][2].group.future.done():
            heapq.heappop(self._waiting)
        return self._waiting[0][2] if self._waiting else None

    def _handle(self, process: Process, reply: Reply, now: float) -> None:
        if isinstance(reply, Answer):
            if reply.outcome == "scored":
                self._mean_seconds += (min(reply.seconds, _LEASE_SECONDS) - self._mean_seconds) / 8
            self._record(process.samples.pop(reply.number), reply)
        elif isinstance(reply, Unstarted):
            if reply.start_by == process.start_by:  # or else that lease was taken back already
                self._take_back(process, keep=0)
        elif isinstance(reply, Retire):
            process.retired = True
        elif reply.error is None:
            process.loaded, self._load_error = True, None
        else:
            process.load_error = reply.error
            process.stop(now)

    def _record(self, sample: Sample, answer: Answer) -> None:
        group, reward = sample.group, self._settings.on_timeout
        if group.future.done():
            return
        lost = answer.outcome in ("timeout", "crash") and sample.retried == self._settings.retries
        if lost and reward is not None and answer.outcome not in self._warned:
            self._warned.add(answer.outcome)
            log.warning(
                "a Scorer gives the reward %g after a %s, and says so only this once: sample %r %s",
                *(reward, answer.outcome, sample.name, answer.reason or "took too long"),
            )
        if group.record(sample, answer):
            self._queue(sample)

    def _take_back(self, process: Process, keep: int) -> None:
        for number in list(process.samples)[keep:]:
            self._queue(process.samples.pop(number))

    def _check(self, process: Process, now: float) -> None:
        """Act on a process's deadlines: its lease, its timeout, and samples that were cancelled."""
        if now > process.start_by:
            self._take_back(process, keep=1)
        if process.stopped_at is not None or (process.retired and not process.samples):
            process.stop(now)
        elif (stuck := process.status.overdue(now)) is not None:
            process.stop(now, stuck)
        elif self._settings.is_async:
            for sample in process.samples.values():
                if sample.cancelled_at is None and sample.group.future.done():
                    sample.cancelled_at = now
                    process.send(Cancel(sample.number))
        if (running := process.samples.get(process.status.number)) and running.group.future.done():
            running.cancelled_at = running.cancelled_at or now
            if now > running.cancelled_at + _CANCELLED_SECONDS:
                process.stop(now)

    def _remove(self, process: Process, now: float) -> None:
        self._processes.remove(process)
        process.close()
        if not process.loaded:
            self._load_error, self._start_after = process.why_not_loaded(), now + _RESTART_SECONDS
        for sample, answer in process.last_answers(now):
            self._record(sample, answer)

    def _start_processes(self, now: float) -> None:
        # After a failed start, try again only beside a process that works. With none left, the groups fail.
        if self._load_error and (now < self._start_after or not any(one.loaded for one in self._processes)):
            return
        wanted = self._settings.processes
        missing = wanted - sum(process.serving for process in self._processes)
        # Retired processes may still be at work, so there may be up to twice as many.
        try:
            for _ in range(min(missing, 2 * wanted - len(self._processes))):
                self._processes.append(Process(self._settings, now))
        except (OSError, RuntimeError) as error:
            self._load_error = f"no process could be started: {describe(error)}"
            self._start_after = now + _RESTART_SECONDS

    def _assign_plain(self) -> None:
        ready = [process for process in self._processes if process.ready]
        share = math.ceil(len(self._waiting) / max(1, len(ready)))
        count = min(share, _MOST_SAMPLES, math.ceil(_LEASE_SECONDS / 2 / (self._mean_seconds + 1e-6)))
        for process in ready:
            if process.samples:
                continue
            size = 0
            while len(process.samples) < count and size < _MOST_BYTES and (sample := self._peek()):
                process.samples[sample.number] = heapq.heappop(self._waiting)[2]
                size += len(sample.data)
            if process.samples:
                process.start_by = time.monotonic() + _LEASE_SECONDS
                leased = [(one.number, one.data) for one in process.samples.values()]
                process.send(Score(leased, process.start_by))

    def _assign_async(self, now: float) -> None:
        given: dict[Process, list[tuple[int, bytes]]] = {
            process: []
            for process in self._processes
            if process.ready and now < process.status.since + _BLOCKED_SECONDS
            if not any(sample.isolated for sample in process.samples.values())
        }
        ready = list(given)
        room = self._settings.concurrency - sum(len(process.samples) for process in self._processes)
        while room > 0 and ready and (sample := self._peek()):
            process = min(ready, key=lambda process: len(process.samples))
            if sample.isolated:
                if process.samples:
                    break
                ready.remove(process)
            process.samples[sample.number] = heapq.heappop(self._waiting)[2]
            given[process].append((sample.number, sample.data))
            room -= 1
        for process, samples in given.items():
            if samples:
                process.send(Score(samples, math.inf))

    def _abandon_waiting(self, error: Exception) -> None:
        while sample := self._peek():
            sample.group.abandon(error)

    def _shut_down(self) -> None:
        while running := [process for process in self._processes if not process.ended]:
            for process in running:
                process.stop(time.monotonic())
            time.sleep(0.005)
        for process in self._processes:
            process.close()
            self._take_back(process, keep=0)
        self._read_inbox()
        self._abandon_waiting(RolloutError(str(self._stop_reason)))
        with self._wake_lock:
            self._wake_in.close()
            self._wake_out.close()
