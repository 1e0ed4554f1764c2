"""The whole prompt of a row whose column the user did not name. A data set's layout is an entry in a table here."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tailrace._dynamic import Row
from tailrace.errors import InputError
from tailrace.prompts import choices
from tailrace.prompts.cells import as_text, is_missing, parsed
from tailrace.prompts.messages import Content, as_messages, holds_chat, is_chat, question_of, with_question
from tailrace.prompts.text import column_key


class RowLayout(NamedTuple):
    """A prompt's column, and those that complete it. All are keys, as `column_key` gives them."""

    prompt: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    needs: str = ""  # another column, without which `prompt` is too common a name
    finished: bool = False  # written for a model, so choices that it names need no labels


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
    RowLayout("inputs", needs="targets", finished=True),  # BIG-bench, FLAN
    RowLayout("text", needs="test_list"),  # MBPP
    RowLayout("ctx", needs="endings"),  # HellaSwag
    RowLayout("sentence", needs="option1"),  # Winogrande
    RowLayout("goal", needs="sol1"),  # PIQA
)
PROMPT_COLUMNS = tuple(layout.prompt for layout in ROW_LAYOUTS if not layout.needs)
HEADER_NAMES = tuple(layout.needs or layout.prompt for layout in ROW_LAYOUTS)
# Beside a prompt in text, these may hold the same question with a system message.
CHATS = ("messages", "conversations", "conversation")
# Columns of dicts. Choices within one may be only for the scorer, so they get a warning.
METADATA = ("metadata", "meta_data", "meta", "extra_info", "extra", "info")
# Columns that may be a part of the problem, or may be kept from the model on purpose. They get a warning.
POSSIBLE_PARTS = re.compile(
    r"(\w+_)?(context|passage|paragraph)s?"
    r"|(article|story|document|premise|table|instruction|input|fact|choice|option|candidate)s?"
    r"|background|history|body|evidence|pre_text|post_text|schema|starter_code|test_list|question|problem"
    r"|hypothesis|scenario"
)
# Choices whose place tells whether they are right: GPQA, SciQ, TruthfulQA, BIG-bench. Only the user can order them.
SORTED_CHOICES = re.compile(r"(incorrect_answer|wrong_answer|distractor)_?\d|mc1_targets|target_scores")
_LABEL = re.compile(r"[\w.-]*", re.ASCII)  # a cell of one word is a label or an id, and no part of a problem


