"""How ids, lists of sequences and jagged rows travel in containers that have no place for them."""

from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tailrace.balance.siblings import numbered
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.ids import Ids
from tailrace.errors import InputError

PREFIX = "tailrace."  # starts every key that an adapter adds
ID = PREFIX + "id"
SEQUENCES = PREFIX + "sequences."  # before a column's name: the lengths of each row's sequences

Seqlens = Sequence[Sequence[int]]
KnownOffsets = dict[tuple[bytes, torch.device], Tensor]


def require(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(f"this adapter needs {name}: pip install {name}", name=name) from None


def check_exportable(batch: Batch) -> None:
    need_batch("batch", batch)
    if taken := [key for key in (*batch.columns, *batch.info) if str(key).startswith(PREFIX)]:
        raise InputError(f"names that start with {PREFIX!r} are the adapters' own: rename {taken}")


def as_ids(ids: Iterable[str] | None, rows: int) -> Ids:
    """Rows that the framework has repeated are named as `Batch.take` names copies: a, a, b gives a#0, a#1, b."""
    if ids is None:
        return Ids.made_up(rows)
    listed = list(ids)
    return Ids.of(dict.fromkeys(listed)).take(numbered(listed))


def to_seqlens(ragged: Ragged) -> list[list[int]]:
    """The lengths of each row's sequences."""
    if (counts := ragged.counts) is None:
        return [[length] for length in ragged.lengths.tolist()]
    return Ragged.from_lengths(ragged.sequences.lengths, counts).tolist()


def from_seqlens(values: Tensor, lengths: Seqlens) -> Ragged:
    sequences = Ragged.from_lengths(values, [length for row in lengths for length in row])
    return Ragged.from_lengths(sequences, [len(row) for row in lengths])


def to_jagged(ragged: Ragged, dim: int, known: KnownOffsets) -> Tensor:
    """torch combines jagged tensors only if they have the very same offsets, so `known` keeps those."""
    key = ragged.offsets.tobytes(), ragged.device
    if key not in known:
        known[key] = torch.tensor(ragged.offsets, device=ragged.device)
    values = ragged.values.movedim(0, dim - 1).contiguous()
    return torch.nested.nested_tensor_from_jagged(values, known[key], jagged_dim=dim)


def from_jagged(nested: Any) -> tuple[Ragged, int]:
    """The rows, with their ragged dimension first, and which dimension of `nested` that was."""
    if nested.layout != torch.jagged:
        return Ragged.from_list(nested.unbind()), 1
    dim = nested._ragged_idx  # noqa: SLF001 (verl sets torch's field by hand, and the shape does not follow)
    values, offsets = nested.values().movedim(dim - 1, 0), nested.offsets()
    if nested.lengths() is None:
        return Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0]), dim
    spans = zip(offsets.tolist(), nested.lengths().tolist(), strict=False)
    return Ragged.from_list(values[start : start + length] for start, length in spans), dim
