"""Which groups of two runs have the same prompt.

A prompt is known by its text without the system's messages, so order, tokenizer and system prompt may differ.
Where a run has no text, token ids stand in. Each text is held as a 64-bit hash.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.runs.report import conversation, groups
from tailrace.runs.report.charts import Floats, Ints, means
from tailrace.runs.report.results import Results
from tailrace.runs.report.samples import cells, is_list_of_numbers


class Matches(NamedTuple):
    """A value for each prompt that both runs have scored."""

    first_group: Ints  # its latest in each run
    second_group: Ints
    first_reward: Floats
    second_reward: Floats
    first_prompts: int  # how many each run has scored
    second_prompts: int
    by_text: bool  # else by token ids


class Prompts:
    """The hashes of a run's columns of text, by group. Each column is read when it is first needed."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._hashes: dict[str, Ints | None] = {}
        batch = int(results.batch_of[0])
        rollouts = groups.ROLLOUT_COLUMNS | groups.PER_TOKEN
        names = [name for name in groups.column_names(results, batch) if name not in rollouts]
        table = results.run.shard(batch, names)
        self.columns = [name for name in names if _is_text(table[name].type)]
        # Without a column of a known name, the longest text stands for the prompt. Arrow adds 4 bytes a cell.
        least = (conversation.SHORTEST_PROMPT + 4) * len(table)
        longer = [name for name in self.columns if table[name].nbytes >= least]
        longer.sort(key=lambda name: -table[name].nbytes)
        named = conversation.prompt_column(self.columns)
        self.main = named or next((name for name in longer if self.hashes(name) is not None), None)

    def hashes(self, name: str) -> Ints | None:
        """None for a column that differs between siblings, which is a score's and no part of the prompt."""
        if name not in self._hashes:
            found = self.results.groups
            both = self._read(name, np.append(found.first, found.order[found.start + found.size - 1]))
            first, last = np.split(both, 2)
            self._hashes[name] = first if name == "prompt_ids" or (first == last).all() else None
        return self._hashes[name]

    def _read(self, name: str, indices: Ints) -> Ints:
        """A hash of the column for each of these samples, or 0 where it is empty."""
        samples, hashes = self.results.samples, np.zeros(len(indices), np.int64)
        order = np.argsort(indices)
        for some in np.split(order, np.flatnonzero(np.diff(samples.batch[indices[order]])) + 1):
            table = self.results.run.shard(int(samples.batch[indices[some[0]]]), [name])
            if table.num_columns:
                table = table.take(samples.row[indices[some]])
                if name == "prompt_ids" and is_list_of_numbers(table[name].type):
                    ids = table[name].to_numpy()
                    hashes[some] = [0 if one is None else hash(tuple(one.tolist())) for one in ids]
                else:
                    texts = map(conversation.messages, cells(table, name))
                    hashes[some] = [hash(conversation.question(one)) for one in texts]
        return hashes


def match(first: Prompts, second: Prompts) -> Matches:
    """Pair the runs' rewards by prompt.

    The main text may be only a part of the prompt: "Which is true?" beside a column of `choices`.
    So another column joins the key if it tells some groups apart and keeps at least half of the matches. That
    takes `choices`, and leaves an `id` that follows each file's order.
    """
    runs = (first, second)
    keys = [found for run in runs if run.main and (found := run.hashes(run.main)) is not None]
    if not (by_text := len(keys) == 2):
        keys = [found for run in runs if (found := run.hashes("prompt_ids")) is not None]
    for name in first.columns if by_text else []:
        if all(_distinct([key]) == len(key) for key in keys):
            break
        more = [run.hashes(name) if name in run.columns else None for run in runs]
        finer: list[Ints] = [
            key * 1_000_003 + one for key, one in zip(keys, more, strict=True) if one is not None
        ]
        if len(finer) == 2 and _distinct(finer) > _distinct(keys) and 2 * _shared(finer) >= _shared(keys):
            keys = finer
    before, after = (_rewards(run.results, key) for run, key in zip(runs, keys, strict=True))
    _, here, there = np.intersect1d(before.key, after.key, assume_unique=True, return_indices=True)
    order = np.argsort(before.group[here])  # since hashes differ from one process to the next
    here, there = here[order], there[order]
    paired = before.group[here], after.group[there], before.reward[here], after.reward[there]
    return Matches(*paired, len(before.key), len(after.key), by_text)


class _Rewards(NamedTuple):
    key: Ints
    group: Ints
    reward: Floats


def _rewards(results: Results, keys: Ints) -> _Rewards:
    """A reward for each distinct prompt: the mean of its groups, or in training that of its latest."""
    scored = np.flatnonzero((results.groups.scored > 0) & (keys != 0))
    latest_first = scored[np.argsort(-results.groups.first[scored])]
    distinct, latest, index = np.unique(keys[latest_first], return_index=True, return_inverse=True)
    rewards = results.groups.reward[latest_first]
    by_prompt = means(index, rewards, len(distinct)) if results.same_weights else rewards[latest]
    return _Rewards(distinct, latest_first[latest], by_prompt)


def _is_text(kind: pa.DataType) -> bool:
    """Whether a column holds text, at any depth."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or any(map(_is_text, inner))


def _distinct(keys: list[Ints]) -> int:
    return sum(int(np.count_nonzero(np.unique(key))) for key in keys)


def _shared(keys: list[Ints]) -> int:
    return len(np.intersect1d(keys[0], keys[1]))
