"""The records that the scheduler, its jobs and its policies share."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace.rollout.engine import Specs

Verdict = Literal["kept", "filtered", "failed", "discarded"]


@dataclass(frozen=True, slots=True)
class Prompt:
    row: int
    key: Hashable  # equal for equal prompts, so that a policy can remember them
    tokens: Sequence[int]
    cells: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be served
    skipped: bool = False  # it is filtered without being sampled


@dataclass(eq=False, slots=True)
class Group:
    """One issue of one prompt."""

    job: Any
    number: int  # its place in the job's order
    prompt: Prompt
    due: int  # the batch that it is expected to fall in
    samples: list["Sample"] = field(default_factory=list)
    unfinished: int = 0
    started: int | None = None  # the latest batch that had been asked for when its first sample started
    verdict: Verdict | None = None
    reason: str = ""  # why it failed
    scores: Any = None  # the shell's


@dataclass(eq=False, slots=True)
class Sample:
    group: Group
    index: int  # among its siblings; a greedy baseline comes last
    budget: int
    length: int = 0
    slot: "Slot | None" = None  # where it runs now
    engine: int = -1  # where it ran last
    stopping: bool = False
    moves: int = 0
    faults: int = 0  # attempts that have failed since its last token
    refusals: tuple[int, ...] = ()  # the engines that would not take it
    finish_reason: str | None = None
    # Only a shell touches these; the scheduler knows lengths alone.
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    versions: list[tuple[int, int]] = field(default_factory=list)  # (weights, the offset where they begin)

    @property
    def size(self) -> int:
        """The tokens that it takes in an engine's cache."""
        return len(self.group.prompt.tokens) + self.length

    @property
    def wanted(self) -> bool:
        return self.group.verdict is None


@dataclass(eq=False, slots=True)
class Slot:
    """An engine, as the scheduler sees it."""

    index: int
    specs: Specs
    running: dict[Sample, None] = field(default_factory=dict)  # a set that keeps its order
    tokens: int = 0  # the sizes of the running samples, summed
    generated: int = 0
    up: bool = True  # it may be given work
    removed: bool = False

    @property
    def room(self) -> int:
        return self.specs.max_sequences - len(self.running) if self.up else 0
