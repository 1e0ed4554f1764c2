"""Prompts to samples on a pool of engines."""

from typing import TYPE_CHECKING

from tailrace import _lazy
from tailrace.rollout.engine import Sampling

if TYPE_CHECKING:
    from tailrace.rollout.api import Rollout
else:
    __getattr__ = _lazy.exports(__name__, {"Rollout": "api"})

__all__ = ["Rollout", "Sampling"]
