"""Bytes between the ranks of a process group, for `collectives` and `training`.

Every call starts with `share`, so the ranks agree before data moves, and one rank's bad input raises on all:

    with ranks.checking():  # whatever may fail on this rank alone
        size = len(encode(batch))
    sizes = ranks.share(size, terms=f"src={src}")
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from tailrace._checks import describe, instance_of, whole_number
from tailrace.errors import InputError

Group: TypeAlias = "dist.ProcessGroup | None"
Pieces = Sequence[bytes | memoryview]  # one message, not yet joined
_Bytes = NDArray[np.uint8]
_T = TypeVar("_T")

INLINE_BYTES = 4096  # a value of up to this size is shared in a single collective
_ALIGNMENT = 16  # of each message in an all-to-all, since tensors are read from it in place


class Ranks:
    """A process group, as the function named `call` uses it. A `group` of None is all ranks, if there are any."""

    def __init__(self, call: str, group: Group, *, alone: bool = False) -> None:
        self.call, self.group = call, group
        self.rank, self.size, self.devices = 0, 1, ["cpu"]
        if group is not None:
            instance_of("group", group, dist.ProcessGroup, "a process group that has this rank")
        if not alone and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            self.devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self.device = "cpu" if "cpu" in self.devices else self.devices[0]  # for bytes that start on the host

    @staticmethod
    def across(call: str, across: Group) -> "Ranks":
        """For an argument `across`, whose None is this process alone."""
        if across is not None:
            instance_of("across", across, dist.ProcessGroup, "a process group that has this rank")
        return Ranks(call, across, alone=across is None)

    def member(self, name: str, rank: int) -> int:
        """Return the argument `name`, or refuse it unless it is a rank of this group."""
        if whole_number(name, rank, 0) >= self.size:
            raise InputError(f"{name} must be one of the group's {self.size} ranks, not {rank}")
        return int(rank)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """An error in the block is sent in place of this rank's next `share`, so every rank raises it.

        So the next collective after the block must be a `share`, and the block itself must hold none.
        """
        try:
            yield
        except Exception as error:
            if self.size > 1:
                failure = describe(error).encode(errors="replace")
                self._agree(msgspec.msgpack.encode([failure, "", "", None]), error)
            if isinstance(error, InputError):
                raise
            raise InputError(describe(error)) from error

    def share(self, value: _T, terms: str = "") -> list[_T]:
        """Each rank's `value`, which is plain data or a Struct. All raise unless they give the same `terms`."""
        if self.size == 1:
            return [value]
        with self.checking():
            own = msgspec.msgpack.encode([None, self.call, terms, value])
        return [msgspec.convert(one, type(value)) for one in self._agree(own)]

    def _agree(self, own: bytes, cause: Exception | None = None) -> Sequence[object]:
        """Exchange [failure, call, terms, value]. Return the values, or raise the same error as the others."""
        failures, calls, terms, values = zip(*map(msgspec.msgpack.decode, self._gather(own)), strict=True)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise InputError(f"rank {rank}: {failure.decode()}") from cause
        for rank in range(1, self.size):
            if calls[rank] != calls[0]:
                raise InputError(f"rank 0 called {calls[0]}, but rank {rank} called {calls[rank]}")
            if terms[rank] != terms[0]:
                raise InputError(
                    f"the ranks disagree in {self.call}: rank 0 has {terms[0]}, but rank {rank} has {terms[rank]}"
                )
        return values

    def fill(self, parts: Sequence[Tensor | None]) -> None:
        """Send `parts[self.rank]` to all, and receive the others in place. They are flat bytes."""
        if self.size > 1:
            sent = [(rank, part) for rank, part in enumerate(parts) if part is not None and len(part)]
            works = [
                dist.broadcast(part, group=self.group, group_src=rank, async_op=True) for rank, part in sent
            ]
            for work in works:
                work.wait()

    def all_gather(self, own: Pieces, sizes: Sequence[int]) -> list[_Bytes]:
        """Each rank's message, given their sizes."""
        parts = [empty(size, self.device) for size in sizes]
        if self.device == "cpu":
            _join(own, parts[self.rank].numpy())
        else:
            parts[self.rank].copy_(torch.from_numpy(_join(own, np.empty(sizes[self.rank], np.uint8))))
        self.fill(parts)
        return [part.cpu().numpy() for part in parts]

    def all_to_all(self, messages: Sequence[Pieces], sizes: Sequence[Sequence[int]]) -> list[_Bytes]:
        """Send a message to each rank, and return the one from each. `sizes` is `[source][target]`."""
        incoming = [row[self.rank] for row in sizes]
        out, back = ([size + -size % _ALIGNMENT for size in side] for side in (sizes[self.rank], incoming))
        sent = empty(sum(out), "cpu")
        for pieces, (start, stop) in zip(messages, pairwise(accumulate(out, initial=0)), strict=True):
            _join(pieces, sent.numpy()[start:stop])
        received = sent
        if self.size > 1 and any(map(any, sizes)):
            received = empty(sum(back), self.device)
            dist.all_to_all_single(received, sent.to(self.device), back, out, group=self.group)
        data = received.cpu().numpy()
        return [data[at : at + size] for at, size in zip(accumulate(back, initial=0), incoming, strict=False)]

    def _gather(self, own: bytes) -> list[memoryview]:
        """Each rank's message. One round carries each one's size and beginning, and a second any long ones."""
        head = (len(own).to_bytes(8, "little") + own[:INLINE_BYTES]).ljust(8 + INLINE_BYTES)
        sent = torch.frombuffer(bytearray(head), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(self.size * len(head))
        if self.device == "cpu":  # one hop, where the ring of an all-gather takes one for each rank
            dist.all_to_all_single(received, sent.repeat(self.size), group=self.group)
        else:  # for an all-to-all, NCCL connects every pair of GPUs, and keeps buffers for each
            dist.all_gather(list(received.chunk(self.size)), sent, group=self.group)
        heads = received.cpu().numpy().reshape(self.size, -1)
        sizes = heads[:, :8].view("<u8").ravel().tolist()
        if max(sizes) <= INLINE_BYTES:
            return [head[8 : 8 + size].data for head, size in zip(heads, sizes, strict=True)]
        return [message.data for message in self.all_gather([own], sizes)]


def empty(size: int, device: str) -> Tensor:
    """Fresh bytes. On the host they come from numpy, whose huge pages are several times cheaper to touch."""
    if device == "cpu" and size:
        return torch.from_numpy(np.empty(size, np.uint8))
    return torch.empty(size, dtype=torch.uint8, device=device)


def _join(pieces: Pieces, into: _Bytes) -> _Bytes:
    end = 0
    for piece in pieces:
        into[end : end + len(piece)] = np.frombuffer(piece, np.uint8)
        end += len(piece)
    into[end:] = 0
    return into
