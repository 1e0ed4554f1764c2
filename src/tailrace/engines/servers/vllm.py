"""vLLM's dialect: `/v1/completions`, and the routes of its development mode for weights."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tailrace.engines.servers.broadcast import Broadcast, Bucket, Rendezvous
from tailrace.engines.servers.events import STOP_STRING, Count, Event, Logprob, Refusal, Token
from tailrace.engines.servers.launcher import Launcher
from tailrace.engines.servers.link import Link
from tailrace.engines.servers.server import Body
from tailrace.engines.servers.updates import Setup, UpdatableServer
from tailrace.errors import InputError
from tailrace.rollout.engine import Request, Result, Specs
from tailrace.weights import Weights

log = logging.getLogger("tailrace")

EXTENSION = "--worker-extension-cls tailrace.engines.servers.inside.tailrace_vllm.Extension"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank may be


class _Logprobs(Struct, gc=False):
    token_logprobs: list[Logprob]


class _Score(Struct):
    logprob: float


class _Choice(Struct, gc=False):
    token_ids: list[Token] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, _Score] | None] | None = None


class _Error(Struct):
    message: str
    code: int | str | None = None


class _Chunk(Struct, gc=False):
    choices: Annotated[list[_Choice], Meta(max_length=1)] | None = None
    error: _Error | None = None


class _Details(Struct):
    cached_tokens: Count


class _Usage(Struct):
    prompt_tokens_details: _Details | None = None


class _LastChunk(Struct):
    usage: _Usage


class _Model(Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class _Scheduler(Struct):
    max_num_seqs: int


class _Parallel(Struct):
    data_parallel_size: int
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    worker_extension_cls: str = ""


class _Lora(Struct):
    max_lora_rank: int = 0


class _Config(Struct):
    scheduler_config: _Scheduler
    parallel_config: _Parallel
    model_config: dict[str, object] = {}
    device_config: dict[str, object] = {}
    lora_config: _Lora | None = None


class _Info(Struct):
    vllm_config: _Config


class _Results(Struct):
    results: Annotated[list[object], Meta(min_length=1)]


_decode = msgspec.json.Decoder(_Chunk).decode


class VLLM(UpdatableServer):
    """A vLLM server. `model` is a name that it serves, by default its first.

    `api_key` defaults to `VLLM_API_KEY`. `max_sequences` and the kind of `logprobs` are learned from the server
    unless given. To load weights, it must run with `VLLM_SERVER_DEV_MODE=1`. A `remote` one, by default any
    that is not on loopback, gets snapshots by a broadcast. `config` is a folder with the model's config, where
    the server's own is not on this machine. `seeds=False` sends no seeds.

        tr.Rollout([tr.engines.VLLM("http://127.0.0.1:8000")])  # or VLLM.launch(model), which starts one
    """

    _NAME, _VARIABLE = "vLLM", "VLLM_API_KEY"
    _ADVICE = (
        "Run vLLM 0.24 or later with --logprobs-mode raw_logprobs or processed_logprobs, and for weights "
        "VLLM_SERVER_DEV_MODE=1 (adapters: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1); a proxy must pass on every route "
        "and field"
    )
    _GENERATE, _HEALTH = "/v1/completions", "/health"
    _PAUSE, _RESUME, _WAKE = "/pause?mode=abort", "/resume", "/wake_up"
    _LOAD_ADAPTER, _UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    _LORA_FLAGS = "--enable-lora --max-lora-rank {rank} and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    _SLEEP_FLAGS = "--enable-sleep-mode"
    _MOST_STOPS = 4

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        max_sequences: int | None = None,
        logprobs: str | None = None,
        seeds: bool = True,
        remote: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(url, api_key, max_sequences, logprobs, seeds, remote, config)
        if not isinstance(model, str | None):
            raise InputError(f"model must be a name that the server serves, not {model!r:.80}")
        self._model = model
        self._reports_cache = False  # the server does only with --enable-prompt-tokens-details
        self._extended = False  # whether its workers have tailrace's extension
        self._packs_head = False  # whether a reload would leave it a stale copy of a tied head
        self._warned = False

    @staticmethod
    def _add_flags(launcher: Launcher, lora_rank: int) -> None:
        launcher.flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        launcher.flags += ["--enable-prompt-tokens-details", "--middleware", "tailrace_vllm.RequireKey"]
        launcher.flags += ["--worker-extension-cls", "tailrace_vllm.Extension"]
        other_splits = "-tp", "-pp", "-dp", "--pipeline-parallel-size", "--data-parallel-size"
        if launcher.devices and not launcher.given(*other_splits):
            launcher.flags += ["--tensor-parallel-size", str(len(launcher.devices))]
        launcher.defaults |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        launcher.variables["VLLM_SERVER_DEV_MODE"] = "1"
        if lora_rank:
            rank = next((size for size in LORA_RANKS if size >= lora_rank), lora_rank)
            launcher.flags += ["--enable-lora", "--max-lora-rank", str(rank)]
        if lora_rank or launcher.given("--enable-lora"):
            launcher.variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"

    async def token_logprobs(self, tokens: Sequence[int]) -> Sequence[float]:
        link, settings = self._started(), {"max_tokens": 1, "prompt_logprobs": 0, "temperature": 0}
        body = {"model": self._adapter or self._model, "prompt": tokens, **settings}
        data = await link.call(self._GENERATE, body, refusable=True)
        try:
            (choice,) = _decode(data).choices or []
            scores = choice.prompt_logprobs or []
            return [(one or {})[token].logprob for token, one in zip(tokens[1:], scores[1:], strict=True)]
        except (ValueError, KeyError):
            raise link.error(f"it gave no logprobs of the prompt. {self._ADVICE}") from None

    async def drop_cache(self) -> None:
        link = self._started()
        if self._pause_refusal:
            log.warning("%s keeps its prefix cache, since it runs without VLLM_SERVER_DEV_MODE=1", self)
            return
        await link.call(self._PAUSE, {})  # which returns once the aborted requests have freed their blocks
        if self._extended:
            await self._call_workers(link, "tailrace_repack")
        await self._flush(link)
        await link.call(self._RESUME, {})

    async def _describe(self, link: Link) -> Specs:
        models = {model.id: model for model in (await link.read("/v1/models", _Models)).data}
        self._model = self._model or next(iter(models))  # kept, in case another comes up at this address
        if self._model not in models:
            raise link.error(f"it serves {', '.join(models)}, not {self._model}", 400)
        model, sequences = models[self._model], Specs.max_sequences
        origin, (_, data) = model.root or model.id, await link.fetch("/server_info?config_format=json")
        self._setup, self._extended, self._packs_head = Setup(origin=origin), False, False
        with suppress(ValueError):  # only a server in development mode tells its config
            config = msgspec.json.decode(data, type=_Info).vllm_config
            parallel, device = config.parallel_config, config.device_config.get("device_type")
            sequences = max(config.scheduler_config.max_num_seqs * parallel.data_parallel_size, 1)
            self._extended = "tailrace" in parallel.worker_extension_cls
            self._packs_head = device == "cpu" and not self._extended
            self._setup = Setup(
                origin=origin,
                gpu=device == "cuda",
                ranks=parallel.tensor_parallel_size * parallel.pipeline_parallel_size,
                replicas=parallel.data_parallel_size,
                lora_rank=(config.lora_config or _Lora()).max_lora_rank,
                sleeps=bool(config.model_config.get("enable_sleep_mode")),
            )
        _, metrics = await link.fetch("/metrics")
        tokens = sum(map(_cache_size, re.findall(rb"(?m)^vllm:cache_config_info\{.*", metrics)))
        began = re.search(rb"(?m)^process_start_time_seconds ([\d.e+]+)", metrics)
        return Specs(
            context=model.max_model_len,
            max_sequences=sequences,
            max_tokens=tokens or None,
            model=origin,
            instance=began[1].decode() if began else None,
        )

    def _body(self, request: Request, budget: int, seed: int | None, sampling: Body) -> Body:
        return {
            "model": self._adapter or self._model,
            "request_id": request.id,
            "prompt": request.tokens,
            "max_tokens": budget,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,  # else logprobs need a tokenizer on the server
            "skip_special_tokens": False,  # in the text that it searches for stop strings
            "stream_interval": request.interval,  # a release that does not know it ignores it
            **sampling,
        }

    def _parse(self, data: bytes, request: Request, seen: int) -> Event:
        chunk = _decode(data)
        if chunk.error is not None:
            raise Refusal(chunk.error.message, chunk.error.code)
        if chunk.choices is None:
            raise ValueError("it has no choices")
        if not chunk.choices:  # usage figures
            return [], [], None
        choice = chunk.choices[0]
        if choice.token_ids is None:
            raise ValueError("it has no token ids")
        if choice.prompt_token_ids is not None and choice.prompt_token_ids != list(request.tokens):
            raise ValueError("it answers another prompt than the one sent")
        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
        matched = choice.stop_reason in request.sampling.stop
        return choice.token_ids, logprobs, STOP_STRING if matched else choice.finish_reason

    def _work(self, data: bytes) -> Result | None:
        details = msgspec.json.decode(data, type=_LastChunk).usage.prompt_tokens_details
        self._reports_cache |= details is not None
        # Some releases leave the details out where nothing was cached.
        return Result(cached_tokens=details.cached_tokens if details else 0) if self._reports_cache else None

    async def _abort(self, link: Link, ids: Sequence[str]) -> None:
        assert ids, "an empty list aborts everything"
        await link.fetch("/abort_requests", {"request_ids": [f"cmpl-{one}-0" for one in ids]}, wait=False)

    async def _reset(self, link: Link) -> bool:
        lost = False
        # `/resume` would set a sleeping server to work on memory that it has freed.
        if re.search(rb'"is_sleeping":\s*true', (await link.fetch("/is_sleeping"))[1]):
            _, metrics = await link.fetch("/metrics")
            lost = bool(re.search(rb'(?m)^vllm:engine_sleep_state\{.*"discard_all".*\} 1', metrics))
            await link.call(self._WAKE, {})
        if self._extended:
            lost |= {"load_incomplete": True} in await self._call_workers(link, "tailrace_state")
        return lost

    def _vet_route(self, source: Path | Weights) -> None:
        if isinstance(source, Weights) and self._remote and not self._extended:
            raise InputError(f"{self} is remote, and can receive a broadcast only with {EXTENSION}")
        if self._packs_head and self._served and self._served.tied:
            stale = f"on a CPU, {self} keeps the old copy of a tied head unless it runs with {EXTENSION}"
            if isinstance(source, Weights) and source.adapter is None:
                raise InputError(stale)
            if isinstance(source, Path) and not self._warned:  # right as long as the embeddings are frozen
                self._warned = True
                log.warning("%s", stale)

    async def _call_workers(self, link: Link, method: str, **strings: str) -> list[object]:
        return (await link.read("/collective_rpc", _Results, {"method": method, "kwargs": strings})).results

    async def _read(self, link: Link, folder: str) -> None:
        if self._extended:
            await self._call_workers(link, "tailrace_read", folder=folder)
        else:
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            await link.call("/collective_rpc", body)

    async def _join(self, link: Link, group: Broadcast, place: Rendezvous) -> None:
        where = {"host": place.host, "port": str(place.port), "backend": place.backend}
        await self._call_workers(link, "tailrace_join", name=group.name, size=str(group.size), **where)

    async def _receive(self, link: Link, group: Broadcast, buckets: list[Bucket]) -> None:
        await self._call_workers(link, "tailrace_receive", buckets=_plan(buckets))

    async def _adapter_folder(self, link: Link, weights: Weights, name: str) -> str:
        if not self._remote:
            return str(weights.folder)
        config = msgspec.json.encode(weights.adapter).decode()
        receive = partial(self._call_workers, link, "tailrace_receive_adapter", config=config, name=name)
        group = await self._group(link)
        return str((await group.send(weights, lambda buckets: receive(buckets=_plan(buckets))))[0])

    async def _unload(self, link: Link, name: str) -> None:
        await super()._unload(link, name)
        if self._remote:
            await self._call_workers(link, "tailrace_remove_adapter", name=name)

    async def _sleep(self, link: Link) -> None:
        await link.call("/sleep?level=1", {})

    async def _flush(self, link: Link) -> None:
        if re.search(rb'"success":\s*false', await link.call("/reset_prefix_cache", {})):
            raise link.error("it could not reset its prefix cache")


def _plan(buckets: list[Bucket]) -> str:
    plan = [[(name, one.dtype, one.shape, one.nbytes) for name, one in bucket.items()] for bucket in buckets]
    return msgspec.json.encode(plan).decode()


def _cache_size(metric: bytes) -> int:
    """One replica's cache in tokens, from the labels of its metric."""
    labels = {name: int(value) for name, value in re.findall(rb'(\w+)="(\d+)"', metric)}
    blocks = labels.get(b"num_gpu_blocks", 0) * labels.get(b"block_size", 0)
    return labels.get(b"kv_cache_size_tokens", blocks)
