"""The rows of JSON, delimited and plain text, each with the line where it begins."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from tailrace._dynamic import Cell
from tailrace.errors import InputError
from tailrace.prompts.cells import TOO_DEEP
from tailrace.prompts.text import DELIMITERS, TITLE_LINES, column_key, delimited, split_header
from tailrace.prompts.warning import WarnOnce

Rows = Iterator[tuple[int, Cell, str | None]]  # a line's number, the row, and its JSON if the file has it
LAYOUTS = ("parquet", "json", "csv", "text")
SUFFIXES = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".txt": "text",
}
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|mean)( \w+s| \(.*\))?:?", re.I)
_NUMBER = re.compile(r"=.*|\D{0,2}\d[\d\s.,']*\D{0,2}")  # `=SUM(B2:B9)`, `$1,200`, `85 %`
_FILLED = re.compile(r"[^\s\ufeff]")
_decode = json.JSONDecoder().raw_decode


def named_layout(path: Path) -> str | None:
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def guess_layout(path: Path, head: list[str], names: Collection[str]) -> str:
    """By the file's name, except where its first lines leave no doubt. `names` may be in a header."""
    named, start = named_layout(path), "".join(line[:100] for line in head).lstrip()
    if named == "json" or re.match(r'([\[{]\s*){1,3}"', start) or (named is None and start.startswith("[")):
        return "json"
    if named == "csv":
        return named
    # A spreadsheet's "Unicode text" is a .txt file with tabs, maybe below a title.
    first, *later = [line.strip(" \n") for line in head if line.strip()][:TITLE_LINES] or [""]
    if _is_header(path, first, names) or any(len(split_header(one, names, "\t")[1]) > 1 for one in later):
        return "csv"
    if named is None:
        raise InputError(f"{path}: its name does not tell its layout; give --layout json, csv or text")
    return "text"


def _is_header(path: Path, line: str, names: Collection[str]) -> bool:
    """Tells `id,question` from a prompt such as `Define these words: answer, question, riddle`."""
    delimiter, cells = split_header(line, names)
    if len(cells) < 2 or delimiter == "\t" or line.startswith('"'):
        return len(cells) > 1
    if re.search(r"[:?!]\s", cells[0]):
        return False
    if not re.search(re.escape(delimiter) + r"\s", line):  # programs write no space after a delimiter
        return True
    if re.search(r"[:?!]|\.$", line):
        return False
    if column_key(cells[0]) not in names and any(" " in cell.strip() for cell in cells):
        raise InputError(
            f"{path} begins {line!r:.80}, which may be a header or a prompt: give --layout csv or text"
        )
    WarnOnce(str(path))(f"{line!r:.80} is taken for a header; give --layout text if it is a prompt")
    return True


def header_names(head: list[str], names: Collection[str]) -> Collection[str]:
    """For a file whose columns a transform will change: unless a header has one of `names`, it is the first line."""
    if any(split_header(line, names)[1] for line in head[:TITLE_LINES]):
        return names
    cells = re.split(f"[{DELIMITERS}\n]", "".join(head), maxsplit=100)
    return [key for cell in cells if (key := column_key(cell.strip(' "')))][:1]


def plain_rows(path: Path, lines: Iterator[str], names: Collection[str]) -> Rows:
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index or column_key(line) not in names:  # a first line such as `Prompt` is a header
            yield number, {"prompt": line}, None


def delimited_rows(path: Path, lines: Iterator[str], names: Collection[str]) -> Rows:
    advice = ": name the column with --prompt-column, or give --layout text for a prompt on each line"
    rows = delimited(path, lines, names, advice)
    line, header = next(rows)
    header = [name.strip() for name in header]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {line}: two columns are named {twice[0]!r}")
    least = max(index for index, name in enumerate(header, 1) if name)
    prompts = [index for index, name in enumerate(header) if column_key(name) in names]
    for count, (line, row) in enumerate(rows):
        if len(row) < least or any(map(str.strip, row[least:])):
            maybe_text = ", or give --layout text" * (least == 1 or named_layout(path) != "csv")
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under a header of {least}; put a cell that holds the "
                f"delimiter or a line break in quotes{maybe_text}"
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


def json_rows(path: Path, lines: Iterator[str], names: Collection[str]) -> Rows:
    """Values one after another, on a line each or not; or one array of them, which an object may wrap."""
    values = _json_lines(path, lines)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        arrays = [value for value in whole.values() if isinstance(value, list)]
        if len(arrays) == 1 and not any(column_key(name) in names for name in whole):
            (array,) = arrays
            if array and not _is_part(array[0]) and (isinstance(array[0], dict) or len(whole) == 1):
                first = [(first[0][0], value, None) for value in array]
    for line, value, source in itertools.chain(first, values):
        yield (line, value, source) if isinstance(value, dict) else (line, {"prompt": value}, None)


def _is_part(value: Cell) -> bool:
    """Whether an array that begins with this is one prompt, and not a file of them."""
    return type(value) is int or (
        isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} == value.keys())
    )


def _opens_rows(text: str) -> bool:
    """Whether a file that begins with `text` is an array of rows."""
    if not text.startswith("["):
        return False
    with suppress(ValueError, RecursionError):
        return not _is_part(_decode(text, _skip_space(text, 1))[0])
    return True


def _json_lines(path: Path, lines: Iterator[str]) -> Rows:
    """JSONL is read a line at a time. From the first line that is not one row, the rest is held in memory."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (source := line.strip()):
            continue
        try:
            value, end = (None, 0) if is_first and _opens_rows(source) else _decode(source)
        except (ValueError, RecursionError) as error:
            if getattr(error, "pos", 0) < len(source):  # no later line can mend it
                raise _not_json(path, number, source, error) from None
            end = 0
        if end < len(source):
            yield from _json_text(path, "".join([line, *lines]).lstrip(), number, is_first)
            return
        yield number, value, source
        is_first = False


def _json_text(path: Path, text: str, line: int, is_whole_file: bool) -> Rows:
    """The values of `text`, which begins on this `line`. Fingerprints hash their source, so it is kept."""
    in_array = is_whole_file and _opens_rows(text)
    at, counted = _skip_space(text, int(in_array)), 0
    try:
        while (not text.startswith("]", at)) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            value, end = _decode(text, at)
            yield line, value, text[at:end]
            at = _skip_space(text, end)
            if in_array and text.startswith(",", at):
                at = _skip_space(text, at + 1)
            elif in_array and not text.startswith("]", at):
                raise ValueError("expected a comma or the array's end")
        if in_array and (at := _skip_space(text, at + 1)) < len(text):
            raise ValueError("more follows the array's end")
    except (ValueError, RecursionError) as error:
        raise _not_json(path, line + text.count("\n", counted, at), text[at : at + 40], error) from None


def _skip_space(text: str, at: int) -> int:
    return found.start() if (found := _FILLED.search(text, at)) else len(text)


def _not_json(path: Path, line: int, text: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{path}, line {line}: {TOO_DEEP}")
    shown, cause = text[:40].partition("\n")[0], getattr(error, "msg", str(error)).removesuffix(" at")
    return InputError(
        f"{path}, line {line}: not JSON: {cause}, at {repr(shown) if shown else 'the end of the file'}"
    )


READERS: dict[str, Callable[[Path, Iterator[str], Collection[str]], Rows]] = {
    "json": json_rows,
    "csv": delimited_rows,
    "text": plain_rows,
}
