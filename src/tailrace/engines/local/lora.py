"""A LoRA adapter beside the weights, never merged into them.

Merging would lay every layer out again, and in 16 bits would round away most of a small step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tailrace.weights import Weights, lora_layers

Forward = Callable[[Tensor], Tensor]


class Factors(NamedTuple):
    """A layer's output gains `inputs @ down @ up`."""

    down: Tensor
    up: Tensor


Adapter = Mapping[str, Factors]  # by the layer's name


def read_adapter(weights: Weights, dtype: torch.dtype, device: torch.device) -> Adapter:
    assert weights.adapter is not None
    tensors = {name: tensor for bucket in weights.buckets() for name, tensor in bucket}
    scale = weights.adapter["lora_alpha"] / weights.adapter["r"]
    return {
        layer: Factors(tensors[a].to(device, dtype, copy=True).T, (tensors[b] * scale).to(device, dtype).T)
        for layer, (a, b) in lora_layers(tensors).items()
    }


def adapted(forward: Forward, adapter: Adapter, layers: Mapping[str, int]) -> Forward:
    """`forward` gives the outputs of `layers`, of these widths, side by side. Add the adapter's share to each."""
    if not (found := [adapter[name] for name in layers if name in adapter]):
        return forward
    down = torch.cat([factors.down for factors in found], 1)
    blocks = [
        adapter[name].up if name in adapter else down.new_zeros(0, width) for name, width in layers.items()
    ]
    up = torch.block_diag(*blocks)  # type: ignore[no-untyped-call]
    return lambda rows: forward(rows).addmm_(rows @ down, up)


def embedded(states: Tensor, tokens: Tensor, factors: Factors, scale: Tensor | float = 1) -> Tensor:
    added: Tensor = states + factors.down[tokens] @ factors.up * scale
    return added


def hook(network: nn.Module, adapter: Adapter) -> Sequence[torch.utils.hooks.RemovableHandle]:
    """Have a transformers network apply the adapter, until the handles are removed."""
    return [
        network.get_submodule(name).register_forward_hook(partial(_add, one)) for name, one in adapter.items()
    ]


def _add(factors: Factors, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if isinstance(layer, nn.Embedding):
        return embedded(output, inputs[0], factors, getattr(layer, "embed_scale", 1))  # as Gemma has
    return output + inputs[0] @ factors.down @ factors.up
