"""Matching a plan's steps with the outputs that were computed for them."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from tailrace._checks import instance_of, whole_number
from tailrace.balance import Plan
from tailrace.batch.indices import Ints
from tailrace.errors import InputError


def rows(plan: Plan, rank: int | None) -> tuple[Ints, Ints]:
    """The rows of one rank's steps, or of all, rank by rank, and how many each step has."""
    steps = [step for number in _ranks(plan, rank) for step in plan.indices[number]]
    return np.concatenate(steps, dtype=np.int64), np.array([len(step) for step in steps])


def restoring_order(plan: Plan, rank: int | None) -> Ints:
    """The `argsort` of the steps' rows, in linear time: steps [4, 7] and [2] give [2, 0, 1]."""
    planned, _ = rows(plan, rank)
    places = np.full(len(plan.order), -1, np.int64)
    places[planned] = np.arange(len(planned))
    return places[places >= 0]


def by_step(outputs: Sequence[object], plan: Plan, rank: int | None) -> Iterator[tuple[str, object, Ints]]:
    """Each step's output, with its name for messages and the rows that it is for."""
    ranks = _ranks(plan, rank)
    if rank is None and not isinstance(outputs, Iterable):
        raise InputError(f"outputs must hold a list for each rank, not {reprlib.repr(outputs)}")
    by_rank = list(outputs) if rank is None else [outputs]
    wanted = [plan.steps] * len(ranks)
    found = [len(own) if isinstance(own, Sequence) else type(own).__name__ for own in by_rank]
    if found != wanted:
        raise InputError(f"outputs must hold a list for each rank, of {wanted} steps, not {found}")
    for number, own in zip(ranks, cast(list[Sequence[object]], by_rank), strict=True):
        for step, output in enumerate(own):
            yield f"the output of rank {number}, step {step}", output, plan.indices[number][step]


def _ranks(plan: Plan, rank: int | None) -> Sequence[int]:
    instance_of("plan", plan, Plan, "what tailrace.plan returns")
    if rank is None:
        return range(plan.ranks)
    if whole_number("rank", rank, 0) >= plan.ranks:
        raise InputError(f"the plan has {plan.ranks} ranks, so there is no rank {rank}")
    return [rank]
