"""Batches for the adapters' round trips."""

import torch
from hypothesis import strategies as st

from tailrace import Batch, Ragged

CELLS = [None, float("nan"), [], {}, [1, 2], [3, 4], "a", b"b", {"k": [1]}, (1,), torch.arange(2)]


def ragged(lengths, dtype=torch.int64, trailing=(), first=1):
    values = torch.arange(first, first + sum(lengths)).view(-1, *[1] * len(trailing))
    return Ragged.from_lengths(values.expand(-1, *trailing).to(dtype).contiguous(), lengths)


def rollout(prompts=(2, 2, 3, 3), responses=(3, 1, 2, 4)):
    rows = torch.arange(len(prompts))
    columns = {
        "group": rows // 2,
        "sample": rows % 2,
        "prompt_ids": ragged(prompts),
        "response_ids": ragged(responses, first=50),
        "logprobs": ragged(responses, torch.float32),
        "response_mask": ragged(responses, torch.bool),
        "versions": ragged(responses, torch.int32),
        "finish_reason": ["stop"] * len(rows),
        "reward": rows.float(),
    }
    return Batch(columns, info={"logprobs": "after temperature"})


@st.composite
def batches(draw):
    """Any subset of a rollout's columns and of awkward ones, with any number of rows."""
    rows = draw(st.integers(0, 4))
    prompts, responses, other = (
        draw(st.lists(st.integers(0, 4), min_size=rows, max_size=rows)) for _ in "abc"
    )
    both = [one + two for one, two in zip(prompts, responses, strict=True)]
    batch = rollout(prompts, responses).with_columns(
        whole=ragged(both, torch.bfloat16, (2,)),
        of_prompt=ragged(prompts, torch.float8_e4m3fn),
        own=ragged(other, torch.uint16),
        pairs=Ragged.from_lengths(ragged([*prompts, *other]), [2] * rows),
        dense=torch.ones(rows, max(responses, default=0)),
        cells=draw(st.lists(st.sampled_from(CELLS), min_size=rows, max_size=rows)),
    )
    for name in draw(st.sets(st.sampled_from(["input_ids", "attention_mask", "position_ids"]), max_size=1)):
        batch = batch.with_columns({name: ragged(draw(st.sampled_from([both, other])))})
    dropped = draw(st.sets(st.sampled_from(batch.columns)))
    return (batch.drop if draw(st.booleans()) else batch.select)(*sorted(dropped)).with_info(steps=[1, 2])
