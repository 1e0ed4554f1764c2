"""The loss as a plain sum over tokens, which can be cut anywhere: each token's weight, and its clipped objective."""

import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args, overload

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import one_of, real_number, whole_number
from tailrace._ranks import Group, Ranks
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.indices import Ints
from tailrace.errors import InputError
from tailrace.training.tokens import per_token, token_values, trained_tokens, widened

Mode = Literal["token", "sequence", "constant"]
Ratio = Literal["token", "sequence"]
_LOG_LIMIT = 20  # of a ratio, so that its exponential stays finite


@dataclass
class Averaging:
    """How tokens' losses become the step's loss: the checked arguments of `loss_weights`."""

    mode: Mode
    denominator: float | None
    averaged_over: int

    def __post_init__(self) -> None:
        self.mode = one_of("mode", self.mode, get_args(Mode))
        self.averaged_over = whole_number("averaged_over", self.averaged_over, 1)
        if self.mode == "constant":
            self.denominator = real_number("denominator", self.denominator, 0, above=True)
        elif self.denominator is not None:
            raise InputError(f"denominator={self.denominator!r} needs mode='constant', not {self.mode!r}")

    def count(self, tokens: Ints) -> int:
        """What sequences that train on so many `tokens` add to the step's divisor."""
        return int(tokens.sum() if self.mode == "token" else np.count_nonzero(tokens))

    def weights(self, mask: Ragged, tokens: Ints, count: int, dtype: torch.dtype) -> Ragged:
        """Given the step's whole `count`, and the `tokens` over which each sequence of `mask` takes its mean."""
        within = np.maximum(tokens, 1) if self.mode == "sequence" else np.ones(len(tokens))
        weights = self.averaged_over / ((self.denominator or max(count, 1)) * within)
        repeated = torch.from_numpy(np.repeat(weights, mask.sequences.lengths))
        return mask.with_values(repeated.to(dtype).to(mask.device) * mask.values.bool())


def loss_weights(
    mask: Ragged,
    *,
    mode: Mode = "token",
    denominator: float | None = None,
    averaged_over: int = 1,
    across: Group = None,
    dtype: torch.dtype = torch.float32,
) -> Ragged:
    """Weights in the shape of `mask`. Each micro-batch's loss is `(weights.values * losses).sum()`.

    Call it before the batch is cut into micro-batches, and keep the result as a column. The mask
    [[1, 1, 0], [1]] gets [[1/3, 1/3, 0], [1/3]] by "token", and [[1/4, 1/4, 0], [1/2]] by "sequence".

    Args:
        mask: True for the tokens to train on, as in `response_mask`.
        mode: The mean over all tokens; the mean over sequences of their token means; or the sum over a
            constant `denominator`. A sequence that is all masked does not count.
        averaged_over: How many ranks' gradients the backend averages, as DDP and FSDP do. 1 if it sums them.
        across: The process group whose ranks each hold a part of the batch, and all call this. Without it,
            `mask` is the whole batch's.
    """
    ranks = Ranks.across("loss_weights", across)
    with ranks.checking():
        averaging, tokens = Averaging(mode, denominator, averaged_over), trained_tokens(mask)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InputError(f"dtype must be a floating-point one, not {dtype!r}")
    count = sum(ranks.share(averaging.count(tokens), str(averaging)))
    return averaging.weights(mask, tokens, count, dtype)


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

        policy_loss(model_logprobs(model, part)["logprobs"], part, clip=(0.8, 1.28)).backward()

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
    one_of("ratio", ratio, get_args(Ratio))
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
    new = widened(logprobs.values).where(counted, 0)
    if "old_logprobs" in batch:
        old = column("old_logprobs")
    elif cap is None:
        old = column("logprobs")
        if (kind := batch.info.get("logprobs")) in ("raw", "processed"):
            advice = "add `old_logprobs` from model_logprobs under torch.no_grad()"
            warnings.warn(f"the ratio to the engines' {kind} logprobs is biased: {advice}", stacklevel=2)
    else:
        old = new.detach()

    log_ratio = new - old
    if ratio == "sequence":
        # Each token gets its row's mean as the value, but keeps its own gradient, so that advantages may differ
        # within a row.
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


def _bounds(clip: Sequence[float] | None) -> tuple[float, float]:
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
    return token_values(f"column {name!r}", column, like).to(like.device)
