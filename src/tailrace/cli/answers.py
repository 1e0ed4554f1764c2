"""The answers in a prompt file, and the two built-in ways to compare a response with them."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from tailrace.cli.multiple_choice import MultipleChoice, chosen_label
from tailrace.cli.numbers import Number, final_number, last_box, only_number
from tailrace.errors import InputError
from tailrace.prompts.formatting import Field, find_field, look_up
from tailrace.prompts.rows import PromptTable

# Where the answer is looked for, in this order. A dot leads into a column of dicts.
USUAL_COLUMNS = (
    *("answer", "ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer"),
    *("correct_answer", "answers", "target", "label", "gold", "reference", "solution"),
    *("answerKey", "answer_key", "answer_index", "correct_answer_num", "cop", "targets", "ideal"),
)
Check = Callable[[str], bool]  # whether a response is right


class Answers:
    """The answer of each row of a prompt file. Without `column`, it has one of the usual names."""

    def __init__(self, table: PromptTable, column: str | None) -> None:
        self._table = table
        wanted = USUAL_COLUMNS if column is None else [column]
        field = next(filter(None, map(self._find, wanted)), None)
        if field is None:
            lacking = "no usual column for answers" if column is None else f"no column {column!r}"
            raise InputError(
                f"{table.name} has {lacking}: choose one of {list(table.columns)!r:.400} with --answer-column"
            )
        self._field, self.column = field, ".".join([field.column, *field.path])

    def __getitem__(self, row: int) -> object:
        return self._look_up(row, self._field)

    def check(self, row: int, score: str) -> Check:
        """The row's check by a built-in score. A list holds several answers, of which any is right."""
        answer = self[row]
        try:
            check = BUILT_IN[score](answer if isinstance(answer, list) else [answer])
        except InputError as error:
            place = f"{self._table.place(row)}, column {self.column!r}"
            raise InputError(f"{place}: the answer {answer!r:.80} {error}") from None
        if score != "exact" or not (label := self._multiple_choice.right_label(row)):
            return check
        choices = self._multiple_choice.choices(row)

        def chooses_right(response: str) -> bool:
            """A response that names no choice is compared with the answer as text."""
            text = _conclusion(response)
            chosen = chosen_label(_boxed(text) or text, choices)
            return check(response) if chosen is None else chosen == label

        return chooses_right

    @cached_property
    def _multiple_choice(self) -> MultipleChoice:
        return MultipleChoice(self._table, self.__getitem__)

    def _find(self, name: str) -> Field | None:
        """A key within a column counts only if the first row has it."""
        field = find_field(name, self._table.columns)
        return None if field and field.path and self._look_up(0, field) is None else field

    def _look_up(self, row: int, field: Field) -> object:
        with suppress(InputError):  # a key that the cell lacks
            return look_up(self._table.row(row), field)
        return None


def exact(answers: list[object]) -> Check:
    r"""Right is a response that equals an answer but for space around it, or whose last `\boxed{}` does."""
    texts = {str(one).strip() for one in answers if isinstance(one, str | int | float | Decimal)} - {""}
    if not texts:
        raise InputError("is neither text nor a number")

    def check(response: str) -> bool:
        text = _conclusion(response)
        return text.strip() in texts or _boxed(text) in texts or (last_box(text) or "").strip() in texts

    return check


def number(answers: list[object]) -> Check:
    """Right is a response whose final number equals an answer's."""
    references = [reference for one in answers if (reference := _reference(one))]
    if not references:
        raise InputError("is not a number. For expressions, give --score a function that calls math-verify")

    def check(response: str) -> bool:
        found = final_number(_conclusion(response))
        return found is not None and any(map(found.matches, references))

    return check


BUILT_IN = {"exact": exact, "number": number}


def _boxed(text: str) -> str:
    r"""What the last box says: `Paris` of `\boxed{\text{Paris}}`."""
    return re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", last_box(text) or "").strip()


def _reference(answer: object) -> Number | None:
    if type(answer) is int:
        return Number(Fraction(answer))
    if not isinstance(answer, str | float | Decimal):
        return None
    text = _conclusion(str(answer))
    # A worked solution is read like a response. A bare answer must be one number, or `(1, 2)` would pass for 2.
    is_solution = (
        re.search(r"####|\\boxed|\\fbox|(?i:answer)", text) or len(re.findall(r"\b[^\W\d]{2,} ", text)) > 2
    )
    return final_number(text) if is_solution else only_number(text)


def _conclusion(text: str) -> str:
    """What follows the thinking, or the last `<answer>` in that. Thinking that never ends concludes nothing."""
    text = re.split("<think(?:ing)?>", re.split("</think(?:ing)?>", text)[-1])[0]
    tagged = [part.partition("</answer>")[0] for part in text.split("<answer>")[1:]]
    return next((part for part in reversed(tagged) if part.strip()), text)
