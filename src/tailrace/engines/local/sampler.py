"""Logits to tokens. A draw spends one random number, which depends only on a seed and a position."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace.rollout.engine import Sampling


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position % 2**64), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(
    logits: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    """A token for each row, and its logprob before top-k and top-p, which is NaN for broken logits."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    limits = torch.finfo(logits.dtype)
    temperatures = logits.new_tensor(
        [[min(max(s.temperature or 1, limits.tiny), limits.max)] for s in samplings]
    )
    scaled = (logits - logits.amax(1, keepdim=True)).div_(temperatures)
    weights = scaled.softmax(1)
    log_total = -weights.amax(1).log()  # the best token's scaled logit is 0

    if cut := [row for row, s in enumerate(samplings) if s.temperature and (s.top_k or s.top_p < 1)]:
        weights[cut] = _truncate(weights[cut], [samplings[row] for row in cut])
    # In order of token id, not of likelihood, where rounding could swap two tokens and so change a draw.
    cumulative = weights.double().cumsum_(1)
    targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[1] - 1)
    if greedy := [row for row, s in enumerate(samplings) if not s.temperature]:
        tokens[greedy] = logits[greedy].argmax(1, keepdim=True)
    return tokens[:, 0].tolist(), (scaled.gather(1, tokens)[:, 0] - log_total).tolist()


def _truncate(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Zero all but the top k, then all but the top p of those. Ties with the last token kept are kept too."""
    size = weights.shape[1]
    if weights.is_cpu:  # numpy's sort is vectorised
        ranked = torch.from_numpy(np.sort(weights.numpy())).flip(1)
    else:
        ranked = weights.sort(descending=True).values
    cumulative = ranked.to(torch.float64, copy=True).cumsum_(1)
    kth = torch.tensor([[min(s.top_k or size, size) - 1] for s in samplings], device=weights.device)
    mass = cumulative.gather(1, kth) * cumulative.new_tensor([[s.top_p] for s in samplings])
    last = torch.searchsorted(cumulative, mass).minimum(kth)
    return weights.masked_fill_(weights < ranked.gather(1, last), 0)
