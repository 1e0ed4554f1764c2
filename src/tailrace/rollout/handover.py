"""The user's side of one call: waiting for its batches, within a deadline. All of it runs on the user's threads."""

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
        self.loop.run(self.session.read_all(), self.timeout, self._late)

    def placed(self, count: int) -> list[Samples]:
        """The groups that are sure to be in the next batch, once there are `count` or `peek` would not wait."""
        if self.paused():
            return []
        self.loop.run(self.runtime.wait_for(self.session, count), self.timeout, self._late)
        return self.loop.call(self.session.placed)

    def peek(self, spent: float = 0.0) -> Peeked:
        """Wait for the next batch, for what is left of the timeout after `spent` seconds."""
        if self.paused():
            raise RolloutError("no batch can come inside a `paused` or `asleep` block")
        left = None if self.timeout is None else max(self.timeout - spent, 0)
        ready = self.loop.run(self._closed_batch(), left, self._late)
        if ready is None or ready.account is None:
            if self.session.batching.ended:
                raise RolloutError("this stream is closed: it has failed, or another was opened")
            raise RolloutError(str(self.session.error or self.runtime.pool.outage), self.finished())
        if ready.batch is None:
            ready.batch = self.session.assembler.batch(ready.groups)
        self.accounts.publish(ready.delivery, ready.account)
        return Peeked(
            ready.batch, ready.delivery, ready.placed, ready.account.failures, ready.account.bookmark
        )

    def finished(self) -> Batch:
        """The kept groups that are whole but not taken."""
        return self.session.assembler.batch(self.loop.call(self.session.finished))

    async def _closed_batch(self) -> Ready | None:
        """On the engines' loop."""
        await self.runtime.wait_for(self.session)
        ready = self.session.next_ready()
        if ready and ready.account is None:
            selected = await self.runtime.observe(self.session, ready)
            if ready is self.session.next_ready():  # or the stream was closed meanwhile
                ready.account = self.accounts.close(ready, self.session, self.runtime, selected)
        return ready

    def _late(self) -> str:
        self.session.owner.overdue = True
        return f"waited {self.timeout:g} s for {self.loop.call(self.session.waiting_for)}"
