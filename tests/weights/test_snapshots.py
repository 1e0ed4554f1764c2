"""What a snapshot holds, who can open it, and when its memory is freed."""

import copy
import os
import pickle
import resource
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from architectures import LIKE_LLAMA, SUPPORTED, build
from safetensors.torch import load_file
from scripted import wait_until
from shared_memory import holders, inode, open_snapshots

import tailrace as tr
from tailrace.weights import Outline, memory, weight_files, writer

peft = pytest.importorskip("peft")


def tensors(weights, **options):
    return {name: tensor for bucket in weights.buckets(**options) for name, tensor in bucket}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


@pytest.mark.parametrize("kind", SUPPORTED)
def test_it_holds_what_save_pretrained_writes(kind, tmp_path):
    (network := build(kind, SUPPORTED[kind])).save_pretrained(tmp_path)
    weights = tr.Weights.of(network, bucket_bytes=1000)
    assert_same(tensors(weights), load_file(tmp_path / "model.safetensors"))
    again = transformers.AutoModelForCausalLM.from_pretrained(weights.folder)
    assert_same(again.state_dict(), network.state_dict())
    assert_same(tensors(tr.Weights.of(again)), tensors(weights))
    for source in weights, tmp_path:
        Outline.read(str(tmp_path)).check(source)


def test_wrappers_change_no_name_and_training_changes_no_snapshot():
    network = tiny.model()
    expected = copy.deepcopy(network.state_dict())
    network.model.layers[0] = torch.compile(network.model.layers[0], backend="eager")
    wrapped = torch.nn.DataParallel(torch.compile(network, backend="eager"))
    snapshots = [tr.Weights.of(one) for one in (wrapped, network.named_parameters(), network.state_dict())]
    for parameter in network.parameters():
        parameter.data.zero_()
    for weights in snapshots:
        assert_same(tensors(weights), expected)


def test_odd_tensors_and_many_of_them():
    given = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "transposed": torch.randn(5, 6).double().T,
        "strided": torch.arange(8)[::2],
        **{f"expert.{'x' * 100}.{number}": torch.full((2,), number) for number in range(2000)},
    }
    weights = tr.Weights.of(iter(given.items()), bucket_bytes=50)
    assert_same(tensors(weights), given)
    assert_same(load_file(weights.folder / "model.safetensors"), given)
    assert weights.nbytes == sum(tensor.nbytes for tensor in given.values())
    assert all(
        len(bucket) == 1 or sum(one.nbytes for _, one in bucket) <= 64 for bucket in weights.buckets(64)
    )


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (3, "not 3"),
        ("folder", "not 'folder'"),
        ([], "no tensors"),
        (torch.nn.Linear(1, 1).parameters(), "no such pair"),
        ([("a", torch.ones(2))] * 2, "two tensors named 'a'"),
        ([("a", torch.ones(2, device="meta"))], "meta device"),
        ([("a", torch.ones(2, dtype=torch.complex64))], "complex64"),
    ],
)
def test_what_is_no_model_is_refused(given, reason):
    with pytest.raises(tr.InputError, match=reason):
        tr.Weights.of(given)


def test_too_little_shared_memory():
    with pytest.raises(tr.InputError, match=r"too little shared memory.*MB are free"):
        tr.Weights.of([("huge", torch.zeros(1).expand(1 << 24, 1 << 24))])
    limits, network = resource.getrlimit(resource.RLIMIT_FSIZE), tiny.model()
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))  # the write itself fails, halfway
    try:
        with pytest.raises(tr.InputError, match="too little shared memory"):
            tr.Weights.of(network)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_large_model_whose_pages_a_second_thread_allocates():
    network = torch.nn.Sequential(*(torch.nn.Linear(1000, 1001) for _ in range(6)))
    weights = tr.Weights.of(network)
    assert weights.nbytes > writer.LARGE
    assert_same(load_file(weights.folder / "model.safetensors"), network.state_dict())


def test_an_error_halfway_keeps_no_memory_though_its_traceback_is_kept():
    def pairs():
        yield "a", torch.ones(2)
        begun.extend(open_snapshots() - before)
        raise KeyboardInterrupt

    before, begun = open_snapshots(), []
    with pytest.raises(KeyboardInterrupt) as caught:
        tr.Weights.of(pairs())
    (number,) = begun
    wait_until(lambda: caught.tb and not holders(number))


def test_only_weights_of_makes_one():
    with pytest.raises(tr.InputError, match=r"Weights\.of"):
        tr.Weights(tiny.model())


