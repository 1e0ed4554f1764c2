"""SGLang's dialect: `/generate`, and its routes for weights."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from tailrace.engines.servers.broadcast import Broadcast, Bucket, Rendezvous
from tailrace.engines.servers.events import IGNORED_STOP, STOP_STRING, Count, Event, Logprob, Refusal, Token
from tailrace.engines.servers.launcher import SCRATCH, Launcher
from tailrace.engines.servers.link import Key, Link, checked_key
from tailrace.engines.servers.model import MERGE
from tailrace.engines.servers.server import Body
from tailrace.engines.servers.updates import Setup, UpdatableServer
from tailrace.errors import InputError
from tailrace.rollout.engine import Request, Result, Specs
from tailrace.weights import Weights

ABORTS_AT_ONCE = 32  # each takes a call of its own
INTERVAL = 32  # the fewest tokens between events, where each event repeats the whole response
FLUSH_SECONDS = 30  # SGLang cannot empty its cache until the aborted requests have drained
ADMIN_VARIABLE = "SGLANG_ADMIN_API_KEY"
OPEN_ROUTES = ("/generate", "/health", "/model_info", "/server_info")  # the others want the admin key
# Values of the server's `weight_version`, from which a later driver learns that a broadcast broke off.
PARTIAL, WHOLE = "tailrace-partial", "tailrace-whole"


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None
    matched: int | str | list[int] | None = None


class _Meta(Struct, gc=False):
    completion_tokens: int = 0
    prompt_tokens: int | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: list[tuple[Logprob, int, str | None]] | None = None


class _Error(Struct):
    message: str
    code: int | None = 400  # earlier releases send none, and only refusals


class _Chunk(Struct, gc=False):
    output_ids: list[Token] | None = None
    meta_info: _Meta | None = None
    error: _Error | None = None


class _Work(Struct):
    cached_tokens: Count
    spec_verify_ct: Count = 0  # passes that checked drafts, under speculative decoding


class _LastChunk(Struct):
    meta_info: _Work


class _Replica(Struct):
    effective_max_running_requests_per_dp: int = Specs.max_sequences


class _Settings(Struct):
    max_req_input_len: int
    max_total_num_tokens: int
    internal_states: list[_Replica] = []
    incremental_streaming_output: bool = False
    stream_interval: int = 1
    skip_tokenizer_init: bool = False
    version: str = "0"
    model_path: str = ""
    device: str = ""
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    enable_lora: bool | None = None
    max_lora_rank: int | None = None
    enable_memory_saver: bool = False
    enable_weights_cpu_backup: bool = False
    enable_deterministic_inference: bool = False


class _Model(Struct):
    model_path: str
    weight_version: str | None = None


class _Scored(Struct):
    input_token_logprobs: list[tuple[float | None, int, str | None]]


class _Scores(Struct):
    meta_info: _Scored


_decode = msgspec.json.Decoder(_Chunk).decode


class SGLang(UpdatableServer):
    """An SGLang server: a worker, not the router.

    `api_key` defaults to `SGLANG_API_KEY`. `admin_key`, which it wants for weights, defaults to
    `SGLANG_ADMIN_API_KEY` and then to `api_key`. `max_sequences` and the kind of `logprobs` are learned from the
    server unless given. A `remote` one, by default any that is not on loopback, gets snapshots by a broadcast.
    `config` is a folder with the model's config, where the server's own is not on this machine. `seeds=False`
    sends no seeds.

        tr.Rollout([tr.engines.SGLang("http://127.0.0.1:30000")])  # or SGLang.launch(model), which starts one
    """

    _NAME, _VARIABLE = "SGLang", "SGLANG_API_KEY"
    _ADVICE = (
        "Run SGLang 0.5.12 or later without --allow-auto-truncate, and give a worker's URL, not the router's; "
        "a proxy must pass on every route and field"
    )
    # Its /health generates a token, and takes a second or more.
    _GENERATE, _HEALTH = "/generate", "/model_info"
    _PAUSE, _RESUME, _WAKE = "/pause_generation", "/continue_generation", "/resume_memory_occupation"
    _LOAD_ADAPTER, _UNLOAD_ADAPTER = "/load_lora_adapter", "/unload_lora_adapter"
    _LORA_FLAGS = "--enable-lora --max-lora-rank {rank} --lora-target-modules all"
    _SLEEP_FLAGS = "--enable-memory-saver --enable-weights-cpu-backup"
    _MOST_STOPS = 32

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        max_sequences: int | None = None,
        logprobs: str | None = None,
        seeds: bool = True,
        remote: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(url, api_key, max_sequences, logprobs, seeds, remote, config)
        self._admin_key = checked_key("admin_key", admin_key, ADMIN_VARIABLE) or self._key
        self._least_interval = 1
        self._may_wake = False  # whether the server survives a call to wake while it is awake

    @staticmethod
    def _add_flags(launcher: Launcher, lora_rank: int) -> None:
        launcher.flags += ["--incremental-streaming-output", "--sampling-defaults", "openai"]
        launcher.defaults["SGLANG_HOST_IP"] = "127.0.0.1"
        if not launcher.given("--dp", "--dp-size", "--data-parallel-size"):
            # Its ranks would otherwise meet at a port that is open on every interface.
            launcher.defaults["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{SCRATCH}/ranks"
            if launcher.devices and not launcher.given("--pp-size", "--pipeline-parallel-size"):
                launcher.flags += ["--tp-size", str(len(launcher.devices))]
        if lora_rank:
            launcher.flags += ["--enable-lora", "--max-lora-rank", str(lora_rank)]
            launcher.flags += ["--lora-target-modules", "all", "--max-loras-per-batch", "2"]

    async def token_logprobs(self, tokens: Sequence[int]) -> Sequence[float]:
        link = self._started()
        self._check_tokens(tokens)
        body = {"input_ids": tokens, "return_logprob": True, "logprob_start_len": 0, **self._asked_adapter()}
        body["sampling_params"] = {"max_new_tokens": 1}
        data = await link.call(self._GENERATE, body, refusable=True)
        try:
            scores = msgspec.json.decode(data, type=_Scores).meta_info.input_token_logprobs[1:]
        except ValueError:
            scores = []
        if [token for value, token, _ in scores if value is not None] != list(tokens[1:]):
            raise link.error(f"it gave no logprobs of the prompt. {self._ADVICE}")
        return [value or 0.0 for value, _, _ in scores]

    def _keys(self) -> list[Key]:
        (key,) = super()._keys()
        advice = f"start the server with --admin-api-key, and give that as admin_key or in {ADMIN_VARIABLE}"
        return [Key(key.value, key.advice, OPEN_ROUTES), Key(self._admin_key, advice)]

    def _renew_keys(self) -> dict[str, str]:
        self._admin_key = secrets.token_hex(24)
        return super()._renew_keys() | {ADMIN_VARIABLE: self._admin_key}

    def _asked_adapter(self) -> dict[str, str]:
        return {"lora_path": self._adapter} if self._adapter else {}

    async def _describe(self, link: Link) -> Specs:
        settings = await link.read("/server_info", _Settings)
        replicas = settings.internal_states or [_Replica()]
        # A request's interval would override the server's own.
        floor = 1 if settings.incremental_streaming_output else INTERVAL
        self._least_interval = max(settings.stream_interval, floor)
        if settings.skip_tokenizer_init:  # 0.5.12 would accept stop strings, and fail in its scheduler
            self._stops = 0
        if settings.enable_deterministic_inference and not self._seeds:
            raise link.error("--enable-deterministic-inference with seeds=False makes siblings the same", 400)
        model = (await link.read("/model_info", _Model)).model_path
        self._may_wake = settings.enable_memory_saver and not settings.version.startswith("0")
        self._setup = Setup(
            origin=settings.model_path or model,
            gpu=settings.device == "cuda",
            ranks=settings.tp_size,
            replicas=settings.dp_size * settings.pp_size,
            lora_rank=(settings.max_lora_rank or 0) if settings.enable_lora else 0,
            sleeps=settings.enable_memory_saver and settings.enable_weights_cpu_backup,
        )
        return Specs(
            context=settings.max_req_input_len,  # a sample may have to continue from any length
            max_sequences=sum(replica.effective_max_running_requests_per_dp for replica in replicas),
            max_tokens=settings.max_total_num_tokens * len(replicas),
            model=model,
        )

    def _body(self, request: Request, budget: int, seed: int | None, sampling: Body) -> Body:
        interval = max(request.interval, self._least_interval)
        own = {"max_new_tokens": budget, "stream_interval": interval}
        own |= {} if seed is None else {"sampling_seed": seed}
        return {
            "rid": request.id,
            "input_ids": request.tokens,
            "stream": True,
            "return_logprob": True,
            "logprob_start_len": -1,
            "sampling_params": sampling | own,
            **self._asked_adapter(),
        }

    def _parse(self, data: bytes, request: Request, seen: int) -> Event:
        chunk = _decode(data)
        if chunk.error is not None:
            raise Refusal(chunk.error.message, chunk.error.code)
        meta, tokens = chunk.meta_info, chunk.output_ids
        finish = meta.finish_reason if meta else None
        if finish and finish.type == "abort":
            if finish.status_code:
                raise Refusal(finish.message or "it aborted the request", finish.status_code)
            return [], [], "abort"  # its tokens may repeat one that has come
        if meta is None or tokens is None:
            raise ValueError("it has no token ids")
        if meta.prompt_tokens not in (None, len(request.tokens)):
            raise ValueError(f"it read {meta.prompt_tokens} of the prompt's {len(request.tokens)} tokens")
        # An event holds the new tokens or all so far, by a setting of the server. With 5 seen and 7 completed,
        # it has 2 tokens of which none is old, or 7 of which 5 are.
        scored, old = meta.output_token_logprobs or [], len(tokens) + seen - meta.completion_tokens
        if old not in (0, seen) or old > len(tokens):
            raise ValueError(f"{len(tokens)} token ids after {seen} do not make {meta.completion_tokens}")
        if len(scored) != len(tokens):
            raise ValueError(f"{len(tokens)} token ids came with {len(scored)} logprobs")
        scored, tokens = scored[old:], tokens[old:]
        if [entry[1] for entry in scored] != tokens:
            raise ValueError("its logprobs are of other tokens")
        reason = (STOP_STRING if finish.matched in request.sampling.stop else finish.type) if finish else None
        # Under `ignore_eos`, SGLang runs past stop tokens too.
        if request.sampling.ignore_eos and (stops := request.sampling.stop_tokens):
            count = next((count for count, token in enumerate(tokens, 1) if token in stops), 0)
            if count:
                tokens, scored, reason = tokens[:count], scored[:count], IGNORED_STOP
        return tokens, [entry[0] for entry in scored], reason

    def _work(self, data: bytes) -> Result:
        work = msgspec.json.decode(data, type=_LastChunk).meta_info
        steps = work.spec_verify_ct and work.spec_verify_ct + 1  # the prefill gave the first token
        return Result(cached_tokens=work.cached_tokens, steps=steps)

    async def _abort(self, link: Link, ids: Sequence[str]) -> None:
        left = iter(ids)

        async def send() -> None:
            for one in left:
                await link.fetch("/abort_request", {"rid": one}, wait=False)

        await asyncio.gather(*(send() for _ in ids[:ABORTS_AT_ONCE]))

    async def _reset(self, link: Link) -> bool:
        if self._asleep or self._may_wake:
            await link.fetch(self._WAKE, {})
        partial = (await link.read("/model_info", _Model)).weight_version == PARTIAL
        if partial or self._load_incomplete:
            await link.fetch("/end_weight_update", {})  # which a broadcast that failed has left open
        return partial

    def _vet_route(self, source: Path | Weights) -> None:
        if self._remote and isinstance(source, Weights) and source.adapter is not None:
            raise InputError(
                f"{self} is remote, and SGLang takes an adapter only from a path or as a pickle, which tailrace "
                f"never sends. Run the rollout and the trainer's first rank on its machine, or {MERGE}"
            )

    async def _read(self, link: Link, folder: str) -> None:
        body = {"model_path": folder, "flush_cache": False, "weight_version": WHOLE}
        await link.call("/update_weights_from_disk", body)

    async def _join(self, link: Link, group: Broadcast, place: Rendezvous) -> None:
        body = {"master_address": place.host, "master_port": place.port, "backend": place.backend}
        body |= {"rank_offset": 1, "world_size": group.size, "group_name": group.name}
        await link.call("/init_weights_update_group", body)

    async def _leave(self, link: Link, group: Broadcast) -> None:
        await link.fetch("/destroy_weights_update_group", {"group_name": group.name}, wait=False)

    async def _receive(self, link: Link, group: Broadcast, buckets: list[Bucket]) -> None:
        status, data = await link.fetch("/begin_weight_update", {})
        if status == 400:  # a driver that was killed has left one open
            await link.fetch("/end_weight_update", {})
            status, data = await link.fetch("/begin_weight_update", {})
        if status not in (200, 404):  # releases before 1.0 have no such route
            raise link.error(link.explain("/begin_weight_update", status, data))
        for bucket in buckets:
            body: Body = {"group_name": group.name, "names": list(bucket)}
            body["dtypes"] = [spec.dtype for spec in bucket.values()]
            body["shapes"] = [spec.shape for spec in bucket.values()]
            body |= {"load_format": "flattened_bucket", "flush_cache": False, "weight_version": PARTIAL}
            await link.call("/update_weights_from_distributed", body)
        if status == 200:
            await link.call("/end_weight_update", {})
        await link.call("/update_weight_version", {"new_version": WHOLE, "abort_all_requests": False})

    async def _flush(self, link: Link) -> None:
        await link.call(f"/flush_cache?timeout={FLUSH_SECONDS}", {})

    async def _sleep(self, link: Link) -> None:
        await self._flush(link)  # which waits until it is idle, as it must be
        await link.call("/release_memory_occupation", {})
