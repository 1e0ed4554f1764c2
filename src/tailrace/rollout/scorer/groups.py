"""A group's samples on their way to its score: retries, the reward `on_timeout`, and failure."""

import contextlib
import math
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from tailrace.rollout.scorer.protocol import Answer


@dataclass(frozen=True, kw_only=True)
class Settings:
    function: bytes
    is_async: bool
    processes: int
    timeout: float
    on_timeout: float | None
    retries: int
    concurrency: int
    max_memory: int
    start_timeout: float


@dataclass(frozen=True)
class Scored:
    """A group's columns, NaN where a sample lacks one. Timeouts and crashes count attempts."""

    columns: dict[str, list[float]]
    seconds: float = 0.0
    timeouts: int = 0
    crashes: int = 0
    failure: str | None = None  # its first line names the sample and the cause


@dataclass(slots=True, eq=False)
class Sample:
    group: "Group"
    row: int
    name: object
    data: bytes
    number: int = 0  # its place among all samples that were submitted
    retried: int = 0
    isolated: bool = False  # its process died of an unknown cause, so it next gets a process to itself
    cancelled_at: float | None = None  # when the dispatcher saw that its group no longer needs it


class Group:
    def __init__(self, size: int, rank: int, settings: Settings) -> None:
        self.rank = rank
        self.future: Future[Scored] = Future()
        self.future.add_done_callback(_notify_cancel)
        self._settings = settings
        self._size = size
        self._rows: dict[int, dict[str, float]] = {}
        self._seconds, self._timeouts, self._crashes = 0.0, 0, 0
        if not size:
            self._finish({"reward": []})

    def record(self, sample: Sample, answer: Answer) -> bool:
        """Return whether the sample must run again."""
        settings, columns = self._settings, answer.columns
        self._seconds += answer.seconds
        if answer.outcome == "skipped":
            return True
        if answer.outcome != "scored":
            self._timeouts += answer.outcome == "timeout"
            self._crashes += answer.outcome == "crash"
            if sample.retried < settings.retries:
                sample.retried += 1
                return True
            if answer.outcome == "error" or settings.on_timeout is None:
                reason = answer.reason or f"had no score within the timeout of {settings.timeout:g} s"
                self._finish({}, f"sample {sample.name!r} {reason}")
                return False
            columns = {"reward": settings.on_timeout}
        self._rows[sample.row] = columns
        if len(self._rows) == self._size:
            rows = [self._rows[row] for row in range(self._size)]
            names = dict.fromkeys(name for row in rows for name in row)
            self._finish({name: [row.get(name, math.nan) for row in rows] for name in names})
        return False

    def abandon(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _finish(self, columns: dict[str, list[float]], failure: str | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled, or failed already
            self.future.set_result(Scored(columns, self._seconds, self._timeouts, self._crashes, failure))


def _notify_cancel(future: Future[Scored]) -> None:
    if future.cancelled():  # `concurrent.futures.wait` sees a cancellation only after this
        future.set_running_or_notify_cancel()
