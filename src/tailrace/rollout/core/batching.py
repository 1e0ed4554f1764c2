"""Which groups to issue, and which of them form each batch.

A batch is the next `size` kept groups in issue order, so it never depends on which finished first. A group
*settles* (is counted, and joins a batch if kept) once it and all before it have a verdict.

Staleness, with a size of 2 and a staleness of 1: asking for batch 0 starts groups 0 to 3, for batches 0 and 1,
and perhaps the spare group 4. If all are kept, group 4 would fall in batch 2, two batches after the one that
was asked for when it started. So it is discarded unread, and issued again once batch 1 is asked for.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.rollout.core.records import Call, Group, Prompt, Turn, Verdict

MARGIN = 1.5  # standard deviations of spare groups, so that about one batch in 15 needs a second round
LEAST_KEEP_RATE = 1 / 16  # bounds the groups in flight, at 16 times those needed
STATES = ("delivered", "filtered", "failed", "discarded")  # in which groups are counted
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
    ready: list[Group | Delivery]  # each group whose place is sure, and a delivery after those of its batch
    discarded: list[Group]
    reissued: list[Group]  # issued in the place of discarded ones


@dataclass(eq=False, kw_only=True)
class Batching(Call):
    """The batches of one call of `generate` (a single batch) or of `stream`."""

    size: int  # groups in a batch
    total: int | None  # groups in all; None for no end, or while a curriculum may choose more
    context: int | None = None
    staleness: int = 0
    max_filtered: float = math.inf  # in a row
    max_failed: float = 1.0  # as a share

    # A resumed call is given these two, and `formed`.
    settled: int = 0  # groups that have been delivered, filtered or failed
    counts: Mapping[str, int] = field(default_factory=dict)

    curriculum: bool = False  # it issues only the groups that a curriculum has chosen
    ended: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.asked, self.endless = self.formed - 1, self.total is None
        self.chosen = math.inf  # how many groups may be issued in all
        if self.curriculum:  # which also decides where the stream ends
            self.chosen, self.total = self.settled, None
        self.groups: deque[Group] = deque()  # issued and not settled, from number `settled` on
        self._verdicts: Counter[Verdict | None] = Counter()  # of `groups`; None counts those that have none
        self._forming: list[Group] = []  # the settled groups of the next batch
        self._cutoff = self.settled  # a group with a lower number is in the forming batch if it is kept
        self._candidates = 0  # of the forming batch: groups below the cutoff that are kept, or may yet be
        self._sure: list[Group] = []  # kept groups below the cutoff that `settle` has not yet reported
        self._failures: dict[int, str] = {}
        self._counts = {state: self.counts.get(state, 0) for state in STATES}
        self._reading: int | None = None  # the first number of the prompts that the shell is reading
        self._filtered_in_a_row = 0
        self._unchecked = 0  # verdicts since the last search for stale groups
        self._kept = self._judged = 2.0  # fading counts, whose ratio is the keep rate; it starts at 1

    @property
    def _issued(self) -> int:
        return self.settled + len(self.groups)

    @property
    def keep_rate(self) -> float:
        return max(self._kept / self._judged, LEAST_KEEP_RATE)

    @property
    def reading(self) -> bool:
        return self._reading is not None

    @property
    def needs_choices(self) -> bool:
        """Whether the chosen groups cannot fill the awaited batch, even if all the open ones are kept."""
        unissued = self.chosen - self._issued
        most = len(self._forming) + self._verdicts["kept"] + self._verdicts[None] + unissued
        return most < self.size and self.formed == self.asked and self.total is None and not self.ended

    def fetch(self) -> range:
        """The numbers of the prompts to read now. There are none until `issue` has answered the last."""
        batches = self.asked + self.staleness + 1 - self.formed  # that may be generated now
        missing = batches * self.size - len(self._forming) - self._verdicts["kept"]
        if self.reading or self.ended or missing <= 0:
            return range(0)
        first, rate = self._issued, self.keep_rate
        # Earlier batches need no spares of their own: the groups of the next one stand in.
        spare = MARGIN * math.sqrt(missing * (1 - rate)) if batches == 1 else 0
        count = math.ceil((missing + spare) / rate) - self._verdicts[None]
        # Filtered groups cannot settle behind a slow one, so their number needs a bound of its own.
        count = min(count, int(4 * batches * self.size / LEAST_KEEP_RATE) - len(self.groups))
        numbers = range(
            first, int(min(first + count, self.chosen, math.inf if self.total is None else self.total))
        )
        self._reading = first if numbers else None
        return numbers

    def issue(self, prompts: Sequence[Prompt]) -> list[Group]:
        """Take the prompts that `fetch` named, or the first few of them."""
        first, self._reading = self._reading, None
        if self.ended or first != self._issued:
            return []  # groups before them were discarded meanwhile, and must be issued first
        if self.formed > self.asked + self.staleness:
            return []  # spares of a batch that closed meanwhile, which would be too stale for the next
        groups, rate = [], self.keep_rate
        for prompt in prompts:
            ahead = len(self._forming) + self._verdicts["kept"] + self._verdicts[None] * rate
            group = self._group(self._issued, prompt, due=self.formed + int(ahead / self.size))
            self.groups.append(group)
            groups.append(group)
        return groups

    def judge(self, group: Group, verdict: Verdict) -> None:
        self._verdicts[None] -= 1
        self._verdicts[verdict] += 1
        group.verdict = verdict
        self._unchecked += 1
        if group.number < self._cutoff:
            self._candidates -= 1
            self._add_candidate(group)
        if verdict != "failed" and not group.prompt.skipped:  # the keep rate is that of `keep` alone
            fade = 1 - 1 / MEMORY
            self._judged = self._judged * fade + 1
            self._kept = self._kept * fade + (verdict == "kept")

    def settle(self) -> Settled:
        """Settle the oldest groups that have a verdict, and say what follows from that."""
        result = Settled([], [], [])
        while not self.ended:
            result.ready.extend(self._newly_sure())
            if not self.groups or self.groups[0].verdict is None:
                break
            if error := self._settle(self.groups.popleft()):
                result.ready.append(self._end(error))
            elif len(self._forming) == self.size:
                result.ready.append(self._deliver())
                self._discard_stale(result)
        if not self.ended and self.total is not None and self.settled >= self.total:
            if self._forming:
                result.ready.append(self._deliver())
            result.ready.append(self._end(None))
        # Discarding early only saves work, and reads every group, so it waits for enough new verdicts.
        if not self.ended and self._unchecked * 16 > len(self.groups):
            self._discard_stale(result)
        return result

    def _newly_sure(self) -> list[Group]:
        """The kept groups that are now sure to be in the forming batch, however the open ones before them end.

        With a size of 3 and the verdicts (open, filtered, kept, open, kept), group 2 is sure and group 4 is not.
        """
        while self._candidates < self.size and self._cutoff < self._issued:
            self._add_candidate(self.groups[self._cutoff - self.settled])
            self._cutoff += 1
        sure, self._sure = self._sure, []
        return sure

    def _add_candidate(self, group: Group) -> None:
        self._candidates += group.verdict in (None, "kept")
        if group.verdict == "kept":
            self._sure.append(group)

    def _group(self, number: int, prompt: Prompt, due: int) -> Group:
        budget = prompt.sampling.max_new_tokens if prompt.sampling else self.budget
        if self.context is not None:
            budget = min(budget, self.context - len(prompt.tokens))
        group = Group(self, number, prompt, due, unfinished=self.samples)
        if not self.agents:
            given = len(prompt.tokens)
            group.turns = [Turn(group, index, budget, given=given) for index in range(self.samples)]
        self._verdicts[None] += 1
        return group

    def _settle(self, group: Group) -> str | None:
        """Count the oldest group. Returns the reason to give up, if there is one."""
        self.settled += 1
        self._verdicts[group.verdict] -= 1
        if group.verdict == "kept":
            self._forming.append(group)
            self._filtered_in_a_row = 0
        elif group.verdict == "filtered":
            self._counts["filtered"] += 1
            # Skipped prompts count only where there is no end, since only there could they go on for ever.
            self._filtered_in_a_row += self.endless or not group.prompt.skipped
            if (count := self._filtered_in_a_row) > self.max_filtered:
                return (
                    f"{count} groups in a row were skipped or did not pass `keep`, which is over max_filtered"
                )
        else:
            self._counts["failed"] += 1
            self._failures[group.number] = group.reason
            if self._counts["failed"] > self.max_failed * max(self.settled, 100):
                return (
                    f"too many groups failed for max_failed={self.max_failed}, the last with: {group.reason}"
                )
        return None

    def _discard_stale(self, result: Settled) -> None:
        """Discard each group whose earliest possible batch is too late for it, as in the example at the top."""
        self._unchecked = 0
        ahead = len(self._forming)
        groups, self.groups = self.groups, deque()
        for group in groups:
            earliest = self.formed + ahead // self.size
            too_soon = earliest > self.asked + self.staleness  # even a fresh start would be too stale
            if too_soon or (group.started is not None and earliest > group.started + self.staleness):
                self._verdicts[group.verdict] -= 1
                self._counts["discarded"] += group.started is not None
                group.verdict = "discarded"
                result.discarded.append(group)
                if too_soon:
                    continue
                group = self._group(group.number, group.prompt, earliest)
                result.reissued.append(group)
            ahead += group.verdict == "kept"
            self.groups.append(group)

    def _deliver(self) -> Delivery:
        groups, self._forming, self._candidates = self._forming, [], 0
        self._counts["delivered"] += len(groups)
        self.formed += 1
        return self._delivery(groups, self.formed - 1, None)

    def _end(self, error: str | None) -> Delivery:
        self.ended = True
        return self._delivery([], self.formed, error)

    def _delivery(self, groups: list[Group], number: int, error: str | None) -> Delivery:
        failures, self._failures = self._failures, {}
        pending = len(self.groups) + len(self._forming)
        return Delivery(groups, number, self.settled, {**self._counts, "pending": pending}, failures, error)
