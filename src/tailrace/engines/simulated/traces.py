"""Response lengths, recorded or made up, and the groups that a simulation draws from them."""

import itertools
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tailrace.engines.simulated.counts import count_reader
from tailrace.engines.simulated.episodes import RecordedEpisode, RecordedTurn
from tailrace.engines.simulated.simulation import Draw
from tailrace.errors import InputError
from tailrace.prompts.text import column_key, delimited, lines, opened
from tailrace.runs import RunReader

_NO_WAIT = ("", "nan", "na", "n/a", "null", "none")  # as after a last turn
PROMPT_TOKENS = 200  # where a trace does not say
MAX_SEQUENCES, MAX_TOKENS = 256, 350_000  # what an H100 holds beside 8B parameters


@dataclass(frozen=True)
class Trace:
    prompt_tokens: Sequence[int]
    lengths: Sequence[Sequence[int]]  # of each prompt's responses
    episodes: Sequence[Sequence[RecordedEpisode]] = ()  # of each prompt, where the responses are turns

    @staticmethod
    def of(samples: Iterable[tuple[Hashable, int, int]]) -> "Trace":
        """From a (prompt, its tokens, the response's tokens) for each sample."""
        sizes: dict[Hashable, int] = {}
        lengths: dict[Hashable, list[int]] = {}
        for prompt, size, length in samples:
            sizes[prompt] = size
            lengths.setdefault(prompt, []).append(max(length, 1))  # even an empty answer has its end token
        return Trace(list(sizes.values()), list(lengths.values()))

    @staticmethod
    def synthetic() -> "Trace":
        """Lognormal, with a median of 1,500 tokens. The prompt explains 80% of the variance of the log."""
        random = np.random.default_rng(0)
        logs = random.normal(np.log(1500), 0.9, (2048, 1)) + random.normal(0, 0.45, (2048, 32))
        return Trace(random.integers(100, 300, 2048).tolist(), np.ceil(np.exp(logs)).astype(int).tolist())

    def length(self, prompt: Sequence[int], seed: int) -> int:
        """A response's length for any prompt: its tokens choose one of the trace's prompts."""
        lengths = self.lengths[hash(tuple(map(int, prompt))) % len(self.lengths)]
        return lengths[seed % len(lengths)]

    def draw(
        self,
        *,
        groups: int,
        n: int,
        steps: int,
        seed: int,
        shuffle: bool = True,
        remember: bool = False,
        keep_rate: float = 1.0,
    ) -> list[Draw]:
        """Groups for `steps` batches. A prompt repeats no response until it has used them all.

        Without `remember`, each counts as a prompt never seen before, since a repeat would flatter a predictor.
        """
        random = np.random.default_rng(seed)
        responses = [
            itertools.cycle(random.permutation(len(samples)).tolist() if shuffle else range(len(samples)))
            for samples in self.episodes or self.lengths
        ]
        rounds = (random.permutation(len(responses))[:groups].tolist() for _ in itertools.count())
        order = itertools.chain.from_iterable(rounds) if shuffle else itertools.cycle(range(len(responses)))
        draws: list[Draw] = []
        missing = spare = groups * steps
        for prompt in order:
            if not missing and (keep_rate == 1 or not (spare := spare - 1)):
                break
            # Past the last batch come only filtered groups, for those that the scheduler starts as spares.
            kept = missing > 0 and random.random() < keep_rate
            missing -= kept
            picks = list(itertools.islice(responses[prompt], n))
            episodes = [self.episodes[prompt][pick] for pick in picks] if self.episodes else []
            lengths = [sum(turn.length for turn in episode) for episode in episodes]
            lengths = lengths or [self.lengths[prompt][pick] for pick in picks]
            key = prompt if remember else -1 - len(draws)
            draws.append(Draw(key, self.prompt_tokens[prompt], lengths, kept, episodes))
        return draws


