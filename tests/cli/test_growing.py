"""A run grows to what a fresh run with the larger numbers would hold."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny

RELEASED = Path(__file__).parent / "stored" / "0c249ec"
AGENT = """
import pathlib

async def act(episode, row):
    if episode.id == "s1-2" and pathlib.Path("fault").exists():
        raise OSError("the sandbox is gone")
    turn = await episode.sample(episode.prompt_ids)
    await episode.sample(episode.prompt_ids + turn.tokens + [3])
    return turn.tokens[-2]
"""


@pytest.mark.parametrize("options", [[], ["--score", "number"], ["--agent", "mine:act"]])
def test_only_what_is_new_is_sampled(command, options):
    Path("mine.py").write_text(AGENT)
    fresh, seeds = command.summary("-n", 5, *options, out="fresh"), command.seeds
    drawn = []
    for numbers in (["-n", 2, "--limit", 2], ["-n", 2, "--limit", 3], ["-n", 4, "--limit", 5], ["-n", 5]):
        grown = command.summary(*numbers, *options)
        drawn += command.seeds
    assert sorted(drawn) == sorted(seeds) == sorted(set(seeds))
    assert command.samples().drop(columns="engine").equals(command.samples("fresh").drop(columns="engine"))
    for key in ("samples", "tokens", "reward", "reward_stderr", "pass_at", "failed", "skipped"):
        assert grown.get(key) == pytest.approx(fresh.get(key))
    assert Path("run/run.json").read_text() == Path("fresh/run.json").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-n", 1], "n is 2 there and 1 here (-n may only grow)"),
        (["--limit", 2], "settings: rows is 3 there and 2 here (--limit may only grow)"),
        (["-n", 4, "--seed", 1], "settings: seed is 0 there and 1 here"),
        (["--score", "number", "--temperature", 0.5], "settings: temperature is 1.0 there and 0.5 here"),
        (["--stop", "x"], "settings: stop is unset there and ['x'] here"),
        (["--system", "x"], "settings: system is unset there and 'x' here"),
        (["--limit", 4, "--no-chat"], "settings: prompts is"),
    ],
)
def test_any_other_change_is_refused(command, options, cause):
    command.summary("-n", 2, "--limit", 3)
    files = command.files()
    status, _, errors = command("-n", 2, "--limit", 3, *options)
    assert (status, command.starts, command.files()) == (2, 0, files)
    assert cause in errors


def test_a_prompt_that_fails_every_time_does_not_keep_the_run_from_growing(command):
    Path("mine.py").write_text(AGENT)
    Path("fault").touch()
    for n, status, samples, failed in [(2, 0, 12, 0), (3, 1, 17, 1), (4, 1, 22, 1)]:
        summary = command.summary("-n", n, "--agent", "mine:act", status=status)
        assert (summary["samples"], summary["failed"], summary["skipped"]) == (samples, failed, 0)
    Path("fault").unlink()
    assert command.summary("-n", 4, "--agent", "mine:act")["samples"] == len(command.samples()) == 24


def test_skipped_prompts_stay_skipped(command):
    command.write({"prompt": "a"}, {"prompt": "b" * tiny.CONTEXT})
    for n in (1, 3):
        summary = command.summary("-n", n, "--too-long", "skip", "--max-prompt-tokens", 50)
        assert (summary["samples"], summary["failed"], summary["skipped"]) == (n, 0, 1)


def test_a_run_of_the_first_release_grows_and_is_scored(command, tiny_model):
    """That release made the folder by `rollout prompts.jsonl --model tiny -n 2 --limit 2 --max-new-tokens 8`."""
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    Path("tiny").symlink_to(tiny_model)
    before = command.samples()
    options = "--model", "tiny", "--max-new-tokens", 8
    assert (command.summary(*options, "-n", 2, "--limit", 2)["samples"], command.starts) == (4, 0)
    summary, after = command.summary(*options, "-n", 4, "--score", "number"), command.samples()
    assert (summary["samples"], summary["rewarded"], len(command.seeds)) == (12, 12, 8)
    assert after.loc[before.index, list(before)].equals(before)
    assert json.loads(Path("run/run.json").read_text())["version"] == 1


def test_the_report_of_a_grown_run_has_each_group_once_with_its_current_rewards(run, command):
    command.summary("-n", 2, "--limit", 4, "--score", "number", "--answer-column", "other")
    summary = command.summary("-n", 4, "--score", "number")
    assert run("report", "run")[0] == 0
    words = " ".join(re.sub("<[^>]*>", " ", Path("run/report.html").read_text()).split())
    assert "24 in 6 groups" in words and f"Reward {summary['reward']:.3g} ±" in words
