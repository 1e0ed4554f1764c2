"""For `--score exact` on a multiple-choice question: which choice the file's answer names, and which a response."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial

from tailrace.prompts.choices import ChoiceColumns, Choices, nested_question
from tailrace.prompts.rows import PromptTable
from tailrace.prompts.text import column_key

log = logging.getLogger("tailrace")

DECIDING_ROWS = 2000  # whatever --limit is, so that a run that grows keeps its rewards
Naming = Callable[[object, Choices], str | None]  # from an answer to its choice's label

_ANNOUNCEMENT = re.compile(r"(?:answer|option|choice)(?: is\b|[*\"]{0,2} ?:)", re.IGNORECASE)
# A label that stands apart, as in `B`, `(B) zinc`, `**B.**` or `B, since`, and unlike that of `A metal` or `1.5`.
_LABEL = re.compile(
    r"(?:option |choice )?\(?(\w\w?)(?:[).:*\"](?!\d)|,? (?:because|since)|[ $]*(?:\n|$))", re.I
)
_DECORATION = ' \n:*$"'


class MultipleChoice:
    """The choices of a file's rows, and the right one of each.

    One cell cannot tell how a file names its answers: `1` is the second choice in MMLU, and the first in SIQA. So
    of the ways to name one, that is taken which fits the most rows, and the earliest of those that fit as many.
    """

    def __init__(self, table: PromptTable, answer_of: Callable[[int], object]) -> None:
        self._table, self._answer_of = table, answer_of
        self._columns = ChoiceColumns(table.columns)
        self._question = next((name for name in table.columns if column_key(name) == "question"), "")
        asked = [
            (answer_of(row), choices)
            for row in range(min(table.size, DECIDING_ROWS))
            if (choices := self.choices(row))
        ]
        namings: list[Naming] = [_by_label, _by_text, *(() if self._columns.may_be_operands else _BY_INDEX)]
        fits = {naming: sum(naming(*one) is not None for one in asked) for naming in namings}
        best = max(fits, key=fits.__getitem__)
        self._naming = best if 2 * fits[best] > len(asked) else _by_label
        if self._naming in _BY_INDEX:
            log.warning("the answers are taken for indices of the choices, from %d", _BY_INDEX.index(best))

    def choices(self, row: int) -> Choices:
        """Empty for a row that is no multiple-choice question."""
        cells = self._table.row(row)
        nested = nested_question(cells.get(self._question))
        choices = nested[1] if nested else self._columns.read(cells)
        return choices if len(choices) > 1 else []

    def right_label(self, row: int) -> str | None:
        return self._naming(self._answer_of(row), self.choices(row))


def chosen_label(response: str, choices: Choices) -> str | None:
    """Of the choice that follows the last "the answer is", or that the response opens with: its label, or its text."""
    said = _ANNOUNCEMENT.split(response)[-1].strip(_DECORATION)
    first, _, rest = said.partition("\n")
    label = _opening_label(first, choices)
    if label and _opening_label(rest, choices):  # the response repeats the list of choices
        return None
    return label or _by_text(first, choices) or _by_text(first.rstrip(_DECORATION + "."), choices)


def _opening_label(text: str, choices: Choices) -> str | None:
    return _by_label(found[1], choices) if (found := _LABEL.match(text)) else None


def _by_label(answer: object, choices: Choices) -> str | None:
    wanted = str(answer).strip(" ().").upper()
    return next((label for label, _ in choices if label.upper() == wanted), None)


def _by_text(answer: object, choices: Choices) -> str | None:
    """An answer that is stored as a number is no choice's text: among "1", "2" and "3", MMLU's 1 is an index."""
    wanted = answer.strip() if isinstance(answer, str) else None
    return next((label for label, text in choices if text.strip() == wanted), None)


def _by_index(first: int, answer: object, choices: Choices) -> str | None:
    return {str(index): label for index, (label, _) in enumerate(choices, first)}.get(str(answer).strip())


_BY_INDEX: Sequence[Naming] = (partial(_by_index, 0), partial(_by_index, 1))
