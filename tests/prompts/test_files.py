"""Layouts, and the ways that people save them. Nothing here needs a tokenizer or torch."""

import csv
import gzip
import io
import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tailrace as tr
from tailrace.prompts import text

QUESTIONS = ["What is 2, plus 2?", 'Say "café"; twice\u2028or so', "数学\tand\nmore", "[1, 2] or {3}?"]
ROWS = [{"question": question, "answer": f"00{row}"} for row, question in enumerate(QUESTIONS)]
CHAT = [{"role": "system", "content": "It's\nbrief"}, {"role": "user", "content": "hi"}]


def delimited(rows, delimiter=",", **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tr.read_prompts(tmp_path / name, **options)

    return read


@pytest.fixture
def shown(tmp_path, capsys):
    """The prompts, as the command gives them."""
    from tailrace.cli.prompts import prompts

    def shown(path):
        prompts([str(path)], as_json=True)
        return json.loads(capsys.readouterr().out)["first"]

    return shown


LINES = [question for question in QUESTIONS if "\n" not in question]
TEXTS = {
    "p.jsonl": jsonl(ROWS),
    "blank.jsonl": "\n  \n".join(map(json.dumps, ROWS)),
    "joined.jsonl": jsonl(ROWS[:2]) + "\ufeff" + jsonl(ROWS[2:]),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": jsonl(ROWS),
    "p.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "json.txt": jsonl(ROWS),
    "no-suffix": jsonl(ROWS),
    "p.csv": delimited(ROWS),
    "P.CSV": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + delimited(ROWS, ";") + ";\n;\n",
    "title.csv": "Questions for March,\n,\n" + delimited(ROWS),
    "joined.csv": delimited(ROWS[:2]) + "\n\ufeff" + delimited(ROWS[2:]),
    "spaced.csv": delimited(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "p.tsv": delimited(ROWS, "\t"),
    "spreadsheet.txt": "March\n" + delimited(ROWS, "\t"),
    "p.txt": "\n \n".join(LINES) + " \n",
    "strings.txt": json.dumps(LINES),
    "header.txt": "\n".join(["Prompt", *LINES]),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked": lambda text: text.encode("utf-16-be"),
    "mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_every_layout_reads_the_same_however_it_was_saved(read, name, saving):
    expected = (
        [{"prompt": line} for line in LINES] if name in ("p.txt", "header.txt", "strings.txt") else ROWS
    )
    assert list(read(name + ".gz" * (saving == "gzip"), SAVINGS[saving](TEXTS[name]))) == expected


def test_an_array_on_one_line_may_be_longer_than_a_row(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW", 100)
    assert list(read("p.json", json.dumps(ROWS * 5))) == ROWS * 5


def test_json_values_may_share_lines_or_be_prompts_themselves(read):
    assert list(read("p.jsonl", jsonl(ROWS[:1]) + "".join(map(json.dumps, ROWS[1:])))) == ROWS
    for content in (jsonl([CHAT, [3], "a"]), json.dumps([CHAT, [3], "a"], indent=1)):
        assert [row["prompt"] for row in read("p.json", content)] == [CHAT, [3], "a"]
    assert list(read("p.json", json.dumps(CHAT, indent=1))) == [{"prompt": CHAT}]


VERL = {"data_source": "math", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}}
FRAMEWORKS = [
    (VERL | {"extra_info": {"index": "a"}, "images": []}, CHAT),
    ({"messages": [*CHAT, {"role": "assistant", "content": "4"}], "ground_truth": "4", "dataset": "x"}, CHAT),
    ({"prompt": "hi", "solution": "4", "image": "python:3.12"}, "hi"),
    ({"Question ": "hi", "answer": "4"}, "hi"),
    ({"input": "hi", "output": "4"}, "hi"),
    ({"prompt_ids": [5, 6], "label": 4}, [5, 6]),
    ({"prompt": json.dumps(CHAT)}, CHAT),
    ({"prompt": [{"role": "User", "content": [{"type": "text", "text": "hi"}], "name": None}]}, CHAT[1:]),
]


@pytest.mark.parametrize(("row", "prompt"), FRAMEWORKS)
def test_the_layouts_of_other_frameworks(tmp_path, shown, row, prompt):
    pq.write_table(pa.Table.from_pylist([row] * 2), tmp_path / "p.parquet")
    (tmp_path / "p.jsonl").write_text(jsonl([row] * 2))
    frame = pd.read_parquet(tmp_path / "p.parquet")
    frame.to_csv(tmp_path / "numpy.csv")
    pd.DataFrame([row] * 2).to_csv(tmp_path / "python.csv")
    for source in (tmp_path / "p.parquet", tmp_path / "p.jsonl", [row] * 2):
        assert list(tr.read_prompts(source)) == [row] * 2
    assert len(list(tr.read_prompts(frame.to_dict("records")))) == 2
    for path in tmp_path.iterdir():
        if path.name != "numpy.csv" or prompt != CHAT[1:]:  # numpy prints a nested array as a call
            assert shown(path) == [prompt] * 2, path.name


def test_a_dataset():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    assert list(tr.read_prompts(dataset.select([2, 0]).with_format("numpy"))) == [ROWS[2], ROWS[0]]
    assert tr.read_prompts(dataset).fingerprint == tr.read_prompts(ROWS).fingerprint
    with pytest.raises(tr.InputError, match=r"\['train'\]: choose one"):
        tr.read_prompts(datasets.DatasetDict(train=dataset))
    with pytest.raises(tr.InputError, match="streaming"):
        tr.read_prompts(dataset.to_iterable_dataset())


def test_a_folder_or_a_glob_is_its_files_in_order(tmp_path):
    for part in (10, 2, 1):
        pq.write_table(
            pa.table({"prompt": [f"p{part}"], f"x{part % 2}": [part]}), tmp_path / f"train-{part}.pq"
        )
    pq.write_table(pa.table({"prompt": pa.array([], pa.string())}), tmp_path / "train-3.pq")
    for name in ("._train-1.pq", "dataset_info.json", "README.md"):
        (tmp_path / name).write_text("{}")
    cells = [("p1", 1, None), ("p2", None, 2), ("p10", None, 10)]
    for source in (tmp_path, f"{tmp_path}/train-*", [tmp_path / f"train-{part}.pq" for part in (1, 2, 10)]):
        assert [tuple(row.values()) for row in tr.read_prompts(source)] == cells
    pq.write_table(pa.table({"prompt": ["a", ""]}), tmp_path / "test.pq")
    with pytest.raises(tr.InputError, match=r"both test\.pq and train-1\.pq.*glob"):
        tr.read_prompts(tmp_path)
    with pytest.raises(tr.InputError, match=r"test\.pq, row 2, column 'prompt': the prompt is empty"):
        list(tr.read_prompts([tmp_path / "train-1.pq", tmp_path / "test.pq"]))
    with pytest.raises(tr.InputError, match="no file matches"):
        tr.read_prompts(tmp_path / "*.csv")


def test_parquet_rows_in_any_order_from_any_thread_or_process(tmp_path):
    rows = [{"prompt": f"{row} " * 40, "kind": "ab"[row % 2], "at": {"row": row}} for row in range(6000)]
    pd.DataFrame(rows).astype({"kind": "category"}).to_parquet(tmp_path / "p.parquet", row_group_size=2500)
    prompts, order = tr.read_prompts(tmp_path / "p.parquet"), random.Random(0).sample(range(6000), 300)
    assert prompts[0] == rows[0]
    if not (child := os.fork()):
        try:
            os._exit(prompts[-1] != rows[-1])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(prompts.__getitem__, order)) == [rows[row] for row in order]
    assert list(prompts[5990::4][::-1]) == rows[5990::4][::-1]


def test_a_file_that_is_rewritten_is_never_mixed_with_the_old(tmp_path, read):
    prompts = read("p.jsonl", jsonl(ROWS))
    read("p.jsonl", jsonl(ROWS[::-1]))
    assert list(prompts) == ROWS
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "p.parquet")
    prompts = tr.read_prompts(tmp_path / "p.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS * 2), tmp_path / "p.parquet")
    for use in (lambda: prompts[0], lambda: prompts[1], lambda: prompts.fingerprint):
        with pytest.raises(tr.InputError, match="has changed"):
            use()


@pytest.mark.parametrize(("name", "write"), [("p.jsonl", jsonl), ("p.csv", delimited)])
def test_a_text_file_is_not_held_in_memory(tmp_path, name, write):
    size = (tmp_path / name).write_text(write([{"prompt": "a" * 10_000}] * 1000))
    tracemalloc.start()
    try:
        assert len(tr.read_prompts(tmp_path / name)) == 1000
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


def test_cells_may_be_missing_or_differ_in_type(read):
    rows = [
        {"prompt": "a", "x": 2**70},
        {"prompt": CHAT, "x": [None, {}], "prompt_ids": None},
        {"prompt": "b"},
    ]
    prompts = read("p.jsonl", jsonl(rows), prompt_column="Prompt")
    assert [row["x"] for row in prompts] == [2**70, [None, {}], None]
    assert list(prompts[2:]) == [{"prompt": "b", "x": None, "prompt_prompt_ids": None}]


@pytest.mark.parametrize(
    ("name", "content", "message", "options"),
    [
        ("p.jsonl", '{"text": "a"}', r"\['text'\] with --prompt-column", {"prompt_column": "text"}),
        ("p.csv", "text,kind\na,question\n", "text,kind.*--prompt-column", {"prompt_column": "text"}),
        ("p.csv", "Input,\nquestion,x\na,1\n", "line 2.*cells|second header", {"prompt_column": "question"}),
        ("p.csv", "prompt,Prompt\na,b\n", "any of.*--prompt-column", {"prompt_column": "prompt"}),
        ("p.csv", "a\n", "no header.*--layout text", {"layout": "text"}),
        ("p.dat", "a\n", "--layout", {"layout": "text"}),
        ("p.csv", b"prompt,x\na,caf\xe9", "line 2: not UTF-8.*--encoding", {"encoding": "cp1252"}),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, name, content, message, options):
    with pytest.raises(tr.InputError, match=f"{name}.*({message})"):
        read(name, content)
    prompts = read(name, content, **options)
    assert [row[prompts.prompt_column] for row in prompts] == ["a"]


def chat(content):
    return json.dumps({"prompt": [{"role": "user", "content": content}]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "", "holds no prompts"),
        ("p.csv", "prompt,answer\n", "holds no prompts"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        ("p.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 1: not JSON"),
        ("p.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: not JSON.*end of the file"),
        ("p.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: not JSON: more follows"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"x": 1}', "row 2, line 3, column 'prompt': the prompt is empty"),
        ("p.jsonl", '{"prompt": 3}', "must be text"),
        ("p.jsonl", '{"prompt": [{"role": "user"}]}', "needs `role` and `content`"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("p.jsonl", '{"prompt": "a", "\\ud83d": 1}', "column's name"),
        ("p.jsonl", json.dumps({"prompt": json.dumps(CHAT)[:-9]}), "looks like chat messages"),
        ("p.jsonl", '{"prompt": "a", "x": ' + "[" * 60 + "]" * 60 + "}", "line 1.*nested"),
        ("p.jsonl", '{"prompt": ' + "[" * 100_000, "line 1.*nested"),
        ("p.jsonl", '{"prompt": "<image>", "images": [{"path": "a"}]}', "images.*no engine"),
        ("p.csv", "prompt,image\nwhat?,cat.PNG", "images.*no engine"),
        ("p.jsonl", chat([{"type": "image_url", "image_url": {"url": "a"}}]), "images.*no engine"),
        ("p.csv", "prompt,x\none, two,3\n", "line 2: 3 cells under a header of 2"),
        ("p.csv", "prompt,x\none\ntwo,3\n", "line 2: 1 cells"),
        ("p.csv", 'prompt,x\na,1\n"b,2\nc,3\n', "line 3: a quoted cell is broken"),
        ("p.csv", "prompt,x,x\na,1,2\n", "two columns are named 'x'"),
        ("p.csv", "prompt_ids\n1.5\n", "whole numbers"),
        ("p.jsonl.gz", gzip.compress(jsonl(ROWS).encode(), mtime=0)[:-9], "ended before"),
        ("p.jsonl", "PAR1 cut short", "not a whole Parquet file"),
        ("p.xlsx", "PK\3\4", "not text"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_a_broken_file_names_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(tr.InputError, match=f"{name}.*{message}"):
        list(read(name, content))


@pytest.mark.parametrize(("name", "write"), [("p.jsonl", jsonl), ("p.csv", delimited)])
def test_the_limit_on_a_row(read, monkeypatch, name, write):
    rows = [{"prompt": "a", "tests": "b" * 1_000_000}]
    assert list(read(name, write(rows))) == rows
    monkeypatch.setattr(text, "MAX_ROW", 200_000)
    with pytest.raises(tr.InputError, match=r"line \d: the row is over the limit of 200,000"):
        read(name, write(rows))


def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path, read):
    for name, rows in (("a.parquet", ROWS), ("b.parquet", ROWS), ("c.parquet", ROWS[::-1])):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    for one, same, other in (
        [tr.read_prompts(tmp_path / f"{name}.parquet") for name in "abc"],
        [
            read("a.jsonl", jsonl(ROWS)),
            read("b.jsonl", jsonl(ROWS) + "\n"),
            read("c.jsonl", jsonl(ROWS[::-1])),
        ],
        [tr.read_prompts(rows) for rows in (ROWS, list(ROWS), ROWS[::-1])],
    ):
        assert other.fingerprint != one.fingerprint == same.fingerprint != one[1:].fingerprint
