"""A snapshot of a model's tensors in shared memory, and whether such tensors fit a model.

A snapshot never changes, only its user can open it, and its memory goes with its last handle, even after `kill -9`.
Importing this package loads neither torch nor transformers. Read its files in this order:

- `snapshot`: `Weights`, the handle.
- `models`, `adapters`: which of a trainer's tensors travel, and under which names.
- `gather`, `writer`: from the ranks' shards to one safetensors file.
- `memory`: the shared memory under that file, and how another process opens it.
- `layout`, `outline`: reading files and folders, and comparing their names and shapes with a model's.
"""

from tailrace.weights.layout import TensorSpec, folder_config, lora_layers, weight_files
from tailrace.weights.outline import Outline
from tailrace.weights.snapshot import Weights, decode_handle, encode_handle

__all__ = [
    "Outline",
    "TensorSpec",
    "Weights",
    "decode_handle",
    "encode_handle",
    "folder_config",
    "lora_layers",
    "weight_files",
]
