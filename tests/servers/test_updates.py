"""Snapshots, adapters, keys and sleep, against the fakes. test_conformance.py has the real servers."""

import asyncio
import json
import pickle
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import tiny
import torch
from fake_updates import UpdatableSGLang, UpdatableVLLM
from interrupts import halfway
from peft import LoraConfig, get_peft_model
from scripted import wait_until
from shared_memory import holders, inode

import tailrace as tr
from tailrace.engines import VLLM, Request, SGLang
from tailrace.engines.servers import broadcast, sender

PROMPT = [0, 5, 6, 40]


@pytest.fixture(params=[UpdatableVLLM, UpdatableSGLang], ids=["vllm", "sglang"])
def fake(request, tiny_model):
    with request.param(tiny_model) as server:
        yield server


def engine_for(fake, **options):
    return (VLLM if isinstance(fake, UpdatableVLLM) else SGLang)(fake.url, **options)


@asynccontextmanager
async def started(fake, **options):
    engine = engine_for(fake, **options)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.close()


def holds(tensors, wanted):
    return tensors.keys() == wanted.keys() and all(one.equal(wanted[name]) for name, one in tensors.items())


def adapted(r=4, **options):
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **options}
    return get_peft_model(tiny.model(), LoraConfig(r=r, **options))


def contents(weights):
    return {name: tensor for bucket in weights.buckets() for name, tensor in bucket}


def test_a_snapshot_is_loaded_during_a_pause_and_the_cache_is_emptied(fake):
    with tr.Rollout([engine_for(fake)]) as rollout:
        fake.log.clear()
        rollout.update_weights(new := tiny.model(1))
    assert holds(fake.tensors, new.state_dict())
    pause, _, flush, resume = fake.log
    assert ("pause" in pause, "cache" in flush, resume in ("/resume", "/continue_generation")) == (True,) * 3


def test_what_does_not_fit_is_refused_before_any_pause(fake, tmp_path):
    whole, wider = tiny.model(1).state_dict(), tiny.model(1)
    wider.resize_token_embeddings(64, mean_resizing=False)
    half = {name: tensor for name, tensor in whole.items() if ".layers.1." not in name}
    tiny.model(1).save_pretrained(tmp_path, state_dict=dict(half))
    with tr.Rollout([engine_for(fake)]) as rollout:
        fake.log.clear()
        for weights, words in [
            (tmp_path, "lacks 9"),
            (half.items(), "lacks 9"),
            ([(f"policy.{name}", tensor) for name, tensor in whole.items()], "policy"),
            (wider, "another model"),
            ({name: tensor.to(torch.int8) for name, tensor in whole.items()}, "quantized.* int8"),
            (adapted(r=16), "no adapter of rank 16.*--max-lora-rank 16"),
            (adapted(target_modules=["lm_head"]), "lm_head"),
        ]:
            with pytest.raises(tr.InputError, match=words):
                rollout.update_weights(weights)
        assert (fake.log, rollout.generate([PROMPT])["versions"].values.max()) == ([], 0)


def test_a_model_that_is_not_on_this_machine(fake, tiny_model, tmp_path, caplog):
    fake.origin, wider = "/elsewhere/model", tiny.model(1)
    wider.resize_token_embeddings(64, mean_resizing=False)
    wider.save_pretrained(tmp_path, state_dict={"lm_head.weight": wider.lm_head.weight})
    with tr.Rollout([engine_for(fake)]) as rollout, pytest.raises(tr.InputError, match="lacks"):
        rollout.update_weights(tmp_path)  # by its own config
    assert "config=" in caplog.text
    told = engine_for(fake, config=tiny_model)
    with tr.Rollout([told]) as rollout, pytest.raises(tr.InputError, match="another model"):
        rollout.update_weights(wider)
    with pytest.raises(tr.InputError, match=r"has no config\.json"):
        asyncio.run(engine_for(fake, config=tmp_path / "missing").start())


