"""Rows of tokens as one sequence that a transformers model keeps apart."""

import reprlib
from typing import Any

import numpy as np
import torch

from tailrace.batch import Ragged
from tailrace.errors import InputError

_TOKEN_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


def packed_inputs(tokens: Ragged) -> dict[str, Any]:
    """The arguments for `model(**inputs)`, on the device of `tokens`. Each sequence attends only to itself.

    transformers finds the boundaries where `position_ids` start again, but only when there is no cache and no
    `attention_mask`. Add neither: even a mask of ones lets the sequences attend to each other, silently.
    """
    if not isinstance(tokens, Ragged) or tokens.values.ndim != 1 or tokens.dtype not in _TOKEN_DTYPES:
        shown = repr(tokens) if isinstance(tokens, Ragged) else reprlib.repr(tokens)
        raise InputError(f"packed_inputs needs a Ragged of token ids, not {shown}")
    sequences = tokens.sequences
    offsets, lengths = sequences.offsets, sequences.lengths
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    boundaries = torch.tensor(offsets, dtype=torch.int32, device=tokens.device)
    longest = int(lengths.max(initial=0))
    return {
        "input_ids": tokens.values.long()[None],
        "position_ids": torch.from_numpy(positions).to(tokens.device)[None],
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }
