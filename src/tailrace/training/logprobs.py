"""The logprobs of response tokens, from the logits of a packed micro-batch."""

import reprlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tailrace._checks import real_number
from tailrace.batch import Ragged
from tailrace.errors import InputError
from tailrace.training.packing import predicting

_CHUNK = 2**22  # logits that are worked on at a time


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
    if len(odd := targets[(targets < 0) | (targets >= logits.shape[1])]):
        raise InputError(f"token {int(odd[0])} is outside the vocabulary of {logits.shape[1]}")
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
    step = max(_CHUNK // max(logits.shape[1], 1), 1)
    for start in range(0, len(logits if rows is None else rows), step):
        span = slice(start, start + step)
        part = logits[span if rows is None else rows[span]]
        part = part.to(torch.promote_types(part.dtype, torch.float32))
        yield span, part if temperature == 1 else part / temperature
