"""The shards' numbers, as arrays with a value for each sample or each group. NaN stands for what is unknown.

A folder holds whatever batches its user added, so any column may be absent, or of an unexpected type.
"""

import base64
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.runs.reader import RunReader, cells_of
from tailrace.runs.report.charts import HUGE, Floats, Ints, means
from tailrace.runs.report.text import cut

Flags = NDArray[np.bool_]

MAX_NAMES = 200  # of sources or finish reasons, since a data set's own `source` may be a URL for each prompt
SOURCE_COLUMNS = ("source", "data_source")  # a mixture's, and verl's
_COLUMNS = ("group", "sample", "chain", "turns", "reward", "finish_reason", "versions", "response_tokens")


class Samples(NamedTuple):
    """An episode is one sample, whose chains are neighbouring rows of a shard."""

    batch: Ints
    row: Ints  # its first
    rows: Ints
    group: Ints
    sample: Floats
    reward: Floats
    tokens: Floats  # that the model wrote
    turns: Floats  # known only where an agent ran
    finish: Ints  # codes of `Names`
    source: Ints


class Groups:
    """A run that grew has one group's samples in several batches, and they count as one group.

    But rollouts number their groups alike. If some (group, sample) occurs twice, the folder holds the batches of
    several, and equal numbers in different batches are different groups.
    """

    def __init__(self, samples: Samples) -> None:
        order = np.lexsort((samples.sample, samples.group))
        same = np.diff(samples.group[order]) == 0
        if (same & ~(np.diff(samples.sample[order]) > 0)).any():
            order = np.lexsort((samples.sample, samples.group, samples.batch))
            same = (np.diff(samples.group[order]) == 0) & (np.diff(samples.batch[order]) == 0)
        self.order: Ints = order  # the samples' indices, group after group
        self.start = start = np.flatnonzero(np.append(True, ~same)[: len(order)])  # in `order`
        self.size = np.diff(start, append=len(order))
        self.first: Ints = order[start]  # the index of each group's first sample

        group = np.arange(len(start)).repeat(self.size)
        reward, tokens = samples.reward[order], samples.tokens[order]
        self.scored = np.add.reduceat(~np.isnan(reward), start, dtype=np.int64)  # its samples with a reward
        self.reward, self.tokens = means(group, reward, len(start)), means(group, tokens, len(start))
        self.lowest, self.highest = np.fmin.reduceat(reward, start), np.fmax.reduceat(reward, start)
        self.longest = np.fmax.reduceat(tokens, start)

    def members(self, group: int) -> Ints:
        return self.order[self.start[group] :][: self.size[group]]


class Names:
    """Codes for the few distinct texts of a column. A cell that is absent has -1."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}

    def encode(self, table: pa.Table, name: str) -> Ints:
        values, index = _distinct(table, name)
        return np.array([self._code(value) for value in values], np.int16)[index]

    def matches(self, codes: Ints, name: str) -> Flags:
        return np.asarray(codes == self.codes.get(name, len(self.codes)))

    def _code(self, value: object) -> int:
        if value is None:
            return -1
        name = cut(value)
        if name not in self.codes and len(self.codes) >= MAX_NAMES:
            name = "(others)"
        return self.codes.setdefault(name, len(self.codes))


class SampleReader:
    """Reads a run's shards one at a time, and keeps what they have in common."""

    def __init__(self, run: RunReader) -> None:
        self._run = run
        self.finishes, self.sources = Names(), Names()
        self.versions: set[int] = set()  # of the weights: the oldest and the newest of each shard

    def read(self, batch: int, rows: int) -> Samples:
        table = pa.table({"row": np.arange(rows)})
        if rows:
            table = self._run.shard(batch, [*_COLUMNS, *SOURCE_COLUMNS])
        if not table.num_columns:  # and so has lost its number of rows
            table = self._run.shard(batch, ["id"])
        group, sample = _group_numbers(table, batch), _numbers(table, "sample")
        has_agent = all(_has(table, name, pa.types.is_integer) for name in ("chain", "turns"))
        chain, turns = (_numbers(table, name if has_agent else "") for name in ("chain", "turns"))
        # A row continues the episode of the row before. `~(... > 0)` also holds where `sample` is unknown.
        continues = (chain > 0) & (group == np.roll(group, 1)) & ~(abs(sample - np.roll(sample, 1)) > 0)
        first = np.flatnonzero(~continues | (np.arange(rows) == 0))
        last = np.append(first, rows)[1:] - 1
        source = next((name for name in SOURCE_COLUMNS if name in table.column_names), "")
        reward = _numbers(table, "reward")[last]
        return Samples(
            batch=np.full(len(first), batch, np.int32),
            row=first.astype(np.int32),
            rows=(last + 1 - first).astype(np.int32),
            group=group[first],
            sample=sample[first],
            reward=np.where(abs(reward) < HUGE, reward, np.nan),
            tokens=np.add.reduceat(self._tokens(table, batch, has_agent), first),
            turns=np.add.reduceat(turns, first),
            finish=self.finishes.encode(table, "finish_reason")[last],
            source=self.sources.encode(table, source)[first],
        )

    def _tokens(self, table: pa.Table, batch: int, has_agent: bool) -> Floats:
        """How many tokens the model wrote in each row. A column with a value for each token is slow to read."""
        counts = _numbers(table, "response_tokens")  # a simulation has no more than these
        tokens = np.where(counts >= 0, counts, np.nan)
        if _has(table, "versions", is_list_of_numbers):
            # Before the mask, since a trainer may have masked what the model did write.
            versions = table["versions"].combine_chunks()
            values = versions.flatten().to_numpy(zero_copy_only=False)
            written = values >= 0
            is_all = written.all()  # as without an agent
            if len(values := values if is_all else values[written]):
                self.versions |= {values.min(), values.max()}
            tokens = _lengths(versions) if is_all else _sums(versions, written)
        for name in ("response_mask", "response_ids") if has_agent else ("response_ids",):
            if np.isnan(tokens).any() and _has(more := self._run.shard(batch, [name]), name, _is_list):
                is_mask = name == "response_mask"
                found = _numbers(more, name) if is_mask else _lengths(more[name].combine_chunks())
                tokens = np.where(np.isnan(tokens), found, tokens)
        return tokens


