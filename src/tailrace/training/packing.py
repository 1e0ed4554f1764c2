"""Rows of tokens as one sequence that a transformers model keeps apart."""

import reprlib
from typing import Any

import numpy as np
import torch

from tailrace.batch import Ragged
from tailrace.batch.indices import spread
from tailrace.batch.ragged import need_flat
from tailrace.errors import InputError

_TOKEN_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


def packed_inputs(tokens: Ragged, responses: Ragged | None = None) -> dict[str, Any]:
    """The arguments for `model(**inputs)`, on the device of `tokens`. Each sequence attends only to itself.

    With `responses`, `tokens` are their prompts, and the model computes only the logits that predict them.

    transformers finds the boundaries where `position_ids` start again, but only when there is no cache and no
    `attention_mask`. Add neither: even a mask of ones lets the sequences attend to each other, silently.
    """
    if responses is not None:
        kept = predicting(tokens, responses).to(tokens.device)
        return packed_inputs(tokens.join(responses)) | {"logits_to_keep": kept}
    _check_tokens("packed_inputs", tokens)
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


def predicting(prompts: Ragged, responses: Ragged) -> torch.Tensor:
    """For each response token, the position before it in the packed rows."""
    for name, tokens in (("prompts", prompts), ("responses", responses)):
        _check_tokens(name, tokens)
        need_flat(name, tokens)
    if len(prompts) != len(responses):
        raise InputError(f"there are {len(prompts)} prompts for {len(responses)} responses")
    if len(bare := np.flatnonzero((prompts.lengths == 0) & (responses.lengths > 0))):
        raise InputError(f"row {bare[0]} has no prompt, so nothing predicts its first response token")
    return torch.from_numpy(spread(prompts.offsets[1:] + responses.offsets[:-1] - 1, responses.lengths))


def _check_tokens(name: str, tokens: Any) -> None:
    if not isinstance(tokens, Ragged) or tokens.values.ndim != 1 or tokens.dtype not in _TOKEN_DTYPES:
        shown = repr(tokens) if isinstance(tokens, Ragged) else reprlib.repr(tokens)
        raise InputError(f"{name} needs a Ragged of token ids, not {shown}")
