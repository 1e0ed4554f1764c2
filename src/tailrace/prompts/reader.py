"""`read_prompts` and the lazy `Prompts` that it returns."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, overload

from tailrace.errors import InputError
from tailrace.prompts.cells import prompt_of, writable
from tailrace.prompts.tables import Objects, Table, read_table
from tailrace.prompts.text import SURROGATE, column_key
from tailrace.prompts.tokenizing import Encoder

PROMPT_COLUMNS = ("prompt_ids", "prompt", "messages", "question", "problem", "input")


@dataclass(frozen=True, eq=False, repr=False)
class Prompts(Sequence[dict[str, Any]]):
    """A prompt file's rows. Each is a dict of its columns and, given a tokenizer, `prompt_ids`."""

    prompt_column: str
    _table: Table
    _rows: range
    _encoder: Encoder
    _skipped: set[int] = field(init=False, default_factory=set)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Prompts": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | Prompts":
        return (
            replace(self, _rows=self._rows[index]) if isinstance(index, slice) else self._within(index, None)
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Leaves out the rows that are skipped, which by index have None for `prompt_ids`."""
        rows = (self._within(index, None) for index in range(len(self)))
        return (cells for cells in rows if cells.get("prompt_ids", ()) is not None)

    @property
    def skipped(self) -> list[int]:
        """The indices of the rows that were too long, among those read so far."""
        return sorted(map(self._rows.index, self._skipped.copy()))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, the rows chosen and the way that they become tokens; not with the path."""
        parts = (
            self._table.digest(self.prompt_column),
            self._rows,
            self.prompt_column,
            self._encoder.describe(),
        )
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Prompts(rows={len(self)}, prompt_column={self.prompt_column!r})"

    def _within(self, index: int, context: int | None) -> dict[str, Any]:
        """A row for engines of this context. A rollout reads through it."""
        row = self._rows[index]
        with self._naming(row):
            cells = writable(dict.fromkeys(self._table.columns) | dict(self._table.row(row)))
            prompt = prompt_of(cells, self.prompt_column)
            if "prompt_ids" in cells and self.prompt_column != "prompt_ids":  # the file's own moves aside
                name = "prompt_ids"
                while name in cells:
                    name = f"prompt_{name}"
                cells[name] = cells.pop("prompt_ids")
            if isinstance(prompt[0], int) or self._encoder.tokenizer is not None:
                cells["prompt_ids"] = tokens = self._encoder.encode(prompt, context)
                (self._skipped.add if tokens is None else self._skipped.discard)(row)
        return dict(cells)

    def _messages(self, index: int) -> list[dict[str, Any]] | None:
        """A row's prompt as chat messages, unless it is token ids. An episode reads through it."""
        prompt = prompt_of(writable(dict(self._table.row(self._rows[index]))), self.prompt_column)
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return None if isinstance(prompt[0], int) else copy.deepcopy(prompt)

    @contextmanager
    def _naming(self, row: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._table.place(row)}, column {self.prompt_column!r}: {error}") from None


def read_prompts(
    source: Any,
    *,
    tokenizer: Any = None,
    prompt_column: str | None = None,
    chat: bool = True,
    max_prompt_tokens: int | None = None,
    too_long: Literal["error", "skip", "cut"] = "error",
    layout: Literal["parquet", "json", "csv", "text"] | None = None,
    encoding: str | None = None,
    system: str | None = None,
    prompt_format: str | None = None,
    template_kwargs: dict[str, Any] | None = None,
    prefill: str | None = None,
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
) -> Prompts:
    """Read a file, a folder, a glob or a list of paths; or a `datasets.Dataset` or a list of dicts.

    Text becomes a user's message in the tokenizer's chat template, unless `chat` is false, the tokenizer has
    no template, or the text already begins with a special token. `too_long` says what becomes of a prompt that
    is over `max_prompt_tokens`, or that fills the engines' context.
    """
    encoder = Encoder(
        tokenizer=tokenizer,
        chat=chat,
        max_prompt_tokens=max_prompt_tokens,
        too_long=too_long,
        system=system,
        template_kwargs=template_kwargs,
        prefill=prefill,
    )
    table, column = open_table(source, prompt_column, layout, encoding, prompt_format, transform)
    return Prompts(column, table, range(table.size), encoder)


def open_table(
    source: Any,
    prompt_column: str | None,
    layout: str | None,
    encoding: str | None,
    prompt_format: str | None = None,
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
) -> tuple[Table, str]:
    """The rows, and the column that holds their prompts."""
    names = PROMPT_COLUMNS if prompt_column is None else [column_key(prompt_column)]
    fields = re.compile(r"\{([\w ]+)\}")
    names = [column_key(name) for name in fields.findall(prompt_format or "")] or names
    table = read_table(source, names, layout, encoding)
    if transform is not None:
        table = Objects([transform(dict(table.row(row))) for row in range(table.size)])
    if prompt_format is not None:

        def formatted(cells: Mapping[str, Any]) -> dict[str, Any]:
            return {
                **cells,
                "prompt": fields.sub(lambda found: str(cells.get(found[1], found[0])), prompt_format),
            }

        return Objects([formatted(table.row(row)) for row in range(table.size)]), "prompt"
    if not table.size:
        raise InputError(f"{table.name} holds no prompts")
    for name in table.columns:
        if not isinstance(name, str) or SURROGATE.search(name):
            raise InputError(f"{table.name}: a column's name must be whole text, not {name!a:.60}")
    if prompt_column is not None and prompt_column in table.columns:
        return table, prompt_column
    keys = {column: column_key(column) for column in table.columns}
    key = next((name for name in names if name in keys.values()), None)
    if key is None:
        raise InputError(
            f"{table.name} has no column named {' or '.join(names)}: "
            f"choose one of {list(table.columns)!r:.400} with --prompt-column"
        )
    # Beside an `instruction`, as in Alpaca's layout, `input` is only a part of the prompt.
    found = [column for column in keys if keys[column] in (key, "instruction" if key == "input" else key)]
    if len(found) > 1:
        raise InputError(f"{table.name} could have its prompt in any of {found}: choose with --prompt-column")
    return table, found[0]
