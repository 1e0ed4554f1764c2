"""Adapters, one module for each framework. None imports its framework before a call needs it."""

from typing import TYPE_CHECKING

from tailrace import _lazy

if TYPE_CHECKING:
    from tailrace.interop import areal, nemo, tensordict, trl, verl
else:
    __getattr__ = _lazy.exports(
        __name__, {name: name for name in ("areal", "nemo", "tensordict", "trl", "verl")}
    )

__all__ = ["areal", "nemo", "tensordict", "trl", "verl"]
