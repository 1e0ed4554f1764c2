"""Gathers of tensors and lists whose lengths differ between ranks."""

import math
import pickle
import reprlib
from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace._ranks import INLINE_BYTES, Group, Ranks, empty
from tailrace.batch.tensors import as_tensor, bits, dtype_name, to_raw
from tailrace.errors import InputError

_T = TypeVar("_T")


class _Rows(msgspec.Struct, array_like=True):
    count: int
    device: str
    inline: bytes | None  # the rows themselves, if they are so few that they travel with this description


def gather_rows(tensor: Tensor, group: Group = None) -> Tensor:
    """All ranks' rows, in rank order and bit for bit, on the device of `tensor` and without a gradient.

    The ranks may differ in their number of rows, but not in dtype or trailing shape.
    """
    ranks = Ranks("gather_rows", group)
    with ranks.checking():
        tensor = as_tensor("tensor", tensor).detach()
        inline = to_raw(tensor).tobytes() if tensor.is_cpu and tensor.nbytes <= INLINE_BYTES - 256 else None
    terms = f"{dtype_name(tensor.dtype)} rows of shape {list(tensor.shape[1:])}"
    shares = ranks.share(_Rows(len(tensor), tensor.device.type, inline), terms)
    shape = (sum(rows.count for rows in shares), *tensor.shape[1:])
    width = math.prod(shape[1:]) * tensor.itemsize
    if shape[0] * width == 0:
        return tensor.new_empty(shape)
    if all(rows.inline is not None for rows in shares):
        output = torch.frombuffer(bytearray().join(rows.inline or b"" for rows in shares), dtype=torch.uint8)
    else:
        # A group may have a backend for each device, and all ranks must pick the same.
        device, *others = {rows.device for rows in shares}
        stays = ranks.size == 1 or (not others and device in ranks.devices)
        output = empty(shape[0] * width, device if stays else ranks.device)
        parts = output.split_with_sizes([rows.count * width for rows in shares])
        if len(own := parts[ranks.rank]):
            _copy(tensor, own)
        ranks.fill(parts)
    return output.to(tensor.device).view(tensor.dtype).view(shape)


def _copy(tensor: Tensor, into: Tensor) -> None:
    if tensor.is_cpu and into.is_cpu and tensor.is_contiguous():
        np.copyto(into.numpy(), to_raw(tensor))
    else:
        source = bits(tensor)
        into.view(source.dtype).view(source.shape).copy_(source)


def gather_lists(items: Iterable[_T], group: Group = None) -> list[_T]:
    """All ranks' items in one list, in rank order. They are pickled, so the ranks must trust each other."""
    ranks = Ranks("gather_lists", group)
    with ranks.checking():
        if isinstance(items, str | bytes | Mapping):  # only its letters or keys would arrive
            raise InputError(f"items must be a list, not {reprlib.repr(items)}: put it in one")
        own = pickle.dumps(list(items), 5)
    return [item for message in ranks.share(own) for item in pickle.loads(message)]