def test_a_token_outside_the_vocabulary_is_never_sent(fake):
    async def main():
        async with started(fake) as engine:
            sent = fake.calls[fake.GENERATE]
            with pytest.raises(tr.InputError, match="token 45 is outside the vocabulary of 45"):
                await anext(engine.generate(Request(id="a", tokens=[0, len(tiny.WORDS)], budget=1)))
            assert fake.calls[fake.GENERATE] == sent

    asyncio.run(main())


def test_each_adapter_has_a_new_name_and_replaces_the_last(fake):
    with tr.Rollout([engine_for(fake)]) as rollout:
        names, first = set(), tr.Weights.of(adapted())
        for weights in (first, tr.Weights.of(adapted()), first):
            rollout.update_weights(weights)
            rollout.generate([PROMPT])
            assert holds(fake.asked_adapter, contents(weights))
            assert len(fake.adapters) == 1
            names |= fake.adapters.keys()
        assert len(names) == 3
        fake.fault = "bad_adapter"
        with pytest.raises(tr.InputError, match="cannot be used"):
            rollout.update_weights(adapted())
        fake.fault = None
        rollout.generate([PROMPT])
        assert holds(fake.asked_adapter, contents(first))
        rollout.update_weights(tiny.model(1))
        rollout.generate([PROMPT])
        assert (fake.asked_adapter, fake.adapters) == (None, {})
        rollout.update_weights(first)
    assert not fake.adapters


def test_an_engine_that_lost_its_adapter_is_not_the_same_instance(tiny_model):
    async def main(fake):
        async with started(fake) as engine:
            await engine.load_adapter(tr.Weights.of(adapted()))
            await engine.close()
            assert (await engine.start()).instance is None

    with UpdatableVLLM(tiny_model) as fake:
        asyncio.run(main(fake))


