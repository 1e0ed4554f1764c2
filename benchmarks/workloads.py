"""The two workloads that batches are measured on: few long rows, and many short ones."""

from dataclasses import dataclass

import numpy as np

import tailrace as tr


@dataclass(frozen=True)
class Workload:
    """`batch` has `tokens`, `logprobs` and `mask` over prompt and response, a `reward` and an `answer`."""

    name: str
    batch: tr.Batch
    prompt_lengths: np.ndarray  # for peers that pad prompts and responses apart
    max_tokens: int  # of a micro-batch

    @property
    def lengths(self) -> np.ndarray:
        return self.batch["tokens"].lengths

    @property
    def payload(self) -> int:
        """The bytes of the values alone: no ids, offsets or Python objects."""
        ragged = sum(self.batch[name].values.nbytes for name in ("tokens", "logprobs", "mask"))
        return ragged + self.batch["reward"].nbytes + sum(map(len, self.batch["answer"]))


def big(*, prompts: int = 512, seed: int = 0) -> Workload:
    """Eight samples for each prompt of 100 to 300 tokens, with long-tailed responses: about 120 MB."""
    random = np.random.default_rng(seed)
    prompt_lengths = np.repeat(random.integers(100, 301, prompts), 8)
    responses = np.clip(random.lognormal(np.log(1500), 0.8, prompts * 8), 1, 16384).astype(np.int64)
    return Workload("big", _batch(prompt_lengths, prompt_lengths + responses, random), prompt_lengths, 32768)


def small(*, rows: int = 65536, seed: int = 0) -> Workload:
    """Rows of 32 to 96 tokens, the first 16 of them the prompt: about 54 MB."""
    random = np.random.default_rng(seed)
    prompt_lengths = np.full(rows, 16)
    return Workload(
        "small", _batch(prompt_lengths, random.integers(32, 97, rows), random), prompt_lengths, 8192
    )


def _batch(prompt_lengths: np.ndarray, lengths: np.ndarray, random: np.random.Generator) -> tr.Batch:
    tokens = tr.Ragged.from_lengths(random.integers(0, 150_000, lengths.sum()), lengths)
    spans = np.stack([prompt_lengths, lengths - prompt_lengths], axis=1).ravel()
    return tr.Batch(
        {
            "tokens": tokens,
            "logprobs": tokens.with_values(-random.random(lengths.sum(), np.float32)),
            "mask": tokens.with_values(np.repeat(np.tile([False, True], len(lengths)), spans)),
            "reward": random.random(len(lengths), np.float32),
            "answer": [f"answer {number}" for number in random.integers(0, 10**6, len(lengths)).tolist()],
        }
    )
