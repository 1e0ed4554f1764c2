import json
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import tiny


@pytest.fixture
def arguments(tmp_path, tiny_model):
    rows = [
        {"id": 7, "question": "what is 1+1?", "response": "2"},
        {"id": 7, "question": "why?", "response": "so"},
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [
        "rollout",
        str(tmp_path / "prompts.jsonl"),
        "--model",
        str(tiny_model),
        "--out",
        str(tmp_path / "run"),
    ]


@pytest.mark.slow
def test_a_prompt_file_becomes_samples_and_a_summary(run, arguments, tmp_path):
    status, out, _ = run(*arguments, "-n", 3, "--max-new-tokens", 20, "--ranks", 3, "--json")
    summary, samples = json.loads(out), pd.read_parquet(tmp_path / "run" / "samples")
    assert status == 0
    assert summary["samples"] == samples["id"].nunique() == 6
    assert summary["tokens"] == samples["response_ids"].map(len).sum() == samples["logprobs"].map(len).sum()
    assert sum(rank["tokens"] for rank in summary["ranks"]) == summary["packed_bytes"] / 8
    assert [rank["samples"] > 0 for rank in summary["ranks"]] == [True] * 3
    assert 0 <= summary["idle_share"] < 1
    read = summary["prefill_tokens"] + summary["cached_tokens"]
    assert read >= samples["prompt_ids"].map(len).sum() and summary["tokens_per_step"] >= 1
    assert summary["cached_share"] == summary["cached_tokens"] / read
    decoded = [
        tiny.tokenizer().decode(ids.tolist(), skip_special_tokens=True) for ids in samples["response_ids"]
    ]
    assert samples["response"].tolist() == decoded
    assert samples["prompt_response"].tolist() == ["2"] * 3 + ["so"] * 3
    assert samples["prompt_id"].tolist() == [7] * 6
    assert set(samples["engine"]) == {0, 1}
    assert re.search(
        r"tokens a step; \d+% of input tokens cached", run(*arguments, "-n", 3, "--max-new-tokens", 20)[1]
    )


def test_the_summary_for_people(command):
    status, out, _ = command("-n", 1, "--limit", 1)
    assert status == 0
    assert all(word in out for word in ("1 samples", "tokens/s", "idle", "p99", "micro-batches", "padded"))
    assert out.endswith("Samples are in run/samples\n")


AGENT = """
def act(episode, row):
    messages = list(episode.messages)
    messages += [episode.chat(messages), {"role": "user", "content": "sure?"}]
    return {"reward": len(row["question"]), "last": episode.chat(messages)["content"]}
"""


def test_an_agent_in_the_current_folder_chats_and_its_run_has_a_report(run, command, tmp_path, monkeypatch):
    (tmp_path / "chatting.py").write_text(AGENT)
    monkeypatch.setattr("tailrace.cli.terminal.LOG_SECONDS", 0.001)
    status, out, err = command("--agent", "chatting:act", "-n", 2, "--limit", 2)
    assert status == 0, err
    assert all(text in out for text in ("4 episodes, ", "Turns: mean 2.00, max 2", "Mean reward: 5 "))
    assert max(map(int, re.findall(r"(\d+) of 4 episodes", err))) <= 4
    assert run("report", tmp_path / "run")[0] == 0
    assert "user:sure?" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: [a[0], "nowhere\x1b[2J.jsonl", *a[2:]], "cannot read nowhere\\x1b[2J.jsonl"),
        (lambda a: [*a, "--model", "./no/such/model"], "unknown model"),
        (lambda a: [*a, "-n", "0"], "-n must be"),
        (lambda a: [*a, "-n", "many"], "'-n'"),
        (lambda a: [*a, "--temperature", "-1"], "temperature"),
        (lambda a: [*a, "--policy", "best"], "unknown policy"),
        (lambda a: [*a, "--prompt-column", "text"], "no column named text"),
        (lambda a: [*a, "--out", a[3]], "not empty"),
        (lambda a: a[:2], "--model"),
        (lambda a: [*a, "--agent", "nowhere.py:act"], "--agent: there is no file"),
        (lambda a: [*a, "--max-turns", "3"], "--max-turns is for episodes"),
        (lambda a: [*a, "--agent", "operator:add", "--max-turns", "0"], "--max-turns must be"),
        (lambda a: [*a, "--agent", "operator:add", "--max-tool-seconds", "0"], "--max-tool-seconds must be"),
        (lambda a: [*a, "--agent", "operator:add", "--limit-reward", "nan"], "--limit-reward must be"),
        (lambda a: [*a, "--agent", "operator:add", "--tool-format", "best"], "best"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, arguments, monkeypatch, change, cause):
    monkeypatch.setattr("tailrace.engines.Local.start", None)
    status, out, err = run(*change(arguments))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_long_prompt_is_refused_before_any_engine_starts(run, arguments, monkeypatch, tmp_path):
    monkeypatch.setattr("tailrace.engines.Local.start", None)
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "a" * tiny.CONTEXT}))
    status, _, err = run(*arguments)
    assert (status, err.count("\n")) == (2, 1)
    assert f"context of {tiny.CONTEXT}" in err


SCRIPT = """
import sys, threading, tailrace as tr
rollout = tr.Rollout([tr.engines.Local(sys.argv[1])], sampling=tr.Sampling(ignore_eos=True))
print(len(rollout.generate([[0, 5]])), flush=True)
if sys.argv[2] == "raise":
    input()
    raise KeyError
rollout.generate([[0, 5]] * 10_000)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise", "SIGINT", "SIGKILL"])
def test_a_script_without_a_main_guard_leaves_no_child(tmp_path, tiny_model, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny_model, ending]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline() == "1\n"
        children = psutil.Process(driver.pid).children(recursive=True)
        assert children
        if ending != "raise":
            time.sleep(0.5)
            driver.send_signal(getattr(signal, ending))
        driver.communicate("\n", timeout=60)
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
