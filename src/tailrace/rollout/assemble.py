"""Finished samples to the rows of a `Batch`. It does no I/O."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from tailrace._prompt_rows import beside
from tailrace.batch import Batch, Ragged
from tailrace.batch.columns import Column
from tailrace.errors import InputError
from tailrace.rollout.chain import Chain, Completion, Tokenizer, seed_of
from tailrace.rollout.core.records import Group, Turn
from tailrace.rollout.engine import Sampling
from tailrace.rollout.sources import Source
from tailrace.rollout.state import Kind

Columns = dict[str, Column]

DECODED = "decoded"  # as `info["response"]`, it tells a run folder that `response` is not a prompt's column


class Returned(NamedTuple):
    """What an agent's episode has ended with."""

    cells: Mapping[str, object]  # `reward` among them, if the agent gave one
    unscored_reward: float | None = None  # `limits.reward` if it spent a limit, for where there is no `score`


@dataclass(eq=False, slots=True)
class Samples:
    """What has been sampled for one group."""

    group: Group
    episodes: list[list[Chain]]  # the chains of each sample; a greedy baseline comes last
    completions: dict[Turn, Completion] = field(default_factory=dict)
    scores: Batch | None = None
    returned: dict[int, Returned] = field(default_factory=dict)  # by sample


class _Row(NamedTuple):
    samples: Samples
    sample: int
    number: int  # of the chain in its episode
    chain: Chain


@dataclass(frozen=True, kw_only=True)
class Numbering:
    """A group's `group` value, ids and seeds, from its number in its call. Stored runs depend on these.

    After a `generate` of 40 prompts, the next one's group 0 has the count 40, and its sample 1 the id "g40-1".
    """

    kind: Kind
    counts: Sequence[int]  # for each number: how many groups calls of this kind had issued before it
    seed: int
    # Seeds hash `count - seeded_from`, so that `generate(seed=7)` draws alike for counts 0 to 3 and 40 to 43.
    seeded_from: int = 0
    first_id: int  # added to a count in a row's id
    first_group: int  # added to a count in the `group` column
    first_sample: int = 0  # added to a sample's index in its id, its seed and the `sample` column

    def group(self, number: int) -> int:
        return self.first_group + int(self.counts[number])

    def id(self, number: int, sample: int, chain: int = 0) -> str:
        sample += self.first_sample
        return f"{self.kind[0]}{self.first_id + self.counts[number]}-{sample}" + f".{chain}" * (chain > 0)

    def seed_for(self, number: int, sample: int) -> int:
        sample += self.first_sample
        return seed_of(f"{self.kind[0]} {self.seed} {self.counts[number] - self.seeded_from} {sample}")


