"""One call of `generate` or `stream`: what its numbers mean, from prompt to request to batch."""

import hashlib
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tailrace.batch import Batch, Ragged
from tailrace.errors import InputError, describe
from tailrace.rollout.engine import Request, Sampling
from tailrace.rollout.job import Delivery, Job
from tailrace.rollout.meter import Reading
from tailrace.rollout.records import Group, Prompt, Sample
from tailrace.rollout.scores import merged, score_columns
from tailrace.rollout.sources import Source, pick


@dataclass(eq=False, kw_only=True)
class Call:
    job: Job
    source: Source
    prompt: Callable[[int], Prompt]  # by the group's number in the job
    name: str  # tells ids of `generate` from those of `stream`
    groups: Sequence[int]  # the `group` of each number
    seed: tuple[int, int]  # a seed, and what to take off a `group` before hashing it in
    n: int
    sampling: Sampling
    score: Callable[[Batch], Any] | None = None
    keep: Callable[[Batch], Any] | None = None
    ready: deque[Delivery] = field(default_factory=deque)
    shuffle: bool = False
    # Set when the driver opens it.
    logprobs: str = field(init=False)
    since: Reading = field(init=False)  # the meter when the previous batch was taken

    def __post_init__(self) -> None:
        # The last that the user took.
        self.taken = Delivery([], self.job.asked, self.job.settled, dict(self.job.counts), {})

    def fetch(self, numbers: range) -> list[Prompt]:
        prompts = []
        for number in numbers:
            try:
                prompts.append(self.prompt(number))
            except Exception as error:  # the sequence may be the user's own
                prompts.append(Prompt(-1, None, (), fault=describe(error)))
        return prompts

    def failures(self, delivery: Delivery) -> dict[int, str]:
        return {int(self.groups[number]): reason for number, reason in delivery.failures.items()}

    def finished(self) -> Batch:
        """The kept groups that the user has not taken."""
        return self.batch(
            [*(group for delivery in self.ready for group in delivery.groups), *self.job.finished]
        )

    def waiting_for(self) -> str:
        late = [int(self.groups[group.number]) for group in self.job.groups if group.verdict is None]
        return f"batch {self.taken.number + 1}: {len(late)} groups are unfinished, starting with {late[:5]}"

    def request(self, sample: Sample, request_id: str) -> Request:
        group = sample.group
        key = f"{self.name} {self.seed[0]} {self.groups[group.number] - self.seed[1]} {sample.index}".encode()
        return Request(
            id=request_id,
            tokens=(*group.prompt.tokens, *sample.tokens) if sample.length else group.prompt.tokens,
            budget=sample.budget - sample.length,
            seed=int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 1,
            offset=sample.length,
            sampling=self.sampling if sample.index < self.n else replace(self.sampling, temperature=0.0),
        )

    def batch(self, groups: Sequence[Group]) -> Batch:
        """A row for each sample, with the scores and the baseline of its group."""
        samples = [sample for group in groups for sample in group.samples[: self.n]]
        added: dict[str, Any] = {}
        if self.job.samples > self.n:
            baselines = [sample.group.samples[-1] for sample in samples]
            added["baseline_ids"] = _packed([sample.tokens for sample in baselines], np.int64)
            added["baseline_finish_reason"] = [sample.finish_reason for sample in baselines]
        if groups and groups[0].scores is not None:
            added |= merged([group.scores for group in groups])
        return self.rows(samples, added)

    def rows(self, samples: Sequence[Sample], added: Mapping[str, Any]) -> Batch:
        groups = [self.groups[sample.group.number] for sample in samples]
        prompts = [sample.group.prompt for sample in samples]
        responses = _packed([sample.tokens for sample in samples], np.int64)
        spans = np.array([span for sample in samples for span in _spans(sample)], np.int32).reshape(-1, 2)
        mask = np.ones(len(responses.values), bool)
        distinct = {id(prompt): prompt for prompt in prompts}
        prompt_ids = {key: array("q", prompt.tokens) for key, prompt in distinct.items()}
        columns = {
            "group": torch.tensor(groups, dtype=torch.int64),
            "sample": torch.tensor([sample.index for sample in samples], dtype=torch.int64),
            "prompt_ids": _packed([prompt_ids[id(prompt)] for prompt in prompts], np.int64),
            "response_ids": responses,
            "logprobs": _packed([sample.logprobs for sample in samples], np.float32),
            "response_mask": Ragged(torch.from_numpy(mask), responses.offsets),
            "versions": Ragged(torch.from_numpy(spans[:, 0].repeat(spans[:, 1])), responses.offsets),
            "finish_reason": [sample.finish_reason for sample in samples],
            "engine": torch.tensor([sample.engine for sample in samples], dtype=torch.int64),
        }
        if taken := columns.keys() & added.keys():
            raise InputError(f"score returned {sorted(taken)}, which the batch already has")
        ids = [f"{self.name}{group}-{sample.index}" for group, sample in zip(groups, samples, strict=True)]
        columns = beside({**columns, **added}, self.source.columns(prompts))
        return Batch(columns, ids=ids, info={"logprobs": self.logprobs})

    def scored(self, group: Group, rows: Batch, given: Any, baseline: Mapping[str, Any]) -> Batch:
        """Keep what `score` returned for a group's rows, and the columns of its baseline. Returns the new rows."""
        columns = score_columns(given, rows)
        columns |= {f"baseline_{name}": pick(column, [0] * self.n) for name, column in baseline.items()}
        group.scores = Batch(columns, ids=rows.ids)
        return self.batch([group]) if columns.keys() & rows.columns else rows.join(group.scores)


def beside(own: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Our columns, then a prompt's. One whose name is taken gets `prompt_` before it."""
    columns = dict(own)
    for name, column in others.items():
        if name in own:
            while name in columns or name in others:
                name = f"prompt_{name}"
        columns[name] = column
    return columns


def _packed(rows: Sequence["array[Any]"], dtype: type[np.generic]) -> Ragged:
    values = np.concatenate([np.frombuffer(row, dtype) for row in rows] or [np.empty(0, dtype)])
    return Ragged.from_lengths(torch.from_numpy(values), [len(row) for row in rows])


def _spans(sample: Sample) -> list[tuple[int, int]]:
    """(weights, tokens from them) along a response."""
    ends = [*(offset for _, offset in sample.versions[1:]), sample.length]
    return [(version, end - offset) for (version, offset), end in zip(sample.versions, ends, strict=True)]
