"""Moving the rows of tensors, for every dtype.

Plain CPU tensors move as bytes, through numpy and Arrow, whose fresh memory is several times cheaper than
torch's. Tensors on another device, or that need a gradient, move through torch.
"""

import math
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.batch.indices import Ints, spread
from tailrace.errors import InputError

Bytes = NDArray[np.uint8]
Dense = Tensor | np.ndarray

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEW_SPANS = 64  # up to here, a Python step for each span costs less than a call to Arrow
_POOLED_BYTES = 16 << 20  # from here, malloc maps fresh pages each time, while Arrow's pool reuses its own


def as_tensor(what: str, value: object) -> Tensor:
    """`value` as a dense tensor of at least one dimension. An array shares its memory where it can."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W", "A"]))
    if not isinstance(value, Tensor):
        raise InputError(f"{what} must be a tensor or an array of numbers, not {reprlib.repr(value)}")
    if not is_dense(value):
        raise InputError(f"{what} must be a dense tensor, not a sparse, nested or quantized one")
    if value.ndim == 0:
        raise InputError(f"{what} must have at least one dimension, not be the scalar {value!r}")
    return value


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def pack(sequences: Sequence[Sequence[object] | Dense], dtype: torch.dtype | None) -> Tensor:
    """One tensor with the values of all `sequences`: tensors, arrays or lists of numbers."""
    for sequence in sequences:
        if not is_sequence(sequence):
            raise InputError(f"a row must be a tensor, an array or a list, not {reprlib.repr(sequence)}")
    plain = (list, tuple, range)
    if all(isinstance(sequence, plain) for sequence in sequences):
        return _from_numbers(list(chain.from_iterable(sequences)), dtype)
    parts = [
        _from_numbers(sequence, dtype) if isinstance(sequence, plain) else as_tensor("a row", sequence)
        for sequence in sequences
        if len(sequence) or not isinstance(sequence, plain)  # an empty list has no dtype to disagree with
    ]
    return concat(parts if dtype is None else [part.to(dtype) for part in parts])


def _from_numbers(numbers: Sequence[object], dtype: torch.dtype | None) -> Tensor:
    try:
        values = torch.tensor(numbers, dtype=dtype or (None if numbers else torch.int64))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"rows must hold numbers, not {reprlib.repr(numbers)}: {error}") from None
    if values.ndim != 1:
        raise InputError(f"a sequence with trailing dimensions must be a tensor, not {reprlib.repr(numbers)}")
    return values


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def row_type(tensor: Tensor) -> str:
    """What tensors must agree in to be concatenated, in words."""
    trailing = str(list(tensor.shape[1:])) if tensor.ndim > 1 else ""
    return dtype_name(tensor.dtype) + trailing + ("" if tensor.is_cpu else f" on {tensor.device}")


def bits(tensor: Tensor) -> Tensor:
    """An integer view where no gradient is lost by it, since torch lacks kernels for its rarer dtypes."""
    integer = _INTEGER_OF_SIZE.get(tensor.itemsize)
    if tensor.requires_grad or integer is None:
        return tensor
    return tensor.resolve_conj().resolve_neg().view(integer)


def to_raw(tensor: Tensor) -> Bytes:
    """The bytes of the tensor's own elements, without a copy if it is contiguous and on the CPU."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    return bits(tensor.detach()).numpy(force=True).ravel().view(np.uint8)


