"""Data sets as the field ships them: the model sees the whole problem, and never the answer."""

import json

import chatty
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tailrace as tr

TOKENIZER = chatty.tokenizer()
Q, CHOICES = "Which is a metal?", ["neon", "zinc", "wax", "chalk"]
ASKED = f"{Q}\n\nA. neon\nB. zinc\nC. wax\nD. chalk"
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": Q}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"properties": {"at": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}


def seen(source, **options):
    return [
        TOKENIZER.decode(row["prompt_ids"]) for row in tr.read_prompts(source, tokenizer=TOKENIZER, **options)
    ]


def rendered(prompt, tools=None):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return TOKENIZER.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def turns(*pairs):
    return [{"from": who, "value": text} for who, text in pairs]


def calling(arguments, name="look", **more):
    call = {**more, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Zn"},
    ]


CALLED = calling({"at": "zinc"})
LAYOUTS = {
    "alpaca": ({"instruction": "Sort a list.", "input": "a", "output": "x"}, "Sort a list.\n\na"),
    "alpaca without input": ({"instruction": Q, "input": "", "output": "x"}, Q),
    "dolly": ({"instruction": Q, "context": "Zinc is one.", "response": "x"}, f"{Q}\n\nZinc is one."),
    "svamp": (
        {"Body": "Two jars break.", "Question": "How many?", "Answer": 2},
        "Two jars break.\n\nHow many?",
    ),
    "body already there": (
        {"body": "Two break.", "question": "Two break. How many?"},
        "Two break. How many?",
    ),
    "mmlu": ({"question": Q, "choices": CHOICES, "answer": 1}, ASKED),
    "numbers": ({"question": "1 or 2?", "options": [1, 2]}, "1 or 2?\n\nA. 1\nB. 2"),
    "arc": (
        {"question": Q, "choices": {"text": CHOICES[:2], "label": ["1", "2"]}},
        f"{Q}\n\n1. neon\n2. zinc",
    ),
    "medqa": ({"question": Q, "options": dict(zip("ABCD", CHOICES, strict=True))}, ASKED),
    "listed dicts": ({"question": Q, "options": [{"text": one} for one in CHOICES]}, ASKED),
    "aqua": ({"question": Q, "options": ["A)neon", "B)zinc"]}, f"{Q}\n\nA)neon\nB)zinc"),
    "mathqa": ({"Problem": Q, "options": "a ) neon , b ) zinc"}, f"{Q}\n\na ) neon , b ) zinc"),
    "hellaswag": ({"ctx": Q, "ctx_a": "Which", "endings": CHOICES, "label": "1"}, ASKED),
    "c-eval": ({"question": Q, **dict(zip("ABCD", CHOICES, strict=True)), "answer": "B"}, ASKED),
    "option_a": (
        {"question": Q, **{f"option_{a}": b for a, b in zip("abcde", [*CHOICES, ""], strict=True)}},
        ASKED,
    ),
    "winogrande": ({"sentence": "_ is.", "option1": "It", "option2": "He"}, "_ is.\n\n1. It\n2. He"),
    "piqa": ({"goal": Q, "sol1": "neon", "sol2": "zinc"}, f"{Q}\n\n1. neon\n2. zinc"),
    "cosmos": ({"question": Q, "answer0": "neon", "answer1": "zinc", "label": 1}, f"{Q}\n\n0. neon\n1. zinc"),
    "belebele": ({"question": Q, "mc_answer1": "neon", "mc_answer2": "zinc"}, f"{Q}\n\n1. neon\n2. zinc"),
    "big-bench": ({"inputs": Q, "targets": ["zinc"], "multiple_choice_targets": CHOICES}, ASKED),
    "commonsenseqa": ({"question": {"stem": Q, "choices": [{"text": one} for one in CHOICES]}}, ASKED),
    "bfcl": ({"question": [[USER]], "function": [FUNCTION]}, Q, [TOOL]),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [USER],
            "tools": [{"name": "look", "description": "Looks.", "input_schema": FUNCTION["parameters"]}],
        },
        [SYSTEM, USER],
        [TOOL],
    ),
    "two answers": ({"conversations": turns(("human", Q), ("gpt", "Hm."), ("gpt", "zinc"))}, Q),
    "an answer without text": ({"prompt": [USER, {"role": "assistant", "ground_truth": "zinc"}]}, Q),
    "choices already there": ({"question": "(A) neon (B) zinc", "choices": CHOICES[:2]}, "(A) neon (B) zinc"),
    "choices in a made prompt": ({"prompt": "neon or zinc?", "choices": CHOICES[:2]}, "neon or zinc?"),
    "choices beside a chat": (
        {"prompt": [SYSTEM, USER], "choices": CHOICES},
        [SYSTEM, USER | {"content": ASKED}],
    ),
    "operands": ({"question": "1+2*3?", "a": 1, "b": 2, "c": 3, "answer_1": 7, "answer_2": 9}, "1+2*3?"),
    "small letters": ({"question": Q, "a": 1, "b": 2, "c": 3}, f"{Q}\n\nA. 1\nB. 2\nC. 3"),
    "humaneval": ({"prompt": "def f():", "test": "assert f()", "canonical_solution": "x y"}, "def f():"),
    "orca": ({"system_prompt": "Be brief.", "question": Q, "response": "x"}, [SYSTEM, USER]),
    "system twice": ({"system": "Be brief.", "messages": [SYSTEM, USER]}, [SYSTEM, USER]),
    "sharegpt": (
        {"conversations": turns(("system", "Be brief."), ("human", Q), ("gpt", "x"))},
        [SYSTEM, USER],
    ),
    "sharegpt beside its question": (
        {"question": Q, "conversations": turns(("system", "Be brief."), ("human", Q))},
        [SYSTEM, USER],
    ),
    "sharegpt with calls": (
        {
            "conversations": turns(
                ("human", Q),
                ("function_call", '{"name": "look", "arguments": {"at": "zinc"}}'),
                ("observation", "Zn"),
            ),
            "tools": json.dumps([FUNCTION]),
        },
        CALLED,
        [TOOL],
    ),
    "parts": ({"messages": [USER | {"content": [{"type": "text", "value": Q}]}]}, Q),
    "tools": ({"messages": [USER], "tools": [TOOL]}, Q, [TOOL]),
    "no tools": ({"messages": [USER], "tools": "[]", "system": ""}, Q),
    "arguments as text": ({"messages": calling('{"at": "zinc"}')}, CALLED),
    "nemo gym": ({"responses_create_params": {"input": [SYSTEM, USER]}, "question": Q}, [SYSTEM, USER]),
    "nemo gym with text": (
        {
            "responses_create_params": {
                "input": Q,
                "instructions": "Be brief.",
                "tools": [{"type": "function", **FUNCTION, "strict": True}],
            }
        },
        [SYSTEM, USER],
        [TOOL],
    ),
    "openai batch": (
        {"custom_id": "a", "body": {"messages": [SYSTEM, USER], "tools": [TOOL]}},
        [SYSTEM, USER],
        [TOOL],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_whole_from_any_kind_of_file(tmp_path, caplog, name):
    row, *expected = LAYOUTS[name]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "p.parquet")
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    pd.DataFrame([row]).to_csv(tmp_path / "p.csv")
    for source in ([row], *tmp_path.iterdir(), pd.read_parquet(tmp_path / "p.parquet").to_dict("records")):
        assert seen(source) == [rendered(*expected)], source
    assert row.items() <= tr.read_prompts([row], tokenizer=TOKENIZER)[0].items()
    assert caplog.messages == []


