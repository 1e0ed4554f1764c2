"""Advantages: a sample's reward relative to its siblings', or a token's return relative to a critic's values."""

import math
import reprlib
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace._checks import real_number
from tailrace.batch import Batch, Ragged
from tailrace.batch.tensors import as_tensor, take
from tailrace.errors import InputError
from tailrace.training.ranks import share
from tailrace.training.weights import trained_tokens

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def group_advantages(
    rewards: Any,
    groups: Any,
    *,
    scale: bool = True,
    epsilon: float = 1e-6,
    across: "ProcessGroup | None" = None,
) -> Tensor:
    """Each reward less its group's mean, and with `scale` over the group's standard deviation + `epsilon`.

    `groups` has an integer or a string for each row. Siblings may sit anywhere, and with `across` on any rank
    of that process group: the result has the same bits. A group whose rewards are all equal gets zeros.
    """

    def describe() -> list[Any]:
        real_number("epsilon", epsilon, 0)
        return list(checked_rewards(rewards, groups))

    shares, rank = share(describe, across)
    values = np.array([number for numbers, _ in shares for number in numbers], np.float64)
    known: dict[int | str, int] = {}
    which = np.array([known.setdefault(label, len(known)) for _, labels in shares for label in labels], int)

    # Sums go in the order of the rewards, not of the rows, and from the lowest, so that equal ones cancel.
    order = np.lexsort((values, which))
    values, which = values[order], which[order]
    sizes = np.bincount(which)
    values -= values[sizes.cumsum() - sizes][which]
    values -= (np.bincount(which, values) / sizes)[which]
    if scale:
        spread = np.sqrt(np.bincount(which, values**2) / np.maximum(sizes - 1, 1)) + epsilon
        values /= np.where(spread > 0, spread, 1)[which]

    start = sum(len(numbers) for numbers, _ in shares[:rank])
    own = torch.from_numpy(values[order.argsort()][start : start + len(shares[rank][0])])
    if not isinstance(rewards, Tensor):
        return own.float()
    return (own if rewards.dtype == torch.float64 else own.float()).to(rewards.device)


def per_token(values: Tensor, like: Ragged) -> Ragged:
    """Each row's value, such as its advantage, at every token that the row has in `like`."""
    values = as_tensor("values", values)
    if not isinstance(like, Ragged) or len(like) != len(values):
        raise InputError(f"like must be a Ragged of {len(values)} rows, not {reprlib.repr(like)}")
    return like.with_values(take(values, np.repeat(np.arange(len(like)), like.lengths)))


def gae(
    rewards: Ragged | Tensor, values: Ragged, mask: Ragged, *, gamma: float = 1.0, lam: float = 0.95
) -> Batch:
    """Generalised advantage estimation: a Batch of `advantages` and `returns`, in the shape of `values`.

    `rewards` has a number for each token, or one for each row, which its last unmasked token earns. A masked token
    is no step: it is passed over whatever it holds, and gets zeros. Nothing is whitened, and nothing has a gradient.
    """
    gamma, lam = real_number("gamma", gamma, 0, 1), real_number("lam", lam, 0, 1)
    counts = trained_tokens(mask)
    by_token = {"values": values} | ({"rewards": rewards} if isinstance(rewards, Ragged) else {})
    for name, column in by_token.items():
        fits = isinstance(column, Ragged) and np.array_equal(column.offsets, mask.offsets)
        if not fits or column.values.ndim != 1 or len(counts) != len(mask):
            raise InputError(
                f"{name} must have the rows and lengths of the mask, {mask}, not be {column!r:.100}"
            )
    kept = mask.values.bool().numpy(force=True)
    estimates, ends = _numbers(values.values)[kept], counts.cumsum()
    if isinstance(rewards, Ragged):
        earned = _numbers(rewards.values)[kept]
    else:
        finals = np.array(checked_rewards(rewards, range(len(mask)))[0])
        earned = np.zeros(len(estimates))
        earned[ends[counts > 0] - 1] = finals[counts > 0]
    left = np.repeat(ends, counts) - np.arange(len(estimates)) - 1  # the steps that follow in the row
    advantages = earned + gamma * np.where(left > 0, np.roll(estimates, -1), 0) - estimates
    # Each round doubles the number of later terms that a step has summed: 2, 4, 8 and so on.
    reach = 1
    while len(steps := np.flatnonzero(left >= reach)):
        advantages[steps] += (gamma * lam) ** reach * advantages[steps + reach]
        reach *= 2

    def column_of(numbers: NDArray[np.float64]) -> Ragged:
        full = np.zeros(len(kept))
        full[kept] = numbers
        dtype = torch.promote_types(values.dtype, torch.float32)
        return values.with_values(torch.from_numpy(full).to(values.device, dtype))

    return Batch({"advantages": column_of(advantages), "returns": column_of(advantages + estimates)})


def _numbers(values: Tensor) -> NDArray[np.float64]:
    return values.detach().cpu().double().numpy()


def checked_rewards(rewards: Any, groups: Any) -> tuple[list[float], list[int | str]]:
    numbers, labels = _as_list("rewards", rewards), _as_list("groups", groups)
    if len(numbers) != len(labels):
        raise InputError(f"there are {len(numbers)} rewards, but groups for {len(labels)} rows")
    for row, (number, label) in enumerate(zip(numbers, labels, strict=True)):
        if not isinstance(number, Real) or not math.isfinite(number):
            raise InputError(f"rewards must be finite numbers, but row {row} has {reprlib.repr(number)}")
        if not isinstance(label, int | str):
            raise InputError(f"groups are integers or strings, but row {row} has {reprlib.repr(label)}")
    return list(map(float, numbers)), labels


def _as_list(name: str, values: Any) -> list[Any]:
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, list | tuple | range):
        raise InputError(f"{name} must have a value for each row, not be {reprlib.repr(values)}")
    return [item.item() if isinstance(item, np.generic) else item for item in items]
