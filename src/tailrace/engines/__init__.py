"""Inference engines, and the base class for writing another.

Each gives the token ids that it sampled, with a logprob for each. Read `rollout.engine` for the interface, then
any of `local` (a transformers model), `servers` (vLLM and SGLang) and `simulated`.
"""

from tailrace.engines.local.client import Local
from tailrace.engines.servers.sglang import SGLang
from tailrace.engines.servers.vllm import VLLM
from tailrace.engines.simulated.engine import Simulated
from tailrace.rollout.engine import Costs, Engine, Request, Result, Specs

__all__ = ["VLLM", "Costs", "Engine", "Local", "Request", "Result", "SGLang", "Simulated", "Specs"]
