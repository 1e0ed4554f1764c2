"""The driver's side of one scoring process. No method waits."""

import ctypes
import math
import signal
import socket
import tempfile

import msgspec

from tailrace._child import Child
from tailrace._process_tree import kill
from tailrace.rollout.scorer.groups import Sample, Settings
from tailrace.rollout.scorer.protocol import NO_SAMPLE, Answer, Frames, Load, Reply, Request, Status, framed

_CLEAN_UP_SECONDS = 5.0


class Process:
    def __init__(self, settings: Settings, now: float) -> None:
        self.samples: dict[int, Sample] = {}  # sent and not yet answered, in that order
        self.start_by = math.inf  # of the latest `Score`
        self.loaded = self.retired = False
        self.load_error: str | None = None
        self.stopped_at: float | None = None
        self.unsent = bytearray()
        self._settings = settings
        self._stuck: int | None = None  # what `Status.overdue` said, if that is why it was stopped
        self._frames: Frames[Reply] = Frames(msgspec.msgpack.Decoder(Reply))
        with tempfile.TemporaryFile() as page:
            page.truncate(ctypes.sizeof(Status))
            self.status = Status.of(page.fileno())
            self.status.max_memory = settings.max_memory
            self.status.enter(NO_SAMPLE, now, now + settings.start_timeout)
            self._child = Child("tailrace.rollout.scorer.supervisor", signal.SIGTERM)
            self.socket = self._child.socket
            try:
                socket.send_fds(self.socket, [b"."], [page.fileno(), 2])
            except OSError:
                self._child.kill()
                self.socket.close()
                raise
        self.socket.setblocking(False)
        self.send(Load(settings.function, settings.is_async, settings.timeout))

    @property
    def serving(self) -> bool:
        """Whether it takes samples, or will once it has loaded the function."""
        return not self.retired and self.stopped_at is None

    @property
    def ready(self) -> bool:
        return self.loaded and self.serving

    @property
    def ended(self) -> bool:
        return self._child.ended.done()

    def send(self, request: Request) -> None:
        self.unsent += framed(request)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it has died, as `receive` will find
            self.unsent.clear()

    def receive(self) -> list[Reply] | None:
        """All that has arrived, or None once the process has ended."""
        try:
            data = self.socket.recv(1 << 20)
            return self._frames.feed(data) if data else None
        except BlockingIOError:
            return []
        except ConnectionError:
            return None

    def stop(self, now: float, stuck: int | None = None) -> None:
        """Have the supervisor end the worker. Later calls kill a supervisor that takes too long."""
        if self.stopped_at is None:
            self.stopped_at, self._stuck = now, stuck
            self._child.terminate()
        elif now > self.stopped_at + _CLEAN_UP_SECONDS:
            self._child.kill()

    def close(self) -> None:
        self.socket.close()
        if self.status.pid and not self.status.cleaned_up:
            kill(-self.status.pid)

    def why_not_loaded(self) -> str:
        if self.load_error:
            return self.load_error
        if self._stuck is not None:
            return f"it took longer than start_timeout={self._settings.start_timeout:g} seconds"
        return f"the process {self._child.ended.result()}"

    def last_answers(self, now: float) -> list[tuple[Sample, Answer]]:
        """What the end of the process means for its samples: a timeout or crash for at most one, and a rerun.

        If it ends outside any sample's code, as in a callback, with samples 4, 5 and 6 running, each runs again
        in a process of its own. The one whose process then ends again is blamed.
        """
        blamed: int | None = self.status.number if self._stuck is None else self._stuck
        if self.stopped_at is not None and self._stuck is None:
            blamed = None  # the driver had no more use for it
        elif self.status.out_of_memory and self._settings.is_async:
            blamed = NO_SAMPLE  # any of them may hold the memory
        if blamed == NO_SAMPLE:
            for sample in list(self.samples.values())[: None if self._settings.is_async else 1]:
                if sample.isolated:
                    blamed = sample.number
                sample.isolated = True
        seconds = (self.stopped_at or now) - self.status.since
        return [
            (sample, self._fault(number, seconds) if number == blamed else Answer(number, "skipped"))
            for number, sample in self.samples.items()
        ]

    def _fault(self, number: int, seconds: float) -> Answer:
        if self._stuck is not None:
            return Answer(number, "timeout", seconds=seconds)
        reason = f"crashed its process, which {self._child.ended.result()}"
        if self.status.out_of_memory:
            reason = f"took more memory than max_memory={self._settings.max_memory:,} bytes"
        return Answer(number, "crash", reason=reason, seconds=seconds)
