"""The choices of a multiple-choice question: the columns that hold them, and their labelled lines."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from tailrace._prompt_rows import Cell
from tailrace.prompts.cells import as_text, is_missing, listed, parsed

Choices = list[tuple[str, str]]  # each with its label

# Columns that hold all the choices: MMLU, ARC, AQuA, HellaSwag.
LISTS = ("choices", "options", "endings", "answer_choices", "answer_options")
# Columns that hold one choice each, and how many it takes to tell them from, say, the operands `a` and `b`.
SERIES = (
    (re.compile(r"(?:option|choice|ending)[\s_-]?([a-j]|\d\d?)", re.I), 2),  # Winogrande, COPA, SWAG
    (re.compile(r"(?:answer|opt?)[\s_-]?([a-j])", re.I), 3),  # SIQA, MedMCQA
    (re.compile(r"\(?([A-J])\)?"), 2),  # C-Eval, MMMLU
    (re.compile(r"([a-j])"), 3),
)
LABEL_KEYS, TEXT_KEYS = ("label", "key"), ("text", "value", "content")
_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[).:]")
_SEVERAL = re.compile(r"[|;,\n]|\b[Bb]\s?[).:]")


def series_of(columns: Sequence[str]) -> dict[str, str]:
    """The columns of one choice each, by their labels: `option_a` is A, and `option1` is 1."""
    for pattern, least in SERIES:
        found = {match[1].upper(): name for name in columns if (match := pattern.fullmatch(name.strip()))}
        for labels in (ascii_uppercase, [*map(str, range(100))], [*map(str, range(1, 100))]):
            if len(found) >= least and found.keys() == set(labels[: len(found)]):
                return {label: found[label] for label in labels[: len(found)]}
    return {}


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
