"""What a report says of rewards, and what a comparison says of prompts."""

import math
import re
import statistics
import sys

import numpy as np
import pytest
import torch
from runs.test_episodes import TWO, Letters, episodes
from runs.test_report import words
from scripted import Scripted

import tailrace as tr
from tailrace.cli import main
from tailrace.errors import FormatError
from tailrace.runs import Run, RunReader
from tailrace.runs.report import charts, groups, write_comparison, write_report
from tailrace.runs.report.results import Results

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

COMMAND = {"prompts": "0f" * 16, "score": "number"}  # as `tailrace rollout` writes them


def batch(rewards, *, version=0, first_sample=0, **by_group):
    """`rewards` maps a group's number to its rewards. Other columns have a cell for each group."""
    rows = [
        (index, group, sample) for index, group in enumerate(rewards) for sample in range(len(rewards[group]))
    ]
    tokens = tr.Ragged.from_list([[version] * (2 + sample) for _, _, sample in rows])
    columns = {
        "group": torch.tensor([group for _, group, _ in rows]),
        "sample": torch.tensor([first_sample + sample for _, _, sample in rows]),
        "prompt_ids": tr.Ragged.from_list([[group] for _, group, _ in rows]),
        "response_ids": tokens,
        "versions": tokens,
        "finish_reason": ["stop"] * len(rows),
        "reward": [rewards[group][sample] for _, group, sample in rows],
    }
    columns |= {name: [cells[index] for index, _, _ in rows] for name, cells in by_group.items()}
    return tr.Batch(columns, ids=[f"s{group}-{first_sample + sample}" for _, group, sample in rows])


def folder(path, *batches, settings=None, metrics=None):
    with Run(path, settings=settings) as run:
        for one in batches:
            run.add(one, metrics=metrics or {})
    return path


def points(page, title):
    """For each line of a chart, its values as the page shows them, by x."""
    chart = re.search(f"<h3>{title}</h3>(.*?)</figure>", page.read_text(), re.DOTALL)[1]
    lines = re.findall('data-points="([^"]*)"', chart)
    return [dict(point.split("|")[1:] for point in line.split(";")[:-1]) for line in lines]


def test_training_opens_with_rewards_from_the_samples(tmp_path):
    first = batch({0: [0, 0], 1: [0, 1], 2: [0, 0], 3: [0, 1]}, source=["a", "a", "a", "b"])
    second = batch({4: [1, 1], 5: [1, 0], 6: [0, 1], 7: [1, 0]}, version=1, source=["a", "a", "b", "b"])
    second = second.with_columns(finish_reason=["stop"] * 7 + ["length"])
    metrics = {"reward/mean": 9, "staleness/mean": 0.5, "staleness/max": 1, "score/timeouts": 2}
    page = write_report(folder(tmp_path, first, second, metrics=metrics))
    assert words(page, "figures") == (
        "Reward 0.625 last step; 0.25 at the start Teach nothing 37.5% of groups have equal rewards "
        "Mean length 2.5 tokens; the longest has 3 Cut short 6.2% of samples hit the token budget "
        "Staleness 0.5 batches; at most 1 Score failures 4 4 timeouts Samples 16 in 8 groups"
    )
    assert points(page, "Reward over steps") == [{"0": "0.25", "1": "0.625"}]
    assert points(page, "Reward by source") == [{"0": "0.167", "1": "0.75"}, {"0": "0.5", "1": "0.5"}]
    in_all, wrong, right = (list(line.values()) for line in points(page, "Groups that teach nothing"))
    assert (in_all, wrong, right) == (["50.0%", "25.0%"], ["50.0%", "0.0%"], ["0.0%", "25.0%"])
    assert points(page, "Length against reward") == [{"2": "0.375", "3": "0.5"}]
    assert "a 5 0.4 60.0% 2.5 0.0% b 3 0.5 0.0% 2.5 16.7%" in words(page, "sources")
    assert page.read_text().index('id="rewards"') < page.read_text().index('id="engines"')


