"""What tailrace raises. Each error is also the builtin that a caller would expect, and pickles."""

from typing import Any

__all__ = [
    "DeadlineError",
    "EngineError",
    "ExhaustedError",
    "FormatError",
    "InputError",
    "LimitError",
    "RolloutError",
    "StoreError",
    "TailraceError",
    "WorkerError",
]


class TailraceError(Exception):
    """The base of every tailrace error."""


class InputError(TailraceError, ValueError):
    """An argument or a prompt that cannot be used."""


class FormatError(InputError):
    """Stored or received data that is truncated, corrupt or from a newer release."""


class EngineError(TailraceError, RuntimeError):
    """An engine failed or died."""


class StoreError(TailraceError, RuntimeError):
    """A store is closed, died or ran out of memory. `lost` has the ids of rows that went with a node."""

    def __init__(self, message: str, lost: list[str] | None = None) -> None:
        super().__init__(message)
        self.lost = lost or []


class WorkerError(TailraceError, RuntimeError):
    """A worker raised or died, or its group has ended. `rank` is the worker's, where there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class ExhaustedError(TailraceError, EOFError):
    """A sealed partition has no more rows for a task."""


class DeadlineError(TailraceError, TimeoutError):
    """A wait passed its deadline. The message says what it waited for."""

    finished: Any = (
        None  # from `generate`, a `Batch` of the groups that were whole; this layer cannot import that type
    )


class RolloutError(TailraceError, RuntimeError):
    """A rollout could not finish.

    `finished` is a `Batch` of the groups that did, or None. `failures` maps each failed group to its reason.
    """

    def __init__(self, message: str, finished: Any = None, failures: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.finished = finished
        self.failures = failures or {}


class LimitError(TailraceError, RuntimeError):
    """An episode can take no more turns. `reason` is "turns", "length", "time" or "ended"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        spent = {"turns": "its turns", "length": "its tokens or its context", "time": "its time"}
        return "the episode has " + (f"spent {spent[self.reason]}" if self.reason in spent else "ended")
