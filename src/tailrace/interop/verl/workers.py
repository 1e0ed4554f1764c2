"""`BatchMeta` arguments for verl's own workers, through its `register` and its worker groups."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace._checks import instance_of, one_of
from tailrace.batch import Batch
from tailrace.batch.columns import column_names
from tailrace.errors import InputError
from tailrace.interop._foreign import ID, as_ids, require
from tailrace.interop.tensordict import from_tensordict, to_tensordict
from tailrace.interop.verl.dataproto import SOURCE, SPAN, to_dataproto, unpadded
from tailrace.store import BatchMeta
from tailrace.workers.conversion import Arguments, Function, Reader, around, fetched, owner, stored
from tailrace.workers.dispatch import SPLITTING, Dispatch, Shard, joined
from tailrace.workers.rows import aligned

if TYPE_CHECKING:
    from verl import DataProto
    from verl.single_controller.base import WorkerGroup


@dataclass(frozen=True)
class _ShardArgument:
    """How `dispatch_mode` passes a BatchMeta to `through_store`. Ray would refuse an extra argument."""

    meta: BatchMeta
    shard: Shard | None  # None on all but one of the ranks that have these rows: verl collects from that one


@dataclass(frozen=True)
class _ShardResult:
    """verl keeps nothing between dispatching and collecting, so the rows' places make the round trip."""

    shard: Shard | None
    value: object = None
    metrics: object = None
    export: Function | None = None  # for a Batch that stands for the function's own type


def meta_to_dataproto(
    meta: BatchMeta, *, columns: str | Iterable[str] | None = None, **padding: int | None
) -> "DataProto":
    """Fetch the rows, or only their `columns`. `padding` is the options of `to_dataproto`."""
    names = None if columns is None else column_names("columns", columns)
    return to_dataproto(instance_of("meta", meta, BatchMeta).store.get(meta, columns=names), **padding)


def dataproto_to_meta(proto: "DataProto", meta: BatchMeta) -> BatchMeta:
    """Store what is new or changed in `proto` for the rows of `meta`."""
    return stored(unpadded(proto), instance_of("meta", meta, BatchMeta))


def through_store(
    function: Function | None = None,
    /,
    *,
    container: str = "DataProto",
    columns: str | Iterable[str] | None = None,
    store: bool = True,
    pad_token_id: int | None = None,
    prompt_length: int | None = None,
    response_length: int | None = None,
) -> Any:
    """`tailrace.through_store` for a function of DataProtos or of TensorDicts. It goes below verl's `register`:

        @register(dispatch_mode=dispatch_mode("balanced"))
        @through_store(columns=["prompt_ids", "response_ids"])
        def compute_values(self, data: DataProto) -> DataProto: ...

    `container` is "DataProto" or "TensorDict". The last three options are those of `to_dataproto`.
    """
    names = None if columns is None else column_names("columns", columns)
    widths = {"prompt_length": prompt_length, "response_length": response_length}
    options: dict[str, Any] = {"pad_token_id": pad_token_id, **widths}
    export: Function = functools.partial(to_dataproto, **options)
    if one_of("container", container, ("DataProto", "TensorDict")) == "TensorDict":
        if given := [key for key, value in options.items() if value is not None]:
            raise InputError(f"a TensorDict has no padding, so {given[0]} does not apply")
        export = to_tensordict

    def enter(arguments: Arguments) -> tuple[Arguments, Function]:
        dispatched = next(iter(arguments.find(_ShardArgument)), None)  # None without `dispatch_mode`
        arguments = arguments.map(_ShardArgument, lambda given: given.meta)
        metas, paddings = arguments.find(BatchMeta), []
        readers: dict[BatchMeta, Reader] = {}

        def convert(batch: Batch) -> object:
            data = export(batch)
            if container == "DataProto":
                paddings.append(_InputPadding(data))
            return data

        def leave(result: object) -> object:
            if dispatched and dispatched.shard is None:
                return _ShardResult(None)
            batch = _as_batch(result, paddings) if metas and (store or dispatched) else None
            if batch is None:
                return _ShardResult(dispatched.shard, result) if dispatched else result
            value = stored(batch, meta := owner(batch, metas), readers[meta]) if store else batch
            if not dispatched:
                return value
            return _ShardResult(dispatched.shard, value, batch.info.get("metrics"), None if store else export)

        return fetched(arguments, names, convert, readers if store else None), leave

    return functools.partial(around, enter) if function is None else around(enter, function)


