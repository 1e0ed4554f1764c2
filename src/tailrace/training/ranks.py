"""The few numbers that ranks share, where each holds a part of the batch."""

import reprlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from tailrace.errors import InputError


def share(describe: Callable[[], Any], across: "dist.ProcessGroup | None") -> tuple[list[Any], int]:
    """What `describe` returns on each rank, and our place in that list. If one rank fails, all raise."""
    if across is None:
        return [describe()], 0
    if not isinstance(across, dist.ProcessGroup):
        raise InputError(f"across must be a process group that has this rank, not {reprlib.repr(across)}")
    cause = None
    try:
        own = msgspec.msgpack.encode([None, describe()])
    except Exception as error:  # whatever it is, the others are waiting
        own, cause = msgspec.msgpack.encode([str(error), None]), error
    messages = [msgspec.msgpack.decode(message) for message in _gather(own, across)]
    for rank, (failure, _) in enumerate(messages):
        if failure is not None:
            raise InputError(f"rank {rank}: {failure}") from cause
    return [value for _, value in messages], across.rank()


def _gather(own: bytes, group: "dist.ProcessGroup") -> list[bytes]:
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]

    def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor, device=device) for _ in range(group.size())]
        dist.all_gather(parts, tensor.to(device), group=group)
        return [part.cpu() for part in parts]

    sizes = [int(size) for size in gather(torch.tensor([len(own)]))]
    parts = gather(torch.frombuffer(bytearray(own.ljust(max(sizes))), dtype=torch.uint8))
    return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]
