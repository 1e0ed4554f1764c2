"""What a user's `score` and `keep` return, checked."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from tailrace.batch import Batch, Ragged
from tailrace.errors import InputError, describe

THREAD = "tailrace-score"


def scoring() -> bool:
    """Whether the caller is a `score` or a `keep`."""
    return threading.current_thread().name.startswith(THREAD)


def contained(function: Callable[[Batch], Any], rows: Batch) -> Any:
    """Call it so that whatever it raises can pass through a future, and ends no more than its group."""
    try:
        return function(rows)
    except BaseException as error:
        raise InputError(describe(error)) from error


def score_columns(given: Any, rows: Batch) -> dict[str, Any]:
    if isinstance(given, Batch):
        if set(given.ids) == set(rows.ids):
            given = rows.select().join(given)
        old = [
            name for name in rows.columns if name in given and given.select(name).equals(rows.select(name))
        ]
        given = dict(given.drop(*old).items())
    given = dict(given) if isinstance(given, Mapping) else {"reward": given}
    if "reward" in given and not isinstance(given["reward"], Ragged):
        given["reward"] = _rewards(given["reward"], len(rows))
    return dict(Batch(given, ids=rows.ids).items())


def verdict(answer: Any) -> bool:
    if answer is None or isinstance(answer, Sequence):
        raise InputError(f"keep must return one truth value for the group, not {answer!r:.80}")
    return bool(answer)


def merged(scores: Sequence[Batch]) -> dict[str, Any]:
    """The columns of several groups. Those that disagree in kind, or that some lack, become cells."""
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for group in scores for name in group.columns):
        parts: list[Any] = [group[name] if name in group else [None] * len(group) for group in scores]
        if all(isinstance(part, torch.Tensor) and part.shape == parts[0].shape for part in parts):
            columns[name] = torch.cat(parts)  # which promotes dtypes
        elif all(isinstance(part, Ragged) for part in parts):
            dtype = reduce(torch.promote_types, (part.dtype for part in parts))
            columns[name] = Ragged.concat(part.to(dtype) for part in parts)
        else:
            columns[name] = [
                cell for part in parts for cell in (part if isinstance(part, list) else part.tolist())
            ]
    return columns


def _rewards(given: Any, count: int) -> torch.Tensor:
    try:
        rewards = torch.as_tensor(given, dtype=torch.float32).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        rewards = torch.empty(0)
    if rewards.shape != (count,) or not rewards.isfinite().all():
        raise InputError(f"score must return {count} finite numbers or a dict of columns, not {given!r:.80}")
    return rewards
