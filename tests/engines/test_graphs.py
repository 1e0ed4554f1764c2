"""Fixed-shape steps against plain ones: as CUDA graphs on a GPU, or else under TRITON_INTERPRET=1."""

import os
import sys

import pytest
import tiny
import torch
import transformers

from tailrace import Sampling
from tailrace.engines import Request, local
from tailrace.engines.local.attention import PlainStep, Span
from tailrace.engines.local.batcher import Batcher
from tailrace.engines.local.cache import PAGE
from tailrace.engines.local.drafts import Drafter
from tailrace.engines.local.graphs import Graphs, start_graphs
from tailrace.engines.local.model import Model
from tailrace.engines.local.runner import Runner

pytestmark = pytest.mark.triton
DEVICE = torch.device(
    "cuda" if torch.cuda.is_available() and not os.environ.get("TRITON_INTERPRET") else "cpu"
)
TEXT = [3 + index**2 % 37 for index in range(64)]
SMALL = {
    "vocab_size": len(tiny.WORDS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": tiny.START,
    "eos_token_id": tiny.END,
    "pad_token_id": None,
}
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
KINDS = {
    "gemma3_text": {**SLIDING, "num_key_value_heads": 1, "head_dim": 8},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": {**LATENT, "num_key_value_heads": 2},
}


@pytest.fixture(autouse=True)
def kernel():
    pytest.importorskip("triton")
    if DEVICE.type == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("without a GPU, Triton needs TRITON_INTERPRET=1")
    from tailrace.engines.local import kernel

    return kernel


@pytest.fixture
def model(tiny_model):
    return Model(str(tiny_model), dtype="float32", device=DEVICE)


def start(model, count=8, max_sequences=2, max_tokens=4):
    pages = model.new_pages(count)
    # A NaN in fresh memory would pass for one that a kernel wrote. `Pages` must clear page 0 itself.
    with torch.inference_mode():
        pages.clear(range(1, count))
    return start_graphs(model, pages, max_sequences=max_sequences, max_tokens=max_tokens), pages


def span(start, end, table):
    return Span(TEXT[start:end], start, table, end - start)


@torch.inference_mode()
def assert_steps_agree(model, graphs, pages, prompts, steps):
    ours = model.new_pages(pages.count)
    for each in pages, ours:
        each.clear(range(1, pages.count))
        model.run(PlainStep(each, prompts))
    for spans in steps:
        torch.testing.assert_close(
            graphs.forward(spans), model.run(PlainStep(ours, spans)), atol=1e-4, rtol=0
        )


def test_steps_of_every_size_with_drafts_and_a_shared_page(model):
    graphs, pages = start(model, max_sequences=3, max_tokens=6)
    first, sibling, short = [5, 2, 7], [5, 1], [4]
    steps = [
        [span(30, 33, first), span(16, 18, sibling), span(0, 1, short)],
        [span(18, 19, sibling), span(31, 33, first)],  # the draft was refused, and is overwritten
        [span(1, 2, short), span(33, 34, first)],
        [span(19, 20, sibling)],
    ]
    assert_steps_agree(model, graphs, pages, [span(0, 30, first)], steps)
    assert not any(part[0].any() for part in (*pages.keys, *pages.values)), "page 0 is untouched"


@pytest.mark.parametrize("kind", KINDS)
def test_other_architectures(kind, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = Model(str(tmp_path), dtype="float32", device=DEVICE)
    pages = model.new_pages(4)
    graphs = Graphs(model, pages, max_sequences=1, max_tokens=2)
    assert_steps_agree(model, graphs, pages, [span(0, 40, [3, 1, 2])], [[span(40, 42, [3, 1, 2])]])


def test_new_weights_reach_the_graphs(model, tmp_path):
    graphs, pages = start(model, max_tokens=1)
    before = graphs.forward([span(0, 1, [1])]).clone()
    model.load_weights(str(tiny.save(tmp_path, seed=1)))
    assert not torch.allclose(graphs.forward([span(0, 1, [1])]), before, atol=0.1)
    assert_steps_agree(model, graphs, pages, [span(0, 5, [1])], [[span(5, 6, [1])]])


def test_a_batcher_draws_the_same_tokens_on_either_path(model):
    def generate(fast):
        runner = Runner(model, max_sequences=2, max_tokens=8 * PAGE)
        runner.graphs = start_graphs(model, runner.pages, max_sequences=2, max_tokens=6) if fast else None
        assert bool(runner.graphs) == fast
        batcher, tokens = Batcher(runner, Drafter(2, lambda tokens, context: 1.0)), {"a": [], "b": []}
        for seed, name in enumerate(tokens):
            sampling = Sampling(ignore_eos=True)
            batcher.add(Request(id=name, tokens=TEXT[:45], budget=4, seed=seed, sampling=sampling))
        while not batcher.idle:
            for reply in batcher.step():
                tokens[reply.id] += reply.result.tokens
        return tokens

    assert generate(fast=True) == generate(fast=False)


def test_the_smallest_cache_and_the_longest_tables(model):
    graphs, _ = start(model, count=2, max_sequences=1, max_tokens=1)
    assert graphs is not None
    graphs = Graphs(model, model.new_pages(100), max_sequences=2, max_tokens=2)
    longest = Span([0], tiny.CONTEXT - 1, [0] * (tiny.CONTEXT // PAGE), 1)
    assert graphs.forward([longest] * 2).isfinite().all()


def fail(*_, **__):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("attend", fail, "no C compiler"),
        ("attend", lambda query, *_, **__: query * torch.nan, "differ from the plain ones by nan"),
        ("write", lambda *_: None, "differ from the plain ones"),
    ],
)
def test_a_faulty_kernel_leaves_the_plain_path(model, kernel, monkeypatch, caplog, name, fault, reason):
    monkeypatch.setattr(kernel, name, fault)
    graphs, pages = start(model)
    assert graphs is None
    assert reason in caplog.text
    assert all(part[:4].isfinite().all() for part in (*pages.keys, *pages.values))


def test_a_missing_triton_leaves_the_plain_path(model, monkeypatch, caplog):
    monkeypatch.delattr(local, "kernel")
    monkeypatch.delitem(sys.modules, "tailrace.engines.local.kernel")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert start(model)[0] is None
    assert "triton" in caplog.text


def test_float64_takes_the_plain_path(tiny_model, caplog):
    caplog.set_level("INFO")
    assert start(Model(str(tiny_model), dtype="float64", device=DEVICE))[0] is None
    assert "float64" in caplog.text
