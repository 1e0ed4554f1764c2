"""Attention over a `Tree`, node by node, and how a transformers model is made to use it for a while."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tailrace.batch.indices import offsets_of
from tailrace.errors import InputError
from tailrace.training.tokens import widened
from tailrace.training.tree import Tree

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NAME = "tailrace_tree"
_SETTING = "_attn_implementation_internal"  # of a config; the public setter would also change its sub-configs
_BLOCK = 256  # queries that attend at a time, where a mask is needed


@dataclass(frozen=True)
class _Layer:
    """What a layer asks of its attention."""

    scale: float
    dropout: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class TreeAttention:
    """One forward pass's attention. The model hands it down to its layers as the argument `tree_attention`."""

    def __init__(self, tree: Tree, *, flash: bool = True) -> None:
        self.tree, self._flash = tree, flash
        self.windows: set[int | None] = set()  # of the layers that have called
        self.dtypes: set[torch.dtype] = set()
        self._key_lengths = tree.inherited + tree.lengths
        self._masks: dict[tuple[int | None, torch.dtype, torch.device], Tensor] = {}
        self._indices: dict[torch.device, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: _Layer) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
        if torch.is_autocast_enabled(query.device.type) and value.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        self.windows.add(layer.window)
        self.dtypes.add(value.dtype)
        plain = layer.softcap is None and layer.sinks is None
        if self._flash and plain and _has_flash(query, value):
            query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
            return self._variable_length(query, key, value, layer)
        # One split, not many slices: the backward pass of each slice would fill a whole gradient.
        queries, keys, values = (
            states.split_with_sizes(self.tree.lengths, 2) for states in (query, key, value)
        )
        outputs = []
        for node, parent in enumerate(self.tree.parents):
            key, value = (
                nodes[node] if parent is None else torch.cat([nodes[parent], nodes[node]], 2)
                for nodes in (keys, values)
            )
            if plain and parent is None and key.shape[2] <= (layer.window or key.shape[2]):
                outputs.append(_fused(queries[node], key, value, None, layer))
            else:
                outputs += self._in_blocks(queries[node], key, value, layer, _fused if plain else _unfused)
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def _variable_length(self, query: Tensor, key: Tensor, value: Tensor, layer: _Layer) -> Tensor:
        """All nodes in one call. Where a node has more keys than queries, flash attention aligns their ends."""
        if query.device not in self._indices:
            edges = offsets_of(self._key_lengths - self.tree.inherited), offsets_of(self._key_lengths)
            self._indices[query.device] = [
                torch.tensor(one, dtype=torch.int32, device=query.device) for one in (*edges, self.tree.keys)
            ]
        query_edges, key_edges, seen = self._indices[query.device]
        if len(seen) > len(key):
            key, value = key.index_select(0, seen), value.index_select(0, seen)
        window = {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}
        # The operator behind torch.nn.attention.varlen, which older releases of torch have too.
        output: Tensor = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
            *(states.contiguous() for states in (query, key, value)),
            query_edges,
            key_edges,
            max(self.tree.lengths),
            int(self._key_lengths.max()),
            layer.dropout,
            not window,
            False,
            scale=layer.scale,
            **window,
        )[0]
        return output[None]

    def _in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, layer: _Layer, attend: Callable[..., Tensor]
    ) -> Iterator[Tensor]:
        """Each block of queries reads only the keys in its reach."""
        mask, end = self._mask(layer.window, query), key.shape[2] - query.shape[2]
        for block in query.split(_BLOCK, 2):  # type: ignore[no-untyped-call]
            start = max(end - layer.window + 1, 0) if layer.window else 0
            end += block.shape[2]
            seen = (states[:, :, start:end] for states in (key, value))
            yield attend(block, *seen, mask[-block.shape[2] :, start - end :], layer)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """The mask of the longest row's last block. That of any other block is its lower right corner."""
        if (name := (window, like.dtype, like.device)) not in self._masks:
            places = torch.arange(int(self._key_lengths.max()), device=like.device)
            ages = places[-_BLOCK:, None] - places
            hidden = (ages < 0) | (ages >= (window or len(places)))
            self._masks[name] = torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[name]


def _has_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[3]
    return (
        query.is_cuda
        and query.itemsize == 2
        and size == value.shape[3]
        and size % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and (capability := torch.cuda.get_device_capability(query.device)) >= (8, 0)
        and size <= (256 if capability in [(8, 0), (9, 0)] else 192)  # smaller GPUs lack the backward pass
    )


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, layer: _Layer) -> Tensor:
    if not query.is_cpu:
        # A GPU's memory-efficient kernel needs a key head for each query head, and an aligned mask.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        mask = None if mask is None else mask.clone()
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, layer.dropout, mask is None, scale=layer.scale, enable_gqa=grouped
    )


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: _Layer) -> Tensor:
    """With capped scores or sinks, which no kernel of torch's has. The scores are not kept, but made again."""

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        scores = widened(query @ key.mT) * layer.scale
        if layer.softcap is not None:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        scores = scores + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(-1, -1, query.shape[2], -1)], 3)
        return dropout(scores.softmax(3)[..., : key.shape[2]], layer.dropout).to(value.dtype) @ value

    output: Tensor = checkpoint(attend, query, key, value, layer.sinks, use_reentrant=False)
    return output


class _Name(str):
    """Our attention's name in a config, which remembers the name that it replaced."""

    replaced: str | None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: TreeAttention | None = None,
    **options: Any,
) -> object:
    """What transformers calls in each layer, by the name `_NAME`."""
    replaced = vars(module.config)[_SETTING].replaced
    if tree_attention is None:  # the user's own forward pass, run again by checkpointing in our backward pass
        import transformers

        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        own = transformers.AttentionInterface().get(replaced, eager)
        return own(module, query, key, value, attention_mask, **options)
    causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    if attention_mask is not None or options.get("position_bias") is not None or not causal:
        raise InputError("its attention is not plainly causal")
    if not query.shape[2] == key.shape[2] == len(tree_attention.tree.tokens):
        raise InputError("its attention has other tokens than the rows'")
    layer = _Layer(
        scale=options.get("scaling") or query.shape[3] ** -0.5,
        dropout=options.get("dropout") or 0.0,
        window=options.get("sliding_window"),
        softcap=None if replaced == "sdpa" else options.get("softcap"),  # transformers' SDPA does not cap
        sinks=options.get("s_aux"),
    )
    return tree_attention(query, key, value, layer), None


@functools.cache
def _register() -> None:
    import transformers

    transformers.AttentionInterface.register(_NAME, torch.compiler.disable(_attention))  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def replaced_attention(config: "PreTrainedConfig") -> Iterator[None]:
    """Meanwhile, the layers that have this config use our attention, and no mask is made for them."""
    _register()
    own, name = getattr(config, _SETTING, None), _Name(_NAME)
    if isinstance(own, _Name):  # one backward pass may serve several of our forward passes
        yield
        return
    name.replaced = own
    setattr(config, _SETTING, name)
    try:
        yield
    finally:
        setattr(config, _SETTING, own)


def replace_in_backward(output: Tensor, config: "PreTrainedConfig") -> None:
    """Gradient checkpointing runs layers again, so replace the attention while `output`'s backward pass lasts."""

    def begin(_: Tensor) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(replaced_attention(config))
        end = functools.partial(stack.close)
        weakref.finalize(end, stack.close)  # a backward pass that fails drops its callbacks uncalled
        torch.autograd.Variable._execution_engine.queue_callback(end)  # noqa: SLF001  (torch has no public way)

    if output.requires_grad:
        output.register_hook(begin)  # type: ignore[no-untyped-call]
