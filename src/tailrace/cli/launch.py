"""The options with which a command starts its own servers."""

import shlex
from typing import Annotated

from typer import Option

from tailrace._checks import one_of
from tailrace.engines import VLLM, Engine, SGLang
from tailrace.errors import InputError

KINDS: dict[str, type[VLLM | SGLang]] = {"vllm": VLLM, "sglang": SGLang}

Launch = Annotated[
    str | None,
    Option(metavar="vllm|sglang", help="Start such a server, or --engines of them, one on each GPU."),
]
LaunchPython = Annotated[str | None, Option(metavar="PATH", help="The Python that has it. Else this one.")]
LaunchArgs = Annotated[str | None, Option(metavar="TEXT", help="Its further flags, quoted as in a shell.")]


def launched(
    kind: str | None,
    model: str,
    *,
    count: int | None,
    dtype: str | None,
    python: str | None,
    args: str | None,
) -> list[Engine]:
    """Engines that start their own servers, one on each of `count` GPUs. There are none without a `kind`."""
    if kind is None:
        if python is not None or args is not None:
            raise InputError("--launch-python and --launch-args need --launch")
        return []
    server = KINDS[one_of("--launch", kind, KINDS)]
    try:
        flags = [*(["--dtype", dtype] if dtype else []), *shlex.split(args or "")]
    except ValueError as error:
        raise InputError(f"--launch-args cannot be split into words: {error}") from None
    places = [[device] for device in range(count)] if count and count > 1 else [None]
    return [server.launch(model, devices=devices, python=python, args=flags) for devices in places]
