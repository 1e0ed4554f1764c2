"""`read_prompts` and the lazy `Prompts` that it returns."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, overload

from tailrace._checks import function, instance_of, one_of
from tailrace._dynamic import Cell, Row
from tailrace._mixture import Mixture, Rows
from tailrace._prompt_rows import ChatPrompt
from tailrace.errors import InputError
from tailrace.prompts import formatting
from tailrace.prompts.cells import free_name
from tailrace.prompts.guessing import HEADER_NAMES
from tailrace.prompts.layouts import LAYOUTS
from tailrace.prompts.paths import files_of, is_parquet
from tailrace.prompts.rows import PromptTable, Transform
from tailrace.prompts.tables import Objects, Table, TextFiles
from tailrace.prompts.tokenizing import Encoder


@dataclass(frozen=True, eq=False, repr=False)
class Prompts(Sequence[Row]):
    """The rows that `read_prompts` found. Each is a dict of its columns and, given a tokenizer, `prompt_ids`.

    A row is tokenized when it is used. A slice is another `Prompts`, and both pickle. `prompt_column` is the
    column that holds the prompt, or its main part.

        prompts = tr.read_prompts("train.jsonl", tokenizer=tokenizer)
        print(tokenizer.decode(prompts[0]["prompt_ids"]))
        held_out = prompts[-100:]
    """

    prompt_column: str
    _table: PromptTable
    _rows: range
    _encoder: Encoder
    _skipped: set[int] = field(init=False, default_factory=set)

    @staticmethod
    def mix(sources: Mapping[str, Rows], weights: Mapping[str, float] | None = None) -> Mixture:
        """Several sets of prompts as one, whose rows gain the column `source`.

            prompts = tr.Prompts.mix({"math": math, "code": code}, weights={"math": 0.7, "code": 0.3})

        A stream draws from them in proportion to `weights`, by default their sizes, and each goes through its
        own epochs. It ends once every source has had the stream's `epochs`. `generate` takes each row once.
        """
        return Mixture(sources, weights)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Prompts": ...
    def __getitem__(self, index: int | slice) -> "Row | Prompts":
        if isinstance(index, slice):
            return replace(self, _rows=self._rows[index])
        return self.__tailrace_row__(index, None)

    def __iter__(self) -> Iterator[Row]:
        """Leaves out the rows that are skipped, which by index have None for `prompt_ids`."""
        rows = (self.__tailrace_row__(index, None) for index in range(len(self)))
        return (cells for cells in rows if cells.get("prompt_ids", ()) is not None)

    @property
    def skipped(self) -> list[int]:
        """The indices of the rows that were too long, among those read so far."""
        return sorted(map(self._rows.index, self._skipped.copy()))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, the rows chosen and the way that they become tokens; not with the path."""
        digest, options = self._table.identity
        parts = (digest, self._rows, self.prompt_column, self._encoder.identity(), *options)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Prompts(rows={len(self)}, prompt_column={self.prompt_column!r})"

    def __tailrace_row__(self, index: int, context: int | None) -> Row:
        row = self._rows[index]
        try:
            cells, prompt = self._table.read(row)
            if "prompt_ids" in cells and (self.prompt_column != "prompt_ids" or not prompt.is_tokens):
                name = free_name("prompt", "prompt_ids", cells)  # the file's own moves aside
                cells[name] = cells.pop("prompt_ids")
            if prompt.is_tokens or self._encoder.tokenizer is not None:
                cells["prompt_ids"] = tokens = self._encoder.encode(prompt, context)
                (self._skipped.add if tokens is None else self._skipped.discard)(row)
        except InputError as error:
            place = f"{self._table.place(row)}, column {self.prompt_column!r}"
            raise InputError(f"{place}: {error}") from error.__cause__
        return cells

    def __tailrace_chat__(self, index: int) -> ChatPrompt | None:
        return self._encoder.as_chat(self._table.read(self._rows[index])[1])


def read_prompts(
    source: object,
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
    template_kwargs: Mapping[str, object] | None = None,
    prefill: str | None = None,
    transform: Callable[[dict[str, Cell]], Mapping[str, Cell]] | None = None,
) -> Prompts:
    r"""Read a data set as prompts. The usual layouts need no options.

        tr.read_prompts("svamp.json", tokenizer=tokenizer, system="Put the answer in \\boxed{}.")

    Args:
        source: A file, a folder, a glob or a list of paths; or a `datasets.Dataset` or a list of dicts.
        tokenizer: A transformers tokenizer. Without one, text gets no `prompt_ids`.
        prompt_column: The column that holds the prompt, if not the one that would be guessed.
        chat: Whether text becomes a user's message in the chat template. Templated text never does.
        max_prompt_tokens: The longest prompt. The engines' context is a limit too.
        too_long: What becomes of a longer one.
        layout: The kind of file, if its name and beginning do not tell.
        encoding: Of text that is not UTF-8, UTF-16 or UTF-32.
        system: A system message for every prompt. A row's own follows it.
        prompt_format: The prompt as text around columns, such as "{context}\n{question}".
        template_kwargs: For the chat template, such as {"enable_thinking": False}.
        prefill: Text with which the assistant's turn begins, such as "<think>".
        transform: Takes a row and returns the row to use in its place, the same each time.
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
    table = open_table(source, prompt_column, layout, encoding, prompt_format, transform)
    return Prompts(table.prompt_column, table, range(table.size), encoder)


def open_table(
    source: object,
    prompt_column: str | None,
    layout: str | None,
    encoding: str | None,
    prompt_format: str | None = None,
    transform: Transform | None = None,
) -> PromptTable:
    """The rows with their prompts. The commands open them before they load a tokenizer."""
    function("transform", transform, optional=True)
    if layout is not None:
        one_of("layout", layout, LAYOUTS)
    names: Sequence[str] = []  # of which a file's header has one
    if prompt_column is not None:
        names = formatting.keys_of(instance_of("prompt_column", prompt_column, str, "text"))
    if prompt_format is not None:
        names = [*names, *formatting.names_in(instance_of("prompt_format", prompt_format, str, "text"))]
    given: Sequence[Cell] = source if isinstance(source, list | tuple) else [source]
    is_paths = all(isinstance(one, str | os.PathLike) for one in given)
    paths = [path for one in given for path in files_of(os.fspath(one))] if is_paths else []
    parquet = [layout == "parquet" if layout else is_parquet(path) for path in paths]
    if not paths:
        table: Table = Objects(source)
    elif not any(parquet):
        table = TextFiles(paths, names or HEADER_NAMES, layout, encoding, any_header=transform is not None)
    elif all(parquet):
        from tailrace.prompts.parquet import ParquetFiles  # pyarrow is slow to import

        table = ParquetFiles(paths)
    else:
        raise InputError(f"{paths[parquet.index(False)]} is not Parquet, as the other files are")
    return PromptTable(table, prompt_column, prompt_format, transform)