def test_choices_as_numpy_prints_them():
    assert seen([{"question": Q, "choices": "['neon' 'zinc'\n 'wax' 'chalk']"}]) == [rendered(ASKED)]


def test_the_items_of_the_responses_api():
    calls = [{"type": "function_call", "call_id": at, "name": "look", "arguments": "{}"} for at in "ab"]
    results = [{"type": "function_call_output", "call_id": at, "output": at * 3} for at in "ab"]
    items = [{"type": "message", **USER}, {"type": "reasoning", "summary": []}, *calls, *results]
    both = {"role": "assistant", "content": "", "tool_calls": calling({})[1]["tool_calls"] * 2}
    expected = [USER, both, *({"role": "tool", "content": at * 3} for at in "ab")]
    assert seen([{"responses_create_params": {"input": items}}]) == [rendered(expected)]


def test_the_nulls_that_parquet_adds_are_left_out_and_those_of_json_stay(tmp_path):
    other = {
        "type": "function",
        "function": {"name": "wait", "parameters": {"properties": {"hours": {"type": "integer"}}}},
    }
    rows = [
        {"messages": CALLED, "tools": [TOOL]},
        {"messages": calling({"hours": 3}, "wait"), "tools": [other]},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert seen(tmp_path / "p.parquet") == [rendered(row["messages"], row["tools"]) for row in rows]
    assert '{"at": null}' in seen([{"messages": calling({"at": None})}])[0]


def test_tools_that_the_system_message_lists_are_not_shown_twice():
    chat = [{"role": "system", "content": f"<tools>{json.dumps([TOOL])}</tools>"}, USER]
    assert seen([{"messages": chat, "tools": [TOOL]}]) == [rendered(chat)]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"question": Q, "context": "Zinc is one."}, "context"),
        ({"question": Q, "passage": "锌是金属。"}, "passage"),
        ({"question": Q, "flores_passage": "Zinc is one."}, "flores_passage"),
        ({"question": Q, "candidates": CHOICES}, "candidates"),
        ({"text": Q, "test_list": ["assert f(1)"]}, "test_list"),
        ({"question": Q, "options": {"temperature": 1}}, "options"),
        ({"question": Q, "tools": ["search"]}, "tools"),
        ({"question": Q, "enable_thinking": False}, "enable_thinking"),
    ],
)
def test_a_column_that_may_be_for_the_model_gets_one_warning(caplog, row, column):
    prompts = tr.read_prompts([row] * 30, tokenizer=TOKENIZER)
    assert len(caplog.messages) == 1 and repr(column) in caplog.text
    assert {TOKENIZER.decode(one["prompt_ids"]) for one in prompts} == {rendered(Q)}
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("cell", [{"choices": CHOICES}, json.dumps({"choices": CHOICES})])
def test_choices_within_metadata_get_one_warning_with_a_format_that_shows_them(caplog, cell):
    rows, whole = [{"question": Q, "metadata": cell}] * 2, "{question}\n\n{metadata.choices}"
    assert seen(rows, prompt_format=whole) == [rendered(ASKED)] * 2
    assert seen([{"question": ASKED, "metadata": cell}]) == [rendered(ASKED)]
    assert seen([{"question": Q, "metadata": {"options": {"temperature": 1}}}]) == [rendered(Q)]
    assert caplog.messages == []
    assert seen(rows) == [rendered(Q)] * 2
    [warning] = caplog.messages
    assert "does not see 'metadata.choices'" in warning and repr(whole) in warning


