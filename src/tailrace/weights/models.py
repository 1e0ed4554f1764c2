"""What of a trainer's model travels, and under which names."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tailrace._dynamic import JsonObject
from tailrace.errors import InputError
from tailrace.weights.adapters import adapter_of
from tailrace.weights.gather import is_sharded, whole
from tailrace.weights.layout import plain_name

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class Contents:
    pairs: Iterable[tuple[str, Tensor]]
    nbytes: int = 0  # where it is known in advance
    meshes: "list[DeviceMesh]" = field(default_factory=list)
    config: JsonObject | None = None
    adapter: JsonObject | None = None


def contents(model: object) -> Contents:
    if not isinstance(model, nn.Module):
        pairs = model.items() if isinstance(model, Mapping) else model
        if not isinstance(pairs, Iterable) or isinstance(pairs, str | bytes | Tensor):
            raise InputError(f"weights come from a module or (name, tensor) pairs, not {model!r:.80}")
        return Contents(pairs=map(_checked, pairs))
    model = _unwrapped(model)
    # Keyed by identity, so tied weights are there once, under their first name. Unlike `named_parameters`, the
    # state has FSDP2's shards even where a forward pass has left the parameters gathered.
    state: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            state.setdefault(id(tensor), _checked((name, tensor)))
    tensors = dict(state.values())
    if getattr(model, "peft_config", None):
        adapter, tensors, pairs = adapter_of(model, tensors)
        return Contents(pairs=pairs, meshes=_meshes(tensors), adapter=adapter)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    return Contents(_as_in_checkpoint(model, tensors), nbytes, _meshes(tensors), _plain_config(model))


def checkpoint_layout(
    model: nn.Module, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The checkpoint's name for each tensor that it holds as it is, and all that it holds, on the meta device.

    The other tensors are converted: Mixtral's one `experts.down_proj` is saved as a `w2` for each expert.
    """
    blanks = {name: torch.empty(one.shape, dtype=one.dtype, device="meta") for name, one in tensors.items()}
    saved = _converted(model, blanks)
    names = {id(blank): name for name, blank in saved.items()}
    return {name: names[id(blank)] for name, blank in blanks.items() if id(blank) in names}, saved


def _as_in_checkpoint(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    renamed, _ = checkpoint_layout(model, tensors)
    layers = defaultdict(list)  # a conversion may join tensors, but only those of one layer
    for name, tensor in tensors.items():
        if name in renamed:
            yield renamed[name], tensor
        else:
            layers[tuple(re.findall(r"\.\d+\.", name)[:1])].append(name)
    for names in layers.values():
        yield from _converted(model, {name: whole(tensors[name]) for name in names}).items()


def _converted(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not hasattr(model, "save_pretrained") or getattr(model, "_weight_conversions", None) == []:
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _checked(pair: object) -> tuple[str, Tensor]:
    match pair:
        case (str(name), Tensor() as tensor):
            if tensor.is_meta or tensor.layout != torch.strided:
                raise InputError(f"{name!r} is sparse or on the meta device, so a snapshot cannot copy it")
            return plain_name(name), tensor
    raise InputError(f"weights are a module or (name, tensor) pairs, and this is no such pair: {pair!r:.80}")


def _meshes(tensors: Mapping[str, Tensor]) -> "list[DeviceMesh]":
    return list(dict.fromkeys(one.device_mesh for one in tensors.values() if is_sharded(one)))


def _plain_config(model: nn.Module) -> JsonObject | None:
    if (to_json := getattr(getattr(model, "config", None), "to_json_string", None)) is None:
        return None
    config: JsonObject = json.loads(to_json(use_diff=False))
    config["architectures"] = config.get("architectures") or [type(model).__name__.removeprefix("FSDP")]
    return config
