"""Ranks as Ray actors, which end with the driver that owns them."""

import contextlib
import os
from concurrent.futures import Future, wait

import ray
import torch

from tailrace.errors import InputError
from tailrace.workers.host import Host

_EXIT_SECONDS = 5


class Actor(Host):
    def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    def local_rank(self, rank: int, gpu: bool) -> int:
        """An actor sees only its own GPU, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set."""
        if not gpu or torch.cuda.device_count() == 1:
            return 0
        [own] = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
        return visible.index(own) if own in visible else int(own)


class Ranks:
    """The Ray backend of a group, with the same methods as `local.Ranks`."""

    def __init__(self) -> None:
        if not ray.is_initialized():
            raise InputError("backend='ray' needs a cluster: call ray.init() first")
        self._actor = ray.remote(Actor)
        self._actors: list[ray.actor.ActorHandle] = []

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def add(self, gpu: bool) -> None:
        # No CPU is reserved, so that a group never waits for the cores of another that is idle.
        options = {"num_gpus": 1} if gpu else {"scheduling_strategy": "SPREAD"}
        self._actors.append(self._actor.options(num_cpus=0, **options).remote())

    def ask(self, rank: int, message: bytes) -> Future[bytes]:
        return _reply(self._actors[rank].answer.remote(message))

    def stop(self, idle: bool) -> None:
        if not ray.is_initialized():
            return
        # The handles of a cluster that was shut down are refused, and their actors are gone.
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            if idle:
                wait([_reply(actor.close.remote()) for actor in self._actors], _EXIT_SECONDS)
            for actor in self._actors:
                ray.kill(actor)


def _reply(reference: ray.ObjectRef) -> Future[bytes]:
    reply: Future[bytes] = Future()

    def relay(done: Future[bytes]) -> None:
        if (error := done.exception()) is None:
            reply.set_result(done.result())
        else:
            reply.set_exception(ConnectionError(f"was lost: {error}"))

    reference.future().add_done_callback(relay)
    return reply
