"""Advantages: a sample's reward relative to its siblings', or a token's return relative to a critic's values."""

import math
import reprlib
from collections.abc import Sequence
from itertools import chain
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace._checks import real_number
from tailrace._ranks import Group, Ranks
from tailrace.balance.siblings import numbered
from tailrace.batch import Batch, Ragged
from tailrace.batch.ragged import need_flat
from tailrace.errors import InputError
from tailrace.training.tokens import token_values, trained_tokens, widened

Floats = NDArray[np.float64]


def group_advantages(
    rewards: Tensor | np.ndarray | Sequence[float],
    groups: Tensor | np.ndarray | Sequence[int | str],
    *,
    scale: bool = True,
    epsilon: float = 1e-6,
    across: Group = None,
) -> Tensor:
    """Each reward less its group's mean, and with `scale` over the group's standard deviation + `epsilon`.

    `groups` has an integer or a string for each row. Siblings may sit anywhere, and with `across` on any rank
    of that process group: the result has the same bits. A group whose rewards are all equal gets zeros.

        group_advantages([1, 0, 5, 5], ["a", "a", "b", "b"], scale=False)  # [0.5, -0.5, 0, 0]
    """
    ranks = Ranks.across("group_advantages", across)
    with ranks.checking():
        real_number("epsilon", epsilon, 0)
        own = checked_rewards(rewards, groups)
    numbers, labels = zip(*ranks.share(own), strict=True)
    every = relative_rewards(np.concatenate(numbers), list(chain(*labels)), scale, epsilon)
    start = sum(map(len, numbers[: ranks.rank]))
    advantages = torch.from_numpy(every[start : start + len(numbers[ranks.rank])])
    if not isinstance(rewards, Tensor):
        return advantages.float()
    return advantages.to(rewards.device, torch.promote_types(rewards.dtype, torch.float32))


def relative_rewards(rewards: Floats, groups: Sequence[int | str], scale: bool, epsilon: float) -> Floats:
    # Sums go in the order of the rewards, not of the rows, so that the rows' order changes no bit. A group's
    # lowest reward is taken off first, so that equal ones give exact zeros.
    order = np.lexsort((rewards, which := numbered(groups)))
    values, which = rewards[order], which[order]
    sizes = np.bincount(which)
    values -= values[sizes.cumsum() - sizes][which]
    values -= (np.bincount(which, values) / sizes)[which]
    if scale:
        spread = np.sqrt(np.bincount(which, values**2) / np.maximum(sizes - 1, 1)) + epsilon
        values /= np.where(spread > 0, spread, 1)[which]
    return values[order.argsort()]


def gae(
    rewards: Ragged | Tensor, values: Ragged, mask: Ragged, *, gamma: float = 1.0, lam: float = 0.95
) -> Batch:
    """Generalised advantage estimation: a Batch of `advantages` and `returns`, in the shape of `values`.

    `rewards` has a number for each token, or one for each row, which its last unmasked token earns. A masked token
    is no step: it is passed over whatever it holds, and gets zeros. Nothing is whitened, and nothing has a gradient.
    """
    gamma, lam = real_number("gamma", gamma, 0, 1), real_number("lam", lam, 0, 1)
    counts = trained_tokens(mask)
    need_flat("gae", mask)
    kept, ends = mask.values.bool().numpy(force=True), counts.cumsum()
    estimates = token_values("values", values, mask).cpu().double().numpy()[kept]
    if isinstance(rewards, Ragged):
        earned = token_values("rewards", rewards, mask).cpu().double().numpy()[kept]
    else:
        finals = np.array(checked_rewards(rewards, range(len(mask)))[0])
        earned = np.zeros(len(estimates))
        earned[ends[counts > 0] - 1] = finals[counts > 0]
    left = np.repeat(ends, counts) - np.arange(len(estimates)) - 1  # the steps that follow in the row
    advantages = earned + gamma * np.where(left > 0, np.roll(estimates, -1), 0) - estimates
    # These are the TD errors, which are now summed with their discounted followers. Each round doubles the
    # number of terms that a step holds: a row of 1,000 steps takes 10 rounds.
    reach = 1
    while len(steps := np.flatnonzero(left >= reach)):
        advantages[steps] += (gamma * lam) ** reach * advantages[steps + reach]
        reach *= 2

    def column_of(numbers: Floats) -> Ragged:
        full = np.zeros(len(kept))
        full[kept] = numbers
        return values.with_values(torch.from_numpy(full).to(widened(values.values)))

    return Batch({"advantages": column_of(advantages), "returns": column_of(advantages + estimates)})


def checked_rewards(rewards: object, groups: object) -> tuple[list[float], list[int | str]]:
    numbers, labels = _as_list("rewards", rewards), _as_list("groups", groups)
    if len(numbers) != len(labels):
        raise InputError(f"there are {len(numbers)} rewards, but groups for {len(labels)} rows")
    floats, names = [], []
    for row, (number, label) in enumerate(zip(numbers, labels, strict=True)):
        if not isinstance(number, Real) or not math.isfinite(number):
            raise InputError(f"rewards must be finite numbers, but row {row} has {reprlib.repr(number)}")
        if not isinstance(label, int | str):
            raise InputError(f"groups are integers or strings, but row {row} has {reprlib.repr(label)}")
        floats.append(float(number))
        names.append(label)
    return floats, names


def _as_list(name: str, values: object) -> list[object]:
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, list | tuple | range):
        raise InputError(f"{name} must have a value for each row, not be {reprlib.repr(values)}")
    return [item.item() if isinstance(item, np.generic) else item for item in items]
