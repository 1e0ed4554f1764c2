"""The cache's tensors, and attention over them by torch's own kernels. `graphs` has a faster way for CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailrace.engines.local.cache import PAGE, pages_for

_SHORT_SPAN = PAGE  # spans of up to this many tokens attend together, and longer ones each alone
_CPU_GATHER, _GPU_GATHER = 2 << 20, 256 << 20  # bytes of keys at a time; on a CPU they must stay in its cache
_FREE_PADDING = 8  # pages: padding a span by so many costs less than another call to attention


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens of one sequence that a step reads, from position `start`."""

    tokens: list[int]
    start: int
    pages: list[int]  # the sequence's, from its beginning
    logits: int  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Protocol):
    """One forward pass over some spans, packed without padding."""

    tokens: Tensor
    positions: Tensor
    wanted: Tensor  # the indices of the tokens that need logits

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store a layer's keys and values, then attend. Every tensor is (tokens, heads, size)."""


class Pages:
    """`keys[layer]` and `values[layer]` are (pages, PAGE, heads, size). All layers of a page lie together."""

    def __init__(self, count: int, examples: Sequence[Tensor]) -> None:
        """`examples` are one token's key, then value, in each layer."""
        widths = [PAGE * example.numel() for example in examples]
        self.count = count
        self._memory = examples[0].new_empty(count, sum(widths))  # a CPU commits it only as it is touched
        views = [
            torch.unflatten(part, 1, (PAGE, *example.shape))
            for part, example in zip(torch.split(self._memory, widths, 1), examples, strict=True)
        ]
        self.keys, self.values = views[::2], views[1::2]
        self.clear([0])

    def clear(self, pages: Sequence[int]) -> None:
        """Zero pages before they are used: attention reads them whole, and a mask does not hide a NaN."""
        if pages:
            self._memory.index_fill_(0, torch.tensor(pages, device=self._memory.device), 0)


class PlainStep:
    """A `Step` for spans of any length, on any device."""

    def __init__(self, pages: Pages, spans: Sequence[Span]) -> None:
        self._pages = pages
        example = pages.keys[0]
        places: dict[int, int] = {}  # where each span begins among the step's tokens
        tokens: list[int] = []
        positions: list[int] = []
        page_numbers: list[int] = []
        budget = (_CPU_GATHER if example.is_cpu else _GPU_GATHER) // example[0].nbytes
        self._blocks = []
        for indices in _blocks_of(spans, budget):
            self._blocks.append(_Block([spans[index] for index in indices], len(tokens), example))
            for index in indices:
                span, places[index] = spans[index], len(tokens)
                tokens += span.tokens
                positions += range(span.start, span.end)
                page_numbers += [span.pages[position // PAGE] for position in range(span.start, span.end)]
        wanted = [
            places[index] + offset
            for index, span in enumerate(spans)
            for offset in range(len(span.tokens) - span.logits, len(span.tokens))
        ]
        packed = torch.tensor(tokens + positions + page_numbers + wanted, device=example.device)
        sizes = [len(tokens)] * 3 + [len(wanted)]
        self.tokens, self.positions, own_pages, self.wanted = torch.split(packed, sizes)
        self._slots = own_pages, self.positions % PAGE

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = self._pages.keys[layer], self._pages.values[layer]
        # All spans store before any attends, so a span may share pages that another fills in this very step.
        keys.index_put_(self._slots, key)
        values.index_put_(self._slots, value)
        parts = [block.attend(query, keys, values, scale, window) for block in self._blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _blocks_of(spans: Sequence[Span], budget: int) -> list[list[int]]:
    """The spans' indices, in blocks that need little padding and gather at most `budget` pages."""
    blocks = [[index] for index, span in enumerate(spans) if len(span.tokens) > _SHORT_SPAN]
    short = [index for index, span in enumerate(spans) if len(span.tokens) <= _SHORT_SPAN]
    width = count = 0
    for index in sorted(short, key=lambda index: -spans[index].end):
        pages = pages_for(spans[index].end)
        if not count or (count + 1) * width > budget or width - pages > max(_FREE_PADDING, width // 4):
            blocks.append([])
            width, count = pages, 0
        blocks[-1].append(index)
        count += 1
    return blocks


class _Block:
    """Spans that attend in one call, padded to the same number of queries and of pages."""

    def __init__(self, spans: Sequence[Span], first: int, example: Tensor) -> None:
        device, self._dtype = example.device, example.dtype
        counts = [len(span.tokens) for span in spans]
        self._rows, self._depth = len(spans), max(counts)
        self._width = max(pages_for(span.end) for span in spans)
        self._tokens = slice(first, first + sum(counts))
        tables = [span.pages[: pages_for(span.end)] for span in spans]
        padded = [page for table in tables for page in table + [0] * (self._width - len(table))]
        self._table = torch.tensor(padded, device=device)
        # A short span repeats its last query. Counts of 1 and 3 are padded as [0, 0, 0, 1, 2, 3], and their
        # outputs are then found at [0, 3, 4, 5].
        offsets = [[min(offset, count - 1) for offset in range(self._depth)] for count in counts]
        self._positions = torch.tensor(offsets).add(torch.tensor([[span.start] for span in spans])).to(device)
        self._pad = self._unpad = None
        if min(counts) < self._depth:
            pad = [sum(counts[:row]) + offset for row in range(self._rows) for offset in offsets[row]]
            unpad = [row * self._depth + at for row, count in enumerate(counts) for at in range(count)]
            self._pad, self._unpad = torch.tensor(pad, device=device), torch.tensor(unpad, device=device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        rows, depth, length, heads = self._rows, self._depth, self._width * PAGE, keys.shape[2]
        group = query.shape[1] // heads
        key = keys.index_select(0, self._table).view(rows, length, heads, -1).transpose(1, 2)
        value = values.index_select(0, self._table).view(rows, length, heads, -1).transpose(1, 2)
        query = query[self._tokens]
        if depth > _SHORT_SPAN:
            # The key heads pose as the batch, so that the query heads of each share it without a copy.
            output = scaled_dot_product_attention(
                query.view(depth, heads, group, -1).permute(1, 2, 0, 3),
                key.transpose(0, 1).expand(-1, group, -1, -1),
                value.transpose(0, 1).expand(-1, group, -1, -1),
                attn_mask=self._mask(window, 1),
                scale=scale,
            )
            return output.permute(2, 0, 1, 3).flatten(1, 2)
        if self._pad is not None:
            query = query.index_select(0, self._pad)
        # The query heads that share a key head pose as more queries of it, so that each key is read once.
        query = query.view(rows, depth, heads, group, -1).transpose(1, 2).flatten(2, 3)
        output = scaled_dot_product_attention(query, key, value, self._mask(window, group), scale=scale)
        output = torch.unflatten(output, 2, (depth, group)).transpose(1, 2)
        output = output.reshape(rows * depth, heads * group, -1)
        return output if self._unpad is None else output.index_select(0, self._unpad)

    def _mask(self, window: int | None, repeats: int) -> Tensor:
        if (window, repeats) not in self._masks:
            positions = self._positions.repeat_interleave(repeats, 1)[:, None, :, None]
            ages = positions - torch.arange(self._width * PAGE, device=positions.device)
            hidden = ages < 0 if window is None else (ages < 0) | (ages >= window)
            mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats] = mask
        return self._masks[window, repeats]
