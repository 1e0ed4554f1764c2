"""The two functions of `nemo_rl.distributed.collectives`, under their names. NeMo-RL is not needed."""

from typing import TypeVar

import torch

from tailrace._ranks import Group
from tailrace.collectives import gather_lists, gather_rows

__all__ = ["gather_jagged_object_lists", "rebalance_nd_tensor"]

_T = TypeVar("_T")


def rebalance_nd_tensor(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """`gather_rows`. As in NeMo-RL, the result is on the current CUDA device, if there is one."""
    rows = gather_rows(tensor, group)
    return rows.cuda() if torch.cuda.is_available() else rows


def gather_jagged_object_lists(local_objects: list[_T], group: Group = None) -> list[_T]:
    """`gather_lists`: the objects of all ranks in one list."""
    return gather_lists(local_objects, group)
