"""Brings tensors to the one rank that writes them, a bucket at a time.

Every gather is a collective. So all ranks walk all tensors in one order, even after the writer has failed, and
learn the outcome at the end.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeGuard

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tailrace.errors import InputError, WorkerError
from tailrace.weights.memory import Segment
from tailrace.weights.writer import Piece, Writer, Written

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def gather(
    pairs: Iterable[tuple[str, Tensor]], expected: int, bucket_bytes: int, meshes: "list[DeviceMesh]"
) -> tuple[Written, Segment | None]:
    """Write the tensors. `meshes` are those that `pairs` itself gathers over. A rank elsewhere gets no segment."""
    writer, segment = Writer(expected if _is_first(meshes) else 0), None
    try:
        for name, tensor in pairs:
            if is_sharded(tensor) and tensor.device_mesh not in meshes:
                meshes.append(tensor.device_mesh)
            if not _is_first(meshes):
                writer.stop("only the first rank writes")
            writer.add(name, tensor, pieces := _pieces(tensor.detach(), bucket_bytes))
            if writer.error and not meshes:
                break
            while is_sharded(tensor) and next(pieces, None):  # the gathers that the writer has left
                pass
        written, mesh = writer.finish(), max(meshes, key=lambda one: one.size(), default=None)
        if mesh is not None:
            written = msgspec.msgpack.decode(_broadcast(msgspec.msgpack.encode(written), mesh), type=Written)
        if written.address is None:
            raise InputError(written.error)
        segment = Segment.open(written.address)
        if mesh is not None:
            _barrier(mesh)  # the writer holds the memory until all have opened it
        return written, segment
    finally:  # or else a traceback would keep the memory
        writer.stop()
        del segment


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Tensor) -> Tensor:
    """All of it, which for a sharded tensor is a collective."""
    if not is_sharded(tensor):
        return tensor.detach()
    moved = tensor.detach().to(tensor.device_mesh.device_type)
    assert is_sharded(moved)
    with _collective():
        return moved.full_tensor()


def _is_first(meshes: "list[DeviceMesh]") -> bool:
    return not any(any(mesh.get_coordinate() or ()) for mesh in meshes)


def _pieces(tensor: Tensor, bucket_bytes: int) -> Iterator[Piece]:
    if not tensor.numel():
        return
    if is_sharded(tensor):
        split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
        if len(split) == 1 and tensor.placements[split[0]] == torch.distributed.tensor.Shard(0):
            yield from _gathered_rows(tensor, split[0], bucket_bytes)
            return
    tensor = torch.atleast_1d(whole(tensor))  # type: ignore[no-untyped-call]
    width = tensor[0].numel()
    step = max(bucket_bytes // (width * tensor.element_size()), 1)
    for row in range(0, len(tensor), step):
        yield row * width, tensor[row : row + step].reshape(-1)


def _gathered_rows(tensor: "DTensor", axis: int, bucket_bytes: int) -> Iterator[Piece]:
    """FSDP2's layout, in rounds, so that even a tensor larger than a bucket is never whole on a rank.

    Of 7 rows, two ranks hold 0-3 and 4-6. At two rows each, the rounds gather (0, 1, 4, 5) and (2, 3, 6, padding).
    """
    mesh, rows, width = tensor.device_mesh, tensor.shape[0], math.prod(tensor.shape[1:])
    ranks, local = mesh.size(axis), tensor.to_local().reshape(-1, width)
    share = math.ceil(rows / ranks)
    # Half a bucket, since gloo gathers into a buffer of its own first.
    step = min(max(bucket_bytes // (2 * ranks * width * tensor.element_size()), 1), share)
    ours = torch.empty(step, width, dtype=tensor.dtype, device=mesh.device_type)
    everyones = ours.new_empty(ranks, step, width)
    for row in range(0, share, step):
        part = local[row : row + step]
        ours[: len(part)] = part
        with _collective():
            dist.all_gather(list(everyones.view(torch.uint8)), ours.view(torch.uint8), mesh.get_group(axis))
        for rank in range(ranks):
            first = rank * share + row
            if (count := min(step, share - row, rows - first)) > 0:
                yield first * width, everyones[rank, :count].view(-1)


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no class of its own
        raise WorkerError(f"a rank has died, or has not called `Weights.of`: {error}") from error


@_collective()
def _broadcast(data: bytes, mesh: "DeviceMesh") -> bytes:
    """The bytes of the mesh's first rank."""
    for group in mesh.get_all_groups():
        source, size = dist.get_global_rank(group, 0), torch.tensor([len(data)], device=mesh.device_type)
        dist.broadcast(size, source, group)
        buffer = size.new_tensor(list(data.ljust(int(size))[: int(size)]), dtype=torch.uint8)
        dist.broadcast(buffer, source, group)
        data = bytes(buffer.tolist())
    return data


@_collective()
def _barrier(mesh: "DeviceMesh") -> None:
    for group in mesh.get_all_groups():
        dist.all_reduce(arrived := torch.ones(1, device=mesh.device_type), group=group)
        arrived.item()
