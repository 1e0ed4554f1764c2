"""Checks of arguments where they enter, and the parts that error messages share."""

import importlib.util
import math
import operator
from collections.abc import Collection, Sequence
from numbers import Real
from typing import TypeVar

from tailrace.errors import InputError, TailraceError

_T = TypeVar("_T")


def whole_number(name: str, value: object, least: int) -> int:
    """Return the argument `name` as an int, or refuse it."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number


def real_number(
    name: str, value: object, least: float, most: float = math.inf, *, above: bool = False
) -> float:
    """Return the argument `name` as a finite float, or refuse it. With `above`, `least` itself is too low."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and least <= number <= most) or (above and number == least):
        bounds = f"{'above' if above else 'of at least'} {least}" + f" and at most {most}" * (most < math.inf)
        raise InputError(f"{name} must be a finite number {bounds}, not {value!r}")
    return number


def one_of(name: str, value: object, choices: Collection[_T]) -> _T:
    """Return the choice that the argument `name` equals, or refuse it."""
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r:.60}")


def instance_of(name: str, value: object, kind: type[_T], called: str | None = None) -> _T:
    """Return the argument `name`, or refuse it unless it is a `kind`, which the message may know as `called`."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {called or f'a {kind.__name__}'}, not {_shown(value)}")
    return value


def function(name: str, value: _T, called: str = "a function", *, optional: bool = False) -> _T:
    """Return the argument `name`, or refuse it unless it can be called or, if `optional`, is None."""
    if not (callable(value) or (optional and value is None)):
        raise InputError(f"{name} must be {called}, not {_shown(value)}")
    return value


def _shown(value: object) -> str:
    """A plain value as it is, and any other by its type, since its repr may be huge."""
    return f"{value!r:.60}" if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"


def describe(error: BaseException) -> str:
    """An error as the reason for something else."""
    if isinstance(error, TailraceError):
        return str(error)
    if isinstance(error, TimeoutError) and not error.args:
        return "no answer in time"
    return f"{type(error).__name__}: {error}"


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError("Ray is not installed: run pip install '.[ray]' in a clone of tailrace")


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
