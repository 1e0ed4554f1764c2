"""Which comes first, ranks or micro-batches? Tries the ways that apply, and keeps the best."""

from collections.abc import Iterator

import numpy as np

from tailrace.balance.packing import totals
from tailrace.balance.partition import partition
from tailrace.balance.result import Ints
from tailrace.balance.steps import Problem, StepPacker, fewest_steps


def solve(problem: Problem) -> tuple[Ints, int]:
    """Each row's micro-batch, as rank * steps + step, and the number of steps."""
    ranks = problem.ranks
    fewest = problem.allowed(fewest_steps(problem.lengths, ranks, problem.cap))
    ranks_first = problem.equal_rows or problem.groups is not None
    tried = []
    for owners in _constrained_owners(problem) if ranks_first else _free_owners(problem, fewest):
        if fewest == 1 and owners is not None and totals(problem.lengths, owners, ranks).max() <= problem.cap:
            return owners, 1
        batches, steps = StepPacker(problem, owners).assign()
        loads = totals(problem.costs, batches, ranks * steps).reshape(ranks, steps)
        duration = int(loads.max(axis=0).sum())
        empty = ranks * steps - np.count_nonzero(np.bincount(batches))
        # The best has the fewest steps, then the fewest empty micro-batches, then the least waiting.
        tried.append(((steps, empty, duration + int(loads.sum(axis=1).max())), batches))
        even = duration * ranks <= int(loads.sum()) * 1001 // 1000
        if (steps == fewest) if ranks_first else (owners is None and even):
            break
    (steps, _, _), batches = min(tried, key=lambda attempt: attempt[0])
    return batches, steps


def _free_owners(problem: Problem, fewest: int) -> Iterator[Ints | None]:
    """Each row's rank, or None to choose ranks last. That packs tighter, but ranks first can be more even."""
    if fewest > 1:
        yield None
    yield problem.owners(problem.costs)
    if fewest == 1:
        yield None


def _constrained_owners(problem: Problem) -> Iterator[Ints]:
    """Ranks of even cost, then other ranks that may need fewer steps."""
    lengths, ranks = problem.lengths, problem.ranks
    yield problem.owners(problem.costs)
    if problem.costs is not lengths:
        yield problem.owners(lengths)
    if (long := lengths > problem.cap // 2).any():
        # No two of these share a micro-batch, so each counts as a full one.
        yield problem.owners(np.where(long, problem.cap, lengths))
    if problem.groups is None:
        # Pack freely, then see whether whole micro-batches can be dealt out in equal rows.
        batches, steps = StepPacker(problem, None).assign()
        owners = partition(np.bincount(batches, minlength=ranks * steps), ranks, equal=True)[batches]
        if np.ptp(np.bincount(owners, minlength=ranks)) <= 1:
            yield owners
