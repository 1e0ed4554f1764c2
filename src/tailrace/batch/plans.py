"""Matching a plan's steps with the outputs that were computed for them."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tailrace._checks import whole_number
from tailrace.batch.columns import as_column
from tailrace.batch.indices import Ints, as_ints, sorting
from tailrace.batch.ragged import Ragged
from tailrace.errors import InputError

if TYPE_CHECKING:
    from tailrace.balance import Plan


def steps(plan: "Plan", rank: int | None) -> list[Ints]:
    """The rows of each step: of one rank, or of all, rank by rank."""
    return [step for number in _ranks(plan, rank) for step in plan.indices[number]]


def rows(steps: list[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *steps])


def collect(
    outputs: Any, plan: "Plan", rank: int | None, lengths: Any, batch: type
) -> tuple[list[Any], Ints]:
    """The outputs, each with its step's rows, and the order that undoes the plan once they are joined."""
    ranks = _ranks(plan, rank)
    outputs = outputs if rank is None else [outputs]
    if not isinstance(outputs, Iterable):
        raise InputError(f"outputs must hold a list for each rank, not {reprlib.repr(outputs)}")
    outputs = list(outputs)
    wanted = [len(plan.indices[number]) for number in ranks]
    found = [len(own) if isinstance(own, Sequence) else type(own).__name__ for own in outputs]
    if found != wanted:
        raise InputError(f"outputs must hold a list for each rank, of {wanted} steps, not {found}")
    if lengths is not None and len(lengths := as_ints("lengths", lengths)) != len(plan.order):
        raise InputError(f"the plan is for {len(plan.order)} rows, but there are {len(lengths)} lengths")

    order = sorting(rows(steps(plan, rank)), len(plan.order))
    parts = []
    for number, own in zip(ranks, outputs, strict=True):
        for step, (output, indices) in enumerate(zip(own, plan.indices[number], strict=True)):
            if not len(indices) and (len(order) or output is None):
                continue
            what = f"the output of rank {number}, step {step}"
            part: Any = output if isinstance(output, batch) else as_column(what, output)
            if not len(indices):
                part = part[:0]  # a filler's output still tells the type of an empty result
            size, unit = (len(indices), "rows") if lengths is None else (lengths[indices].sum(), "tokens")
            if len(part) != size:
                raise InputError(f"{what} has {len(part)} rows, but the step has {size} {unit}")
            parts.append(part if lengths is None else Ragged.from_lengths(part, lengths[indices]))
    return parts or [torch.empty(0) if lengths is None else Ragged(torch.empty(0), [0])], order


def _ranks(plan: "Plan", rank: int | None) -> Sequence[int]:
    if not hasattr(plan, "indices") or not hasattr(plan, "order"):
        raise InputError(f"plan must be what tailrace.plan returns, not {reprlib.repr(plan)}")
    if rank is None:
        return range(len(plan.indices))
    if whole_number("rank", rank, 0) >= len(plan.indices):
        raise InputError(f"the plan has {len(plan.indices)} ranks, so there is no rank {rank}")
    return [rank]
