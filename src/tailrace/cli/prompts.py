"""`tailrace prompts`: how a file is read, without a model."""

import json
import re
import sys
from typing import Annotated

from typer import Argument, Option

from tailrace.cli import terminal
from tailrace.errors import InputError
from tailrace.prompts.columns import Prompt
from tailrace.prompts.messages import Content, is_chat
from tailrace.prompts.reader import Prompts, open_table
from tailrace.prompts.template import Tokenizer
from tailrace.prompts.tokenizing import Encoder

SHOWN, CHECKED = 5, 500  # rows
WIDTH = 300  # characters of a cell
FIRST_WIDTH, FIRST_LINES = 1200, 30  # of the first prompt; a longer one loses its middle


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
    table = open_table(sources, prompt_column, layout, encoding, prompt_format)
    column, encoder = table.prompt_column, Encoder(system=system)
    rows = list(Prompts(column, table, range(table.size)[:CHECKED], encoder))[:SHOWN]
    first = [_content(table.read(row)[1], encoder) for row in range(len(rows))]
    if as_json:
        about = {"rows": table.size, "layout": table.layout, "columns": table.columns}
        text = json.dumps(about | {"prompt_column": column, "first": first}, default=str)
        # Python's JSON lets NaN through, and a message from Parquet may hold any type.
        print(json.dumps(json.loads(text, parse_constant=str)))
        return
    print(terminal.plain(f"{table.name}: {table.layout}, {table.size:,} rows, prompts in column {column!r}"))
    for row, (prompt, cells) in enumerate(zip(first, rows, strict=True)):
        print(f"\n{terminal.plain(table.place(row))}")
        if is_chat(prompt):
            _show([(message["role"], message["content"]) for message in prompt])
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


def show_first(rows: Prompts, tokenizer: Tokenizer) -> None:
    """The first prompt as the model will see it, on standard error, which leaves `--json` clean."""
    if not (first := next(iter(rows[:CHECKED]), None)):
        return
    text = tokenizer.decode(first["prompt_ids"], skip_special_tokens=False)
    head = "\n".join(text[: FIRST_WIDTH // 2].split("\n")[: FIRST_LINES // 2])
    tail = "\n".join(text[-FIRST_WIDTH // 2 :].split("\n")[-FIRST_LINES // 2 :])
    if (left_out := len(text) - len(head) - len(tail)) > 0:
        text = f"{head}\n[... {left_out:,} characters ...]\n{tail}"
    print(f"The first prompt, as the model sees it ({len(first['prompt_ids']):,} tokens):", file=sys.stderr)
    for line in text.split("\n"):  # not `terminal.plain`, which would hide the spacing
        print("  |", terminal.printable(line), file=sys.stderr)


def _content(prompt: Prompt, encoder: Encoder) -> Content:
    """As messages if there is a system message to show, and else as the file has it."""
    chat = encoder.as_chat(prompt) if prompt.system or encoder.system else None
    return chat.messages if chat else prompt.content


def _show(cells: list[tuple[str, object]]) -> None:
    for name, cell in cells:
        text = repr(cell)
        print(f"  {terminal.plain(name)}: {text[:WIDTH]}{'...' * (len(text) > WIDTH)}")
