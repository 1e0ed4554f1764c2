"""`model_logprobs` gives the values and the gradient of rows run one by one."""

import copy
import functools

import architectures
import pytest
import torch
from steps import KINDS, TEMPERATURE, assert_near, gradient, network, one_by_one, rollout
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

from tailrace import Batch, InputError, Ragged
from tailrace.training import attention, head, model_logprobs

ours = functools.partial(model_logprobs, temperature=TEMPERATURE, entropy=True)


def loss(output):
    values = torch.cat([output["logprobs"].values, output["entropy"].values])
    return (values * torch.linspace(-1, 2, len(values))).sum()


def compare(model, batch=None, tolerance=1e-5):
    batch = batch or rollout()
    expected = one_by_one(model, batch)
    loss(expected).backward()
    wanted = gradient(model)
    found = ours(model, batch)
    loss(found).backward()
    assert found.ids == batch.ids
    for name in ("logprobs", "entropy"):
        assert found[name].lengths.tolist() == batch["response_ids"].lengths.tolist()
        assert_near(found[name].values, expected[name].values, tolerance)
    assert_near(gradient(model), wanted, tolerance)


def passes(model, batch=None):
    """How many tokens each forward pass reads."""
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: lengths.append(ids[0].numel())
    ):
        ours(model, batch or rollout())
    return lengths


def state(model):
    modules = [(set(vars(one)), one.training, len(one._forward_hooks)) for one in model.modules()]
    return modules, type(model.config._attn_implementation), copy.deepcopy(vars(model.config))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 4)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture(kind, small_pieces, caplog):
    model = network(kind)
    before = state(model)
    compare(model)
    assert state(model) == before
    packed = kind in architectures.PACKED
    # Four prompts once each, and eight responses without their last token.
    assert passes(model) == ([25 + 46 - 8] if packed else [26, 4, 13, 12, 9, 18, 9, 12])
    assert caplog.text.count("runs row by row") == (not packed)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_sdpa_and_rows_of_several_blocks(kind):
    model = network(kind)
    model.set_attn_implementation("sdpa")
    prompts = Ragged.from_list([architectures.prompt(300)] * 2)
    responses = Ragged.from_list([architectures.prompt(length, 1) for length in (270, 5)])
    compare(model, Batch({"prompt_ids": prompts, "response_ids": responses}))


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "torch's wrapper"])
def test_gradient_checkpointing(kind, how):
    model = network(kind).train()
    if how == "torch's wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: module in list(model.model.layers))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    before = state(model)
    compare(model)
    assert state(model) == before


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_one_backward_pass_for_several_forward_passes(implementation):
    model, batch = network("qwen2").train(), rollout()
    model.set_attn_implementation(implementation)
    model.gradient_checkpointing_enable()
    before = state(model)
    (3 * loss(one_by_one(model, batch))).backward()
    wanted = gradient(model)
    sum(loss(run(model, batch)) for run in (ours, one_by_one, ours)).backward()
    assert_near(gradient(model), wanted)
    assert state(model) == before


