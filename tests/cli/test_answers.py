import json
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tailrace as tr
from tailrace.cli.answers import exact, number

GSM8K = Path(__file__).parents[3] / "shared/gsm8k/test.jsonl"

RIGHT = [
    (r"First \boxed{3}, then \boxed{\text{18}}. That took 2 tries", 18),
    (r"\boxed{18} goes in \boxed{}", 18),
    (r"\boxed{\frac{1}{2}}", 0.5),
    (r"\boxed{\dfrac{3}{4}}", "0.75"),
    (r"\boxed{\frac12}", "1/2"),
    (r"\boxed{-\frac{1}{3}}", -1 / 3),
    (r"\boxed{\tfrac{-1}{4}}", r"-\frac{1}{4}"),
    (r"\boxed{-\frac{-1}{4}}", 0.25),
    (r"\boxed{2\frac{1}{2}}", 2.5),
    (r"\boxed{x = - 5}", -5),
    (r"\boxed{+5}", "+5"),
    (r"\boxed{1{,}000}", 1000),
    (r"\boxed{1,\!000\,000}", "1 000 000"),
    (r"\boxed{\$18.00}", 18),
    (r"\boxed{-\$18}", -18),
    (r"\boxed{\mathbf{12}\text{ cm}^2}", 12),
    (r"\boxed{60 \text{ km/h}}", 60),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{\boxed{7}}", 7),
    (r"\boxed{6.02 \times 10^{23}}", 6.02e23),
    (r"\boxed{10^{-3}}", 0.001),
    (r"\boxed{25\%}", 25),
    ("So 2 + 2.\n#### 1,234\nQuestion 7", 1234),
    ("#### -3", "x = -3"),
    ("#### 1. Add them\nThat makes 12.", 12),
    ("#### Step 1: add\nThat makes 12.", 12),
    ("The answer is 18, for 9 eggs.", 18),
    ("The answer is 5. No, the final answer is: **$7**, in 2 steps", 7),
    ("**Answer:** 9 * 2 = 18 dollars for 9 eggs", 18),
    ("The answer is $x = 4$, not 5", 4),
    ("Answer: she has 3 boxes, so 18 eggs", 18),
    ("Answer:\n1. Add them. That is 12.", 12),
    ("<answer>42</answer> after 3 tries", 42),
    ("1 or <answer> 42", 42),
    ("<think>The answer is 3</think>It is 4.", 4),
    ("\\boxed{3}</think>\n\nIt is 4.", 4),
    ("It falls to \N{MINUS SIGN}7.", -7),
    ("She lost -$1,200.50.", Decimal("-1200.5")),
    ("It is $-4$", -4),
    ("pages 3-4", 4),
    ("pages 3\N{EN DASH}4", 4),
    ("10 - 4", 4),
    ("It is +3", 3),
    ("1,2,3", 3),
    ("about .5", 0.5),
    ("so...5", 5),
    ("It is 0.10", 0.1),
    ("3/4 of it", 0.75),
    ("1 1/2 cups", "3/2"),
    ("2½ cups", 2.5),
    ("50%", 50),
    ("50 percent", 0.5),
    ("0.5", "50%"),
    ("$1.5 million", 1_500_000),
    ("1.5e3", 1500),
    ("3 \N{MULTIPLICATION SIGN} 10⁻²", "3E-2"),
    ("18kg of CO2", 18),
    ("12 m²", "12 square meters"),
    ("答案是-5。", -5),
    ("0", 0),
    ("**Final Answer**\n\n18 (from 9 x 2)", 18),
    ("The answer to the question is 18, given 9 eggs.", 18),
    ("The answer would be 18 after 2 days.", 18),
    ('{"answer": "18", "confidence": 0.9}', 18),
    ("答案是 18, 共 2 步", 18),
    ("The answer is negative 10.", -10),
    ("The answer is 3:00 pm", 3),
    (r"\boxed{9.8\,\mathrm{m\,s}^{-2}}", 9.8),
    (r"\boxed{\textcolor{red}{\pounds 18}}", 18),
    (r"\boxed{{1 \over 2}}", 0.5),
    ("12345678901234567891", 12345678901234567891),
    ("The answer is 18 or eighteen", 18),
    ("The answer is 0.5 or 1/2", 0.5),
    ("The answer is 2/3 or 66.7%", "2/3"),
    ("It is 0.33 or 1/3", "1/3"),
    ("The answer is 120 minutes or 2 hours", 120),
    ("The answer is $1.50, or 150 cents", 1.5),
    ("After 2 or 3 tries, the answer is 18 or so, for 9 eggs", 18),
    ("18, or rather 19", 19),
    ("18", "She sells 9 eggs for $2 each, and makes $18."),
    ("18", r"Then $9 \cdot 2 = \boxed{18}$, as in part 2."),
]
WRONG = [
    ("", 0),
    ("no idea", 0),
    ("118", 18),
    ("1.8", 18),
    ("-18", 18),
    ("3-4", -4),
    ("0.333", "1/3"),
    ("0.5%", "50%"),
    ("12345678901234567890", 12345678901234567891),
    ("18, or rather 19", 18),
    ("18 or 19", [18, 19]),
    ("The answer is 18 or 19.", [18, 19]),
    ("#### **$18** or maybe **$19**", [18, 19]),
    ("The answer is $18$ or $-18$", [18, -18]),
    ("She has 18 eggs or 18.5 eggs", [18, 18.5]),
    (r"\boxed{18 \text{ or } 19}", [18, 19]),
    (r"18 \boxed{19}", 18),
    (r"18 \boxed{\text{none}}", 18),
    (r"\boxed{2\sqrt{3}}", [2, 3]),
    (r"It is 2\sqrt{3}", [2, 3]),
    (r"It is \frac{\pi}{2}", 2),
    (r"\boxed{3\pi}", 3),
    (r"\boxed{2^{10}}", [2, 10]),
    (r"\boxed{x + 1}", 1),
    (r"\boxed{3x}", 3),
    (r"\boxed{(1, 2)}", [1, 2]),
    (r"\boxed{18!}", 18),
    (r"\boxed{x >= 18}", 18),
    (r"\boxed{x = 1, y = 18}", [1, 18]),
    (r"\boxed{18 - x}", 18),
    (r"\boxed{18/x}", 18),
    (r"\boxed{18 x}", 18),
    (r"\boxed{3e^{-2}}", 3),
    ("The answer is 18 + 2", [18, 2]),
    ("The answer is 18:30", 18),
    ("<think>The answer is 18", 18),
    ("1/0", [0, 1]),
    (r"\boxed{\frac{1}{0}}", [0, 1]),
    ("1e999999999", 1),
    ("1e-999999999", 0),
]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_a_right_number(response, answer):
    assert number([answer])(response)