@pytest.mark.slow
def test_a_broadcast_arrives_whole_and_one_that_breaks_off_is_undone(fake, monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", 10_000)
    mixed = tiny.model(1)
    mixed.model.layers[0].mlp.bfloat16()

    async def main():
        async with started(fake, remote=True) as engine:
            for model in (mixed, tiny.model(2)):
                await engine.load_snapshot(tr.Weights.of(model))
                assert holds(fake.tensors, model.state_dict())
            adapter = tr.Weights.of(adapted())
            if isinstance(engine, VLLM):
                await engine.load_adapter(adapter)
                assert holds(*fake.adapters.values(), contents(adapter))
            else:
                with pytest.raises(tr.InputError, match=r"on its machine, or merge it.*merge_and_unload"):
                    await engine.vet_weights(adapter)
            with halfway(), pytest.raises(tr.EngineError):
                await engine.load_snapshot(tr.Weights.of(tiny.model(3)))
            with pytest.raises(tr.EngineError):
                await engine.check()
        assert fake.paused
        async with started(fake):  # by a driver that knows nothing of it
            assert holds(fake.tensors, tiny.model().state_dict())

    asyncio.run(main())


MAKER = """
import pickle, sys, torch, tailrace as tr
pickle.dump(tr.Weights.of(torch.load(sys.argv[1])), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_broadcast_goes_on_if_the_maker_of_its_snapshot_is_killed(tiny_model, tmp_path):
    def kill(_):
        maker.kill()
        maker.wait()

    torch.save(state := tiny.model(1).state_dict(), path := tmp_path / "state.pt")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        UpdatableVLLM(tiny_model) as fake,
        subprocess.Popen([sys.executable, "-c", MAKER, path], **pipes) as maker,
    ):
        with tr.Rollout([engine_for(fake, remote=True)]) as rollout, halfway(kill, go_on=True):
            weights = pickle.load(maker.stdout)
            number = inode(weights)
            rollout.update_weights(weights)
            assert maker.returncode == -9 and holds(fake.tensors, state)
            del weights
            rollout.update_weights(tiny.model(2))
            wait_until(lambda: not holders(number))
        assert holds(fake.tensors, tiny.model(2).state_dict())


def test_the_sender_reads_a_bucket_while_the_one_before_travels(tmp_path):
    def post(data, root):
        log.append(f"post {(number := int(data[0]))}")
        return SimpleNamespace(wait=lambda: log.append(f"sent {number}"))

    log, path = [], tmp_path / "file"
    path.write_bytes(bytes([0, 1, 2]))
    sender._send(SimpleNamespace(broadcast=post), path, [(at, at + 1) for at in range(3)], "cpu")
    assert log == ["post 0", "post 1", "sent 0", "post 2", "sent 1", "sent 2"]


def test_a_vllm_without_the_extension_says_what_it_lacks(tmp_path, caplog):
    tied = tiny.model()
    tied.config.tie_word_embeddings, tied.lm_head.weight = True, tied.model.embed_tokens.weight
    tied.save_pretrained(tmp_path)
    with UpdatableVLLM(tmp_path, extended=False) as fake:
        for remote, words in [(True, "broadcast only with"), (False, "tied head")]:
            with tr.Rollout([VLLM(fake.url, remote=remote)]) as rollout:
                with pytest.raises(tr.InputError, match=f"{words}.* --worker-extension-cls"):
                    rollout.update_weights(tied)
                rollout.update_weights(tmp_path)
    assert "tied head" in caplog.text


def test_sleep_and_paused_blocks(fake):
    fake.device_type = "cuda"
    with tr.Rollout([engine_for(fake)]) as rollout:
        with pytest.raises(tr.InputError, match="start it with --enable-"), rollout.asleep():
            pass
        fake.log.clear()
        with rollout.paused():
            fake.weights = "synced"
        assert fake.cached == "synced"
    fake.sleeps = True
    with tr.Rollout([engine_for(fake)]) as rollout:
        with rollout.asleep():
            rollout.update_weights(new := tiny.model(1))
            assert fake.asleep
        assert holds(fake.tensors, new.state_dict())
        assert len(rollout.generate([PROMPT])) == 1


@pytest.mark.parametrize("level", [1, 2])
def test_start_wakes_a_sleeper(fake, level):
    fake.sleeps, fake.asleep = True, level
    with tr.Rollout([engine_for(fake)]):
        assert not fake.asleep
    assert bool(fake.tensors) == (level == 2 and isinstance(fake, UpdatableVLLM))  # whose weights were gone


def test_sglang_has_a_second_key(tiny_model, monkeypatch):
    with UpdatableSGLang(tiny_model, key="plain-key", admin_key="admin-key") as fake:
        with tr.Rollout([SGLang(fake.url, api_key="plain-key")]) as rollout:
            with pytest.raises(tr.InputError, match=r"--admin-api-key.*admin_key or in SGLANG_ADMIN_API_KEY"):
                rollout.update_weights(tiny_model)
            assert len(rollout.generate([PROMPT])) == 1
        given = SGLang(fake.url, api_key="plain-key", admin_key="admin-key")
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin-key")
        for engine in (given, SGLang(fake.url, api_key="plain-key")):
            fake.tensors.clear()
            with tr.Rollout([engine]) as rollout:
                rollout.update_weights(tiny_model)
            assert fake.tensors


def test_seeds_can_be_left_out(fake):
    with tr.Rollout([engine_for(fake, seeds=False)]) as rollout:
        rollout.generate([PROMPT])
    assert 'seed": ' not in json.dumps(fake.latest).replace('"seed": null', "")


def test_buckets_are_bounded_and_cover_the_snapshot(monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", 100)
    sizes = {"a": 10, "b": 10, "c": 10, "large": 100, "d": 1}
    weights = tr.Weights.of([(name, torch.ones(size)) for name, size in sizes.items()])
    buckets = broadcast.buckets_of(weights)
    assert [name for bucket in buckets for name in bucket] == list(weights.specs)
    assert all(sum(one.nbytes for one in bucket.values()) <= 100 or len(bucket) == 1 for bucket in buckets)
    assert len(buckets) < len(sizes)
