"""examples/grpo.py, run as its users run it, on the tiny model."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import loopback
import pytest
import tiny
import torch
from loopback import ray_cluster  # noqa: F401

import tailrace as tr
from tailrace.runs import RunReader

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


def command(model, out, options):
    return [sys.executable, EXAMPLE, "--model", model, "--out", out, "--lr", "3e-3", *options.split()]


def metrics(out, name):
    return [entry.metrics[name] for entry in RunReader(out).entries() if name in entry.metrics]


@pytest.mark.slow
def test_on_policy_training_learns_and_its_logprobs_match(tiny_model, tmp_path):
    with loopback.environment():
        printed = subprocess.check_output(command(tiny_model, tmp_path, "--steps 12 --engines 1"), text=True)
    gaps, held_out = metrics(tmp_path, "logprob_gap"), metrics(tmp_path, "held_out_reward")
    assert len(gaps) == printed.count("logprob_gap") == 12 and max(gaps) < 1e-4
    assert printed.count("engine 0 matches the trainer") == 1
    assert len(held_out) == 4 and held_out[-1] > held_out[0] + 0.15
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-12"]

    subprocess.run([sys.executable, "-m", "tailrace", "report", tmp_path], check=True)
    assert "held_out_reward" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_dapo_with_staleness_resumes_after_a_kill(tiny_model, tmp_path):
    options = "--dapo --staleness 1 --updates 2 -n 4 --engines 1 --ranks 1 --steps "
    with loopback.environment():
        with subprocess.Popen(command(tiny_model, tmp_path, options + "1000"), stdout=subprocess.PIPE) as run:
            try:
                assert any(line.startswith(b"step 3 ") for line in run.stdout)
            finally:
                run.kill()
        done = len(metrics(tmp_path, "reward"))
        steps = done + 3
        subprocess.run(command(tiny_model, tmp_path, options + str(steps)), check=True)

    batches = [tr.Batch.load(path) for path in sorted(tmp_path.glob("samples/*.parquet"))]
    groups = torch.cat([batch["group"][::4] for batch in batches])
    assert len(groups) == 4 * steps and (groups.diff() > 0).all()  # none is trained on twice
    assert all((batch["reward"].view(4, 4).std(1) > 0).all() for batch in batches)
    assert metrics(tmp_path, "prompts/filtered")[-1] > 0
    ages = [step - int(batch["versions"].values.min()) for step, batch in enumerate(batches)]
    assert max(ages) == 1
    # Nothing ran ahead of the first resumed batch, so engines and trainers must have loaded the same weights.
    gaps = metrics(tmp_path, "logprob_gap")
    assert gaps[done] < 1e-4 < max(gaps)
    optimizer = torch.load(tmp_path / f"step-{steps}" / "optimizer.pt")
    assert {int(state["step"]) for state in optimizer["state"].values()} == {2 * steps}


@pytest.mark.slow
def test_the_ray_backend(ray_cluster, tiny_model, tmp_path):  # noqa: F811
    options = "--backend ray --steps 2 --engines 1"
    env = os.environ | {"RAY_ADDRESS": ray_cluster.address}
    subprocess.run(command(tiny_model, tmp_path, options), check=True, env=env)
    gaps = metrics(tmp_path, "logprob_gap")
    assert len(gaps) == 2 and max(gaps) < 1e-4


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_no_held_out_prompt_is_trained_on(example):
    parts = example["sums"](tiny.tokenizer())
    train, held_out = ({tuple(row["prompt_ids"]) for row in rows} for rows in parts)
    assert (len(train), len(held_out)) == (65, 16) and train.isdisjoint(held_out)


def test_the_reward(example):
    texts, reasons = ["7", "3+4 is 7.", "7 or 8", "17", ""], ["stop", "stop", "length", "stop", "stop"]
    group = tr.Batch({"response": texts, "answer": ["7"] * 5, "finish_reason": reasons})
    assert example["score"](group) == [1, 0.75, 0, 0.5, 0.25]
