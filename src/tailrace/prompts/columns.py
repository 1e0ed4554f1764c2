"""All that a row holds for the model: its prompt, system message, tools and template arguments."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError
from tailrace.prompts import choices
from tailrace.prompts.cells import MEDIA_NAME, as_text, is_media, media_error, parsed, without_nulls
from tailrace.prompts.formatting import PromptFormat, find_field
from tailrace.prompts.guessing import Guess, no_column
from tailrace.prompts.messages import (
    Content,
    as_messages,
    read_content,
    read_system,
    read_tools,
    request_input,
)
from tailrace.prompts.text import column_key

REQUESTS = ("responses_create_params", "body")  # columns that may hold a request to OpenAI's API
# What the template takes besides the messages, by its names as a column or as a request's key.
SETTINGS = {
    **dict.fromkeys(
        ["system", "system_prompt", "system_message", "system_instruction", "sys_prompt"], "system"
    ),
    **dict.fromkeys(["tools", "functions", "function", "available_tools"], "tools"),
    "chat_template_kwargs": "chat_template_kwargs",
}
REQUEST_SETTINGS = SETTINGS | {"instructions": "system"}
# As columns, these may as well record how another model's response was made, so they only get a warning.
TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort")
_UNSET = ("", "null", "None", "[]", "{}")  # as text
_ONE_WORD = re.compile(r"[\w-]+", re.ASCII)


class Prompt(NamedTuple):
    """All that a row holds for the model."""

    content: Content
    system: str = ""
    tools: Sequence[Row] = ()
    template_kwargs: Mapping[str, Cell] = {}

    @property
    def is_tokens(self) -> bool:
        return isinstance(self.content[0], int)


class Columns:
    """Reads the prompts of rows that have the columns `names`. `prompt` is the main one of them."""

    def __init__(
        self,
        names: Sequence[str],
        prompt_column: str | None,
        prompt_format: str | None,
        *,
        from_arrow: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._from_arrow, self._warn = from_arrow, warn
        self._keys = keys = {name: column_key(name) for name in names}
        self._format = None if prompt_format is None else PromptFormat(prompt_format, names)
        self._guess: Guess | None = None
        if prompt_column is not None:
            if (field := find_field(prompt_column, names)) is None:
                raise no_column(prompt_column, names)
            self.prompt = field.column
            if field.path and self._format is None:
                self._format = PromptFormat(f"{{{prompt_column}}}", names)
        elif self._format:
            self.prompt = self._format.columns[0]
        else:
            self._guess = Guess(names, self.content, warn)
            self.prompt = self._guess.column

        used = self._format.columns if self._format else [self.prompt]
        self._media = [name for name in names if name not in used and MEDIA_NAME.fullmatch(name.lower())]
        self._settings = [name for name in names if name not in used and keys[name] in SETTINGS]
        for name in names:
            if keys[name] in TEMPLATE_ARGUMENTS:
                warn(
                    f"the template does not see {name!r}: put it in a column of dicts named chat_template_kwargs"
                )
        self._request = next((name for name in names if keys[name] in REQUESTS), None)
        read = {*used, *self._settings, self._request, *(self._guess.others if self._guess else ())}
        # The columns besides `prompt` that can change what the model sees, or cause a warning.
        self.others = [name for name in names if name in read and name != self.prompt]

    def read(self, cells: Row) -> Prompt:
        for name in self._media:
            if is_media(cells[name]):
                raise media_error(f"column {name!r}")
        if self._format:
            content = self._format.fill(cells, from_arrow=self._from_arrow)
        elif self._guess and (self._guess.others or self._guess.nested_choices(cells)):
            content = self._guess.read(cells)
        else:
            content = self.content(cells, self.prompt)
        has_settings = (self._settings or self._request) and not isinstance(content[0], int)
        return self._with_settings(content, cells) if has_settings else Prompt(content)

    def content(self, cells: Row, name: str) -> Content:
        """What one column holds."""
        cell = request_input(cells[name]) if name == self._request else cells[name]
        if self._keys[name] == "question" and (nested := choices.nested_question(cell)):
            cell = f"{nested[0]}\n\n{choices.as_lines(nested[1])}".rstrip()
        return read_content(cell, ids=self._keys[name].endswith("_ids"), from_arrow=self._from_arrow)

    def _with_settings(self, content: Content, cells: Row) -> Prompt:
        found = [(SETTINGS[self._keys[name]], name, cells[name]) for name in self._settings]
        if self._request and isinstance(request := parsed(cells[self._request]), dict):
            found += [
                (REQUEST_SETTINGS[key], key, request[key]) for key in request if key in REQUEST_SETTINGS
            ]
        system = ""
        tools: list[Row] = []
        kwargs: Cell = {}
        for setting, name, cell in found:
            if as_text(cell).strip() in _UNSET:
                continue
            if setting == "system":
                system = read_system(cell) or system
                # One word may well be a subject, or a model's name.
                if name.lower() == "system" and _ONE_WORD.fullmatch(system):
                    self._warn(f"{name!r} is taken for the system message, although it is one word")
            elif setting == "tools":
                if (schemas := read_tools(cell)) is None:
                    self._warn(f"{name!r} holds no JSON schemas of functions, so the model does not see it")
                tools = schemas or tools
            elif not isinstance(kwargs := without_nulls(parsed(cell)), dict):
                raise InputError(f"{name!r} must be a dict, not {kwargs!r:.60}")
        own = "\n".join(one["content"] for one in as_messages(content) if one["role"] == "system")
        if tools and _lists_tools(f"{system}\n{own}", tools):
            tools = []
        return Prompt(content, "" if system.strip() in own else system, tools or (), kwargs)


def _lists_tools(system: str, tools: Sequence[Row]) -> bool:
    """Some data sets list their tools both in a column and in the system message, each name in quotes."""
    names = [re.escape(str(tool["function"]["name"])) for tool in tools]
    return all(re.search(rf"""["']name["']: ?["']{name}["']""", system) for name in names)