def test_a_long_curve_is_thinned_evenly_and_broken_by_nan():
    steps = np.arange(13.0)
    curve = charts.Curve(steps, np.where(steps // 4 == 1, np.nan, steps))
    [line] = charts.line_chart("", {"": curve}, unit="step", points=4).lines
    assert [point.split("|")[2] for point in line.points.split(";")[:-1]] == ["1.5", "8", "10.5"]
    [line] = charts.line_chart("", {"": curve}, unit="step").lines
    assert line.path.count("M") == 2


def test_the_groups_that_keep_refused_teach_nothing(tmp_path):
    prompts = [{"prompt_ids": [row + 1]} for row in range(8)]
    score = lambda group: [0.0, float(group["prompt_ids"][0][0] % 4 == 0)]  # noqa: E731
    with Run(tmp_path) as run, tr.Rollout([Scripted()], n=2) as rollout:
        for one in rollout.stream(prompts, groups=1, score=score, keep=tr.rewards_differ, shuffle=False):
            run.add(one, metrics=rollout.metrics)
    page = write_report(tmp_path)
    assert "Teach nothing 75.0% of groups have equal rewards or were filtered" in words(page, "figures")
    assert points(page, "Groups that teach nothing") == [{"0": "75.0%", "1": "75.0%"}] * 2
    assert "The weights never changed, so this is no learning curve" in words(page, "rewards")


def test_an_evaluation_that_grew_has_whole_groups_and_no_curve(tmp_path):
    early, late = (
        batch({0: [1, 1], 1: [0, 0], 2: [0, 0]}),
        batch({1: [1, 0], 0: [1, 1], 2: [0, 0]}, first_sample=2),
    )
    page = write_report(folder(tmp_path, early, late, settings=COMMAND, metrics={"staleness/max": 31}))
    error = statistics.stdev([1, 0.25, 0]) / math.sqrt(3)
    assert f"Reward 0.417 ± {error:.3g} standard error Right at least once 66.7%" in words(page, "figures")
    assert "all wrong 1 33.3% mixed 1 33.3% all right 1 33.3%" in words(page, "outcomes")
    assert re.search("group 1 1 sample 2 .* 0 sample 0 .* 0 sample 1 .* 0 sample 3 .* group 2", words(page))
    assert "An evaluation of 3 prompts" in words(page)
    assert not re.search("step|Staleness|Reward by batch", words(page))


def test_rollouts_that_number_their_groups_alike_are_kept_apart(tmp_path):
    page = write_report(folder(tmp_path, batch({0: [0, 0]}), batch({0: [1, 1]}, version=1)))
    assert "all wrong 1 50.0% mixed 0 0.0% all right 1 50.0%" in words(page, "outcomes")


@pytest.mark.parametrize(
    ("rewards", "outcomes"),
    [
        ([[0, 0], [0.25, 0.25]], ["all wrong", "all equal"]),
        ([[-1, -1], [0, 0], [1, 1], [-1, 1]], ["all wrong", "all wrong", "all right", "mixed"]),
        ([[2, 2], [5, 5], [10, 10]], ["all wrong", "all equal", "all right"]),
        ([[-5, -5], [0, 0]], ["all wrong", "all right"]),
        ([[0, 0]], ["all wrong"]),
        ([[1], [0]], ["all right", "all wrong"]),
        ([[True, True], [True, False]], ["all right", "mixed"]),
        ([[[0.0, 1.0], [1.0]], [[], [0.0]]], ["all right", "all wrong"]),  # rewards for each token
        ([[1.0, math.nan], [None, math.inf]], ["all right,reward missing", "reward missing"]),
    ],
)
def test_outcomes_follow_the_runs_own_scale(tmp_path, rewards, outcomes):
    page = write_report(folder(tmp_path, batch(dict(enumerate(rewards)))))
    assert re.findall('data-filters="([^"]*)"', page.read_text()) == outcomes


def test_an_episode_of_several_rows_has_one_reward(tmp_path):
    with Run(tmp_path) as run:
        run.add(episodes(*TWO, reward=[1.0, 1.0, 0.0]), metrics={}, tokenizer=Letters())
    assert words(write_report(tmp_path), "figures").startswith("Reward 0.5 ")


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (batch({0: [1, 1]}), {"prompts": COMMAND["prompts"]}),  # the prompt file's own column
        (episodes(*TWO, reward=[None, None, 0.0], finish_reason=["stop", "stop", "turns"]), None),
    ],
)
def test_a_column_that_nothing_scored_is_no_reward(tmp_path, rows, settings):
    assert "These samples have no rewards" in words(write_report(folder(tmp_path, rows, settings=settings)))


