"""What `Rollout.stream` returns: its batches, whole or in parts. All of it runs on the user's threads.

None of these iterators is a generator, which a deadline or Ctrl-C would end for good: after either, ask again.
Each hands a thing over with stores that no call follows, so that Ctrl-C loses nothing.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tailrace._checks import whole_number
from tailrace.batch import Batch
from tailrace.errors import RolloutError
from tailrace.rollout.assemble import Assembler, Samples
from tailrace.rollout.loop import Loop
from tailrace.rollout.session import Ready, Session, in_issue_order


@dataclass(eq=False)
class _Progress:
    """How far the user has come with one batch."""

    placed: list[Samples] = field(default_factory=list)
    given: int = 0  # how many of those have gone out in parts
    interrupted: bool = False  # the latest wait for it has raised
    batch: Batch | None = None  # once it is taken


class Stream(Iterator[Batch]):
    """The batches of `Rollout.stream`. Dropping it stops its work."""

    def __init__(
        self,
        session: Session,
        loop: Loop,
        peek: Callable[[], Ready],
        wait: Callable[[int], bool],  # for so many groups, or until `peek` would not wait; false if it cannot
        stop: Callable[[], None],
    ) -> None:
        self._session, self._loop, self._peek, self._wait = session, loop, peek, wait
        self._progress = _Progress()  # of the first batch that is not taken
        self._turn = threading.Lock()  # or two threads would both get the same batch
        self._stop = weakref.finalize(self, stop)

    def __next__(self) -> Batch:
        with self._turn:
            batch = self._take()
        if batch is None:
            raise StopIteration
        return batch

    def in_parts(self, *, groups: int) -> Iterator["Step"]:
        """A step for each batch, which gives it `groups` groups at a time while its slowest samples still run.

        A step iterates over its parts, and its `batch` is what plain iteration gives. Where an earlier loop has
        left a step unfinished, that comes first, with the parts that it had not given.
        """
        return _Steps(self, whole_number("groups", groups, 1))

    def finished(self) -> Batch:
        """The kept groups that are whole but not yet yielded, for saving what can be saved before giving up."""
        return self._session.assembler.batch(self._loop.call(self._session.finished))

    def close(self) -> None:
        """Stop the stream's work."""
        self._stop()

    def _take(self) -> Batch | None:
        """The next batch, or None at the end."""
        progress, following = self._progress, _Progress()
        progress.interrupted = True
        ready = self._peek() if self._stop.alive else None
        if ready is None or not ready.delivery.groups:
            self.close()
            if ready is not None:
                self._session.taken = ready
            return None
        progress.placed, progress.batch = ready.placed, ready.batch
        self._progress, self._session.taken = following, ready
        return progress.batch

    def _await_part(self, groups: int) -> bool:
        """Wait for the next batch to have `groups` more groups, or all. Returns whether any is left to give."""
        progress = self._progress
        if not self._stop.alive:
            return False
        count = progress.given + groups
        placed = self._loop.call(self._session.placed) if self._wait(count) else []
        progress.placed = placed if len(placed) >= count else self._peek().placed
        return len(progress.placed) > progress.given


class Step(Iterator[Batch]):
    """One batch in parts of whole groups, in the order in which their places became sure.

    The batch counts as yielded once its parts have run out, or `batch` has been read.
    """

    def __init__(self, stream: Stream, groups: int) -> None:
        self._stream: Stream | None = stream  # until the batch is taken, so that a step keeps no work going
        self._progress, self._turn, self._groups = stream._progress, stream._turn, groups
        self._assembler: Assembler = stream._session.assembler

    def __next__(self) -> Batch:
        progress = self._progress
        with self._turn:
            progress.interrupted = True
            if progress.batch is not None or not (self._stream and self._stream._await_part(self._groups)):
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
        with self._turn:
            return self._whole()

    def _whole(self) -> Batch:
        if self._progress.batch is None and self._stream:
            self._stream._take()
        if self._progress.batch is None:  # a plain end would pass off some of the groups as the batch
            raise RolloutError("this stream was closed before the step's batch was whole")
        self._stream = None
        return self._progress.batch


class _Steps(Iterator[Step]):
    def __init__(self, stream: Stream, groups: int) -> None:
        self._stream, self._groups = stream, groups
        self._latest: _Progress | None = None  # of the step that was yielded last

    def __next__(self) -> Step:
        stream = self._stream
        with stream._turn:
            # A step that the user has left is finished for them. One that an error has cut short comes again.
            if stream._progress is self._latest and not stream._progress.interrupted:
                stream._take()
            stream._await_part(self._groups)
            if not (stream._stop.alive and stream._progress.placed):
                stream._take()
                raise StopIteration
            step = Step(stream, self._groups)
            self._latest, stream._progress.interrupted = stream._progress, False
        return step
