import json
import math
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Scripted

import tailrace as tr
from tailrace.runs import Run, RunReader
from tailrace.runs.report import timeline, write_comparison, write_report
from tailrace.runs.report.history import History


def words(page, element=None):
    """The text of a page, or of its element with this id."""
    html = page.read_text().partition("</style>")[2].rpartition("<script>")[0]
    if element:
        start = re.search(f'<(\\w+)[^<>]* id="{element}"', html)
        html, depth = html[start.start() :], 0
        for tag in re.finditer(f"<(/?){start[1]}\\b[^>]*>", html):
            if not (depth := depth + (-1 if tag[1] else 1)):
                html = html[: tag.end()]
                break
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def history_of(folder):
    history = History()
    for entry in RunReader(folder).entries():
        history.add(entry, groups=1)
    return history


changes = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6)


@settings(max_examples=40)
@given(st.lists(changes, min_size=1, max_size=3), st.integers(0, 9))
def test_loads_agree_with_a_count_of_each_second(tmp_path_factory, sittings, start):
    folder, running = tmp_path_factory.mktemp("run"), np.zeros((3, 10 * len(sittings)))
    for number, loads in enumerate(sittings):
        loads.sort(key=lambda load: load[0])
        with Run(folder) as run:
            for end, part in (
                (5, [one for one in loads if one[0] < 5]),
                (10, [one for one in loads if one[0] >= 5]),
            ):
                run.add(
                    tr.Batch(), metrics={"time": end, **{f"idle_share/{i}": 0 for i in range(3)}}, loads=part
                )
        for time, engine, count in loads:
            running[engine, 10 * number + time : 10 * number + 10] = count
    found = timeline.measure(RunReader(folder), history_of(folder), start, 10 * len(sittings))
    fine = running[:, start:].repeat(timeline.COLUMNS, axis=1).reshape(3, timeline.COLUMNS, -1)
    assert np.allclose(found.running, fine.mean(axis=2))
    assert np.allclose(found.idle, (fine == 0).mean(axis=2))
    assert np.allclose(found.all_idle, (fine == 0).all(axis=0).mean(axis=1))


def test_a_stream_with_evaluations_between_its_batches(tmp_path):
    prompts = [{"prompt_ids": [row + 1], "question": f"Question {row}?"} for row in range(12)]
    with Run(tmp_path) as run, tr.Rollout([Scripted(), Scripted()], n=2) as rollout:

        def record(batch):
            metrics = {**rollout.metrics, "loss": math.nan if run.batches else 1.0}
            run.add(batch, metrics=metrics, loads=rollout.loads, failures=rollout.failures)

        record(rollout.generate(prompts[:1]))
        keep = lambda group: group["prompt_ids"][0][0] > 3  # noqa: E731
        for batch in rollout.stream(prompts, groups=3, keep=keep, shuffle=False):
            record(batch)
            record(rollout.generate([*prompts[:2], {"prompt_ids": []}], on_error="skip"))
    page = write_report(tmp_path)
    assert re.match(r"Prompts delivered 16 \S+ filtered 3 \S+ failed 3 ", words(page, "prompts"))
    assert "Samples 32 in 16 groups" in words(page, "figures")
    assert "MFU unknown" in words(page, "engines")
    assert words(page, "failures").count("is empty") == 3
    assert "not finite in 6 batches" in words(page, "metrics")
    assert "Question 0?" in words(page, "groups")
    assert "imulated" not in words(page)


def test_the_idle_share_is_that_of_the_lanes_where_a_batch_has_loads_alone(tmp_path):
    with Run(tmp_path) as run:
        run.add(tr.Batch(), metrics={"time": 6}, loads=[(0, 0, 1), (6, 0, 0)])
        run.add(tr.Batch(), metrics={"time": 10, "seconds": 4, "idle_share": 0.5}, loads=[(8, 0, 1)])
    assert "Idle 20.0%" in words(write_report(tmp_path), "engines")


def test_a_run_without_rewards_has_its_lengths_and_engines(tmp_path, rows):
    with Run(tmp_path) as run:
        for group in range(20):
            metrics = {"time": 2 * group + 2, "seconds": 2, "idle_share": group % 2 / 2, "mfu": 0.1}
            run.add(rows(group, [5] * 9 + [105 if 8 <= group < 12 else 5]), metrics=metrics)
    page = write_report(tmp_path)
    for figure in ("Tokens per second 35 ", "Idle 25.0%", "Time 40 s", "Tokens 1,400", "MFU 10.0%"):
        assert figure in words(page, "engines")
    assert "p50 5, p90 5, p99 105, max 105" in words(page, "samples")
    assert "holds 35.7%" in words(page, "samples")  # 4 of 105 and 16 of 5
    assert "No loads were recorded" in words(page, "load")
    assert "These samples have no rewards" in words(page, "figures")
    assert words(page, "groups").count("sample 9 105 tokens") == 4
    assert words(page, "groups").count("8 of 10 samples, the longest among them") == 20


