"""The engine's arithmetic and scheduling, without its child process."""

import shutil
from collections import defaultdict

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from tailrace import InputError, Sampling
from tailrace.engines import Request
from tailrace.engines.local.batcher import Batcher
from tailrace.engines.local.messages import Failed
from tailrace.engines.local.model import Model

CPU = torch.device("cpu")
ENDLESS = Sampling(ignore_eos=True)
SMALL = {
    "vocab_size": len(tiny.WORDS),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": tiny.START,
    "eos_token_id": tiny.END,
    "pad_token_id": None,
}
LIKE_LLAMA = {**SMALL, "intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 2048}
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SUPPORTED = {
    "llama": LIKE_LLAMA,
    "qwen2": {**LIKE_LLAMA, **SLIDING, "use_sliding_window": True},
    "qwen3": {**LIKE_LLAMA, "head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {**LIKE_LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {**LIKE_LLAMA, "sliding_window": 9},
    "gemma3_text": {**LIKE_LLAMA, **SLIDING, "head_dim": 8},
    "phi3": LIKE_LLAMA,
    "gpt2": {**SMALL, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {**SMALL, "intermediate_size": 64},
    "deepseek_v3": {
        **LIKE_LLAMA,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}
REFUSED = {
    "bloom": (SMALL, "attention cannot be replaced"),
    "falcon": ({**SMALL, "alibi": True}, "ALiBi"),
    "recurrent_gemma": (
        {**LIKE_LLAMA, "num_hidden_layers": 3, "lru_width": 32},
        "recurrent|layers of type|cannot be replaced",
    ),
    "lfm2": ({**LIKE_LLAMA, "layer_types": ["conv", "full_attention"]}, "layers of type conv"),
    "gemma2": ({**LIKE_LLAMA, "head_dim": 8}, "capped attention scores"),
    "bert": ({**SMALL, "intermediate_size": 64}, "not plainly causal"),
}


def build(kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompt(length, seed=0):
    return torch.randint(
        3, len(tiny.WORDS), (length,), generator=torch.Generator().manual_seed(seed)
    ).tolist()


def forward_logprobs(network, tokens, response, temperature=1.0):
    with torch.no_grad():
        logits = network(torch.tensor([[*tokens, *response]])).logits[0, len(tokens) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(response)), response].tolist()


class Run:
    """A batcher, and all that it has produced."""

    def __init__(self, model, max_sequences=64, max_tokens=None):
        self.batcher = Batcher(model, max_sequences=max_sequences, max_tokens=max_tokens)
        self.tokens, self.logprobs, self.ends = defaultdict(list), defaultdict(list), {}

    def add(self, name, tokens, budget, sampling=ENDLESS, **more):
        self.batcher.add(Request(id=name, tokens=tokens, budget=budget, sampling=sampling, **more))
        return self

    def step(self, times=1):
        for _ in range(times):
            replies = self.batcher.step()
            for reply in replies:
                assert reply.id not in self.ends
                if isinstance(reply, Failed):
                    self.ends[reply.id] = reply.reason
                    continue
                self.tokens[reply.id] += reply.result.tokens
                self.logprobs[reply.id] += reply.result.logprobs
                if reply.result.finish_reason:
                    self.ends[reply.id] = reply.result.finish_reason
        return {reply.id for reply in replies}

    def finish(self):
        while not self.batcher.idle:
            self.step()
        assert not self.batcher._cache.shelves
        return self


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make tiny models very slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model(tiny_model):
    return Model(str(tiny_model), dtype="float64", device=CPU)


@pytest.fixture
def widths(model):
    """How many tokens each forward pass reads."""
    seen = []
    with model._network.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    ):
        yield seen


@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_changing_batch_equals_transformers(kind, tmp_path):
    network = build(kind, SUPPORTED[kind])
    network.save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU), max_sequences=5)
    # Siblings, shared beginnings, one token, and rows that outgrow their shelves.
    prompts = [
        prompt(120),
        prompt(120),
        [5],
        prompt(120)[:30] + prompt(7, 1),
        prompt(250, 2),
        prompt(120),
        [5, 6],
    ]
    for index, tokens in enumerate(prompts):
        run.add(f"greedy {index}", tokens, 12, Sampling(temperature=0))
        run.add(f"warm {index}", tokens, 20 - index, Sampling(temperature=0.7, top_k=9), seed=index)
        run.step(2)
    run.finish()
    for index, tokens in enumerate(prompts):
        ids = torch.tensor([tokens])
        expected = network.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert run.tokens[f"greedy {index}"] == expected[0, len(tokens) :].tolist()
        for name, temperature in (f"greedy {index}", 1), (f"warm {index}", 0.7):
            plain = forward_logprobs(network, tokens, run.tokens[name], temperature)
            assert run.logprobs[name] == pytest.approx(plain, abs=1e-4)


def test_a_prompt_of_several_blocks(tmp_path):
    network = build("qwen2", SUPPORTED["qwen2"])
    network.save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU))
    prompts = {"whole": prompt(1100), "borrower": prompt(1100)[:9] + prompt(1091, 1)}
    for name, tokens in prompts.items():
        run.add(name, tokens, 3)
    run.finish()
    for name, tokens in prompts.items():
        assert run.logprobs[name] == pytest.approx(
            forward_logprobs(network, tokens, run.tokens[name]), abs=1e-4
        )


