"""verl's padded layout: prompts end, and responses start, at one position that all rows share.

. . p p | r r r     left=4, right=3, prompts=[2, 3], responses=[3, 1]
. p p p | r . .     the spans of "both" sides are [2, 7) and [1, 5)
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tailrace.batch import Ragged
from tailrace.batch.indices import Ints
from tailrace.batch.tensors import bits


@dataclass(frozen=True)
class Frame:
    """The widths of the two sides, and each row's tokens on either side where they are known."""

    left: int
    right: int
    prompts: Ints | None
    responses: Ints | None

    @staticmethod
    def of(tensors: dict[str, Tensor]) -> "Frame | None":
        """Read it from `attention_mask`. Zeros between a row's first and last token are no padding."""
        shapes = {name: t.shape[1] for name, t in tensors.items() if not t.is_nested and t.ndim == 2}
        if "attention_mask" not in shapes:
            return None
        mask, width = tensors["attention_mask"].bool().numpy(force=True), shapes["attention_mask"]
        if "responses" in shapes:
            left = width - shapes["responses"]
        else:
            left = shapes.get("prompts", width if mask[:, -1:].all() else 0)
        if not 0 <= left <= width or shapes.get("prompts", left) != left:
            return None
        return Frame(left, width - left, _used_width(mask[:, :left][:, ::-1]), _used_width(mask[:, left:]))

    def side_of(self, lengths: Ints) -> str:
        """Where a column belongs, by its lengths: "left", "right" or "both"."""
        if self.prompts is None or (self.responses is not None and np.array_equal(lengths, self.responses)):
            return "right"
        if self.responses is not None and np.array_equal(lengths, self.prompts + self.responses):
            return "both"
        return "left" if np.array_equal(lengths, self.prompts) else "right"

    def spans(self, side: str, lengths: Ints | None = None) -> tuple[Ints, int]:
        """Each row's start and stop, and the width. Without `lengths`, of the frame's own tokens."""
        if lengths is None:
            assert self.prompts is not None and self.responses is not None
            lengths = self.prompts * (side != "right") + self.responses * (side != "left")
        starts, width = np.zeros_like(lengths), self.right
        if side == "left":
            width = max(self.left, int(lengths.max(initial=0)))
            starts = width - lengths
        elif side == "both":
            before = self.prompts
            if before is None:
                before = starts if self.responses is None else (lengths - self.responses).clip(0, self.left)
            starts, width = self.left - before, self.left + self.right
        stops = starts + lengths
        return np.stack([starts, stops], axis=1), max(width, int(stops.max(initial=0)))


def mask_of(spans: Ints, width: int, device: torch.device) -> Tensor:
    bounds, places = torch.tensor(spans, device=device), torch.arange(width, device=device)
    return (bounds[:, :1] <= places) & (places < bounds[:, 1:])


def pad(ragged: Ragged, mask: Tensor, fill: int, padding: object) -> Tensor:
    """`padding`, where it is what `unpad` kept for this very mask, goes back in place of `fill`."""
    padded = ragged.values.new_full((*mask.shape, *ragged.values.shape[1:]), fill)
    if (
        isinstance(padding, Ragged)
        and (padding.dtype, padding.values.shape[1:]) == (ragged.dtype, ragged.values.shape[1:])
        and (padding.lengths + ragged.lengths == mask.shape[1]).all()
    ):
        _put(padded, ~mask, padding.values)
    _put(padded, mask, ragged.values)
    return padded


def unpad(padded: Tensor, mask: Tensor, fill: int) -> tuple[Ragged, Ragged | None]:
    """The rows, and what lies in their padding if that is not all `fill`."""
    odd = (padded != fill) & ~mask.view(*mask.shape, *[1] * (padded.ndim - 2))
    return Ragged.from_padded(padded, mask), Ragged.from_padded(padded, ~mask) if odd.any() else None


def _put(padded: Tensor, mask: Tensor, values: Tensor) -> None:
    if values.requires_grad:
        padded[mask] = values
    else:
        bits(padded)[mask] = bits(values)


def _used_width(mask: np.ndarray) -> Ints:
    """How far into each row its last true entry lies."""
    if mask.shape[1] == 0:
        return np.zeros(len(mask), np.int64)
    return np.where(mask.any(axis=1), mask.shape[1] - mask[:, ::-1].argmax(axis=1), 0)
