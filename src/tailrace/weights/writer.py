"""Writes a safetensors file into shared memory as its tensors come, without knowing how many will."""

import math
import mmap
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec
import torch
from torch import Tensor

from tailrace.errors import InputError
from tailrace.weights import memory
from tailrace.weights.layout import DTYPES, LENGTH, TensorSpec, dtype_name, encode_header

HEADER_ROOM = 1 << 17  # about 1,000 tensors; with more, the data is moved once
ALIGNMENT = 8
LARGE = 16 << 20  # bytes; for fewer, it pays neither to check the room nor to start a thread
_ALLOCATED_AT_ONCE = 1 << 20

Piece = tuple[int, Tensor]  # the index of its first element in the flattened tensor, and its elements


class Written(msgspec.Struct):
    """Where the snapshot is, or else why there is none."""

    address: memory.Address | None = None
    nbytes: int = 0
    id: str = ""
    error: str = ""


class Writer:
    """A refusal stops it, and is kept in `error`: the rank that writes must still take part in every gather."""

    def __init__(self, expected: int) -> None:
        """`expected` bytes are sure to come."""
        self.error = ""
        self._specs: dict[str, TensorSpec] = {}
        self._unaligned: dict[str, Tensor] = {}  # these go last, or they would misalign the others
        self._end, self._reserved = HEADER_ROOM, HEADER_ROOM + expected
        self._segment: memory.Segment | None = None
        self._allocator = threading.Thread(target=self._allocate, name="tailrace-weights", daemon=True)
        with self._stopping_on_refusal():
            self._segment = memory.Segment.create()
            if expected > LARGE:
                memory.require(expected)
                with suppress(OSError):  # the write then says what is wrong
                    os.ftruncate(self._descriptor, self._reserved)
                    self._allocator.start()

    def add(self, name: str, like: Tensor, pieces: Iterable[Piece]) -> None:
        """Write a tensor that has the shape and dtype of `like`."""
        if self.error:
            return
        with self._stopping_on_refusal():
            if name in self._specs or name in self._unaligned:
                raise InputError(f"the weights have two tensors named {name!r}")
            if dtype_name(like) not in DTYPES:
                raise InputError(f"a snapshot cannot hold {name!r}, which is {like.dtype}")
            if like.nbytes % ALIGNMENT == 0:
                return self._append(name, like, pieces)
            whole = self._unaligned[name] = torch.empty(like.shape, dtype=like.dtype, device="cpu")
            for first, piece in pieces:
                whole.view(-1)[first : first + len(piece)] = piece

    def finish(self) -> Written:
        """Complete the file. The writer holds its memory until `stop`."""
        if not self.error:
            with self._stopping_on_refusal():
                for name, tensor in sorted(self._unaligned.items(), key=lambda item: -item[1].element_size()):
                    self._append(name, tensor, [(0, tensor.view(-1))])
                self._write_header()
                address = memory.Address.of(self._descriptor)
                return Written(address, self._end - HEADER_ROOM, secrets.token_hex(16))
        return Written(error=self.error)

    def stop(self, reason: str = "the writer has stopped") -> None:
        """Write no more, and let go of the memory."""
        self._end_allocator()
        self.error, self._segment = self.error or reason, None

    @property
    def _descriptor(self) -> int:
        assert self._segment is not None
        return self._segment.descriptor

    @contextmanager
    def _stopping_on_refusal(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.stop(str(error))

    def _append(self, name: str, like: Tensor, pieces: Iterable[Piece]) -> None:
        size = like.nbytes  # of all of it, even if it is sharded
        if size > LARGE and self._end + size > self._reserved:
            memory.require(size)
        self._specs[name] = TensorSpec(tuple(like.shape), dtype_name(like), self._end, size)
        for first, piece in pieces:
            data = piece.cpu().contiguous().view(torch.uint8).numpy().data
            self._write(data, self._end + first * like.element_size())
            del piece, data  # before the next is gathered
        self._end += size

    def _write_header(self) -> None:
        if not self._specs:
            raise InputError("there are no tensors to take a snapshot of")
        self._end_allocator()
        os.ftruncate(self._descriptor, self._end)
        header = encode_header(self._specs, HEADER_ROOM)
        start = math.ceil((LENGTH.size + len(header)) / HEADER_ROOM) * HEADER_ROOM
        if shift := start - HEADER_ROOM:
            for at in reversed(range(HEADER_ROOM, self._end, LARGE)):
                data = os.pread(self._descriptor, min(LARGE, self._end - at), at)
                self._write(memoryview(data), at + shift)
        self._write(memoryview(LENGTH.pack(start - LENGTH.size) + header.ljust(start - LENGTH.size)), 0)

    def _write(self, data: memoryview, at: int) -> None:
        # Through a mapping, a full file system would kill the process with SIGBUS.
        try:
            while data:
                written = os.pwrite(self._descriptor, data, at)
                data, at = data[written:], at + written
        except OSError as error:
            raise memory.shortage(len(data), os.strerror(error.errno or 0).lower()) from None

    def _allocate(self) -> None:
        """On a second core, have the kernel allocate the file's pages from its end back to where the writing is.

        Allocating is two thirds of a write. Mapping does it without the file's lock, for which a second writer
        would wait. Whatever fails here is left for the write to report.
        """
        step, flags = _ALLOCATED_AT_ONCE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        with suppress(OSError):
            for at in reversed(range(0, self._reserved - step, step)):
                if not self._end < at < self._reserved:
                    return
                mmap.mmap(self._descriptor, step, flags, mmap.PROT_READ, offset=at).close()

    def _end_allocator(self) -> None:
        self._reserved = 0
        if self._allocator.is_alive():
            self._allocator.join()