@pytest.mark.parametrize("kind", REFUSED)
def test_other_architectures_are_refused(kind, tmp_path):
    options, reason = REFUSED[kind]
    build(kind, options).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"does not support .*{kind}.*({reason})"):
        Model(str(tmp_path), dtype=None, device=CPU)


def test_tokens_that_meet_outside_attention_are_noticed(tiny_model, monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(layer, "forward", lambda self, states: states.roll(1, dims=1))
    with pytest.raises(InputError, match="change each other's logits"):
        Model(str(tiny_model), dtype=None, device=CPU)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(tiny_model, dtype):
    run = Run(Model(str(tiny_model), dtype=dtype, device=CPU)).add("a", prompt(9), 9).finish()
    assert run.logprobs["a"] == pytest.approx(
        forward_logprobs(tiny.model(), prompt(9), run.tokens["a"]), abs=0.2
    )


def test_tokens_depend_only_on_seed_and_position(model):
    alone = Run(model).add("a", prompt(9), 10, seed=7).finish()
    crowd = Run(model).add("other", prompt(140, 1), 6, Sampling(top_p=0.5))
    crowd.step(2)
    crowd.add("sibling", prompt(9), 10, seed=8).add("a", prompt(9), 10, seed=7)
    crowd.add("rest", prompt(9) + alone.tokens["a"][:6], 4, seed=7, offset=6).finish()
    assert crowd.tokens["a"] == alone.tokens["a"] != crowd.tokens["sibling"]
    assert crowd.tokens["rest"] == alone.tokens["a"][6:]
    assert crowd.logprobs["rest"] == pytest.approx(alone.logprobs["a"][6:], abs=1e-6)


def test_siblings_share_a_prefill_and_finished_rows_cost_nothing(model, widths):
    run = Run(model)
    for budget in 1, 2, 4:
        run.add(f"{budget}", prompt(50), budget, seed=budget)
    run.step(2)
    run.add("late", prompt(50), 1).finish()
    assert widths == [50 + 1 + 1, 2, 1 + 1, 1]


def test_a_step_reads_a_bounded_number_of_prompts(model, widths):
    run = Run(model)
    for seed in range(20):
        run.add(f"{seed}", prompt(200, seed), 2)
    assert len(run.finish().ends) == 20
    assert max(widths) < 2048 + 200 + 20


def test_requests_wait_in_order(model):
    run = Run(model, max_sequences=2, max_tokens=30)
    for name, length, budget in ("a", 10, 2), ("big", 20, 1), ("b", 1, 2), ("c", 1, 1):
        run.add(name, prompt(length), budget)
    assert [run.step() for _ in range(4)] == [{"a"}, {"a"}, {"big", "b"}, {"b", "c"}]


def test_how_samples_end(model):
    free = Run(model).add("a", prompt(5), 200).finish().tokens["a"]
    end = free.index(tiny.END) + 1
    run = Run(model).add("end", prompt(5), 200, Sampling()).add("last", prompt(5), end, Sampling())
    run.add("chosen", prompt(5), 200, Sampling(stop_tokens=[free[-1]], ignore_eos=True))
    run.add("budget", prompt(5), 3).add("context", prompt(tiny.CONTEXT - 2), 10**9).finish()
    assert run.tokens["end"] == run.tokens["last"] == free[:end]
    assert run.tokens["chosen"] == free[: free.index(free[-1]) + 1]
    assert (len(run.tokens["budget"]), len(run.tokens["context"])) == (3, 2)
    assert run.ends == {
        "end": "stop",
        "last": "stop",
        "chosen": "stop",
        "budget": "length",
        "context": "length",
    }


@pytest.mark.parametrize(
    ("tokens", "budget", "reason"),
    [
        ([], 1, "empty"),
        ([3, -1], 1, "-1 is outside"),
        ([len(tiny.WORDS)], 1, "45 is outside"),
        ([3] * tiny.CONTEXT, 1, "256 tokens leaves no room"),
        ([3] * 60, 41, "max_tokens=100"),
    ],
)
def test_impossible_requests_are_refused(model, tokens, budget, reason):
    run = Run(model, max_tokens=100)
    with pytest.raises(InputError, match=reason):
        run.add("a", tokens, budget)
    assert run.batcher.idle


def test_cancelling_frees_the_place_and_spares_the_others(model):
    run = Run(model, max_sequences=2)
    for name in "donor", "kept", "waiting", "next":
        run.add(name, prompt(9), 8, seed=1)
    run.step()
    for name in "donor", "waiting":
        assert [reply.result.finish_reason for reply in run.batcher.cancel(name)] == ["abort"]
    assert run.batcher.cancel("donor") == []
    assert run.step() == {"kept", "next"}
    assert run.finish().tokens["kept"] == run.tokens["next"]


def test_nan_fails_one_request_and_poisons_no_other(tmp_path):
    network = tiny.model()
    network.get_input_embeddings().weight.data[tiny.UNKNOWN] = torch.nan
    network.save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU))
    run.add("bad", [tiny.UNKNOWN] * 30, 5).add("long", prompt(40), 3, Sampling(temperature=0))
    run.add("bad too", [tiny.UNKNOWN] * 30, 5, Sampling(temperature=0)).step()
    run.add("short", [5], 1).add("other", [6], 1).finish()
    assert all("NaN" in run.ends[name] and not run.tokens[name] for name in ("bad", "bad too"))
    assert [run.ends[name] for name in ("long", "short", "other")] == ["length"] * 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_new_weights_never_meet_an_old_cache(tiny_model, tmp_path, dtype):
    run = (
        Run(Model(str(tiny_model), dtype=dtype, device=CPU)).add("a", prompt(20), 10).add("b", prompt(20), 10)
    )
    run.step(6)
    run.batcher.load_weights(str(tiny.save(tmp_path, seed=1)))
    with (tmp_path / "model.safetensors").open("r+b") as file:  # as a trainer that reuses its folder
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    run.finish()
    old, new = (forward_logprobs(tiny.model(seed), prompt(20), run.tokens["a"]) for seed in (0, 1))
    assert run.logprobs["a"] == pytest.approx(old[:6] + new[6:], abs=1e-4)


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-99])


def edit_weights(folder, **changes):
    weights = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in weights.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (shutil.rmtree, "no folder"),
        (truncate, "cannot load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot load"),
        (lambda folder: edit_weights(folder, **{"model.norm.weight": None}), "model.norm.weight"),
        (lambda folder: edit_weights(folder, **{"model.norm.weight": torch.ones(3)}), "model.norm.weight"),
        (lambda folder: build("llama", LIKE_LLAMA).save_pretrained(folder), "another model"),
    ],
)
def test_a_bad_folder_leaves_the_old_weights(model, tmp_path, damage, reason):
    expected = Run(model).add("a", prompt(9), 6).finish()
    run = Run(model).add("a", prompt(9), 6)
    run.step(3)
    damage(tiny.save(tmp_path, seed=1))
    with pytest.raises(InputError, match=reason):
        run.batcher.load_weights(str(tmp_path))
    assert run.finish().logprobs == expected.logprobs
