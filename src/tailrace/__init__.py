"""Prompts in, balanced training batches out: the data plane of reinforcement learning on language models.

Every prompt is accounted for, scheduling never changes the maths, and no padding is held or sent.

Read the packages in this order, each from its own `__init__`:
    balance, batch, weights                 plans; `Batch` and `Ragged`; snapshots of a model
    prompts, rollout, engines, agents       from a prompt file to scored batches
    store, workers, collectives, training   from a batch to a training step
    runs, cli, interop                      run folders, commands, and adapters for other frameworks
"""

from typing import TYPE_CHECKING

from tailrace import _lazy
from tailrace.errors import (
    DeadlineError,
    EngineError,
    ExhaustedError,
    FormatError,
    InputError,
    LimitError,
    RolloutError,
    StoreError,
    TailraceError,
    WorkerError,
)

if TYPE_CHECKING:
    from tailrace import agents, collectives, engines, training
    from tailrace.balance import Plan, plan
    from tailrace.batch import Batch, Ragged
    from tailrace.prompts import Prompts, read_prompts
    from tailrace.rollout import Curriculum, Episode, Limits, Rollout, Sampling, Scorer, rewards_differ
    from tailrace.runs import Run
    from tailrace.store import BatchMeta, Store
    from tailrace.weights import Weights
    from tailrace.workers import WorkerGroup, register, through_store
else:
    _EXPORTS = {
        "balance": ["Plan", "plan"],
        "batch": ["Batch", "Ragged"],
        "prompts": ["Prompts", "read_prompts"],
        "rollout": ["Curriculum", "Episode", "Limits", "Rollout", "Sampling", "Scorer", "rewards_differ"],
        "runs": ["Run"],
        "store": ["BatchMeta", "Store"],
        "weights": ["Weights"],
        "workers": ["WorkerGroup", "register", "through_store"],
        **{package: [package] for package in ("agents", "collectives", "engines", "training")},
    }
    __getattr__ = _lazy.exports(__name__, {name: home for home, names in _EXPORTS.items() for name in names})

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "BatchMeta",
    "Curriculum",
    "DeadlineError",
    "EngineError",
    "Episode",
    "ExhaustedError",
    "FormatError",
    "InputError",
    "LimitError",
    "Limits",
    "Plan",
    "Prompts",
    "Ragged",
    "Rollout",
    "RolloutError",
    "Run",
    "Sampling",
    "Scorer",
    "Store",
    "StoreError",
    "TailraceError",
    "Weights",
    "WorkerError",
    "WorkerGroup",
    "agents",
    "collectives",
    "engines",
    "plan",
    "read_prompts",
    "register",
    "rewards_differ",
    "through_store",
    "training",
]


def __dir__() -> list[str]:
    return __all__
