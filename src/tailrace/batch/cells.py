"""Cells and tensors as trees of JSON values, and back, exactly.

What JSON lacks becomes an object with one key that starts with `$`: (1, b"a") is {"$tuple": [1, {"$bytes": "YQ=="}]}.
Reading builds only the types named here. Bulk data goes inline as base64, or into raw buffers, by their number.
"""

import base64
import datetime
import decimal
import math
import re
import struct
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace._dynamic import Cell, Json
from tailrace.batch import tensors
from tailrace.batch.columns import Cells
from tailrace.batch.tensors import Bytes, to_raw
from tailrace.errors import FormatError, InputError

BytesLike = Any  # what has the buffer protocol, which Python 3.11 has no type for

MAX_DEPTH = 64
LARGE = 256  # the length from which a string is worth sharing

DTYPES = {
    tensors.dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not tensors.dtype_name(dtype).startswith("q")
}
_WRITTEN_AS_TEXT: dict[type, Callable[[str], Cell]] = {
    complex: complex,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    uuid.UUID: uuid.UUID,
}
_PARSERS = {f"${kind.__name__.lower()}": parse for kind, parse in _WRITTEN_AS_TEXT.items()}
_ARRAY_DTYPE = re.compile(r"[<>|]([biufcSU]\d{1,9}|[mM]8(\[\w{1,9}\])?)")
_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)
_SIZES = range(2**48)
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeEncodeError) as error:
        raise InputError(f"{what} cannot be written: {error}") from None


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Whatever damaged data makes a parser or a constructor raise is a FormatError."""
    try:
        yield
    except _ERRORS as error:
        raise FormatError(f"cannot read {what}: {str(error)[:300]}") from error


class Writer:
    """Where `shared` is a list, bytes, arrays, tensors and long strings go there, each object once."""

    def __init__(self, buffers: list[Bytes] | None = None, shared: list[Json] | None = None) -> None:
        self.buffers, self.shared = buffers, shared
        self._numbers: dict[int, int] = {}

    def cell(self, value: Cell, depth: int = 0) -> Json:
        kind = type(value)
        if depth > MAX_DEPTH:
            raise InputError(f"a cell is nested more than {MAX_DEPTH} deep, or contains itself")
        if value is None or kind is bool or (kind is str and len(value) < LARGE and is_unicode(value)):
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": _float_name(value)}
        if kind is list or kind is tuple or kind is Cells:
            items = [self.cell(item, depth + 1) for item in value]
            return {"$tuple": items} if kind is tuple else items
        if kind is dict:
            if all(type(key) is str and key[:1] != "$" and is_unicode(key) for key in value):
                return {key: self.cell(item, depth + 1) for key, item in value.items()}
            return {"$dict": [[self.cell(part, depth + 1) for part in pair] for pair in value.items()]}
        if kind is np.ndarray and value.dtype == object:
            return {"$objects": [list(value.shape), [self.cell(item, depth + 1) for item in value.flat]]}
        if kind in _WRITTEN_AS_TEXT:
            return {f"${kind.__name__.lower()}": str(value) + "*" * getattr(value, "fold", 0)}
        if kind is datetime.timedelta:
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        if self.shared is None or isinstance(value, np.generic):
            return self._leaf(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.shared)
            self.shared.append(self._leaf(value))
        return {"$shared": self._numbers[id(value)]}

    def _leaf(self, value: Cell) -> Json:
        kind = type(value)
        if kind is str:
            return value if is_unicode(value) else {"$str": self.raw(value.encode("utf-8", "surrogatepass"))}
        if kind is bytes or kind is bytearray:
            return {f"${kind.__name__}": self.raw(value)}
        if isinstance(value, Tensor) and tensors.is_dense(value):
            return {"$tensor": self.tensor(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and _ARRAY_DTYPE.fullmatch(value.dtype.str):
            array = np.asarray(value)
            parts = [array.dtype.str, list(array.shape), self.raw(array.ravel().view(np.uint8))]
            return {"$array" if kind is np.ndarray else "$scalar": parts}
        raise InputError(f"no format holds this {kind.__name__}; turn it into bytes, an array or a dict")

    def tensor(self, tensor: Tensor) -> list[Json]:
        if tensor.is_meta:
            raise InputError("a tensor on the meta device has no data")
        numbers = _as_numbers(tensor) if self.buffers is None else None
        data = self.raw(to_raw(tensor)) if numbers is None else numbers
        return [tensors.dtype_name(tensor.dtype), list(tensor.shape), data]

    def raw(self, data: BytesLike) -> Json:
        if self.buffers is None:
            return base64.b64encode(data).decode()
        self.buffers.append(np.frombuffer(data, np.uint8))
        return len(self.buffers) - 1


class Reader:
    """Reads each buffer at most once, so that a small input cannot make many copies of one."""

    def __init__(self, buffers: Sequence[memoryview] = ()) -> None:
        self._buffers = dict(enumerate(buffers))
        self._shared: list[Json] = []

    def share(self, trees: list[Json]) -> None:
        """Read the values that `$shared` points to, in place of those of the column before."""
        self._shared = []
        self._shared = [self.cell(tree, MAX_DEPTH) for tree in trees]  # at that depth only leaves pass

    def cell(self, tree: Json, depth: int = 0) -> Cell:
        if depth > MAX_DEPTH:
            raise FormatError(f"a cell is nested more than {MAX_DEPTH} deep")
        if type(tree) is list:
            return [self.cell(item, depth + 1) for item in tree]
        if type(tree) is not dict:
            return tree
        if len(tree) != 1 or not next(iter(tree)).startswith("$"):
            return {key: self.cell(item, depth + 1) for key, item in tree.items()}
        match next(iter(tree.items())):
            case "$shared", int(number) if 0 <= number < len(self._shared):
                return self._shared[number]
            case "$int", str(digits):
                return int(digits, 16)
            case "$float", str(name):
                return _named_float(name)
            case "$tuple", list(items):
                return tuple(self.cell(items, depth))
            case "$dict", list(pairs):
                return {self.cell(key, depth + 1): self.cell(item, depth + 1) for key, item in pairs}
            case "$objects", [shape, list(items)]:
                return np.fromiter(self.cell(items, depth), object, len(items)).reshape(as_shape(shape))
            case "$timedelta", [int(days), int(seconds), int(microseconds)]:
                return datetime.timedelta(days, seconds, microseconds)
            case "$str", data:
                return bytes(self.raw(data)).decode("utf-8", "surrogatepass")
            case "$bytes", data:
                return self.raw(data).tobytes()
            case "$bytearray", data:
                return bytearray(self.raw(data))
            case "$tensor", parts:
                return self.tensor(parts)
            case ("$array" | "$scalar") as tag, [str(dtype), shape, data] if _ARRAY_DTYPE.fullmatch(dtype):
                array = self.raw(data).view(dtype).reshape(as_shape(shape))
                if array.dtype.kind == "U" and (array.ravel().view(dtype[0] + "u4") > 0x10FFFF).any():
                    raise FormatError("an array of strings is not Unicode")
                return array if tag == "$array" else array.reshape(())[()]
            case tag, str(text) if tag in _PARSERS:
                value = _PARSERS[tag](text.removesuffix("*"))
                return value.replace(fold=1) if text.endswith("*") else value  # an hour that occurs twice
        raise FormatError(f"a cell tagged {next(iter(tree))!r} is unknown or malformed")

    def tensor(self, parts: Json) -> Tensor:
        name, shape, data = parts
        dtype, shape = as_dtype(name), as_shape(shape)
        if type(data) is list:
            return _from_numbers(data, dtype).reshape(shape)
        raw, size = self.raw(data), math.prod(shape) * dtype.itemsize
        if len(raw) != size:
            raise FormatError(f"{name}{shape} needs {size} bytes, but {len(raw)} are there")
        return tensors.from_raw(raw, dtype, shape)

    def raw(self, data: Json) -> Bytes:
        if type(data) is str:
            return np.frombuffer(bytearray(base64.b64decode(data, validate=True)), np.uint8)
        if data not in self._buffers:
            raise FormatError(f"buffer {data!r} is missing, or used twice")
        return np.frombuffer(self._buffers.pop(data), np.uint8)


def as_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise FormatError(f"this torch has no dtype {name!r}")
    return DTYPES[name]


def as_shape(shape: object) -> list[int]:
    if type(shape) is not list or len(shape) > 64 or not all(type(n) is int and n in _SIZES for n in shape):
        raise FormatError(f"{shape!r} is not a shape")
    return shape


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which UTF-8 cannot hold."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _float_name(value: float) -> str:
    """NaN, Infinity or -Infinity; for an unusual NaN, its bits."""
    name, bits = _NOT_FINITE[str(value)], struct.pack(">d", value)
    return name if struct.pack(">d", float(name)) == bits else bits.hex()


def _named_float(name: str) -> float:
    return float(name if name in _NOT_FINITE.values() else struct.unpack(">d", bytes.fromhex(name))[0])


def _as_numbers(tensor: Tensor) -> list[Json] | None:
    """The elements as JSON numbers, or None where those would lose a bit."""
    flat = tensor.detach().cpu().ravel()
    if not tensors.has_nan(flat.dtype):
        return flat.tolist() if tensors.is_integral(flat.dtype) else None
    wide = flat.double()
    numbers: list[Json] = wide.tolist()
    unusual = (~wide.isfinite()).nonzero().ravel().tolist()
    for at in unusual:
        numbers[at] = _NOT_FINITE[str(numbers[at])]
    exact = not unusual or np.array_equal(to_raw(_from_numbers(numbers, flat.dtype)), to_raw(flat))
    return numbers if exact else None


def _from_numbers(numbers: list[Json], dtype: torch.dtype) -> Tensor:
    kinds = set(map(type, numbers))
    if tensors.has_nan(dtype) and kinds <= {float, int, str}:
        numbers = [_named_float(n) if type(n) is str else n for n in numbers] if str in kinds else numbers
        return torch.from_numpy(np.array(numbers, np.float64)).to(dtype)
    if tensors.is_integral(dtype) and kinds <= {bool if dtype == torch.bool else int}:
        return torch.from_numpy(np.array(numbers, tensors.dtype_name(dtype)))
    raise FormatError(f"{sorted(kind.__name__ for kind in kinds)} are no values for {dtype}")
