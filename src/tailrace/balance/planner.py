"""Rows to ranks and micro-batches."""

import heapq
from typing import Any

import numpy as np

from tailrace.balance.result import Plan
from tailrace.errors import InputError, whole_number


def plan(lengths: Any, *, ranks: int = 1, max_tokens: int | None = None, min_steps: int = 1) -> Plan:
    """Spread rows over ranks and steps, evenly and within `max_tokens` a micro-batch."""
    ranks = whole_number("ranks", ranks, 1)
    sizes = [int(length) for length in lengths]
    steps = whole_number("min_steps", min_steps, 1)
    if max_tokens is not None:
        for row, length in enumerate(sizes):
            if length > max_tokens:
                raise InputError(f"row {row} has {length} tokens, more than max_tokens={max_tokens}")
        steps = max(steps, -(-sum(sizes) // (max_tokens * ranks)))
    while True:
        heap = [(0, part) for part in range(ranks * steps)]
        parts = np.zeros(len(sizes), np.int64)
        for row in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            load, parts[row] = heap[0]
            heapq.heapreplace(heap, (load + sizes[row], heap[0][1]))
        if max_tokens is None or max(heap)[0] <= max_tokens:
            break
        steps += 1
    counts = np.bincount(parts, minlength=ranks * steps).reshape(ranks, steps)
    tokens = np.bincount(parts, sizes, ranks * steps).astype(np.int64).reshape(ranks, steps)
    return Plan(np.argsort(parts, kind="stable"), counts, tokens)
