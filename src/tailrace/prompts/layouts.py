"""The rows of JSON, delimited and plain text, each with the line where it begins. None holds a whole file."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailrace.errors import InputError
from tailrace.prompts import text as texts
from tailrace.prompts.cells import TOO_DEEP
from tailrace.prompts.text import column_key, delimited, lines, split_header, too_large
from tailrace.prompts.warning import WarnOnce

Rows = Iterator[tuple[int, dict[str, Any], str | None]]  # line, cells, and their JSON where it is at hand
LAYOUTS = ("parquet", "json", "csv", "text")
SUFFIXES = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".txt": "text",
}
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|mean)( \w+s| \(.*\))?:?", re.I)
_NUMBER = re.compile(r"=.*|\D{0,2}\d[\d\s.,']*\D{0,2}")  # `=SUM(B2:B9)`, `$1,200`, `85 %`
_SPACE = re.compile(r"[\s\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def named_layout(path: Path) -> str | None:
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def guess_layout(path: Path, head: str, names: Collection[str]) -> str:
    """By the file's name, except where its beginning leaves no doubt."""
    named, head = named_layout(path), head.lstrip("\ufeff \t\n")
    if named == "json" or re.match(r'([\[{]\s*){1,3}"', head) or (named is None and head.startswith("[")):
        return "json"
    if named == "csv":
        return named
    # A spreadsheet's "Unicode text" is a .txt file with tabs, maybe below a title.
    first, *later = head.split("\n", texts.TITLE_LINES)[: texts.TITLE_LINES]
    if _is_header(path, first, names) or any(len(split_header(one, names, "\t")[1]) > 1 for one in later):
        return "csv"
    if named is None:
        raise InputError(f"{path}: its name does not tell its layout; give --layout json, csv or text")
    return "text"


def _is_header(path: Path, line: str, names: Collection[str]) -> bool:
    """Tells `id,question` from a prompt such as `Define these words: answer, question, riddle`."""
    delimiter, cells = split_header(line, names)
    if len(cells) < 2 or delimiter == "\t" or f"{delimiter} " not in line or line.startswith('"'):
        return len(cells) > 1
    if re.search(r"[:?!]|\.\s*$", line):
        return False
    if column_key(cells[0]) not in names and any(" " in cell.strip() for cell in cells):
        raise InputError(
            f"{path} begins {line!r:.80}, which may be a header or a prompt: give --layout csv or text"
        )
    WarnOnce(str(path))(f"{line!r:.80} is taken for a header; give --layout text if it is a prompt")
    return True


def header_names(head: str, names: Collection[str]) -> Collection[str]:
    """For a file whose columns a transform will change: unless a header has one of `names`, it is the first line."""
    if any(split_header(line, names)[1] for line in head.split("\n", texts.TITLE_LINES)[: texts.TITLE_LINES]):
        return names
    cells = re.split(f"[{texts.DELIMITERS}\n]", head.lstrip("\ufeff"), maxsplit=100)
    return [key for cell in cells if (key := column_key(cell.strip(' "')))][:1]


