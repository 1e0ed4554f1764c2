"""Columns that have a value for each response token."""

import reprlib

import numpy as np
import torch
from torch import Tensor

from tailrace.batch import Ragged
from tailrace.batch.indices import Ints, offsets_of
from tailrace.batch.tensors import as_tensor, take
from tailrace.errors import InputError


def per_token(values: Tensor, like: Ragged) -> Ragged:
    """Each row's value, such as its advantage, at every token that the row has in `like`."""
    values = as_tensor("values", values)
    if not isinstance(like, Ragged) or len(like) != len(values):
        raise InputError(f"like must be a Ragged of {len(values)} rows, not {reprlib.repr(like)}")
    return like.with_values(take(values, np.repeat(np.arange(len(like)), like.lengths)))


def token_values(name: str, column: object, like: Ragged) -> Tensor:
    """The values of `column`, without a gradient. It must have a number for each token of `like`."""
    if not (
        isinstance(column, Ragged)
        and column.values.ndim == 1
        and np.array_equal(column.offsets, like.offsets)
    ):
        raise InputError(f"{name} must have the rows and lengths of {like}, not be {column!r:.100}")
    return column.values.detach()


def trained_tokens(mask: Ragged) -> Ints:
    """How many tokens each sequence trains on."""
    if not isinstance(mask, Ragged) or mask.values.ndim != 1:
        raise InputError(f"mask must be a Ragged with a flag for each token, not {reprlib.repr(mask)}")
    values = mask.values.detach().cpu()
    flags = values.bool()
    if values.dtype != torch.bool and len(odd := values[values != flags.to(values.dtype)]):
        raise InputError(f"mask must hold only zeros and ones, not {odd[0].item()}")
    return np.diff(offsets_of(flags.long().numpy())[mask.sequences.offsets])


def need_known_tokens(tokens: Tensor, vocabulary: int) -> None:
    if len(odd := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise InputError(f"token {int(odd[0])} is outside the vocabulary of {vocabulary}")


def widened(values: Tensor) -> Tensor:
    """In float32, or in float64 if they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
