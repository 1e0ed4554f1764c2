"""`tailrace prompts`: how a file is read, without a model."""

import json
import re
import sys
from typing import Annotated, Any

from typer import Argument, Option

from tailrace.cli import terminal
from tailrace.errors import InputError
from tailrace.prompts.cells import prompt_of
from tailrace.prompts.reader import Prompts, open_table
from tailrace.prompts.tokenizing import Encoder

SHOWN, CHECKED = 5, 500  # rows
WIDTH = 300  # characters of a cell


def with_line_breaks(text: str | None) -> str | None:
    r"""A shell passes `\n` on as two characters. Before a small letter they are LaTeX, as in `\neq`."""
    return text and re.sub(r"(?<!\\)\\n(?![a-z])", "\n", text)


# `rollout` takes these too.
Sources = Annotated[
    list[str],
    Argument(metavar="PROMPTS", help="Parquet, JSONL, JSON, CSV, TSV or text: files, a folder or a glob."),
]
PromptColumn = Annotated[str | None, Option(help="The column that holds the prompt.")]
Layout = Annotated[str | None, Option(help="parquet, json, csv or text. Else by the file's name and start.")]
Encoding = Annotated[str | None, Option(help="Of text that is not UTF-8 or UTF-16, such as cp1252.")]
System = Annotated[str | None, Option(help="A system message for every prompt.")]
PromptFormat = Annotated[
    str | None,
    Option(help=r"The prompt as text around columns: '{context}\n{question}'.", callback=with_line_breaks),
]
Prefill = Annotated[
    str | None,
    Option(help="Text with which every response begins, such as '<think>'.", callback=with_line_breaks),
]
TemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help="""For the chat template: '{"enable_thinking": false}'.""")
]


def prompts(
    sources: Sources,
    prompt_column: PromptColumn = None,
    layout: Layout = None,
    encoding: Encoding = None,
    system: System = None,
    prompt_format: PromptFormat = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a prompt file is read: its layout, its rows and the first prompts."""
    table, column = open_table(sources, prompt_column, layout, encoding, prompt_format)
    rows = list(Prompts(column, table, range(table.size)[:CHECKED], Encoder(system=system)))[:SHOWN]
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


def parse_template_kwargs(text: str | None) -> dict[str, object] | None:
    """The value of `--template-kwargs`."""
    try:
        kwargs = None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        kwargs = text
    if not isinstance(kwargs, dict | None):
        raise InputError(f"--template-kwargs must be a JSON object, not {text!r:.60}")
    return kwargs


def show_first(rows: Prompts, tokenizer: Any) -> None:
    """The first prompt as the model will see it, on standard error."""
    if first := next(iter(rows[:CHECKED]), None):
        text = tokenizer.decode(first["prompt_ids"], skip_special_tokens=False)
        print(f"The first prompt: {terminal.plain(text)}", file=sys.stderr)


def _show(cells: list[tuple[str, Any]]) -> None:
    for name, cell in cells:
        text = repr(cell)
        print(f"  {terminal.plain(name)}: {text[:WIDTH]}{'...' * (len(text) > WIDTH)}")
