"""An episode's turns as chains, and what they have spent of its limits. It does no I/O."""

from dataclasses import dataclass, field

from tailrace._checks import real_number, whole_number
from tailrace.errors import LimitError
from tailrace.rollout.chain import Chain, checked_tokens
from tailrace.rollout.core.records import Outcome

MASKED = -1  # the version of tokens that the model did not write


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one episode may spend. None is no limit.

        tr.Rollout(engines, agent=agent, limits=tr.Limits(turns=8, tokens=4096, seconds=600))

    `turns` and `tokens` count what the model writes. `seconds` counts the agent's own time: waiting for an
    engine is free, so that a busy pool cuts no episode short. A spent limit ends the episode with the
    `finish_reason` "turns", "length" or "time". Unless the agent or a `score` gives it a reward, it has `reward`.
    At most `episodes` are open at once.
    """

    turns: int | None = 256
    tokens: int | None = None
    seconds: float | None = 600.0
    episodes: int = 512
    reward: float = 0.0

    def __post_init__(self) -> None:
        for name in "turns", "tokens":
            if (limit := getattr(self, name)) is not None:
                whole_number(name, limit, 1)
        if self.seconds is not None:
            real_number("seconds", self.seconds, 0, above=True)
        whole_number("episodes", self.episodes, 1)
        real_number("reward", self.reward, float("-inf"))


@dataclass(eq=False, slots=True)
class Branch:
    """A chain that a later turn may continue."""

    chain: Chain
    ids: tuple[int, ...]  # its prompt and its tokens


@dataclass(eq=False, frozen=True, slots=True)
class OpenTurn:
    """A turn that the limits allow, and that has not ended."""

    number: int
    ids: tuple[int, ...]
    budget: int
    hits_limit: bool  # using the whole budget spends the episode's tokens or fills the context
    engine: int  # whose cache is likely to hold the first `cached` of its ids; -1 for none
    cached: int


@dataclass(eq=False, kw_only=True)
class Transcript:
    prompt: tuple[int, ...]
    limits: Limits
    context: int | None
    vocabulary: int | None
    spent: str | None = None  # the finish reason of the limit that has ended it
    branches: list[Branch] = field(default_factory=list)
    _opened: int = 0
    _reserved: int = 0  # the budgets of the open turns
    _tokens: int = 0
    _moves: int = 0
    _last_reason: str = "stop"

    def must_wait(self, most: int) -> bool:
        """Whether a turn's budget depends on the open turns: with 10 tokens left and 8 reserved, one of 5 waits."""
        limit = self.limits.tokens
        return limit is not None and self._reserved > 0 and limit - self._tokens - self._reserved < most

    def open(self, ids: tuple[int, ...], most: int) -> OpenTurn:
        """Admit a turn of up to `most` tokens, or raise `LimitError`."""
        limits, branch = self.limits, self._continued(ids)
        known = branch.ids if branch else ()
        new = checked_tokens("the turn's input", ids[len(known) :], self.vocabulary, empty=bool(known))
        ids = known + new
        caps = [] if self.context is None else [self.context - len(ids)]
        caps += [] if limits.tokens is None else [limits.tokens - self._tokens]
        if self._opened == limits.turns:
            self.spent = self.spent or "turns"
        if min(caps, default=1) < 1:
            self.spent = self.spent or "length"
        if self.spent:
            raise LimitError(self.spent)
        budget = min([most, *caps])
        self._opened += 1
        self._reserved += budget
        # A new chain often begins like the last one, so it goes to the same engine.
        nearest = branch or (self.branches[-1] if self.branches else None)
        cached = len(known) if branch else min(len(self.prompt), len(ids))
        engine = nearest.chain.engine if nearest else -1
        return OpenTurn(self._opened - 1, ids, budget, budget in caps, engine, cached)

    def close(self, opened: OpenTurn, turn: Chain | None, moves: int = 0) -> None:
        """Add a finished turn to the chain that it continues, or begin one. None is a turn that was dropped.

        After [p] -> [a], a turn [p, a, g] -> [b] makes the row p | a g b, with g masked. A second turn from
        [p, a, h] then continues no chain. It begins one whose prompt holds a, so a is trained only once.
        """
        self._reserved -= opened.budget
        if turn is None:
            return
        assert turn.finish_reason is not None
        self._tokens, self._moves = self._tokens + len(turn.tokens), self._moves + moves
        self._last_reason = turn.finish_reason
        if opened.hits_limit and turn.finish_reason == "length":
            self.spent = self.spent or "length"
        ids = opened.ids + tuple(turn.tokens)
        if (branch := self._continued(opened.ids)) is None:
            self.branches.append(branch := Branch(Chain(opened.ids, turns=0), opened.ids))
        branch.chain.extend(opened.ids[len(branch.ids) :], MASKED, turn)
        branch.ids = ids

    def finish(self) -> tuple[list[Chain], Outcome]:
        """The episode's rows. One without a turn has a row with no response."""
        chains = [branch.chain for branch in self.branches] or [Chain(self.prompt, turns=0)]
        reason = self.spent or self._last_reason
        for chain in chains:
            chain.finish_reason = reason
        self.branches = []
        return chains, Outcome(self._tokens, reason, self._moves, sum(chain.turns for chain in chains))

    def _continued(self, ids: tuple[int, ...]) -> Branch | None:
        """The longest chain that these ids continue. The last token is compared first, which rules out most."""
        found = [
            branch
            for branch in self.branches
            if (size := len(branch.ids)) <= len(ids)
            and ids[size - 1] == branch.ids[-1]
            and ids[:size] == branch.ids
        ]
        return max(found, key=lambda branch: len(branch.ids), default=None)
