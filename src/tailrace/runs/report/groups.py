"""Which groups a page shows, and their text. Only these groups' text is read."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.runs import layout
from tailrace.runs.report import conversation
from tailrace.runs.report.charts import Ints
from tailrace.runs.report.conversation import Message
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
PER_SAMPLE = {"id", "group", "sample", "response", "finish_reason", "response_tokens", "reward", "segments"}


class Sample:
    """What the page shows of the sample `index`, already cut to size. `shard` has its rows."""

    def __init__(self, results: Results, shard: pa.Table, index: int) -> None:
        samples = results.samples
        rows = shard.slice(samples.row[index], samples.rows[index])
        by_row = {name: cells(rows, name) for name in rows.column_names}
        # An episode's answer is in its last row.
        row = {name: column[-1] for name, column in by_row.items() if column[-1] is not None}
        self.name, self.group = cut(row.get("sample", ""), 40), cut(row.get("group", row.get("id")), 40)
        self.reward, self.tone = samples.reward[index], _tone(results, samples.reward[index])
        self.tokens, self.turns = samples.tokens[index], samples.turns[index]
        self.finish = results.finishes[samples.finish[index]] if samples.finish[index] >= 0 else None

        # An episode whose text was stored has `parts`, and any other sample at most a `text`.
        chains = [cell for cell in by_row.get("segments", []) if conversation.is_segments(cell)]
        self.parts = conversation.parts(chains) if len(chains) == len(rows) else []
        ids = f"Token ids: {cut(row['response_ids'], 300)}" if "response_ids" in row else None
        self.text = None if self.parts else cut(row["response"], MAX_CHARACTERS) if "response" in row else ids

        column = conversation.prompt_column(row)
        prompt = conversation.messages(row[column]) if column else []
        # An episode's input ends with the question, after a system message that all have in common.
        input_end = chains[0][0]["text"][-PREVIEW:] if self.parts else ""
        self.preview = conversation.question(prompt)[:PREVIEW] or input_end
        if len(prompt) > MAX_MESSAGES + 1:
            gap = Message("", f"[… {len(prompt) - MAX_MESSAGES:,} messages left out …]")
            prompt[MAX_MESSAGES // 2 : -MAX_MESSAGES // 2] = [gap]
        self.prompt = [Message(cut(one.role, 20), cut(one.text, MAX_CHARACTERS)) for one in prompt]
        if not prompt and "prompt_ids" in row:
            self.prompt = [Message("token ids", cut(by_row["prompt_ids"][0], 300))]

        hidden = {*PER_SAMPLE, *PER_TOKEN, column, *(("chain", "turns") if results.has_agent else ())}
        others = [(name, cell) for name, cell in row.items() if name not in hidden][:MAX_FIELDS]
        self.fields = {name: f"{one:.4g}" if type(one) is float else cut(one, 600) for name, one in others}


class Group:
    """The group `index`. It takes from its samples what they have in common, so that it stands once."""

    def __init__(self, results: Results, index: int, samples: list[Sample], passed: list[str]) -> None:
        groups, first = results.groups, samples[0]
        self.name, self.batch, self.size = first.group, results.batch_of[index], groups.size[index]
        self.samples, self.filters = samples, passed
        self.reward, self.tokens = groups.reward[index], groups.tokens[index]
        self.spread = float(groups.highest[index]) - float(groups.lowest[index])

        given = first.parts[:1]  # an episode's input
        self.prompt = [Message("input", given[0].text)] if given else first.prompt
        shared = set(first.fields.items()).intersection(*(one.fields.items() for one in samples))
        self.fields = {name: text for name, text in first.fields.items() if (name, text) in shared}
        for one in samples:
            one.parts = one.parts[1:] if one.parts[:1] == given else one.parts
            one.fields = {name: cut(text, 60) for name, text in one.fields.items() if name not in self.fields}
        # Without a prompt's text: a long field, which may be the prompt under another name, or else a response.
        long_fields = (text for text in self.fields.values() if len(text) >= conversation.SHORTEST_PROMPT)
        self.preview = (first.preview or next(long_fields, f"→ {first.text}" if first.text else ""))[:PREVIEW]

    @property
    def characters(self) -> int:
        texts = [*(one.text for one in self.prompt), *self.fields.values()]
        for sample in self.samples:
            texts += [sample.text or "", *(part.text for part in sample.parts), *sample.fields.values()]
        return sum(map(len, texts)) + MARKUP * len(self.samples)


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
    samples: dict[int, Sample] = {}
    for batch, indices in itertools.groupby(wanted, key=lambda index: int(results.samples.batch[index])):
        shard = _text_columns(results, batch)
        samples |= {index: Sample(results, shard, index) for index in indices}
    found, passing = [], filters(results)
    for group, some in zip(groups, members, strict=True):
        passed = [name for name, flags in passing.items() if flags[group]]
        found.append(Group(results, group, [samples[index] for index in some], passed))
    return found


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


def _tone(results: Results, reward: float) -> str:
    """The class of style.css that colors a sample."""
    if math.isnan(reward):
        return "none"
    return "right" if reward >= results.right else "wrong" if reward <= results.wrong else "partial"
