"""The rollout's core: events in, commands out. It does no I/O and reads no clock.

A shell reports events through the methods, then carries out `commands()` until none are left. It answers each
`Fetch` with `issue` at once, each `Start` with exactly one `end`, and each `Score` with `judge`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tailrace.rollout.engine import Specs
from tailrace.rollout.job import Delivery, Job
from tailrace.rollout.policies import choose
from tailrace.rollout.records import Group, Prompt, Sample, Slot, Verdict


class Fetch(NamedTuple):
    job: Job
    numbers: range


class Start(NamedTuple):
    sample: Sample
    slot: Slot


class Stop(NamedTuple):
    sample: Sample


class Score(NamedTuple):
    group: Group


class Deliver(NamedTuple):
    job: Job
    delivery: Delivery


Command = Fetch | Start | Stop | Score | Deliver
ATTEMPTS = 8  # in a row without a token, before a sample fails its group


class Scheduler:
    def __init__(self, engines: Sequence[Specs], policy: str) -> None:
        self.slots = [Slot(index, specs) for index, specs in enumerate(engines)]
        self.paused = False
        self.serving = len(self.slots)  # how many are up
        self._policy = choose(policy)(self.slots)
        self._changed: dict[Job, None] = {}
        self._commands: list[Command] = []

    def add(self, specs: Specs) -> Slot:
        """A new engine, which is not up yet."""
        self.slots.append(Slot(len(self.slots), specs, up=False))
        self._policy.changed(self.slots[-1])
        return self.slots[-1]

    def set_up(self, slot: Slot, up: bool) -> None:
        self.serving += up - slot.up
        slot.up = up
        self._policy.changed(slot)

    def evict(self, slot: Slot) -> None:
        for sample in slot.running:
            self._stop(sample)

    def fault(self, sample: Sample, reason: str) -> None:
        """An attempt has gone wrong. Its `end` follows."""
        sample.faults += 1
        if sample.faults >= ATTEMPTS:
            self.judge(sample.group, "failed", f"{ATTEMPTS} attempts failed, the last with: {reason}")

    def refuse(self, sample: Sample, reason: str) -> None:
        """Its engine cannot serve it, though another may. Its `end` follows."""
        sample.refusals += (sample.engine,)
        if len(sample.refusals) >= ATTEMPTS or not self._willing(sample):
            self.judge(sample.group, "failed", reason)

    def ask(self, job: Job) -> None:
        """The user asks for the job's next batch."""
        job.asked += 1
        self._changed[job] = None

    def issue(self, job: Job, prompts: Sequence[Prompt]) -> None:
        self._launch(job.issue(prompts))

    def advance(self, sample: Sample, count: int) -> None:
        """A running sample has gained tokens."""
        slot = sample.slot
        assert slot is not None
        sample.length += count
        sample.faults = 0
        slot.tokens += count
        slot.generated += count
        self._policy.generated += count

    def end(self, sample: Sample, finish_reason: str) -> None:
        """A sample has left its engine. After "abort" it keeps its tokens and waits to continue."""
        slot, group = sample.slot, sample.group
        assert slot is not None
        del slot.running[sample]
        slot.tokens -= sample.size
        sample.slot, sample.stopping = None, False
        if finish_reason != "abort":
            sample.finish_reason = finish_reason
        elif sample.length == sample.budget:
            sample.finish_reason = "length"
        self._policy.left(sample, slot)
        if not sample.wanted:
            return
        if sample.finish_reason is None:
            self._policy.put_back(sample)
            return
        group.unfinished -= 1
        if group.unfinished == 0 and group.job.scored:
            self._commands.append(Score(group))
        elif group.unfinished == 0:
            self.judge(group, "kept")

    def judge(self, group: Group, verdict: Verdict, reason: str = "") -> None:
        """A group is kept, filtered or failed. A late word on one that was discarded means nothing."""
        if group.verdict is None:
            group.reason = reason
            group.job.judge(group, verdict)
            self._changed[group.job] = None
            if verdict != "kept":
                self._withdraw(group)

    def close(self, job: Job) -> None:
        job.ended = True
        for group in job.groups:
            if group.verdict is None:
                group.verdict = "discarded"
                self._withdraw(group)

    def pause(self) -> None:
        """Stop every running sample, and start none until `resume`."""
        self.paused = True
        for slot in self.slots:
            self.evict(slot)

    def resume(self) -> None:
        self.paused = False

    def commands(self) -> list[Command]:
        changed, self._changed = self._changed, {}
        for job in changed:
            self._settle(job)
        if self.serving and not self.paused:
            for sample, slot in self._policy.starts():
                refused = slot.index in sample.refusals  # rare enough that no policy needs to know
                self._start(sample, (refused and self._willing(sample)) or slot)
            for sample in self._policy.moves():
                self._stop(sample)
        commands, self._commands = self._commands, []
        return commands

    def _settle(self, job: Job) -> None:
        deliveries, discarded, again = job.deliveries()
        self._commands += [Deliver(job, delivery) for delivery in deliveries]
        for group in discarded:
            self._withdraw(group)
        if job.ended:
            self.close(job)
        self._launch([group for group in again if group.verdict is None])
        if numbers := job.wanted():
            self._commands.append(Fetch(job, numbers))

    def _launch(self, groups: list[Group]) -> None:
        for group in groups:
            if group.prompt.fault:
                self.judge(group, "failed", group.prompt.fault)
            elif group.prompt.skipped:
                self.judge(group, "filtered")
        if groups := [group for group in groups if group.verdict is None]:
            self._policy.put(groups)

    def _willing(self, sample: Sample) -> Slot | None:
        others = (slot for slot in self.slots if slot.up and slot.index not in sample.refusals)
        return max(others, key=lambda slot: slot.room, default=None)

    def _start(self, sample: Sample, slot: Slot) -> None:
        group = sample.group
        if group.started is None:
            group.started = group.job.asked
        sample.moves += sample.length > 0 and sample.engine != slot.index
        sample.slot, sample.engine = slot, slot.index
        slot.running[sample] = None
        slot.tokens += sample.size
        self._commands.append(Start(sample, slot))

    def _stop(self, sample: Sample) -> None:
        if sample.slot is not None and not sample.stopping:
            sample.stopping = True
            self._commands.append(Stop(sample))

    def _withdraw(self, group: Group) -> None:
        for sample in group.samples:
            self._stop(sample)
        group.samples = []  # frees their tokens; policies skip the ones that wait
