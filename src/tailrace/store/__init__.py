"""Rows that workers share by reference, on one machine or on Ray."""

from typing import TYPE_CHECKING

from tailrace import _lazy

if TYPE_CHECKING:
    from tailrace.store.api import Store
    from tailrace.store.meta import BatchMeta
else:  # the store's own processes import this package, and need no torch
    __getattr__ = _lazy.exports(__name__, {"BatchMeta": "meta", "Store": "api"})

__all__ = ["BatchMeta", "Store"]
