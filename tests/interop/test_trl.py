"""TRL's real GRPOTrainer on real engines. Run as a script, this file is one rank of the test with two."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import loopback
import pytest
import tiny
import torch

import tailrace as tr
from tailrace.interop.trl import rollout_func

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

TEXTS = ["what is 1+2?", "say a word", "count: 1 2 3 4", "hi"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def trl(request):
    if not request.config.getoption("--require-peers", False) and importlib.util.find_spec("trl") is None:
        pytest.skip("trl is not installed: run make test-interop")


@pytest.fixture(scope="module")
def rollout(trl, tiny_model):
    with loopback.environment(), tr.Rollout([tr.engines.Local(str(tiny_model))], n=3) as rollout:
        yield rollout


def make_trainer(func, out, prompts=CHATS, **options):
    import datasets
    import trl

    def reward(completion_ids, **_):
        return [sum(tokens) / 100 for tokens in completion_ids]

    config = {
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 6,
        "temperature": TEMPERATURE,
        "learning_rate": 0.01,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    return trl.GRPOTrainer(
        model=tiny.model(seed=1),  # not the weights that the engines start with
        args=trl.GRPOConfig(output_dir=str(out), **config | options),
        reward_funcs=reward,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        rollout_func=func,
    )


def gap(output, model):
    """How far the engines' logprobs are from those of the trainer's model."""
    gaps = []
    for prompt, response, logprobs in zip(*output.values(), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        own = (logits / TEMPERATURE).log_softmax(1)[range(len(response)), response]
        gaps.append(float((own - torch.tensor(logprobs)).abs().max()))
    return max(gaps)


def two_steps(func, out, prompts, **options):
    """Train, check every call, and return what the calls gave."""
    outputs = []

    def watched(prompts, trainer):
        outputs.append(output := func(prompts, trainer))
        assert output["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert gap(output, trainer.model) < 1e-4
        return output

    trainer = make_trainer(watched, out, prompts, **options)
    trainer.train()
    assert trainer.state.global_step == len(outputs) == 2
    assert gap(outputs[1], tiny.model(seed=1)) > 0.01  # so stale weights would have shown
    return outputs


@pytest.mark.parametrize("prompts", [TEXTS, CHATS], ids=["text", "chat"])
def test_two_training_steps_sample_from_the_current_weights(rollout, tmp_path, prompts):
    for output in two_steps(rollout_func(rollout), tmp_path, prompts):
        assert len(output["completion_ids"]) == 8 and len(set(map(tuple, output["prompt_ids"]))) == 2
        assert len(set(map(tuple, output["completion_ids"][:4]))) > 1  # siblings draw apart
        assert max(map(len, output["completion_ids"])) == 6
    assert (tmp_path / "engine-weights" / "config.json").exists()


def test_weights_are_sent_when_they_change_and_only_then(rollout, tmp_path):
    func = rollout_func(rollout, folder=tmp_path / "weights")
    trainer = make_trainer(func, tmp_path / "out")
    func(CHATS, trainer)
    version = rollout.state_dict()["weights"]
    func(CHATS, trainer)
    assert rollout.state_dict()["weights"] == version
    trainer.model.load_state_dict(tiny.model(seed=2).state_dict())
    assert gap(func(CHATS, trainer), trainer.model) < 1e-4
    assert (tmp_path / "weights" / "config.json").exists()


def test_top_k_reaches_the_engines(rollout, tmp_path):
    func = rollout_func(rollout)
    output = func(CHATS[:1] * 4, make_trainer(func, tmp_path, top_k=1))
    assert len(set(map(tuple, output["completion_ids"]))) == 1


@pytest.mark.parametrize(
    "option", [{"min_p": 0.1}, {"repetition_penalty": 1.2}, {"generation_kwargs": {"num_beams": 2}}]
)
def test_options_that_the_engines_would_ignore_are_refused(rollout, tmp_path, option):
    with pytest.raises(tr.InputError, match=f"does not support {next(iter(option))}="):
        make_trainer(rollout_func(rollout), tmp_path, **option).train()


def test_a_rollout_is_needed():
    with pytest.raises(tr.InputError, match="must be a Rollout, not 'model'"):
        rollout_func("model")


def test_one_rollout_serves_two_ranks_and_its_errors_reach_both(trl, tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with loopback.environment(), contextlib.ExitStack() as stack:
        shared = {"MASTER_PORT": str(port), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        shared["PYTHONPATH"] = os.pathsep.join([str(Path(tiny.__file__).parent), *sys.path])
        ranks = []
        for rank in "01":
            env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, __file__, tiny_model, tmp_path], env=env))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert first[0]["prompt_ids"] != second[0]["prompt_ids"]


def one_rank(model, out):
    main = os.environ["RANK"] == "0"
    with tr.Rollout([tr.engines.Local(model)]) if main else contextlib.nullcontext() as rollout:
        func = rollout_func(rollout)
        outputs = two_steps(func, out, CHATS, gradient_accumulation_steps=1, ddp_backend="gloo")
    with pytest.raises(tr.RolloutError, match="the rollout is closed"):
        func(CHATS, make_trainer(func, out, ddp_backend="gloo"))
    Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(outputs))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
