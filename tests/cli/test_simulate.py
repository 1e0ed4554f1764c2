import json

import pytest

import tailrace as tr
from tailrace.rollout.policies import POLICIES

SMALL = ["--engines", 3, "--groups", 6, "-n", 4, "--steps", 3, "--json"]
ROWS = [
    (prompt, sample, 50 + prompt, 100 * (prompt + 1) ** 2 + sample)
    for prompt in range(8)
    for sample in range(4)
]


def table(template, header):
    return "\n".join([header, *(template.format(*row) for row in ROWS)]) + "\n"


CLEAN = table("{},{},{},{}", "prompt_id,sample,prompt_tokens,response_tokens")


@pytest.fixture
def simulate(run, tmp_path):
    def simulate(content, *options):
        (tmp_path / "trace.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, err = run("simulate", tmp_path / "trace.csv", *SMALL, *options)
        return json.loads(out) if status == 0 else (status, err)

    return simulate


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--max-staleness", 2, "--train-seconds", 20, "--update-weights"],
        ["--keep-rate", 0.3, "--max-staleness", 1, "--remember"],
        ["--max-tokens", 9000, "--max-sequences", 5, "--no-shuffle"],
    ],
)
def test_every_policy_does_the_same_work_and_none_beats_the_bound(simulate, options):
    figures = simulate(CLEAN, *options)
    assert list(figures["policies"]) == list(POLICIES)
    assert figures["seconds"] == figures["policies"]["tail"]["seconds"]
    for one in figures["policies"].values():
        assert (one["samples"], one["tokens"]) == (72, figures["tokens"])
        assert one["seconds"] >= figures["lower_bound_seconds"] * (1 - 1e-9) > 0


@pytest.mark.parametrize(
    "content",
    [
        table("{3};x;{2};{0}", "Response Tokens;note;prompt_tokens;PROMPT_ID"),
        table("{}\t{}\t{}\t{}.0", "Lengths, March\n\nprompt_id\tsample\tprompt_tokens\tresponse_tokens"),
        table('{},{}, {} ,"{:,}"', "prompt_id,sample,prompt_tokens,response_tokens") + ",,,\n",
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(simulate, content):
    assert simulate(content, "--policy", "tiled") == simulate(CLEAN, "--policy", "tiled")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("a,b\n1,2", [], "response_tokens"),
        ("response_tokens\n1", [], "prompt_id"),
        ("prompt_id,response_tokens", [], "no responses"),
        ("prompt_id,response_tokens\n1,2\n1,-4", [], "line 3: response_tokens"),
        ("prompt_id,response_tokens\n1,2.5", [], "'2.5'"),
        ("prompt_id,response_tokens\n1,2,500", [], "3 cells"),
        (CLEAN + "Total,48,1712,81648", [], "a total"),
        (CLEAN, ["--max-tokens", 100], "does not fit"),
        (CLEAN, ["--engines", 0], "--engines"),
        (CLEAN, ["--step-ms", "nan"], "--step-ms"),
        (CLEAN, ["--policy", "queue:0"], "unknown policy"),
    ],
)
def test_bad_input(simulate, content, options, cause):
    status, err = simulate(content, *options)
    assert (status, err.count("\n")) == (2, 1) and cause in err


def test_a_synthetic_workload_says_so(run):
    assert "synthetic" in run("simulate", *SMALL[:-1])[1]
    assert json.loads(run("simulate", *SMALL)[1])["trace"] == "synthetic"


def test_a_run_folder_is_a_trace(run, simulate, tmp_path):
    first = simulate(CLEAN, "--no-shuffle", "--policy", "tiled", "--out", tmp_path / "simulated")
    again = json.loads(
        run("simulate", tmp_path / "simulated", *SMALL, "--no-shuffle", "--policy", "tiled")[1]
    )
    assert (again["tokens"], again["seconds"]) == (first["tokens"], first["seconds"])

    engines = [tr.engines.Simulated(tmp_path / "trace.csv") for _ in range(3)]
    with tr.Rollout(engines, n=4, policy="tiled") as rollout, tr.Run(tmp_path / "real") as folder:
        folder.add(rollout.generate([[row] * 9 for row in range(6)]), metrics=rollout.metrics)
    replay = ["--steps", 1, "--no-shuffle", "--policy", "tiled"]
    again = json.loads(run("simulate", tmp_path / "real", *SMALL, *replay)[1])
    assert again["tokens"] == rollout.metrics["tokens"]
    assert again["seconds"] == pytest.approx(rollout.metrics["seconds"])