def test_the_groups_shown_cover_each_filter_and_source(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "MAX_GROUPS", 30)
    rewards = {group: [0, 0] for group in range(2000)} | {700: [1, 1], 800: [0, 1], 900: [0, math.nan]}
    rewards[1000] = [0] * 20
    reasons, sources = ["stop"] * 2000, ["common"] * 2000
    reasons[1100], sources[1200] = "length", "rare"
    page = write_report(folder(tmp_path, batch(rewards, finish_reason=reasons, source=sources)))
    shown = [int(group.name) for group in groups.to_show(Results(RunReader(tmp_path)))]
    assert {700, 800, 900, 1000, 1100, 1200} < set(shown)
    assert shown == sorted(shown) and shown[-1] > 1500
    assert "This page holds 30 of 2,000 groups" in words(page, "groups")


def test_long_texts_leave_room_for_fewer_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "MAX_TEXT", 13_000)
    rows = batch({group: [0] for group in range(50)}, prompt=["x" * 900] * 50)
    assert "This page holds 10 of 50 groups" in words(write_report(folder(tmp_path, rows)))


def test_of_many_siblings_the_extremes_are_shown(tmp_path):
    rewards = [0.5] * 40
    rewards[7], rewards[11], rewards[13] = 1.0, 0.0, math.nan
    reasons = ["length" if sample == 21 else "stop" for sample in range(40)]
    folder(tmp_path, batch({0: rewards}).with_columns(finish_reason=reasons))
    [group] = groups.to_show(Results(RunReader(tmp_path)))
    names = [sample.name for sample in group.samples]
    assert (len(names), names[0], names[-2:]) == (8, "7", ["11", "13"])
    assert {"21", "39"} < set(names)  # cut short, and the longest


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def test_prompts_are_matched_by_their_text(tmp_path):
    before = batch({0: [0, 0], 1: [1, 1], 2: [0, 1], 3: [1, 1], 4: [0, 0]}, question=list("abcde"))
    # Another order, limit, n, layout and system prompt.
    rewards = {0: [0.5] * 4, 1: [1, 0, 0, 0], 2: [1] * 4, 3: [1] * 4, 4: [1, 1, 0, 0]}
    after = batch(rewards, messages=[chat("Be brief.", question) for question in "cbaze"])
    runs = (
        folder(tmp_path / "a", before, settings=COMMAND),
        folder(tmp_path / "b", after, settings=COMMAND | {"n": 4}),
    )
    page = write_comparison(runs)
    error = statistics.stdev([1, -0.75, 0, 0.5]) / 2
    said = words(page, "prompts-1")
    assert f"Mean difference +0.188 ± {error:.3g}, the paired standard error: within noise" in said
    assert "Shared prompts 4 of 5 and 5, matched by their text Better 2 50.0% Worse 1 25.0% Same 1" in said
    assert re.findall(r"[+-][\d.]+ \w [\d.]+ → [\d.]+", said) == [
        "+1 a 0 → 1",
        "-0.75 b 1 → 0.25",
        "+0.5 e 0 → 0.5",
    ]
    assert words(page, "settings") == "Settings that differ a b n \N{EN DASH} 4"
    assert "Curves" not in words(page)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"prompt": ["a", "b"]}, {"prompt": ["c", "d"]}, "share no prompt: their texts differ"),
        (
            {"prompt_ids": [[1], [2]]},
            {"prompt_ids": [[2], [1]]},
            "matched by token ids Better 1 50.0% Worse 1",
        ),
        (
            {"answer": ["1", "2"]},
            {"answer": ["1", "2"], "prompt_ids": [[5], [6]]},
            "as far as token ids tell",
        ),
        (  # a mixture, whose sources name their prompts differently
            {"question": ["a", None], "problem": [None, "b"]},
            {"question": [None, "a"], "problem": ["b", None]},
            "Shared prompts 2 of 2 and 2",
        ),
        ({"task": ["a" * 30, "b" * 30]}, {"task": ["b" * 30, "a" * 30]}, "their text Better 1 50.0% Worse 1"),
        (
            {"question": ["Which?"] * 2, "choices": [["a"], ["b"]]},
            {"question": ["Which?"] * 2, "choices": [["b"], ["a"]]},
            "Shared prompts 2 of 2 and 2, matched by their text Better 1 50.0% Worse 1",
        ),
        (
            {"question": ["a", "b"], "name": ["row 0", "row 1"]},
            {"question": ["b", "a"], "name": ["row 0", "row 1"]},
            "Shared prompts 2 of 2 and 2, matched by their text Better 1 50.0% Worse 1",
        ),
    ],
)
def test_what_makes_two_prompts_the_same(tmp_path, first, second, expected):
    runs = [
        folder(tmp_path / name, batch({0: [0, 0], 1: [1, 1]}, **columns))
        for name, columns in (("a", first), ("b", second))
    ]
    assert expected in words(write_comparison(runs), "prompts-1")


