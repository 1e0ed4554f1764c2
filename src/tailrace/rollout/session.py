"""One call of `generate` or `stream`: its prompts, its groups under way, and its batches until they are taken."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tailrace._checks import describe
from tailrace.batch import Batch
from tailrace.rollout.assemble import Assembler, Samples
from tailrace.rollout.chain import Chain, Completion
from tailrace.rollout.core.batching import Batching, Delivery
from tailrace.rollout.core.records import Group, Prompt, Turn
from tailrace.rollout.engine import Sampling
from tailrace.rollout.meter import Reading
from tailrace.rollout.scores import GroupFunction, Scoring, UserCode
from tailrace.rollout.threads import Worker
from tailrace.rollout.virtual import Owner

READ_SECONDS = 0.25  # after which the prompts read so far go to the engines, without waiting for the rest


class Account(NamedTuple):
    metrics: dict[str, float]
    failures: dict[int, str]
    loads: list[tuple[float, int, int]]


@dataclass(eq=False)
class Ready:
    """A closed batch. Each field is filled once, so that a take that Ctrl-C interrupts can be repeated."""

    delivery: Delivery
    placed: list[Samples] = field(default_factory=list)  # its groups, as their places became sure
    # Where the call stands once this is taken: the last batch that was yielded, and the meter at that moment.
    position: Delivery | None = None
    reading: Reading | None = None
    account: Account | None = None
    batch: Batch | None = None

    @property
    def groups(self) -> list[Samples]:
        return in_issue_order(self.placed)


def in_issue_order(groups: list[Samples]) -> list[Samples]:
    return sorted(groups, key=lambda samples: samples.group.number)


class Session:
    """`taken` is set by the user's thread. All else happens on the engines' loop."""

    def __init__(
        self,
        batching: Batching,
        *,
        prompt: Callable[[int], Prompt],  # by the group's number in the call
        assembler: Assembler,
        sampling: Sampling,
        score: GroupFunction | None,
        keep: GroupFunction | None,
        user: UserCode,
        reading: Reading,
    ) -> None:
        self.batching, self.assembler, self.sampling, self.owner = batching, assembler, sampling, Owner()
        self.scoring = Scoring(score, keep, assembler=assembler, user=user, owner=self.owner)
        self.ready: deque[Ready] = deque()
        self.error: str | None = None  # why its prompts can no longer be read
        before = Delivery([], batching.asked, batching.settled, dict(batching.counts), {})
        self.taken = Ready(before, position=before, reading=reading)
        self._prompt, self._reader, self._virtual = prompt, Worker(user.clock, self.owner), user.clock.virtual
        self._open: dict[Group, Samples] = {}
        self._forming: list[Samples] = []
        self._tasks: dict[Group | None, set[asyncio.Task[None]]] = {}
        self._closed = False

    @property
    def position(self) -> Delivery:
        assert self.taken.position is not None
        return self.taken.position

    async def read_all(self, count: int) -> None:
        """Read all the prompts before any work is spent, and raise the error of a bad one."""
        prompts: list[Prompt] = []
        read = self._prompt

        def read_each() -> None:
            prompts.extend(map(read, itertools.takewhile(lambda _: not self._closed, range(count))))

        await self._reader.call(read_each)
        self._prompt = prompts.__getitem__

    def read(self, numbers: range) -> "asyncio.Future[list[Prompt]]":
        return self._reader.call(partial(self._read, numbers))

    def samples(self, group: Group) -> Samples:
        if (samples := self._open.get(group)) is None:
            samples = self._open[group] = Samples(group, [[] for _ in range(self.batching.samples)])
        return samples

    def completion(self, turn: Turn) -> Completion:
        samples = self.samples(turn.group)
        if (completion := samples.completions.get(turn)) is None:
            group, assembler, chain = turn.group, self.assembler, Chain(turn.group.prompt.tokens)
            sampling = self.sampling if turn.index < assembler.n else replace(self.sampling, temperature=0.0)
            seed = assembler.numbering.seed_for(group.number, turn.index)
            completion = samples.completions[turn] = Completion(
                turn, chain, seed, sampling, assembler.tokenizer, samples.completions.pop
            )
            samples.episodes[turn.index].append(chain)
        return completion

    def spawn(self, work: Coroutine[Any, Any, None], group: Group | None = None) -> None:
        """A task that ends with its group, or with the session."""
        task, tasks = asyncio.create_task(work), self._tasks.setdefault(group, set())
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    def withdraw(self, group: Group) -> None:
        self._open.pop(group, None)
        for task in self._tasks.pop(group, ()):
            task.cancel()

    def place(self, group: Group) -> None:
        self._tasks.pop(group, None)
        self._forming.append(self._open.pop(group))

    def close_batch(self, delivery: Delivery) -> None:
        self.ready.append(Ready(delivery, self._forming if delivery.groups else []))
        if delivery.groups:
            self._forming = []

    def next_ready(self) -> Ready | None:
        if self.ready and self.ready[0] is self.taken:
            taken = self.ready.popleft()
            for group in taken.delivery.groups:
                group.turns = []  # they point back at it, which would leave them to the garbage collector
            taken.placed, taken.batch, taken.delivery = [], None, replace(taken.delivery, groups=[])
        return self.ready[0] if self.ready else None

    def placed(self) -> list[Samples]:
        """The groups that are sure to be in the user's next batch. More are only ever added at the end."""
        ready = self.next_ready()
        return ready.placed if ready else [] if self.batching.ended else self._forming

    def finished(self) -> list[Samples]:
        """The kept groups that the user has not taken."""
        closed = [samples for ready in self.ready if ready is not self.taken for samples in ready.placed]
        waiting = [samples for group, samples in self._open.items() if group.verdict == "kept"]
        return in_issue_order([*closed, *self._forming, *waiting])

    def waiting_for(self) -> str:
        late = [group for group in self.batching.groups if group.verdict is None]
        names = [self.assembler.numbering.group(group.number) for group in late[:5]]
        causes = [f"{len(late)} groups are unfinished, starting with {names}"] if late else []
        if scoring := sum(not group.unfinished for group in late):
            causes.append(f"{scoring} of them are sampled, and wait for `score` or `keep`")
        if acting := [name for group in late for name in self._acting(group)]:
            causes.append(
                f"{len(acting)} episodes are in their agent or wait to begin, starting with {acting[:5]}"
            )
        if self.batching.reading or not late:
            causes.append("prompts are still being read")
        return f"batch {self.position.number + 1}: {'; '.join(causes)}"

    def close(self) -> None:
        self._closed = self.owner.overdue = True
        for task in [task for tasks in self._tasks.values() for task in tasks]:
            task.cancel()
        self._reader.close()
        self.scoring.close()
        self.ready.clear()

    def _acting(self, group: Group) -> list[str]:
        """The ids of the group's unfinished episodes that have no turn open."""
        if not self.batching.agents or (samples := self._open.get(group)) is None:
            return []
        others = {*samples.returned, *(turn.index for turn in samples.completions)}
        return [
            self.assembler.numbering.id(group.number, i)
            for i in range(self.batching.samples)
            if i not in others
        ]

    def _read(self, numbers: range) -> list[Prompt]:
        """On the reader's thread."""
        self.assembler.source.check_size()
        prompts, began = [], time.monotonic()
        for number in numbers:
            try:
                prompts.append(self._prompt(number))
            except Exception as error:  # the sequence may be the user's own
                prompts.append(Prompt(-1, None, (), fault=describe(error)))
            if self._closed or (not self._virtual and time.monotonic() - began > READ_SECONDS):
                break
        return prompts
