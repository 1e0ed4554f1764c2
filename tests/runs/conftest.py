import pytest
import torch

from tailrace.batch import Batch, Ragged


@pytest.fixture
def rows():
    """Makes a batch of one group, whose responses have these lengths."""

    def make(group, lengths=(3, 1), **columns):
        own = {
            "group": torch.full((len(lengths),), group),
            "sample": torch.arange(len(lengths)),
            "prompt_ids": Ragged.from_list([torch.tensor([group, 7])] * len(lengths)),
            "response_ids": Ragged.from_list([torch.arange(length) for length in lengths]),
            "finish_reason": ["stop"] * len(lengths),
        }
        return Batch(own | columns, ids=[f"g{group}-{sample}" for sample in range(len(lengths))])

    return make


@pytest.fixture
def decoder():
    """Makes a tokenizer that decodes a response to the text for its length."""

    class Decoder:
        def __init__(self, texts):
            self.texts = texts

        def decode(self, ids, **_):
            return self.texts[len(ids)]

    return Decoder
