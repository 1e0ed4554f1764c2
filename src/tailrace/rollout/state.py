"""What a rollout must remember to go on after a restart, as plain JSON.

Batches follow issue order and seeds follow group numbers, so a position in the order is all that it takes.
"""

from typing import Annotated, Any, Literal

import msgspec

from tailrace.errors import FormatError, InputError
from tailrace.rollout.sources import Source

VERSION = 2  # version 1 lacks the fields that have defaults

Kind = Literal["generate", "stream"]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Selected(msgspec.Struct, kw_only=True, frozen=True):
    """How far a curriculum has come. A position is one in the stream's order, where rested prompts count too."""

    curriculum: dict[str, Any] | None = None  # its own state, if it offers one
    passed: Count  # the position up to which every prompt is settled or rested
    chosen: list[Count]  # the later positions that it has wanted
    next: Count  # the first position that it has not been asked about
    usual: Annotated[float, msgspec.Meta(gt=0)]  # groups that a batch has lately taken, dropped ones included
    earlier_epochs: dict[str, Count] = {}  # by source: those of the curriculum's earlier streams


class Position(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    """A stream, as of the last batch that it yielded."""

    prompts: str  # the fingerprint of their tokens
    cells: str | None = None  # the fingerprint of their other columns
    shuffle: bool
    first: int  # how many groups earlier streams had settled
    settled: int  # its groups that were delivered, filtered or failed
    batches: int
    counts: dict[str, int]  # its groups by state
    selected: Selected | None = None

    def require_same(self, source: Source, shuffle: bool, curriculum: object) -> None:
        """Refuse to resume with a stream that would not go on as the saved one did."""
        require_same("shuffle", self.shuffle, shuffle)
        if self.prompts != source.fingerprint:
            raise InputError(
                "the prompts, their tokens or a mixture's weights have changed since the state was saved"
            )
        if self.cells is not None and self.cells != source.cells_fingerprint:
            raise InputError(
                "the prompts' other columns, such as their answers, have changed since the state was "
                "saved: to go on anyway, set state['stream']['cells'] to None"
            )
        if self.selected and not hasattr(curriculum, "load_state_dict"):
            raise InputError(
                "the state was saved with a curriculum: give the stream one that can load its state"
            )


class State(msgspec.Struct, kw_only=True, frozen=True):
    version: int = VERSION
    seed: int
    n: int
    weights: int  # their version
    generated: int  # the groups that `generate` has issued
    stream: Position | None
    leading: Kind | None = None  # the kind of call that came first, and so numbers its groups from 0


def read_state(given: object) -> State:
    version = given.get("version") if isinstance(given, dict) else None
    if type(version) is not int:
        raise FormatError(f"this is not a rollout's state: {given!r:.80}")
    if version > VERSION:
        raise FormatError(
            f"the state has version {version}, and this release reads up to {VERSION}: upgrade tailrace"
        )
    try:
        state = msgspec.convert(given, State)
    except msgspec.ValidationError as error:
        raise FormatError(f"the rollout's state is damaged: {error}") from None
    numbers = [state.weights, state.generated]
    if at := state.stream:
        numbers += [at.first, at.settled, at.batches, *at.counts.values()]
    if min(numbers) < 0:
        raise FormatError(f"the rollout's state is damaged: it holds the count {min(numbers)}")
    return state


def require_same(what: str, saved: object, now: object) -> None:
    if saved != now:
        raise InputError(f"the state was saved with {what}={saved!r}, not {now!r}")
