"""Groups of worker processes, and functions that take their rows from a store."""

from tailrace.workers.conversion import through_store
from tailrace.workers.dispatch import register
from tailrace.workers.group import WorkerGroup

__all__ = ["WorkerGroup", "register", "through_store"]
