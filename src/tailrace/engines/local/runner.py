"""A model with its pages: spans in, logits out, by the fastest way that the device has."""

import contextlib
import gc
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tailrace.engines.local.attention import PlainStep, Span
from tailrace.engines.local.cache import PAGE, pages_for
from tailrace.engines.local.drafts import MOST_DRAFTS
from tailrace.engines.local.graphs import Graphs, start_graphs
from tailrace.engines.local.model import Model
from tailrace.weights import Weights

_GPU_SHARE, _HOST_SHARE = 0.4, 0.2  # of memory, for a cache by default. A trainer often needs the rest.
_CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
_SCORED_AT_ONCE = 256  # tokens, each with a row of logits


class Runner:
    def __init__(self, model: Model, *, max_sequences: int, max_tokens: int) -> None:
        self.model, self.max_sequences, self.max_tokens = model, max_sequences, max_tokens
        # The tokens of the largest decode step that is planned for, drafts included.
        self.most_decoded = max_sequences + min(max_sequences * MOST_DRAFTS, 256)
        self.graphs: Graphs | None = None
        self.restore_memory()

    def load_weights(self, source: str | Weights) -> None:
        """The pages hold nothing of use afterwards."""
        before = self.model.addresses
        self.model.load_weights(source)
        if self.model.addresses != before:
            self._capture()

    def release_memory(self) -> None:
        """Free the pages and the graphs, and move the weights to the host."""
        self.graphs = None
        del self.pages
        self.model.move(torch.device("cpu"))
        if self.model.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def restore_memory(self) -> None:
        self.model.move(self.model.device)
        self.pages = self.model.new_pages(pages_for(self.max_tokens) + 1)
        self._capture()

    @torch.inference_mode()
    def logprobs(self, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first, computed on fresh pages, so that no cache hides new weights."""
        read, found = tokens[:-1], []
        own = list(range(1, pages_for(len(read)) + 1))
        pages = self.model.new_pages(len(own) + 1)
        pages.clear(own)
        for start in range(0, len(read), _SCORED_AT_ONCE):
            part = read[start : start + _SCORED_AT_ONCE]
            logits = self.model.run(PlainStep(pages, [Span(part, start, own, len(part))]))
            wanted = torch.tensor(tokens[start + 1 : start + 1 + len(part)], device=logits.device)
            found += logits.float().log_softmax(1).gather(1, wanted[:, None])[:, 0].tolist()
        return found

    def _capture(self) -> None:
        if self.model.device.type == "cuda":
            self.graphs = None  # its memory serves the new ones
            self.graphs = start_graphs(
                self.model, self.pages, max_sequences=self.max_sequences, max_tokens=self.most_decoded
            )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], fresh: Sequence[int] = ()) -> Tensor:
        """The logits that the spans ask for, in order. `fresh` pages are cleared first."""
        self.pages.clear(fresh)
        tokens = sum(len(span.tokens) for span in spans)
        if self.graphs and tokens == sum(span.logits for span in spans) <= self.most_decoded:
            return self.graphs.forward(spans)
        return self.model.run(PlainStep(self.pages, spans))


def default_max_tokens(model: Model, max_sequences: int, engines: int) -> int:
    """A cache's size, where `engines` share the device. It holds one whole context, if memory allows."""
    on_gpu = model.device.type == "cuda"
    fits = (torch.cuda.mem_get_info(model.device)[0] if on_gpu else _host_memory()) // model.bytes_per_token
    share = int(fits * (_GPU_SHARE if on_gpu else _HOST_SHARE) / engines)
    if model.context is None:
        return max(share, PAGE)
    # Beyond a few contexts for each sequence, kept pages would hardly be found again.
    return max(min(share, 4 * max_sequences * model.context), min(model.context, int(0.8 * fits)), PAGE)


def _host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            memory = min(memory, int(limit.read_text()))
    return memory
