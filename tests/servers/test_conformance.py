"""What every real engine must do with weights: `Local` in `make test`, and launched servers in their own targets.

One server of each kind lasts for all of these. Each test attaches a client of its own, and the last kills it.
"""

import asyncio
import os
from contextlib import ExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cpu_servers
import loopback
import psutil
import pytest
import tiny
import torch
from interrupts import halfway
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import tailrace as tr
from tailrace.engines import VLLM, Local, Request, SGLang
from tailrace.engines.servers import broadcast

ROOT = Path(__file__).parents[2]
PROMPT = [0, *(3 + number * number % 41 for number in range(150))]  # longer than a block of any prefix cache
SAMPLING = tr.Sampling(max_new_tokens=6, ignore_eos=True)
SERVERS = [pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("sglang", marks=pytest.mark.sglang)]
pytestmark = pytest.mark.timeout(900)


def model(seed=0, **sizes):
    """Its head is tied, and its attention heads have a width that every server's kernels take."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, **sizes}
    config = LlamaConfig(
        vocab_size=len(tiny.WORDS),
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=tiny.START,
        eos_token_id=tiny.END,
        **sizes,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return LlamaForCausalLM(config).eval()


def adapted(base, seed, **options):
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_alpha=8, target_modules=layers, init_lora_weights=False, **options)
        return get_peft_model(base, config).eval()


def forward(network, prompt, tokens, temperature=1.0):
    with torch.no_grad():
        logits = network(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])[:, 0].tolist()


def serves(rollout, network, temperature=1.0):
    batch = rollout.generate([PROMPT], n=2, sampling=replace(SAMPLING, temperature=temperature))
    pairs = zip(batch["response_ids"].tolist(), batch["logprobs"].tolist(), strict=True)
    return all(
        got == pytest.approx(forward(network, PROMPT, tokens, temperature), abs=1e-3) for tokens, got in pairs
    )


def launch(kind, folder):
    """The engine, and the variables that its server needs on a CPU."""
    python = ROOT / f".venv-{kind}/bin/python"
    if not python.exists():
        pytest.skip(f"there is no .venv-{kind}")
    args, variables = cpu_servers.settings(kind, python)
    server = VLLM if kind == "vllm" else SGLang
    return server.launch(folder, python=python, args=args, lora_rank=4), variables


class Subject:
    def __init__(self, kind, engine, rollout):
        self.kind, self.engine, self.rollout = kind, engine, rollout

    def client(self, **options):
        if self.kind == "local":
            pytest.skip("it is no server")
        engine = self.engine
        keys = {"admin_key": engine._admin_key} if self.kind == "sglang" else {}
        return type(engine)(engine._url, **{"api_key": engine._key, **keys, **options})

    def processes(self):
        return psutil.Process(self.engine._launcher._child._process.pid).children(recursive=True)


@pytest.fixture(scope="module", params=["local", *SERVERS])
def subject(request, tmp_path_factory):
    model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tiny.tokenizer().save_pretrained(folder)
    with ExitStack() as stack:
        if request.param == "local":
            engine = Local(folder, threads=1, device="cpu")
        else:
            engine, variables = launch(request.param, folder)
            stack.enter_context(loopback.environment())
            stack.enter_context(mock.patch.dict(os.environ, variables))
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start compiles thousands of modules
        yield Subject(request.param, engine, stack.enter_context(tr.Rollout([engine], patience=300)))


@pytest.fixture
def rollout(subject):
    subject.rollout.update_weights(model())
    return subject.rollout


def test_a_snapshot_and_a_folder(rollout, tmp_path):
    assert serves(rollout, model(), temperature=0.7)
    only_embeddings = model()
    only_embeddings.model.embed_tokens.weight.data = model(1).model.embed_tokens.weight.data
    for new in (only_embeddings, model(2)):
        assert not serves(rollout, new)
        rollout.update_weights(new)
        assert serves(rollout, new)
    model(3).save_pretrained(tmp_path)
    rollout.update_weights(tmp_path)
    assert serves(rollout, model(3))


def test_adapters_follow_each_other_on_the_last_whole_weights(rollout):
    rollout.update_weights(model(1))
    uneven = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}
    for seed, options in enumerate([{}, {}, uneven]):
        new = adapted(model(1), seed, **options)
        assert not serves(rollout, new)
        rollout.update_weights(new)
        assert serves(rollout, new)
    rollout.update_weights(model(2))
    assert serves(rollout, model(2))


def test_what_does_not_fit_is_refused_and_the_old_weights_serve(rollout, tmp_path):
    whole = dict(model(1).named_parameters())
    half = {name: tensor for name, tensor in whole.items() if ".layers.1." not in name}
    misnamed = {f"policy.{name}": tensor for name, tensor in whole.items()}
    others = [model(1, intermediate_size=128), model(1, num_hidden_layers=3)]
    model(1).save_pretrained(tmp_path / "half", state_dict=dict(half))
    model(1).save_pretrained(tmp_path / "misnamed", state_dict=dict(misnamed))
    others[0].save_pretrained(tmp_path / "other")
    adapter = adapted(model(1, intermediate_size=128), 0)
    for weights in (half.items(), misnamed.items(), *others, adapter, *tmp_path.iterdir()):
        with pytest.raises(tr.InputError, match=r"lacks|another model"):
            rollout.update_weights(weights)
    assert serves(rollout, model())


def test_the_drift_check_tells_models_apart(rollout):
    def drifted(network):
        logprobs = forward(network, PROMPT, tokens := [7, 8, 9, 30, 4])
        return bool(rollout.check_drift([PROMPT], [tokens], [logprobs], tolerance=1e-3).drifted)

    assert serves(rollout, model())  # so the prompt is cached
    assert (drifted(model()), drifted(model(1))) == (False, True)
    rollout.update_weights(new := adapted(model(), 0))
    assert (drifted(new), drifted(model())) == (False, True)


def test_sleep_and_a_paused_block(rollout):
    with rollout.asleep():
        rollout.update_weights(model(1))
    assert serves(rollout, model(1))
    rollout.update_weights(new := adapted(model(1), 0))
    for block in (rollout.asleep, rollout.paused):
        with block():
            pass
        assert serves(rollout, new)


def test_requests_that_servers_treat_differently(subject, rollout):
    async def main():
        async def collect(request):
            async with aclosing(engine.generate(request)) as stream:
                results = [result async for result in stream]
            return [token for result in results for token in result.tokens], results[-1]

        engine = subject.client()
        try:
            assert (await engine.start()).vocabulary == len(tiny.WORDS)
            request = Request(id="a" * 8, tokens=PROMPT, budget=40, sampling=replace(SAMPLING, temperature=2))
            tokens, _ = await collect(request)
            stopping = replace(request.sampling, stop_tokens=[tokens[5]])
            got, last = await collect(replace(request, id="b" * 8, sampling=stopping))
            assert (got, last.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")
            with pytest.raises(tr.InputError, match="vocabulary"):
                await collect(replace(request, id="c" * 8, tokens=[0, 10**6]))
            assert (await collect(replace(request, id="d" * 8, budget=1)))[1].cached_tokens >= 128
        finally:
            await engine.close()

    asyncio.run(main())
    with pytest.raises(tr.EngineError, match="401"):
        asyncio.run(subject.client(api_key="another").start())
    with tr.Rollout([subject.client(seeds=False)], n=64, sampling=SAMPLING) as unseeded:
        assert len(set(map(tuple, unseeded.generate([PROMPT])["response_ids"].tolist()))) > 1
    # More prompt tokens than one step reads, with seeds.
    assert len(rollout.generate([[3 + row, *PROMPT * 3] for row in range(24)], sampling=SAMPLING)) == 24


def test_a_broadcast_and_a_sender_that_is_killed(subject, rollout, monkeypatch):
    async def break_off():
        engine = subject.client(remote=True)
        try:
            await engine.start()
            with halfway(), pytest.raises(tr.EngineError):
                await engine.load_snapshot(tr.Weights.of(model(3)))
        finally:
            await engine.close()

    monkeypatch.setattr(broadcast, "BUCKET_BYTES", 100_000)  # which parts the layers that servers fuse
    with tr.Rollout([subject.client(remote=True)]) as remote:
        for new in [model(1), model(2)] + [adapted(model(2), 0)] * (subject.kind == "vllm"):
            remote.update_weights(new)
            assert serves(remote, new)
        with halfway(), pytest.raises(tr.EngineError):
            remote.update_weights(model(3))
        assert serves(remote, new)
        remote.update_weights(model(4))
        assert serves(remote, model(4))
    asyncio.run(break_off())
    with tr.Rollout([subject.client()]) as later:  # it learns of the mix from the server alone
        assert serves(later, model())


def test_a_server_that_is_killed_in_a_broadcast_comes_back(subject, rollout):
    subject.client()
    subject.engine._remote, processes = True, subject.processes()
    rollout.update_weights(model(1))
    with halfway(lambda _: processes[0].kill()), pytest.raises(tr.EngineError):
        rollout.update_weights(model(2))
    assert serves(rollout, model(1))
    assert not any(process.is_running() for process in processes)
    rollout.update_weights(model(3))
    assert serves(rollout, model(3))
    processes = subject.processes()
    rollout.close()
    assert not any(process.is_running() for process in processes)
