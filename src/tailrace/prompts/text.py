"""Text files as people save them."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from tailrace.errors import InputError

DELIMITERS = ",\t;|"
TITLE_LINES = 20  # how far down a header may be


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def column_key(name: str) -> str:
    """`Prompt ID` and `prompt_id` name the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def delimited(path: Path, text: str, names: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """The header, which is the first row with one of `names`, then each row that is not blank; with their lines."""
    lines = text.split("\n", TITLE_LINES)
    for start, line in enumerate(lines[:TITLE_LINES]):
        headers = {
            delimiter: next(csv.reader([line[:100_000]], delimiter=delimiter), []) for delimiter in DELIMITERS
        }
        found = [key for key, header in headers.items() if any(column_key(cell) in names for cell in header)]
        if found:
            delimiter = max(found, key=lambda key: len(headers[key]))
            reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, strict=True)
            try:
                yield from ((start + reader.line_num, row) for row in reader if any(map(str.strip, row)))
            except csv.Error as error:
                raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None
            return
    raise InputError(f"{path} has no header with a column named {' or '.join(names)}")
