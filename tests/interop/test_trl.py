"""TRL's real GRPOTrainer on real engines. Run as a script, this file is one rank of the test with two."""

import contextlib
import importlib.util
import itertools
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import loopback
import pytest
import tiny
import torch
from scripted import Scripted, wait_until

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


def make_trainer(func, out, prompts=CHATS, peft_config=None, **options):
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
        peft_config=peft_config,
    )


@torch.no_grad()
def own_logprobs(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(1)[range(len(response)), response]


def gap(output, model):
    """How far the engines' logprobs are from those of the trainer's model."""
    gaps = []
    for prompt, response, logprobs in zip(*output.values(), strict=True):
        gaps.append(float((own_logprobs(model, prompt, response) - torch.tensor(logprobs)).abs().max()))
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


def test_a_compiled_model_is_saved_under_its_own_names(rollout, tmp_path):
    func = rollout_func(rollout)
    trainer = make_trainer(func, tmp_path)
    model, trainer.model = trainer.model, torch.compile(trainer.model, backend="eager")
    trainer.model_wrapped = trainer.model
    assert gap(func(CHATS, trainer), model) < 1e-4


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}], ids=["lora", "dora"]
)
def test_a_peft_model_reaches_the_engines_merged_and_is_left_as_it_was(rollout, tmp_path, options):
    import peft

    func = rollout_func(rollout)

    def watched(prompts, trainer):
        before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
        output = func(prompts, trainer)
        torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
        return output

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options)
    two_steps(watched, tmp_path, CHATS, peft_config=config, beta=0.01)


@pytest.mark.parametrize("corrected", [True, False])
def test_the_importance_correction_scales_the_gradient(rollout, tmp_path, corrected):
    def norm(shift):
        func = rollout_func(rollout)

        def shifted(prompts, trainer):
            output = func(prompts, trainer)
            output["completion_ids"] = [[3 + row, 4] for row in range(len(prompts))]
            pairs = zip(output["prompt_ids"], output["completion_ids"], strict=True)
            output["logprobs"] = [(own_logprobs(trainer.model, *pair) + shift).tolist() for pair in pairs]
            return output

        options = {"vllm_importance_sampling_correction": corrected, "logging_steps": 1, "max_steps": 1}
        (trainer := make_trainer(shifted, tmp_path, **options)).train()
        assert not trainer.use_vllm
        return trainer.state.log_history[0]["grad_norm"]

    # Two tokens that were each twice as likely on the engines count a quarter.
    assert norm(math.log(2)) / norm(0) == pytest.approx(0.25 if corrected else 1, rel=1e-3)


def test_logprobs_of_another_kind_are_not_corrected_with(trl, tmp_path, caplog):
    with tr.Rollout([Scripted(lambda _: 1, logprobs="raw")]) as rollout:
        (trainer := make_trainer(rollout_func(rollout), tmp_path, logging_steps=1)).train()
    assert caplog.text.count("correction is not applied: the engines' logprobs are raw") == 1
    assert not any("importance" in key for key in trainer.state.log_history[0])


@pytest.fixture(scope="module")
def ahead(trl, tiny_model):
    with loopback.environment(), tr.Rollout([tr.engines.Local(str(tiny_model))], max_staleness=1) as rollout:
        yield rollout


def test_at_staleness_one_the_next_batch_is_made_during_a_step(ahead, tmp_path):
    from transformers import TrainerCallback

    func, first, weights, gaps = rollout_func(ahead), ahead.progress()["samples"], [], []

    def watched(prompts, trainer):
        output = func(prompts, trainer)
        assert output["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        weights.append(tiny.model())
        weights[-1].load_state_dict(trainer.model.state_dict())
        gaps.append([gap(output, model) for model in weights[-2:]])
        return output

    class Slow(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            wait_until(lambda: ahead.progress()["samples"] - first >= 8 * min(state.global_step + 2, 5))

    (trainer := make_trainer(watched, tmp_path, max_steps=5)).add_callback(Slow())
    trainer.train()  # over three epochs
    assert all(before < 1e-4 and now > 0.01 for before, now in gaps[1:]) and len(gaps) == 5
    assert ahead.progress()["samples"] - first == 40


@pytest.mark.parametrize("options", [{}, {"num_iterations": 2}], ids=["once", "reused"])
def test_further_ahead_and_after_resuming_no_batch_is_made_in_vain(trl, tmp_path, options):
    engine, asked = Scripted(lambda _: 1), []
    with tr.Rollout([engine], max_staleness=2) as rollout:
        func = rollout_func(rollout)

        def watched(prompts, trainer):
            asked.append(prompts)
            output = func(prompts, trainer)
            left = (trainer.state.max_steps - trainer.state.global_step) // trainer.num_iterations - 1
            wait_until(lambda: len(engine.requests) >= 8 * (len(asked) + min(left, 2)))
            assert len(engine.requests) == 8 * (len(asked) + min(left, 2))
            return output

        texts = [f"{row}?" for row in range(9)]
        make_trainer(watched, tmp_path, texts, save_strategy="steps", save_steps=2, **options).train()
        make_trainer(watched, tmp_path, texts, max_steps=8, **options).train(resume_from_checkpoint=True)
    assert len({request.seed for request in engine.requests}) == 8 * len(asked)


def test_prompts_that_cannot_be_foreseen_are_sampled_when_asked_for(trl, tmp_path, caplog):
    with tr.Rollout([engine := Scripted(lambda _: 1)], max_staleness=1) as rollout:
        trainer = make_trainer(rollout_func(rollout), tmp_path, TEXTS)
        count = itertools.count()
        trainer.train_dataset.set_transform(
            lambda rows: {"prompt": [str(next(count)) for _ in rows["prompt"]]}
        )
        trainer.train()
    assert caplog.text.count("max_staleness has no effect") == 1 and len(engine.requests) == 16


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


@pytest.mark.slow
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
    engine = Scripted(lambda _: 1)
    with tr.Rollout([engine], max_staleness=1) if main else contextlib.nullcontext() as rollout:
        func = rollout_func(rollout)

        def watched(prompts, trainer):
            output = func(prompts, trainer)
            assert output["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
            wait_until(lambda: not main or len(engine.requests) >= 8 * min(trainer.state.global_step + 2, 4))
            return output

        make_trainer(watched, out, max_steps=4, gradient_accumulation_steps=1, ddp_backend="gloo").train()
    assert len(engine.requests) == 32 * main
    Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(outputs))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
