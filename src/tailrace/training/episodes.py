"""`prepare`: a batch's advantages and loss weights, in which an episode of several rows counts once."""

import reprlib
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from tailrace._checks import real_number
from tailrace._ranks import Group, Ranks
from tailrace.balance.siblings import numbered
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.ragged import need_flat
from tailrace.errors import InputError
from tailrace.training.advantages import checked_rewards, relative_rewards
from tailrace.training.loss import Averaging, Mode
from tailrace.training.tokens import per_token, trained_tokens


class _Row(NamedTuple):
    group: int | str
    sample: int | str | None  # None makes the row an episode of its own
    reward: float
    tokens: int  # to train on


def prepare(
    batch: Batch,
    *,
    mode: Mode = "token",
    denominator: float | None = None,
    averaged_over: int = 1,
    scale: bool = True,
    epsilon: float = 1e-6,
    partial: bool = False,
    across: Group = None,
) -> Batch:
    """Add the columns `advantages` and `weights`, from `reward`, `group` and `response_mask`.

    Rows with the same `group` and `sample` are one episode. It counts once in its group's baseline, and is one
    sequence to `mode="sequence"`. Call this before the batch is cut into micro-batches.

        batch = prepare(batch, mode="token", averaged_over=torch.distributed.get_world_size())

    Args:
        mode, denominator, averaged_over, across: As for `loss_weights`.
        scale, epsilon: As for `group_advantages`.
        partial: The batch is some whole groups of a step. Its weights are left undivided, and its share of the
            divisor is in `info["denominator"]`. Give the sum of those to `divide_gradients`.
    """
    ranks = Ranks.across("prepare", across)
    with ranks.checking():
        averaging, epsilon = Averaging(mode, denominator, averaged_over), real_number("epsilon", epsilon, 0)
        if partial and mode == "constant":
            raise InputError("mode='constant' knows its denominator from the start: leave out partial=True")
        own_rows = _rows(need_batch("batch", batch))
    shares = ranks.share(own_rows, f"{averaging}, scale={bool(scale)}, {epsilon=}, partial={bool(partial)}")
    rows = [_Row(*row) for row in chain(*shares)]  # those of other ranks arrive as lists

    episodes = numbered(n if row.sample is None else (row.group, row.sample) for n, row in enumerate(rows))
    firsts = [rows[number] for number in np.unique(episodes, return_index=True)[1]]
    for row, episode in zip(rows, episodes, strict=True):
        if row.reward != firsts[episode].reward:
            raise InputError(
                f"the rows of group {row.group!r}, sample {row.sample!r} are one episode, "
                f"but have the rewards {firsts[episode].reward} and {row.reward}"
            )
    rewards, groups = np.array([row.reward for row in firsts]), [row.group for row in firsts]
    advantages = relative_rewards(rewards, groups, scale, epsilon)
    tokens = np.bincount(episodes, [row.tokens for row in rows], len(firsts)).astype(np.int64)
    count = averaging.count(tokens)

    own = episodes[sum(map(len, shares[: ranks.rank])) :][: len(batch)]
    # A rank without rows need not have the others' columns.
    mask = batch["response_mask"] if "response_mask" in batch else Ragged.from_list([], dtype=torch.bool)
    exact = "reward" in batch and getattr(batch["reward"], "dtype", None) == torch.float64
    dtype = torch.float64 if exact else torch.float32
    prepared = batch.with_columns(
        advantages=per_token(torch.from_numpy(advantages[own]).to(mask.device, dtype), mask),
        weights=averaging.weights(mask, tokens[own], 1 if partial else count, dtype),
    )
    return prepared.with_info(denominator=count) if partial else prepared


def divide_gradients(model: torch.nn.Module, denominator: float) -> None:
    """End a step whose parts were prepared with `partial=True`. Call it before the gradients are clipped."""
    denominator = real_number("denominator", denominator, 0) or 1.0  # without a token, the gradients are 0
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.div_(denominator)


def _rows(batch: Batch) -> list[_Row]:
    if not len(batch):
        return []
    if missing := [name for name in ("reward", "group", "response_mask") if name not in batch]:
        raise InputError(f"prepare needs the column {missing[0]!r}, but the batch has {batch.columns}")
    rewards, groups = checked_rewards(batch["reward"], batch["group"])
    samples = batch["sample"] if "sample" in batch else [None] * len(batch)
    samples = samples if isinstance(samples, list) else samples.tolist()
    if odd := [sample for sample in samples if not isinstance(sample, int | str | None)]:
        raise InputError(f"the column 'sample' must hold integers or strings, not {reprlib.repr(odd[0])}")
    counts = trained_tokens(batch["response_mask"])
    need_flat("prepare", batch["response_mask"])
    return list(map(_Row, groups, samples, rewards, counts.tolist()))
