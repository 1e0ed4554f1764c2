"""One call of `generate` or `stream`: its prompts, its groups under way, and its batches until they are taken.

A kept group is *open* while it is sampled and scored, *placed* once it is sure to be in the forming batch, and
*ready* with that whole batch. The user's thread *takes* a ready batch by making its bookmark the session's.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tailrace.batch import Batch
from tailrace.rollout.assemble import Assembler, Samples
from tailrace.rollout.chain import Chain, Completion
from tailrace.rollout.core.batching import Batching, Delivery
from tailrace.rollout.core.records import Group, Prompt, Turn
from tailrace.rollout.curriculum import Selection
from tailrace.rollout.meter import Load, Reading
from tailrace.rollout.scores import Scoring
from tailrace.rollout.sources import read_or_fault
from tailrace.rollout.state import Selected
from tailrace.rollout.threads import Worker

READ_SECONDS = 0.25  # after which the prompts read so far go to the engines, without waiting for the rest


@dataclass(frozen=True, eq=False)
class Bookmark:
    """Where a call stands once the user has taken a batch."""

    position: Delivery  # that batch, without its groups
    reading: Reading  # the meter's, at that moment
    selected: Selected | None


class Account(NamedTuple):
    """What `Rollout` shows of a batch."""

    metrics: dict[str, float]
    failures: dict[int, str]
    loads: list[Load]


@dataclass(eq=False)
class Ready:
    """A closed batch. Its last three fields are made once, so that a take that Ctrl-C cuts short can be repeated."""

    delivery: Delivery
    placed: list[Samples]  # its groups, in the order in which they were placed
    filtered: list[Samples]  # for a curriculum: the groups that `keep` dropped on the way to it
    account: Account | None = None
    bookmark: Bookmark | None = None
    batch: Batch | None = None

    @property
    def groups(self) -> list[Samples]:
        return in_issue_order(self.placed)


def in_issue_order(groups: list[Samples]) -> list[Samples]:
    return sorted(groups, key=lambda samples: samples.group.number)


class Session:
    """Only `bookmark` is set by the user's thread. All else happens on the engines' loop."""

    def __init__(
        self,
        batching: Batching,
        assembler: Assembler,
        prompt: Callable[[int], Prompt],  # by the group's number in the call
        scoring: Scoring,
        selection: Selection | None,
        reading: Reading,
    ) -> None:
        self.batching, self.assembler, self.scoring, self.selection = batching, assembler, scoring, selection
        self.owner, clock = scoring.owner, scoring.user.clock
        self.reader = Worker(clock, self.owner)  # the thread for the prompts and the curriculum
        self.error: str | None = None  # why its prompts can no longer be read
        before = Delivery([], batching.asked, batching.settled, dict(batching.counts), {})
        self.bookmark = Bookmark(before, reading, selection.initial if selection else None)
        self._prompt, self._virtual = prompt, clock.virtual
        self._ready: deque[Ready] = deque()
        self._open: dict[Group, Samples] = {}
        self._forming: list[Samples] = []  # the placed groups
        self._filtered: list[Samples] = []  # those that a curriculum has yet to see
        self._tasks: dict[Group | None, set[asyncio.Task[None]]] = {}

    async def read_all(self) -> None:
        """Read every prompt now, so that a bad one raises before any work is spent."""
        numbers = itertools.takewhile(lambda _: not self.owner.closed, range(len(self.assembler.source)))
        prompts = await self.reader.call(lambda: list(map(self._prompt, numbers)))
        self._prompt = prompts.__getitem__

    def read(self, numbers: range) -> "asyncio.Future[list[Prompt]]":
        return self.reader.call(partial(self._read, numbers))

    def samples(self, group: Group) -> Samples:
        if (samples := self._open.get(group)) is None:
            samples = self._open[group] = Samples(group, [[] for _ in range(self.batching.samples)])
        return samples

    def completion(self, turn: Turn) -> Completion:
        samples = self.samples(turn.group)
        if (completion := samples.completions.get(turn)) is None:
            group, assembler, chain = turn.group, self.assembler, Chain(turn.group.prompt.tokens)
            sampling = group.prompt.sampling or assembler.sampling
            if turn.index == assembler.n:  # the baseline
                sampling = replace(sampling, temperature=0.0)
            seed = assembler.numbering.seed_for(group.number, turn.index)
            completion = samples.completions[turn] = Completion(
                turn, chain, seed, sampling, assembler.tokenizer, samples.completions.pop
            )
            samples.episodes[turn.index].append(chain)
        return completion

    def spawn(self, work: Coroutine[object, None, None], group: Group | None = None) -> None:
        """A task that ends with its group, or with the session."""
        task, tasks = asyncio.create_task(work), self._tasks.setdefault(group, set())
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    def withdraw(self, group: Group) -> None:
        samples = self._open.pop(group, None)
        if samples and self.selection and group.verdict == "filtered":
            self._filtered.append(samples)
        for task in self._tasks.pop(group, ()):
            task.cancel()

    def place(self, group: Group) -> None:
        self._tasks.pop(group, None)
        self._forming.append(self._open.pop(group))

    def close_batch(self, delivery: Delivery) -> None:
        filtered = [one for one in self._filtered if one.group.verdict == "filtered"]  # not discarded since
        self._filtered = [one for one in filtered if one.group.number >= delivery.settled]
        settled = [one for one in filtered if one.group.number < delivery.settled]
        self._ready.append(Ready(delivery, self._forming if delivery.groups else [], settled))
        if delivery.groups:
            self._forming = []

    def next_ready(self) -> Ready | None:
        """The oldest closed batch that the user has not taken."""
        if self._ready and self._ready[0].bookmark is self.bookmark:
            for group in self._ready.popleft().delivery.groups:
                group.turns = []  # turns point back at their group, a cycle that only the garbage collector frees
        return self._ready[0] if self._ready else None

    def placed(self) -> list[Samples]:
        """The groups that are sure to be in the user's next batch. More are only ever added at the end."""
        ready = self.next_ready()
        return ready.placed if ready else [] if self.batching.ended else self._forming

    def finished(self) -> list[Samples]:
        """The kept groups that the user has not taken."""
        self.next_ready()
        closed = [samples for ready in self._ready for samples in ready.placed]
        waiting = [samples for group, samples in self._open.items() if group.verdict == "kept"]
        return in_issue_order([*closed, *self._forming, *waiting])

    def waiting_for(self) -> str:
        """What holds up the next batch, for a `DeadlineError`."""
        late = [group for group in self.batching.groups if group.verdict is None]
        names = [self.assembler.numbering.group(group.number) for group in late[:5]]
        causes = [f"{len(late)} groups are unfinished, starting with {names}"] if late else []
        if scoring := sum(not group.unfinished for group in late):
            causes.append(f"{scoring} of them are sampled, and wait for `score` or `keep`")
        if acting := [name for group in late for name in self._in_agent(group)]:
            causes.append(
                f"{len(acting)} episodes are in their agent or wait to begin, starting with {acting[:5]}"
            )
        if self.batching.reading or not late:
            curriculum = ", or the curriculum is at work" if self.selection else ""
            causes.append(f"prompts are still being read{curriculum}")
        return f"batch {self.bookmark.position.number + 1}: {'; '.join(causes)}"

    def close(self) -> None:
        self.owner.closed = self.owner.overdue = True
        for task in [task for tasks in self._tasks.values() for task in tasks]:
            task.cancel()
        self.reader.close()
        self.scoring.close()
        self._ready.clear()

    def _in_agent(self, group: Group) -> list[str]:
        """The ids of the group's unfinished episodes that have no turn open."""
        if not self.batching.agents or (samples := self._open.get(group)) is None:
            return []
        others = {*samples.returned, *(turn.index for turn in samples.completions)}
        name = partial(self.assembler.numbering.id, group.number)
        return [name(index) for index in range(self.batching.samples) if index not in others]

    def _read(self, numbers: range) -> list[Prompt]:
        """These groups' prompts, or the first few if that is slow. It runs on the reader thread."""
        self.assembler.source.check_size()
        prompts, began = [], time.monotonic()
        for number in numbers:
            prompts.append(read_or_fault(self._prompt, number))
            if self.owner.closed or (not self._virtual and time.monotonic() - began > READ_SECONDS):
                break
        return prompts
