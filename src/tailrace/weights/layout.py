"""Where tensors lie: in a safetensors file, and in a folder that `save_pretrained` wrote.

A safetensors file is a length, a JSON header of that length, and then the tensors' bytes without gaps.
"""

import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tailrace._dynamic import JsonObject
from tailrace.errors import InputError

if TYPE_CHECKING:
    import torch


LENGTH = struct.Struct("<Q")
LONGEST_HEADER = 100_000_000  # the format's own limit
# torch's names, and the format's.
DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
ADAPTER_PREFIX = "base_model.model."
# How the names of A and B end: for a linear layer, and for an embedding.
LORA_HALVES = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_TORCH_NAMES = {code: name for name, code in DTYPES.items()}


class TensorSpec(msgspec.Struct, frozen=True):
    """One tensor of a file."""

    shape: tuple[int, ...]
    dtype: str  # torch's name, as "bfloat16"
    start: int  # in the file
    nbytes: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def dtype_name(tensor: "torch.Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def plain_name(name: str) -> str:
    """Without what `torch.compile` and other wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def lora_layers(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each layer of an adapter, by its name in the model, the names of its A and B."""
    return {
        name.removeprefix(ADAPTER_PREFIX).removesuffix(f".{first}"): (name, name.removesuffix(first) + second)
        for name in names
        for first, second in LORA_HALVES
        if name.endswith(f".{first}")
    }


def read_tensors(path: Path) -> "dict[str, torch.Tensor]":
    """Views of a safetensors file, which keep it open. Writing to one changes only this process's copy."""
    import torch

    specs = read_header(path)
    with path.open("rb") as file:
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    return {
        name: data[spec.start : spec.start + spec.nbytes].view(getattr(torch, spec.dtype)).view(spec.shape)
        for name, spec in specs.items()
    }


def encode_header(specs: dict[str, TensorSpec], data_start: int) -> bytes:
    entries = {}
    for name, spec in specs.items():
        first = spec.start - data_start
        entries[name] = _Entry(DTYPES[spec.dtype], spec.shape, (first, first + spec.nbytes))
    return msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})


def read_header(path: Path) -> dict[str, TensorSpec]:
    """The tensors of a safetensors file, in the order of their bytes."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            (length,) = LENGTH.unpack(file.read(LENGTH.size))
            if length > min(size, LONGEST_HEADER):
                raise ValueError("it is cut short, or not in safetensors' format")
            raw = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
        specs = {}
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            first, end = (LENGTH.size + length + offset for offset in entry.data_offsets)
            if end > size:
                raise ValueError(f"it is cut short at {name!r}")
            dtype = _TORCH_NAMES.get(entry.dtype, entry.dtype)
            specs[name] = TensorSpec(entry.shape, dtype, first, end - first)
        return specs
    except (OSError, ValueError, struct.error, msgspec.DecodeError) as error:
        raise InputError(f"cannot read the weights in {str(path)!r}: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a folder's model. Refuses a folder in which loaders could find two."""
    if not folder.is_dir():
        raise InputError(f"there is no folder of weights at {str(folder)!r}")
    for name in ("model.safetensors", "pytorch_model.bin"):
        single, index = folder / name, folder / f"{name}.index.json"
        if index.exists():
            try:
                listed = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
            except (OSError, msgspec.DecodeError) as error:
                raise InputError(f"cannot read {str(index)!r}: {error}") from None
            shards = sorted({folder / shard for shard in listed})
            # Saving one file removes earlier shards but not their index. Saving shards removes nothing.
            if not single.exists() or single in shards:
                return shards
            if any(shard.exists() for shard in shards):
                raise InputError(
                    f"{str(folder)!r} holds two saves, {name} and the shards of {index.name}: "
                    "delete the older, or save to a fresh folder"
                )
        if single.exists():
            return [single]
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{str(folder)!r} holds only an adapter: give `update_weights` the PEFT model itself"
        )
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise InputError(f"cannot load {str(folder)!r}: it holds no weights")
    return files


def folder_specs(folder: Path) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for path in weight_files(folder):
        specs |= read_header(path) if path.suffix == ".safetensors" else _torch_specs(path)
    return specs


def folder_config(folder: Path) -> JsonObject | None:
    try:
        return msgspec.json.decode((folder / "config.json").read_bytes(), type=JsonObject)
    except (OSError, msgspec.DecodeError):  # servers read none, and transformers says what is wrong with one
        return None


def _torch_specs(path: Path) -> dict[str, TensorSpec]:
    import torch

    try:
        tensors = dict(torch.load(path, map_location="meta", weights_only=True))
        return {name: TensorSpec(tuple(one.shape), dtype_name(one), 0, 0) for name, one in tensors.items()}
    except Exception as error:  # zip, pickle and torch each have their own
        raise InputError(f"cannot read the weights in {str(path)!r}: {type(error).__name__}") from error
