"""`Weights`: the handle of a snapshot."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from tailrace._checks import whole_number
from tailrace._dynamic import JsonObject
from tailrace.errors import InputError
from tailrace.weights.layout import TensorSpec, read_header, read_tensors
from tailrace.weights.memory import Address, Receipt, Segment, machine

if TYPE_CHECKING:
    import torch

BUCKET_BYTES = 256 << 20

Tensors: TypeAlias = "torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]"


class _Handle(msgspec.Struct):
    """What travels between processes."""

    id: str
    nbytes: int
    config: str  # as JSON, like `adapter`
    adapter: str
    address: Address
    receipt: Receipt | None = None


class Weights:
    """A model's tensors at one moment, in shared host memory, under the names that its checkpoints use.

    Make one with `Weights.of`. It pickles to a few kilobytes, which this user's processes on this machine can
    open. The memory is freed when the last handle is dropped or its process ends.
    """

    def __init__(self, handle: object = None, segment: Segment | None = None) -> None:
        if not isinstance(handle, _Handle):
            raise InputError("make a snapshot with Weights.of(model)")
        self._handle, self._segment = handle, segment
        self.id: str = handle.id  # 32 hex digits, new for each snapshot
        self.nbytes: int = handle.nbytes
        self.config: JsonObject | None = json.loads(handle.config)  # config.json, of a transformers model
        self.adapter: JsonObject | None = json.loads(handle.adapter)  # adapter_config.json, of a LoRA adapter

    @classmethod
    def of(cls, model: Tensors, *, bucket_bytes: int = BUCKET_BYTES) -> "Weights":
        """Copy a module's tensors, or (name, tensor) pairs, `bucket_bytes` at a time. Training may then go on.

        Of a PEFT model, only the adapter is copied. Under FSDP2 every rank calls this, and all get the same
        snapshot. If one of them dies meanwhile, the others raise `WorkerError`.

            weights = tr.Weights.of(model)  # in a worker, which returns it
            rollout.update_weights(weights)  # in the driver
        """
        from tailrace.weights.gather import gather
        from tailrace.weights.models import contents

        bucket_bytes = whole_number("bucket_bytes", bucket_bytes, 1)
        found = contents(model)
        written, segment = gather(found.pairs, found.nbytes, bucket_bytes, found.meshes)
        assert written.address is not None
        config, adapter = json.dumps(found.config), json.dumps(found.adapter)
        return cls(_Handle(written.id, written.nbytes, config, adapter, written.address), segment)

    @cached_property
    def specs(self) -> Mapping[str, TensorSpec]:
        """Each tensor's shape and dtype, in the order of `buckets`. A module's tied weights are there once."""
        return read_header(self._opened().address.path)

    @property
    def folder(self) -> Path:
        """The snapshot as a folder in the layout of `save_pretrained`, for as long as this handle lives.

        Its safetensors file is a link into /proc, so only this user's processes in this container can open it.
        """
        if self.adapter:
            files = {"adapter_config.json": self._handle.adapter.encode()}
            return self._opened().folder("adapter_model.safetensors", files)
        files = {"config.json": self._handle.config.encode()} if self.config else {}
        return self._opened().folder("model.safetensors", files)

    def buckets(self, bucket_bytes: int = BUCKET_BYTES) -> Iterator[list[tuple[str, "torch.Tensor"]]]:
        """The tensors as views of the shared memory, in lists of at most `bucket_bytes` or of one tensor."""
        bucket: list[tuple[str, torch.Tensor]] = []
        size = 0
        for name, tensor in read_tensors(self._opened().address.path).items():
            if bucket and size + tensor.nbytes > bucket_bytes:
                yield bucket
                bucket, size = [], 0
            bucket.append((name, tensor))
            size += tensor.nbytes
        yield bucket

    def __repr__(self) -> str:
        return f"<Weights {self.id[:8]}: {'an adapter' if self.adapter else 'a model'} of {self.nbytes / 1e6:,.1f} MB>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Weights"], tuple[bytes]]:
        return decode_handle, (self._encoded(self._segment.lend() if self._segment else None),)

    def _encoded(self, receipt: Receipt | None) -> bytes:
        # Without a segment, the handle only passes through this machine, and stays as it came.
        own = {"address": self._segment.address, "receipt": receipt} if self._segment else {}
        return msgspec.msgpack.encode(msgspec.structs.replace(self._handle, **own))

    def _opened(self) -> Segment:
        if self._segment:
            return self._segment
        if self._handle.address.machine != machine():
            raise InputError(
                f"{self} is in the memory of another machine or container: run the rollout beside the "
                "trainer's first rank, or update the weights from a folder"
            )
        raise InputError(
            f"{self} was gone when its handle arrived: the process that sent it has ended or let it go"
        )


def encode_handle(weights: Weights) -> bytes:
    """For `decode_handle` in another process, while the caller holds `weights`."""
    return weights._encoded(None)  # noqa: SLF001


def decode_handle(data: bytes) -> Weights:
    handle = msgspec.msgpack.decode(data, type=_Handle)
    segment = Segment.open(handle.address)
    if segment and handle.receipt:
        handle.receipt.sign()
    return Weights(handle, segment)
