"""One of two FSDP2 ranks. It is a module of its own so that its process imports little."""

import signal
from unittest import mock

import torch

import tailrace as tr


def publish_until_killed(rank, victim, store, test):
    """The victim stops at its third gather, until it is killed. The other reports its error, and keeps it."""
    from torch.distributed.fsdp import fully_shard

    def gather(*arguments):
        if rank == victim and counted.call_count == 3:
            test.send("halfway")
            signal.pause()
        return real(*arguments)

    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    real = torch.distributed.all_gather
    with mock.patch.object(torch.distributed, "all_gather", side_effect=gather) as counted:
        try:
            tr.Weights.of(model)
        except Exception as error:
            test.send(error)
            signal.pause()
