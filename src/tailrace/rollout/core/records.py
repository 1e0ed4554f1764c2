"""The records that the scheduler, its batchings and its policies share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tailrace.rollout.engine import Sampling, Specs

Verdict = Literal["kept", "filtered", "failed", "discarded"]


@dataclass(frozen=True, slots=True)
class Prompt:
    row: int  # its index in the call's prompts
    key: Hashable  # equal for equal prompts, so that a policy can remember them
    tokens: Sequence[int]
    cells: Mapping[str, object] = field(default_factory=dict)
    sampling: Sampling | None = None  # its own, in place of the call's
    fault: str | None = None  # why it cannot be served
    skipped: bool = False  # it is filtered without being sampled


@dataclass(frozen=True, slots=True)
class Outcome:
    """An agent's episode that has ended."""

    length: int  # the tokens that the model wrote
    finish_reason: str
    moves: int
    turns: int
    seconds: float = 0.0  # in which it had no turn open: its tools' time


@dataclass(eq=False, kw_only=True)
class Call:
    """A call of `generate` or `stream`, as its groups and the policies see it. `Batching` adds the rest."""

    samples: int  # in a group
    budget: int  # the most tokens in a turn
    agents: bool = False  # the shell submits each turn, and says when an episode has ended
    scored: bool = False  # a finished group waits for a verdict
    formed: int = 0  # how many batches are complete, which is the number of the one that is forming
    asked: int = field(init=False, default=-1)  # the number of the latest batch that the user has asked for


@dataclass(eq=False, slots=True)
class Group:
    """One issue of one prompt."""

    call: Call
    number: int  # its place in the call's order
    prompt: Prompt
    due: int  # the batch that it is expected to fall in
    # The turn of each sample. With an agent: each sample's latest turn, and any others that are unfinished.
    turns: list["Turn"] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # of an agent's episodes, as they end
    unfinished: int = 0  # how many of its samples have not ended
    started: int | None = None  # the latest batch that had been asked for when its first turn started
    verdict: Verdict | None = None
    reason: str = ""  # why it failed

    @property
    def results(self) -> Sequence["Outcome | Turn"]:
        """Of a finished group: for each sample, the record that has its length, finish reason and moves."""
        return self.outcomes or self.turns


@dataclass(eq=False, slots=True)
class Turn:
    """One stretch of tokens that the model writes, over as many requests as it takes."""

    group: Group
    index: int  # of its sample in the group; a greedy baseline comes last
    budget: int  # the most tokens that it may write
    length: int = 0  # the tokens that it has written
    given: int = 0  # the length of its input
    running_on: "EngineState | None" = None
    engine: int = -1  # where it ran last, or where the turn that it continues did
    cached: int = 0  # how much of its input that engine had read before this turn
    dropped: bool = False  # its agent no longer waits for it
    stopping: bool = False  # a `Stop` has been sent, and it has not left its engine yet
    moves: int = 0  # how often it has continued on another engine
    faults: int = 0  # requests that have failed since its last token
    refusals: tuple[int, ...] = ()  # the engines that would not take it
    finish_reason: str | None = None

    @property
    def size(self) -> int:
        """The tokens that it takes in an engine's cache."""
        return self.given + self.length

    @property
    def wanted(self) -> bool:
        return self.group.verdict is None and not self.dropped


@dataclass(eq=False, slots=True)
class EngineState:
    """An engine, as the scheduler sees it."""

    index: int
    specs: Specs
    running: dict[Turn, None] = field(default_factory=dict)  # a set that keeps its order
    tokens: int = 0  # the sizes of the running turns, summed
    generated: int = 0
    up: bool = True  # it may be given work
    removed: bool = False

    @property
    def room(self) -> int:
        return self.specs.max_sequences - len(self.running) if self.up else 0
