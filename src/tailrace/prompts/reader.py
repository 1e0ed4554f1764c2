"""`read_prompts` and the lazy `Prompts` that it returns."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from tailrace.errors import InputError
from tailrace.prompts.encoding import checked, encode
from tailrace.prompts.tables import Table, read_table

PROMPT_COLUMNS = ("prompt_ids", "prompt", "messages", "question", "problem", "input")


@dataclass(frozen=True, eq=False, repr=False)
class Prompts(Sequence[dict[str, Any]]):
    """A prompt file's rows. Each is a dict of its columns and, given a tokenizer, `prompt_ids`."""

    prompt_column: str
    _table: Table
    _rows: range
    _tokenizer: Any
    _chat: bool

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Prompts": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | Prompts":
        if isinstance(index, slice):
            return replace(self, _rows=self._rows[index])
        row = self._rows[index]
        cells = dict.fromkeys(self._table.columns) | self._table.row(row)
        try:
            prompt = checked(cells[self.prompt_column])
            if isinstance(prompt[0], int):
                cells["prompt_ids"] = prompt
            elif self._tokenizer is not None:
                cells["prompt_ids"] = encode(prompt, self._tokenizer, self._chat)
        except InputError as error:
            raise InputError(f"{self._table.place(row)}, column {self.prompt_column!r}: {error}") from None
        return cells

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the file's bytes, the rows chosen and the way that they become tokens."""
        with self._table.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        template = self._tokenizer and encode("One prompt, 2 tokens.", self._tokenizer, self._chat)
        digest.update(repr((self._rows, self.prompt_column, template)).encode())
        return digest.hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Prompts(rows={len(self)}, prompt_column={self.prompt_column!r})"


def read_prompts(
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    prompt_column: str | None = None,
    chat: bool = True,
) -> Prompts:
    """Read a JSONL or Parquet file.

    Text becomes a user's message in the tokenizer's chat template, unless `chat` is false, the tokenizer has
    no template, or the text already begins with a special token.
    """
    table = read_table(Path(path))
    if not table.size:
        raise InputError(f"{path} holds no prompts")
    names = PROMPT_COLUMNS if prompt_column is None else [prompt_column]
    column = next((name for name in names if name in table.columns), None)
    if column is None:
        raise InputError(
            f"{path} has no column named {' or '.join(names)}: "
            f"choose one of {list(table.columns)} with --prompt-column"
        )
    return Prompts(column, table, range(table.size), tokenizer, chat)
