"""The local engine's memory stays bounded."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from tailrace.engines.local import runner
from tailrace.engines.local.drafts import Drafter


@pytest.mark.parametrize("limit", ["1000000\n", "max\n"])
def test_the_default_cache_fits_a_container(limit, tmp_path, monkeypatch):
    model = SimpleNamespace(device=torch.device("cpu"), bytes_per_token=100, context=None)
    monkeypatch.setattr(runner, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    unlimited = runner.default_max_tokens(model, 64, 1)
    (tmp_path / "memory.max").write_text(limit)
    assert runner.default_max_tokens(model, 64, 1) == (unlimited if limit == "max\n" else 2000)


def test_responses_that_were_drafted_from_are_not_kept_for_good():
    drafter, texts = Drafter(4, None), weakref.WeakSet()
    for _ in range(100):  # each repeats the one before it, to its last token
        texts.add(text := drafter.open([1, 2, 3], 0, 5))
        for token in range(4, 9):
            drafter.propose([text], [4], 0)
            drafter.extend(text, token)
    assert len(texts) <= 17
