"""The `tailrace` command.

Bad input exits 2 with one line, before any engine starts. Standard output holds only the result. Heavy imports wait
until a command needs them. `rollout`, `prompts`, `simulate` and `report` are the commands, and `terminal` is what
they show with. `rollout` uses the other files, in this order:

- `functions`, `model`: the user's functions and the model that its options name.
- `scores`: what `--score` names. The built-in ones are in `answers`, which uses `numbers` and `multiple_choice`.
- `settings`: whether the command may go on in the run folder.
- `sampling`: draws what the folder lacks. `recorder` scores it and stores it.
- `summary`: the closing figures.
"""

import sys
from importlib import import_module
from typing import Annotated

import typer

from tailrace import __version__
from tailrace.cli.terminal import plain
from tailrace.errors import InputError, TailraceError

COMMANDS = ("rollout", "prompts", "simulate", "report")  # each is a module here, with a function of its name


def tailrace(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Prompts in, balanced training batches out."""
    if version:
        print(f"tailrace {__version__}")


def _app(first: str) -> typer.Typer:
    """With only the command that is asked for, which spares importing the others."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(tailrace)
    for name in [first] if first in COMMANDS else COMMANDS:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def _repeat_url_flags(arguments: list[str]) -> list[str]:
    """`--vllm A B` as `--vllm A --vllm B`, the only form that typer knows."""
    spread: list[str] = []
    for argument in arguments:
        if argument.startswith(("http://", "https://")) and spread[-2:-1] in (["--vllm"], ["--sglang"]):
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def main() -> None:
    arguments = _repeat_url_flags(sys.argv[1:]) or ["--help"]
    try:
        sys.exit(_app(arguments[0])(arguments, prog_name="tailrace", standalone_mode=False))
    except (TailraceError, OSError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    except Exception as error:
        # Typer's usage errors are known by this method, since their class differs between its versions.
        if not hasattr(error, "format_message"):
            raise
        message, status = error.format_message(), 2
    print(f"tailrace: {plain(message)}", file=sys.stderr)
    sys.exit(status)
