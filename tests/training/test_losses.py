import math

import numpy as np
import pytest
import tiny
import torch

from tailrace import InputError, Ragged
from tailrace.training import group_advantages, loss_weights, packed_inputs, per_token, response_logprobs

MASK = Ragged.from_list([[1, 0], [0, 0], [], [1, 1, 1]])
PROMPTS = Ragged.from_list([[3, 4, 5], [6], [], [7, 8], [9]])
RESPONSES = Ragged.from_list([[10, 11], [12, 13, 14], [], [], [15]])


@pytest.mark.parametrize(
    ("options", "first", "last"),
    [
        ({}, 1 / 4, 1 / 4),
        ({"mode": "sequence"}, 1 / 2, 1 / 6),
        ({"mode": "constant", "denominator": 10}, 1 / 10, 1 / 10),
        ({"averaged_over": 3}, 3 / 4, 3 / 4),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_weights(options, first, last, dtype):
    weights = loss_weights(MASK.to(dtype), dtype=torch.float64, **options)
    assert weights.tolist() == [[first, 0], [0, 0], [], [last] * 3]


@pytest.mark.parametrize("mode", ["token", "sequence"])
def test_masked_rows_do_not_count(mode):
    assert loss_weights(Ragged.from_list([[1] * 4, [0] * 4]), mode=mode).tolist() == [[0.25] * 4, [0] * 4]
    assert loss_weights(Ragged.from_list([[0] * 4, [0] * 4]), mode=mode).tolist() == [[0] * 4, [0] * 4]
    assert loss_weights(Ragged.from_list([]), mode=mode).tolist() == []


def test_each_sequence_of_a_row_counts():
    weights = loss_weights(Ragged.from_list([[[1, 1], [1]]]), mode="sequence")
    assert weights.tolist() == [[[0.25, 0.25], [0.5]]]


def test_advantages():
    rewards, groups = [1, 0.1, 0, 0.1, 7, 0.1, 2], ["a", "b", "a", "b", "alone", "b", "a"]
    assert group_advantages(rewards, groups, epsilon=0).tolist() == [0, 0, -1, 0, 0, 0, 1]
    assert group_advantages([4, 0], [5, 5], scale=False).tolist() == [2, -2]
    assert group_advantages([4, 0], [5, 5], epsilon=1)[0] == pytest.approx(2 / (math.sqrt(8) + 1))
    assert group_advantages([], []).shape == (0,)


def test_advantages_do_not_depend_on_the_order_of_rows():
    random = np.random.default_rng(0)
    rewards, groups = torch.tensor(random.normal(size=200)), torch.tensor(random.integers(0, 9, 200))
    advantages, order = group_advantages(rewards, groups), random.permutation(200)
    assert torch.equal(group_advantages(rewards[order], groups[order]), advantages[order])
    own = rewards[groups == 3]
    torch.testing.assert_close(advantages[groups == 3], (own - own.mean()) / (own.std() + 1e-6))


def test_per_token():
    assert per_token(torch.tensor([1, 2, 3, 4]), MASK).tolist() == [[1, 1], [2, 2], [], [4, 4, 4]]


def test_a_logprob_after_temperature_and_raw():
    one = Ragged.from_list([[1]])
    picked = [
        response_logprobs(torch.tensor([[0.0, 1]]), one, one, temperature=t)[0].item() for t in (0.5, 1, 0)
    ]
    assert picked == pytest.approx([-0.1269, -0.3133, -0.3133], abs=1e-4)


@pytest.mark.parametrize("kept", [True, False])
def test_packed_logprobs_equal_those_of_rows_run_apart(kept):
    model = tiny.model()
    inputs = packed_inputs(PROMPTS, RESPONSES) if kept else packed_inputs(PROMPTS.join(RESPONSES))
    logits = model(**inputs).logits
    assert logits.shape[1] == (6 if kept else 13)
    picked = response_logprobs(logits, PROMPTS, RESPONSES, temperature=0.7)
    for prompt, response, logprobs in zip(PROMPTS, RESPONSES, picked, strict=True):
        if len(response):
            alone = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
            expected = (alone / 0.7).log_softmax(1).gather(1, response[:, None])[:, 0]
            torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [2, 3, 5, 6, 7, 11]], ids=["kept", "all"])
def test_the_gradient_over_several_chunks(dtype, rows):
    seeded = torch.Generator().manual_seed(0)
    logits = torch.randn(6 if rows[0] == 0 else 13, 2**20, generator=seeded).to(dtype).requires_grad_()
    picked = response_logprobs(logits, PROMPTS, RESPONSES, temperature=0.7).values
    assert picked.dtype == torch.promote_types(dtype, torch.float32)
    expected = (logits[rows].to(picked.dtype) / 0.7).log_softmax(1)[range(6), RESPONSES.values]
    upstream = torch.randn(6, generator=seeded).to(picked.dtype)
    torch.testing.assert_close(picked, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, upstream) for one in (picked, expected)))


def test_no_copy_of_the_logits_is_kept_for_the_backward_pass():
    logits, saved = torch.zeros(1, 6, 1000, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        response_logprobs(logits, PROMPTS, RESPONSES, temperature=0.7)
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 100] == [logits.data_ptr()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: loss_weights(MASK, mode="mean"), "mode must be one of .* not 'mean'"),
        (lambda: loss_weights(MASK, mode="constant"), "denominator must be .* not None"),
        (lambda: loss_weights(MASK, denominator=4), "needs mode='constant'"),
        (lambda: loss_weights(MASK, averaged_over=0), "averaged_over must be"),
        (lambda: loss_weights(MASK, dtype=torch.int64), "floating-point"),
        (lambda: loss_weights(MASK, across=True), "across must be a process group"),
        (lambda: loss_weights(torch.ones(2, 2)), "mask must be a Ragged"),
        (lambda: loss_weights(RESPONSES), "zeros and ones, not 10"),
        (lambda: group_advantages([0, math.nan], [0, 0]), "row 1 has nan"),
        (lambda: group_advantages([0, None], [0, 0]), "row 1 has None"),
        (lambda: group_advantages([0, 1], [0, None]), "row 1 has None"),
        (lambda: group_advantages([0, 1], [0]), "2 rewards, but groups for 1"),
        (lambda: group_advantages(1.0, [0]), "a value for each row"),
        (lambda: per_token(torch.ones(3), MASK), "a Ragged of 3 rows"),
        (lambda: packed_inputs(RESPONSES, PROMPTS), "row 3 has no prompt"),
        (lambda: packed_inputs(PROMPTS[:2], RESPONSES), "2 prompts for 5 responses"),
        (lambda: response_logprobs(torch.ones(7, 20), PROMPTS, RESPONSES), r"not \[7, 20\]"),
        (lambda: response_logprobs(torch.ones(6, 15), PROMPTS, RESPONSES), "token 15 is outside"),
        (lambda: response_logprobs(torch.ones(6, 20), PROMPTS, RESPONSES, temperature=-1), "temperature"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