def test_a_given_column_is_obeyed(caplog):
    row = {"Body": "A b.", "question": Q, "choices": CHOICES, "context": "C d.", "extra": {"ask": "Why?"}}
    assert seen([row], prompt_column="question") == [rendered(Q)]
    assert seen([row], prompt_column="extra.ask") == [rendered("Why?")]
    assert caplog.messages == []


def test_choices_whose_place_gives_the_answer_are_refused_with_a_format():
    row = {"Question": Q, "Correct Answer": "zinc", "Incorrect Answer 1": "neon", "Incorrect Answer 2": "wax"}
    whole = "{Question}\nA. {Correct Answer}\nB. {Incorrect Answer 1}\nC. {Incorrect Answer 2}"
    with pytest.raises(tr.InputError, match="shuffle") as caught:
        seen([row])
    assert repr(whole) in str(caught.value)
    assert seen([row], prompt_format=whole) == [rendered(f"{Q}\nA. zinc\nB. neon\nC. wax")]


def test_choices_with_their_scores_are_refused_without_a_format_that_would_show_them():
    with pytest.raises(tr.InputError, match=r"transform=, or give --prompt-column 'input'$"):
        seen([{"input": Q, "target_scores": {"zinc": 1, "neon": 0}}])


def test_a_system_message_of_one_word_gets_a_warning(caplog):
    assert "cardiac" in seen([{"question": Q, "system": "cardiac"}])[0]
    assert "'system' is taken for the system message" in caplog.text


def test_files_that_are_read_together_may_differ_in_layout(tmp_path, caplog):
    rows = [{"question": Q}, {"problem": "Factor 91."}, {"instruction": "Sort.", "input": "b a"}]
    for at, row in enumerate(rows):
        (tmp_path / f"{at}.jsonl").write_text(json.dumps(row))
    assert seen(tmp_path) == [rendered(text) for text in (Q, "Factor 91.", "Sort.\n\nb a")]
    assert "no 'question' take their prompt from 'problem'" in caplog.text
    with pytest.raises(tr.InputError, match=r"index 1, column 'instruction'.*only 'input'"):
        seen([rows[2], {"input": "b a"}])


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("prompt,points\nA river?,2\nTotal,2\n", ["A river?"]),
        ("id,prompt,points\n1,A river?,2\nGrand total:,,=SUM(C2)\n", ["A river?"]),
        ("prompt,answer\nTotal,Summe\n", ["Total"]),
        ("kind,prompt,answer\nsum,2+3,5\n", ["2+3"]),
    ],
)
def test_a_spreadsheets_total_is_left_out(tmp_path, caplog, content, prompts):
    (tmp_path / "p.csv").write_text(content)
    assert [row["prompt"] for row in tr.read_prompts(tmp_path / "p.csv")] == prompts
    assert ("line 3 is a spreadsheet's total" in caplog.text) == (content.count("\n") == 3)


def test_a_prompt_with_commas_is_not_taken_for_a_header(tmp_path):
    def read(*lines):
        (tmp_path / "p.txt").write_text("\n".join(lines))
        return list(tr.read_prompts(tmp_path / "p.txt"))

    lines = ["Define: answer, question, riddle", "Sort: plum, fig, pear"]
    assert read(*lines) == [{"prompt": line} for line in lines]
    assert read("Define: answer,question,riddle") == [{"prompt": "Define: answer,question,riddle"}]
    assert read("question, right answer", "Why?, So") == [{"question": "Why?", "right answer": "So"}]
    with pytest.raises(tr.InputError, match="--layout csv or text"):
        read("Define answer, question, riddle", lines[1])


def test_a_fingerprint_changes_only_where_other_columns_reach_the_model():
    def fingerprint(**cells):
        return tr.read_prompts([{"question": Q, **cells}]).fingerprint

    assert fingerprint() == fingerprint(tools=[], system="", context="Not shown.", choices=None)
    others = [
        {},
        {"choices": CHOICES},
        {"choices": CHOICES[:2]},
        {"tools": [TOOL]},
        {"system": "a"},
        {"system": "b"},
    ]
    assert len({fingerprint(**cells) for cells in others}) == len(others)


def test_a_prompt_in_granites_template_is_not_wrapped_in_another():
    text = "<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    with pytest.raises(tr.InputError, match="another model's chat template"):
        seen([{"prompt": text}])
