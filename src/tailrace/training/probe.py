"""How a model may be run, found by running it on a few tokens: whether rows can be packed, and logits chunked."""

import logging
import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from tailrace._checks import describe
from tailrace.errors import InputError
from tailrace.training.attention import TreeAttention
from tailrace.training.head import AfterHead, Operation, applied
from tailrace.training.network import Network
from tailrace.training.tree import Tree

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from transformers import PreTrainedConfig

_log = logging.getLogger("tailrace")

# The probe looks at the last row. Before it stand a row with another prompt, and a sibling.
_PROMPTS = [np.array(prompt) for prompt in ([3, 1, 4, 1, 5], [9, 2, 6, 5], [9, 2, 6, 5])]
_RESPONSES = [np.array(response) for response in ([8, 9, 7], [3, 2, 3, 8, 4, 6], [2, 7, 8, 1, 8, 4])]


@dataclass(frozen=True)
class Traits:
    """What the probe has found."""

    longest_packed: float  # a longer row runs alone; 0 if all must
    after_head: list[Operation] | None  # None if only the model itself can make its logits
    head_width: int  # of its output
    vocabulary: int  # the width of the logits, which a model may cut after its head
    shard_groups: "list[ProcessGroup]"


_known: "weakref.WeakKeyDictionary[nn.Module, tuple[list[object], Traits]]" = weakref.WeakKeyDictionary()


def traits_of(network: Network) -> Traits:
    """Probed once for a model, and again if its modules or its head's hooks change. Weights do not matter."""
    kinds = [*map(type, network.modules), *network.head._forward_hooks]  # noqa: SLF001  (torch has no public way)
    if network.root not in _known or _known[network.root][0] != kinds:
        modes = [module.training for module in network.modules]
        try:
            for module in network.modules:
                module.training = False
            with torch.no_grad():
                _known[network.root] = kinds, _probe(network)
        finally:
            for module, mode in zip(network.modules, modes, strict=True):
                module.training = mode
            torch.clear_autocast_cache()  # it would hand the real pass weights without a gradient
    return _known[network.root][1]


def _probe(network: Network) -> Traits:
    groups, found = network.shard_groups(), []

    def work() -> Tensor:
        logits, after_head, width = _alone(network)
        try:
            if after_head is None:
                raise InputError("its logits are not a function of its head's output alone")
            _check_packing(network, logits)
            longest = _longest_packed(network.config)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that cannot be driven this way may fail anywhere
            _log.warning("%s runs row by row: %s", type(network.language_model).__name__, describe(error))
            longest = 0
        found.append(Traits(longest, after_head, width, logits.shape[1], groups))
        return logits

    network.call(work, past_ddp=True)
    return found[0]


def _alone(network: Network) -> tuple[Tensor, list[Operation] | None, int]:
    """The logits that predict the last response, what the model did after its head, and the head's width."""
    record, outputs = AfterHead(), []

    # The output is copied before the head's other hooks, and followed after them. So a hook that changes the
    # logits is missing from the record, which the comparison below finds.
    def copy(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        outputs.append(output.clone() if len(inputs) == 1 and inputs[0].ndim == 3 else None)

    def follow(module: nn.Module, inputs: object, output: Tensor) -> None:
        record.latest = output

    hook = network.head.register_forward_hook
    with hook(copy, prepend=True), hook(follow), record:
        logits = network.logits(np.concatenate([_PROMPTS[-1], _RESPONSES[-1][:-1]]))
    count, raw = len(_RESPONSES[-1]), outputs[0] if len(outputs) == 1 else None
    ends, logits = record.latest is logits, logits[0, -count:]
    if raw is None or not ends:
        return logits, None, 0
    try:
        again = applied(record.operations, raw[:, -count:])[0].to(logits.dtype)
        torch.testing.assert_close(again, logits, equal_nan=True)
    except (AssertionError, RuntimeError):  # an operation depends on the number of tokens, or was missed
        return logits, None, 0
    return logits, record.operations, raw.shape[2]


def _check_packing(network: Network, alone: Tensor) -> None:
    """Raise unless tokens meet only in attention that we can replace."""
    config, tree = network.config, Tree.of(_PROMPTS, _RESPONSES)
    if not network.language_model._can_set_attn_implementation():  # noqa: SLF001  (transformers has no public way)
        raise InputError("its attention cannot be replaced")
    watched = torch.tensor(tree.predicting[-len(alone) :])
    unseen = torch.ones(len(tree.tokens), 1, dtype=torch.bool)  # the tokens that the last row must not see
    unseen[tree.keys[-tree.inherited[-1] - tree.lengths[-1] :]] = False

    # A NaN shows any way between two tokens, however weak it is, and whatever the precision.
    def poison(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output.masked_fill(unseen.to(output.device), math.nan)

    with network.embedding.register_forward_hook(poison):
        poisoned = network.logits(tree.tokens, TreeAttention(tree, flash=False))[0, watched]
    if poisoned.isnan().any() and not alone.isnan().any():
        raise InputError("its layers mix tokens outside attention")

    attention = TreeAttention(tree)
    packed = network.logits(tree.tokens, attention)[0, watched]
    if not attention.windows:
        raise InputError("its layers do not pass arguments on to their attention")
    # Windows and chunks show only in rows that are longer than the probe's, so the config is asked.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if (
        getattr(config, "sliding_window", None)
        and "sliding_attention" in kinds
        and not any(attention.windows)
    ):
        raise InputError("its layers do not say which of them have a sliding window")
    if getattr(config, "attention_chunk_size", None):
        raise InputError("it attends in chunks")
    packed, alone = (one.float().nan_to_num(0, 0, 0) for one in (packed, alone))
    # The median, since rounding may send a token to another expert.
    error = ((packed - alone).norm(dim=1) / alone.norm(dim=1)).median()
    if error > max(5e-3, *(8 * torch.finfo(dtype).eps for dtype in attention.dtypes)):
        raise InputError(f"packing changes its logits by {error:.1%}")


def _longest_packed(config: "PreTrainedConfig") -> float:
    """Some rotary embeddings change with the longest row in a pass, once that is past a limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for own in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if own.get("rope_type") == "longrope":
            limits.append(own.get("original_max_position_embeddings") or config.max_position_embeddings)
        elif "dynamic" in own.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits)
