"""A score for `tailrace rollout examples/prompts.jsonl --score examples/score.py:mentions`."""

import re


def mentions(sample):
    """Whether the response has the row's `answer` at the start of a word, in either case."""
    return bool(re.search(rf"\b{re.escape(sample['answer'])}", sample["response"], re.IGNORECASE))
