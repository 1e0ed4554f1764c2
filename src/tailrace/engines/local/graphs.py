"""Decode steps as CUDA graphs, so that a step costs the host one upload and one launch.

A graph fixes every shape and address. A step is therefore padded to one of a few sizes, and all that changes
between steps lies in one tensor. On a CPU, under TRITON_INTERPRET=1, the same steps run without a graph.
"""

import logging
import warnings
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tailrace.engines.local.attention import Pages, PlainStep, Span
from tailrace.engines.local.cache import PAGE, pages_for
from tailrace.engines.local.model import Model

_log = logging.getLogger(__name__)

_MOST_PARTS = 32  # into which one row's attention is cut
_PROGRAMS_PER_CORE = 8  # of the attention kernel, so that a GPU's cores wait less for memory


def start_graphs(model: Model, pages: Pages, *, max_sequences: int, max_tokens: int) -> "Graphs | None":
    """Graphs that agree with the plain path, or else None and a logged reason. No page may be in use yet."""
    if pages.keys[0].dtype == torch.float64:
        _log.info("the local engine decodes without CUDA graphs: their attention has no float64")
        return None
    try:
        graphs = Graphs(model, pages, max_sequences=max_sequences, max_tokens=max_tokens)
        _check(graphs, model, pages, max_sequences, max_tokens)
    except Exception as error:  # Triton, its C compiler, the driver and the model each raise their own kinds
        reason = f"{type(error).__name__}: {error}"
        _log.warning("the local engine decodes without CUDA graphs, and so more slowly: %s", reason)
        return None
    return graphs


class Graphs:
    """Steps of at most `max_tokens` tokens, from at most `max_sequences` sequences of any length."""

    @torch.inference_mode()
    def __init__(self, model: Model, pages: Pages, *, max_sequences: int, max_tokens: int) -> None:
        self._sizes = _sizes(max_tokens)
        longest = min(pages.count, pages_for(model.context)) if model.context else pages.count
        # Tokens, positions and offsets, `max_tokens` of each, and then the page tables. Zeros make a spare row,
        # whose table is the first: page 0 alone.
        room = 3 * max_tokens + 1 + max(max_sequences * longest, max_tokens)
        self._inputs = torch.zeros(room, dtype=torch.long, device=model.device)
        # A graph keeps no tensor alive, so the steps must be kept here.
        self._steps = [_FixedStep(pages, self._inputs, max_tokens, size) for size in self._sizes]
        self._logits = logits = torch.empty_like(model.run(self._steps[-1]))

        def run(step: _FixedStep) -> None:
            logits[: len(step.tokens)].copy_(model.run(step))

        runs: list[Callable[[], None]] = [partial(run, step) for step in self._steps]
        self._runs = _capture(runs, model.device) if model.device.type == "cuda" else runs

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """The logits of all the spans' tokens, in order. The next call overwrites them."""
        tokens, positions, offsets, tables = array("q"), array("q"), array("q"), array("q", [0])
        for span in spans:
            tokens.fromlist(span.tokens)
            positions.extend(range(span.start, span.end))
            offsets.fromlist([len(tables)] * len(span.tokens))
            tables.fromlist(span.pages[: pages_for(span.end)])
        run = self._runs[bisect_left(self._sizes, len(tokens))]
        spare = array("q", [0]) * (self._sizes[-1] - len(tokens))
        inputs = tokens + spare + positions + spare + offsets + spare + tables
        self._inputs[: len(inputs)].copy_(torch.frombuffer(inputs, dtype=torch.long), non_blocking=True)
        run()
        return self._logits[: len(tokens)]


class _FixedStep:
    """A `Step` of `size` rows, which reads whatever `inputs` holds when it runs."""

    def __init__(self, pages: Pages, inputs: Tensor, max_tokens: int, size: int) -> None:
        from tailrace.engines.local import kernel  # Triton may be missing, which `start_graphs` must survive

        self._pages, self._kernel = pages, kernel
        self.tokens, self.positions, offsets = inputs[: 3 * max_tokens].view(3, max_tokens)[:, :size]
        self.wanted = torch.arange(size, device=inputs.device)
        self._places = kernel.Places(self.positions, offsets, inputs[3 * max_tokens :])
        cores = torch.cuda.get_device_properties(inputs.device).multi_processor_count if inputs.is_cuda else 0
        self._programs = _PROGRAMS_PER_CORE * cores

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = self._pages.keys[layer], self._pages.values[layer]
        # At the tail a few long rows must fill the GPU, so the fewer the rows, the more parts each has.
        parts = min(max(self._programs // (len(key) * key.shape[1]), 1), _MOST_PARTS)
        parts = 1 << (parts - 1).bit_length()
        self._kernel.write(key, value, keys, values, self._places)
        return self._kernel.attend(query, keys, values, self._places, scale=scale, window=window, parts=parts)


def _sizes(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. Few rows are bound by memory, so padding them is free."""
    powers = [1 << exponent for exponent in range(most.bit_length())]
    between = [power * 3 // 2 for power in powers if power >= 16]
    return [*sorted(size for size in powers + between if size < most), most]


def _capture(runs: Sequence[Callable[[], None]], device: torch.device) -> list[Callable[[], None]]:
    """For each run, a function that replays it. The last goes first, so that the smaller reuse its memory."""
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]
    replays: list[Callable[[], None]] = []
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):  # this also restores the stream, which a failed capture does not
        for run in reversed(runs):
            run()  # compiles kernels and allocates workspaces, which a capture may not
            if not replays:
                _refuse_host_sync(run)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                run()
            replays.append(graph.replay)
    torch.cuda.synchronize(device)
    return replays[::-1]


def _refuse_host_sync(run: Callable[[], None]) -> None:
    """Raise if the model reads a value from the GPU. Inside a capture, that would fail less cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)


@torch.inference_mode()
def _check(graphs: Graphs, model: Model, pages: Pages, max_sequences: int, max_tokens: int) -> None:
    """Raise unless both paths give the same logits for two steps, the second of which reads the first's keys.

    As far as the limits allow, a draft crosses to another page beside a second sequence and a spare row.
    """
    own = list(range(min(pages.count - 1, 3), 0, -1))
    length = min(PAGE + 2, PAGE * len(own), model.context or PAGE + 2)
    text = [(7 * position + 3) % model.vocabulary for position in range(length)]

    def span(start: int, end: int, table: list[int]) -> Span:
        return Span(text[start:end], start, table, end - start)

    def plain(spans: Sequence[Span]) -> Tensor:
        return model.run(PlainStep(pages, spans))

    prompt = length - 1 - min(2, max_tokens)
    steps = [[span(prompt, length - 1, own[:2])], [span(length - 1, length, own[:2])]]
    if len(own) == 3 and max_sequences > 1 and max_tokens > 2:
        steps[0].append(span(0, 1, own[2:]))
    outputs = []
    try:
        for forward in plain, graphs.forward:
            pages.clear(own)
            plain([span(0, prompt, own[:2])])
            logits = torch.cat([forward(spans).clone() for spans in steps])
            outputs.append(logits.float() - logits.float().mean(1, keepdim=True))  # a shift changes no draw
    finally:
        pages.clear([0, *own])
    expected, found = outputs
    error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
    tolerance = max(1e-3, 16 * torch.finfo(pages.keys[0].dtype).eps)
    if not error <= tolerance:
        raise ArithmeticError(f"their logits differ from the plain ones by {error:.2%}, over {tolerance:.2%}")
