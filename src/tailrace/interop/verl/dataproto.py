"""Batches to and from verl's DataProto, and verl's partitioner.

Nothing is lost in either direction. What one container cannot say is noted beside the data: under
`tailrace.` keys in a DataProto, and under `verl.` keys in a batch's info. Notes about rows travel with the
rows, and no note is about two columns, so verl's own reorder, chunk, concat, select and union keep them true.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import whole_number
from tailrace._dynamic import Cell
from tailrace.balance import plan
from tailrace.batch import Batch, Ragged
from tailrace.batch.columns import Column, same
from tailrace.batch.indices import Ints
from tailrace.errors import InputError
from tailrace.interop import _foreign
from tailrace.interop._foreign import ID, PREFIX, SEQUENCES
from tailrace.interop.verl.padding import Frame, mask_of, pad, unpad

if TYPE_CHECKING:
    from verl import DataProto

_KEYS = {"prompt_ids": "prompts", "response_ids": "responses", "logprobs": "rollout_log_probs"}
_TOKENS = ("prompts", "responses", "input_ids")
_DERIVED = ("input_ids", "attention_mask", "position_ids", "rm_scores", "uid")

SPAN = PREFIX + "span."  # in non_tensor_batch: where each row of a padded tensor starts and stops
SOURCE = PREFIX + "column."  # in meta_info: a tensor's (name, kind) in the batch that it came from
# In info: a column's (key, layout) in the DataProto that it came from. A layout is the side of a padded tensor,
# the ragged dimension of a jagged one, "padding", or for non_tensor_batch what `_column` says.
_ORIGIN = "verl.column."
_KEYLESS = "verl.keyless"  # in info: the DataProto had a TensorDict without keys, which is not None
_PADDING = ".padding"  # ends the name of a column of what lay in another's padding


def get_seqlen_balanced_partitions(
    seqlen_list: Sequence[int], k_partitions: int, equal_size: bool
) -> list[list[int]]:
    """`k_partitions` ascending lists of row numbers with even sums. None is empty."""
    rows, k_partitions = len(seqlen_list), whole_number("k_partitions", k_partitions, 1)
    if rows < k_partitions:
        raise InputError(f"{rows} rows cannot fill {k_partitions} partitions")
    if equal_size and rows % k_partitions:
        raise InputError(f"{rows} rows cannot make {k_partitions} partitions of equal size")
    return [rank[0].tolist() for rank in plan(seqlen_list, ranks=k_partitions, equal_rows=equal_size).indices]


def to_dataproto(
    batch: Batch,
    *,
    pad_token_id: int | None = None,
    prompt_length: int | None = None,
    response_length: int | None = None,
) -> "DataProto":
    """A DataProto with left-padded prompts, right-padded responses, and the tensors verl derives from them.

    `prompt_length` and `response_length` are the padded widths. The options default to those of the DataProto
    that the batch came from, or else to 0 and the longest rows. To bring back what verl has added:

        batch = batch.join(from_dataproto(proto))
    """
    _foreign.check_exportable(batch)
    verl, td = _foreign.require("verl"), _foreign.require("tensordict")
    if pad_token_id is None:
        pad_token_id = batch.info.get("verl.pad_token_id", 0)
    pad_token_id = whole_number("pad_token_id", pad_token_id, -(2**63))
    left, prompts = _extent(batch, "prompt", prompt_length)
    right, responses = _extent(batch, "response", response_length)
    frame = Frame(left, right, prompts, responses)

    tensors: dict[str, Tensor] = {}
    arrays = {ID: _objects(batch.ids)}
    offsets: _foreign.KnownOffsets = {}
    meta, paddings = dict(batch.info), dict(batch.select(*_paddings(batch)).items())
    for name, column in batch.drop(*paddings).items():
        key, layout = meta.get(_ORIGIN + name, (name, None))
        if isinstance(column, Ragged) and layout is None:
            key = _KEYS.get(name, name)
        if key in tensors or key in arrays:
            raise InputError(f"two of the columns {batch.columns} would be verl's {key!r}: rename one")
        if isinstance(column, list) or (isinstance(column, Tensor) and layout == "array"):
            arrays[key] = _array(column, layout)
            continue
        kind = "tensor"
        if isinstance(column, Ragged):
            kind = "ragged"
            if name == "response_mask" and layout is None and column.dtype == torch.bool:
                kind, column = "bool", column.to(torch.int64)
            if column.counts is not None:
                arrays[SEQUENCES + key] = _objects(_foreign.to_seqlens(column))
            if isinstance(layout, int):
                column = _foreign.to_jagged(column, layout, offsets)
            else:
                side = "left" if key == "prompts" else layout or frame.side_of(column.lengths)
                arrays[SPAN + key], width = frame.spans(side, column.lengths)
                mask = mask_of(arrays[SPAN + key], width, column.device)
                fill = pad_token_id if key in _TOKENS else 0
                column = pad(column, mask, fill, paddings.get(name + _PADDING))
        tensors[key], meta[SOURCE + key] = column, (name, kind)
    for key, value in _derived(dict(batch.items()), tensors).items():
        if key not in tensors and key not in arrays:
            (tensors if isinstance(value, Tensor) else arrays)[key] = value
    container = td.TensorDict(tensors, batch_size=[len(batch)]) if tensors or _KEYLESS in meta else None
    return verl.DataProto(container, arrays, meta)


def from_dataproto(proto: "DataProto") -> Batch:
    """A batch without the padding, and without the tensors that `to_dataproto` derives again."""
    if not isinstance(proto, _foreign.require("verl").DataProto):
        raise InputError(f"a DataProto is needed, not {reprlib.repr(proto)}")
    reader = _Reader(proto)
    keys = [key for key in (*reader.tensors, *reader.arrays) if not key.startswith(PREFIX)]
    for key in keys:
        if key not in _DERIVED:
            reader.read(key)
    derived = _derived(reader.columns, reader.tensors)
    for key in keys:
        if key in _DERIVED and not reader.is_derived(key, derived.get(key)):
            reader.read(key)
    return Batch(reader.columns, ids=_foreign.as_ids(reader.arrays.get(ID), len(proto)), info=reader.info)


def unpadded(proto: "DataProto") -> Batch:
    """`from_dataproto`, less what would differ from shard to shard: widths, and what lay in the padding."""
    batch = from_dataproto(proto)
    paddings = _paddings(batch)
    notes = ["verl.prompt_length", "verl.response_length", _KEYLESS, *(_ORIGIN + name for name in paddings)]
    return batch.drop(*paddings).drop_info(*(key for key in notes if key in batch.info))


def _paddings(batch: Batch) -> list[str]:
    return [name for name in batch.columns if batch.info.get(_ORIGIN + name, (name, None))[1] == "padding"]


class _Reader:
    """Turns a DataProto's entries into `columns`, one by one, and notes their origin in `info`."""

    def __init__(self, proto: "DataProto") -> None:
        self.tensors = {} if proto.batch is None else dict(proto.batch.items())
        self.arrays, self.meta = dict(proto.non_tensor_batch or {}), proto.meta_info or {}
        for key, tensor in self.tensors.items():
            if not isinstance(tensor, Tensor):
                raise InputError(f"batch[{key!r}] must be a tensor, not a {type(tensor).__name__}")
            if key in self.arrays:
                raise InputError(f"{key!r} is in both batch and non_tensor_batch: rename one")
        self.columns: dict[str, Column | np.ndarray] = {}
        self.info = {key: value for key, value in self.meta.items() if not str(key).startswith(PREFIX)}
        if proto.batch is None:
            self.info.pop(_KEYLESS, None)
        elif not self.tensors:
            self.info[_KEYLESS] = True
        self.frame = frame = Frame.of(self.tensors)
        if frame is not None:
            if "prompts" not in self.tensors and self._has_tokens(frame):
                self.tensors["prompts"] = self.tensors["input_ids"][:, : frame.left]
            self._forget_stale_spans(frame)
        self.pad_token_id = self._pad_token_id()

    def is_derived(self, key: str, value: object) -> bool:
        return SOURCE + key not in self.meta and same(self.tensors.get(key, self.arrays.get(key)), value)

    def read(self, key: str) -> None:
        if key in self.arrays:
            self.columns[key], layout = _column(self.arrays[key])
            if layout is not None:
                self.info[_ORIGIN + key] = key, layout
            return
        tensor, padding = self.tensors[key], None
        name, kind = self.meta.get(SOURCE + key, (key, None))
        place: str | int | None
        if tensor.is_nested:
            column, place = _foreign.from_jagged(tensor)
        elif (mask := self._mask(key)) is not None:
            column, padding = unpad(tensor, mask, self.pad_token_id if key in _TOKENS else 0)
            place = self._side(key)
        else:
            self.columns[key] = tensor
            return
        if kind is None:
            name = next((ours for ours, theirs in _KEYS.items() if theirs == key), key)
        name = key if name in self.tensors or name in self.arrays else name
        if kind is None:  # verl made this tensor, so `to_dataproto` must be told its key and layout
            self._note(name, key, place)
        if SEQUENCES + key in self.arrays:
            column = _foreign.from_seqlens(column.values, self.arrays[SEQUENCES + key])
        self.columns[name] = column.to(torch.bool) if kind == "bool" else column
        if padding is not None:
            self.columns[name + _PADDING] = padding
            self.info[_ORIGIN + name + _PADDING] = key, "padding"

    def _note(self, name: str, key: str, place: str | int | None) -> None:
        self.info[_ORIGIN + name] = key, place
        if self.frame is not None:
            self.info |= {"verl.prompt_length": self.frame.left, "verl.response_length": self.frame.right}
        if key in _TOKENS and self.pad_token_id:
            self.info["verl.pad_token_id"] = self.pad_token_id

    def _has_tokens(self, frame: Frame) -> bool:
        """Whether `input_ids` holds the prompts, as it does where verl has selected what an update needs."""
        tokens = self.tensors.get("input_ids")
        if tokens is None or tokens.is_nested or SOURCE + "input_ids" in self.meta:
            return False
        return "responses" in self.tensors and tokens.shape[1:] == (frame.left + frame.right,)

    def _forget_stale_spans(self, frame: Frame) -> None:
        """Where verl has rewritten the rows since `to_dataproto`, its mask knows better."""
        for key, side in (("prompts", "left"), ("responses", "right")):
            spans = self._spans(key)
            own_mask = SOURCE + "attention_mask" in self.meta
            if spans is not None and not own_mask and not np.array_equal(spans, frame.spans(side)[0]):
                self.arrays = {key: array for key, array in self.arrays.items() if not key.startswith(SPAN)}

    def _spans(self, key: str) -> Ints | None:
        spans = self.arrays.get(SPAN + key)
        return None if spans is None else np.array(spans.tolist(), np.int64).reshape(-1, 2)

    def _side(self, key: str) -> str | None:
        tensor, frame = self.tensors[key], self.frame
        if frame is None or tensor.ndim < 2 or self.meta.get(SOURCE + key, (key, None))[1] == "tensor":
            return None
        if key == "prompts" or (not frame.right and key != "responses" and tensor.shape[1] == frame.left):
            return "left" if tensor.shape[1] == frame.left else None
        return {frame.left + frame.right: "both", frame.right: "right"}.get(tensor.shape[1])

    def _mask(self, key: str) -> Tensor | None:
        """What is real in a tensor, or None if it is not padded."""
        tensor = self.tensors[key]
        if tensor.is_nested or tensor.ndim < 2:
            return None
        spans = self._spans(key)
        if spans is None and self.frame is not None and (side := self._side(key)):
            spans, _ = self.frame.spans(side)
        return None if spans is None else mask_of(spans, tensor.shape[1], tensor.device)

    def _pad_token_id(self) -> int:
        for key in _TOKENS:
            if key in self.tensors and (mask := self._mask(key)) is not None and not mask.all():
                row, place = divmod(int(mask.byte().argmin()), mask.shape[1])
                token = self.tensors[key][row, place]
                if token.ndim == 0 and not token.is_floating_point():
                    return int(token)
        return 0