def plain_rows(path: Path, text: Iterator[str], names: Collection[str]) -> Rows:
    filled = ((number, line.strip()) for number, line in enumerate(lines(path, text), 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index or column_key(line) not in names:  # a header
            yield number, {"prompt": line}, None


def delimited_rows(path: Path, text: Iterator[str], names: Collection[str]) -> Rows:
    advice = ": name the column with --prompt-column, or give --layout text for a prompt on each line"
    rows = delimited(path, text, names, advice)
    line, header = next(rows)
    header = [name.strip() for name in header]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {line}: two columns are named {twice[0]!r}")
    least = max(index for index, name in enumerate(header, 1) if name)
    prompts = [index for index, name in enumerate(header) if column_key(name) in names]
    for count, (line, row) in enumerate(rows):
        if len(row) < least or any(map(str.strip, row[least:])):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under a header of {least}; put a cell that holds the "
                "delimiter or a line break in quotes"
                + ", or give --layout text"
                * (least == 1 or named_layout(path) != "csv")
            )
        if not count and any(column_key(row[index]) in names for index in prompts):
            raise InputError(f"{path}, line {line}: a second header; name its column with --prompt-column")
        if len(row[prompts[0]]) < 30 and _is_total(row, prompts):
            WarnOnce(str(path))(f"line {line} is a spreadsheet's total, and is left out")
            continue
        cells = enumerate(zip(header[:least], row, strict=False), 1)
        yield line, {name or f"column_{at}": cell for at, (name, cell) in cells if name or cell}, None


def _is_total(row: list[str], prompts: list[int]) -> bool:
    """A word such as `Total` in the prompt's place or beside an empty prompt, and otherwise only numbers."""
    if not all(_TOTAL.fullmatch(cell) for index in prompts if (cell := row[index].strip())):
        return False
    cells = list(filter(None, map(str.strip, row)))
    numbers = [cell for cell in cells if not _TOTAL.fullmatch(cell)]
    return 0 < len(numbers) < len(cells) and all(map(_NUMBER.fullmatch, numbers))


def json_rows(path: Path, text: Iterator[str], names: Collection[str]) -> Rows:
    """Values one after another, on a line each or not; or one array of them, which an object may wrap."""
    values = _Scanner(path, text).values()
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        arrays = [value for value in whole.values() if isinstance(value, list)]
        if len(arrays) == 1 and not any(column_key(name) in names for name in whole):
            (array,) = arrays
            if array and not _is_part(array[0]) and (isinstance(array[0], dict) or len(whole) == 1):
                first = [(first[0][0], value, None) for value in array]
    for line, value, source in itertools.chain(first, values):
        yield (line, value, source) if isinstance(value, dict) else (line, {"prompt": value}, None)


def _is_part(value: Any) -> bool:
    """Whether an array that begins with this is one prompt, and not a file of them."""
    return type(value) is int or (
        isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} == value.keys())
    )


class _Scanner:
    def __init__(self, path: Path, text: Iterator[str]) -> None:
        self._path, self._text = path, text
        self._held, self._at, self._line = "", 0, 1

    def values(self) -> Rows:
        if self._next() == "[" and not self._is_prompt():
            self._pass(self._at + 1)
            while self._next() != "]":
                yield self._value()
                if self._next() == ",":
                    self._pass(self._at + 1)
                elif self._next() != "]":
                    raise self._broken("expected a comma or the array's end")
            self._pass(self._at + 1)
            if self._next():
                raise self._broken("more follows the array's end")
        while self._next():
            yield self._value()

    def _is_prompt(self) -> bool:
        self._more()
        with suppress(ValueError, RecursionError):
            return _is_part(_decode(self._held[self._at + 1 :].lstrip())[0])
        return False

    def _next(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            self._pass(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._more():
                return self._held[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any, str | None]:
        while True:
            try:
                value, end = _decode(self._held, self._at)
                break
            except RecursionError:
                raise InputError(f"{self._path}, line {self._line}: {TOO_DEEP}") from None
            except ValueError as error:
                # Only a fault on the last line held can come of a value that is cut short.
                cut = "\n" not in self._held[getattr(error, "pos", 0) :]
                if cut and len(self._held) - self._at > texts.MAX_ROW:
                    raise too_large(self._path, self._line) from None
                if not (cut and self._more()):
                    raise self._broken(getattr(error, "msg", str(error)).removesuffix(" at")) from None
        row = self._line, value, self._held[self._at : end]
        self._pass(end)
        return row

    def _more(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        rest = self._held[self._at :]
        more = list(itertools.islice(self._text, 1 + len(rest) // texts.PIECE))
        self._held, self._at = "".join([rest, *more]), 0
        return bool(more)

    def _pass(self, end: int) -> None:
        self._line += self._held.count("\n", self._at, end)
        self._at = end

    def _broken(self, cause: str) -> InputError:
        shown = self._held[self._at : self._at + 40].partition("\n")[0]
        where = f"at {shown!r}" if shown else "at the end of the file"
        return InputError(f"{self._path}, line {self._line}: not JSON: {cause}, {where}")


READERS: dict[str, Callable[[Path, Iterator[str], Collection[str]], Rows]] = {
    "json": json_rows,
    "csv": delimited_rows,
    "text": plain_rows,
}
