"""However a batch is split, the gradient is that of the padded, unsplit batch."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from tailrace import Batch, Ragged
from tailrace.collectives import gather_lists, micro_batches, rebalance
from tailrace.training import group_advantages, loss_weights, packed_inputs, per_token, response_logprobs

pytestmark = pytest.mark.slow

BY = ["prompt_ids", "response_ids"]
TEMPERATURE, DENOMINATOR = 0.7, 100


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def policy():
    """The tiny Llama, with torch's norm in place of its own, which rounds to float32."""
    model = tiny.model()
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "LlamaRMSNorm":
            model.set_submodule(name, torch.nn.RMSNorm(module.weight.shape, 1e-6))
    return model.to(device(), torch.float64)


def rollout():
    """Rows with 1, 3, 8 and 20 tokens to train on, some masked ones between, and a row that has none."""
    random = np.random.default_rng(0)
    mask = Ragged.from_list(
        [[1], [1, 0, 1, 1], [1] * 8, [1] * 10 + [0, 0] + [1] * 10, [0, 0]], dtype=torch.bool
    )
    columns = {
        "prompt_ids": Ragged.from_lengths(random.integers(3, 40, 15), [3, 1, 5, 2, 4]),
        "response_ids": mask.with_values(random.integers(3, 40, len(mask.values))),
        "response_mask": mask,
        "logprobs": mask.with_values(random.normal(-4.5, 0.5, len(mask.values))),
        "group": torch.tensor([0, 1, 0, 1, 1]),
        "reward": random.random(5),
    }
    return Batch(columns, ids=list("abcde")).to(device())


def clipped(logprobs, old, advantages):
    ratio = (logprobs - old).exp()
    return -(ratio * advantages).minimum(ratio.clamp(0.8, 1.2) * advantages)


def gradient(model):
    return parameters_to_vector([parameter.grad for parameter in model.parameters()])


@functools.cache
def padded_gradient(mode):
    model, batch = policy(), rollout()
    prompts = batch["prompt_ids"]
    tokens, real = prompts.join(batch["response_ids"]).to_padded()
    logits = model(tokens, attention_mask=real).logits[:, :-1] / TEMPERATURE
    logprobs = logits.log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
    old, mask = (
        prompts.with_values(prompts.values * 0.0).to(torch.float64).join(batch[name].to(torch.float64))
        for name in ("logprobs", "response_mask")
    )
    old, mask = old.to_padded()[0][:, 1:], mask.to_padded()[0][:, 1:]
    siblings = [batch["reward"][batch["group"] == label] for label in batch["group"]]
    advantages = torch.stack(
        [
            (own - all_.mean()) / (all_.std() + 1e-6)
            for own, all_ in zip(batch["reward"], siblings, strict=True)
        ]
    )
    sums, counts = (clipped(logprobs, old, advantages[:, None]) * mask).sum(1), mask.sum(1)
    losses = {
        "token": sums.sum() / counts.sum(),
        "sequence": (sums[:4] / counts[:4]).mean(),
        "constant": sums.sum() / DENOMINATOR,
    }
    losses[mode].backward()
    return gradient(model)


def prepare(batch, mode, averaged_over, across=None):
    advantages = group_advantages(batch["reward"], batch["group"], across=across)
    weights = loss_weights(
        batch["response_mask"],
        mode=mode,
        denominator=DENOMINATOR if mode == "constant" else None,
        averaged_over=averaged_over,
        across=across,
        dtype=torch.float64,
    )
    return batch.with_columns(advantages=per_token(advantages, batch["response_ids"]), weights=weights)


def backward(model, steps):
    model.zero_grad()
    for part in steps:
        waits = isinstance(model, DistributedDataParallel) and part is not steps[-1]
        with model.no_sync() if waits else contextlib.nullcontext():
            prompts, responses = part["prompt_ids"], part["response_ids"]
            logits = model(**packed_inputs(prompts, responses)).logits
            logprobs = response_logprobs(logits, prompts, responses, temperature=TEMPERATURE)
            losses = clipped(logprobs.values, part["logprobs"].values, part["advantages"].values)
            (part["weights"].values * losses).sum().backward()
    return gradient(model)


@pytest.mark.parametrize("group", [1, 2, 3], indirect=True)
@pytest.mark.parametrize("mode", ["token", "sequence", "constant"])
@pytest.mark.parametrize("averages", [True, False], ids=["DDP", "summed"])
def test_the_gradient_is_the_unsplit_batchs(group, mode, averages):
    expected, batch, rank, size = padded_gradient(mode), rollout(), group.rank(), group.size()
    assert expected.abs().max() > 0.01
    model = DistributedDataParallel(policy(), process_group=group) if averages else policy()
    averaged_over = size if averages else 1
    dealt = np.arange(5) % size == rank
    lopsided = np.arange(5) % max(size - 1, 1) == rank  # the last of several ranks is empty
    shares = [
        prepare(batch, mode, averaged_over)[dealt],
        prepare(batch[lopsided], mode, averaged_over, group),
    ]
    balanced = rebalance(shares[1], group, by=BY).batch
    for own, count in [*itertools.product(shares, [1, 4]), (balanced, 2)]:
        steps = micro_batches(own, group, by=BY, min_steps=count)
        assert len(steps) == count
        found = backward(model, steps)
        if not averages:
            dist.all_reduce(found, group=group)
        torch.testing.assert_close(found, expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize("group", [2], indirect=True)
def test_a_batch_that_is_all_masked_has_no_gradient(group):
    batch = rollout()[group.rank() :: 2]
    mask = batch["response_mask"]
    own = prepare(
        batch.with_columns(response_mask=mask.with_values(mask.values & False)), "sequence", 2, group
    )
    found = backward(DistributedDataParallel(policy(), process_group=group), micro_batches(own, group, by=BY))
    assert gather_lists([found.abs().max().item()], group) == [0, 0]
