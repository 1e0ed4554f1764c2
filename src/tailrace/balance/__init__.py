"""Lengths to a `Plan`: which rows each rank takes at each step. Needs numpy alone."""

from tailrace.balance.planner import attention_cost, plan
from tailrace.balance.result import Plan

__all__ = ["Plan", "attention_cost", "plan"]
