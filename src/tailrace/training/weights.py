"""A weight for each token, such that the loss is a plain sum and can be cut anywhere."""

import reprlib
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from tailrace.batch import Ragged
from tailrace.batch.indices import Ints
from tailrace.errors import InputError, real_number, whole_number
from tailrace.training.ranks import share

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MODES = ("token", "sequence", "constant")


def loss_weights(
    mask: Ragged,
    *,
    mode: Literal["token", "sequence", "constant"] = "token",
    denominator: float | None = None,
    averaged_over: int = 1,
    across: "ProcessGroup | None" = None,
    dtype: torch.dtype = torch.float32,
) -> Ragged:
    """Weights in the shape of `mask`. Each micro-batch's loss is `(weights.values * losses).sum()`.

    Call it before the batch is cut into micro-batches, and keep the result as a column.

    Args:
        mask: True for the tokens to train on, as in `response_mask`.
        mode: The mean over all tokens; the mean over sequences of their token means; or the sum over a
            constant `denominator`. A sequence that is all masked does not count.
        averaged_over: How many ranks' gradients the backend averages, as DDP and FSDP do. 1 if it sums them.
        across: The process group whose ranks each hold a part of the batch, and all call this. Without it,
            `mask` is the whole batch's.
    """

    def describe() -> list[Any]:
        if mode not in _MODES:
            raise InputError(f"mode must be one of {_MODES}, not {mode!r}")
        if mode != "constant" and denominator is not None:
            raise InputError(f"denominator={denominator!r} needs mode='constant', not {mode!r}")
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InputError(f"dtype must be a floating-point one, not {dtype!r}")
        settings = {
            "mode": mode,
            "denominator": mode == "constant" and real_number("denominator", denominator, 0, above=True),
            "averaged_over": whole_number("averaged_over", averaged_over, 1),
        }
        counts = _counts(mask)
        return [settings, int(counts.sum() if mode == "token" else np.count_nonzero(counts))]

    shares, _ = share(describe, across)
    first = shares[0][0]
    for rank, (settings, _) in enumerate(shares):
        if settings != first:
            raise InputError(f"the ranks disagree: rank 0 has {first}, and rank {rank} has {settings}")
    total = first["denominator"] or max(sum(count for _, count in shares), 1)
    sequences = mask.sequences
    within = np.maximum(_counts(mask), 1) if mode == "sequence" else np.ones(len(sequences))
    weights = np.repeat(first["averaged_over"] / (total * within), sequences.lengths)
    return mask.with_values(torch.from_numpy(weights).to(dtype).to(mask.device) * mask.values.bool())


def _counts(mask: Ragged) -> Ints:
    """How many tokens each sequence trains on."""
    if not isinstance(mask, Ragged) or mask.values.ndim != 1:
        raise InputError(f"mask must be a Ragged with a flag for each token, not {reprlib.repr(mask)}")
    values = mask.values.detach().cpu()
    flags = values.bool()
    if values.dtype != torch.bool and len(odd := values[values != flags.to(values.dtype)]):
        raise InputError(f"mask must hold only zeros and ones, not {odd[0].item()}")
    return np.diff(np.concatenate([[0], flags.numpy().cumsum()])[mask.sequences.offsets])
