"""The keys and values of the running sequences, and attention over them.

Sequences of about one length are the rows of a shelf, whose width is a power of two. A shelf has no holes,
so one attention call reads it in place, and a long sequence never pads the short ones. A row is copied only
when it outgrows its shelf, when it fills the place of a row that left, or when its shelf is resized.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_NARROWEST = 128
_BLOCK = 1024  # a prompt attends in blocks of this many tokens, which bounds the size of a mask


@dataclass(eq=False)
class Row:
    """One sequence. The first `cached` of its tokens have been read; a step reads the rest."""

    tokens: list[int]
    cached: int = 0
    donor: "Row | None" = None  # for a new row: an earlier row to copy the `cached` tokens from
    width: int = 0  # of its shelf; 0 while it is on none
    place: int = 0


@dataclass
class _Shelf:
    # Keys, then values, of each layer: (places, heads, width, size). Whatever no row owns is zero, since
    # a mask does not hide a NaN.
    tensors: list[Tensor]
    rows: list[Row] = field(default_factory=list)

    def resize(self, places: int) -> None:
        kept = len(self.rows)
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_zeros(places, *old.shape[1:])
            self.tensors[index][:kept] = old[:kept]


class Cache:
    def __init__(self, examples: Sequence[Tensor]) -> None:
        """`examples` are keys, then values, of each layer, shaped (1, heads, any, size)."""
        self._examples = examples
        self.shelves: dict[int, _Shelf] = {}

    def fit(self, row: Row) -> None:
        """Give the row room for all its tokens."""
        if len(row.tokens) <= row.width:
            return
        width = max(_NARROWEST, 1 << (len(row.tokens) - 1).bit_length())
        if width not in self.shelves:
            self.shelves[width] = _Shelf(
                [x.new_zeros(1, x.shape[1], width, x.shape[3]) for x in self._examples]
            )
        shelf = self.shelves[width]
        place = len(shelf.rows)
        if place == len(shelf.tensors[0]):
            shelf.resize(2 * place)
        if row.width:
            for new, old in zip(shelf.tensors, self.shelves[row.width].tensors, strict=True):
                new[place, :, : row.width] = old[row.place]
            self.remove(row)
        row.width, row.place = width, place
        shelf.rows.append(row)

    def remove(self, row: Row) -> None:
        shelf = self.shelves[row.width]
        last = shelf.rows.pop()
        if not shelf.rows:
            del self.shelves[row.width]
        else:
            used = max(row.cached, last.cached)
            for tensor in shelf.tensors:
                if last is not row:
                    tensor[row.place, :, :used] = tensor[last.place, :, :used]
                tensor[last.place, :, : last.cached] = 0
            if last is not row:
                shelf.rows[row.place], last.place = last, row.place
            if 4 * len(shelf.rows) <= len(shelf.tensors[0]):
                shelf.resize(2 * len(shelf.rows))
        row.width = 0


class Step:
    """One forward pass over the unread tokens of all the cache's rows, packed without padding.

    All but the last token of each row come first. Then come the last tokens, in the order of `rows`, which is
    shelf by shelf: those are the ones that need logits.
    """

    def __init__(self, cache: Cache, rows: Sequence[Row], device: torch.device) -> None:
        self._shelves = cache.shelves
        self._device = device
        self._borrowers = [(row, row.donor) for row in rows if row.donor is not None]
        self._prefills: list[tuple[Row, slice, int, int]] = []
        self._decodes: list[tuple[_Shelf, slice, Tensor, Tensor, int]] = []
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        self.rows = [row for shelf in cache.shelves.values() for row in shelf.rows]
        self.layer = 0
        tokens: list[int] = []
        positions: list[int] = []
        for row in rows:
            for first in range(row.cached, len(row.tokens) - 1, _BLOCK):
                end = min(first + _BLOCK, len(row.tokens) - 1)
                self._prefills.append((row, slice(len(tokens), len(tokens) + end - first), first, end))
                tokens += row.tokens[first:end]
                positions += range(first, end)
        for shelf in cache.shelves.values():
            last = [len(row.tokens) - 1 for row in shelf.rows]
            span = slice(len(tokens), len(tokens) + len(last))
            places = torch.arange(len(last), device=device)
            self._decodes.append((shelf, span, places, torch.tensor(last, device=device), max(last) + 1))
            tokens += [row.tokens[-1] for row in shelf.rows]
            positions += last
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """The next layer's attention, from (1, heads, tokens, size) to (1, tokens, heads, size)."""
        keys, values = 2 * self.layer, 2 * self.layer + 1
        self.layer += 1
        self._store(keys, key[0])
        self._store(values, value[0])
        parts = []
        for row, span, first, end in self._prefills:
            tensors = self._shelves[row.width].tensors
            mask = None
            if first or (window is not None and window < end):
                mask = self._visible(self.positions[0, span], end, window)
            groups = query.shape[1] // key.shape[1]
            part = scaled_dot_product_attention(
                query[:, :, span],
                tensors[keys][row.place, None, :, :end].repeat_interleave(groups, dim=1),
                tensors[values][row.place, None, :, :end].repeat_interleave(groups, dim=1),
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
            )
            parts.append(part[0].transpose(0, 1))
        queries = query[0].transpose(0, 1)
        for shelf, span, _, positions, end in self._decodes:
            count = len(shelf.rows)
            if (span.start, window) not in self._masks:
                hidden = ~self._visible(positions, end, window)[:, None, None]
                self._masks[span.start, window] = query.new_zeros(hidden.shape).masked_fill(
                    hidden, -torch.inf
                )
            # The heads that share a key pose as several queries of one head, so that no key is repeated.
            part = scaled_dot_product_attention(
                queries[span].reshape(count, key.shape[1], -1, key.shape[3]),
                shelf.tensors[keys][:count, :, :end],
                shelf.tensors[values][:count, :, :end],
                attn_mask=self._masks[span.start, window],
                scale=scale,
            )
            parts.append(part.flatten(1, 2))
        return torch.cat(parts)[None]

    def _store(self, index: int, states: Tensor) -> None:
        for row, span, first, end in self._prefills:
            self._shelves[row.width].tensors[index][row.place, :, first:end] = states[:, span]
        for shelf, span, places, positions, _ in self._decodes:
            shelf.tensors[index][places, :, positions] = states[:, span].transpose(0, 1)
        # Last and in order of arrival, since a donor may be as new as its borrower.
        for row, donor in self._borrowers:
            source = self._shelves[donor.width].tensors[index][donor.place, :, : row.cached]
            self._shelves[row.width].tensors[index][row.place, :, : row.cached] = source

    def _visible(self, positions: Tensor, end: int, window: int | None) -> Tensor:
        earlier = torch.arange(end, device=self._device)
        visible = earlier <= positions[:, None]
        return visible if window is None else visible & (earlier > positions[:, None] - window)
