"""Whole batches between ranks. Each travels as one message, however many columns it has."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, overload

from tailrace.batch import Batch, formats
from tailrace.batch.batch import need_batch, parts_of
from tailrace.collectives.layout import blank, common_layout, layout_of, placed
from tailrace.collectives.ranks import Group, Pieces, Ranks
from tailrace.errors import InputError


@overload
def gather_batch(batch: Batch, group: Group = None, *, dst: None = None) -> Batch: ...
@overload
def gather_batch(batch: Batch, group: Group = None, *, dst: int) -> Batch | None: ...
def gather_batch(batch: Batch, group: Group = None, *, dst: int | None = None) -> Batch | None:
    """All ranks' rows, in rank order, on every rank; or only on the group's rank `dst`, and None elsewhere."""
    ranks = Ranks("gather_batch", group)
    if dst is None:
        return placed(gather(ranks, lambda: ("dst=None", batch)), batch)

    def divide() -> tuple[str, Batch, dict[int, Batch]]:
        return f"dst={ranks.member('dst', dst)}", batch, {int(dst): batch}

    gathered = exchange(ranks, divide)
    return gathered if ranks.rank == dst else None


def scatter_batch(batch: Batch | Sequence[Batch] | None, group: Group = None, *, src: int = 0) -> Batch:
    """This rank's part of what the group's rank `src` gives. What the other ranks give is ignored.

    That is a batch for each rank, or one batch, which is cut into runs of as equal a number of rows as can be.
    """
    ranks = Ranks("scatter_batch", group)
    messages: list[Pieces] = [[]] * ranks.size

    def describe() -> tuple[str, list[int]]:
        if ranks.member("src", src) == ranks.rank:
            parts = batch
            if isinstance(parts, Batch):
                parts = parts.split([len(range(rank, len(parts), ranks.size)) for rank in range(ranks.size)])
            if not isinstance(parts, Sequence) or len(parts) != ranks.size:
                raise InputError(f"src must give a Batch or {ranks.size} of them, not {reprlib.repr(parts)}")
            messages[:] = [_encode(part) for part in parts]
        return f"src={src}", list(map(_size, messages))

    sizes = ranks.share(describe)
    return Batch.from_bytes(ranks.all_to_all(messages, sizes)[src])


def broadcast_batch(batch: Batch | None, group: Group = None, *, src: int = 0) -> Batch:
    """The batch of the group's rank `src`. What the other ranks give is ignored."""
    ranks = Ranks("broadcast_batch", group)
    message: Pieces = []

    def describe() -> tuple[str, int]:
        nonlocal message
        if ranks.member("src", src) == ranks.rank:
            message = _encode(batch)
        return f"src={src}", _size(message)

    sizes = ranks.share(describe)
    return Batch.from_bytes(ranks.all_gather(message, sizes)[src])


def gather(ranks: Ranks, make: Callable[[], tuple[Any, Batch]]) -> Batch:
    """`make` returns what the ranks must agree in, and this rank's batch. Gives all rows, on the host."""
    message: Pieces = []

    def describe() -> tuple[Any, Any]:
        nonlocal message
        terms, batch = make()
        message = _encode(batch)
        return terms, (layout_of(batch), _size(message))

    layouts, sizes = zip(*ranks.share(describe), strict=True)
    common_layout(layouts)
    parts = [Batch.from_bytes(data) for data in ranks.all_gather(message, sizes)]
    return Batch.concat([next((part[:0] for part in parts if part.columns), Batch()), *parts])


def exchange(ranks: Ranks, divide: Callable[[], tuple[Any, Batch, dict[int, Batch]]]) -> Batch:
    """`divide` returns what the ranks must agree in, this rank's batch, and its rows for each rank.

    Gives the rows for this rank, in the order of their sources. Those that stay are never written.
    """
    messages: list[Pieces] = [[]] * ranks.size
    batch = kept = result = Batch()

    def describe() -> tuple[Any, Any]:
        nonlocal batch, kept
        terms, batch, parts = divide()
        kept = placed(need_batch("batch", parts.pop(ranks.rank, Batch())))
        for rank, part in parts.items():
            messages[rank] = _encode(part)
        return terms, (layout_of(batch), list(map(_size, messages)))

    layouts, sizes = zip(*ranks.share(describe), strict=True)
    columns = placed(Batch(blank(common_layout(layouts), {}), info=batch.info)[:0], batch)
    received = ranks.all_to_all(messages, sizes)

    def assemble() -> tuple[None, None]:
        nonlocal result
        parts = [placed(Batch.from_bytes(data), batch) if len(data) else Batch() for data in received]
        parts[ranks.rank] = kept
        result = Batch.concat([columns, *parts])
        return None, None

    ranks.share(assemble)  # ids or info may clash on one rank alone
    return result


def _encode(batch: Any) -> Pieces:
    return formats.to_pieces(parts_of(need_batch("batch", batch)))


def _size(message: Pieces) -> int:
    return sum(map(len, message))
