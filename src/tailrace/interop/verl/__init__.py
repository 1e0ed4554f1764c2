"""verl's DataProto, its partitioner and its workers.

Read `padding` (verl's layout), `dataproto` (the conversions), then `workers`.
"""

from tailrace.interop.verl.dataproto import from_dataproto, get_seqlen_balanced_partitions, to_dataproto
from tailrace.interop.verl.workers import dataproto_to_meta, dispatch_mode, meta_to_dataproto, through_store

__all__ = [
    "dataproto_to_meta",
    "dispatch_mode",
    "from_dataproto",
    "get_seqlen_balanced_partitions",
    "meta_to_dataproto",
    "through_store",
    "to_dataproto",
]
