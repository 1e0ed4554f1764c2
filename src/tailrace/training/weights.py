"""A weight for each token, such that the loss is a plain sum and can be cut anywhere."""

import reprlib
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from tailrace._checks import real_number, whole_number
from tailrace.batch import Ragged
from tailrace.batch.indices import Ints
from tailrace.errors import InputError
from tailrace.training.ranks import share

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Mode = Literal["token", "sequence", "constant"]
_MODES = ("token", "sequence", "constant")


def loss_weights(
    mask: Ragged,
    *,
    mode: Mode = "token",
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
        settings = checked_settings(mode, denominator, averaged_over)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InputError(f"dtype must be a floating-point one, not {dtype!r}")
        counts = trained_tokens(mask)
        return [settings, int(counts.sum() if mode == "token" else np.count_nonzero(counts))]

    shares, _ = share(describe, across)
    settings = agreed([settings for settings, _ in shares])
    total = settings["denominator"] or max(sum(count for _, count in shares), 1)
    within = np.maximum(trained_tokens(mask), 1) if mode == "sequence" else np.ones(len(mask.sequences))
    return spread_weights(settings["averaged_over"] / (total * within), mask, dtype)


def checked_settings(mode: Mode, denominator: float | None, averaged_over: int) -> dict[str, Any]:
    if mode not in _MODES:
        raise InputError(f"mode must be one of {_MODES}, not {mode!r}")
    if mode != "constant" and denominator is not None:
        raise InputError(f"denominator={denominator!r} needs mode='constant', not {mode!r}")
    return {
        "mode": mode,
        "denominator": mode == "constant" and real_number("denominator", denominator, 0, above=True),
        "averaged_over": whole_number("averaged_over", averaged_over, 1),
    }


def agreed(settings: list[dict[str, Any]]) -> dict[str, Any]:
    """The settings that all ranks gave."""
    for rank, own in enumerate(settings):
        if own != settings[0]:
            raise InputError(f"the ranks disagree: rank 0 has {settings[0]}, and rank {rank} has {own}")
    return settings[0]


def spread_weights(weights: NDArray[np.float64], mask: Ragged, dtype: torch.dtype) -> Ragged:
    """Each sequence's weight at its unmasked tokens."""
    repeated = torch.from_numpy(np.repeat(weights, mask.sequences.lengths))
    return mask.with_values(repeated.to(dtype).to(mask.device) * mask.values.bool())


def trained_tokens(mask: Ragged) -> Ints:
    """How many tokens each sequence trains on."""
    if not isinstance(mask, Ragged) or mask.values.ndim != 1:
        raise InputError(f"mask must be a Ragged with a flag for each token, not {reprlib.repr(mask)}")
    values = mask.values.detach().cpu()
    flags = values.bool()
    if values.dtype != torch.bool and len(odd := values[values != flags.to(values.dtype)]):
        raise InputError(f"mask must hold only zeros and ones, not {odd[0].item()}")
    return np.diff(np.concatenate([[0], flags.numpy().cumsum()])[mask.sequences.offsets])
