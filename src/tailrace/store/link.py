"""What a store needs of its transport."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tailrace._checks import real_number
from tailrace.errors import DeadlineError, StoreError
from tailrace.store import messages as m

Pieces = Sequence[Any]  # flat buffers that make one payload
GRACE = 5.0  # how long after a deadline a store may still answer, before it counts as stuck
DROP_SECONDS = 5.0  # how long a put without a deadline waits for someone to drop the failed rows in its way


class Session(ABC):
    """One caller's requests, one at a time. Its claim ends when it is closed, or its process dies."""

    @abstractmethod
    def exchange(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> m.Answer:
        """The reply and its payloads, each a buffer, or None if it is lost. A writable one is the caller's."""

    @abstractmethod
    def close(self) -> None: ...

    def ask(
        self, request: m.Request, pieces: Pieces | None = None, deadline: float | None = None
    ) -> tuple[Any, Sequence[Any]]:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0) + GRACE
        reply, payloads = self.exchange(request, pieces, timeout)
        if isinstance(reply, m.Refused):
            raise m.ERRORS[reply.error](reply.text)
        return reply, payloads

    def wait(self, request: m.Put | m.Claim, deadline: float | None, stop: Callable[[], bool] = bool) -> Any:
        """Ask until the answer is not `Waiting`."""
        hopeful = time.monotonic()  # when the wait could last end by itself
        while True:
            left = m.LONGEST_WAIT if deadline is None else max(deadline - time.monotonic(), 0.0)
            request.wait = min(left, m.LONGEST_WAIT)
            reply, _ = self.ask(request, None, deadline)
            if not isinstance(reply, m.Waiting):
                return reply
            if not left or stop():
                raise DeadlineError(f"timed out waiting for {reply.reason}")
            if not reply.stuck:
                hopeful = time.monotonic()
            elif deadline is None and time.monotonic() - hopeful > DROP_SECONDS:
                raise StoreError(f"there will be no {reply.reason}")

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Link(ABC):
    """A store as one process reaches it. It pickles."""

    name: str  # the same in every process

    @abstractmethod
    def session(self) -> Session: ...


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0, 1e9)