def dispatch_mode(
    dispatch: str = "even", *, by: str | Iterable[str] | None = None, mesh_name: str | None = None
) -> dict[str, Function]:
    """A `dispatch_mode` for verl's `register`. A call without a `BatchMeta` is dispatched as verl does it.

    Args:
        dispatch: "even" by rows, or "balanced" by the tokens of the columns `by`.
        by: The prompts and responses unless given.
        mesh_name: As for verl's `make_nd_compute_dataproto_dispatch_fn`. Without it, each rank is a shard.
    """
    if dispatch == "balanced" and by is None:
        by = ("prompt_ids", "response_ids")
    return {
        "dispatch_fn": functools.partial(_dispatch, Dispatch(dispatch, by, SPLITTING), mesh_name),
        "collect_fn": functools.partial(_collect, mesh_name),
    }


@dataclass(frozen=True)
class _Pending:
    """What a method with `blocking=False` returns."""

    get: Function


def _dispatch(
    how: Dispatch, mesh_name: str | None, group: "WorkerGroup", /, *args: object, **kwargs: object
) -> object:
    arguments = Arguments(args, kwargs).map(_Pending, lambda pending: pending.get())
    if not arguments.find(BatchMeta):
        return _verl_dispatch_mode(mesh_name)["dispatch_fn"](group, *arguments.args, **arguments.kwargs)
    if arguments.find((require("verl").DataProto, require("tensordict").TensorDictBase)):
        raise InputError("a DataProto or TensorDict cannot be split beside a BatchMeta: put it in the store")
    numbers, collected = list(range(group.world_size)), [True] * group.world_size
    if mesh_name is not None:
        numbers = group._query_dispatch_info(mesh_name)  # noqa: SLF001 (verl has no public way to ask)
        collected = group._query_collect_info(mesh_name)  # noqa: SLF001
    shards, parts = zip(*how.split(arguments, max(numbers) + 1), strict=True)
    ranks = [
        parts[number].map(BatchMeta, functools.partial(_ShardArgument, shard=shards[number] if own else None))
        for number, own in zip(numbers, collected, strict=True)
    ]
    positional = [[rank.args[at] for rank in ranks] for at in range(len(args))]
    return positional, {key: [rank.kwargs[key] for rank in ranks] for key in kwargs}


def _collect(mesh_name: str | None, group: "WorkerGroup", outputs: list[Any]) -> object:
    ray, proto = require("ray"), require("verl").DataProto
    if isinstance(outputs[0], ray.ObjectRef):
        return _Pending(lambda: _collect(mesh_name, group, ray.get(outputs)))
    if not isinstance(outputs[0], _ShardResult):
        return _verl_dispatch_mode(mesh_name)["collect_fn"](group, outputs)
    results = [one for one in outputs if one.shard is not None]
    values = [one.value for one in results]
    if all(isinstance(value, proto) for value in values):  # without rows, such as an update's metrics
        return proto.concat(values)
    if metrics := [proto(meta_info={"metrics": one.metrics}) for one in results if one.metrics is not None]:
        merged = proto.concat(metrics).meta_info
        values = [one.with_info(merged) if isinstance(one, Batch | BatchMeta) else one for one in values]
    result = joined([one.shard for one in results], values)
    export = next((one.export for one in results if one.export), None)
    return export(result) if export and isinstance(result, Batch) else result


def _verl_dispatch_mode(mesh_name: str | None) -> Any:
    verl = require("verl.single_controller.base.decorator")
    if mesh_name is None:
        return verl.get_predefined_dispatch_fn(verl.Dispatch.DP_COMPUTE_PROTO)
    return verl.make_nd_compute_dataproto_dispatch_fn(mesh_name)


class _InputPadding:
    """How an argument was padded, which its result may not show. It is noted first, since workers pop their input."""

    def __init__(self, proto: "DataProto") -> None:
        tensors = {} if proto.batch is None else dict(proto.batch.items())
        self.ids = Batch(ids=proto.non_tensor_batch[ID]).ids
        frame = ("attention_mask", "prompts", "responses")  # what `Frame.of` reads
        self._frame = {key: tensors[key] for key in frame if key in tensors}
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
        tensors = own | {key: tensor[rows] for key, tensor in borrowed.items()}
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

    def _input_of_width(self, width: tuple[int, ...]) -> str | None:
        """Without a mask, a tensor is padded like the inputs of its width, if those agree."""
        keys = [key for key, spans in self._spans.items() if spans is not None and self._shapes[key] == width]
        agree = all(np.array_equal(self._spans[key], self._spans[keys[0]]) for key in keys)
        return keys[0] if keys and agree else None


def _as_batch(result: "DataProto", paddings: list[_InputPadding]) -> Batch | None:
    """None for a result without rows."""
    if not paddings:
        has_rows = isinstance(result, require("tensordict").TensorDictBase) and result.batch_dims
        return from_tensordict(result) if has_rows else None
    is_proto = isinstance(result, require("verl").DataProto)
    if not is_proto or (result.batch is None and not result.non_tensor_batch):
        return None
    ids = set(result.non_tensor_batch.get(ID, ()))
    return next((one for one in paddings if not ids.isdisjoint(one.ids)), paddings[0]).read(result)
