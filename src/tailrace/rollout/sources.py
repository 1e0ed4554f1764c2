"""The kinds of input that a rollout takes, as checked prompts."""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from tailrace._checks import describe
from tailrace._dynamic import Cell, Row
from tailrace._prompt_rows import ChatPrompt, PromptRows
from tailrace.batch import Batch, Ragged
from tailrace.batch.columns import Column
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.chain import Tokenizer, checked_tokens
from tailrace.rollout.core.records import Prompt

_TEXT_COLUMNS = ("messages", "prompt", "question")
_ATOMS = (str, int, float, bytes, type(None))


class Subset(NamedTuple):
    """Only some rows of `prompts`: those that `tailrace rollout` has yet to sample. A row's index is its `group`."""

    prompts: Any
    rows: Sequence[int]
    # With 2 and n=4, each group has only samples 2 and 3, with their usual ids and seeds.
    first_sample: int = 0


class Source:
    """A `Batch` with `prompt_ids`, or a sequence of token lists or of dicts with `prompt_ids`."""

    def __init__(self, prompts: Any, *, context: int | None, vocabulary: int | None) -> None:
        self.context, self.vocabulary = context, vocabulary
        self._batch = prompts if isinstance(prompts, Batch) else None
        if self._batch is not None:
            if "prompt_ids" not in self._batch.columns:
                raise InputError(
                    f"a batch of prompts needs `prompt_ids`; this has {list(self._batch.columns)}"
                )
            prompts = self._batch["prompt_ids"]
        if (
            isinstance(prompts, str | bytes | Mapping)
            or hasattr(prompts, "iloc")
            or not (hasattr(prompts, "__getitem__") and hasattr(prompts, "__len__"))
        ):
            raise InputError(
                "prompts must come from read_prompts, or be a Batch with `prompt_ids` or lists of token ids, "
                f"not a {type(prompts).__name__}"
            )
        self._rows = prompts.copy() if type(prompts) is list else prompts  # the caller may go on editing it
        self._size = len(self._rows)
        self._table = prompts if isinstance(prompts, PromptRows) else None  # what `read_prompts` gives

    def __len__(self) -> int:
        return self._size

    def check_size(self) -> None:
        if (size := len(self._rows)) != self._size:
            raise RolloutError(
                f"the prompts changed while they were in use: there were {self._size}, now {size}"
            )

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the prompts' tokens do. A lazy sequence has one of its own, which spares reading it all."""
        if own := getattr(self._rows, "fingerprint", None):
            return str(own)
        digest = hashlib.blake2b(digest_size=16)
        for cells in self._rows:
            tokens: Cell = cells.get("prompt_ids") if isinstance(cells, Mapping) else cells
            tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
            digest.update(json.dumps(tokens, default=int).encode())
        return digest.hexdigest()

    @cached_property
    def cells_fingerprint(self) -> str:
        """Changes when the prompts' other columns do, unless `fingerprint` covers them."""
        rows: Any = () if getattr(self._rows, "fingerprint", None) else self._rows
        if self._batch is not None:
            rows = ({name: column} for name, column in sorted(self._batch.items(), key=lambda item: item[0]))
        digest = hashlib.blake2b(digest_size=16)
        for cells in rows:
            if isinstance(cells, Mapping):
                digest.update(ascii(_plain({**cells, "prompt_ids": None})).encode())
        return digest.hexdigest()

    def prompt(self, row: int) -> Prompt:
        cells = self._rows[row] if self._table is None else self._table.__tailrace_row__(row, self.context)
        if self._table is not None and cells.get("prompt_ids", ()) is None:
            return Prompt(row, None, (), skipped=True)
        if not isinstance(cells, Mapping):
            cells = {"prompt_ids": cells}
        if "prompt_ids" not in cells:
            raise InputError(f"prompt {row} has no `prompt_ids`: give read_prompts a tokenizer")
        tokens = checked_tokens(f"prompt {row}", cells["prompt_ids"], self.vocabulary)
        if self.context is not None and len(tokens) >= self.context:
            raise InputError(
                f"prompt {row} has {len(tokens)} tokens, which leaves no room in a context of {self.context}"
            )
        others = {name: cell for name, cell in cells.items() if name != "prompt_ids"}
        return Prompt(row, hash(tokens), tokens, others)

    def columns(self, prompts: Sequence[Prompt]) -> Row:
        """The other columns of these prompts, with None where a prompt lacks one. Each row has its own copy."""
        if self._batch is None:
            names = dict.fromkeys(name for prompt in prompts for name in prompt.cells)
            return {name: [_copy(prompt.cells.get(name)) for prompt in prompts] for name in names}
        rows = [prompt.row for prompt in prompts]
        return {name: pick(self._batch[name], rows) for name in self._batch.columns if name != "prompt_ids"}

    def row(self, prompt: Prompt) -> Row:
        """A copy of a prompt's columns, for an agent, a curriculum or a `sampling` function."""
        cells = {name: column[0] for name, column in self.columns([prompt]).items()}
        return {"prompt_ids": list(prompt.tokens), **cells}

    def chat(self, prompt: Prompt) -> ChatPrompt | None:
        """What the chat template was given for a prompt, if it came from `read_prompts` as text or messages."""
        return None if self._table is None else self._table.__tailrace_chat__(prompt.row)

    def messages(self, prompt: Prompt, tokenizer: Tokenizer | None) -> list[Row]:
        """A prompt as chat messages, from its text, or else from its tokens if none of them is special."""
        if chat := self.chat(prompt):
            return chat.messages
        row = self.row(prompt)
        given = next((row[name] for name in _TEXT_COLUMNS if row.get(name)), None)
        if isinstance(given, Sequence) and all(isinstance(one, Mapping) for one in given):
            return list(map(dict, given))
        if not isinstance(given, str) and tokenizer is not None:
            texts = {tokenizer.decode(row["prompt_ids"], skip_special_tokens=skip) for skip in (True, False)}
            given = texts.pop() if len(texts) == 1 else None
        if not isinstance(given, str):
            raise InputError(
                f"prompt {prompt.row} has only tokens, which `episode.prompt_ids` gives: for `episode.messages`, "
                f"it needs text or messages in a column named {' or '.join(_TEXT_COLUMNS)}"
            )
        return [{"role": "user", "content": given}]