def from_raw(raw: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A view of `raw`, or a copy if it is not aligned."""
    if len(raw) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    interface = raw.__array_interface__
    address, read_only = interface["data"]
    if address % dtype.itemsize:
        raw = raw.copy()
    elif read_only:  # torch has no read-only tensors, and would warn of that
        raw = np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, False)}, raw=raw))
    return torch.from_numpy(raw).view(dtype).view(shape)


def same_tensor(one: Tensor, other: Tensor) -> bool:
    """Whether dtype, shape and bits agree. Any NaN equals any other."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    left, right = to_raw(one), to_raw(other)
    if np.array_equal(left, right):
        return True
    if not has_nan(one.dtype):
        return False
    differs = torch.from_numpy((left != right).reshape(-1, one.itemsize).any(axis=1))
    return all(bool(side.detach().cpu().float().ravel()[differs].isnan().all()) for side in (one, other))


def has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and not dtype_name(dtype).startswith("float4")


def is_integral(dtype: torch.dtype) -> bool:
    return dtype_name(dtype).removeprefix("u") in ("bool", "int8", "int16", "int32", "int64")


def padding(like: Tensor, value: float) -> Tensor:
    """One row of `value`."""
    shape = (1, *like.shape[1:])
    if value == 0:  # torch cannot fill its rarer dtypes, but their bits can be zero
        zeros = np.zeros(math.prod(shape) * like.itemsize, np.uint8)
        return from_raw(zeros, like.dtype, shape).to(like.device)
    with suppress(RuntimeError, TypeError, OverflowError):
        scalar = torch.full((), value, dtype=like.dtype, device="cpu")
        if not is_integral(like.dtype) or scalar.item() == value:
            return scalar.to(like.device).expand(shape)
    raise InputError(f"{dtype_name(like.dtype)} cannot hold the padding value {value!r}")


def concat(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    for tensor in tensors:
        if (tensor.dtype, tensor.shape[1:], tensor.device) != (first.dtype, first.shape[1:], first.device):
            raise InputError(f"cannot concatenate {row_type(first)} with {row_type(tensor)}")
    if any(tensor.requires_grad for tensor in tensors):
        return torch.cat(list(tensors))
    if not first.is_cpu:
        return torch.cat([bits(tensor) for tensor in tensors]).view(first.dtype)
    shape = (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:])
    out = None
    if (size := math.prod(shape) * first.itemsize) >= _POOLED_BYTES:
        import pyarrow as pa  # slow to load, and many processes never need it

        out = np.frombuffer(pa.allocate_buffer(size), np.uint8)
    return from_raw(np.concatenate([to_raw(tensor) for tensor in tensors], out=out), first.dtype, shape)


def take(tensor: Tensor, rows: Ints) -> Tensor:
    if _moves_as_bytes(tensor):
        raw = to_raw(tensor).reshape(len(tensor), -1).take(rows, axis=0)
        return from_raw(raw.ravel(), tensor.dtype, (len(rows), *tensor.shape[1:]))
    taken = bits(tensor).index_select(0, torch.tensor(rows, device=tensor.device))
    return taken if taken.dtype == tensor.dtype else taken.view(tensor.dtype)  # a view would cut the graph


def take_spans(tensor: Tensor, edges: Ints, spans: Ints) -> Tensor:
    """`tensor[edges[span] : edges[span + 1]]` for each of `spans`, one after another. `edges` must rise."""
    if not _moves_as_bytes(tensor):
        return take(tensor, spread(edges[spans], edges[spans + 1] - edges[spans]))
    width = math.prod(tensor.shape[1:]) * tensor.itemsize
    raw = gather_bytes(to_raw(tensor), edges, spans, width)
    return from_raw(raw, tensor.dtype, (len(raw) // width, *tensor.shape[1:]))


def _moves_as_bytes(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.is_contiguous() and tensor.numel() > 0


def gather_bytes(source: Bytes, edges: Ints, spans: Ints, width: int) -> Bytes:
    """`take_spans` of raw bytes, in which an element is `width` bytes long."""
    if len(spans) <= _FEW_SPANS:
        bounds = zip((edges[spans] * width).tolist(), (edges[spans + 1] * width).tolist(), strict=True)
        return np.concatenate([source[:0], *(source[start:stop] for start, stop in bounds)])
    import pyarrow as pa  # slow to load, and many processes never need it

    # To Arrow the spans are strings of bytes, which it takes with a memcpy each and no Python in between.
    offsets, data, numbers = map(pa.py_buffer, (edges * width, source, np.ascontiguousarray(spans, np.int64)))
    strings = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, offsets, data])
    taken = strings.take(pa.Array.from_buffers(pa.int64(), len(spans), [None, numbers]))
    size = taken.total_values_length
    return np.frombuffer(taken.buffers()[2], np.uint8, size) if size else np.empty(0, np.uint8)


class Pickled:
    """Unpickles as the tensor. Only its own elements travel, and with protocol 5 out of band."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[object, ...]:
        tensor = self.tensor
        return _unpickle, (to_raw(tensor), tensor.dtype, tuple(tensor.shape), tensor.device)


def _unpickle(raw: Bytes, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> Tensor:
    return from_raw(raw, dtype, shape).to(device)
