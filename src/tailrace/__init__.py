"""Prompts in, balanced training batches out."""

from typing import TYPE_CHECKING

from tailrace import _lazy
from tailrace.errors import DeadlineError, EngineError, FormatError, InputError, RolloutError, TailraceError

if TYPE_CHECKING:
    from tailrace import engines, training
    from tailrace.balance import Plan, plan
    from tailrace.batch import Batch, Ragged
    from tailrace.prompts import Prompts, read_prompts
    from tailrace.rollout import Rollout, Sampling
    from tailrace.runs import Run
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "Batch": "batch",
            "Plan": "balance",
            "Prompts": "prompts",
            "Ragged": "batch",
            "Rollout": "rollout",
            "Run": "runs",
            "Sampling": "rollout",
            "engines": "engines",
            "plan": "balance",
            "read_prompts": "prompts",
            "training": "training",
        },
    )

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "DeadlineError",
    "EngineError",
    "FormatError",
    "InputError",
    "Plan",
    "Prompts",
    "Ragged",
    "Rollout",
    "RolloutError",
    "Run",
    "Sampling",
    "TailraceError",
    "engines",
    "plan",
    "read_prompts",
    "training",
]


def __dir__() -> list[str]:
    return __all__
