"""What `Rollout.stream` returns: its batches, whole or in parts. All of it runs on the user's threads.

None of these iterators is a generator, which a deadline or Ctrl-C would end for good: after either, ask again.
Python raises Ctrl-C only around calls, so each marks a batch as given by plain assignments just before it returns.
"""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from tailrace._checks import whole_number
from tailrace.batch import Batch
from tailrace.errors import RolloutError
from tailrace.rollout.assemble import Samples
from tailrace.rollout.handover import Handover, Peeked
from tailrace.rollout.session import in_issue_order


@dataclass(eq=False)
class _Progress:
    """How far the user has come with one batch."""

    placed: list[Samples] = field(default_factory=list)  # the groups that are sure to be in it
    given: int = 0  # how many of those have gone out in parts
    interrupted: bool = False  # the latest wait for it has raised
    batch: Batch | None = None  # once it is taken


class _Cursor:
    """The user's place in a stream, which its iterators share. The work stops once the last of them is dropped."""

    def __init__(self, handover: Handover) -> None:
        self.handover = handover
        self.progress = _Progress()  # of the first batch that is not taken
        self.lock = threading.Lock()  # or two threads would both get the same batch
        runtime, session = handover.runtime, handover.session
        self.stop = weakref.finalize(self, handover.loop.post, lambda: runtime.drop(session))

    def take(self) -> Batch | None:
        """The next batch, or None at the end."""
        progress, following = self.progress, _Progress()
        progress.interrupted = True
        peeked = self._peek() if self.stop.alive else None
        if peeked is None or not peeked.delivery.groups:
            self.stop()
            if peeked is not None:
                self.handover.session.bookmark = peeked.bookmark
            return None
        progress.placed, progress.batch = peeked.placed, peeked.batch
        self.progress, self.handover.session.bookmark = following, peeked.bookmark
        return progress.batch

    def await_part(self, groups: int) -> bool:
        """Wait for the next batch to have `groups` more groups, or all. Returns whether any is left to give."""
        progress = self.progress
        if not self.stop.alive:
            return False
        placed = self.handover.placed(count := progress.given + groups)
        progress.placed = placed if len(placed) >= count else self._peek().placed
        return len(progress.placed) > progress.given

    def _peek(self) -> Peeked:
        """Wait for the next batch without taking it. Raises if the stream has given up."""
        peeked = self.handover.peek()
        cause, counts, failures = peeked.delivery.error, peeked.delivery.counts, peeked.failures
        if not cause and failures and not counts["delivered"]:
            cause = f"no group was delivered; the first failed with: {failures[min(failures)]}"
        if cause:
            self.handover.session.bookmark = peeked.bookmark
            first_line, _, rest = cause.partition("\n")
            states = ", ".join(f"{count} {state}" for state, count in counts.items())
            message = f"{first_line} ({states})\n{rest}".rstrip()
            raise RolloutError(message, self.handover.finished(), failures)
        return peeked


class Stream(Iterator[Batch]):
    """The batches of `Rollout.stream`. After a timeout or Ctrl-C it can be asked again; dropping it stops its work."""

    def __init__(self, handover: Handover) -> None:
        self._cursor = _Cursor(handover)

    def __next__(self) -> Batch:
        with self._cursor.lock:
            batch = self._cursor.take()
        if batch is None:
            raise StopIteration
        return batch

    def in_parts(self, *, groups: int) -> Iterator["Step"]:
        """A step for each batch, which gives it `groups` groups at a time while its slowest samples still run.

            for step in stream.in_parts(groups=8):
                for part in step:
                    accumulate_gradients(part)
                update(step.batch)  # the batch that plain iteration gives

        Where an earlier loop has left a step unfinished, that comes first, with the parts that it had not given.
        """
        return _Steps(self._cursor, whole_number("groups", groups, 1))

    def finished(self) -> Batch:
        """The kept groups that are whole but not yet yielded, for saving what can be saved before giving up."""
        return self._cursor.handover.finished()

    def close(self) -> None:
        """Stop the stream's work."""
        self._cursor.stop()


class Step(Iterator[Batch]):
    """One batch in parts of whole groups, in the order in which their places became sure.

    The batch counts as yielded once its parts have run out, or `batch` has been read.
    """

    def __init__(self, cursor: _Cursor, groups: int) -> None:
        self._cursor: _Cursor | None = cursor  # until the batch is taken, so that a step keeps no work going
        self._progress, self._lock, self._groups = cursor.progress, cursor.lock, groups
        self._assembler = cursor.handover.session.assembler

    def __next__(self) -> Batch:
        progress = self._progress
        with self._lock:
            progress.interrupted = True
            if progress.batch is not None or not (self._cursor and self._cursor.await_part(self._groups)):
                self._whole()
            groups = progress.placed[progress.given : progress.given + self._groups]
            if not groups:
                raise StopIteration
            part = self._assembler.batch(in_issue_order(groups))
            progress.given, progress.interrupted = progress.given + len(groups), False
        return part

    @property
    def batch(self) -> Batch:
        """The whole batch, as plain iteration gives it. It is waited for, and any parts that are left still come."""
        with self._lock:
            return self._whole()

    def _whole(self) -> Batch:
        if self._progress.batch is None and self._cursor:
            self._cursor.take()
        if self._progress.batch is None:  # StopIteration would let the parts so far pass for the whole batch
            raise RolloutError("this stream was closed before the step's batch was whole")
        self._cursor = None
        return self._progress.batch


class _Steps(Iterator[Step]):
    def __init__(self, cursor: _Cursor, groups: int) -> None:
        self._cursor, self._groups = cursor, groups
        self._latest: _Progress | None = None  # of the step that was yielded last

    def __next__(self) -> Step:
        cursor = self._cursor
        with cursor.lock:
            # A step that the user has left is finished for them. One that an error has cut short comes again.
            if cursor.progress is self._latest and not cursor.progress.interrupted:
                cursor.take()
            cursor.await_part(self._groups)
            if not (cursor.stop.alive and cursor.progress.placed):
                cursor.take()
                raise StopIteration
            step = Step(cursor, self._groups)
            self._latest, cursor.progress.interrupted = cursor.progress, False
        return step
