"""Which groups to issue, and which of them form each batch.

A batch is the next `size` kept groups in issue order, so it never depends on which finished first. A group
that started when the user had asked for batch a may join batches up to a + `staleness`; pushed further, it is
discarded unread and issued again in its place. A verdict counts only once all before it are in, but a kept
group's place is sure as soon as the batch has room for it and for all before it that may yet be kept.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.rollout.core.records import Call, Group, Prompt, Turn, Verdict

MARGIN = 1.5  # standard deviations of spare groups, so that about one batch in 15 needs a second round
LEAST_KEEP_RATE = 1 / 16  # bounds the groups in flight, at 16 times those needed
STATES = ("delivered", "filtered", "failed", "discarded")
MEMORY = 512  # roughly how many verdicts the keep rate looks back on


@dataclass(frozen=True, slots=True)
class Delivery:
    """A batch, or with no groups the end of the call."""

    groups: list[Group]
    number: int
    settled: int  # groups that have been delivered, filtered or failed
    counts: dict[str, int]  # groups by state, since the call began
    failures: dict[int, str]  # since the previous delivery
    error: str | None = None  # why the call gave up


class Settled(NamedTuple):
    news: list[Group | Delivery]  # each group whose place is sure, and a delivery after those of its batch
    discarded: list[Group]
    again: list[Group]  # issued in the place of discarded ones


@dataclass(eq=False, kw_only=True)
class Batching(Call):
    """The batches of one call of `generate` (a single batch) or of `stream`."""

    size: int  # groups in a batch
    total: int | None  # groups in all; None for no end, or while a curriculum may choose more
    context: int | None = None
    staleness: int = 0
    max_filtered: float = math.inf  # in a row
    max_failed: float = 1.0  # as a share

    # A resumed call begins further on, as does its `formed`.
    settled: int = 0  # groups that have been delivered, filtered or failed
    counts: Mapping[str, int] = field(default_factory=dict)

    chosen: float = (
        math.inf
    )  # with a curriculum: the groups that it has chosen so far, which alone are issued
    ended: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.asked, self.endless = self.formed - 1, self.total is None
        self._window: deque[Group] = deque()  # issued, from number `settled` on
        self._verdicts: Counter[Verdict | None] = Counter()  # of the window
        self._forming: list[Group] = []
        self._reach = self.settled  # a group with a lower number is in the forming batch if it is kept
        self._claims = 0  # the places that such groups hold, or may yet
        self._sure: list[Group] = []  # not yet reported
        self._failures: dict[int, str] = {}
        self._counts = {state: self.counts.get(state, 0) for state in STATES}
        self._reading: int | None = None  # the first number of the prompts that the shell is reading
        self._streak = 0
        self._unswept = 0
        self._kept = self._judged = 2.0  # the keep rate starts at 1

    @property
    def groups(self) -> Sequence[Group]:
        """Those that are issued and not settled."""
        return self._window

    @property
    def finished(self) -> list[Group]:
        """The kept groups that have not been delivered."""
        return [*self._forming, *(group for group in self._window if group.verdict == "kept")]

    @property
    def keep_rate(self) -> float:
        return max(self._kept / self._judged, LEAST_KEEP_RATE)

    @property
    def reading(self) -> bool:
        return self._reading is not None

    @property
    def needs_choices(self) -> bool:
        """Whether the chosen groups cannot fill the awaited batch, even if all the open ones are kept."""
        unissued = self.chosen - self.settled - len(self._window)
        most = len(self._forming) + self._verdicts["kept"] + self._verdicts[None] + unissued
        return most < self.size and self.formed == self.asked and self.total is None and not self.ended

    def fetch(self) -> range:
        """The numbers of the prompts to read now. There are none until `issue` has answered the last."""
        numbers = range(0) if self.reading else self._wanted()
        if numbers:
            self._reading = numbers.start
        return numbers

    def _wanted(self) -> range:
        batches = self.asked + self.staleness + 1 - self.formed
        missing = batches * self.size - len(self._forming) - self._verdicts["kept"]
        first = self.settled + len(self._window)
        if self.ended or missing <= 0:
            return range(first, first)
        rate = self.keep_rate
        # Earlier batches need no spares of their own: the groups of the next one stand in.
        spare = MARGIN * math.sqrt(missing * (1 - rate)) if batches == 1 else 0
        count = math.ceil((missing + spare) / rate) - self._verdicts[None]
        # Rejects pile up behind a slow group, and each leaves a record.
        count = min(count, int(4 * batches * self.size / LEAST_KEEP_RATE) - len(self._window))
        return range(
            first, int(min(first + count, self.chosen, math.inf if self.total is None else self.total))
        )

    def issue(self, prompts: Sequence[Prompt]) -> list[Group]:
        """Take the prompts that `fetch` named, or the first few of them."""
        first, self._reading = self._reading, None
        if self.ended or first != self.settled + len(self._window):
            return []  # groups before them were discarded meanwhile, and must be issued first
        if self.formed > self.asked + self.staleness:
            return []  # spares of a batch that closed meanwhile, which would be too stale for the next
        groups, rate = [], self.keep_rate
        for prompt in prompts:
            ahead = len(self._forming) + self._verdicts["kept"] + self._verdicts[None] * rate
            group = self._group(
                self.settled + len(self._window), prompt, self.formed + int(ahead / self.size)
            )
            self._window.append(group)
            groups.append(group)
        return groups

    def judge(self, group: Group, verdict: Verdict) -> None:
        self._verdicts[None] -= 1
        self._verdicts[verdict] += 1
        group.verdict = verdict
        self._unswept += 1
        if group.number < self._reach:
            self._claims -= 1
            self._claim(group)
        if verdict != "failed" and not group.prompt.skipped:  # these get no spares
            fade = 1 - 1 / MEMORY
            self._judged = self._judged * fade + 1
            self._kept = self._kept * fade + (verdict == "kept")

    def settle(self) -> Settled:
        """Give their places to the oldest groups that have a verdict."""
        news: list[Group | Delivery] = []
        discarded: list[Group] = []
        again: list[Group] = []
        while not self.ended:
            news += self._newly_sure()
            if not self._window or self._window[0].verdict is None:
                break
            if error := self._settle(self._window.popleft()):
                news.append(self._end(error))
            elif len(self._forming) == self.size:
                news.append(self._deliver())
                self._sweep(discarded, again)
        if not self.ended and self.total is not None and self.settled >= self.total:
            if self._forming:
                news.append(self._deliver())
            news.append(self._end(None))
        # A sweep reads the whole window, so it waits for enough news.
        if not self.ended and self._unswept * 16 > len(self._window):
            self._sweep(discarded, again)
        return Settled(news, discarded, again)

    def _newly_sure(self) -> list[Group]:
        """With a size of 3 and the verdicts (none, filtered, kept, none, kept), group 2 is sure and group 4 is not."""
        while self._claims < self.size and self._reach < self.settled + len(self._window):
            self._claim(self._window[self._reach - self.settled])
            self._reach += 1
        sure, self._sure = self._sure, []
        return sure

    def _claim(self, group: Group) -> None:
        self._claims += group.verdict in (None, "kept")
        if group.verdict == "kept":
            self._sure.append(group)

    def _group(self, number: int, prompt: Prompt, due: int) -> Group:
        budget = prompt.sampling.max_new_tokens if prompt.sampling else self.budget
        if self.context is not None:
            budget = min(budget, self.context - len(prompt.tokens))
        group = Group(self, number, prompt, due, unfinished=self.samples)
        if not self.agents:
            group.turns = [
                Turn(group, index, budget, given=len(prompt.tokens)) for index in range(self.samples)
            ]
        self._verdicts[None] += 1
        return group

    def _settle(self, group: Group) -> str | None:
        """Count a group whose place has come. Returns the reason to give up, if there is one."""
        self.settled += 1
        self._verdicts[group.verdict] -= 1
        if group.verdict == "kept":
            self._forming.append(group)
            self._streak = 0
        elif group.verdict == "filtered":
            self._counts["filtered"] += 1
            # Skipped prompts count only where there is no end, since only there could they go on for ever.
            self._streak += self.endless or not group.prompt.skipped
            if self._streak > self.max_filtered:
                return f"{self._streak} groups in a row were skipped or did not pass `keep`, which is over max_filtered"
        else:
            self._counts["failed"] += 1
            self._failures[group.number] = group.reason
            if self._counts["failed"] > self.max_failed * max(self.settled, 100):
                return (
                    f"too many groups failed for max_failed={self.max_failed}, the last with: {group.reason}"
                )
        return None

    def _sweep(self, discarded: list[Group], again: list[Group]) -> None:
        """Discard the groups that would be too stale.

        With a staleness of 1, a group that started while batch 3 was awaited may join batch 3 or 4. If the kept
        groups before it fill both, it is sampled again.
        """
        self._unswept = 0
        ahead = len(self._forming)
        groups, self._window = self._window, deque()
        for group in groups:
            earliest = self.formed + ahead // self.size
            too_soon = earliest > self.asked + self.staleness
            if too_soon or (group.started is not None and earliest > group.started + self.staleness):
                self._verdicts[group.verdict] -= 1
                self._counts["discarded"] += group.started is not None
                group.verdict = "discarded"
                discarded.append(group)
                if too_soon:
                    continue
                group = self._group(group.number, group.prompt, earliest)
                again.append(group)
            ahead += group.verdict == "kept"
            self._window.append(group)

    def _deliver(self) -> Delivery:
        groups, self._forming, self._claims = self._forming, [], 0
        self._counts["delivered"] += len(groups)
        self.formed += 1
        return self._delivery(groups, self.formed - 1, None)

    def _end(self, error: str | None) -> Delivery:
        self.ended = True
        return self._delivery([], self.formed, error)

    def _delivery(self, groups: list[Group], number: int, error: str | None) -> Delivery:
        failures, self._failures = self._failures, {}
        pending = len(self._window) + len(self._forming)
        return Delivery(groups, number, self.settled, {**self._counts, "pending": pending}, failures, error)
