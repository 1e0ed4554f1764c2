"""Which groups of two runs have the same prompt.

A prompt is known by its text without the system's messages, so order, tokenizer and system prompt may differ.
Where a run has no text, token ids stand in. Each text is held as a 64-bit hash.
"""

import numpy as np
import pyarrow as pa

from tailrace.runs.report import conversation, groups
from tailrace.runs.report.charts import Floats, Ints, means
from tailrace.runs.report.results import Results
from tailrace.runs.report.samples import cells, is_list_of_numbers


class Prompts:
    """The hashes of a run's columns of text, by group. Each column is read when it is first needed."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._hashes: dict[str, Ints | None] = {}
        batch = int(results.batch_of[0])
        rollouts = groups.PER_SAMPLE | groups.PER_TOKEN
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


class Matches:
    """A value for each prompt that both runs have scored: its latest group in each, and its reward."""

    def __init__(self, first: Prompts, second: Prompts) -> None:
        keys = _text_keys(first, second)
        self.by_text = bool(keys)  # else by token ids
        keys = keys or [ids for run in (first, second) if (ids := run.hashes("prompt_ids")) is not None]
        first_keys, first_groups, first_rewards = _rewards(first.results, keys[0])
        second_keys, second_groups, second_rewards = _rewards(second.results, keys[1])
        self.first_prompts, self.second_prompts = len(first_keys), len(second_keys)  # that each has scored
        _, here, there = np.intersect1d(first_keys, second_keys, assume_unique=True, return_indices=True)
        order = np.argsort(first_groups[here])  # since hashes differ from one process to the next
        here, there = here[order], there[order]
        self.first_group, self.second_group = first_groups[here], second_groups[there]
        self.first_reward, self.second_reward = first_rewards[here], second_rewards[there]


def _text_keys(first: Prompts, second: Prompts) -> list[Ints]:
    """For each run, a hash of each group's text. Empty unless both runs have text.

    The main text may be only a part of the prompt: "Which is true?" beside a column of `choices`.
    So another column joins the key if it tells some groups apart and keeps at least half of the matches. That
    takes `choices`, and leaves an `id` that follows each file's order.
    """
    runs = (first, second)
    keys = [found for run in runs if run.main and (found := run.hashes(run.main)) is not None]
    if len(keys) < 2:
        return []
    for name in [name for name in first.columns if name in second.columns]:
        if all(_distinct([key]) == len(key) for key in keys):
            break
        more = zip(keys, (run.hashes(name) for run in runs), strict=True)
        finer: list[Ints] = [key * 1_000_003 + one for key, one in more if one is not None]
        if len(finer) == 2 and _distinct(finer) > _distinct(keys) and 2 * _shared(finer) >= _shared(keys):
            keys = finer
    return keys


def _rewards(results: Results, keys: Ints) -> tuple[Ints, Ints, Floats]:
    """Each distinct prompt's key, latest group and reward: the mean of its groups, or in training the latest's."""
    scored = np.flatnonzero((results.groups.scored > 0) & (keys != 0))
    latest_first = scored[np.argsort(-results.groups.first[scored])]
    distinct, latest, index = np.unique(keys[latest_first], return_index=True, return_inverse=True)
    rewards = results.groups.reward[latest_first]
    by_prompt = means(index, rewards, len(distinct)) if results.same_weights else rewards[latest]
    return distinct, latest_first[latest], by_prompt


def _is_text(kind: pa.DataType) -> bool:
    """Whether a column holds text, at any depth."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or any(map(_is_text, inner))


def _distinct(keys: list[Ints]) -> int:
    return sum(int(np.count_nonzero(np.unique(key))) for key in keys)


def _shared(keys: list[Ints]) -> int:
    return len(np.intersect1d(keys[0], keys[1]))
