"""Launching a server, new weights and sleep: the order of the calls, which vLLM and SGLang share.

A server answers 200 to half a model, so weights are vetted here first. One whose load did not end stays paused,
and its next start reloads the weights that it began with.
"""

import asyncio
import ipaddress
import os
import secrets
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from tailrace._checks import whole_number
from tailrace.engines.servers.broadcast import Broadcast, Bucket, Rendezvous
from tailrace.engines.servers.launcher import Launcher
from tailrace.engines.servers.link import Link, Unsent
from tailrace.engines.servers.model import Model
from tailrace.engines.servers.server import CLOSE_SECONDS, Server
from tailrace.errors import EngineError, InputError
from tailrace.rollout.engine import Specs
from tailrace.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How a server was started."""

    origin: str = ""  # where its first weights came from
    gpu: bool = False
    ranks: int = 1  # processes that hold a part of the model
    replicas: int = 1
    lora_rank: int = 0  # the highest that it takes; 0 if it takes no adapters
    sleeps: bool = False  # whether it can free a GPU's memory and keep its weights


class UpdatableServer(Server):
    _NAME: str
    _PAUSE: str
    _RESUME: str
    _WAKE: str
    _LOAD_ADAPTER: str
    _UNLOAD_ADAPTER: str
    _LORA_FLAGS: str  # with {rank}
    _SLEEP_FLAGS: str

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        max_sequences: int | None = None,
        logprobs: str | None = None,
        seeds: bool = True,
        remote: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(url, api_key, max_sequences, logprobs, seeds)
        if not isinstance(remote, bool | None):
            raise InputError(f"remote must be True, False or None, not {remote!r:.80}")
        if not isinstance(config, str | os.PathLike | None):
            raise InputError(f"config must be a folder or a name on the hub, not {config!r:.80}")
        self._host = urlsplit(self._url).hostname or ""
        self._remote = not _is_loopback(self._host) if remote is None else remote
        self._config = None if config is None else os.fspath(config)
        self._setup = Setup()
        self._served: Model | None = None
        self._origin = ""  # as of the first start, since a server may report the folder that it last loaded
        self._pause_refusal = ""  # why the server cannot be paused, if it cannot
        self._load_incomplete = False  # a load began and did not end, so the weights may be a mix
        self._asleep = False
        self._adapter = ""  # the name that requests ask for
        self._adapter_files: Weights | None = None  # a server reads them again if it evicts the adapter
        self._lost_adapter = False  # `close` unloaded the adapter, so the next start finds other weights
        self._broadcast: Broadcast | None = None

    @classmethod
    def launch(
        cls,
        model: str | os.PathLike[str],
        *,
        devices: Sequence[int] | None = None,
        python: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        lora_rank: int | None = None,
        seeds: bool = True,
        start_timeout: float = 1800,
    ) -> Self:
        """An engine that starts its own server on loopback, restarts it if it dies, and ends it with the rollout.

        The model is split over the GPUs in `devices`. `python` is the interpreter that has the server, by default
        this one, and `args` are its further flags. With `lora_rank` it takes adapters up to that rank. Each start
        may take `start_timeout` seconds.

            tr.Rollout([tr.engines.VLLM.launch("Qwen/Qwen3-8B", devices=[gpu]) for gpu in range(4)])
        """
        engine = cls("http://127.0.0.1", api_key="", seeds=seeds)
        engine._launcher = Launcher(cls._NAME, model, devices, python, args, start_timeout)
        cls._add_flags(engine._launcher, 0 if lora_rank is None else whole_number("lora_rank", lora_rank, 1))
        return engine

    @staticmethod
    @abstractmethod
    def _add_flags(launcher: Launcher, lora_rank: int) -> None:
        """The flags and variables that exact RL needs."""

    @abstractmethod
    async def _reset(self, link: Link) -> bool:
        """End any sleep or update that an earlier driver left. Returns whether its weights may be lost or a mix."""

    @abstractmethod
    async def _read(self, link: Link, folder: str) -> None:
        """Load weights from a folder, during a pause."""

    @abstractmethod
    async def _join(self, link: Link, group: Broadcast, place: Rendezvous) -> None:
        """Have the server's ranks join the group."""

    @abstractmethod
    async def _receive(self, link: Link, group: Broadcast, buckets: list[Bucket]) -> None:
        """Load weights from the broadcast, during a pause."""

    @abstractmethod
    async def _flush(self, link: Link) -> None:
        """Empty the prefix cache."""

    @abstractmethod
    async def _sleep(self, link: Link) -> None:
        """Free the device, and keep the weights in host memory."""

    @abstractmethod
    def _vet_route(self, source: Path | Weights) -> None:
        """Raise `InputError` if this server has no way to take these."""

    async def _adapter_folder(self, link: Link, weights: Weights, name: str) -> str:
        """Where the server finds this adapter."""
        return str(weights.folder)

    async def _unload(self, link: Link, name: str) -> None:
        await link.fetch(self._UNLOAD_ADAPTER, {"lora_name": name}, wait=False)

    async def _leave(self, link: Link, group: Broadcast) -> None:
        """Have the server forget a group."""

    async def _prepare(self, link: Link, specs: Specs) -> Specs:
        self._origin = self._origin or self._setup.origin
        if self._served is None or not self._served.config:
            self._served = await asyncio.to_thread(Model, self._config or self._origin)
        if self._config and not self._served.config:
            raise InputError(f"config: {self._config!r} has no config.json here or in the hub's cache")
        if self._launcher:  # a launched server is a new process at each start
            self._load_incomplete = self._asleep = False
        async with asyncio.timeout(self._start_seconds):
            self._load_incomplete |= await self._reset(link)
        if self._load_incomplete or self._lost_adapter:
            specs = replace(specs, instance=None)
        self._asleep = self._lost_adapter = False
        if self._load_incomplete:
            await self._replace(link, self._origin, lambda: self._read(link, self._origin))
        async with asyncio.timeout(self._start_seconds):
            status, data = await link.fetch(self._RESUME, {})  # a driver may have been killed during a pause
        self._pause_refusal = self._refusal(link, self._RESUME, status, data)
        return replace(specs, vocabulary=self._served.vocabulary)

    async def vet_weights(self, source: Path | Weights) -> None:
        self._started()
        assert self._served is not None
        if self._pause_refusal:
            raise InputError(self._pause_refusal)
        if isinstance(source, Weights) and self._remote and self._setup.replicas > 1:
            raise InputError(f"{self} has several replicas, so it cannot join a broadcast: give it a folder")
        self._vet_route(source)
        rank = source.adapter["r"] if isinstance(source, Weights) and source.adapter else 0
        if rank > self._setup.lora_rank:
            flags = f"lora_rank={rank}" if self._launcher else self._LORA_FLAGS.format(rank=rank)
            raise InputError(f"{self} takes no adapter of rank {rank}: start it with {flags}")
        await self._served.check(source)

    async def load_weights(self, folder: str | os.PathLike[str]) -> None:
        link, path = self._started(), Path(folder).absolute()
        await self.vet_weights(path)  # a server lets go of its old weights before it looks for the new
        await self._replace(link, str(path), lambda: self._read(link, str(path)))

    async def load_snapshot(self, weights: Weights) -> None:
        link = self._started()
        await self.vet_weights(weights)
        if self._remote:
            group = await self._group(link)
            receive = partial(self._receive, link, group)
            return await self._replace(link, "a broadcast", lambda: group.send(weights, receive))
        try:
            await self._replace(link, "a snapshot", lambda: self._read(link, str(weights.folder)))
        except EngineError as error:
            hint = "If it is in a container or another user's, it cannot read this memory: give `remote=True`"
            raise error if self._launcher else EngineError(f"{error}. {hint}") from None

    async def load_adapter(self, weights: Weights) -> None:
        # Both servers key their caches by the adapter, so a new name leaves nothing to drop or to pause for.
        link, name = self._started(), f"tailrace-{secrets.token_hex(8)}"
        await self.vet_weights(weights)
        with link.restart_on_failure("it did not finish loading an adapter"):
            body = {"lora_name": name, "lora_path": await self._adapter_folder(link, weights, name)}
            status, data = await link.fetch(self._LOAD_ADAPTER, body)
            if status != 200:
                await self._unload(link, name)
                if refusal := self._refusal(link, self._LOAD_ADAPTER, status, data):
                    raise InputError(refusal)
                raise link.error(link.explain(self._LOAD_ADAPTER, status, data), status)
            await self._use_adapter(link, name, None if self._remote else weights)

    async def drop_cache(self) -> None:
        await self._flush(self._started())

    async def release_memory(self) -> None:
        link = self._started()
        if self._pause_refusal:
            raise InputError(self._pause_refusal)
        if self._setup.gpu and not self._setup.sleeps:
            raise InputError(f"{self} cannot give up its memory: start it with {self._SLEEP_FLAGS}")
        self._asleep = True
        await self._sleep(link)

    async def restore_memory(self) -> None:
        await self._started().call(self._WAKE, {})
        self._asleep = False

    async def _clean_up(self, link: Link) -> None:
        group, self._broadcast = self._broadcast, None
        self._lost_adapter |= bool(self._adapter)
        try:
            if group is not None:
                await group.close()
            with suppress(EngineError, TimeoutError, Unsent):
                async with asyncio.timeout(CLOSE_SECONDS):
                    if group is not None:
                        await self._leave(link, group)
                    if not self._asleep:
                        await self._use_adapter(link, "", None)
        finally:
            self._adapter, self._adapter_files = "", None

    async def _group(self, link: Link) -> Broadcast:
        if self._broadcast is None:
            group = self._broadcast = Broadcast(self._setup.ranks)
            with link.restart_on_failure("it did not join the broadcast"):
                await group.connect(self._host, self._setup.gpu, partial(self._join, link, group))
        return self._broadcast

    async def _replace(self, link: Link, what: str, load: Callable[[], Awaitable[None]]) -> None:
        """If `load` fails, the server stays paused until its next start, and so serves nobody a mix of weights."""
        with link.restart_on_failure(f"it did not finish loading {what}"):
            status, data = await link.fetch(self._PAUSE, {"mode": "abort"})
            if refusal := self._refusal(link, self._PAUSE, status, data):
                raise InputError(refusal)
            if status != 200:
                raise link.error(link.explain(self._PAUSE, status, data))
            self._load_incomplete = True
            await load()
            await self._flush(link)
            await link.call(self._RESUME, {})
            self._load_incomplete = False
            await self._use_adapter(link, "", None)

    async def _use_adapter(self, link: Link, name: str, files: Weights | None) -> None:
        old, self._adapter, self._adapter_files = self._adapter, name, files
        if old:
            with suppress(Unsent):  # the server then evicts it in time
                await self._unload(link, old)

    def _refusal(self, link: Link, path: str, status: int, data: bytes) -> str:
        """What to tell a user whose server keeps this route from us."""
        no_such_folder = path == self._LOAD_ADAPTER and b"lora" in data.lower()  # which is a 404 too
        if status == 404 and not no_such_folder:
            return f"{self} cannot load weights: it has no {path}. {self._ADVICE}"
        if status in (401, 403):
            return f"{self} cannot load weights: {link.explain(path, status, data)}"
        return ""


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