def read_or_fault(read: Callable[[int], Prompt], index: int) -> Prompt:
    """A prompt, or one that says why it could not be read, so that a bad row fails only its own group."""
    try:
        return read(index)
    except Exception as error:
        return Prompt(-1, None, (), fault=describe(error))


def pick(column: Column, rows: list[int]) -> Column:
    """Rows of any kind of column. They may repeat."""
    if isinstance(column, Ragged):
        return column.take(rows)
    return [_copy(column[row]) for row in rows] if isinstance(column, Sequence) else column[rows]


def _copy(cell: object) -> object:
    if isinstance(cell, _ATOMS):
        return cell
    try:
        return copy.deepcopy(cell)
    except Exception:  # a lock or a connection in it cannot be copied, and stays shared
        if type(cell) is dict:
            return {key: _copy(value) for key, value in cell.items()}
        return list(map(_copy, cell)) if type(cell) is list else cell


def _plain(cell: Cell) -> object:
    """A cell in a form whose text is the same in every process. Of an opaque object, only its type counts."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if dataclasses.is_dataclass(cell):
        cell = {field.name: getattr(cell, field.name, None) for field in dataclasses.fields(cell)}
    if isinstance(cell, _ATOMS):
        return cell
    if isinstance(cell, Mapping | set | frozenset):
        return sorted(ascii(_plain(one)) for one in (cell.items() if isinstance(cell, Mapping) else cell))
    if isinstance(cell, Sequence):
        return list(map(_plain, cell))
    return str(cell) if isinstance(cell, Number | date | PurePath | UUID) else type(cell).__name__
