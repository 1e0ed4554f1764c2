"""tailrace's side of a vLLM server. This file needs only what vLLM has, so it can be copied to another machine.

`--worker-extension-cls tailrace_vllm.Extension` lets the server receive a broadcast.
`--middleware tailrace_vllm.RequireKey` puts every route behind `VLLM_API_KEY`.
`python -m tailrace_vllm MODEL [FLAG...]` is how `VLLM.launch` starts the server.
"""

import json
import os
import runpy
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

BUCKET_SECONDS = 600  # for one bucket to arrive, which includes the loading of the one before


class Group(Protocol):
    def broadcast(self, tensor: "torch.Tensor", root: int, /) -> "torch.distributed.Work": ...


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def join(store: object, name: str, rank: int, size: int, backend: str, address: str) -> Group:
    """A process group beside the default one. The prefixes are those under which SGLang looks for its peers."""
    dist = import_module("torch.distributed")
    for prefix in (name, f"{name}/", "cuda/" if backend == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    kind = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
    # torch has no public way to make a group outside its default one.
    options = kind.Options() if backend == "nccl" else kind._Options()  # noqa: SLF001
    options._timeout = timedelta(seconds=BUCKET_SECONDS)  # noqa: SLF001
    if backend != "nccl":  # left to itself, gloo listens on whatever the host's name resolves to
        options._devices = [kind.create_device(hostname=address)]  # noqa: SLF001
    group: Group = kind(store, rank, size, options)
    return group


class Extension:
    """vLLM makes this a base class of its workers. `/collective_rpc` calls its methods, with strings."""

    # These belong to vLLM's worker.
    rank: int
    device: "torch.device"
    vllm_config: object
    model_config: object
    reload_weights: Callable[..., None]
    get_model: Callable[[], Any]

    _tailrace_group: Group | None = None
    _tailrace_nccl = False
    _tailrace_load_incomplete = False

    def tailrace_state(self) -> dict[str, bool]:
        return {"load_incomplete": self._tailrace_load_incomplete}

    def tailrace_join(self, host: str, port: str, name: str, size: str, backend: str) -> None:
        dist = import_module("torch.distributed")
        self._tailrace_group = None
        store = dist.TCPStore(host, int(port), timeout=timedelta(seconds=60))
        self._tailrace_group = join(store, name, 1 + self.rank, int(size), backend, address_towards(host))
        self._tailrace_nccl = backend == "nccl"

    def tailrace_read(self, folder: str) -> None:
        self._tailrace_reload(weights_path=folder)

    def tailrace_receive(self, buckets: str) -> None:
        # One reload for all buckets: a second one would lose half of a fused layer.
        self._tailrace_reload(weights_iterator=self._tailrace_tensors(buckets))

    def tailrace_receive_adapter(self, buckets: str, config: str, name: str) -> str:
        """Write an adapter where vLLM can load it from. Every worker of a machine writes the same files."""
        folder = Path(tempfile.gettempdir(), name)
        tensors = {key: tensor.cpu().clone() for key, tensor in self._tailrace_tensors(buckets)}
        folder.mkdir(0o700, exist_ok=True)
        files = {
            "adapter_config.json": config.encode(),
            "adapter_model.safetensors": import_module("safetensors.torch").save(tensors),
        }
        for file, data in files.items():
            (draft := folder / f"{os.getpid()}.draft").write_bytes(data)
            draft.replace(folder / file)
        return str(folder)

    def tailrace_remove_adapter(self, name: str) -> None:
        if name.startswith("tailrace-") and name.replace("-", "").isalnum():
            shutil.rmtree(Path(tempfile.gettempdir(), name), ignore_errors=True)

    def tailrace_repack(self) -> None:
        """On a CPU the head multiplies by a packed copy of its weight, which a reload misses if that is tied."""
        if self.device.type == "cpu":
            for module in self.get_model().modules():
                if type(module).__name__ in ("ParallelLMHead", "VocabParallelEmbedding"):
                    module.quant_method.process_weights_after_loading(module)

    def _tailrace_reload(self, **source: object) -> None:
        self._tailrace_load_incomplete = True
        try:
            self.reload_weights(**source)
        except Exception:
            # Else a layer that is half loaded would count those tensors again in the next reload.
            with suppress(Exception), import_module("vllm.config").set_current_vllm_config(self.vllm_config):
                reload = import_module("vllm.model_executor.model_loader.reload")
                reload.finalize_layerwise_reload(self.get_model(), self.model_config)
            raise
        self.tailrace_repack()
        self._tailrace_load_incomplete = False

    def _tailrace_tensors(self, buckets: str) -> Iterator[tuple[str, "torch.Tensor"]]:
        """The next bucket arrives while this one is loaded. Each is new memory, since vLLM holds on to tensors."""
        import torch

        def post(
            bucket: list[tuple[str, str, list[int], int]],
        ) -> tuple[torch.Tensor, torch.distributed.Work]:
            assert self._tailrace_group is not None
            size = sum(nbytes for *_, nbytes in bucket)
            data = torch.empty(size, dtype=torch.uint8, device=self.device if self._tailrace_nccl else "cpu")
            return data, self._tailrace_group.broadcast(data, 0)

        plan = json.loads(buckets)
        arriving = post(plan[0])
        for number, bucket in enumerate(plan, 1):
            data, work = arriving
            work.wait()
            if number < len(plan):
                arriving = post(plan[number])
            pieces = data.split_with_sizes([nbytes for *_, nbytes in bucket])
            for (name, dtype, shape, _), piece in zip(bucket, pieces, strict=True):
                yield name, piece.view(getattr(torch, dtype)).view(shape)


class RequireKey:
    """Asks for the key on every route. vLLM's own check spares those that pause it and replace its weights."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._wanted = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(
        self, scope: dict[str, Any], receive: object, send: Callable[[object], Awaitable[None]]
    ) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "http" or secrets.compare_digest(given, self._wanted):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})


def main(model: str, *flags: str) -> None:
    if find_spec("vllm") is None:
        sys.exit(f"{sys.executable} has no vLLM: install it there, or name the Python that has it")
    platform = import_module("vllm.platforms").current_platform
    own = ["--enable-sleep-mode"] if platform.is_sleep_mode_available() else []
    if platform.is_cpu():  # vLLM on a CPU dies when it reads a seeded request's prompt in chunks
        own.append("--no-enable-chunked-prefill")
    try:
        metadata.version("vllm")
        module, sys.argv[1:] = "vllm.entrypoints.cli.main", ["serve", model, *own, *flags]
    except metadata.PackageNotFoundError:  # `vllm serve` fails in a build of another name
        module, sys.argv[1:] = "vllm.entrypoints.openai.api_server", ["--model", model, *own, *flags]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
