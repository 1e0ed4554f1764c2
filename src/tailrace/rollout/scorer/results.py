"""What the user's function returned or raised, as an answer."""

import contextlib
import math
import reprlib
import traceback
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from pathlib import Path

from tailrace._child import printable
from tailrace.rollout.scorer.protocol import Answer

_HERE = str(Path(__file__).parent)
_MOST_CHARACTERS = 20_000


def returned(number: int, result: object) -> Answer:
    given = result if isinstance(result, Mapping) else {"reward": result}
    numbers = {str(name): _number(cell) for name, cell in given.items() if isinstance(name, str)}
    columns = {name: value for name, value in numbers.items() if value is not None}
    if len(columns) == len(given) and math.isfinite(columns.get("reward", math.nan)):
        return Answer(number, "scored", columns)
    shown = printable(reprlib.repr(result)).replace("\n", " ")
    wanted = 'a finite number, or a dict of numbers with a finite "reward"'
    return Answer(number, "error", reason=f"got the score {shown}, but the function must return {wanted}")


def raised(number: int, error: BaseException) -> Answer:
    crashed = isinstance(error, SystemExit | MemoryError)
    return Answer(number, "crash" if crashed else "error", reason=f"raised {with_traceback(error)}")


def with_traceback(error: BaseException) -> str:
    """A line for the error, then its traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_HERE):
        frames = frames.tb_next
    line = type(error).__name__
    with contextlib.suppress(Exception):
        line += f": {str(error).splitlines()[0]:.200}"
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]}\n...\n{text[-_MOST_CHARACTERS // 2 :]}"
    return printable(f"{line}\n{text}")


def _number(value: object) -> float | None:
    with contextlib.suppress(ValueError, RuntimeError, OverflowError):
        if hasattr(value, "item"):  # numpy's and torch's, of one element
            value = value.item()
        if isinstance(value, float | int | Real | Decimal):
            return float(value)
    return None
