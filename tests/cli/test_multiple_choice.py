"""`--score exact` on multiple-choice questions."""

import pytest

from tailrace.cli.answers import Answers
from tailrace.prompts.reader import open_table

CHOICES = ["neon", "zinc", "wax"]
LISTED = {"question": "Which?", "choices": CHOICES}


def check(*rows):
    """The check of the first row."""
    return Answers(open_table(list(rows), None, None, None, None), None).check(0, "exact")


@pytest.mark.parametrize(
    "rows",
    [
        [LISTED | {"answer": "B"}],
        [LISTED | {"answer": "(b)"}],
        [LISTED | {"answer": "zinc"}],
        [LISTED | {"answer": 1}],
        [LISTED | {"label": "1"}, LISTED | {"label": "0"}, LISTED | {"label": "-1"}],
        [LISTED | {"label": "2"}, LISTED | {"label": "3"}],
        [{"question": "Which?", "A": "neon", "B": "zinc", "C": "wax", "answer": "B"}],
        [{"question": {"stem": "Which?", "choices": [{"text": one} for one in CHOICES]}, "answerKey": "B"}],
    ],
)
def test_the_answer_may_be_a_label_a_text_or_an_index(rows):
    assert list(map(check(*rows), ["A", "B", "C", *CHOICES])) == [False, True, False] * 2


def test_an_index_is_not_taken_for_a_choice_that_is_a_number(caplog):
    is_right = check({"question": "1 + 1?", "choices": ["1", "2", "3"], "answer": 1})
    assert list(map(is_right, ["B", "2", "A", "1", "2.5"])) == [True, True, False, False, False]
    assert "indices of the choices, from 0" in caplog.text


def test_operands_are_no_choices():
    is_right = check({"question": "2 + 3 - 4?", "a": 2, "b": 3, "c": 4, "answer": 1})
    assert is_right("1") and not is_right("3")


@pytest.mark.parametrize(
    ("response", "right"),
    [
        *((text, True) for text in ("B.", "b", "(B)", "**B**", "B. zinc", "B) zinc\n\nIt shines.", "zinc.")),
        ("A is a gas. The correct answer is (B).", True),
        ("The answer is B because it shines.", True),
        ("**Answer:** B", True),
        ("<think>A?</think>Option B", True),
        (r"Not A, so $\boxed{\text{B}}$", True),
        *((text, False) for text in ("", "A. neon", "B or C", "Not B", "Both", "B. No, the answer is C.")),
        ("B. zinc\nC. wax", False),
    ],
)
def test_how_a_response_names_its_choice(response, right):
    assert check(LISTED | {"answer": "B"})(response) == right


def test_the_command_scores_mmlu_as_it_is_found(command):
    command.reply = lambda random: random.choice(["a. neon", "b. zinc"])
    command.write(LISTED | {"answer": 1}, LISTED | {"answer": 0})
    command.summary("--score", "exact")
    samples = command.samples()
    assert (samples["reward"] == (samples["response"].str[0].map("ab".index) == samples["answer"])).all()
    assert 0 < samples["reward"].mean() < 1
