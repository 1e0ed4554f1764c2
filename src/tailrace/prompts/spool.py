"""Records in a nameless temporary file, where any one of them is a single read away."""

import os
import tempfile
import weakref
from array import array

from tailrace.errors import InputError


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, record: bytes) -> None:
        try:
            self._file.write(record)
        except OSError as error:
            raise InputError(
                f"cannot index the prompts in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from None
        self._offsets.append(self._offsets[-1] + len(record))

    def __getitem__(self, index: int) -> bytes:
        self._file.flush()
        start, end = self._offsets[index : index + 2]
        return os.pread(self._file.fileno(), end - start, start)

    def __getstate__(self) -> list[bytes]:
        """The records themselves, since their source may have been a pipe, or may lie on another machine."""
        return [self[index] for index in range(len(self._offsets) - 1)]

    def __setstate__(self, records: list[bytes]) -> None:
        Spool.__init__(self)
        for record in records:
            self.append(record)
        self._file.flush()  # before a fork could share the buffer
