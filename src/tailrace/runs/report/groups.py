"""Which groups a page shows, and their text. Only these groups' text is read."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.runs import layout
from tailrace.runs.report import conversation
from tailrace.runs.report.charts import Ints
from tailrace.runs.report.conversation import Message, Part
from tailrace.runs.report.results import Results
from tailrace.runs.report.samples import Flags, cells
from tailrace.runs.report.text import cut

MAX_GROUPS = 1500
MAX_TEXT = 5_000_000  # characters in all of them
MARKUP = 300  # characters of HTML around each sample
MAX_SAMPLES = 8  # of a group
MAX_CHARACTERS = 2000  # of a message or a response
MAX_MESSAGES = 8  # of a prompt
MAX_FIELDS = 12
PREVIEW = 160  # characters
LONGEST = 4  # groups that are shown for their length alone
# A rollout's columns, which a group does not list among its fields.
PER_TOKEN = {"prompt_ids", "response_ids", "baseline_ids", "logprobs", "response_mask", "versions"}
ROLLOUT_COLUMNS = {
    "id",
    "group",
    "sample",
    "response",
    "finish_reason",
    "response_tokens",
    "reward",
    "segments",
}


class Sample(NamedTuple):
    name: str
    reward: float
    tone: str  # "right", "wrong", "partial" or "none", for its color
    tokens: float
    turns: float
    finish: str | None
    text: str | None
    parts: list[Part]  # of an episode whose text was stored
    fields: dict[str, str]  # its other columns; in a `Group`, only those that differ between siblings


class Group(NamedTuple):
    name: str
    batch: int
    filters: list[str]  # those that it passes
    reward: float
    spread: float  # between its highest reward and its lowest
    tokens: float
    size: int
    prompt: list[Message]
    preview: str
    fields: dict[str, str]
    samples: list[Sample]

    @property
    def characters(self) -> int:
        texts = [*(one.text for one in self.prompt), *self.fields.values()]
        for sample in self.samples:
            texts += [sample.text or "", *(part.text for part in sample.parts), *sample.fields.values()]
        return sum(map(len, texts)) + MARKUP * len(self.samples)


class _Stored(NamedTuple):
    """What a sample's rows hold, already cut to size."""

    group: str
    prompt: list[Message]
    preview: str
    sample: Sample


def filters(results: Results) -> dict[str, Flags]:
    """The groups that pass each of the page's filters."""
    groups, passing = results.groups, dict(results.outcomes if results.has_rewards else {})
    if results.finishes:
        passing["cut short"] = np.logical_or.reduceat(results.cut[groups.order], groups.start)
    if results.has_rewards and (missing := groups.scored < groups.size).any():
        passing["reward missing"] = missing
    return passing


def to_show(results: Results) -> list[Group]:
    """As many groups as fit the page, in the run's order."""
    first = _in_turns(results)[:MAX_GROUPS]
    # A guess of three characters a token spares reading groups that will not fit.
    guess = MARKUP + np.fmin(3 * np.nan_to_num(results.groups.tokens[first]), MAX_CHARACTERS)
    chosen = first[: how_many_fit(guess * results.groups.size[first].clip(max=MAX_SAMPLES))].tolist()
    found = read(results, chosen, MAX_SAMPLES)
    kept = range(how_many_fit(group.characters for group in found))
    return [found[index] for index in sorted(kept, key=lambda index: results.groups.first[chosen[index]])]


def how_many_fit(characters: Iterable[int], room: float = 1.0) -> int:
    """How many of the first items fit into this share of a page."""
    return sum(total <= room * MAX_TEXT for total in itertools.accumulate(characters))


def read(results: Results, groups: Sequence[int], most_samples: int) -> list[Group]:
    """These groups with their text. Each shard is read once."""
    members = [_siblings(results, group, most_samples) for group in groups]
    wanted = sorted({index for some in members for index in some})
    stored: dict[int, _Stored] = {}
    for batch, some in itertools.groupby(wanted, key=lambda index: int(results.samples.batch[index])):
        table = _text_columns(results, batch)
        stored |= {index: _stored(results, table, index) for index in some}
    passing = filters(results)
    return [
        _group(results, group, [stored[index] for index in some], passing)
        for group, some in zip(groups, members, strict=True)
    ]


def column_names(results: Results, batch: int) -> list[str]:
    with layout.open_shard(results.run.path, batch) as file:
        return list(pq.read_schema(file).names)


def _in_turns(results: Results) -> Ints:
    """All groups, in an order of which any start is a fair choice.

    Each filter and each source takes a turn at giving one of its groups, drawn at random. With 9,000 all wrong,
    990 mixed and 10 all right, the filters alone would give 45, 45 and all 10 of the first 100. The last batch and the
    whole run take turns too.
    """
    count = len(results.groups.size)
    shuffled = np.random.default_rng(0).permutation(count)
    last_batch = results.batch_of == results.batch_of.max(initial=0)
    turn = np.full(count, np.inf)

    def take_turns(flags: Flags, every: int) -> None:
        own = shuffled[flags[shuffled]]
        turn[own] = np.minimum(turn[own], every * np.arange(len(own)))

    for flags in (*filters(results).values(), last_batch, np.ones(count, bool)):
        take_turns(flags, 1)
    for source in range(len(results.sources)):  # all sources together weigh as much as one filter
        take_turns(results.source_of == source, len(results.sources))
    turn[np.argsort(-results.groups.longest, kind="stable")[:LONGEST]] = 0
    return np.argsort(turn, kind="stable")


