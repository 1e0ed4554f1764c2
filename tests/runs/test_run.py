import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

from tailrace.batch import Batch, Ragged
from tailrace.errors import FormatError, InputError
from tailrace.runs import Run, RunReader

STORED = Path(__file__).parent / "stored" / "v1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_was_added_is_read_back(tmp_path, rows):
    metrics = {"time": 2, "loss": math.nan, "low": -math.inf, "reward": torch.tensor(0.5), "n": np.int64(3)}
    with Run(tmp_path, settings={"stop": ("a", "b")}) as run:
        assert run.state is None
        run.add(
            rows(0), metrics=metrics, loads=[(0.5, 1, 2)], failures={4: "bad \ud800"}, state={"at": 2**70}
        )
        run.add(rows(1).take([]), metrics={})
        run.add(rows(2), metrics={})
        assert run.state == {"at": 2**70}
    reader = RunReader(tmp_path)
    first, empty, last = reader.entries()
    assert reader.settings == {"stop": ["a", "b"]}
    assert str(first.metrics) == str({"time": 2.0, "loss": math.nan, "low": -math.inf, "reward": 0.5, "n": 3})
    assert (first.loads, first.failures) == ([(0.5, 1, 2)], {4: "bad \\ud800"})
    assert (first.rows, empty.rows, last.rows) == (2, 0, 2)
    assert [shard.to_pydict() for shard in reader.shards(["group", "unknown"])] == [
        {"group": [0, 0]},
        {"group": [2, 2]},
    ]
    assert Batch.load(tmp_path / "samples" / "000002.parquet").equals(rows(2))
    for line in (tmp_path / "journal.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    with Run(tmp_path, settings={"stop": ("a", "b")}) as run:
        assert (run.batches, run.state) == (3, {"at": 2**70})


def test_responses_are_decoded_and_a_prompts_own_columns_move_aside(tmp_path):
    tokenizer = tiny.tokenizer()
    ids = torch.tensor(tokenizer.encode("a b", add_special_tokens=False))
    batch = Batch({"response_ids": Ragged.from_list([ids]), "id": [9], "response": ["theirs"]}, ids=["x"])
    with Run(tmp_path) as run:
        run.add(batch, metrics={}, tokenizer=tokenizer)
    row = pd.read_parquet(tmp_path / "samples").iloc[0]
    assert list(row[["id", "prompt_id", "prompt_response"]]) == ["x", 9, "theirs"]
    assert row["response"] == tokenizer.decode(ids) != ""


def test_sittings_are_laid_end_to_end(tmp_path, rows):
    for times in ([4, 10], [12, 3]):  # the clock starts again on opening, and with a new Rollout
        with Run(tmp_path) as run:
            for time in times:
                run.add(rows(0), metrics={"time": time}, loads=[(time - 1, 0, 1)])
    entries = list(RunReader(tmp_path).entries())
    assert [entry.end for entry in entries] == [entry.metrics["time"] for entry in entries] == [4, 10, 22, 25]
    assert [entry.loads[0][0] for entry in entries] == [3, 9, 21, 24]
    assert [entry.sitting for entry in entries] == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metrics": {"note": "x"}}, "'note' to 'x'"),
        ({"metrics": {"loss": torch.ones(2)}}, "'loss'"),
        ({"metrics": {"time": math.nan}}, "'time'"),
        ({"metrics": None}, "metrics must be a dict"),
        ({"loads": [(1.0, 0)]}, r"\(1.0, 0\)"),
        ({"loads": [(1.0, -1, 0)]}, "loads must be"),
        ({"failures": ["x"]}, "failures must"),
        ({"state": {"a": {1: 2}}}, "the key 1"),
        ({"state": {"a": torch.ones(1)}}, "state must be plain JSON"),
        ({"state": "\ud800"}, "Unicode"),
        ({"batch": {"a": [1]}}, "must be a Batch"),
        ({"batch": Batch({"odd": [object()]})}, "column 'odd'"),
        ({"batch": Batch({"a": [1]}), "tokenizer": object()}, "response_ids"),
    ],
)
def test_a_bad_add_changes_nothing(tmp_path, rows, given, message):
    with Run(tmp_path) as run:
        run.add(rows(0), metrics={})
        before = contents(tmp_path)
        with pytest.raises(InputError, match=message):
            run.add(**{"batch": rows(1), "metrics": {}, **given})
        assert contents(tmp_path) == before
        run.add(rows(1), metrics={})
    with pytest.raises(InputError, match="closed"):
        run.add(rows(2), metrics={})
    assert len(pd.read_parquet(tmp_path / "samples")) == 4


