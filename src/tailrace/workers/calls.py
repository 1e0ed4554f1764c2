"""The driver's side of a group. Calls run one at a time, in order, so the ranks' collectives pair up."""

import contextlib
import os
import pickle
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any

from tailrace.errors import DeadlineError, WorkerError
from tailrace.workers.host import Failure

if TYPE_CHECKING:
    from tailrace.workers import actors, local

_CAUSE_SECONDS = 1  # after one rank raises, to see whether another has died and so broken its collective
_STRAGGLER_SECONDS = 3  # for ranks that still run a failed call, before the next call is refused


class Call(Future[object]):
    """A future that says what it waited for."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.replies: dict[int, Future[bytes]] = {}
        self._process = os.getpid()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if os.getpid() != self._process and not self.done():
            raise _forked(self)
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> object:
        with contextlib.suppress(TimeoutError):
            self.exception(timeout)
        if not self.done():
            what = _ranks(late) if (late := self.late()) else "its turn"
            raise DeadlineError(f"{self.name} did not finish in {timeout} s: it waits for {what}")
        return super().result()

    def late(self) -> list[int]:
        return [rank for rank, reply in self.replies.items() if not reply.done()]


class CallQueue:
    """Runs calls in a thread of its own, and stops `ranks` when it is closed or one of them dies."""

    def __init__(self, ranks: "local.Ranks | actors.Ranks") -> None:
        self._ranks = ranks
        self._process = os.getpid()
        self._queue: queue.SimpleQueue[tuple[Call, Callable[[Call], object]] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._ended: Future[str] = Future()  # with the reason
        self._last = Call("")  # the last call that reached the ranks
        threading.Thread(target=self._serve, name=__name__, daemon=True).start()

    def submit(self, name: str, work: Callable[[Call], object]) -> Call:
        call = Call(name)
        if os.getpid() != self._process:
            raise _forked(call)
        with self._lock:
            self._check_open(call)
            self._queue.put((call, work))
        return call

    def ask(self, call: Call, messages: Mapping[int, bytes]) -> list[object]:
        """Each rank's answer to its message, or the first failure."""
        self._check_open(call)
        self._last = last = Call(call.name)  # not `call` itself, whose error would keep the group alive
        replies = {rank: self._ranks.ask(rank, message) for rank, message in messages.items()}
        call.replies = last.replies = replies
        answers: dict[int, object] = {}
        failure: WorkerError | None = None
        while waiting := {reply: rank for rank, reply in replies.items() if rank not in answers}:
            events: list[Future[Any]] = [*waiting, self._ended]
            done = wait(events, _CAUSE_SECONDS if failure else None, FIRST_COMPLETED).done
            self._check_open(call)
            if not done:
                break
            for rank in sorted(waiting[reply] for reply in done):
                if error := replies[rank].exception():
                    self.close(f"rank {rank} {error}")
                    raise WorkerError(f"{call.name} failed: rank {rank} {error}", rank)
                answer = answers[rank] = pickle.loads(replies[rank].result())
                if failure is None and isinstance(answer, Failure):
                    failure = _error(call, rank, answer)
        call.replies = last.replies = {rank: reply for rank, reply in replies.items() if rank not in answers}
        if failure:
            raise failure
        return [answers[rank] for rank in messages]

    def close(self, why: str = "it was closed") -> None:
        if os.getpid() != self._process:  # a fork shares the sockets, and would end its parent's workers
            return
        with self._lock:
            if not self._ended.done():
                self._ended.set_result(why)
                self._queue.put(None)
                self._ranks.stop(idle=not self._last.replies)

    def _check_open(self, call: Call) -> None:
        if self._ended.done():
            raise WorkerError(f"{call.name} cannot finish, since the group has ended: {self._ended.result()}")

    def _serve(self) -> None:
        while item := self._queue.get():
            self._run(*item)
            del item  # or it would keep the group alive, which closes when its last reference goes

    def _run(self, call: Call, work: Callable[[Call], object]) -> None:
        if not call.set_running_or_notify_cancel():
            return
        try:
            # A rank that was left in a collective would pair it with the wrong one of this call.
            wait(self._last.replies.values(), _STRAGGLER_SECONDS)
            self._check_open(call)
            if late := self._last.late():
                raise WorkerError(
                    f"{call.name} cannot start: {self._last.name} failed, and still runs on {_ranks(late)}. "
                    "If it waits there in a collective, close the group",
                    late[0],
                )
            call.set_result(work(call))
        except Exception as error:
            call.set_exception(error)


def _error(call: Call, rank: int, failure: Failure) -> WorkerError:
    error = WorkerError(f"{call.name} failed on rank {rank}:\n{failure.traceback.rstrip()}", rank)
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(failure.error or b"")
    return error


def _forked(call: Call) -> WorkerError:
    return WorkerError(f"{call.name} cannot finish in a forked process: a group works only where it was made")


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