def _siblings(results: Results, group: int, most: int) -> list[int]:
    """A group's samples from the best reward down. Of too many: the longest, one cut short, and an even spread."""
    members = results.groups.members(group)
    members = members[np.argsort(-results.samples.reward[members], kind="stable")]  # NaN sorts last
    scored = results.groups.scored[group]
    notable = [0, max(scored - 1, 0), np.nan_to_num(results.samples.tokens[members]).argmax()]
    notable += [results.cut[members].argmax(), len(members) - 1]
    places = dict.fromkeys([*notable, *np.linspace(0, len(members) - 1, most).round().astype(int)])
    return [int(members[place]) for place in sorted(list(places)[:most])]


def _text_columns(results: Results, batch: int) -> pa.Table:
    """A shard without its columns of tokens, except for ids whose text it lacks."""
    names = column_names(results, batch)
    wanted = [name for name in names if name not in PER_TOKEN]
    if "segments" not in names:
        wanted += ["prompt_ids"] * (not conversation.prompt_column(names))
        wanted += ["response_ids"] * ("response" not in names)
    return results.run.shard(batch, wanted)


def _stored(results: Results, table: pa.Table, index: int) -> _Stored:
    samples = results.samples
    rows = table.slice(samples.row[index], samples.rows[index])
    by_row = {name: cells(rows, name) for name in rows.column_names}
    # An episode's answer is in its last row.
    row = {name: column[-1] for name, column in by_row.items() if column[-1] is not None}
    chains = [cell for cell in by_row.get("segments", []) if conversation.is_segments(cell)]
    parts = conversation.parts(chains) if len(chains) == len(rows) else []

    column = conversation.prompt_column(row)
    prompt = conversation.messages(row[column]) if column else []
    # An episode's input ends with the question, after a system message that all have in common.
    preview = conversation.question(prompt)[:PREVIEW] or (chains[0][0]["text"][-PREVIEW:] if parts else "")
    if len(prompt) > MAX_MESSAGES + 1:
        gap = Message("", f"[… {len(prompt) - MAX_MESSAGES:,} messages left out …]")
        prompt[MAX_MESSAGES // 2 : -MAX_MESSAGES // 2] = [gap]
    prompt = [Message(cut(one.role, 20), cut(one.text, MAX_CHARACTERS)) for one in prompt]
    if not prompt and "prompt_ids" in row:
        prompt = [Message("token ids", cut(by_row["prompt_ids"][0], 300))]

    text = f"Token ids: {cut(row['response_ids'], 300)}" if "response_ids" in row else None
    hidden = {*ROLLOUT_COLUMNS, *PER_TOKEN, column, *(("chain", "turns") if results.has_agent else ())}
    others = [name for name in row if name not in hidden][:MAX_FIELDS]
    reward, finish = samples.reward[index], samples.finish[index]
    sample = Sample(
        name=cut(row.get("sample", ""), 40),
        reward=reward,
        tone=_tone(results, reward),
        tokens=samples.tokens[index],
        turns=samples.turns[index],
        finish=results.finishes[finish] if finish >= 0 else None,
        text=None if parts else cut(row["response"], MAX_CHARACTERS) if "response" in row else text,
        parts=parts,
        fields={
            name: f"{row[name]:.4g}" if type(row[name]) is float else cut(row[name], 600) for name in others
        },
    )
    return _Stored(cut(row.get("group", row.get("id")), 40), prompt, preview, sample)


def _tone(results: Results, reward: float) -> str:
    if math.isnan(reward):
        return "none"
    return "right" if reward >= results.right else "wrong" if reward <= results.wrong else "partial"


def _group(results: Results, group: int, stored: Sequence[_Stored], passing: dict[str, Flags]) -> Group:
    """What all siblings have in common stands once: their fields, and the input of their episodes."""
    first, samples = stored[0], [one.sample for one in stored]
    shared = {
        name: value
        for name, value in first.sample.fields.items()
        if all(one.fields.get(name) == value for one in samples)
    }
    prompt = first.prompt
    if given := first.sample.parts[:1]:
        prompt = [Message("input", given[0].text)]
    samples = [
        one._replace(
            parts=one.parts[1:] if one.parts[:1] == given else one.parts,
            fields={name: cut(value, 60) for name, value in one.fields.items() if name not in shared},
        )
        for one in samples
    ]
    # Without a prompt's text: a long field, which may be the prompt under another name, or else a response.
    long_fields = [value for value in shared.values() if len(value) >= conversation.SHORTEST_PROMPT]
    preview = first.preview or next(iter(long_fields), first.sample.text and f"→ {first.sample.text}") or ""
    groups = results.groups
    return Group(
        name=first.group,
        batch=results.batch_of[group],
        filters=[name for name, flags in passing.items() if flags[group]],
        reward=groups.reward[group],
        spread=float(groups.highest[group]) - float(groups.lowest[group]),
        tokens=groups.tokens[group],
        size=groups.size[group],
        prompt=prompt,
        preview=preview[:PREVIEW],
        fields=shared,
        samples=samples,
    )