def test_a_folder_of_version_1_has_a_report(tmp_path):
    page = write_report(Path(__file__).parent / "stored" / "v1", tmp_path / "page.html")
    assert "Samples 4 in 2 groups" in words(page, "figures")
    assert "1 9 too long" in words(page, "failures")


def test_a_steps_time_is_split_by_what_the_engines_did(tmp_path):
    with Run(tmp_path) as run:
        for start in (0, 10):
            loads = [(start, 0, 1), (start, 1, 1), (start + 2, 0, 0), (start + 6, 1, 0)]
            metrics = {"time": start + 10, "weights/idle_seconds": 1, "score/seconds": 0.25}
            run.add(tr.Batch(), metrics=metrics, loads=loads)
    assert words(write_report(tmp_path), "time") == (
        "Where a step\u2019s time went Generating 4 s 40.0% Waiting for other engines 2 s 20.0% "
        "Updating the weights 1 s 10.0% Training, scoring and the rest 3 s 30.0% "
        "For the average engine. Scoring, which overlaps these, took 0.5 s in all."
    )


@pytest.mark.parametrize(
    "batches",
    [
        [],
        [({}, {})],
        [({"x": [1]}, {"time": 0, "idle_share": math.nan, "seconds": 1, "prompts/failed": math.inf})],
        [({"group": [None, "a"], "response_tokens": [None, 0]}, {"big": sign * 1e308}) for sign in (1, -1)],
        [({"response_ids": ["text"], "prompt": [b"\xff"], "finish_reason": [{"a": 1}]}, {"mfu": math.inf})],
        [({"response_ids": torch.ones(2, 3), "group": torch.ones(2, 2)}, {"batch": 3, "prompts/pending": 1})],
        [
            (
                {"reward": [1e308, -1e308, 1e-320, 0.0], "group": [2**63 - 1] * 2 + [-1] * 2},
                {"staleness/max": 1},
            )
        ],
        [({"reward": [-1.0, -1.0 + 1e-16], "versions": [[], [None]], "source": [[1], [2]]}, {})],
        [
            ({"reward": cells, "source": cells, "sample": cells}, {})
            for cells in ([1, "a"], [True, None], [{}, []])
        ],
        [
            (
                {
                    "reward": [1, 0],
                    "prompt_ids": ["a", None],
                    "segments": [[], 3],
                    "chain": [1, 2],
                    "turns": [1, 1],
                },
                {},
            )
        ],
        [({"reward": torch.ones(2, 3), "prompt": [None, None], "prompt_ids": [[[1]], [[2, 3]]]}, {"x": 5})]
        * 2,
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_run_has_a_report(tmp_path, batches):
    with Run(tmp_path, settings={"path": "\udcff"}) as run:
        for columns, metrics in batches:
            run.add(tr.Batch(columns), metrics=metrics)
        assert f"{len(batches)} step" in words(write_report(tmp_path))
    assert " group" in words(write_comparison([tmp_path, tmp_path]), "figures")


@pytest.mark.slow
def test_the_page_is_small_for_a_large_run(tmp_path, rows, decoder):
    random, engines = np.random.default_rng(0), 1024
    tokenizer = decoder({1: "word " * 20_000})
    with Run(tmp_path) as run:
        for number in range(60):
            times = np.sort(random.uniform(number, number + 1, 2000))
            loads = zip(
                times, random.integers(0, engines - 1, 2000), random.integers(0, 9, 2000), strict=True
            )
            metrics = {f"idle_share/{engine}": 0.5 for engine in range(engines)}
            metrics |= {"time": number + 1, **{f"own/{index}": random.random() for index in range(100)}}
            failures = dict.fromkeys(range(20), "reason " * 200)
            run.add(
                rows(number, [1] * 12), metrics=metrics, loads=loads, failures=failures, tokenizer=tokenizer
            )
    page = write_report(tmp_path)
    assert page.stat().st_size < 2_000_000
    assert "mean of 32 engines. The idlest: engine 1023 (100.0%)" in words(page, "load")
    assert "The last 6 batches" in words(page, "load")
    assert "1,200 groups failed. These are the first 50" in words(page, "failures")
    assert "68 more metrics" in words(page, "metrics")


@pytest.mark.slow
def test_the_command_reports_a_simulation_as_one(tmp_path):
    def tailrace(*arguments):
        return subprocess.run([sys.executable, "-m", "tailrace", *arguments], capture_output=True, text=True)

    refused = tailrace("report", tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "not a run folder" in refused.stderr
    options = ["--policy", "contiguous", "--steps", "2", "--groups", "8", "--json"]
    figures = json.loads(tailrace("simulate", *options, "--out", tmp_path).stdout)
    assert tailrace("report", tmp_path).stdout == f"{tmp_path / 'report.html'}\n"
    said = words(tmp_path / "report.html")
    assert "Simulated. No model ran." in said
    assert (
        f"Tokens per second {figures['tokens_per_second']:,.0f} simulated Idle {figures['idle_share']:.1%}"
        in said
    )