def test_training_runs_have_their_curves_together_and_a_prompts_latest_reward(tmp_path):
    def training(path, *rewards):
        steps = [batch({step: one}, version=step, prompt=["p"]) for step, one in enumerate(rewards)]
        return folder(path, *steps, metrics={"loss": len(rewards)})

    slow, quick = (
        training(tmp_path / "x/run", [0, 0], [0, 1]),
        training(tmp_path / "y/run", [0, 0], [0, 1], [1, 1]),
    )
    page = write_comparison([slow, quick, folder(tmp_path / "z/run", batch({0: [None]}))])
    assert points(page, "Reward") == [{"0": "0", "1": "0.5"}, {"0": "0", "1": "0.5", "2": "1"}]
    assert [line["0"] for line in points(page, "loss")] == ["2", "3"]
    assert words(page, "prompts-1").startswith("y/run against x/run , prompt by prompt Mean difference +0.5 ")
    assert "z/run has no rewards" in words(page)


def test_the_command_compares_and_leaves_each_runs_own_page(tmp_path, monkeypatch, capsys):
    def report(*arguments):
        monkeypatch.setattr(sys, "argv", ["tailrace", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    one, other = (folder(tmp_path / name, batch({0: [0, 1]})) for name in "ab")
    assert report(one, other) == (0, f"{other / 'comparison.html'}\n")
    assert not list(tmp_path.glob("*/report.html"))
    assert report(one, "--out", tmp_path / "page.html") == (0, f"{tmp_path / 'page.html'}\n")
    for arguments, cause in [
        ((one, tmp_path / "c"), "c is not a run folder"),
        ((one, "--out", one / "run.json"), "must end in .html"),
        ((one, "--out", one / "run.json" / "page.html"), "cannot write"),
    ]:
        status, said = report(*arguments)
        assert status == 2 and cause in said


@pytest.mark.parametrize("rows", [1, 3])
def test_a_shard_with_other_rows_than_the_journal_says_is_refused(tmp_path, rows):
    folder(tmp_path, batch({0: [0.0, 1.0]}))
    batch({0: [1.0] * rows}).save(tmp_path / "samples" / "000000.parquet")
    with pytest.raises(FormatError, match=f"is damaged: .*000000.parquet has {rows} rows, not 2"):
        write_report(tmp_path)
