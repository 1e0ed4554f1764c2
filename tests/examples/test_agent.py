"""examples/agent.py on the tiny model, which cannot spell a call. `make agent` shows the real one learning."""

import asyncio
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

import tailrace as tr
from tailrace.runs import RunReader
from tailrace.training import packed_inputs, response_logprobs

EXAMPLE = Path(__file__).parents[2] / "examples" / "agent.py"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.mark.slow
def test_it_runs_and_each_step_samples_from_new_weights(tiny_model, tmp_path):
    command = [sys.executable, EXAMPLE, "--model", tiny_model, "--out", tmp_path, "--steps=2", "--seed=1"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert (lines[0], lines[-1]) == ("held-out success before: 0.0%", "held-out success after: 0.0%")
    shards = list(RunReader(tmp_path).shards(["versions"]))
    assert [set().union(*shard["versions"].to_pylist()) for shard in shards] == [{0}, {1}]


def test_no_held_out_animal_is_trained_on(example):
    assert {"lion", *example.TRAIN.split()}.isdisjoint(example.HELD_OUT.split())


@pytest.mark.parametrize(
    ("call", "answer", "reward"),
    [
        ("lookup(cat)", "It is {}.", 1),
        ("lookup(cat)", "{} or 7", 0),
        ("lookup(cat)", "1{}", 0),
        ("lookup(dog)", "{}", 0),
    ],
)
def test_only_the_right_call_and_its_result_are_rewarded(example, call, answer, reward):
    async def chat(messages):
        return {"role": "assistant", "content": answer.format(messages[-1]["content"]) if messages else call}

    episode = SimpleNamespace(id="s0-0", messages=[], chat=chat)
    assert asyncio.run(example.agent(episode, {"animal": "cat"})) == reward


def test_a_step_favours_the_rewarded_episode_and_ignores_the_tool(example):
    def learned(result):
        prompts, responses = tr.Ragged.from_list([[0, 5]] * 2), tr.Ragged.from_list([[6, result], [7, 8]])
        batch = tr.Batch(
            {
                "prompt_ids": prompts,
                "response_ids": responses,
                "response_mask": tr.Ragged.from_list([[True, False], [True, True]]),
                "reward": torch.tensor([1.0, 0.0]),
                "group": torch.tensor([0, 0]),
            }
        )
        model = tiny.model()

        logits = model(**packed_inputs(prompts, responses)).logits.detach()
        batch = batch.with_columns(logprobs=response_logprobs(logits, prompts, responses))

        def first_logprob():
            logits = model(**packed_inputs(prompts, responses)).logits
            return response_logprobs(logits, prompts, responses).values[0].item()

        before = first_logprob()
        example.learn(model, torch.optim.SGD(model.parameters(), lr=0.01), batch)
        return first_logprob() - before

    assert learned(9) > 0
    assert learned(9) == pytest.approx(learned(10), abs=1e-5)