def cells(table: pa.Table, name: str) -> list[object]:
    """A column's values, with the text restored that a shard stores as base64 for its lone surrogates."""

    def restored(cell: object) -> object:
        match cell:
            case {"$str": str(data)}:
                return base64.b64decode(data).decode(errors="surrogatepass")
            case dict():
                return {key: restored(value) for key, value in cell.items()}
            case list():
                return [restored(item) for item in cell]
        return cell

    values = cells_of(table, name)
    return list(map(restored, values)) if pa.types.is_string(table[name].type) else values


def _has(table: pa.Table, name: str, is_type: Callable[[pa.DataType], bool]) -> bool:
    return name in table.column_names and is_type(table[name].type)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_list_of_numbers(kind: pa.DataType) -> bool:
    return _is_list(kind) and _is_number(kind.value_type)


def _numbers(table: pa.Table, name: str) -> Floats:
    """A number for each row. A list is summed, as rewards for each token are."""
    if _has(table, name, _is_number):
        return np.asarray(table[name].to_numpy(), float)
    if _has(table, name, is_list_of_numbers):
        lists = table[name].combine_chunks()
        return _sums(lists, np.asarray(lists.flatten().to_numpy(zero_copy_only=False), float))
    values, index = _distinct(table, name)  # JSON, if the column's type varied
    return np.array([one if isinstance(one, int | float) else np.nan for one in values], float)[index]


def _lengths(lists: pa.Array) -> Floats:
    return np.array(lists.value_lengths().to_numpy(zero_copy_only=False), float)


def _sums(lists: pa.Array, values: Floats | Flags) -> Floats:
    """The sum of each list, given a value for each of their items."""
    sums = _lengths(lists)  # which is already right for a list that is empty or null
    lengths = sums[sums > 0].astype(int)
    sums[sums > 0] = np.add.reduceat(values, lengths.cumsum() - lengths, dtype=float)
    return sums


def _distinct(table: pa.Table, name: str) -> tuple[list[object], Ints]:
    """A column's distinct cells, and each row's index among them. Lists and dicts count as absent."""
    if not _has(table, name, lambda kind: not (pa.types.is_nested(kind) or pa.types.is_null(kind))):
        return [None], np.zeros(len(table), np.int64)
    index = table[name].combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    firsts = np.unique(index, return_index=True)[1]
    return cells(table.select([name]).take(firsts), name), index


def _group_numbers(table: pa.Table, batch: int) -> Ints:
    """A number for each row's group. A row without one gets a negative number that no other row of the run has."""
    values, index = _distinct(table, "group")
    numbers = [one if type(one) is int and 0 <= one < 2**63 else abs(hash(repr(one))) for one in values]
    absent = np.array([one is None for one in values])[index]
    return np.where(absent, -1 - (batch << 32) - np.arange(len(table)), np.array(numbers, np.int64)[index])
