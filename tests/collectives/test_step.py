"""The whole step, on several ranks and in parts, has the gradient of the batch's rows run one by one."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from steps import TEMPERATURE, TOKENS, assert_near, gradient, network, one_by_one, rollout
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tailrace import Batch, InputError, Ragged
from tailrace.balance import attention_cost
from tailrace.collectives import gather_lists, micro_batches, rebalance
from tailrace.training import divide_gradients, model_logprobs, policy_loss, prepare


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def wrapped(model, how, group, **options):
    model.to(device())
    if how == "DDP":
        return DistributedDataParallel(model, process_group=group, **options)
    mesh = DeviceMesh.from_group(group, device())
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    head = [] if model.config.tie_word_embeddings else [model.get_output_embeddings()]
    for module in [*layers, *head, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def reference(model, mode):
    batch = prepare(rollout(), mode=mode)
    policy_loss(one_by_one(model, batch)["logprobs"], batch).backward()
    return gradient(model)


@functools.cache
def expected(kind, mode):
    return reference(network(kind), mode)


def backward(model, batch, group):
    parts = micro_batches(batch, group, by=TOKENS, max_tokens=30, together="group")
    for part in parts:
        waits = isinstance(model, DistributedDataParallel) and part is not parts[-1]
        with model.no_sync() if waits else contextlib.nullcontext():
            policy_loss(model_logprobs(model, part, temperature=TEMPERATURE)["logprobs"], part).backward()


def whole(model, mode, group):
    """Rows are dealt out, so that an episode's rows are on different ranks."""
    own = rollout()[group.rank() :: group.size()]
    backward(model, prepare(own, mode=mode, averaged_over=group.size(), across=group), group)
    return gradient(model)


def in_parts(model, mode, group):
    """Rank 0 has each part. With fewer groups than ranks, some ranks get no row."""
    batch, total = rollout(), 0
    for part in (batch[batch["group"] == 0], batch[batch["group"] > 0]):
        part = prepare(part, mode=mode, averaged_over=group.size(), partial=True)
        own = rebalance(part[: 0 if group.rank() else None], group, by=TOKENS, together="group").batch
        backward(model, own, group)
        total += own.info["denominator"]
    divide_gradients(model, total)
    return gradient(model)


@pytest.mark.slow
@pytest.mark.parametrize("group", [1, 2, 3], indirect=True)
@pytest.mark.parametrize("how", ["DDP", "FSDP2"])
@pytest.mark.parametrize(("kind", "mode"), [("qwen2", "token"), ("lfm2", "sequence")])
def test_whole_and_in_parts(group, how, kind, mode):
    model = network(kind).train()
    model.gradient_checkpointing_enable()
    model = wrapped(model, how, group)
    for step in (whole, in_parts):
        assert_near(step(model, mode, group), expected(kind, mode))


@pytest.mark.slow
@pytest.mark.parametrize("group", [2], indirect=True)
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "bloom"])
def test_capped_logits_sinks_and_tied_weights_under_fsdp(group, kind):
    assert_near(whole(wrapped(network(kind), "FSDP2", group), "token", group), expected(kind, "token"))


@pytest.mark.slow
@pytest.mark.parametrize("group", [2], indirect=True)
@pytest.mark.parametrize("how", ["DDP", "FSDP2"])
def test_lora(group, how):
    import peft

    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(network("qwen3"), config).double()

    options = {"find_unused_parameters": True} if how == "DDP" else {}
    assert_near(
        whole(wrapped(adapted(), how, group, **options), "token", group), reference(adapted(), "token")
    )


@pytest.mark.slow
@pytest.mark.parametrize("group", [2], indirect=True)
def test_mixed_precision_does_not_round_the_logprobs(group):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    model = wrapped(network("llama", torch.float32), "FSDP2", group, mp_policy=policy)
    with torch.no_grad():
        logprobs = model_logprobs(model, rollout())["logprobs"].values
    assert logprobs.dtype == torch.float32 and (logprobs != logprobs.bfloat16()).any()
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_near(whole(model, "token", group), expected("llama", "token"), 0.2)


def siblings(groups, prompts, responses):
    prompts = Ragged.from_list([[token] * length for token, length in prompts])
    responses = Ragged.from_lengths(torch.ones(sum(responses), dtype=torch.long), responses)
    columns = {"prompt_ids": prompts, "response_ids": responses, "group": groups}
    return Batch(columns, ids=map(str, range(len(groups))))


def cut(batch, **options):
    parts = micro_batches(batch, by=TOKENS, together="group", **options)
    assert parts.restore(list(parts)).equals(batch)
    return sorted(sorted(map(int, part.ids)) for part in parts)


@pytest.mark.parametrize("cost", [None, attention_cost(8)])
def test_a_shared_prompt_counts_once(cost):
    batch = siblings(list("ababab"), [(1, 10), (2, 10)] * 3, [2] * 6)
    assert cut(batch, max_tokens=16, cost=cost) == [[0, 2, 4], [1, 3, 5]]
    assert cut(batch, max_tokens=32, cost=cost) == [list(range(6))]
    assert cut(batch, max_tokens=15, cost=cost) == [[0, 2], [1, 3], [4], [5]]
    with pytest.raises(InputError, match="row 0 has 12 tokens, more than max_tokens=11"):
        cut(batch, max_tokens=11)


@pytest.mark.parametrize("seed", range(20))
def test_max_tokens_holds_and_only_a_group_too_big_is_split(seed):
    def tokens(rows):
        return sum(map(len, set(map(tuple, rows["prompt_ids"].tolist())))) + len(rows["response_ids"].values)

    random = np.random.default_rng(seed)
    groups = random.integers(0, 6, 20)
    batch = siblings(
        groups, [(random.integers(2), 3 + group) for group in groups], random.integers(0, 12, 20)
    )
    parts = [batch.take(rows) for rows in cut(batch, max_tokens=32)]
    assert max(map(tokens, parts)) <= 32
    for label, rows in batch.group_by("group").items():
        assert (sum(label in part["group"] for part in parts) == 1) == (tokens(rows) <= 32)


@pytest.mark.slow
@pytest.mark.parametrize("group", [2], indirect=True)
def test_rebalancing_keeps_groups_whole_and_counts_their_prompt_once(group):
    # With its prompt once, group a has 14 tokens, as b and c have together.
    batch = siblings([*"aaaabc"], [(1, 10)] * 4 + [(2, 1), (3, 1)], [1] * 4 + [6, 6])
    own = batch[group.rank() :: 2]
    moved = rebalance(own, group, by=TOKENS, together="group")
    assert sorted(gather_lists(["".join(sorted(moved.batch["group"]))], group)) == ["aaaa", "bc"]
    assert moved.restore(moved.batch).equals(own)
    assert not len(rebalance(Batch(), group, by=TOKENS, together="group").batch)


@pytest.mark.parametrize("call", [micro_batches, rebalance])
def test_together_must_name_labels(call):
    for together, message in [
        ("grp", "one of the columns"),
        (True, "one of the columns"),
        ("reward", "integers"),
    ]:
        with pytest.raises(InputError, match=message):
            call(rollout(), by=TOKENS, together=together)
