"""Which columns hold what the model is to see. A data set's layout is an entry in the tables here."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tailrace._prompt_rows import Cell, Row
from tailrace.errors import InputError
from tailrace.prompts import choices
from tailrace.prompts.cells import (
    MEDIA_NAME,
    as_text,
    is_media,
    is_missing,
    media_error,
    parsed,
    without_nulls,
)
from tailrace.prompts.formatting import PromptFormat, find_field
from tailrace.prompts.messages import (
    REQUEST_KEYS,
    Content,
    holds_chat,
    is_chat,
    question_of,
    read_content,
    read_tools,
    with_question,
)
from tailrace.prompts.text import column_key


class RowLayout(NamedTuple):
    """A prompt's column, and those that complete it. All are keys, as `column_key` gives them."""

    prompt: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # besides those of `choices.py`, which go with any layout
    needs: str = ""  # another column, without which `prompt` is too common a name
    finished: bool = False  # made for a model, so any mention of the choices shows them


# The first that fits is taken.
ROW_LAYOUTS = (
    RowLayout("prompt_ids"),
    RowLayout("responses_create_params", finished=True),  # NeMo Gym
    RowLayout("prompt", finished=True),  # verl, TRL, HumanEval
    RowLayout("messages", finished=True),
    RowLayout("question", before=("body",)),  # SVAMP, ASDiv
    RowLayout("problem"),
    RowLayout("instruction", after=("input", "context"), finished=True),  # Alpaca, Dolly
    RowLayout("input", finished=True),
    RowLayout("conversations", finished=True),  # ShareGPT
    RowLayout("conversation", finished=True),
    RowLayout("query", finished=True),
    RowLayout("problem_statement"),  # SWE-bench
    RowLayout("question_stem"),  # OpenBookQA
    RowLayout("question_content", after=("starter_code",)),  # LiveCodeBench
    RowLayout("body", needs="custom_id", finished=True),  # OpenAI's batch files
    RowLayout("text", needs="test_list"),  # MBPP
    RowLayout("ctx", needs="endings"),  # HellaSwag
    RowLayout("sentence", needs="option1"),  # Winogrande
    RowLayout("goal", choices=("sol1", "sol2"), needs="sol1"),  # PIQA
)
PROMPT_COLUMNS = tuple(layout.prompt for layout in ROW_LAYOUTS if not layout.needs)
HEADER_NAMES = tuple(layout.needs or layout.prompt for layout in ROW_LAYOUTS)
# What the template takes besides the messages, from a column or from within a request.
SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
TEMPLATE_KWARGS = ("chat_template_kwargs",)
REQUESTS = ("responses_create_params", "body")
CHATS = ("messages", "conversations", "conversation")
# Columns that may be a part of the problem, or may be kept from the model on purpose. They get a warning.
POSSIBLE_PARTS = re.compile(
    r"(context|passage|paragraph|article|story|document|premise|table|instruction|input|fact|choice|option)s?"
    r"|background|body|evidence|pre_text|post_text|schema|starter_code|test_list|question|problem"
)
# Choices whose place tells whether they are right: GPQA, SciQ, TruthfulQA. Only the user can order them.
SORTED_CHOICES = re.compile(r"(incorrect_answer|wrong_answer|distractor)_?\d|mc1_targets")
_EMPTY = ("", "null", "None", "[]", "{}")  # a cell without a setting, as text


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
        self._named = {key: name for name, key in reversed(keys.items())}
        self._format = None if prompt_format is None else PromptFormat(prompt_format, names)
        self._layouts: list[RowLayout] = []  # those that fit, unless the user has said where the prompt is
        if prompt_column is not None:
            if (field := find_field(prompt_column, names)) is None:
                raise _no_column([prompt_column], names)
            self.prompt = field.column
            if field.path and self._format is None:
                self._format = PromptFormat(f"{{{prompt_column}}}", names)
        elif self._format:
            self.prompt = self._format.columns[0]
        else:
            self.prompt = self._guess(names)

        used = self._format.columns if self._format else [self.prompt]
        others = [name for name in names if name not in used]
        self._media = [name for name in others if MEDIA_NAME.fullmatch(name.lower())]
        self._request = next((name for name in names if keys[name] in REQUESTS), None)
        self._settings = [name for name in others if keys[name] in (*SYSTEM, *TOOLS, *TEMPLATE_KWARGS)]
        others = others if self._layouts else []
        self._chats = [name for name in others if keys[name] in CHATS]
        self._lists = [name for name in others if keys[name] in choices.LISTS]
        self._series = choices.series_of(others)
        self._sorted = [name for name in others if SORTED_CHOICES.fullmatch(keys[name])]
        self._possible = [name for name in others if POSSIBLE_PARTS.fullmatch(keys[name])]
        parts = {key for one in self._layouts for key in (one.prompt, *one.before, *one.after, *one.choices)}
        # The columns besides `prompt` that can change what the model sees, or cause a warning.
        read = {*used, self._request, *self._settings, *self._lists, *self._series.values(), *self._sorted}
        self.others = [
            name
            for name in names
            if name != self.prompt and (name in read or name in self._possible or keys[name] in parts)
        ]

    def read(self, cells: Row) -> Prompt:
        for name in self._media:
            if is_media(cells[name]):
                raise media_error(f"column {name!r}")
        if self._format:
            content = self._format.fill(cells, from_arrow=self._from_arrow)
        elif self._layouts and self.others:
            content = self._whole(cells)
        else:
            content = self.content(cells, self.prompt)
        if not (self._settings or self._request) or isinstance(content[0], int):
            return Prompt(content)
        return self._with_settings(content, cells)

    def content(self, cells: Row, name: str) -> Content:
        """What one column holds."""
        cell = cells[name]
        if name == self._request and isinstance(request := parsed(cell), dict):
            cell = next((request[key] for key in REQUEST_KEYS if request.get(key) is not None), cell)
        return read_content(cell, ids=self._keys[name].endswith("_ids"), from_arrow=self._from_arrow)

    def _guess(self, names: Sequence[str]) -> str:
        self._layouts = [
            one for one in ROW_LAYOUTS if {one.prompt, one.needs or one.prompt} <= self._named.keys()
        ]
        if not self._layouts:
            raise _no_column(["prompt", "messages", "question", "problem", "instruction"], names)
        found = [name for name in names if self._keys[name] == self._layouts[0].prompt]
        if len(found) > 1:
            raise InputError(f"the prompt could be in any of {found}: choose with --prompt-column")
        return found[0]

    def _whole(self, cells: Row) -> Content:
        """The guessed column, and those that plainly hold the rest of the problem."""
        # Files that are read together may each have their own layout.
        filled = (one for one in self._layouts if not is_missing(cells[self._named[one.prompt]]))
        layout = next(filled, self._layouts[0])
        column = self._named[layout.prompt]
        if column != self.prompt:
            self._warn(f"rows that have no {self.prompt!r} take their prompt from {column!r}")
        content = self.content(cells, column)
        if isinstance(content[0], int):
            return content
        for name in self._chats:  # the same question, with a system message
            if isinstance(content, str) and name != column and holds_chat(cells[name]):
                content = self._fuller(content, cells, name)

        question = question_of(content)
        before, after = (
            [text for key in keys if (text := as_text(cells.get(self._named.get(key, "")))).strip()]
            for keys in (layout.before, layout.after)
        )
        # Alpaca's short `input` may occur in its instruction by chance, and is still a part of its own.
        parts = [*(text for text in before if text not in question), question, *after]
        shown = "\n".join(one["content"] for one in content) if is_chat(content) else question
        if (found := self._choices(cells, layout)) and not choices.are_in(
            found, shown, labelled=not layout.finished
        ):
            parts.append(choices.as_lines(found))
        self._check_rest(cells, column, "\n".join([shown, *parts]), has_choices=bool(found))
        return with_question(content, "\n\n".join(parts)) if len(parts) > 1 else content

    def _fuller(self, text: str, cells: Row, name: str) -> Content:
        try:
            chat = self.content(cells, name)
        except InputError:  # it is only another column, until it proves to be the prompt
            return text
        opens = is_chat(chat) and chat[0]["role"] in ("system", "developer") and chat[0]["content"].strip()
        return chat if opens and text.strip() in question_of(chat) else text

    def _choices(self, cells: Row, layout: RowLayout) -> choices.Choices:
        series = self._series or {
            label: self._named[key]
            for label, key in zip("AB", layout.choices, strict=False)
            if key in self._named
        }
        found = [choices.read_choices(cells[name]) for name in self._lists]
        found.append([(label, text) for label, name in series.items() if (text := as_text(cells[name]))])
        return next(filter(None, found), [])

    def _check_rest(self, cells: Row, column: str, shown: str, *, has_choices: bool) -> None:
        """Refuses or warns of the columns that the model does not see in `shown`."""

        def is_left_out(name: str) -> bool:
            start = as_text(cells[name]).strip().partition("\n")[0][:60]
            return name != column and start not in shown

        obey = f"--prompt-column {column!r} for that column alone"
        if not has_choices and any(map(is_left_out, self._sorted)):
            names = [*filter(None, [self._named.get("correct_answer")]), *self._sorted]
            lines = [f"{label}. {{{name}}}" for label, name in zip("ABCDEFGHIJ", names, strict=False)]
            if isinstance(parsed(cells[names[0]]), dict):
                lines = [f"{{{names[0]}.choices}}"]
            whole = "\n".join([f"{{{column}}}", *lines])
            raise InputError(
                f"the question has its choices in {names}, with the right one always in the same place: shuffle "
                f"them with transform=, or give --prompt-format {whole!r}, or {obey}"
            )
        for name in self._possible:
            # One word is a label or an id.
            if (
                not (has_choices and name in self._lists)
                and is_left_out(name)
                and " " in as_text(cells[name])
            ):
                whole = f"{{{name}}}\n\n{{{column}}}" + "".join(
                    f"\n\n{{{one}}}" for one in self._lists if one != name
                )
                self._warn(
                    f"the prompt is taken from {column!r}, and the model does not see {name!r}: "
                    f"give --prompt-format {whole!r} for both, or {obey}"
                )

    def _with_settings(self, content: Content, cells: Row) -> Prompt:
        given = {self._keys[name]: cells[name] for name in self._settings}
        if self._request and isinstance(request := parsed(cells[self._request]), dict):
            given |= {
                "system" if key == "instructions" else key: one
                for key, one in request.items()
                if one is not None
            }

        def first(keys: Sequence[str]) -> tuple[str, Cell]:
            return next(
                ((key, given[key]) for key in keys if as_text(given.get(key)).strip() not in _EMPTY),
                ("", None),
            )

        system = cell if isinstance(cell := first(SYSTEM)[1], str) else ""
        own = [one["content"] for one in content if one["role"] == "system"] if is_chat(content) else []
        key, cell = first(TOOLS)
        if (tools := read_tools(cell) if key else []) is None:
            self._warn(f"{key!r} does not hold the JSON schemas of functions, so the model does not see it")
        key, cell = first(TEMPLATE_KWARGS)
        if not isinstance(kwargs := without_nulls(parsed(cell)) if key else {}, dict):
            raise InputError(f"{key!r} must be a dict, not {cell!r:.60}")
        if tools and _describes("\n".join([system, *own]), tools):
            tools = []
        return Prompt(
            content, "" if any(system.strip() in one for one in own) else system, tools or (), kwargs
        )


def _describes(system: str, tools: Sequence[Row]) -> bool:
    """Some data sets list their tools both in a column and in the system message, each name in quotes."""
    names = [re.escape(str(tool["function"]["name"])) for tool in tools]
    return all(re.search(rf"""["']name["']: ?["']{name}["']""", system) for name in names)


def _no_column(wanted: Sequence[str], names: Sequence[str]) -> InputError:
    return InputError(
        f"there is no column named {' or '.join(wanted)}: choose one of {list(names)!r:.400} with --prompt-column, "
        "or join several with --prompt-format"
    )
