"""The engine's arithmetic and scheduling, without its child process."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from architectures import LIKE_LLAMA, REFUSED, SUPPORTED, build, forward_logprobs, prompt
from batcher_runs import Run
from safetensors.torch import load_file, save_file

from tailrace import InputError, Sampling
from tailrace.engines.local import linear, llama
from tailrace.engines.local.cache import PAGE
from tailrace.engines.local.drafts import Drafter
from tailrace.engines.local.model import Model

CPU = torch.device("cpu")
RELEASED = json.loads((Path(__file__).parent / "stored/tokens-1.json").read_text())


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


@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_changing_batch_equals_transformers(kind, tmp_path):
    network = build(kind, SUPPORTED[kind])
    network.save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU), max_sequences=5, drafts=3)
    # Siblings, shared beginnings, one token, and rows that cross a page's end.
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


def test_a_prompt_of_several_chunks(tmp_path):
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


class Oracle(Drafter):
    """Knows every response and spoils some guesses, so that drafts fail at every depth and pass every end."""

    def __init__(self, responses):
        super().__init__(5, None)
        self.responses, self.random = responses, random.Random(0)

    def propose(self, texts, limits, context):
        drafts = []
        for text, limit in zip(texts, limits, strict=True):
            at = max((response.find(text.chars[-8:]), response) for response in self.responses)
            right = [ord(letter) for letter in at[1][at[0] + 8 :][: min(limit, 5)]]
            drafts.append([token if self.random.random() < 0.8 else 3 for token in right])
        return drafts


@pytest.mark.parametrize("kind", SUPPORTED)
def test_drafts_and_the_cache_change_no_token(kind, tmp_path):
    # torch has no grouped product of experts in float64.
    network = build(kind, SUPPORTED[kind])
    network.save_pretrained(tmp_path)
    if kind == "qwen3_moe":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"experts_implementation": "eager"}))
    model = Model(str(tmp_path), dtype="float64", device=CPU)
    warm = {"temperature": 0.7, "top_k": 9, "ignore_eos": True}
    requests = {
        "0": (prompt(20), 40, Sampling(**warm), 0),
        "1": (prompt(20), 40, Sampling(**warm), 1),
        "stopped": (prompt(20), 40, Sampling(**warm, stop_tokens=[RELEASED[kind][0][17]]), 0),
        "short": (prompt(20), 7, Sampling(**warm), 1),
        "greedy": (prompt(33, 1), 30, Sampling(temperature=0), 0),
    }

    def start(**options):
        run = Run(model, **options)
        for name, (tokens, budget, sampling, seed) in requests.items():
            run.add(name, tokens, budget, sampling, seed=seed)
        return run

    plain = start().finish()
    # Beside verl's older transformers, the same seed gives GPT-2 other random weights than the stored tokens had.
    if kind != "gpt2" or not transformers.__version__.startswith("5.10."):
        assert [plain.tokens["0"], plain.tokens["1"]] == RELEASED[kind]
    known = ["".join(map(chr, requests[name][0] + plain.tokens[name])) for name in ("0", "1", "greedy")]
    tight = start(drafter=Oracle(known), max_tokens=5 * PAGE).finish()
    assert sum(tight.read.values()) + sum(tight.found.values()) > 4 * 20 + 33, "nothing was evicted"
    moved = start(drafter=Oracle(known))
    moved.step(4)
    moved.batcher.cancel("1")
    so_far = moved.tokens["1"]
    moved.add("1", prompt(20) + so_far, 40 - len(so_far), Sampling(**warm), seed=1, offset=len(so_far))
    for run in tight, moved.finish(), start(drafts=4, max_sequences=1).finish(), start(drafts=None).finish():
        assert (run.tokens, run.ends) == (plain.tokens, plain.ends)
        assert sum(run.steps.values()) < sum(plain.steps.values())
        for name in requests:  # transformers computes norms in float32
            assert run.logprobs[name] == pytest.approx(plain.logprobs[name], abs=1e-5)


def test_a_sibling_that_has_ended_is_drafted_from(model):
    run = Run(model, drafts=4).add("first", prompt(9), 41).finish().add("twin", prompt(9), 41).finish()
    assert run.tokens["twin"] == run.tokens["first"] and run.steps["twin"] == 1 + 40 // 5


@pytest.mark.parametrize(("cost_of_a_token", "drafted"), [(0.001, True), (100, False)])
def test_the_default_drafts_only_where_it_pays(model, cost_of_a_token, drafted):
    run = Run(model, drafter=Drafter(None, lambda tokens, context: 1 + cost_of_a_token * tokens**2))
    run.add("first", prompt(9), 40).finish().add("twin", prompt(9), 40).finish()
    assert (run.steps["twin"] < 20) if drafted else (run.steps["twin"] == 40)


def test_siblings_read_their_prompt_once(model):
    run = Run(model)
    for seed in range(3):
        run.add(f"{seed}", prompt(50), 2, seed=seed)
    assert run.finish().widths == [50 + 2 + 2, 3]
    assert list(run.found.values()) == [0, 48, 48]


def test_a_second_turn_reads_only_what_is_new(model):
    run = Run(model).add("first", prompt(50), 60).finish()
    history = prompt(50) + run.tokens["first"] + prompt(10, 1)
    run.add("second", history, 5).finish()
    assert run.read["second"] <= 10 + PAGE and run.read["second"] + run.found["second"] == len(history)
    assert run.tokens["second"] == Run(model).add("second", history, 5).finish().tokens["second"]


def test_the_least_recently_used_pages_make_room(model):
    run = Run(model, max_tokens=6 * PAGE)
    for name, seed in zip("abcdef", [0, 1, 0, 2, 0, 1], strict=True):
        run.add(name, prompt(2 * PAGE + 1, seed), 1).finish()
    assert [run.found[name] for name in "abcde"] == [0, 0, 2 * PAGE, 0, 2 * PAGE]
    assert run.found["f"] < 2 * PAGE


def test_running_samples_go_on_while_prompts_are_read(model):
    run = Run(model).add("running", prompt(5), 50)
    run.step()
    for seed in range(20):
        run.add(f"{seed}", prompt(200, seed), 2)
    assert all("running" in run.step() for _ in range(8))
    assert len(run.finish().ends) == 21 and max(run.widths) <= 512 + 21


def test_requests_wait_in_order(model):
    run = Run(model, max_sequences=2, max_tokens=3 * PAGE)
    for name, length, budget in ("a", 10, 2), ("big", 40, 1), ("b", 1, 2), ("c", 1, 1):
        run.add(name, prompt(length), budget)
    assert [run.step() for _ in range(4)] == [{"a"}, {"a"}, {"big"}, {"b", "c"}]


@pytest.mark.parametrize(("configured", "expected"), [(7, {7, tiny.END}), ([7, 8], {7, 8, tiny.END})])
def test_the_tokenizers_end_token_counts_beside_the_configs(tmp_path, configured, expected):
    network = tiny.model()
    network.generation_config.eos_token_id = configured
    network.save_pretrained(tmp_path)
    assert Model(str(tmp_path), dtype=None, device=CPU).end_tokens == expected - {tiny.END}
    tiny.tokenizer().save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU))
    for seed in range(40):
        run.add(seed, prompt(5), 200, Sampling(temperature=5), seed=seed)
    responses = run.finish().tokens.values()
    assert {tokens[-1] for tokens in responses} == expected
    assert not expected & set(itertools.chain(*(tokens[:-1] for tokens in responses)))


@pytest.mark.parametrize(
    ("kind", "options"), list(itertools.product(sorted(llama.MODEL_TYPES), [{}, {"mlp_bias": True}]))
)
def test_the_fused_step_is_used_and_equals_transformers(kind, options, tmp_path):
    network = build(kind, SUPPORTED[kind] | options)
    for name, weight in network.named_parameters():
        if "norm" in name or "bias" in name:  # they start as ones and zeros, which would hide a mistake
            weight.data.add_(torch.randn_like(weight) / 4)
    network.bfloat16().save_pretrained(tmp_path)  # so that its weights fit in 16 bits
    model = Model(str(tmp_path), dtype="float32", device=CPU)
    assert isinstance(model._forward, llama.Llama)
    run = Run(model).add("a", prompt(600), 20).finish()
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert run.logprobs["a"] == pytest.approx(
        forward_logprobs(network, prompt(600), run.tokens["a"]), abs=1e-4
    )


def test_a_fused_step_that_differs_is_not_used(tmp_path):
    network = build("llama", LIKE_LLAMA | {"hidden_act": "relu"})
    network.save_pretrained(tmp_path)
    run = Run(Model(str(tmp_path), dtype=None, device=CPU)).add("a", prompt(9), 9).finish()
    assert run.logprobs["a"] == pytest.approx(forward_logprobs(network, prompt(9), run.tokens["a"]), abs=1e-4)


@pytest.mark.parametrize(
    "edit", [lambda w: w, lambda w: w.bfloat16() * 1e-6, lambda w: w.bfloat16() * 2.0**30]
)
def test_weights_that_need_32_bits_keep_them(edit):
    layer = torch.nn.Linear(64, 64, bias=False).requires_grad_(False)
    layer.weight.copy_(edit(layer.weight))
    assert torch.equal(linear.packed(layer)(torch.eye(64)), layer.weight.T)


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
