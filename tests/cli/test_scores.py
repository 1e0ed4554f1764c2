"""`--score`, and the summary's figures about rewards."""

import itertools
import json
import re
import statistics
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace as tr
from tailrace.cli.summary import pass_at
from tailrace.runs import RunReader


def is_right(samples, column="answer"):
    return (samples["response"].str[-1].astype(int) == samples[column]).astype(float).tolist()


def test_the_summary_follows_from_the_samples(command):
    summary, samples = command.summary("-n", 4, "--score", "number"), command.samples()
    by_prompt = samples.groupby("group")["reward"]
    assert samples["reward"].tolist() == is_right(samples)
    assert 0 < summary["reward"] == samples["reward"].mean() < 1
    assert summary["reward_stderr"] == pytest.approx(by_prompt.mean().sem())
    assert list(summary["pass_at"]) == ["1", "2", "3", "4"]
    assert summary["pass_at"]["1"] == pytest.approx(summary["reward"])
    assert summary["pass_at"]["4"] == pytest.approx(by_prompt.max().mean())
    assert summary["cut_short"] == 0
    *_, cut, passes, last = command("-n", 4, "--score", "number")[1].splitlines()
    assert cut.endswith("0.0%") and re.findall(r"pass@(\d)", passes) == ["1", "2", "4"]
    assert last.startswith(f"Mean reward: {summary['reward']:.4g} ± ")


def test_the_share_that_is_cut_short(command):
    command.reply = lambda random: random.choice(["1", "1" * 9])
    summary = command.summary("--max-new-tokens", 5, "--limit", 1, "--score", "exact")
    assert 0 < summary["cut_short"] == (command.samples()["response"] == "11111").mean() < 1
    assert summary["reward_stderr"] is None


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=1, max_size=5), min_size=1, max_size=3))
def test_pass_at_k_is_the_mean_over_all_choices_of_k_samples(by_prompt):
    def chance(rewards, k):
        return statistics.fmean(1 in chosen for chosen in itertools.combinations(rewards, k))

    ks = range(1, max(map(len, by_prompt)) + 1)
    expected = {k: statistics.fmean(chance(one, k) for one in by_prompt if len(one) >= k) for k in ks}
    assert pass_at(by_prompt) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"Ground Truth": "7"}, []),
        ({"reward_model": {"style": "rule", "ground_truth": "7"}, "label": 1}, []),
        ({"reward_model": '{"ground_truth": [6, 7.0]}'}, []),
        ({"reward_model": "{'ground_truth': '7'}"}, []),
        ({"info": [{"gold": 7}]}, ["--answer-column", "info[0].gold"]),
        ({"solution": "3 + 4\n#### 7"}, []),
        ({"answer": 1, "response": 7}, ["--answer-column", "response"]),
        ({"answer": 1, "reward": 7}, ["--answer-column", "reward"]),
    ],
)
def test_where_the_answer_is_found(command, cells, options):
    command.reply = lambda _: "it is 7."
    command.write({"prompt": "a", **cells})
    assert command.summary("-n", 1, "--score", "number", *options)["reward"] == 1