def test_the_model_is_as_before_after_a_failure():
    def fail(*_):
        raise MemoryError

    model = network("llama")
    before = state(model)
    output = ours(model, rollout())
    model.model.norm.weight.register_hook(fail)
    with pytest.raises(MemoryError):
        loss(output).backward()
    assert state(model) == before
    with model.model.norm.register_forward_hook(fail), pytest.raises(MemoryError):
        ours(model, rollout())
    assert state(model) == before


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "lfm2"])
def test_autocast(kind):
    model = network(kind, torch.float32, initializer_range=0.05)
    loss(one_by_one(model, rollout())).backward()
    wanted = gradient(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = ours(model, rollout())
    loss(output).backward()
    assert output["logprobs"].dtype == torch.float32
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_near(gradient(model), wanted, 0.05)
    assert (len(passes(model)) == 1) == (kind != "lfm2")


def test_mixing_is_found_however_weak_it_is():
    model = network("lfm2", torch.bfloat16)
    torch.nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    ours(model, rollout())
    assert len(passes(model)) == 8


def test_a_model_that_ignores_positions_runs_row_by_row():
    model = network("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[1])[None])
    compare(model)


def test_rows_that_would_change_the_rotary_frequencies_run_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    model = network("phi3", rope_parameters=rope, original_max_position_embeddings=17)
    compare(model)
    assert passes(model)[1:] == [26, 18]


def test_logits_that_depend_on_another_weight():
    class Biased(type(network("llama"))):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits + self.bias
            return output

    model = Biased(network("llama").config).double()
    model.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    compare(model)


@pytest.mark.parametrize("scale", [torch.mul, torch.Tensor.mul_], ids=["anew", "in place"])
def test_a_hook_that_changes_the_heads_output(scale):
    model = network("llama")
    model.lm_head.register_forward_hook(lambda _, inputs, logits: scale(logits, 0.5))
    compare(model)


def test_a_hook_that_comes_after_the_first_call():
    model = network("llama")
    compare(model)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits / 2)
    compare(model)


@pytest.mark.parametrize("kind", ["LoRA", "LoRA on the head", "prompt tuning"])
def test_peft(kind):
    peft = pytest.importorskip("peft")
    if kind == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    else:
        targets = ["q_proj", "v_proj"] + ["lm_head"] * ("head" in kind)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(network("granite"), config).double()
    compare(model)
    if kind != "prompt tuning":
        assert len(passes(model)) == 1
        with torch.no_grad(), model.disable_adapter():
            reference = ours(model, rollout())["logprobs"].values
        assert_near(reference, one_by_one(network("granite"), rollout())["logprobs"].values)


@pytest.mark.slow
def test_a_compiled_model():
    model = network("llama")
    found = ours(torch.compile(model, backend="eager"), rollout())
    assert found.equals(ours(model, rollout()))
    model.compile(backend="eager")
    assert found.equals(ours(model, rollout()))


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("batch", [Batch(), rollout()[2:3]], ids=["no rows", "no response"])
def test_without_a_token_every_weight_still_gets_a_gradient(kind, batch):
    model = network(kind)
    loss(ours(model, batch)).backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_no_tensor_grows_with_tokens_times_vocabulary_or_tokens_squared():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, kept = network("mistral", torch.float32, vocab_size=2**13), []
    tokens = Ragged.from_list([architectures.prompt(1500)] * 2)
    saving = torch.autograd.graph.saved_tensors_hooks(
        lambda one: kept.append(one.shape) or one, lambda one: one
    )
    with Largest() as largest, saving:
        loss(ours(model, Batch({"prompt_ids": tokens, "response_ids": tokens}))).backward()
    assert largest.size == 2**22  # of 3,000 x 8,192 logits, and a square of 4,498 tokens
    # The backward pass starts from the last chunk's logprobs and the head's weights, and makes the rest again.
    assert {shape.numel() for shape in kept if 2**13 in shape} == {2**22, model.lm_head.weight.numel()}
    assert len([shape for shape in kept if shape.numel() == 2**22]) < 10


def test_the_arguments_of_flash_attention(monkeypatch):
    """A simulation of the CUDA kernel, from its contract. tests/gpu has the real one."""

    def flash(
        query, key, value, query_edges, key_edges, most, most_keys, dropout, causal, debug, scale, **window
    ):
        assert (most, most_keys) == (query_edges.diff().max(), key_edges.diff().max())
        assert causal != bool(window) and window.get("window_size_right", 0) == 0
        outputs, calls[:] = [], [*calls, window]
        edges = [query_edges, key_edges, key_edges]
        parts = [one.split(own.diff().tolist()) for one, own in zip((query, key, value), edges, strict=True)]
        for own in zip(*parts, strict=True):
            ages = torch.arange(len(own[1]))[-len(own[0]) :, None] - torch.arange(len(own[1]))
            mask = (ages >= 0) & (ages <= window.get("window_size_left", most_keys))
            own = [one.transpose(0, 1) for one in own]
            outputs.append(attention.scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=True))
        return [torch.cat(outputs, 1).transpose(0, 1)]

    calls = []
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    compare(network("qwen2"))
    assert calls == [{"window_size_left": 8, "window_size_right": 0}, {}] * 2  # the check, and the batch


def test_only_logprobs_unless_asked_and_a_temperature_of_zero():
    model = network("llama")
    output = model_logprobs(model, rollout(), temperature=0)
    assert output.columns == ["logprobs"]
    assert_near(output["logprobs"].values, one_by_one(model, rollout(), 1)["logprobs"].values)


def test_bad_input():
    model, batch = network("llama"), rollout()
    tokens = batch["response_ids"]
    for arguments, message in [
        ((model, batch.drop("prompt_ids")), "needs the column 'prompt_ids'"),
        ((model, batch.with_columns(prompt_ids=tokens[:, :0])), "row 0 has no prompt"),
        ((model, batch.with_columns(response_ids=tokens.with_values(tokens.values * 0 - 100))), "token -100"),
        ((model, batch.with_columns(response_ids=batch["logprobs"])), "a Ragged of token ids"),
        ((model.model, batch), "LlamaModel holds no transformers model with a language head"),
        (("gpt2", batch), "must be a torch module"),
    ]:
        with pytest.raises(InputError, match=message):
            model_logprobs(*arguments)