@pytest.mark.parametrize(("response", "answer"), WRONG)
def test_a_wrong_number(response, answer):
    assert not number(answer if isinstance(answer, list) else [answer])(response)


@pytest.mark.parametrize(
    "answer", [None, "", "Paris", True, float("nan"), {"a": 1}, "(1, 2)", r"2\sqrt{3}", "3:45", "1e999999999"]
)
def test_a_reference_that_is_no_number_is_refused(answer):
    with pytest.raises(tr.InputError, match="not a number"):
        number([answer])


@pytest.mark.parametrize(
    "piece",
    [
        *("9", "1,000", "1.", "1 ", "1e", "1/", "-", " ", "\n", "{", "#", "1+", "10^", "a ", "1 or "),
        *("\\boxed{", "\\boxed ", "\\frac{", "\\text{", "answer is ", "<answer>", "<think>"),
    ],
)
def test_huge_input_ends(piece):
    """In quadratic time, this would pass the test's deadline."""
    assert not number([7])(piece * (100_000 // len(piece)))


@given(st.lists(st.sampled_from([*"0123456789-+.,/eE%{}^ \n\\٣", r"\frac", r"\boxed{", "####", "²", "½"])))
def test_no_text_raises(pieces):
    assert number([7])("".join(pieces)) in (True, False)


@given(st.integers() | st.fractions() | st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_matches_itself_as_python_writes_it(value):
    assert number([str(value)])(f"So it is {value}.")


@pytest.mark.skipif(not GSM8K.exists(), reason="it needs GSM8K's test.jsonl")
def test_gsm8k_solutions_match_their_own_answers_and_no_others():
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    values = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    assert len(solutions) == 1319
    for row, solution in enumerate(solutions):
        assert number([solution])(solution) and number([values[row]])(solution)
        assert number([solutions[row - 1]])(solution) == (values[row - 1] == values[row])


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (" Paris\n", True),
        ("<think>Rome?</think> Paris", True),
        ("So <answer>Paris</answer>", True),
        (r"So \boxed{7}", True),
        (r"\boxed{\text{Paris}}", True),
        ("paris", False),
        ("Not Paris", False),
        ("", False),
    ],
)
def test_exact(response, right):
    assert exact(["Paris ", 7])(response) == right
