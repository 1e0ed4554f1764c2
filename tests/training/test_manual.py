import re
from pathlib import Path

import tiny
import torch

from tailrace import Batch, Ragged


def test_the_examples_in_the_manual_run():
    names = {}
    for page in ("training.md", "collectives.md"):
        manual = (Path(__file__).parents[2] / "docs" / page).read_text()
        exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    tokens = Ragged.from_list([[3, 4], [5, 6, 7]])
    batch = Batch(
        dict.fromkeys(["tokens", "prompt_ids", "response_ids"], tokens)
        | {"response_mask": tokens.to(torch.bool), "logprobs": tokens.with_values(torch.full([5], -4.0))}
        | {"reward": [0, 1], "group": [0, 0]}
    )
    model = tiny.model()
    names["backward"](model, names["prepare"](batch, 1))
    assert model.lm_head.weight.grad.abs().max() > 0
    assert names["score"](batch, lambda part: part["tokens"]).equals(tokens)
