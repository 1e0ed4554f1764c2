"""verl's DataProto and its partitioner."""

from tailrace.interop.verl.dataproto import from_dataproto, get_seqlen_balanced_partitions, to_dataproto

__all__ = ["from_dataproto", "get_seqlen_balanced_partitions", "to_dataproto"]
