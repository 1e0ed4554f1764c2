"""What the driver and a scoring process tell each other: messages on a socket, and a page of shared memory.

Times are `time.monotonic()`, which all processes of a machine share.
"""

import ctypes
import mmap
from typing import Generic, Literal, TypeVar

import msgspec

NO_SAMPLE = -1
_HEADER = 8  # bytes, which hold a message's length


class Load(msgspec.Struct, tag=True, array_like=True):
    function: bytes
    is_async: bool
    timeout: float


class Score(msgspec.Struct, tag=True, array_like=True):
    """Pickled samples by number. With a plain function, only the first may start later than `start_by`."""

    samples: list[tuple[int, bytes]]
    start_by: float


class Cancel(msgspec.Struct, tag=True, array_like=True):
    number: int


class Loaded(msgspec.Struct, tag=True, array_like=True):
    error: str | None


class Answer(msgspec.Struct, tag=True, array_like=True):
    number: int
    outcome: Literal["scored", "error", "timeout", "crash", "skipped"]  # a skipped sample runs again
    columns: dict[str, float] = {}
    reason: str = ""  # completes "sample X ..."
    seconds: float = 0.0


class Unstarted(msgspec.Struct, tag=True, array_like=True):
    """The worker will not start the remaining samples of the `Score` that had this `start_by`."""

    start_by: float


class Retire(msgspec.Struct, tag=True, array_like=True):
    """The worker asks to be replaced. A plain function starts no sample after this."""


Request = Load | Score | Cancel
Reply = Loaded | Answer | Unstarted | Retire
Message = TypeVar("Message")


def framed(message: Request | Reply) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_HEADER, "little") + data


class Frames(Generic[Message]):
    """Turns a stream of bytes into messages."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[Message]") -> None:
        self._decode = decoder.decode
        self._data = bytearray()

    def feed(self, more: bytes) -> list[Message]:
        data, messages, at = self._data, [], 0
        data += more
        while (end := at + _HEADER + int.from_bytes(data[at : at + _HEADER], "little")) <= len(data):
            messages.append(self._decode(data[at + _HEADER : end]))
            at = end
        del data[:at]
        return messages


class Status(ctypes.Structure):
    """What a worker is doing. It can be read while the worker hangs, and after it has died."""

    _fields_ = (
        ("number", ctypes.c_int64),  # the sample whose code has the main thread
        ("since", ctypes.c_double),
        ("deadline", ctypes.c_double),  # past this, the worker is stuck
        ("pid", ctypes.c_int64),
        ("max_memory", ctypes.c_int64),
        ("base_memory", ctypes.c_int64),  # with the function loaded; until then 0
        ("base_orphans", ctypes.c_int64),  # the daemons that loading the function started
        ("has_leftovers", ctypes.c_bool),  # samples have left more daemons, or too many children
        ("out_of_memory", ctypes.c_bool),
        ("cleaned_up", ctypes.c_bool),  # the supervisor has ended all that the worker started
    )

    @staticmethod
    def of(file: int) -> "Status":
        return Status.from_buffer(mmap.mmap(file, ctypes.sizeof(Status)))

    def enter(self, number: int, now: float, deadline: float) -> None:
        self.deadline = deadline  # first, so that `overdue` never pairs a new number with an old deadline
        self.since = now
        self.number = number

    def overdue(self, now: float) -> int | None:
        """If the worker is past its deadline, the number of its sample or NO_SAMPLE. Otherwise None."""
        deadline, number = self.deadline, self.number
        return number if deadline < now and deadline == self.deadline else None
