"""Adapters, one module for each framework. None imports its framework before a call needs it."""

from typing import TYPE_CHECKING

from tailrace import _lazy

if TYPE_CHECKING:
    from tailrace.interop import areal, tensordict, verl
else:
    __getattr__ = _lazy.exports(__name__, {name: name for name in ("areal", "tensordict", "verl")})

__all__ = ["areal", "tensordict", "verl"]
