"""Single cells: as values that a run can write, as the data that their text spells, and as text for a model."""

import ast
import datetime
import json
import re
from collections.abc import Collection
from contextlib import suppress

from tailrace._dynamic import Cell
from tailrace.errors import InputError
from tailrace.prompts.text import SURROGATE

MAX_DEPTH = 50  # below that of a batch's formats
MAX_TEXT = 16 << 20  # characters in a message; a tokenizer takes gigabytes for more
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH}"
MEDIA_NAME = re.compile(r"(image|video|audio)(s|_urls?|_paths?|_data)?")
_MEDIA_FILE = re.compile(r"^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\b|^\S{500}", re.I)
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_NUMPY_ITEM = re.compile(rf"({_STRING}|\}})(\s+(?=['\"{{]))?")


def writable(cell: Cell, depth: int = 0) -> Cell:
    """A copy of the value. Arrow gives times in nanoseconds as pandas objects, which no format holds."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    kind = type(cell)
    if kind is str:
        return cell
    if kind is dict:
        return {key: writable(item, depth + 1) for key, item in cell.items()}
    if kind is list or kind is tuple:
        return kind(item if type(item) is int else writable(item, depth + 1) for item in cell)
    if isinstance(cell, datetime.datetime | datetime.timedelta) and hasattr(cell, "to_numpy"):
        pandas: Cell = cell
        if isinstance(cell, datetime.timedelta):
            return pandas.to_numpy() if pandas.nanoseconds else pandas.to_pytimedelta()
        return pandas.to_numpy() if pandas.nanosecond else pandas.to_pydatetime()
    return cell


def listed(cell: Cell) -> Cell:
    """An array or a tuple as a list, and anything else as it is."""
    return cell.tolist() if hasattr(cell, "tolist") else list(cell) if isinstance(cell, tuple) else cell


def parsed(cell: Cell) -> Cell:
    """The list or dict that text spells, as JSON or as Python and numpy print one. Other cells stay."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return listed(cell)
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return writable(parse(checked_text(cell)))
    return cell


def _python_literal(text: str) -> Cell:
    """numpy prints no commas between an array's items: `['a' 'b']` would be read as `['ab']`."""
    return ast.literal_eval(_NUMPY_ITEM.sub(lambda found: found[1] + ", " * bool(found[2]), text.strip()))


def without_nulls(cell: Cell, keep: tuple[str, ...] = ()) -> Cell:
    """Arrow gives each dict of a column the keys of all, as nulls. Those named in `keep` stay."""
    if isinstance(cell := listed(cell), dict):
        return {key: without_nulls(one, keep) for key, one in cell.items() if one is not None or key in keep}
    return [without_nulls(item, keep) for item in cell] if isinstance(cell, list) else cell


def as_text(cell: Cell) -> str:
    """A missing cell is empty, a list of texts has one on each line, and other nested data is JSON."""
    if is_missing(cell := listed(cell)):
        return ""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n".join(cell)
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=json_default, skipkeys=True)
    return str(cell)


def json_default(cell: Cell) -> Cell:
    """What JSON lacks, written the same way in every process: sets in order, and objects without addresses."""
    if isinstance(cell, set | frozenset):
        return sorted(map(str, cell))
    return cell.tolist() if hasattr(cell, "tolist") else re.sub(r" at 0x\w+", "", str(cell))


def is_missing(cell: Cell) -> bool:
    """pandas has NaN for a missing cell."""
    return cell is None or (isinstance(cell, float) and cell != cell)


def checked_text(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise InputError(f"the prompt has {len(text):,} characters, over the limit of {MAX_TEXT:,}")
    if not text.isascii() and (half := SURROGATE.search(text)):
        raise InputError(f"the prompt holds half of a character, {half[0]!a}, which no tokenizer takes")
    return text


def free_name(prefix: str, name: str, taken: Collection[str]) -> str:
    """`name`, or if that is taken `prefix_name`, and so on."""
    while name in taken:
        name = f"{prefix}_{name}"
    return name


def is_media(cell: Cell) -> bool:
    if isinstance(cell, str):  # a column named `image` may as well name a container's image
        return bool(_MEDIA_FILE.search(cell))
    return len(cell) > 0 if hasattr(cell, "__len__") else not isinstance(cell, int | float | None)


def media_error(where: str) -> InputError:
    return InputError(f"the prompt has images or other media, in {where}, and no engine takes them yet")
