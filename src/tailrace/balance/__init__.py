"""Lengths to a `Plan`: which rows each rank takes at each step. Needs numpy alone.

Every row is used once, no micro-batch exceeds `max_tokens`, and all ranks take as many steps. Arithmetic is on
integers and effort is counted, not timed, so every rank computes the same plan.

Read in this order:
    result, planner     `Plan`, and `plan` with the checks of its arguments
    packing, exchange   greedy ways to put rows into parts, and trades that even the parts out
    partition           rows to ranks, with a worked example
    steps               rows to micro-batches
    search              which of those two goes first
    siblings            plans that keep groups whole and count a shared prompt once
"""

from tailrace.balance.planner import attention_cost, plan
from tailrace.balance.result import Plan

__all__ = ["Plan", "attention_cost", "plan"]
