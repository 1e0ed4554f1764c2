"""The local engine takes snapshots and adapters, sleeps, and scores given tokens."""

import copy

import pytest
import tiny
import torch
import transformers
from architectures import SUPPORTED, build, forward_logprobs, prompt

import tailrace as tr
from tailrace.engines.local.model import Model
from tailrace.engines.local.runner import Runner

pytestmark = pytest.mark.slow

peft = pytest.importorskip("peft")

TOKENS = prompt(20)


def changed(network):
    network = copy.deepcopy(network)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


def adapted(network, targets="all-linear", rank=2):
    config = peft.LoraConfig(r=rank, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(network), config).eval()


def expected(network, tokens=TOKENS):
    return pytest.approx(forward_logprobs(network, tokens[:1], tokens[1:]), abs=3e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "qwen3_moe"])
def test_snapshots_and_adapters_in_any_order(kind, tmp_path, monkeypatch):
    (first := build(kind, SUPPORTED[kind])).save_pretrained(tmp_path)
    runner = Runner(
        Model(str(tmp_path), dtype=None, device=torch.device("cpu")), max_sequences=1, max_tokens=32
    )
    second = changed(first)
    embedding = next(name for name, layer in first.named_modules() if isinstance(layer, torch.nn.Embedding))
    linear = ["q_proj", "o_proj"] if kind == "qwen3_moe" else "all-linear"
    networks = [adapted(first, linear), second, adapted(second, linear), adapted(second, linear)]
    networks += [adapted(second, [embedding] + ["k_proj", "lm_head"] * (kind == "llama"), 4), changed(first)]
    with monkeypatch.context() as patch:
        if kind != "qwen3_moe":  # whose experts transformers must join
            patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
        for network in networks:
            runner.load_weights(weights := tr.Weights.of(network))
            (file,) = weights.folder.glob("*.safetensors")
            file.write_bytes(b"")  # nothing may go on reading the shared memory
            assert runner.logprobs(TOKENS) == expected(network)
    runner.load_weights(tr.Weights.of(networks[0]))
    runner.load_weights(str(tmp_path))
    assert runner.logprobs(TOKENS) == expected(first)


def test_another_precision_and_a_long_text(tmp_path):
    (network := build("llama", SUPPORTED["llama"])).save_pretrained(tmp_path)
    runner = Runner(
        Model(str(tmp_path), dtype=None, device=torch.device("cpu")), max_sequences=1, max_tokens=32
    )
    runner.load_weights(tr.Weights.of(network := changed(network).bfloat16()))
    exact = build("llama", SUPPORTED["llama"])
    exact.load_state_dict(network.state_dict())
    assert runner.logprobs(prompt(300)) == expected(exact, prompt(300))


@pytest.fixture(scope="module")
def pool(tiny_model):
    engines = [tr.engines.Local(tiny_model, threads=1) for _ in range(2)]
    sampling = tr.Sampling(max_new_tokens=4, ignore_eos=True)
    with tr.Rollout(engines, n=4, sampling=sampling, max_staleness=1) as rollout:
        yield rollout, engines


def assert_serves(rollout, network):
    batch = rollout.generate([TOKENS] * 2)
    for response, logprobs in zip(batch["response_ids"].tolist(), batch["logprobs"].tolist(), strict=True):
        assert logprobs == pytest.approx(forward_logprobs(network, TOKENS, response), abs=3e-4)
    return int(batch["versions"].values[0])


def test_updates_refusals_and_drift(pool, tmp_path):
    rollout, engines = pool
    for network in tiny.model(1), adapted(tiny.model(1)):
        rollout.update_weights(network)
        version = assert_serves(rollout, network)
    state = tiny.model(2).state_dict()
    tiny.model(2).save_pretrained(tmp_path / "twice")
    tiny.model(3).save_pretrained(tmp_path / "twice", max_shard_size="20KB")
    tiny.model(2).save_pretrained(tmp_path / "half", state_dict=dict(list(state.items())[:9]))
    for wrong, reason in [
        (list(state.items())[:9], "lacks 12"),
        ({f"policy.{name}": one for name, one in state.items()}, "lacks 21"),
        (build("qwen3", SUPPORTED["qwen3"]), "another model"),
        (adapted(build("qwen3", SUPPORTED["qwen3"])), "another model"),
        (tmp_path / "twice", "two saves"),
        (tmp_path / "half", "lacks 12"),
    ]:
        with pytest.raises(tr.InputError, match=reason):
            rollout.update_weights(wrong)
    assert assert_serves(rollout, network) == version and rollout.metrics["weights/idle_seconds"] == 0

    reference = [TOKENS[:5]], [TOKENS[5:]], [forward_logprobs(network, TOKENS[:5], TOKENS[5:])]
    drift = rollout.check_drift(*reference, tolerance=1e-4)
    assert drift.ok and list(drift.gaps) == [0, 1]
    rollout._started[0].run(engines[1].load_snapshot(tr.Weights.of(state)))
    drift = rollout.check_drift(*reference)
    assert drift.drifted == [1] and not drift.ok and "engine 1 DIFFERS" in str(drift)


def test_a_paused_block_empties_the_cache(pool):
    rollout, _ = pool
    for _ in range(2):
        rollout.generate([TOKENS] * 8)
    assert rollout.metrics["cached_tokens"]
    with rollout.paused():
        pass
    rollout.generate([TOKENS], n=1)
    assert not rollout.metrics["cached_tokens"]


def test_engines_wake_with_the_new_weights(pool):
    rollout, _ = pool
    rollout.update_weights(tiny.model(4))
    version = assert_serves(rollout, tiny.model(4))
    with rollout.asleep():
        pass
    assert assert_serves(rollout, tiny.model(4)) == version
    with rollout.asleep():
        with pytest.raises(tr.InputError, match="lacks"):
            rollout.update_weights({"lm_head.bias": torch.ones(2)})
        rollout.update_weights(tiny.model(5))
        rollout.update_weights(network := adapted(tiny.model(5)))
    assert assert_serves(rollout, network) == version + 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2), (1, 0)])
def test_layers_that_are_neighbours_in_memory_are_packed_like_others(order, dtype):
    from tailrace.engines.local.linear import packed

    memory, rows = torch.randn(3, 8, 4, dtype=dtype), torch.randn(2, 4, dtype=dtype)
    layers = [torch.nn.Linear(4, 8, bias=False) for _ in order]
    for layer, place in zip(layers, order, strict=True):
        layer.weight.data = memory[place]
    expected, joined = torch.cat([layer(rows) for layer in layers], 1), packed(*layers)
    memory.zero_()
    torch.testing.assert_close(joined(rows), expected)