def read_trace(path: str | os.PathLike[str] | None) -> Trace:
    """A delimited file with a row for each response or turn, a run folder, or with None the synthetic workload."""
    if path is None:
        return Trace.synthetic()
    path = Path(path)
    try:
        trace = Trace.of(_run_samples(path)) if path.is_dir() else _file_trace(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    if not trace.lengths:
        raise InputError(f"{path} holds no responses")
    return trace


def _file_trace(path: Path) -> Trace:
    with opened(path) as file:
        rows = iter(list(delimited(path, _without_numpy_comment(lines(path, file)), ["response_tokens"])))
    header = [column_key(name) for name in next(rows)[1]]
    _check_columns(path, header, prompt_id=1, response_tokens=1, prompt_tokens=0)
    found = []
    for line, row in rows:
        cells = dict(zip(header, map(str.strip, row), strict=False))
        if any(map(str.strip, row[len(header) :])):
            raise InputError(f"{path}, line {line}: {len(row)} cells under a header of {len(header)}")
        if not cells.get("prompt_id"):
            raise InputError(f"{path}, line {line}: prompt_id is empty")
        if any(column_key(cell).rstrip(":") in ("total", "sum") for cell in (row[0], cells["prompt_id"])):
            raise InputError(f"{path}, line {line}: this row is a total, not a response; remove it")
        if cells.get("prompt_tokens", "").casefold() == "nan":
            del cells["prompt_tokens"]
        found.append((f"{path}, line {line}", defaultdict(str, cells)))
    names = "prompt_tokens", "response_tokens"
    count = count_reader({name: [cells[name] for _, cells in found] for name in names})
    samples = []
    for place, cells in found:
        given = cells["prompt_tokens"]
        size = count("prompt_tokens", given, place) if given else PROMPT_TOKENS
        samples.append((cells["prompt_id"], size, count("response_tokens", cells["response_tokens"], place)))
    trace = Trace.of(samples)
    # A file of single responses may have a `turn` column too, with one value throughout.
    if len({cells["turn"] for _, cells in found}) < 2 or not {"sample", "wait_seconds"} & set(header):
        return trace
    _check_columns(path, header, sample=1, turn=1, prompt_tokens=1, wait_seconds=0)
    episodes = _episodes(found, samples)
    sizes = [min(episode[0].given for episode in siblings) for siblings in episodes]
    return replace(trace, prompt_tokens=sizes, episodes=episodes)


def _check_columns(path: Path, header: list[str], **least: int) -> None:
    for name in least:
        if not least[name] <= header.count(name) <= 1:
            raise InputError(f"{path} needs one column named {name}, and has {header.count(name)}")


def _episodes(
    rows: Sequence[tuple[str, Mapping[str, str]]], samples: Sequence[tuple[str, int, int]]
) -> list[list[RecordedEpisode]]:
    """Each prompt's episodes, from rows in any order. Turns count from 0 or from 1."""
    prompts: dict[str, dict[str, dict[int, RecordedTurn]]] = {}
    places = {}
    for (place, cells), (prompt, size, length) in zip(rows, samples, strict=True):
        for name in ("sample", "prompt_tokens"):
            if not cells[name]:
                raise InputError(f"{place}: {name} is empty, and an episode's turn needs it")
        if not (number := _number(cells["turn"])).is_integer():
            raise InputError(f"{place}: turn must be a whole number, not {cells['turn']!r:.40}")
        turn = int(number)
        cell = cells["wait_seconds"]
        if math.isnan(wait := 0.0 if cell.casefold() in _NO_WAIT else _number(cell)):
            raise InputError(f"{place}: wait_seconds must be a number of seconds, not {cell!r:.40}")
        turns = prompts.setdefault(prompt, {}).setdefault(cells["sample"], {})
        if turn in turns:
            raise InputError(f"{place}: this prompt_id and sample already have a turn {turn}")
        turns[turn] = RecordedTurn(size, max(length, 1), wait)
        places[prompt, cells["sample"], turn] = place
    first = min(1, *(turn for *_, turn in places))
    for (prompt, sample, turn), place in places.items():
        if turn > first and (prompt, sample, turn - 1) not in places:
            raise InputError(f"{place}: this prompt_id and sample have a turn {turn}, but no turn {turn - 1}")
    return [[[turns[turn] for turn in sorted(turns)] for turns in one.values()] for one in prompts.values()]


def _number(cell: str) -> float:
    """With a decimal point or comma; NaN unless it is from 0 to a billion."""
    cell = unicodedata.normalize("NFKC", cell)
    if not re.fullmatch(r"\+?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", cell):
        return math.nan
    return number if (number := float(cell.replace(",", "."))) <= 1e9 else math.nan


def _without_numpy_comment(text: Iterator[str]) -> Iterator[str]:
    """`numpy.savetxt` puts "# " before its header, and unless told otherwise a space between cells."""
    first = next(text, "")
    text = itertools.chain([first.removeprefix("#").lstrip(" ")], text)
    header = first.partition("\n")[0].strip()
    if re.fullmatch(r"[#\w ]+", header) and "response_tokens" in header.split():
        return (piece.replace(" ", "\t") for piece in text)
    return text


def _run_samples(path: Path) -> Iterator[tuple[Hashable, int, int]]:
    run = RunReader(path)
    if run.settings.get("simulated"):
        for shard in run.shards(["group", "prompt_tokens", "response_tokens"]):
            yield from zip(*shard.to_pydict().values(), strict=True)
        return
    for shard in run.shards(["prompt_ids", "response_ids"]):
        if shard.num_columns < 2:
            raise InputError(f"the samples in {path} lack prompt_ids or response_ids")
        for prompt, response in zip(shard["prompt_ids"], shard["response_ids"], strict=True):
            yield hash(tuple(prompt.as_py())), len(prompt), len(response)
