import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import tailrace as tr

CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.parquet"])
@pytest.mark.parametrize(
    ("row", "chat", "text"),
    [
        ({"question": "hi"}, True, "<s>user:hi\nassistant:"),
        ({"prompt": "hi"}, False, "<s>hi"),
        ({"prompt": "<s>user:hi"}, True, "<s>user:hi"),
        ({"prompt": CHAT}, True, "<s>system:be brief\nuser:hi\nassistant:"),
        ({"messages": [CHAT[1], {"role": "assistant", "content": "4"}]}, True, "<s>user:hi\nassistant:"),
        ({"prompt": [3, 4]}, True, "ab"),
    ],
)
def test_a_prompt_has_exactly_one_start_token_and_keeps_its_columns(tmp_path, name, row, chat, text):
    tokenizer = tiny.tokenizer()
    row = {**row, "truth": {"style": "rule\u2028"}}
    (read,) = tr.read_prompts(write(tmp_path / name, [row]), tokenizer=tokenizer, chat=chat)
    assert tokenizer.decode(read.pop("prompt_ids")) == text
    assert read == row


def test_slices_and_missing_cells(tmp_path):
    prompts = tr.read_prompts(write(tmp_path / "p.jsonl", [{"prompt": "a", "x": 1}, {"prompt": "b"}]))
    assert list(prompts[1:]) == [{"prompt": "b", "x": None}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: not UTF-8"),
        (b"[1]", "line 1: expected a JSON object"),
        (b'{"text": "a"}', r"\['text'\] with --prompt-column"),
        (b'{"prompt": "a"}\n{"x": 1}', "line 2, column 'prompt': the prompt is empty"),
        (b'{"prompt": 3}', "must be text"),
        (b'{"prompt": [{"role": "user"}]}', "needs `role` and `content`"),
        (b"PAR1 cut short", "not a whole Parquet file"),
    ],
)
def test_a_broken_file_names_the_place_and_the_cause(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(tr.InputError, match=message):
        list(tr.read_prompts(tmp_path / "p.jsonl"))
