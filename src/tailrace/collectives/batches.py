"""Whole batches between ranks. Each travels as one message, however many columns it has."""

import reprlib
from collections.abc import Sequence
from typing import overload

import msgspec

from tailrace._ranks import Group, Pieces, Ranks
from tailrace.batch import Batch, formats
from tailrace.batch.batch import need_batch, parts_of
from tailrace.collectives.layout import Layout, common_columns, layout_of, placed
from tailrace.errors import InputError


class _Outgoing(msgspec.Struct, array_like=True):
    layout: Layout
    sizes: list[int]  # of a rank's messages


@overload
def gather_batch(batch: Batch, group: Group = None, *, dst: None = None) -> Batch: ...
@overload
def gather_batch(batch: Batch, group: Group = None, *, dst: int) -> Batch | None: ...
def gather_batch(batch: Batch, group: Group = None, *, dst: int | None = None) -> Batch | None:
    """All ranks' rows, in rank order, on every rank; or only on the group's rank `dst`, and None elsewhere."""
    ranks = Ranks("gather_batch", group)
    if dst is None:
        return placed(gather(ranks, batch, "dst=None"), batch)
    with ranks.checking():
        dst = ranks.member("dst", dst)
    gathered = exchange(ranks, batch, {dst: batch}, f"dst={dst}")
    return gathered if ranks.rank == dst else None


def scatter_batch(batch: Batch | Sequence[Batch] | None, group: Group = None, *, src: int = 0) -> Batch:
    """This rank's part of what the group's rank `src` gives. What the other ranks give is ignored.

    That is a batch for each rank, or one batch, which is cut into runs of as equal a number of rows as can be.
    """
    ranks = Ranks("scatter_batch", group)
    messages: list[Pieces] = [[]] * ranks.size
    with ranks.checking():
        if ranks.member("src", src) == ranks.rank:
            if isinstance(batch, Batch):
                batch = batch.split([len(range(rank, len(batch), ranks.size)) for rank in range(ranks.size)])
            if not isinstance(batch, Sequence) or len(batch) != ranks.size:
                raise InputError(f"src must give a Batch or {ranks.size} of them, not {reprlib.repr(batch)}")
            messages = [_encode(part) for part in batch]
    sizes = ranks.share(list(map(_size, messages)), f"src={src}")
    return Batch.from_bytes(ranks.all_to_all(messages, sizes)[src])


def broadcast_batch(batch: Batch | None, group: Group = None, *, src: int = 0) -> Batch:
    """The batch of the group's rank `src`. What the other ranks give is ignored."""
    ranks = Ranks("broadcast_batch", group)
    with ranks.checking():
        message = _encode(batch) if ranks.member("src", src) == ranks.rank else []
    sizes = ranks.share(_size(message), f"src={src}")
    return Batch.from_bytes(ranks.all_gather(message, sizes)[src])


def gather(ranks: Ranks, batch: Batch, terms: str) -> Batch:
    """All ranks' rows, on the host. It starts with a `share` of `terms`."""
    with ranks.checking():
        message = _encode(batch)
    shares = ranks.share(_Outgoing(layout_of(batch), [_size(message)]), terms)
    common_columns([share.layout for share in shares])  # for its error, before any data moves
    messages = ranks.all_gather(message, [share.sizes[0] for share in shares])
    parts = [Batch.from_bytes(data) for data in messages]
    return Batch.concat([next((part[:0] for part in parts if part.columns), Batch()), *parts])


def exchange(ranks: Ranks, batch: Batch, parts: dict[int, Batch], terms: str = "") -> Batch:
    """Send `parts`, which are rows of `batch` by rank, and return those for this rank in their sources' order.

    It starts with a `share` of `terms`. Rows that stay are never written.
    """
    with ranks.checking():
        layout, kept = layout_of(batch), placed(parts.pop(ranks.rank, Batch()))
        messages = [_encode(parts[rank]) if rank in parts else [] for rank in range(ranks.size)]
    shares = ranks.share(_Outgoing(layout, list(map(_size, messages))), terms)
    blanks = {name: kind.blank() for name, kind in common_columns([one.layout for one in shares]).items()}
    no_rows = placed(Batch(blanks, info=batch.info)[:0], batch)  # so that an empty result has the columns too
    received = ranks.all_to_all(messages, [share.sizes for share in shares])
    with ranks.checking():  # ids or info may clash on one rank alone
        arrived = [placed(Batch.from_bytes(data), batch) if len(data) else Batch() for data in received]
        arrived[ranks.rank] = kept
        result = Batch.concat([no_rows, *arrived])
    ranks.share(None)
    return result


def _encode(batch: object) -> Pieces:
    return formats.to_pieces(parts_of(need_batch("batch", batch)))


def _size(message: Pieces) -> int:
    return sum(map(len, message))
