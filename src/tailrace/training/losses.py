"""The clipped policy loss of PPO, GRPO, DAPO and GSPO, as a sum that can be cut anywhere."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import real_number
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.errors import InputError
from tailrace.training.advantages import per_token

Ratio = Literal["token", "sequence"]
_LOG_LIMIT = 20  # of a ratio, so that its exponential stays finite


@overload
def policy_loss(
    logprobs: Ragged,
    batch: Batch,
    *,
    clip: Sequence[float] | None = ...,
    ratio: Ratio = ...,
    kl: float = ...,
    correction: float | None = ...,
    metrics: Literal[False] = ...,
) -> Tensor: ...
@overload
def policy_loss(
    logprobs: Ragged,
    batch: Batch,
    *,
    clip: Sequence[float] | None = ...,
    ratio: Ratio = ...,
    kl: float = ...,
    correction: float | None = ...,
    metrics: Literal[True],
) -> tuple[Tensor, dict[str, Tensor]]: ...
def policy_loss(
    logprobs: Ragged,
    batch: Batch,
    *,
    clip: Sequence[float] | None = (0.8, 1.2),
    ratio: Ratio = "token",
    kl: float = 0.0,
    correction: float | None = None,
    metrics: bool = False,
) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
    """This micro-batch's share of the step's loss. A token of weight 0 counts for nothing, whatever it holds.

    `batch` has `advantages` and `weights`, as from `prepare`. The ratio is taken against its `old_logprobs`, or
    without that column against the engine's `logprobs`.

    Args:
        logprobs: The model's, from `model_logprobs`.
        clip: The ratio's lower and upper bound, or None for neither.
        ratio: Each token's own, or with "sequence" the geometric mean of its row's (GSPO).
        kl: The weight of the KL divergence from the column `ref_logprobs`, by the estimator k3.
        correction: Weigh each token by the old policy's probability over the engine's, up to this cap. Without
            `old_logprobs`, the old policy is then the model as it is.
        metrics: Also return `clip_share`, `approx_kl` and, with `ref_logprobs`, `kl`. They are weighted like the
            loss, and add up over micro-batches as it does.
    """
    low, high = _bounds(clip)
    kl = real_number("kl", kl, 0)
    cap = None if correction is None else real_number("correction", correction, 0, above=True)
    if ratio not in ("token", "sequence"):
        raise InputError(f"ratio must be 'token' or 'sequence', not {ratio!r}")
    if not isinstance(logprobs, Ragged) or logprobs.values.ndim != 1:
        raise InputError(
            f"logprobs must be a Ragged with a number for each token, not {reprlib.repr(logprobs)}"
        )
    need_batch("batch", batch)

    counted = _column(batch, "weights", logprobs) != 0
    if "response_mask" in batch:
        counted &= _column(batch, "response_mask", logprobs).bool()

    def column(name: str) -> Tensor:
        return _column(batch, name, logprobs).where(counted, 0)

    weights, advantages = column("weights"), column("advantages")
    new = logprobs.values.to(torch.promote_types(logprobs.dtype, torch.float32)).where(counted, 0)
    if "old_logprobs" in batch:
        old = column("old_logprobs")
    elif cap is None:
        old = column("logprobs")
    else:
        old = new.detach()

    log_ratio = new - old
    if ratio == "sequence":
        # The row's value, with each token's own gradient: so advantages may differ within a row.
        counts = logprobs.with_values(counted).sum().clamp(min=1)
        means = logprobs.with_values(log_ratio.detach()).sum() / counts
        log_ratio = per_token(means, logprobs).values + (new - new.detach())
    ratios = log_ratio.clamp(-_LOG_LIMIT, _LOG_LIMIT).exp()
    clipped = torch.where(advantages > 0, ratios > high, (ratios < low) & (advantages < 0))
    losses = -advantages * ratios.where(~clipped, ratios.detach().clamp(low, high))
    if cap is not None:
        losses = losses * (old - column("logprobs")).exp().clamp(max=cap)
    shown = {"clip_share": clipped, "approx_kl": old - new}
    if kl or (metrics and "ref_logprobs" in batch):
        gap = (column("ref_logprobs") - new).clamp(-_LOG_LIMIT, _LOG_LIMIT)
        shown["kl"] = gap.expm1() - gap
        losses = losses + kl * shown["kl"] if kl else losses
    loss = (weights * losses).sum()
    if not metrics:
        return loss
    return loss, {name: (weights * values.detach()).sum() for name, values in shown.items()}


def _bounds(clip: Any) -> tuple[float, float]:
    if clip is None:
        return 0, torch.inf
    if not isinstance(clip, Sequence) or len(clip) != 2:
        raise InputError(f"clip must be the ratio's two bounds, such as (0.8, 1.2), not {reprlib.repr(clip)}")
    high = torch.inf if clip[1] == torch.inf else real_number("clip's upper bound", clip[1], 1)
    return real_number("clip's lower bound", clip[0], 0, 1), high


def _column(batch: Batch, name: str, like: Ragged) -> Tensor:
    """A value for each token of `like`, on its device and without a gradient."""
    if not len(batch) and not len(like):
        return like.values.detach()
    if name not in batch:
        hint = ": call prepare first" if name in ("advantages", "weights") else ""
        raise InputError(f"policy_loss needs the column {name!r}, but the batch has {batch.columns}{hint}")
    column = batch[name]
    if name == "advantages" and isinstance(column, Tensor) and column.shape == (len(like),):
        column = per_token(column, like)
    fits = isinstance(column, Ragged) and np.array_equal(column.offsets, like.offsets)
    if not fits or column.values.ndim != 1:
        raise InputError(f"column {name!r} must have the rows and lengths of {like}, not be {column!r:.100}")
    values: Tensor = column.values.detach().to(like.device)
    return values
