"""Rows of tensors, ragged sequences and cells, held without padding, and their formats."""

from tailrace.batch.batch import Batch
from tailrace.batch.ragged import Ragged

__all__ = ["Batch", "Ragged"]