def _extent(batch: Batch, what: str, width: int | None) -> tuple[int, Ints | None]:
    """The padded width of the prompts or of the responses, and their lengths if the batch has them."""
    column = dict(batch.items()).get(f"{what}_ids")
    lengths = column.lengths if isinstance(column, Ragged) else None
    longest = 0 if lengths is None else int(lengths.max(initial=0))
    if width is None:
        return max(longest, batch.info.get(f"verl.{what}_length", 0)), lengths
    if whole_number(f"{what}_length", width, 0) < longest and lengths is not None:
        row = batch.ids[int(lengths.argmax())]
        raise InputError(f"the {what} of row {row!r} has {longest} tokens, more than {what}_length={width}")
    return width, lengths


def _derived(columns: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What verl's trainer reads beside a rollout's own columns, as far as those determine it."""
    derived: dict[str, Tensor | np.ndarray] = {}
    padded = {
        key: (tensors[key], columns[name].lengths)
        for name, key in _KEYS.items()
        if isinstance(columns.get(name), Ragged) and key in tensors
        if not tensors[key].is_nested and tensors[key].ndim == 2
    }
    if "prompts" in padded:
        prompts, before = padded["prompts"]
        responses, after = padded.get("responses", (prompts[:, :0], np.zeros_like(before)))
        spans, width = Frame(prompts.shape[1], responses.shape[1], before, after).spans("both")
        mask = mask_of(spans, width, prompts.device).long()
        derived["input_ids"] = torch.cat([prompts, responses], dim=1)
        derived["attention_mask"] = mask
        derived["position_ids"] = mask.cumsum(dim=1).sub_(1).clamp_(min=0)
    reward, group = columns.get("reward"), columns.get("group")
    if "responses" in padded and isinstance(reward, Tensor) and reward.ndim == 1:
        responses, after = padded["responses"]
        last = mask_of(np.stack([after - 1, after], axis=1), responses.shape[1], reward.device)
        derived["rm_scores"] = torch.where(last, reward.float()[:, None], 0)
    if isinstance(group, Tensor) and group.ndim == 1:
        derived["uid"] = _objects([str(number) for number in group.tolist()])
    return derived


def _objects(cells: Sequence[object]) -> np.ndarray:
    """A cell in each place: `np.array` would make lists of one length a second dimension."""
    return np.fromiter(cells, object, len(cells))


def _column(array: np.ndarray) -> tuple[np.ndarray | list[Cell], str | None]:
    """An entry of `non_tensor_batch` as a column, and its layout unless it is a plain array of cells."""
    if array.dtype.kind in "biufc":
        return array, "array"
    if array.dtype.kind in "US":
        return array.tolist(), array.dtype.kind
    return list(array), None if array.dtype == object and array.ndim == 1 else "stack"


def _array(column: Tensor | list[Cell], layout: str | None) -> np.ndarray:
    if isinstance(column, Tensor):
        return column.numpy(force=True)
    if layout in ("U", "S") and (array := np.array(column, layout)).tolist() == column:
        return array
    if layout == "stack" and column and all(isinstance(cell, np.ndarray | np.generic) for cell in column):
        return np.stack(column)
    return _objects(column)
