"""A whole store in one file: a prefix, then sections that each start with their size.

The first section is a JSON manifest, and the others are batches in the bytes format. docs/formats.md has the layout.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from tailrace._files import replacing
from tailrace.batch import Batch, formats
from tailrace.batch.batch import parts_of
from tailrace.batch.cells import reading
from tailrace.errors import FormatError
from tailrace.store import chunks
from tailrace.store import messages as m
from tailrace.store.link import Received

VERSION = 1
MAGIC = b"tr-store"
_PREFIX = struct.Struct("<8sII")  # magic, version, CRC-32 of the manifest
_SIZE = struct.Struct("<Q")


class Partition(msgspec.Struct):
    ids: list[str]  # in the order of arrival
    state: m.State


class Manifest(msgspec.Struct):
    settings: m.Settings
    partitions: dict[str, Partition]


def write(path: str | os.PathLike[str], contents: m.Contents, payloads: Sequence[Received]) -> None:
    """A reader sees the old file or the whole new one, also after a crash."""
    remaining = iter(payloads)
    partitions = {found.partition: Partition(found.ids, state) for found, state in contents.partitions}
    manifest = msgspec.json.encode(Manifest(contents.settings, partitions))
    with replacing(Path(path)) as file:
        file.write(_PREFIX.pack(MAGIC, VERSION, zlib.crc32(manifest)) + _SIZE.pack(len(manifest)) + manifest)
        for found, _ in contents.partitions:
            for batch in chunks.batches(found, list(islice(remaining, len(found.chunks)))):
                pieces = formats.to_pieces(parts_of(batch.with_info(partition=found.partition)))
                file.writelines([_SIZE.pack(sum(map(len, pieces))), *pieces])
        file.write(_SIZE.pack(0))


@contextlib.contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[tuple[Manifest, Iterator[tuple[str, Batch]]]]:
    """The manifest, and each batch with its partition."""
    what = f"{os.fspath(path)!r} as a store"

    def batches() -> Iterator[tuple[str, Batch]]:
        with reading(what):
            while len(data := _section(file)):
                batch = Batch.from_bytes(data)
                if batch.info["partition"] not in manifest.partitions:
                    raise FormatError(f"its manifest has no partition {batch.info['partition']!r}")
                yield batch.info["partition"], batch
            if file.read(1):
                raise FormatError("bytes follow its end")

    with Path(path).open("rb") as file:
        with reading(what):
            magic, version, checksum = _PREFIX.unpack(_take(file, _PREFIX.size))
            if magic != MAGIC:
                raise FormatError(f"the start is {magic!r}, not {MAGIC!r}")
            if version != VERSION:
                raise FormatError(f"its format is version {version}, but this release reads only {VERSION}")
            if zlib.crc32(text := _section(file)) != checksum:
                raise FormatError("corrupt: the checksum does not match")
            manifest = msgspec.json.decode(text, type=Manifest)
        yield manifest, batches()


def _section(file: BinaryIO) -> memoryview:
    return _take(file, _SIZE.unpack(_take(file, _SIZE.size))[0])


def _take(file: BinaryIO, size: int) -> memoryview:
    if size > (left := os.fstat(file.fileno()).st_size - file.tell()):
        raise FormatError(f"truncated: {size} more bytes are needed, but {left} are there")
    return np.fromfile(file, np.uint8, size).data
