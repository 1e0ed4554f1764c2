"""The user's side of one call: waiting for its batches, within a deadline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tailrace.batch import Batch
from tailrace.errors import RolloutError
from tailrace.rollout.accounts import Accounts
from tailrace.rollout.assemble import Samples
from tailrace.rollout.core.batching import Delivery
from tailrace.rollout.loop import Loop
from tailrace.rollout.runtime import Runtime
from tailrace.rollout.session import Bookmark, Ready, Session


class Peeked(NamedTuple):
    """A session's next batch. It counts as taken only once its `bookmark` has become the session's."""

    batch: Batch
    delivery: Delivery
    placed: list[Samples]
    failures: dict[int, str]
    bookmark: Bookmark


@dataclass(frozen=True)
class Handover:
    session: Session
    loop: Loop
    runtime: Runtime
    accounts: Accounts
    timeout: float | None
    paused: Callable[[], bool]  # whether this thread is in a `paused` or `asleep` block

    def read_all(self) -> None:
        """Read all the prompts before any work is spent, and raise the error of a bad one."""
        self.loop.run(self.session.read_all(), self.timeout, self._timed_out)

    def placed(self, count: int) -> list[Samples]:
        """Wait until `count` groups are sure to be in the next batch, or `peek` would not wait, and return them."""
        if self.paused():
            return []
        self.loop.run(self.runtime.wait_for(self.session, count), self.timeout, self._timed_out)
        return self.loop.call(self.session.placed)

    def peek(self, spent: float = 0.0) -> Peeked:
        """Wait for the next batch, for what is left of the timeout after `spent` seconds."""
        if self.paused():
            raise RolloutError("no batch can come inside a `paused` or `asleep` block")
        left = None if self.timeout is None else max(self.timeout - spent, 0)
        ready = self.loop.run(self._closed_batch(), left, self._timed_out)
        if ready is None or ready.account is None or ready.bookmark is None:
            if self.session.batching.ended:
                raise RolloutError("this stream is closed: it has failed, or another was opened")
            raise RolloutError(str(self.session.error or self.runtime.pool.outage), self.finished())
        if ready.batch is None:
            ready.batch = self.session.assembler.batch(ready.groups)
        self.accounts.publish(ready.delivery, ready.account)
        return Peeked(ready.batch, ready.delivery, ready.placed, ready.account.failures, ready.bookmark)

    def finished(self) -> Batch:
        """The kept groups that are whole but not taken."""
        return self.session.assembler.batch(self.loop.call(self.session.finished))

    async def _closed_batch(self) -> Ready | None:
        """Wait for the next batch, show it to the curriculum and account for it. It runs on the engines' loop."""
        await self.runtime.wait_for(self.session)
        ready = self.session.next_ready()
        if ready and ready.account is None:
            selected = await self.runtime.observe(self.session, ready)
            if ready is self.session.next_ready():  # it is not if the stream was closed meanwhile
                self.accounts.close(ready, self.session, self.runtime, selected)
        return ready

    def _timed_out(self) -> str:
        """A deadline has passed: note that the user's code may be stuck, and say what was waited for."""
        self.session.owner.overdue = True
        return f"waited {self.timeout:g} s for {self.loop.call(self.session.waiting_for)}"
