"""Rows as one sequence that a transformers model keeps apart, and the responses' logprobs from its logits."""

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tailrace._checks import real_number
from tailrace.batch import Ragged
from tailrace.batch.indices import spread
from tailrace.batch.ragged import need_flat
from tailrace.errors import InputError
from tailrace.training.tokens import need_known_tokens, widened

CHUNK_LOGITS = 2**22  # logits that are worked on at a time
_TOKEN_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)


def packed_inputs(tokens: Ragged, responses: Ragged | None = None) -> dict[str, Any]:
    """The arguments for `model(**inputs)`, on the device of `tokens`. Each sequence attends only to itself.

    With `responses`, `tokens` are their prompts, and the model computes only the logits that predict them.
    Rows see each other in a model with convolutions or recurrent layers: use `model_logprobs` for those.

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


def predicting(prompts: Ragged, responses: Ragged) -> Tensor:
    """For each response token, the position before it in the packed rows."""
    for name, tokens in (("prompts", prompts), ("responses", responses)):
        _check_tokens(name, tokens)
        need_flat(name, tokens)
    if len(prompts) != len(responses):
        raise InputError(f"there are {len(prompts)} prompts for {len(responses)} responses")
    if len(bare := np.flatnonzero((prompts.lengths == 0) & (responses.lengths > 0))):
        raise InputError(f"row {bare[0]} has no prompt, so nothing predicts its first response token")
    return torch.from_numpy(spread(prompts.offsets[1:] + responses.offsets[:-1] - 1, responses.lengths))


def _check_tokens(name: str, tokens: object) -> None:
    if not isinstance(tokens, Ragged) or tokens.values.ndim != 1 or tokens.dtype not in _TOKEN_DTYPES:
        shown = repr(tokens) if isinstance(tokens, Ragged) else reprlib.repr(tokens)
        raise InputError(f"{name} needs a Ragged of token ids, not {shown}")


def response_logprobs(
    logits: Tensor, prompts: Ragged, responses: Ragged, *, temperature: float = 1.0
) -> Ragged:
    """The logprob of each token of `responses` at `temperature`, in float32 or better, with its gradient.

    `logits` are the model's for `packed_inputs(prompts, responses)`, or those of every token of the joined
    rows. They are neither changed nor copied: their gradient is the only other tensor of their size.
    """
    temperature = real_number("temperature", temperature, 0) or 1.0  # greedy engines do not scale either
    positions = predicting(prompts, responses)
    kept, every = len(positions), len(prompts.values) + len(positions)
    if not isinstance(logits, Tensor) or logits.shape[:-1] not in [(kept,), (every,), (1, kept), (1, every)]:
        shown = list(logits.shape) if isinstance(logits, Tensor) else reprlib.repr(logits)
        raise InputError(f"logits must be [1, {kept}, vocabulary] or [1, {every}, vocabulary], not {shown}")
    logits = logits.flatten(0, -2)
    targets = responses.values.long()
    need_known_tokens(targets, logits.shape[1])
    rows = None if len(logits) == kept else positions.to(logits.device)
    picked = _Pick.apply(logits, rows, targets.to(logits.device)[:, None], temperature)  # type: ignore[no-untyped-call]
    return responses.with_values(picked)


class _Pick(torch.autograd.Function):
    """`log_softmax(logits[rows] / temperature)` at `targets`. Autograd would keep a copy for each step."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor | None, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, rows, targets)
        ctx.temperature = temperature
        picked = logits.new_empty(targets.shape, dtype=torch.promote_types(logits.dtype, torch.float32))
        for span, scaled in _chunks(logits, rows, temperature):
            picked[span] = scaled.log_softmax(1).gather(1, targets[span])
        return picked.squeeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, targets = ctx.saved_tensors
        upstream = upstream[:, None] / ctx.temperature
        gradient = torch.empty_like(logits) if rows is None else torch.zeros_like(logits)
        for span, scaled in _chunks(logits, rows, ctx.temperature):
            part = scaled.softmax(1).mul_(-upstream[span]).scatter_add_(1, targets[span], upstream[span])
            gradient[span if rows is None else rows[span]] = part.to(logits.dtype)
        return gradient, None, None, None


def _chunks(logits: Tensor, rows: Tensor | None, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    step = max(CHUNK_LOGITS // max(logits.shape[1], 1), 1)
    for start in range(0, len(logits if rows is None else rows), step):
        span = slice(start, start + step)
        part = widened(logits[span if rows is None else rows[span]])
        yield span, part if temperature == 1 else part / temperature