@pytest.mark.parametrize(
    ("second", "options", "cause"),
    [
        (
            {"result": 1},
            ["--score", "number"],
            r"no usual column .* \['prompt', 'result'\] with --answer-column",
        ),
        ({"answer": 1}, ["--score", "exact", "--answer-column", "gold"], "no column 'gold'"),
        (
            {"answer": "x"},
            ["--score", "number"],
            "row 2, line 2, column 'answer': the answer 'x' is not a number",
        ),
        ({"answer": None}, ["--score", "exact"], "row 2.*None is neither text nor a number"),
        ({"answer": 1}, ["--score", "best"], "must be exact, number or MODULE:FUNCTION"),
        ({"answer": 1}, ["--score", "operator:add"], r"must be a function of \(sample\)"),
        ({"answer": 1}, ["--score", "operator:not_", "--score-timeout", 0], "--score-timeout must"),
        ({"answer": 1}, ["--answer-column", "answer"], "give --score too"),
        ({"answer": 1}, ["--stop", ""], "not empty"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_up(command, second, options, cause):
    command.write({"prompt": "a", **dict.fromkeys(second, 1)}, {"prompt": "b", **second})
    status, _, errors = command(*options, "--model", "./nowhere")
    assert (status, errors.count("\n")) == (2, 1) and re.search(cause, errors)
    assert not Path("run").exists()


def test_a_stop_string_ends_the_response_and_is_no_part_of_the_answer(command):
    command.reply = lambda random: random.choice(["yes\nno", "yes q2: no"])
    command.write({"prompt": "a", "answer": "yes"})
    assert command.summary("--score", "exact", "--stop", r"\n", "--stop", "q2:")["reward"] == 1
    assert set(command.samples()["response"]) == {"yes\n", "yes q2:"}


def test_the_display_shows_the_reward_so_far(command, monkeypatch):
    shown = []
    monkeypatch.setattr("rich.live.Live.stop", lambda live: shown.append(live.get_renderable()))
    monkeypatch.setattr("rich.live.Live.start", lambda *_, **__: None)
    reward = command.summary("--score", "number")["reward"]
    with (console := tr.cli.terminal.console()).capture() as captured:
        console.print(shown[-1])
    assert f"mean reward {reward:.3g}" in " ".join(captured.get().split())


def test_another_score_replaces_the_rewards_and_starts_no_engine(command):
    command.write(*({"prompt": "a", "answer": row, "other": 1, "reward": "mine"} for row in range(3)))
    assert "reward" not in command.summary("-n", 4)
    before = command.samples().rename(columns={"reward": "prompt_reward"})
    for column in ("answer", "other"):
        summary = command.summary("-n", 4, "--score", "number", "--answer-column", column)
        samples = command.samples()
        assert (command.starts, samples["reward"].tolist()) == (0, is_right(samples, column))
        assert summary["reward"] == samples["reward"].mean()
        assert samples.drop(columns="reward").equals(before)
    files = command.files()
    assert command("-n", 4, "--score", "number", "--answer-column", "other")[0] == 0
    assert "score is 'number' there and unset here" in command("-n", 4)[2]
    assert command.files() == files
    assert len(tr.Batch.concat(map(tr.Batch.load, Path("run/samples").iterdir()))) == 12


FAULTY = """
import pathlib, time
from helper import FACTOR

def score(sample):
    if sample["group"] == 1 and sample["sample"] == 0 and pathlib.Path("fault").exists():
        raise KeyError("the judge is away")
    if sample["group"] == 2 and sample["sample"] == 0 and pathlib.Path("fault").exists():
        time.sleep(600)
    return {"reward": FACTOR * sample["answer"], "seen": sample["id"] + sample["reward"], "other": 5}
"""


@pytest.mark.slow
def test_a_function_that_fails_loses_no_sample_and_an_edit_scores_again(command):
    command.write(*({"prompt": "a", "id": 10, "reward": 7, "other": row + 1} for row in range(3)))
    Path("mine.py").write_text(FAULTY)
    Path("helper.py").write_text("FACTOR = 1")
    Path("fault").touch()
    options = "-n", 2, "--score", "mine.py:score", "--answer-column", "other", "--score-timeout", 3
    status, out, errors = command(*options, "--json")
    assert (status, json.loads(out)["samples"], json.loads(out)["rewarded"]) == (1, 6, 5)
    assert all(text in errors for text in ("the judge is away", "1 of 6 samples have no reward", "timed out"))
    assert command.samples()["reward"].fillna(-1).tolist() == [1, 1, -1, 2, 0, 3]

    Path("fault").unlink()
    command.summary(*options)
    samples = command.samples()
    assert (command.starts, samples["reward"].tolist()) == (0, [1, 1, 2, 2, 0, 3])
    assert list(samples.iloc[2][["seen", "other", "score_other", "prompt_reward"]]) == [17, 2, 5, 7]

    Path("helper.py").write_text("FACTOR = 10")
    assert (command.summary(*options)["reward"], command.starts) == (20, 0)
    command.summary("-n", 2, "--score", "exact", "--answer-column", "other")
    assert set(samples) - set(command.samples()) == {"seen", "score_other"}


def test_ctrl_c_while_scoring_keeps_the_batch(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tailrace.cli.answers.final_number", interrupt)
        assert command("--score", "number")[0] == 130
    kept = command.samples()
    assert len(kept) and kept["reward"].isna().all()
    assert command.summary("--score", "number")["rewarded"] == 48 == len(kept) + len(command.seeds)
    assert command.samples()["reward"].tolist() == is_right(command.samples())


AGENT = """
import tiny

async def act(episode, row):
    first = await episode.sample(episode.prompt_ids)
    tool = [tiny.WORDS.index(letter) for letter in " answer is 9 "]
    await episode.sample(episode.prompt_ids + (first.tokens + tool if row["answer"] else tool))
    return 0.25 if row["answer"] == 1 else None
"""


@pytest.mark.parametrize("at_once", [True, False])
def test_an_episode_is_scored_once_by_its_last_turn(command, at_once):
    Path("mine.py").write_text(AGENT)
    options = "-n", 2, "--agent", "mine:act"
    if not at_once:
        assert command.summary(*options)["reward"] == 0.25
    summary, rows = command.summary(*options, "--score", "number"), command.samples()
    last = rows.groupby(["group", "sample"]).last().reset_index()
    assert (summary["rows"], summary["rewarded"]) == (16, 12)
    assert last["reward"].tolist() == is_right(last) and 0 < summary["reward"] == last["reward"].mean()
    assert (rows.groupby(["group", "sample"])["reward"].nunique() == 1).all()
    assert last["agent_reward"].fillna(0).tolist() == [0.25 * (answer == 1) for answer in last["answer"]]
    assert not any("reward/mean" in entry.metrics for entry in RunReader("run").entries())
