"""Run folders and reports of an agent's batches."""

import pandas as pd
import pytest
import tiny
import torch
from runs.test_report import words

import tailrace as tr
from tailrace.runs import Run, RunReader
from tailrace.runs.report import write_report

METRICS = {"turns/mean": 2.5, "turns/max": 3, "tool_seconds/mean": 0.25, "tool_seconds/max": 0.75}


class Letters:
    """A tokenizer for any text."""

    def decode(self, ids, **_):
        return "".join(map(chr, ids))


def episodes(*rows, encode=lambda text: list(map(ord, text)), **more):
    """Each row is its sample, its chain, its input, and then what the model and a tool wrote in turn."""
    parts = [[encode(text) for text in row[3:]] for row in rows]
    masks = [[index % 2 == 0 for index, part in enumerate(row) for _ in part] for row in parts]
    columns = {
        "group": torch.zeros(len(rows), dtype=torch.int64),
        "sample": torch.tensor([row[0] for row in rows]),
        "prompt_ids": tr.Ragged.from_list([encode(row[2]) for row in rows]),
        "response_ids": tr.Ragged.from_list([[token for part in row for token in part] for row in parts]),
        "response_mask": tr.Ragged.from_list(masks),
        "versions": tr.Ragged.from_list([[mark - 1 for mark in mask] for mask in masks]),
        "finish_reason": ["stop"] * len(rows),
        "chain": torch.tensor([row[1] for row in rows]),
        "turns": torch.tensor([(len(row) + 1) // 2 for row in parts]),
    }
    return tr.Batch(columns | more, ids=[f"s0-{row[0]}" + f".{row[1]}" * bool(row[1]) for row in rows])


def report(folder, batch, tokenizer):
    with Run(folder) as run:
        run.add(batch, metrics=METRICS, tokenizer=tokenizer)
    return write_report(folder)


TWO = (0, 0, "ask", "call", "result", "so"), (0, 1, "recap", "end"), (1, 0, "ask", "no")


def test_a_shard_holds_the_text_of_each_segment(tmp_path):
    tokenizer = tiny.tokenizer()
    batch = episodes(
        (0, 0, "<s>q", "a</s>", "\nt:5", "5</s>"),
        (1, 0, "<s>q"),
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False),
        segments=["a prompt's"] * 2,
    )
    report(tmp_path, batch, tokenizer)
    stored = pd.read_parquet(tmp_path / "samples")
    assert [[(one["text"], one["trained"]) for one in row] for row in stored["segments"]] == [
        [("<s>q", False), ("a</s>", True), ("\nt:5", False), ("5</s>", True)],
        [("<s>q", False)],
    ]
    assert stored["prompt_segments"].tolist() == ["a prompt's"] * 2
    assert (
        tr.Batch.load(tmp_path / "samples/000000.parquet")
        .select(*batch.columns[:-1])
        .equals(batch.drop("segments"))
    )


def test_an_episode_counts_once_and_reads_as_a_conversation(tmp_path):
    page = report(tmp_path, episodes(*TWO), Letters())
    assert "Episodes 2 in 1 group, 2 turns each" in words(page, "figures")
    assert "Tokens 11 " in words(page, "engines")
    assert "stop 2 100.0%" in words(page, "finishes")
    assert "max 9" in words(page, "samples")
    assert (
        "input ask group 0 sample 0 9 tokens 3 turns trained call masked result trained so "
        "chain 1 recap trained end sample 1 2 tokens 1 turn trained no"
    ) in words(page, "groups")
    assert words(page, "batches").endswith("tool seconds most tool seconds 0 2.5 3 0.25 0.75")


def test_what_the_trainer_masked_was_still_written(tmp_path):
    batch = episodes((0, 0, "ask", "call"))
    batch = batch.with_columns(response_mask=tr.Ragged.from_list([[False] * 4]))
    assert "4 tokens 1 turn masked call" in words(report(tmp_path, batch, Letters()))


def test_without_a_tokenizer_the_counts_hold_and_the_page_says_what_is_missing(tmp_path):
    shown = words(report(tmp_path, episodes(*TWO), None))
    assert "Episodes 2 in 1 group" in shown and "pass tokenizer= to Run.add" in shown


@pytest.mark.parametrize("columns", [{"turns": [["hi"], ["ho"]]}, {"turns": [1, 2], "chain": ["a", "b"]}])
def test_a_prompts_columns_make_no_episodes(tmp_path, rows, columns):
    shown = words(report(tmp_path, rows(0, **columns), Letters()))
    assert "Samples 2 in 1 group" in shown
    assert "segments" not in RunReader(tmp_path).shard(0).column_names


def test_a_folder_may_hold_batches_with_and_without_an_agent(tmp_path, rows):
    report(tmp_path, rows(5), Letters())
    shown = words(report(tmp_path, episodes(*TWO), Letters()))
    assert "Episodes 4 in 2 groups" in shown and "trained call" in shown


def test_a_long_episode_loses_its_middle(tmp_path):
    page = report(tmp_path, episodes((0, 0, "ask", *["x" * 2000] * 200, "the answer")), Letters())
    assert page.stat().st_size < 50_000
    assert "178 parts left out" in words(page) and "trained the answer" in words(page)
