"""Prompts in, balanced training batches out."""

from typing import TYPE_CHECKING

from tailrace import _lazy
from tailrace.errors import DeadlineError, EngineError, FormatError, InputError, RolloutError, TailraceError

if TYPE_CHECKING:
    from tailrace import engines
    from tailrace.balance import Plan, plan
    from tailrace.batch import Batch, Ragged
    from tailrace.prompts import Prompts, read_prompts
    from tailrace.rollout import Rollout, Sampling
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "Batch": "batch",
            "Plan": "balance",
            "Prompts": "prompts",
            "Ragged": "batch",
            "Rollout": "rollout",
            "Sampling": "rollout",
            "engines": "engines",
            "plan": "balance",
            "read_prompts": "prompts",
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
    "Sampling",
    "TailraceError",
    "engines",
    "plan",
    "read_prompts",
]


def __dir__() -> list[str]:
    return __all__
