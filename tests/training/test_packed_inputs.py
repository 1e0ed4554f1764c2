import pytest
import tiny
import torch

from tailrace import InputError, Ragged
from tailrace.training import packed_inputs

ROWS = [[3, 4, 5, 6], [7], [], [8], [9, 10, 11, 12, 13, 14], [15, 16]]


def apart(model):
    return torch.cat([model(torch.tensor([row])).logits[0] for row in ROWS if row])


def test_the_arguments():
    inputs = packed_inputs(Ragged.from_list([[5, 6, 7], [8, 9]], dtype=torch.int32))
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in inputs.items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "cu_seq_lens_q": [0, 3, 5],
        "cu_seq_lens_k": [0, 3, 5],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert (inputs["input_ids"].dtype, inputs["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("rows", [ROWS, [ROWS[:2], [], ROWS[2:]]], ids=["flat", "several sequences"])
def test_packed_rows_equal_rows_run_apart(attention, rows):
    model = tiny.model()
    model.set_attn_implementation(attention)
    packed = model(**packed_inputs(Ragged.from_list(rows))).logits[0]
    torch.testing.assert_close(packed, apart(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("extra", [{"use_cache": True}, {"attention_mask": torch.ones(1, 14, dtype=int)}])
def test_a_cache_or_a_mask_would_mix_the_rows(extra):
    model = tiny.model()
    mixed = model(**packed_inputs(Ragged.from_list(ROWS)) | extra).logits[0]
    assert (mixed - apart(model)).abs().max() > 0.1


def test_no_rows():
    assert packed_inputs(Ragged.from_list([]))["input_ids"].shape == (1, 0)


@pytest.mark.parametrize(
    "tokens", [[[1, 2]], Ragged.from_list([[0.5]]), Ragged(torch.ones(2, 2).long(), [0, 2])]
)
def test_other_things_than_token_ids_are_refused(tokens):
    with pytest.raises(InputError, match="needs a Ragged of token ids"):
        packed_inputs(tokens)
