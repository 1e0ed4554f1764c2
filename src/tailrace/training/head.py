"""Logprobs and entropy from a model's last hidden states, with only a chunk of the logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tailrace.training.packing import CHUNK_LOGITS
from tailrace.training.tokens import need_known_tokens, widened

Operation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Readout:
    """What `model_logprobs` makes of the logits."""

    temperature: float
    entropy: bool

    def pick(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For logits (tokens, vocabulary), a column of the targets' logprobs, and one of entropy if wanted."""
        logits = widened(logits)
        logprobs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(1)
        picked = logprobs.gather(1, targets.to(logits.device)[:, None])
        if not self.entropy:
            return picked
        finite = logprobs.clamp(min=-1e4)  # a token that the model rules out adds 0, not 0 x inf
        return torch.cat([picked, -(finite.exp() * finite).sum(1, keepdim=True)], 1)

    def in_chunks(
        self, states: Tensor, targets: Tensor, to_logits: Operation, vocabulary: int, *, keep_last: bool
    ) -> Tensor:
        """`pick` of `to_logits(states)`. The backward pass makes each chunk's logits again.

        With `keep_last`, it finds the last chunk's ready. It begins with that chunk, so it never holds two.
        """
        need_known_tokens(targets, vocabulary)
        # Each chunk adds a gradient to the head's weights. With as many logits as weights, that costs little.
        width = states.shape[1] if states.shape[1] != vocabulary else 1
        size = max(CHUNK_LOGITS // vocabulary, width)
        edges = sorted(range(len(targets) - size, 0, -size))  # the first chunk is the short one

        def pick(states: Tensor, targets: Tensor) -> Tensor:
            return self.pick(to_logits(states[None])[0], targets)

        sizes = np.diff([0, *edges, len(targets)]).tolist()
        chunks = list(zip(states.split_with_sizes(sizes), targets.split_with_sizes(sizes), strict=True))
        kept = [chunks.pop()] if keep_last else []
        picked = [checkpoint(pick, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(picked + [pick(*chunk) for chunk in kept])


class AfterHead(TorchFunctionMode):
    """Notes what a model does to its head's output, such as scaling or capping it, to do that to each chunk."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: Tensor | None = None  # set to the head's output
        self.operations: list[Operation] = []

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        options = kwargs or {}
        result = function(*args, **options)
        if args and args[0] is self.latest and isinstance(result, Tensor):
            rest = args[1:]
            # Another tensor may be a weight, or differ from call to call. The record then stops short.
            if not any(isinstance(one, Tensor) for one in (*rest, *options.values())):
                self.operations.append(lambda logits: function(logits, *rest, **options))
                self.latest = result
        return result


def applied(operations: Sequence[Operation], logits: Tensor) -> Tensor:
    for operation in operations:
        logits = operation(logits)
    return logits
