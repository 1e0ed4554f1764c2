"""What a store needs of its transport."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

from tailrace._checks import real_number
from tailrace.errors import DeadlineError, StoreError
from tailrace.store import messages as m

_R = TypeVar("_R", bound=m.Reply)
Pieces = Sequence[bytes | memoryview]  # flat buffers that make one payload
Received = memoryview | None  # a payload, or None if it is lost. A writable one is the receiver's own.
Answer = m.Answer[Received]
GRACE = 5.0  # how long after a deadline a store may still answer, before it counts as stuck
DROP_SECONDS = 5.0  # how long a put without a deadline waits for someone to drop the failed rows in its way


class Channel(ABC):
    """One caller's requests, one at a time. Its claim ends with the `with` block, or when its process dies."""

    @abstractmethod
    def exchange(self, request: m.Request, pieces: Pieces | None, timeout: float | None) -> Answer: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    def __enter__(self) -> Self:
        return self

    def ask(self, request: m.Request, pieces: Pieces | None = None, deadline: float | None = None) -> Answer:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0) + GRACE
        reply, payloads = self.exchange(request, pieces, timeout)
        if isinstance(reply, m.Refused):
            raise m.ERRORS[reply.error](reply.text)
        return reply, payloads

    def wait(self, request: m.Put | m.Claim, until: float | None, stop: Callable[[], bool] = bool) -> m.Reply:
        """Ask again while the answer is `Waiting`, unless the time `until` has passed or `stop()` is true."""
        stuck_since = time.monotonic()
        while True:
            left = m.LONGEST_WAIT if until is None else max(until - time.monotonic(), 0.0)
            request.wait = min(left, m.LONGEST_WAIT)
            reply, _ = self.ask(request, None, until)
            if not isinstance(reply, m.Waiting):
                return reply
            if not left or stop():
                raise DeadlineError(f"timed out waiting for {reply.reason}")
            if not reply.stuck:
                stuck_since = time.monotonic()
            elif until is None and time.monotonic() - stuck_since > DROP_SECONDS:
                raise StoreError(f"there will be no {reply.reason}")


class Link(ABC):
    """A store as one process reaches it. It pickles."""

    name: str  # the same in every process

    @abstractmethod
    def channel(self) -> Channel: ...

    def ask(self, request: m.Request, expected: type[_R]) -> tuple[_R, Sequence[Received]]:
        with self.channel() as channel:
            reply, payloads = channel.ask(request)
        return cast(_R, reply), payloads


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0, 1e9)
