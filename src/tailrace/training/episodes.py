"""`prepare`: a batch's advantages and loss weights, in which an episode of several rows counts once."""

import reprlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tailrace._checks import real_number
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.errors import InputError
from tailrace.training.advantages import checked_rewards, group_advantages, per_token
from tailrace.training.ranks import share
from tailrace.training.weights import Mode, agreed, checked_settings, spread_weights, trained_tokens

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def prepare(
    batch: Batch,
    *,
    mode: Mode = "token",
    denominator: float | None = None,
    averaged_over: int = 1,
    scale: bool = True,
    epsilon: float = 1e-6,
    partial: bool = False,
    across: "ProcessGroup | None" = None,
) -> Batch:
    """Add the columns `advantages` and `weights`, from `reward`, `group` and `response_mask`.

    Rows with the same `group` and `sample` are one episode. It counts once in its group's baseline, and is one
    sequence to `mode="sequence"`. Call this before the batch is cut into micro-batches.

    Args:
        mode, denominator, averaged_over, across: As for `loss_weights`.
        scale, epsilon: As for `group_advantages`.
        partial: The batch is some whole groups of a step. Its weights are left undivided, and its share of the
            divisor is in `info["denominator"]`. Give the sum of those to `divide_gradients`.
    """

    def describe() -> list[Any]:
        settings = checked_settings(mode, denominator, averaged_over)
        settings |= {"scale": bool(scale), "epsilon": real_number("epsilon", epsilon, 0), "partial": partial}
        if partial and mode == "constant":
            raise InputError("mode='constant' knows its denominator from the start: leave out partial=True")
        return [settings, _rows(need_batch("batch", batch))]

    shares, rank = share(describe, across)
    settings = agreed([settings for settings, _ in shares])
    rows = [row for _, own in shares for row in own]
    known: dict[Any, int] = {}
    keys = [
        number if sample is None else (group, sample) for number, (group, sample, _, _) in enumerate(rows)
    ]
    episodes = np.array([known.setdefault(key, len(known)) for key in keys], np.int64)
    firsts = [rows[row] for row in np.unique(episodes, return_index=True)[1]]
    for (group, sample, reward, _), episode in zip(rows, episodes, strict=True):
        if reward != firsts[episode][2]:
            raise InputError(
                f"the rows of group {group!r}, sample {sample!r} are one episode, "
                f"but have the rewards {firsts[episode][2]} and {reward}"
            )
    rewards = torch.tensor([reward for _, _, reward, _ in firsts], dtype=torch.float64)
    advantages = group_advantages(rewards, [group for group, *_ in firsts], scale=scale, epsilon=epsilon)
    tokens = np.bincount(episodes, [count for *_, count in rows], len(firsts))
    total = int(tokens.sum() if mode == "token" else np.count_nonzero(tokens))

    start = sum(len(own) for _, own in shares[:rank])
    own = episodes[start : start + len(batch)]
    mask = _mask(batch)
    exact = "reward" in batch and getattr(batch["reward"], "dtype", None) == torch.float64
    dtype = torch.float64 if exact else torch.float32
    divisor = 1 if partial else settings["denominator"] or max(total, 1)
    within = np.maximum(tokens[own], 1) if mode == "sequence" else np.ones(len(own))
    prepared = batch.with_columns(
        advantages=per_token(advantages[own].to(mask.device, dtype), mask),
        weights=spread_weights(averaged_over / (divisor * within), mask, dtype),
    )
    return prepared.with_info(denominator=total) if partial else prepared


def divide_gradients(model: torch.nn.Module, denominator: float) -> None:
    """End a step whose parts were prepared with `partial=True`. Call it before the gradients are clipped."""
    denominator = real_number("denominator", denominator, 0) or 1.0  # without a token, the gradients are 0
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.div_(denominator)


def _rows(batch: Batch) -> list[tuple[int | str, int | str | None, float, int]]:
    """Each row's group, sample, reward and number of tokens to train on."""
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
    if batch["response_mask"].counts is not None:
        raise InputError("prepare needs one sequence in each row of 'response_mask'")
    return list(zip(groups, samples, rewards, counts.tolist(), strict=True))


def _mask(batch: Batch) -> Ragged:
    """A rank without rows need not have the others' columns."""
    return batch["response_mask"] if "response_mask" in batch else Ragged.from_list([], dtype=torch.bool)
