"""The worker's side of a group: one user's object, and the requests that both backends carry to it."""

import asyncio
import contextlib
import fcntl
import gc
import inspect
import io
import ipaddress
import marshal
import os
import pickle
import socket
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from types import CodeType

import cloudpickle
import torch
import torch.distributed as dist
import torch.distributed.nn  # now: if imported later, its default arguments would hold the process group

from tailrace.errors import InputError
from tailrace.workers.conversion import Arguments, PendingWrite

_RENDEZVOUS_TIMEOUT = timedelta(days=7)  # the driver ends a start that takes longer than its `start_timeout`
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


@dataclass(frozen=True)
class Failure:
    traceback: str
    error: bytes | None  # pickled apart, since it may not load again


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def request(name: str, *args: object) -> bytes:
    """Asks for the `Host` method of this name. Classes of a script or a notebook travel by value."""
    try:
        return _pickled((name, args))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"what is sent to workers must pickle: {error}") from error


def _interface_towards(address: str) -> str | None:
    """The interface that holds this machine's IPv4 address on the route to `address`. Nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with contextlib.suppress(OSError):  # it has no address
                if fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == own:
                    return name
    return None


class Host:
    """The driver asks for `listen`, `rendezvous` and `build` once, then `run` and `finish` for each call."""

    def __init__(self) -> None:
        self._rank = 0
        self._listener: int | None = None
        self._worker: object = None
        self._result: object = None
        self._loop = asyncio.Runner()

    def answer(self, message: bytes) -> bytes:
        try:
            name, args = pickle.loads(message)
            return _pickled(getattr(self, name)(*args))
        except (Exception, asyncio.CancelledError) as error:
            pickled = None
            with contextlib.suppress(Exception):
                pickled = _pickled(error)
            return pickle.dumps(Failure(traceback.format_exc(), pickled))

    def address(self) -> str:
        return "127.0.0.1"

    def local_rank(self, rank: int, gpu: bool) -> int:
        return rank

    def listen(self) -> tuple[str, int]:
        """Rank 0 holds the port from here on, so nobody can take it before the rendezvous."""
        family = socket.AF_INET6 if ":" in (address := self.address()) else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port, self._listener = listener.getsockname()[1], listener.detach()
        return address, port

    def rendezvous(self, master: tuple[str, int], rank: int, size: int, gpu: bool) -> None:
        (address, port), self._rank = master, rank
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(size))
        os.environ["LOCAL_RANK"] = str(local_rank := self.local_rank(rank, gpu))
        if ipaddress.ip_address(address).is_loopback:
            interface = "lo" if sys.platform == "linux" else "lo0"
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        elif found := _interface_towards(address):  # gloo goes by the host's name, which may mean loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", found)
        if "OMP_NUM_THREADS" not in os.environ:  # Ray sets it
            torch.set_num_threads(max(1, torch.get_num_threads() // size))
        if gpu:
            torch.cuda.set_device(local_rank)
        store = dist.TCPStore(  # type: ignore[attr-defined]
            address,
            port,
            size,
            is_master=rank == 0,
            timeout=_RENDEZVOUS_TIMEOUT,
            master_listen_fd=self._listener,
            use_libuv=False,  # which in older releases of torch takes no listening socket
        )
        store.set_timeout(dist.constants.default_pg_timeout)
        backend = "cpu:gloo,cuda:nccl" if gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    def build(self, worker: type, arguments: Arguments) -> None:
        self._worker = worker(*arguments.args, **arguments.kwargs)

    def run(self, name: str, arguments: Arguments, peers: int) -> None:
        """`peers` consecutive ranks have these arguments, and the first of them will store."""
        self._result = None
        result = getattr(self._worker, name)(*arguments.args, **arguments.kwargs)
        self._result = self._loop.run(result) if inspect.iscoroutine(result) else result
        if isinstance(self._result, PendingWrite) and self._rank % peers == 0:
            self._result.check()  # before any shard stores

    def finish(self, wanted: bool, stores: bool) -> object:
        """Store or return the result. Every rank has run by now, so none reads what a peer has just stored."""
        result, self._result = self._result, None
        if isinstance(result, PendingWrite):
            return result.store() if stores else None
        return result if wanted else None

    def close(self) -> None:
        """gloo's threads end only once nothing holds the process group, and can abort an exiting Python."""
        self._worker = self._result = None
        self._loop.close()
        gc.collect()  # a DDP model holds the group, and is part of a reference cycle
        if dist.is_initialized():
            dist.destroy_process_group()