def test_it_is_private_and_goes_with_its_last_handle():
    weights = tr.Weights.of(tiny.model())
    folder, number, other = weights.folder, inode(weights), copy.deepcopy(weights)
    assert not (folder.stat().st_mode | (folder / "model.safetensors").stat().st_mode) & 0o077
    del weights
    assert holders(number) and tensors(other)
    del other
    wait_until(lambda: not holders(number) and not folder.exists())


def test_pickles_that_nobody_reads_hold_only_the_latest_snapshots():
    sent = [pickle.dumps(tr.Weights.of({"a": torch.ones(2)})) for _ in range(memory.UNREAD + 1)]
    tr.Weights.of({"a": torch.ones(2)})  # which waits until what was let go is closed
    first, *others = map(pickle.loads, sent)
    assert all(weights.specs for weights in others)
    with pytest.raises(tr.InputError, match="was gone"):
        first.folder  # noqa: B018


def test_a_handle_passes_through_another_machine_but_does_not_open_there(monkeypatch):
    sent = pickle.dumps(tr.Weights.of({"a": torch.ones(2)}))
    with monkeypatch.context() as elsewhere:
        for module in memory, tr.weights.snapshot:
            elsewhere.setattr(module, "machine", lambda: "another")
        elsewhere.setattr(memory, "_held", {})
        with pytest.raises(tr.InputError, match="another machine"):
            pickle.loads(sent).folder  # noqa: B018
        sent = pickle.dumps(pickle.loads(sent))
    assert pickle.loads(sent).specs["a"].shape == (2,)


MAKER = """
import pickle, sys, torch, tailrace as tr
kept = tr.Weights.of({"a": torch.zeros(2)})
pickle.dump((tr.Weights.of({"a": torch.arange(1e6)}), kept.folder), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_handle_outlives_its_maker_and_a_kill_leaves_no_memory():
    with subprocess.Popen(
        [sys.executable, "-c", MAKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as maker:
        try:
            weights, left = pickle.load(maker.stdout)
            wait_until(lambda: maker.pid not in holders(inode(weights)))
            # Without a name, nothing but a live process can keep it.
            assert (left / "model.safetensors").stat().st_nlink == 0
        finally:
            maker.kill()
    assert torch.equal(tensors(weights)["a"], torch.arange(1e6))
    assert len(pickle.dumps(weights)) < 1000
    tr.Weights.of({"a": torch.zeros(2)}).folder  # noqa: B018
    assert not os.path.lexists(left)


def test_of_a_peft_model_only_the_adapter_travels_and_peft_reads_it():
    options = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    network = peft.get_peft_model(tiny.model(), config, adapter_name="policy")
    weights = tr.Weights.of(torch.compile(network, backend="eager"))
    assert weights.adapter["r"] == 4 and all(".lora_" in name for name in weights.specs)
    again, tokens = peft.PeftModel.from_pretrained(tiny.model(), weights.folder), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(again(tokens).logits, network(tokens).logits, atol=1e-4, rtol=0)
    Outline.of(tiny.model()).check(weights)
    with pytest.raises(tr.InputError, match="for another model"):
        Outline.of(build("qwen3", SUPPORTED["qwen3"])).check(weights)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({}, "a trainable .*norm"),
    ],
)
def test_an_adapter_that_would_leave_something_behind_is_refused(options, reason):
    network = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"], **options))
    network.base_model.model.model.norm.requires_grad_(not options)
    with pytest.raises(tr.InputError, match=reason):
        tr.Weights.of(network)


def test_an_outline_refuses_all_but_its_own_model():
    network = build("llama", options := {**LIKE_LLAMA, "tie_word_embeddings": True})
    outline, state = Outline.of(network), network.state_dict()
    for fitting in network, state, state | {"v_head.weight": torch.ones(2)}:
        outline.check(tr.Weights.of(fitting))
    for other, reason in [
        ({name: one for name, one in state.items() if ".1." not in name}, "lacks 9 of"),
        ({f"policy.{name}": one for name, one in state.items()}, "lacks .* it has 'policy"),
        (build("llama", options | {"intermediate_size": 32}), r"is \(32, 32\) there"),
        (build("llama", options | {"num_hidden_layers": 3}), "which has 'model.layers.2"),
        (build("llama", LIKE_LLAMA), "tied here"),
        (build("mistral", options), "a 'mistral'"),
        (state | {"model.norm.weight": state["model.norm.weight"].int()}, "quantized.*norm"),
    ]:
        with pytest.raises(tr.InputError, match=reason):
            outline.check(tr.Weights.of(other))


def test_a_folder_that_was_saved_to_twice(tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(weight_files(tmp_path)) > 1
    tiny.model().save_pretrained(tmp_path)
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]
    tiny.model().save_pretrained(tmp_path, max_shard_size="20KB")
    with pytest.raises(tr.InputError, match=r"two saves, model\.safetensors"):
        weight_files(tmp_path)
