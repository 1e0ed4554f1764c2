"""What a training step needs from a packed batch."""

from tailrace.training.packing import packed_inputs

__all__ = ["packed_inputs"]
