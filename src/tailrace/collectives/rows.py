"""Gathers of tensors and lists whose lengths differ between ranks."""

import math
import pickle
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tailrace.batch.tensors import as_tensor, bits, dtype_name, to_raw
from tailrace.collectives.ranks import SLOT, Group, Ranks, empty
from tailrace.errors import InputError

_T = TypeVar("_T")

_INLINE = SLOT - 256  # so few bytes travel with their description


def gather_rows(tensor: Tensor, group: Group = None) -> Tensor:
    """All ranks' rows, in rank order and bit for bit, on the device of `tensor` and without a gradient.

    The ranks may differ in their number of rows, but not in dtype or trailing shape.
    """
    ranks = Ranks("gather_rows", group)

    def describe() -> tuple[str, Any]:
        nonlocal tensor
        tensor = as_tensor("tensor", tensor).detach()
        inline = to_raw(tensor).data if tensor.is_cpu and tensor.nbytes <= _INLINE else None
        rows = f"{dtype_name(tensor.dtype)} rows of shape {list(tensor.shape[1:])}"
        return rows, (len(tensor), tensor.device.type, inline)

    counts, devices, inlines = zip(*ranks.share(describe), strict=True)
    shape = (sum(counts), *tensor.shape[1:])
    width = math.prod(shape[1:]) * tensor.itemsize
    if shape[0] * width == 0:
        return tensor.new_empty(shape)
    if None not in inlines:
        output = torch.frombuffer(bytearray().join(inlines), dtype=torch.uint8)
    else:
        # A group may have a backend for each device, and all ranks must pick the same.
        stays = ranks.size == 1 or (len(set(devices)) == 1 and devices[0] in ranks.devices)
        device = devices[0] if stays else ranks.device
        output = empty(shape[0] * width, device)
        parts = output.split_with_sizes([count * width for count in counts])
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

    def describe() -> tuple[None, bytes]:
        if isinstance(items, str | bytes | Mapping):  # only its letters or keys would arrive
            raise InputError(f"items must be a list, not {reprlib.repr(items)}: put it in one")
        return None, pickle.dumps(list(items), 5)

    messages = Ranks("gather_lists", group).share(describe)
    return [item for message in messages for item in pickle.loads(message)]
