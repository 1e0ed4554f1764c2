"""What the driver and its child say to each other. A frame is a length, then a list of messages."""

import struct
from collections.abc import Sequence

import msgspec

from tailrace.rollout.engine import Request, Result, Specs

HEADER = struct.Struct("<Q")


class Start(msgspec.Struct, tag=True, kw_only=True):
    id: str = ""
    model: str
    dtype: str | None
    device: str | None
    threads: int | None
    max_sequences: int
    max_tokens: int | None
    drafts: int | None
    index: int = 0
    count: int = 1


class Generate(msgspec.Struct, tag=True):
    request: Request


class Cancel(msgspec.Struct, tag=True):
    id: str


class Load(msgspec.Struct, tag=True):
    folder: str = ""
    snapshot: bytes = b""  # its handle, in place of a folder
    only_vet: bool = False
    id: str = ""


class DropCache(msgspec.Struct, tag=True):
    id: str = ""


class Sleep(msgspec.Struct, tag=True):
    asleep: bool
    id: str = ""


class Score(msgspec.Struct, tag=True):
    tokens: list[int]
    id: str = ""


class Ready(msgspec.Struct, tag=True):
    id: str
    specs: Specs


class Progress(msgspec.Struct, tag=True):
    id: str
    result: Result


class Done(msgspec.Struct, tag=True):
    id: str
    logprobs: Sequence[float] = ()


class Failed(msgspec.Struct, tag=True):
    id: str
    reason: str
    bad_input: bool


Call = Load | DropCache | Sleep | Score  # each is answered by `Done` or `Failed`
Command = Start | Generate | Cancel | Call
Reply = Ready | Progress | Done | Failed


def frame(messages: Sequence[Reply | msgspec.Raw]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    return HEADER.pack(len(body)) + body
