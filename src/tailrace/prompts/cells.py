"""What a row's cells hold: the prompt, checked, and the rest as values that a run can write."""

import ast
import datetime
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tailrace.errors import InputError
from tailrace.prompts.text import SURROGATE, column_key

MAX_DEPTH = 50  # below that of a batch's formats
MAX_TEXT = 16 << 20  # characters in a message; a tokenizer takes gigabytes for more
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH}"
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*\\?["']""")
_MEDIA_COLUMN = re.compile(r"(image|video|audio)(s|_urls?|_paths?|_data)?")
_MEDIA_FILE = re.compile(r"^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\b|^\S{500}", re.I)


def writable(cell: Any, depth: int = 0) -> Any:
    """The same value. Arrow gives times in nanoseconds as pandas objects, which no format holds."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    kind = type(cell)
    if kind is dict:
        return {key: writable(item, depth + 1) for key, item in cell.items()}
    if kind is list or kind is tuple:
        return kind(item if type(item) is int else writable(item, depth + 1) for item in cell)
    if isinstance(cell, datetime.datetime | datetime.timedelta) and hasattr(cell, "to_numpy"):
        pandas: Any = cell
        if isinstance(cell, datetime.timedelta):
            return pandas.to_numpy() if pandas.nanoseconds else pandas.to_pytimedelta()
        return pandas.to_numpy() if pandas.nanosecond else pandas.to_pydatetime()
    return cell


def prompt_of(cells: Mapping[str, Any], column: str) -> str | list[Any]:
    """Text, chat messages or token ids."""
    for name, cell in cells.items():
        if name != column and _MEDIA_COLUMN.fullmatch(name.lower()) and _is_media(cell):
            raise _media(f"column {name!r}")
    cell = cells[column]
    if isinstance(cell, str):
        cell = _unquoted(cell, column)
    cell = _listed(cell)
    if isinstance(cell, dict) and "role" in cell:
        cell = [cell]
    if not isinstance(cell, str | list | None):
        raise InputError(f"a prompt must be text, chat messages or token ids, not {cell!r:.60}")
    if not cell or (isinstance(cell, str) and cell.isspace()):
        raise InputError("the prompt is empty")
    if isinstance(cell, str):
        return _text(cell)
    if all(type(token) is int for token in cell):
        return cell
    messages = [_message(message) for message in cell]
    # A last assistant message is the answer, which the model must not see.
    if messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise InputError("the prompt is empty" if messages else "the chat holds only an answer")
    return messages


def _unquoted(cell: str, column: str) -> Any:
    """Messages or token ids that were saved as text: as JSON, or as Python and numpy print them."""
    if column_key(column).endswith("_ids"):
        if not re.fullmatch(r"\[?[\d,\s]*\]?", cell.strip(), re.ASCII):
            raise InputError(f"token ids must be whole numbers, not {cell!r:.60}")
        return [int(token) for token in re.findall(r"\d{1,18}", cell)]
    if not (_MESSAGES.match(cell) and re.search(r"""["'](role|from)\\?["']\s*:""", _text(cell))):
        return cell
    for parse in (json.loads, lambda text: ast.literal_eval(_with_commas(text.strip()))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return writable(parse(cell))
    raise InputError(f"this looks like chat messages, but is not whole JSON: {cell!r:.60}")


def _with_commas(text: str) -> str:
    """numpy prints none between the items of an array. Strings are matched only to pass over them."""
    pattern = r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)"""
    return re.sub(pattern, lambda found: found[1] or "}, ", text)


def _message(given: Any) -> dict[str, Any]:
    # Parquet gives each message the keys of all, as nulls, and templates ask whether a key is there.
    message = {key: item for key, item in given.items() if item is not None} if type(given) is dict else {}
    if not (isinstance(message.get("role"), str) and message.keys() & {"content", "tool_calls"}):
        raise InputError(f"a chat message needs `role` and `content`, not {given!r:.60}")
    if key := next((key for key in message if _MEDIA_COLUMN.fullmatch(str(key)) and message[key]), None):
        raise _media(f"a message's {key!r}")
    content = _listed(message.get("content", ""))
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and not str(part.get("type", "text")).endswith("text"):
                raise _media(f"a part of type {part['type']!r:.40}")
        parts: Any = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else content
    if not isinstance(content, str):
        raise InputError(f"a message's content must be text, not {content!r:.60}")
    # Many templates drop a message whose role they do not know.
    role = message["role"].strip().lower()
    return message | {
        "role": {"human": "user", "gpt": "assistant"}.get(role, role),
        "content": _text(content),
    }


def _listed(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else list(cell) if isinstance(cell, tuple) else cell


def _text(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise InputError(f"the prompt has {len(text):,} characters, over the limit of {MAX_TEXT:,}")
    if not text.isascii() and (half := SURROGATE.search(text)):
        raise InputError(f"the prompt holds half of a character, {half[0]!a}, which no tokenizer takes")
    return text


def _is_media(cell: Any) -> bool:
    if isinstance(cell, str):  # which may as well name a container's image
        return bool(_MEDIA_FILE.search(cell))
    return len(cell) > 0 if hasattr(cell, "__len__") else not isinstance(cell, int | float | None)


def _media(where: str) -> InputError:
    return InputError(f"the prompt has images or other media, in {where}, and no engine takes them yet")
