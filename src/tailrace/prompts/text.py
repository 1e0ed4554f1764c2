"""Text files as people save them: their encodings, and the rows of delimited ones."""

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tailrace.errors import InputError

MAX_ROW = 256 << 20  # characters
DELIMITERS = ",\t;|"
TITLE_LINES = 20  # how far down a header may be
HEAD = 1 << 16  # characters, from which a file's layout and header are told
SURROGATE = re.compile("[\ud800-\udfff]")
# By the byte-order mark that Windows writes, or else by the zero bytes of a first Latin letter.
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """A file's bytes, unzipped. Whatever goes wrong while they are read names the file."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def lines(
    path: Path, file: io.BufferedReader | gzip.GzipFile, encoding: str | None = None, advice: str = ""
) -> Iterator[str]:
    """Each with a line feed for its line end. Files joined end to end have byte-order marks on later lines too."""
    head = file.peek(4)
    encoding = encoding or next((name for mark, name in _ENCODINGS.items() if re.match(mark, head)), "utf-8")
    try:
        text = io.TextIOWrapper(file, codecs.lookup(encoding).name, "surrogateescape")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}") from None
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            if not re.match(r"[\s\ufeff]*\[", line):  # a JSON array may have all its rows on one line
                raise InputError(
                    f"{path}, line {number}: the row is over the limit of {MAX_ROW:,} characters"
                )
            line += text.readline()
        if not line.isascii() and SURROGATE.search(line):
            raise InputError(f"{path}, line {number}: not {encoding.upper()} text; save it as UTF-8{advice}")
        yield line.removeprefix("\ufeff")


def column_key(name: str) -> str:
    """`Prompt ID` and `prompt_id` name the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def split_header(line: str, names: Collection[str], delimiters: str = DELIMITERS) -> tuple[str, list[str]]:
    """The delimiter and the cells of a line that has one of `names`; else no cells."""
    splits = [(delimiter, _cells(line, delimiter)) for delimiter in delimiters]
    found = [split for split in splits if any(column_key(cell) in names for cell in split[1])]
    return max(found, key=lambda split: len(split[1]), default=("", []))


def delimited(
    path: Path, source: Iterator[str], names: Collection[str], advice: str = ""
) -> Iterator[tuple[int, list[str]]]:
    """The header, which is the first row with one of `names`, then each row that is not blank; with their lines."""
    above: list[str] = []
    for line in itertools.islice(source, TITLE_LINES):
        delimiter, header = split_header(line, names, "\t" * (".tsv" in path.name.lower()) + DELIMITERS)
        # A line right below one with as many cells is data that happens to hold a column's name.
        if header and not (above and _filled(_cells(above[-1], delimiter)) >= _filled(header) > 1):
            break
        above.append(line)
    else:
        first = next(filter(str.strip, above), "").strip()
        raise InputError(
            f"{path} has no header with a column named {' or '.join([*names][:8])}; it begins {first!r:.120}{advice}"
        )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))  # the module has no limit for one reader
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in line)
    keys = [column_key(cell) for cell in header]
    start = number = len(above) + 1
    yield number, header
    try:
        for row in reader:
            repeated = len(row) == len(keys) and all(  # in files joined end to end
                len(cell) < 200 and column_key(cell) == key for cell, key in zip(row, keys, strict=True)
            )
            if _filled(row) and not repeated:
                yield number + 1, row
            number = start + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number + 1}: a quoted cell is broken ({error}); write a quote inside one as two"
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:HEAD]], delimiter=delimiter, skipinitialspace=True), [])


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