class Guess:
    """For rows with the columns `names`. `content` reads one column of a row.

    `column` is the prompt's main column, and `others` are those that may add to it or cause a warning.
    """

    def __init__(
        self, names: Sequence[str], content: Callable[[Row, str], Content], warn: Callable[[str], None]
    ) -> None:
        self._content, self._warn = content, warn
        keys = {name: column_key(name) for name in names}
        self._named = named = {key: name for name, key in reversed(keys.items())}
        self._layouts = [
            one for one in ROW_LAYOUTS if one.prompt in named and (not one.needs or one.needs in named)
        ]
        if not self._layouts:
            raise no_column("prompt, messages, question, problem or instruction", names)
        self.column, *alike = [name for name in names if keys[name] == self._layouts[0].prompt]
        if alike:
            raise InputError(
                f"the prompt could be in any of {[self.column, *alike]}: choose with --prompt-column, or if the "
                "files name it differently, read each by itself and join them with Prompts.mix"
            )
        del keys[self.column]
        self._chats = [name for name, key in keys.items() if key in CHATS]
        # Not among `others`, which are a part of the fingerprints that run folders hold.
        self._metadata = [name for name, key in keys.items() if key in METADATA]
        self._choices = choices.ChoiceColumns(names)
        self._sorted = [name for name, key in keys.items() if SORTED_CHOICES.fullmatch(key)]
        self._possible = [name for name, key in keys.items() if POSSIBLE_PARTS.fullmatch(key)]
        parts = [named.get(key) for one in self._layouts for key in (one.prompt, *one.before, *one.after)]
        read = {*parts, *self._choices.lists, *self._choices.series.values(), *self._sorted, *self._possible}
        self.others = [name for name in keys if name in read]

    def read(self, cells: Row) -> Content:
        """The main column, and those that plainly hold the rest of the problem."""
        # Files that are read together may each have their own layout.
        filled = (one for one in self._layouts if not is_missing(cells[self._named[one.prompt]]))
        if (layout := next(filled, self._layouts[0])).prompt in self._layouts[0].after:
            raise InputError(f"the row has only {self._named[layout.prompt]!r}, which is a part of a prompt")
        if (column := self._named[layout.prompt]) != self.column:
            self._warn(f"rows that have no {self.column!r} take their prompt from {column!r}")
        content = self._content(cells, column)
        if isinstance(content[0], int):
            return content
        for name in self._chats:
            if isinstance(content, str) and holds_chat(cells[name]):
                content = self._chat_around(content, cells, name) or content

        question = question_of(content)
        shown = "\n".join(one["content"] for one in as_messages(content))
        parts = [text for text in self._texts(cells, layout.before) if text not in question]
        parts += [question, *self._texts(cells, layout.after)]
        found = self._choices.read(cells)
        needs_labels = not (layout.finished or self._choices.may_be_operands)
        if found and not choices.are_in(found, shown, labelled=needs_labels):
            parts.append(choices.as_lines(found))
        shown = "\n".join([shown, *parts])
        if not found and any(_is_left_out(as_text(cells[name]), shown) for name in self._sorted):
            raise self._sorted_error(cells, column)
        for name in self._possible:
            if name != column and not (found and name in self._choices.lists):
                self._warn_if_left_out(as_text(cells[name]), shown, name, column)
        if not found and (nested := self.nested_choices(cells)):
            field, unused = nested
            if not choices.are_in(unused, shown, labelled=False):
                self._warn(_unseen(field, f"{{{column}}}\n\n{{{field}}}", column))
        return with_question(content, "\n\n".join(parts)) if len(parts) > 1 else content

    def nested_choices(self, cells: Row) -> tuple[str, choices.Choices] | None:
        """A place such as `metadata.choices`, and the choices that the row has there."""
        for name in self._metadata:
            cell = parsed(cells[name])
            for key in cell if isinstance(cell, dict) else ():
                if key in choices.LISTS and (found := choices.read_choices(cell[key])):
                    return f"{name}.{key}", found
        return None

    def _texts(self, cells: Row, keys: Sequence[str]) -> list[str]:
        return [
            text for key in keys if key in self._named and (text := as_text(cells[self._named[key]])).strip()
        ]

    def _chat_around(self, text: str, cells: Row, name: str) -> Content | None:
        """The chat in the column `name`, if it asks `text` and adds a system message."""
        try:
            chat = self._content(cells, name)
        except InputError:  # a broken chat is only another column
            return None
        adds = is_chat(chat) and chat[0]["role"] in ("system", "developer") and chat[0]["content"].strip()
        return chat if adds and text.strip() in question_of(chat) else None

    def _warn_if_left_out(self, text: str, shown: str, name: str, column: str) -> None:
        if _is_left_out(text, shown) and not _LABEL.fullmatch(text):
            whole = "\n\n".join(f"{{{one}}}" for one in dict.fromkeys([name, column, *self._choices.lists]))
            whole += "".join(f"\n{label}. {{{one}}}" for label, one in self._choices.series.items())
            self._warn(_unseen(name, whole, column))

    def _sorted_error(self, cells: Row, column: str) -> InputError:
        names = [*filter(None, [self._named.get("correct_answer")]), *self._sorted]
        lines = [f"{label}. {{{name}}}" for label, name in zip("ABCDEFGHIJ", names, strict=False)]
        advice = _advice("\n".join([f"{{{column}}}", *lines]), column)
        scored = parsed(cells[names[0]])
        if isinstance(scored, dict):  # it says which choice is right, so it cannot be shown
            whole = f"{{{column}}}\n{{{names[0]}.choices}}"
            advice = _advice(whole, column) if "choices" in scored else f"--prompt-column {column!r}"
        return InputError(
            f"the question has its choices in {names}, with the right one always in the same place: "
            f"shuffle them with transform=, or give {advice}"
        )


def no_column(wanted: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"there is no column named {wanted}: choose one of {list(names)!r:.400} with --prompt-column, "
        "or join several with --prompt-format"
    )


def _is_left_out(text: str, shown: str) -> bool:
    """By its beginning, since a prompt that was made from a column may have changed its spacing."""
    return text.strip().partition("\n")[0][:60] not in shown


def _unseen(name: str, whole: str, column: str) -> str:
    advice = _advice(whole, column)
    return f"the prompt is taken from {column!r}, and the model does not see {name!r}: give {advice}"


def _advice(whole: str, column: str) -> str:
    return f"--prompt-format {whole!r} for all of it, or --prompt-column {column!r} for that column alone"
