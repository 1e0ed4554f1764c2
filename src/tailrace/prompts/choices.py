"""The choices of a multiple-choice question: the columns that hold them, and their labelled lines."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from tailrace._dynamic import Cell, Row
from tailrace.prompts.cells import as_text, is_missing, listed, parsed
from tailrace.prompts.text import column_key

Choices = list[tuple[str, str]]  # each with its label


class Series(NamedTuple):
    """Columns that hold one choice each."""

    pattern: str  # of their names; its group is the label
    least: int  # how many it takes to tell them from, say, the operands `a` and `b`
    needs: str = ""  # another column, without which they may as well be several right answers


# Columns that hold all the choices: MMLU, ARC, AQuA, HellaSwag, BIG-bench.
LISTS = (
    *("choices", "options", "endings", "answer_choices", "answer_options"),
    *("choice_list", "option_list", "multiple_choice_targets"),
)
SERIES = (
    Series(r"(?i)(?:option|choice|ending|mc_answer)[\s_-]?([a-j]|\d\d?)", 2),  # Winogrande, COPA, Belebele
    Series(r"(?i)(?:answer|opt?)[\s_-]?([a-j])", 3),  # SIQA, MedMCQA
    Series(r"(?i)ans(?:wer)?[\s_-]?(\d)", 2, needs="label"),  # CosmosQA, BBQ
    Series(r"(?i)sol(\d)", 2, needs="goal"),  # PIQA
    Series(r"\(?([A-J])\)?", 2),  # C-Eval, MMMLU
    Series(r"([a-j])", 3),
)
LABEL_KEYS, TEXT_KEYS = ("label", "key"), ("text", "value", "content")
_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[).:]")
_SEVERAL = re.compile(r"[|;,\n]|\b[Bb]\s?[).:]")


class ChoiceColumns:
    """Finds the choices in rows that have the columns `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.lists = [name for name in names if column_key(name) in LISTS]
        self.series = _series_of(names)  # label to column: `option_a` is A, and `option1` is 1
        # Columns `a`, `b` and `c` may be operands, which `What is 3 + 4 * 5?` shows without labels.
        self.may_be_operands = self.series.get("A") == "a"

    def read(self, cells: Row) -> Choices:
        for name in self.lists:
            if found := read_choices(cells[name]):
                return found
        return [(label, text) for label, name in self.series.items() if (text := as_text(cells[name]))]


def _series_of(names: Sequence[str]) -> dict[str, str]:
    keys = set(map(column_key, names))
    for pattern, least, needs in SERIES:
        found = {match[1].upper(): name for name in names if (match := re.fullmatch(pattern, name.strip()))}
        if len(found) < least or (needs and needs not in keys):
            continue
        for labels in (ascii_uppercase, [*map(str, range(100))], [*map(str, range(1, 100))]):
            if found.keys() == set(labels[: len(found)]):
                return {label: found[label] for label in labels[: len(found)]}
    return {}


def nested_question(cell: Cell) -> tuple[str, Choices] | None:
    """The files of ARC and CommonsenseQA have a dict as their `question`, with its `stem` and `choices`."""
    if isinstance(cell := parsed(cell), dict) and isinstance(cell.get("stem"), str):
        return cell["stem"], read_choices(cell.get("choices"))
    return None


def read_choices(cell: Cell) -> Choices:
    """Empty if the cell holds something else, such as a dict of settings that is named `options`."""
    cell = parsed(cell)
    if isinstance(cell, str):  # all in one line, as MathQA has them
        return [("", cell)] if _SEVERAL.search(cell) else []
    if isinstance(cell, list) and all(isinstance(item, dict) for item in cell):
        pairs = [(_first(item, LABEL_KEYS), _first(item, TEXT_KEYS)) for item in cell]
    elif isinstance(cell, dict) and isinstance(texts := _first(cell, TEXT_KEYS), list):
        pairs = list(zip(_first(cell, LABEL_KEYS) or [None] * len(texts), texts, strict=False))
    elif isinstance(cell, dict):
        pairs = list(cell.items()) if all(len(str(label)) == 1 for label in cell) else []
    else:
        pairs = [(None, item) for item in cell] if isinstance(cell, list) else []
    choices = [
        (_letter(at) if label is None else str(label), as_text(text))
        for at, (label, text) in enumerate(pairs)
        if not (is_missing(text) or listed(text) == "")
    ]
    return choices if len(choices) > 1 else []


def as_lines(choices: Choices) -> str:
    """`A. neon`, a choice on each line. Choices that begin with their labels, as `A)21` does, get no second."""
    labelled = all((own := _LABELLED.match(text)) and own[1].upper() == label for label, text in choices)
    return "\n".join(text if labelled or not label else f"{label}. {text}" for label, text in choices)


def are_in(choices: Choices, text: str, *, labelled: bool) -> bool:
    """Whether `text` shows the choices already. With `labelled`, naming them in a sentence is not enough."""
    if as_lines(choices) in text:
        return True
    before = r"\b\w[).:\]]\W{0,3}" if labelled else r"(?<!\w)"
    shown = [choice.strip() for _, choice in choices]
    return all(choice in text for choice in shown) and all(
        _LABELLED.match(choice) or re.search(before + re.escape(choice) + r"(?!\w)", text) for choice in shown
    )


def _letter(at: int) -> str:
    return ascii_uppercase[at] if at < len(ascii_uppercase) else str(at + 1)


def _first(fields: dict[str, Cell], keys: Sequence[str]) -> Cell:
    return next((listed(fields[key]) for key in keys if key in fields), None)
