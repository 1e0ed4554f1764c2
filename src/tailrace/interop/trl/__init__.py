"""A `Rollout` as the generator of TRL's `GRPOTrainer`.

Samples come from the trainer's current weights, or from ones no older than the rollout's `max_staleness`. A setting
that the engines would ignore is refused, and an error on the main process reaches every rank.

Read in this order:
    generation.py  `rollout_func`
    weights.py     the trainer's weights, as a folder for the engines
    correction.py  TRL's importance correction, switched on for our logprobs
    ahead.py       generation for the batches that the trainer will ask for next
"""

from tailrace.interop.trl.generation import rollout_func

__all__ = ["rollout_func"]
