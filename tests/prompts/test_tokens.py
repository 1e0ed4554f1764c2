"""From rows to tokens, and on through a rollout."""

import datetime
import json
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import tailrace as tr

CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
LONG = "start " + "x" * 300 + " end?"


class Engine(tr.engines.Simulated):
    async def start(self, **place):
        return replace(await super().start(**place), context=8)


def rollout():
    return tr.Rollout([Engine(lambda *_: 3)], n=2)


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
def test_a_prompt_has_exactly_one_start_token_and_keeps_its_columns(row, chat, text):
    tokenizer = tiny.tokenizer()
    (read,) = tr.read_prompts([row], tokenizer=tokenizer, chat=chat)
    assert tokenizer.decode(read.pop("prompt_ids")) == text
    assert read == row


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("short", "<s>user:short\nassistant:"),
        (LONG, "<s>user:start " + "x" * 22 + " end?\nassistant:"),
        ([CHAT[0], CHAT[1] | {"content": LONG}], "<s>system:be brief\nuser:start xxxxxx end?\nassistant:"),
        (f"<s>user:{LONG}\nassistant:", "<s>user:start " + "x" * 22 + " end?\nassistant:"),
    ],
)
def test_a_cut_keeps_the_template(prompt, text):
    tokenizer = tiny.tokenizer()
    (row,) = tr.read_prompts([{"prompt": prompt}], tokenizer=tokenizer, max_prompt_tokens=50, too_long="cut")
    assert (tokenizer.decode(row["prompt_ids"]), row["prompt"]) == (text, prompt)


def test_a_long_prompt_is_an_error_unless_skipped():
    rows = [{"prompt": [3] * length} for length in (4, 5, 1)]
    with pytest.raises(tr.InputError, match=r"index 1.*5 tokens.*--too-long skip or cut"):
        list(tr.read_prompts(rows, max_prompt_tokens=4))
    prompts = tr.read_prompts(rows, max_prompt_tokens=4, too_long="skip")
    assert prompts.skipped == []  # none has been read
    assert ([len(row["prompt_ids"]) for row in prompts], prompts.skipped) == ([4, 1], [1])
    with pytest.raises(tr.InputError, match="template alone"):
        tr.read_prompts([{"prompt": LONG}], tokenizer=tiny.tokenizer(), max_prompt_tokens=9, too_long="cut")[
            0
        ]


def test_a_rollout_holds_prompts_to_its_context():
    rows = [{"prompt": [3] * length, "row": row} for row, length in enumerate((4, 8, 7))]
    prompts = tr.read_prompts(rows, too_long="skip")
    with rollout() as source:
        with pytest.raises(tr.InputError, match=r"index 1.*context of 8.*--too-long"):
            source.generate(tr.read_prompts(rows))
        (batch,) = source.stream(prompts, groups=2)
    assert (sorted(batch["row"]), prompts.skipped) == ([0, 0, 2, 2], [1])


def test_the_fingerprint_follows_the_way_that_prompts_become_tokens():
    def fingerprint(change=lambda tokenizer: None, **options):
        change(tokenizer := tiny.tokenizer())
        return tr.read_prompts([{"prompt": "a", "b": "b"}], tokenizer=tokenizer, **options).fingerprint

    ways = [
        fingerprint(),
        fingerprint(chat=False),
        fingerprint(prompt_column="b"),
        fingerprint(max_prompt_tokens=40, too_long="cut"),
        fingerprint(max_prompt_tokens=50, too_long="cut"),
        fingerprint(lambda tokenizer: tokenizer.add_tokens(["why"])),
        fingerprint(lambda tokenizer: setattr(tokenizer, "chat_template", tiny.TEMPLATE + "x")),
    ]
    assert len(set(ways)) == len(ways)
    assert fingerprint(too_long="skip") == ways[0]  # so that a run which met a long prompt can go on


def through_a_run(path):
    """The rows as the score saw them, and as the run folder holds them."""
    seen = []
    with rollout() as source, tr.Run(path.with_name("run")) as run:
        score = lambda group: seen.append(group) or [0, 1]  # noqa: E731
        for batch in source.stream(tr.read_prompts(path), groups=1, shuffle=False, score=score):
            run.add(batch, metrics=source.metrics)
    return seen, [tr.Batch.load(shard) for shard in sorted((run.path / "samples").iterdir())]


def test_parquet_cells_of_every_type_reach_the_score_and_the_output(tmp_path):
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, 10)
    cells = {
        "naive": (moment, pa.timestamp("ns")),
        "zoned": (moment.replace(tzinfo=datetime.UTC), pa.timestamp("ns", "Europe/Paris")),
        "nested": ({"at": [moment]}, pa.struct({"at": pa.list_(pa.timestamp("ns"))})),
        "fine": (np.datetime64(1, "ns"), pa.timestamp("ns")),
        "span": (datetime.timedelta(seconds=1), pa.duration("ns")),
        "day": (moment.date(), pa.date32()),
        "time": (moment.time(), pa.time64("ns")),
        "price": (Decimal("1.50"), pa.decimal128(5, 2)),
        "raw": (b"\xff\0", pa.binary()),
        "large": (2**64 - 1, pa.uint64()),
        "half": (np.float16(0.5), pa.float16()),
        "pairs": ([("a", 1)], pa.map_(pa.string(), pa.int8())),
    }
    columns = {name: pa.array([cell, None], kind) for name, (cell, kind) in cells.items()}
    pq.write_table(pa.table({"prompt": [[3], [4]], **columns}), tmp_path / "p.parquet")
    for first, second in through_a_run(tmp_path / "p.parquet"):
        for name, (cell, _) in cells.items():
            assert (first[name][0], second[name][0]) == (cell, None), name


def test_json_cells_of_every_kind_reach_the_score_and_the_output(tmp_path):
    cells = ["text", "\ud83d", {"\ud83d": 1}, 2**70, float("inf"), {"$int": "a"}, [1, "a"], 1, 1.5, None]
    rows = [{"prompt": [3], "x": cell, "group": "theirs"} for cell in cells]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    for batches in through_a_run(tmp_path / "p.json"):
        assert [repr(batch["x"][0]) for batch in batches] == list(map(repr, cells))
        assert {batch["prompt_group"][0] for batch in batches} == {"theirs"}


def test_any_number_of_prompts_may_be_skipped():
    rows = [{"prompt": [3] * (8 if row % 400 else 1), "row": row} for row in range(1000)]
    prompts = tr.read_prompts(rows, too_long="skip")
    with rollout() as source:
        assert list(source.generate(prompts)["row"][::2]) == [0, 400, 800]
        assert [batch["row"][0] for batch in source.stream(prompts, groups=1, shuffle=False)] == [0, 400, 800]
        assert (source.metrics["prompts/filtered"], source.failures) == (997, {})
        with pytest.raises(tr.RolloutError, match="skipped"):
            next(source.stream(prompts[1:400], groups=1, epochs=None))
