"""Logits to tokens. A draw spends one random number, which depends only on a seed and a position.

On a GPU the host waits once, for the results.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tailrace.rollout.engine import Sampling

_BLOCK = 256  # token ids


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position % 2**64), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


@torch.inference_mode()
def sample(
    logits: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    """A token for each row, and its logprob before top-k and top-p, which is NaN for broken logits."""
    device, dtype = logits.device, torch.promote_types(logits.dtype, torch.float32)
    limits = torch.finfo(dtype)
    clamped = [min(max(s.temperature or 1, limits.tiny), limits.max) for s in samplings]  # 0 is greedy, below
    temperatures = _column(clamped, dtype, device)
    best = logits.amax(1, keepdim=True).to(dtype)
    weights = (logits - best).div_(temperatures).contiguous()
    torch.softmax(weights, 1, out=weights)
    log_total = -weights.amax(1, keepdim=True).log()  # the best token's scaled logit is 0

    if cut := [row for row, s in enumerate(samplings) if s.temperature and (s.top_k or s.top_p < 1)]:
        rows = _column(cut, torch.long, device)[:, 0]
        truncated = _truncate(weights.index_select(0, rows), [samplings[row] for row in cut])
        weights.index_copy_(0, rows, truncated)
    tokens = _draw(weights, _column(uniforms, torch.float64, device))
    if greedy := [row for row, s in enumerate(samplings) if not s.temperature]:
        rows = _column(greedy, torch.long, device)[:, 0]
        tokens.index_copy_(0, rows, logits.index_select(0, rows).argmax(1, keepdim=True))
    logprobs = (logits.gather(1, tokens) - best) / temperatures - log_total
    results = torch.cat([tokens.double(), logprobs.double()], 1).cpu()
    return results[:, 0].long().tolist(), results[:, 1].tolist()


def _column(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    column = torch.tensor(numbers, dtype=dtype)[:, None]
    if device.type == "cuda":  # a copy from ordinary memory would wait for the model's step to end
        return column.pin_memory().to(device, non_blocking=True)
    return column.to(device)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """For each row, the first token at which the running sum of weights passes `uniform` times their total.

    The sum runs in order of token id, not of likelihood, where rounding could swap two tokens and so change a
    draw. A running sum is slow, so there is one over the totals of blocks of ids, and one inside a single block.
    """
    size = weights.shape[1]
    edges = pad(_block_totals(weights), (1, 0)).cumsum_(1)  # block b lies between edges b and b + 1
    targets = uniforms * edges[:, -1:]
    block = (edges[:, 1:-1] <= targets).sum(1, keepdim=True)
    ids = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    running = weights.gather(1, ids.clamp(max=size - 1)).masked_fill_(ids >= size, 0).double().cumsum_(1)
    # The block's two sums may round differently. The second test then stops at its last token with any weight.
    passed = (running <= targets - edges.gather(1, block)) & (running < running[:, -1:])
    return (block * _BLOCK + passed.sum(1, keepdim=True)).clamp_(max=size - 1)


def _block_totals(weights: Tensor) -> Tensor:
    """In float64, since float32 would lose the weight of an unlikely token."""
    rows, size = weights.shape
    whole = size - size % _BLOCK
    blocks = weights[:, :whole].view(rows, whole // _BLOCK, _BLOCK)
    if weights.is_cpu:  # torch would first copy all the weights to float64
        totals = torch.from_numpy(blocks.numpy().sum(2, dtype=np.float64))
    else:
        totals = blocks.sum(2, dtype=torch.float64)
    if whole == size:
        return totals
    return torch.cat([totals, weights[:, whole:].sum(1, keepdim=True, dtype=torch.float64)], 1)


def _truncate(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Zero all but the top k, then all but the top p of those. Ties with the last token kept are kept too."""
    size, device = weights.shape[1], weights.device
    if weights.is_cpu:  # numpy's sort is vectorised
        ranked = torch.from_numpy(np.sort(weights.numpy())).flip(1)
    else:
        ranked = weights.sort(descending=True).values
    cumulative = ranked.to(torch.float64, copy=True).cumsum_(1)
    kth = _column([min(s.top_k or size, size) - 1 for s in samplings], torch.long, device)
    mass = cumulative.gather(1, kth) * _column([s.top_p for s in samplings], torch.float64, device)
    last = torch.searchsorted(cumulative, mass).minimum(kth)
    return weights.masked_fill_(weights < ranked.gather(1, last), 0)
