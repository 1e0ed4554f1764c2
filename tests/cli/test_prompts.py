import json
import subprocess
import sys

import pytest


def test_how_a_file_is_read(run, tmp_path):
    rows = "".join(f"q{row}\x1b[2J;a\n" for row in range(7))
    (tmp_path / "p.csv").write_text(f"Question;answer\n{rows}")
    status, out, _ = run("prompts", tmp_path / "p.csv", "--json")
    assert status == 0
    assert json.loads(out) == {
        "rows": 7,
        "layout": "csv",
        "columns": ["Question", "answer"],
        "prompt_column": "Question",
        "first": [f"q{row}\x1b[2J" for row in range(5)],
    }
    out = run("prompts", tmp_path / "p.csv", tmp_path / "p.csv")[1]
    assert all(words in out for words in ("csv, 14 rows", "q4\\x1b[2J", "[answer]: 'a'"))
    assert "\x1b" not in out


def test_a_bad_row_below_those_shown_is_found(run, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n' * 20 + "{}")
    status, out, err = run("prompts", tmp_path / "p.jsonl")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "line 21" in err


@pytest.mark.parametrize("arguments", [["--help"], ["prompts", "/dev/stdin"]])
def test_quick_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-c", "from tailrace.cli import main; main()", *arguments]
    done = subprocess.run(command, input='{"prompt": "a"}', capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "prompts" in done.stdout
    assert not imported & {"torch", "transformers", "pyarrow", "aiohttp"}


def test_long_prompts_are_refused_skipped_or_cut(run, tmp_path, tiny_model, monkeypatch):
    import pandas as pd
    import tiny

    import tailrace as tr

    def rollout(out, *options):
        common = ["--model", tiny_model, "--out", tmp_path / out, "-n", 2, "--max-new-tokens", 16]
        return run("rollout", tmp_path / "p.txt", *common, *options)

    def counts(*arguments):
        status, out, _ = rollout(*arguments, "--json")
        return status, *map(json.loads(out).get, ("samples", "skipped", "failed"))

    monkeypatch.setattr("tailrace.cli.rollout.Local", lambda *_, **__: tr.engines.Simulated(lambda *_: 3))
    (tmp_path / "p.txt").write_text("\n".join(["a", "b" * tiny.CONTEXT, "c"]))
    status, _, err = rollout("run")
    assert status == 2
    assert all(words in err for words in ("p.txt, row 2", "--too-long"))
    assert counts("run", "--too-long", "skip") == counts("run", "--too-long", "skip") == (0, 4, 1, 0)
    assert "Skipped 1 of 3" in rollout("run", "--too-long", "skip")[1]
    assert "all 3 prompts" in rollout("none", "--too-long", "skip", "--max-prompt-tokens", 1)[2]
    assert counts("cut", "--too-long", "cut") == (0, 6, 0, 0)
    assert pd.read_parquet(tmp_path / "cut" / "samples")["prompt_ids"].map(len).max() == tiny.CONTEXT - 16


def test_a_format_and_a_system_message_are_shown(run, tmp_path):
    (tmp_path / "p.csv").write_text("a,b\nx,y\n")
    options = ["--prompt-format", r"{a}\n{b} \neq", "--system", "s", "--json"]
    assert json.loads(run("prompts", tmp_path / "p.csv", *options)[1])["first"] == [
        [{"role": "system", "content": "s"}, {"role": "user", "content": "x\ny \\neq"}]
    ]


def test_a_warning_is_one_plain_line_on_standard_error():
    command = [sys.executable, "-m", "tailrace", "prompts", "/dev/stdin", "--json"]
    rows = '{"question": "Who?", "context": "Ann did."}\n' * 3
    done = subprocess.run(command, input=rows, capture_output=True, text=True, check=True)
    (line,) = done.stderr.splitlines()
    assert "does not see 'context'" in line and r"--prompt-format '{context}\n\n{question}'" in line
    assert json.loads(done.stdout)["rows"] == 3


def test_the_first_prompt_is_shown_harmless_and_shortened(capsys):
    import chatty

    import tailrace as tr
    from tailrace.cli.prompts import show_first

    tokenizer = chatty.tokenizer()
    show_first(
        tr.read_prompts([{"prompt": "a  \x1b[2J\r" + "x" * 5000 + "?"}], tokenizer=tokenizer), tokenizer
    )
    out, err = capsys.readouterr()
    assert out == "" and len(err) < 1500
    assert "| <|im_start|>user\n  | a  \\x1b[2J\\rxx" in err and "characters ...]" in err
    assert "x?<|im_end|>\n  | <|im_start|>assistant" in err


def test_a_rollout_takes_the_prompts_options(run, tmp_path, tiny_model, monkeypatch):
    import tailrace as tr

    monkeypatch.setattr("tailrace.cli.rollout.Local", lambda *_, **__: tr.engines.Simulated(lambda *_: 3))
    (tmp_path / "p.txt").write_text("why")
    common = [
        "rollout",
        tmp_path / "p.txt",
        "--model",
        tiny_model,
        "--out",
        tmp_path / "run",
        "-n",
        2,
        "--json",
    ]
    status, out, err = run(*common, "--system", "be brief", "--prompt-format", "{prompt}?", "--prefill", "so")
    assert (status, json.loads(out)["samples"]) == (0, 2)
    assert "| <s>system:be brief\n  | user:why?\n  | assistant:so\n" in err
    assert run(*common, "--system", "be long")[0] == 2
    assert "--template-kwargs must be a JSON object" in run(*common, "--template-kwargs", "a=1")[2]
