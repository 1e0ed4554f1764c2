"""What the shards say of a whole run: its lengths, and a few groups to read."""

import heapq
import itertools
import json
from collections import Counter
from typing import Any, NamedTuple

from tailrace.prompts.reader import PROMPT_COLUMNS
from tailrace.prompts.text import column_key
from tailrace.runs.journal import Entry
from tailrace.runs.reader import RunReader
from tailrace.runs.report.text import cut

CHOSEN = 4  # groups of each kind: the longest, the first and the last
MAX_SAMPLES = 8  # of a group
MAX_CHARACTERS = 2000  # of a prompt or a response
MAX_FIELDS = 12
_NOT_FIELDS = {"id", "group", "sample", "response", "finish_reason", "response_tokens"}
_PER_TOKEN = {"prompt_ids", "response_ids", "baseline_ids", "logprobs", "response_mask", "versions"}


class _Place(NamedTuple):
    batch: int
    start: int
    stop: int


class Sample(NamedTuple):
    name: Any
    tokens: int | None
    finish_reason: Any
    text: str | None
    fields: dict[str, Any]  # those that differ between siblings


class Group(NamedTuple):
    name: Any
    batch: int
    why: str
    prompt: str | None
    fields: dict[str, Any]
    size: int
    longest: int
    samples: list[Sample]


class Samples:
    def __init__(self, run: RunReader) -> None:
        self._run = run
        self.count = self.groups = 0
        self.lengths: Counter[int] = Counter()
        self.cut_lengths: Counter[int] = Counter()  # of those that ran out of budget
        self.finish_reasons: Counter[str] = Counter()
        self._longest: list[tuple[int, _Place]] = []
        self._first: list[_Place] = []
        self._last: list[_Place] = []

    def add(self, entry: Entry) -> int:
        """Take in a batch, and return the number of its groups."""
        if not entry.rows:
            return 0
        table = self._run.shard(entry.number, ["group", "response_ids", "response_tokens", "finish_reason"])
        lengths, reasons = _lengths(table, entry.rows), _cells(table, "finish_reason", entry.rows)
        self.lengths.update(length for length in lengths if length is not None)
        pairs = zip(lengths, reasons, strict=True)
        self.cut_lengths.update(length for length, reason in pairs if length and reason == "length")
        self.finish_reasons.update(str(reason) for reason in reasons if reason is not None)
        keys = [(row,) if key is None else key for row, key in enumerate(_cells(table, "group", entry.rows))]
        stops = itertools.accumulate((len(list(rows)) for _, rows in itertools.groupby(keys)), initial=0)
        places = [_Place(entry.number, start, stop) for start, stop in itertools.pairwise(stops)]
        sized = [(max(one or 0 for one in lengths[place.start : place.stop]), place) for place in places]
        self._longest = heapq.nlargest(CHOSEN, self._longest + sized, key=lambda pair: pair[0])
        self._first = (self._first + places)[:CHOSEN]
        self._last = (self._last + places)[-CHOSEN:]
        self.count += entry.rows
        self.groups += len(places)
        return len(places)

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.lengths.items())

    def to_read(self) -> list[Group]:
        chosen = {place: "longest" for length, place in self._longest if length}
        for why, places in (("first", self._first), ("last", self._last)):
            chosen |= {place: why for place in places if place not in chosen}
        groups = []
        for number, some in itertools.groupby(chosen, key=lambda place: place.batch):
            table = self._run.shard(number)
            groups += [_group(table[one.start : one.stop], number, chosen[one]) for one in some]
        return groups


def _group(table: Any, batch: int, why: str) -> Group:
    size, lengths = len(table), _lengths(table, len(table))
    longest = max(range(size), key=lambda row: lengths[row] or 0)
    rows = sorted([longest, *[row for row in range(size) if row != longest][: MAX_SAMPLES - 1]])
    table = table.take(rows)
    columns = {name: _cells(table, name, len(rows)) for name in table.column_names if name not in _PER_TOKEN}
    columns = {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}
    prompt_column = next(
        (name for key in PROMPT_COLUMNS for name in columns if column_key(name) == key), None
    )
    prompt = _prompt(columns.pop(prompt_column)[0]) if prompt_column else _ids(table, "prompt_ids", 0)
    names = [name for name in columns if name not in _NOT_FIELDS][:MAX_FIELDS]
    fields = {name: [cut(cell) for cell in columns[name]] for name in names}
    own = [name for name in names if name in ("engine", "reward") or len(set(fields[name])) > 1]

    def cell(name: str, row: int, default: Any = None) -> Any:
        return columns[name][row] if name in columns else default

    samples = [
        Sample(
            cell("sample", index, row),
            lengths[row],
            cell("finish_reason", index),
            cut(cell("response", index), MAX_CHARACTERS)
            if "response" in columns
            else _ids(table, "response_ids", index),
            {name: _short(columns[name][index]) for name in own},
        )
        for index, row in enumerate(rows)
    ]
    shared = {name: fields[name][0] for name in names if name not in own}
    return Group(
        cell("group", 0, cell("id", 0)), batch, why, prompt, shared, size, lengths[longest] or 0, samples
    )


def _cells(table: Any, name: str, rows: int) -> list[Any]:
    if name not in table.column_names:
        return [None] * rows
    described = json.loads(table.schema.metadata[b"tailrace"])["columns"]
    cells: list[Any] = table[name].to_pylist()
    return [json.loads(cell) for cell in cells] if {"name": name, "kind": "json"} in described else cells


def _lengths(table: Any, rows: int) -> list[int | None]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if "response_ids" in table.column_names and isinstance(
        table["response_ids"].type, pa.ListType | pa.LargeListType
    ):
        return list(pc.list_value_length(table["response_ids"]).to_pylist())
    counts = _cells(table, "response_tokens", rows)
    return [count if type(count) is int and count >= 0 else None for count in counts]


def _prompt(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(one, dict) and "content" in one for one in cell):
        cell = "\n\n".join(f"{one.get('role')}: {cut(one['content'], MAX_CHARACTERS)}" for one in cell)
    return cut(cell, MAX_CHARACTERS)


def _ids(table: Any, name: str, row: int) -> str | None:
    ids = table[name][row].as_py() if name in table.column_names else None
    return None if ids is None else f"Token ids: {cut(ids, 300)}"


def _short(cell: Any) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else cut(cell, 60)