@dataclass(frozen=True, kw_only=True)
class Assembler:
    """What is fixed for one call, and the batches that follow from it."""

    source: Source
    numbering: Numbering
    n: int
    baseline: bool
    agents: bool
    sampling: Sampling  # the call's, which a prompt's own may replace
    logprobs: str  # the kind of logprobs that the engines give under `sampling`
    tokenizer: Tokenizer | None

    def batch(self, groups: Sequence[Samples]) -> Batch:
        """The groups' rows, with their scores and their baselines."""
        rows = [row for samples in groups for row in _rows(samples, range(self.n))]
        added = _baseline_columns(rows) if self.baseline else {}
        if scores := [samples.scores for samples in groups if samples.scores is not None]:
            added |= _merged(scores)
        return self._batch(rows, added)

    def unscored(self, samples: Samples, indices: range) -> Batch:
        """These samples' rows as `score` gets them, with what their agents returned besides rewards."""
        rows = _rows(samples, indices)
        columns = returned_columns([samples.returned[row.sample].cells for row in rows if self.agents])
        columns.pop("reward", None)
        if self.baseline and indices.stop == self.n:
            columns = _baseline_columns(rows) | columns
        return self._batch(rows, columns)

    def _batch(self, rows: Sequence[_Row], added: Columns) -> Batch:
        chains = [row.chain for row in rows]
        responses = _packed([chain.tokens for chain in chains], np.int64)
        spans = np.array([span for chain in chains for span in chain.spans()], np.int32).reshape(-1, 2)
        versions = spans[:, 0].repeat(spans[:, 1])
        distinct = {id(chain.prompt): chain.prompt for chain in chains}  # siblings share theirs
        prompt_ids = {key: array("q", prompt) for key, prompt in distinct.items()}
        columns = {
            "group": _integers([self.numbering.group(row.samples.group.number) for row in rows]),
            "sample": _integers([self.numbering.first_sample + row.sample for row in rows]),
            "prompt_ids": _packed([prompt_ids[id(chain.prompt)] for chain in chains], np.int64),
            "response_ids": responses,
            "logprobs": responses.with_values(_joined([chain.logprobs for chain in chains], np.float32)),
            "response_mask": responses.with_values(torch.from_numpy(versions >= 0)),
            "versions": responses.with_values(torch.from_numpy(versions)),
            "finish_reason": [chain.finish_reason for chain in chains],
        }
        info = {"logprobs": self.logprobs}
        if self.tokenizer is not None:
            columns["response"] = [chain.decoded(self.tokenizer) for chain in chains]
            info["response"] = DECODED
        columns["engine"] = _integers([chain.engine for chain in chains])
        if self.agents:
            columns["chain"] = _integers([row.number for row in rows])
            columns["turns"] = _integers([chain.turns for chain in chains])
        if taken := columns.keys() & added.keys():
            raise InputError(f"the score or the agent returned {sorted(taken)}, which the batch already has")
        ids = [self.numbering.id(row.samples.group.number, row.sample, row.number) for row in rows]
        of_prompts = self.source.columns([row.samples.group.prompt for row in rows])
        return Batch(beside(columns | added, of_prompts), ids=ids, info=info)


def returned_columns(rows: Sequence[Mapping[str, object]]) -> Columns:
    """Cells by row, as columns: a tensor where every row has a number, and else None where a row has nothing."""
    columns: Columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [cell.item() if isinstance(cell := row.get(name), np.generic) else cell for row in rows]
        numbers = all(
            isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < 2**63) for cell in cells
        )
        columns[name] = torch.tensor(cells) if numbers else cells
    return columns


def _baseline_columns(rows: Sequence[_Row]) -> Columns:
    baselines = [row.samples.episodes[-1][-1] for row in rows]
    return {
        "baseline_ids": _packed([chain.tokens for chain in baselines], np.int64),
        "baseline_finish_reason": [chain.finish_reason for chain in baselines],
    }


def _rows(samples: Samples, indices: range) -> list[_Row]:
    return [_Row(samples, index, *pair) for index in indices for pair in enumerate(samples.episodes[index])]


def _packed(rows: Sequence["array[int] | array[float]"], dtype: type[np.generic]) -> Ragged:
    return Ragged.from_lengths(_joined(rows, dtype), np.array([len(row) for row in rows], np.int64))


def _joined(rows: Sequence["array[int] | array[float]"], dtype: type[np.generic]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(rows), dtype))


def _integers(values: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # several times quicker than `torch.tensor`


def _merged(scores: Sequence[Batch]) -> Columns:
    """The columns of several groups. Those that disagree in kind, or that some lack, become cells."""
    columns: Columns = {}
    for name in dict.fromkeys(name for group in scores for name in group.columns):
        parts: list[Column] = [group[name] if name in group else [None] * len(group) for group in scores]
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        ragged = [part for part in parts if isinstance(part, Ragged)]
        if len(tensors) == len(parts) and len({part.shape[1:] for part in tensors}) == 1:
            columns[name] = torch.cat(tensors)  # which promotes dtypes
        elif len(ragged) == len(parts):
            dtype = reduce(torch.promote_types, (part.dtype for part in ragged))
            columns[name] = Ragged.concat(part.to(dtype) for part in ragged)
        else:
            columns[name] = [
                cell for part in parts for cell in (part if isinstance(part, list) else part.tolist())
            ]
    return columns
