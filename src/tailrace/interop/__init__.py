"""Adapters, one module for each framework. None imports its framework before a call needs it.

A conversion there and back loses nothing, ids included. Read `_foreign`, then any adapter:
    _foreign     how ids and ragged rows travel in other containers
    tensordict   batches as jagged TensorDicts
    verl         batches as DataProtos, and the store in verl's workers
    areal, nemo  AReaL's SequenceSample and NeMo-RL's collectives, under their own names
    trl          a Rollout as the generator of TRL's GRPO trainer
"""

from typing import TYPE_CHECKING

from tailrace import _lazy

__all__ = ["areal", "nemo", "tensordict", "trl", "verl"]

if TYPE_CHECKING:
    from tailrace.interop import areal, nemo, tensordict, trl, verl
else:
    __getattr__ = _lazy.exports(__name__, {name: name for name in __all__})
