"""Inference engines, and the base class for writing another."""

from tailrace.engines.local.client import Local
from tailrace.engines.simulated.engine import Simulated
from tailrace.rollout.engine import Costs, Engine, Request, Result, Specs

__all__ = ["Costs", "Engine", "Local", "Request", "Result", "Simulated", "Specs"]
