"""`WorkerGroup`: one object in each of several processes, called as one."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

from tailrace._checks import instance_of, one_of, real_number, require_ray, whole_number
from tailrace.errors import InputError
from tailrace.store import BatchMeta
from tailrace.workers.calls import Call, CallQueue
from tailrace.workers.conversion import Arguments, Deferred
from tailrace.workers.dispatch import DISPATCH_ATTRIBUTE, SPLITTING, Dispatch, joined
from tailrace.workers.host import request

_BACKENDS = {"local": "tailrace.workers.local", "ray": "tailrace.workers.actors"}


@dataclass(frozen=True)
class Method:
    """A registered method. Calling it waits for the result, and `submit` returns a future at once."""

    submit: Callable[..., Future[Any]]
    _timeout: float | None

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.submit(*args, **kwargs).result(self._timeout)


class WorkerGroup:
    """Builds `worker(*args, **kwargs)` in `size` processes, with torch.distributed set up among them.

    The worker's methods that have `register` are the group's methods:

        class Critic:
            @tr.register(dispatch="balanced", by="tokens")
            def values(self, batch): ...

        with tr.WorkerGroup(Critic, size=2) as critic:
            meta = critic.values(store.put(batch))

    Args:
        backend: "local" for child processes, or "ray" for actors.
        ranks_per_shard: So many consecutive ranks get the same rows, as tensor parallelism needs.
        device: "cuda" for a GPU each, or "cpu". By default, GPUs where there are any.
        timeout: The seconds that a blocking call waits.
        start_timeout: The seconds that the workers may take to start.
    """

    def __init__(
        self,
        worker: type,
        size: int = 1,
        *,
        backend: str = "local",
        ranks_per_shard: int = 1,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        device: str | None = None,
        timeout: float | None = None,
        start_timeout: float | None = 600,
    ) -> None:
        self._methods = _registered(instance_of("worker", worker, type, "a class"))
        self._name = worker.__name__
        self._size = whole_number("size", size, 1)
        self._ranks_per_shard = whole_number("ranks_per_shard", ranks_per_shard, 1)
        self._timeout = _seconds("timeout", timeout)
        start_timeout = _seconds("start_timeout", start_timeout)
        if size % ranks_per_shard:
            raise InputError(f"size={size} must be a multiple of ranks_per_shard={ranks_per_shard}")
        if device is not None:
            one_of("device", device, ("cpu", "cuda"))
        if not isinstance(args, tuple | list):
            raise InputError(f"args must be a tuple or a list, not {args!r:.60}")
        build = request("build", worker, Arguments(tuple(args), dict(kwargs or {})))

        if one_of("backend", backend, _BACKENDS) == "ray":
            require_ray()
        ranks = import_module(_BACKENDS[backend]).Ranks()
        gpu = device == "cuda" or (device is None and ranks.gpus() > 0)
        if gpu and (gpus := ranks.gpus()) < size:
            raise InputError(f"{size} workers need a GPU each, but there are {gpus}: see device='cpu'")
        self._calls = CallQueue(ranks)
        weakref.finalize(self, self._calls.close)
        try:
            for _ in range(size):
                ranks.add(gpu)
            start = partial(self._start, gpu, build)
            self._calls.submit(f"the start of {self._name}", start).result(start_timeout)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return self._size

    def close(self) -> None:
        """End the workers. Calls that have not finished fail."""
        self._calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Method:
        if name not in (known := list(vars(self).get("_methods", ()))):  # absent until __init__ has run
            raise AttributeError(f"the group has no method {name!r}; those with @register are {known}")
        return Method(partial(self._submit, name), self._timeout)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._methods]

    def _start(self, gpu: bool, build: bytes, call: Call) -> None:
        [address] = self._calls.ask(call, {0: request("listen")})
        rendezvous = {rank: request("rendezvous", address, rank, self.size, gpu) for rank in range(self.size)}
        self._calls.ask(call, rendezvous)
        self._calls.ask(call, dict.fromkeys(range(self.size), build))

    def _submit(self, name: str, /, *args: object, **kwargs: object) -> Call:
        """Each part of the arguments goes to `peers` consecutive ranks, of which the first leads: it stores.

        With 2 parts and 2 peers, ranks 0 and 1 get the first part, ranks 2 and 3 the second, and 0 and 2 lead.
        """
        dispatch, arguments = self._methods[name], Arguments(args, kwargs)
        if dispatch.mode in SPLITTING:
            peers = self._ranks_per_shard
            shards, parts = zip(*dispatch.split(arguments, self.size // peers), strict=True)
        else:
            peers, shards, parts = self.size if dispatch.mode == "all" else 1, (), (arguments,)
        # Pickled now, so that the caller may go on to change its arguments.
        messages = [request("run", name, part.map(BatchMeta, Deferred), peers) for part in parts]
        leads = {rank: rank % peers == 0 for rank in range(len(parts) * peers)}

        def work(call: Call) -> object:
            self._calls.ask(call, {rank: messages[rank // peers] for rank in leads})
            finish = {rank: request("finish", lead or not shards, lead) for rank, lead in leads.items()}
            results = self._calls.ask(call, finish)
            if shards:
                return joined(shards, results[::peers])
            return results if dispatch.mode == "all" else results[0]

        return self._calls.submit(f"{self._name}.{name}", work)


def _registered(worker: type) -> dict[str, Dispatch]:
    marks = {name: getattr(member, DISPATCH_ATTRIBUTE, None) for name, member in inspect.getmembers(worker)}
    if not (methods := {name: mark for name, mark in marks.items() if isinstance(mark, Dispatch)}):
        raise InputError(f"no method of {worker.__name__} has @register")
    if taken := [name for name in methods if hasattr(WorkerGroup, name)]:
        raise InputError(f"a WorkerGroup has its own {taken[0]!r}: rename {worker.__name__}.{taken[0]}")
    return methods


def _seconds(name: str, value: float | None) -> float | None:
    return None if value is None else real_number(name, value, 0, above=True)
