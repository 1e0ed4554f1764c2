"""What clients and the ledger say to each other, as MessagePack. Payloads travel beside it, unread."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tailrace.errors import ExhaustedError, FormatError, InputError, StoreError, TailraceError

Ints = NDArray[np.int64]
MOST = 2**62  # a larger count is as good as this one, which fits in a message
Count = Annotated[int, Meta(ge=1, le=MOST)]
Group = int | str | None
P = TypeVar("P")  # a payload, in whatever form a transport keeps it

GROUP = "group"  # the one column whose values the ledger knows
PROMPT, RESPONSE = "prompt_ids", "response_ids"  # their checksums tell one sample from another
# A chunk is the payload of one put, numbered from 1. A "place" is four numbers for one column of one row: its
# chunk (0 if the row lacks the column), its row number there, its ragged length, and its size.
CHUNK, POSITION, LENGTH, BYTES = range(4)
NO_LENGTH = -1  # of a column that is not ragged
LONGEST_WAIT = 0.5  # a client asks again after this many seconds, so that it can give up in between


class Kind(Struct, array_like=True, frozen=True):
    """The type of a column: enough to make one without rows."""

    form: str  # tensor, ragged, nested or cells
    dtype: str = ""
    trailing: tuple[int, ...] = ()


class Message(Struct, tag=True, array_like=True): ...


class InPartition(Message):
    partition: str


class Waitable(InPartition, kw_only=True):
    wait: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = 0.0


class Sampled(Struct, array_like=True):
    """What `samples` needs to know of a put that has rows of a rollout."""

    calls: str  # a letter for each row: s for `stream`, g for `generate`, or a space for neither
    checksums: dict[str, list[int]]  # of each row's PROMPT and RESPONSE, where the put has them
    lineage: str  # the same for a batch and its `with_columns`


class Put(Waitable):
    """Writes rows. Without a payload, it only asks whether there is room."""

    ids: list[str]
    columns: dict[str, Kind]
    sizes: bytes  # rows x columns x (length, bytes)
    groups: list[Group] | None = None
    add: bool = True  # whether rows may be new
    replacing: int = 0  # in a compaction, the old chunk: only what is still in it is written
    sampled: Sampled | None = None


class Get(InPartition):
    ids: list[str]
    columns: list[str] | None = None


class Drop(InPartition):
    ids: list[str]


class Readers(Struct, frozen=True):
    """The ranks that read one dataset together. They all get the same claims, in the same order."""

    loader: int  # the number of a DataLoader's worker
    ranks: Count


class Claim(Waitable):
    task: str
    columns: list[str]
    rows: Count | None = None
    tokens: Count | None = None
    by: list[str] = []
    groups: Count | None = None
    group_size: Count | None = None
    readers: Readers | None = None
    rank: Annotated[int, Meta(ge=0)] = 0


class Finish(Message):
    """Ends the sender's claim. Rows that go back use up an attempt if there is a reason."""

    acknowledge: bool
    reason: str | None = None


class Declare(InPartition):
    tasks: list[str]


class Seal(InPartition): ...


class Clear(InPartition): ...


class GetStats(Message): ...


class Snapshot(Message): ...


class Progress(Struct):
    """What a task has done with the rows that are still stored, by id."""

    acknowledged: int
    done: list[str]
    failed: dict[str, str]
    attempts: dict[str, Count]


class State(Struct):
    """A partition, apart from its rows."""

    sealed: bool
    declared: list[str]
    tasks: dict[str, Progress]


class Restore(InPartition):
    state: State


class Settings(Struct):
    max_bytes: Count | None
    attempts: Count


class Done(Message): ...


class Waiting(Message):
    reason: str
    stuck: bool = False  # whether only dropping failed rows can end the wait


class Refused(Message):
    error: str
    text: str


class Found(Message):
    """Where rows are. The payloads of `chunks` come with it, in that order."""

    partition: str
    ids: list[str]  # left out where they were asked for
    columns: dict[str, Kind]
    places: bytes  # rows x columns x (chunk, position)
    chunks: list[int]


class Granted(Message):
    ids: list[str]
    columns: list[str]
    lengths: bytes  # rows x columns


class Stats(Message):
    stats: dict[str, object]


class Contents(Message):
    settings: Settings
    partitions: list[tuple[Found, State]]


Request = Put | Get | Drop | Claim | Finish | Declare | Seal | Clear | GetStats | Snapshot | Restore
Reply = Done | Waiting | Refused | Found | Granted | Stats | Contents
Answer = tuple[Reply, Sequence[P]]

ERRORS = {error.__name__: error for error in (ExhaustedError, FormatError, InputError, StoreError)}
_M = TypeVar("_M")


def encode(message: Message) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except (UnicodeEncodeError, OverflowError) as error:
        raise InputError(f"the store takes only valid Unicode and 64-bit numbers: {error}") from None


def _decode(decoder: "msgspec.msgpack.Decoder[_M]", data: bytes | memoryview) -> _M:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"a message is malformed: {error}") from None


request: partial[Request] = partial(_decode, msgspec.msgpack.Decoder(Request))
reply: partial[Reply] = partial(_decode, msgspec.msgpack.Decoder(Reply))


def refusal(error: TailraceError) -> Refused:
    return Refused(type(error).__name__, str(error))


def ints(data: bytes, *shape: int) -> Ints:
    try:
        return np.frombuffer(data, np.int64).reshape(shape)
    except ValueError:
        raise FormatError(f"a message has {len(data)} bytes for numbers of shape {shape}") from None
