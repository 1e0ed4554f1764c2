r"""`prompt_format`: text in which a name in braces stands for a column. Nothing in it is evaluated.

{Body} {Question}          two columns, in any letter case
{extra_info.hint} {a[0]}   a key of a dict, and an item of a list
{{answer}}                 the text `{answer}`
\boxed{} {"a": {"b": 1}}   text, since these braces hold no name
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailrace._dynamic import Cell
from tailrace.errors import InputError
from tailrace.prompts import choices
from tailrace.prompts.cells import as_text, is_missing, parsed
from tailrace.prompts.messages import (
    Content,
    holds_chat,
    question_of,
    read_content,
    request_input,
    with_question,
)
from tailrace.prompts.text import column_key

_FIELD = re.compile(r"\{([^{}]+)\}")
_TOKEN = re.compile(_FIELD.pattern + r"|\{\{?|\}\}?|[^{}]+")
_NAME = re.compile(r"[^\W\d][\w .\[\]-]*([!:][^\s{}]*)?")  # with what Python would take for a conversion
_LATEX = re.compile(r"(\\[a-zA-Z]{2,}(\{[^{}]*\})*|[\^_])\Z")  # `\frac{1}` or `x^`, before a brace
_INDEX = re.compile(r"-?\d{1,9}")
_STEP = re.compile(r"[.\[\]]+")


class Field(NamedTuple):
    column: str
    path: tuple[str, ...]  # keys and indices within its cell


class PromptFormat:
    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self._parts = list(_parse(text, columns))
        self.columns = list(dict.fromkeys(part.column for part in self._parts if isinstance(part, Field)))
        if not self.columns:
            raise InputError(f"the prompt format names none of the columns {list(columns)!r:.400} in braces")

    def fill(self, cells: Mapping[str, Cell], *, from_arrow: bool) -> Content:
        """A column of chat messages stands for its last user's message, and the rest of that chat stays."""
        chat: Content | None = None
        texts, filled = [], False
        for part in self._parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            cell = look_up(cells, part)
            if holds_chat(given := request_input(cell)):
                messages = read_content(given, from_arrow=from_arrow)
                chat, text = chat or messages, question_of(messages)
            elif column_key((part.column, *part.path)[-1]) in choices.LISTS:
                text = choices.as_lines(choices.read_choices(cell)) or as_text(cell)
            else:
                text = as_text(cell)
            texts.append(text)
            filled = filled or bool(text.strip())
        if not filled:
            raise InputError(f"the prompt is empty: the row has nothing in {self.columns}")
        return with_question(chat or " ", "".join(texts))


def names_in(text: str) -> list[str]:
    """The keys of the columns that a format may name, by which a file's header is found."""
    return [key for name in _FIELD.findall(text) for key in keys_of(name) if key and not key.isdigit()]


def keys_of(name: str) -> list[str]:
    """`extra.hint` is a column of that name, or a key within the column `extra`."""
    return list(dict.fromkeys(map(column_key, (name, _STEP.split(name)[0] or name))))


def find_field(name: str, columns: Sequence[str]) -> Field | None:
    """A column's whole name counts first, since it may hold a dot."""
    for root, *path in ([name], [step.strip("'\"") for step in _STEP.split(name.rstrip("]"))]):
        found = [root] if root in columns else [one for one in columns if column_key(one) == column_key(root)]
        if len(found) > 1:
            raise InputError(f"{root!r} could be any of the columns {found}: spell one exactly")
        if found:
            return Field(found[0], tuple(path))
    return None


def _parse(text: str, columns: Sequence[str]) -> Iterator[str | Field]:
    at, single = 0, 0  # `single` counts the open braces that are text: after `{"a": {`, `}}` closes two
    while token := _TOKEN.match(text, at):
        at = token.end()
        if token[1]:
            yield _field(token, columns) or token[0]
        elif token[0] == "{{" or (token[0] == "}}" and not single):
            yield token[0][0]
        else:
            single = max(single + token[0].count("{") - token[0].count("}"), 0)
            yield token[0]


def _field(found: re.Match[str], columns: Sequence[str]) -> Field | None:
    """None for braces that are text."""
    name, is_latex = found[1], bool(_LATEX.search(found.string, 0, found.start()))
    field = find_field(name, columns)
    doubled = f"write {{{{{name}}}}} for the text"
    if field and is_latex and not found.string.endswith("_", 0, found.start()):
        # Taking `\boxed{answer}` for the column would give the answer away.
        raise InputError(
            f"the prompt format has {found[0]} after a LaTeX command: {doubled}, or {{{{{found[0]}}}}} for the column"
        )
    if not (field or is_latex) and _NAME.fullmatch(name.strip()):
        raise InputError(
            f"the prompt format has {found[0]}, but the columns are {list(columns)!r:.400}: name one, or {doubled}"
        )
    return field


def look_up(cells: Mapping[str, Cell], field: Field) -> Cell:
    """The field's value in a row. Data that a CSV file has as text is parsed on the way."""
    cell = cells[field.column]
    for step in field.path:
        if is_missing(cell := parsed(cell)):
            break
        if isinstance(cell, dict) and step in cell:
            cell = cell[step]
        elif isinstance(cell, list) and _INDEX.fullmatch(step) and -len(cell) <= int(step) < len(cell):
            cell = cell[int(step)]
        else:
            raise InputError(
                f"the prompt format asks for {step!r} of {field.column!r}, and {cell!r:.60} has none"
            )
    return cell
