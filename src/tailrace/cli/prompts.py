"""`tailrace prompts`: how a file is read, without a model."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from tailrace.cli import terminal
from tailrace.prompts.cells import prompt_of
from tailrace.prompts.encoding import Encoder
from tailrace.prompts.reader import Prompts, open_table

SHOWN, CHECKED = 5, 500  # rows
WIDTH = 300  # characters of a cell

# `rollout` takes these too.
Sources = Annotated[
    list[str],
    Argument(metavar="PROMPTS", help="Parquet, JSONL, JSON, CSV, TSV or text: files, a folder or a glob."),
]
PromptColumn = Annotated[str | None, Option(help="The column that holds the prompt.")]
Layout = Annotated[str | None, Option(help="parquet, json, csv or text. Else by the file's name and start.")]
Encoding = Annotated[str | None, Option(help="Of text that is not UTF-8 or UTF-16, such as cp1252.")]


def prompts(
    sources: Sources,
    prompt_column: PromptColumn = None,
    layout: Layout = None,
    encoding: Encoding = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a prompt file is read: its layout, its rows and the first prompts."""
    table, column = open_table(sources, prompt_column, layout, encoding)
    rows = list(Prompts(column, table, range(table.size)[:CHECKED], Encoder()))[:SHOWN]
    first = [prompt_of(cells, column) for cells in rows]
    if as_json:
        about = {
            "rows": table.size,
            "layout": table.layout,
            "columns": table.columns,
            "prompt_column": column,
        }
        # Python's JSON lets NaN through, and a message from Parquet may hold any type.
        shown = json.loads(json.dumps(about | {"first": first}, default=str), parse_constant=str)
        print(json.dumps(shown))
        return
    print(terminal.plain(f"{table.name}: {table.layout}, {table.size:,} rows, prompts in column {column!r}"))
    for row, (prompt, cells) in enumerate(zip(first, rows, strict=True)):
        print(f"\n{terminal.plain(table.place(row))}")
        if isinstance(prompt[0], dict):
            _show([(message["role"], message["content"]) for message in prompt])  # type: ignore[index]
        else:
            _show([("text" if isinstance(prompt, str) else "token ids", prompt)])
        _show([(f"[{name}]", cell) for name, cell in cells.items() if name not in (column, "prompt_ids")])


def _show(cells: list[tuple[str, Any]]) -> None:
    for name, cell in cells:
        text = repr(cell)
        print(f"  {terminal.plain(name)}: {text[:WIDTH]}{'...' * (len(text) > WIDTH)}")
