"""What a verl worker returns, as columns. Its padding is known only from the DataProto that it was given."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from tailrace.batch import Batch
from tailrace.interop._foreign import ID, as_ids, require
from tailrace.interop.verl.dataproto import SOURCE, SPAN, unpadded
from tailrace.workers.rows import aligned

if TYPE_CHECKING:
    from verl import DataProto

_FRAME = ("attention_mask", "prompts", "responses")


class InputPadding:
    """How an argument was padded. It is noted before the call, since workers pop from their input."""

    def __init__(self, proto: "DataProto") -> None:
        tensors = {} if proto.batch is None else dict(proto.batch.items())
        self.ids = Batch(ids=proto.non_tensor_batch[ID]).ids
        self._frame = {key: tensors[key] for key in _FRAME if key in tensors}
        self._shapes = {key: tensor.shape[1:2] for key, tensor in tensors.items() if not tensor.is_nested}
        self._spans = {key: proto.non_tensor_batch.get(SPAN + key) for key in self._shapes}
        self._sources = {key: proto.meta_info.get(SOURCE + key) for key in self._shapes}

    def read(self, result: "DataProto") -> Batch:
        """The result without padding. Where it lacks the mask or the spans, the argument lends its own."""
        own = {} if result.batch is None else dict(result.batch.items())
        arrays, meta = dict(result.non_tensor_batch), dict(result.meta_info)
        ids = as_ids(arrays.get(ID), len(result))
        rows = aligned(Batch({"row": np.arange(len(ids))}, ids=ids), self.ids)["row"].argsort().numpy()
        borrowed = {} if "attention_mask" in own else {k: v for k, v in self._frame.items() if k not in own}
        tensors = own | {key: tensor[torch.from_numpy(rows)] for key, tensor in borrowed.items()}
        for key, tensor in tensors.items():
            if tensor.is_nested:
                continue
            like = key if self._shapes.get(key) == tensor.shape[1:2] else None
            if like and self._sources[key]:
                meta.setdefault(SOURCE + key, self._sources[key])
            if not like and "attention_mask" not in tensors:
                like = self._input_of_width(tensor.shape[1:2])
            if like and self._spans[like] is not None:
                arrays.setdefault(SPAN + key, self._spans[like][rows])
        container = require("tensordict").TensorDict(tensors, batch_size=[len(ids)]) if tensors else None
        batch = unpadded(require("verl").DataProto(container, arrays, meta))
        return batch.drop(*(source[0] for key in borrowed if (source := self._sources[key])))

    def _input_of_width(self, width: torch.Size) -> str | None:
        """Without a mask, a tensor is padded like the inputs of its width, if those agree."""
        keys = [key for key, spans in self._spans.items() if spans is not None and self._shapes[key] == width]
        agree = all(np.array_equal(self._spans[key], self._spans[keys[0]]) for key in keys)
        return keys[0] if keys and agree else None