def test_other_settings_are_refused_once_there_is_a_batch(tmp_path, rows):
    Run(tmp_path, settings={"model": "typo"}).close()
    with Run(tmp_path, settings={"model": "a", "n": 8, "seed": 0}) as run:
        run.add(rows(0), metrics={})
    before = contents(tmp_path)
    with pytest.raises(InputError) as error:
        Run(tmp_path, settings={"model": "b", "n": 8, "top_k": None})
    assert str(error.value).endswith(
        "model is 'a' there and 'b' here; seed is 0 there and unset here; top_k is unset there and None here"
    )
    assert contents(tmp_path) == before
    Run(tmp_path, settings={"seed": 0, "n": 8, "model": "a"}).close()


def replace(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: replace(run / "run.json", '"version": 1', '"version": 2'), "newer release"),
        (lambda run: (run / "run.json").write_text('{"version": 1}'), "tailrace did not write"),
        (lambda run: (run / "run.json").write_text("{"), "not JSON"),
        (lambda run: (run / "run.json").unlink(), "not empty, and not a run folder"),
        (lambda run: (run / "journal.jsonl").unlink(), "no journal.jsonl"),
        (lambda run: (run / "journal.jsonl").write_text(""), "no entry for samples/000000"),
        (lambda run: replace(run / "journal.jsonl", '"rows"', "rows"), "line 1"),
        (lambda run: replace(run / "journal.jsonl", '"number":1', '"number":0'), "line 2 holds batch 0"),
        (lambda run: (run / "samples" / "000000.parquet").unlink(), "000000.parquet is missing"),
    ],
)
def test_a_folder_that_cannot_be_continued_is_left_alone(tmp_path, rows, damage, message):
    with Run(tmp_path) as run:
        run.add(rows(0), metrics={})
        run.add(rows(1), metrics={})
    damage(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        Run(tmp_path)
    assert contents(tmp_path) == before


def test_somebody_elses_folder_or_file_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        Run(tmp_path)
    with pytest.raises(InputError, match="cannot write"):
        Run(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="not a run folder"):
        RunReader(tmp_path)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_a_damaged_shard_is_named(tmp_path, rows):
    with Run(tmp_path) as run:
        run.add(rows(0), metrics={})
        (tmp_path / "samples" / "000000.parquet").write_bytes(b"PAR1")
        for attempt in (lambda: list(RunReader(tmp_path).shards()), lambda: run.add(rows(1), metrics={})):
            with pytest.raises(FormatError, match=r"000000\.parquet"):
                attempt()


def test_one_writer_at_a_time_until_it_is_killed(tmp_path):
    script = """
import sys
from tailrace.runs import Run
run = Run(sys.argv[1])
print(sorted({"torch", "pyarrow"} & sys.modules.keys()), flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == "[]\n"
        with pytest.raises(InputError, match="another process"):
            Run(tmp_path, settings={"other": 1})
        assert RunReader(tmp_path).settings == {}
        writer.kill()
    Run(tmp_path).close()


def test_a_folder_of_version_1_is_read_and_continued(tmp_path, rows):
    folder = shutil.copytree(STORED, tmp_path / "run")
    with Run(folder, settings={"model": "tiny", "n": 2}) as run:
        assert run.state == {"next": 2}
        run.add(rows(2, answer=[5, 5]), metrics={"time": 1.0})
    entries = list(RunReader(folder).entries())
    assert [(entry.rows, entry.end) for entry in entries] == [(2, 1.5), (0, 2.0), (2, 3.0), (2, 4.0)]
    assert entries[0].loads == [(0.0, 0, 2), (1.5, 0, 0)]
    assert math.isnan(entries[0].metrics["loss"])
    assert entries[1].failures == {9: "too long"}
    table = pd.read_parquet(folder / "samples")
    assert list(table["response"][:4]) == ["abc", "a"] * 2
    assert list(map(json.loads, table["answer"])) == [None, None, "4", "4", 5, 5]
