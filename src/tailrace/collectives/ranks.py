"""Bytes between the ranks of a group. Every call starts with `share`, so ranks agree before data moves."""

import reprlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tailrace import _checks
from tailrace._checks import whole_number
from tailrace.batch.tensors import Bytes
from tailrace.errors import InputError

Group: TypeAlias = "dist.ProcessGroup | None"
Pieces = Sequence[bytes | memoryview]  # one message, not yet joined

SLOT = 4096  # a message of up to this size is shared in a single collective
_ALIGNMENT = 16


class Ranks:
    """A process group, as the function named `call` uses it."""

    def __init__(self, call: str, group: Group) -> None:
        self.call, self.group = call, group
        self.rank, self.size, self.devices = 0, 1, ["cpu"]
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(f"group must be a process group that has this rank, not {reprlib.repr(group)}")
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            self.devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self.device = "cpu" if "cpu" in self.devices else self.devices[0]  # for bytes that start on the host

    def member(self, name: str, rank: Any) -> int:
        if whole_number(name, rank, 0) >= self.size:
            raise InputError(f"{name} must be one of the group's {self.size} ranks, not {rank}")
        return int(rank)

    def share(self, describe: Callable[[], tuple[Any, Any]]) -> list[Any]:
        """`describe` returns what all ranks must agree in, and a value. Gives each rank's value.

        If it fails on one rank, or the ranks disagree, all raise the same error.
        """
        cause = None
        try:
            own = msgspec.msgpack.encode([None, self.call, *describe()])
        except Exception as error:  # whatever it is, the others are waiting
            text = _checks.describe(error).encode(errors="replace")
            own, cause = msgspec.msgpack.encode([text, None, None, None]), error
        failures, calls, terms, values = zip(*map(msgspec.msgpack.decode, self._gather(own)), strict=True)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise InputError(f"rank {rank}: " * (self.size > 1) + failure.decode()) from cause
        for rank in range(1, self.size):
            if calls[rank] != calls[0]:
                raise InputError(f"rank 0 called {calls[0]}, but rank {rank} called {calls[rank]}")
            if terms[rank] != terms[0]:
                raise InputError(
                    f"the ranks disagree in {self.call}: rank 0 has {terms[0]}, but rank {rank} has {terms[rank]}"
                )
        return list(values)

    def fill(self, parts: Sequence[Tensor | None]) -> None:
        """Send `parts[self.rank]` to all, and receive the others in place. They are flat bytes."""
        if self.size > 1:
            sent = [(rank, part) for rank, part in enumerate(parts) if part is not None and len(part)]
            works = [
                dist.broadcast(part, group=self.group, group_src=rank, async_op=True) for rank, part in sent
            ]
            for work in works:
                work.wait()

    def all_gather(self, own: Pieces, sizes: Sequence[int]) -> list[Bytes]:
        """Each rank's message, given their sizes."""
        parts = [empty(size, self.device) for size in sizes]
        if self.device == "cpu":
            _join(own, parts[self.rank].numpy())
        else:
            parts[self.rank].copy_(torch.from_numpy(_join(own, np.empty(sizes[self.rank], np.uint8))))
        self.fill(parts)
        return [part.cpu().numpy() for part in parts]

    def all_to_all(self, messages: Sequence[Pieces], sizes: Sequence[Sequence[int]]) -> list[Bytes]:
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

    def _gather(self, own: bytes) -> list[Any]:
        """Each rank's message. Those that outgrow their slot follow in a second round."""
        if self.size == 1:
            return [own]
        slot = (len(own).to_bytes(8, "little") + own[:SLOT]).ljust(8 + SLOT)
        sent = torch.frombuffer(bytearray(slot), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(self.size * len(slot))
        if self.device == "cpu":  # one hop, where the ring of an all-gather takes one for each rank
            dist.all_to_all_single(received, sent.repeat(self.size), group=self.group)
        else:  # for an all-to-all, NCCL connects every pair of GPUs, and keeps buffers for each
            dist.all_gather(list(received.chunk(self.size)), sent, group=self.group)
        slots = received.cpu().numpy().reshape(self.size, -1)
        sizes = slots[:, :8].view("<u8").ravel().tolist()
        if max(sizes) <= SLOT:
            return [slot[8 : 8 + size].data for slot, size in zip(slots, sizes, strict=True)]
        return [message.data for message in self.all_gather([own], sizes)]


def empty(size: int, device: str) -> Tensor:
    """Fresh bytes. On the host they come from numpy, whose huge pages are several times cheaper to touch."""
    if device == "cpu" and size:
        return torch.from_numpy(np.empty(size, np.uint8))
    return torch.empty(size, dtype=torch.uint8, device=device)


def _join(pieces: Pieces, into: Bytes) -> Bytes:
    end = 0
    for piece in pieces:
        into[end : end + len(piece)] = np.frombuffer(piece, np.uint8)
        end += len(piece)
    into[end:] = 0
    return into
