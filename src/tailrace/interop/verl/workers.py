"""`BatchMeta` arguments for verl's own workers, through its `register` and its worker groups."""

import functools
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tailrace.batch import Batch
from tailrace.batch.columns import column_names
from tailrace.errors import InputError
from tailrace.interop import _foreign
from tailrace.interop.tensordict import from_tensordict, to_tensordict
from tailrace.interop.verl.dataproto import to_dataproto
from tailrace.interop.verl.results import Layout, unpadded
from tailrace.store import BatchMeta
from tailrace.workers.conversion import Arguments, Function, Reader, around, fetched, owner, stored
from tailrace.workers.dispatch import SPLITTING, Dispatch, Shard, joined


@dataclass(frozen=True)
class _Share:
    shard: Shard
    collected: bool  # true on one of the ranks that have these rows


@dataclass(frozen=True)
class _Given:
    """How `dispatch_mode` passes a BatchMeta to `through_store`. Ray would refuse an argument more."""

    meta: BatchMeta
    share: _Share


@dataclass(frozen=True)
class _Answer:
    """verl keeps nothing between dispatching and collecting, so the rows' places make the round trip."""

    share: _Share
    value: Any = None
    metrics: Any = None
    export: Function | None = None  # for a Batch that stands for the function's own type


def meta_to_dataproto(meta: BatchMeta, *, columns: str | Iterable[str] | None = None, **padding: Any) -> Any:
    """Fetch the rows. `padding` is the options of `to_dataproto`."""
    names = None if columns is None else column_names("columns", columns)
    return to_dataproto(_checked(meta).store.get(meta, columns=names), **padding)


def dataproto_to_meta(proto: Any, meta: BatchMeta) -> BatchMeta:
    """Store what is new or changed in `proto` for the rows of `meta`."""
    return stored(unpadded(proto), _checked(meta))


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
    """`tailrace.through_store` for a function of DataProtos or of TensorDicts. It goes below verl's `register`."""
    names = None if columns is None else column_names("columns", columns)
    padding: dict[str, Any] = {
        "pad_token_id": pad_token_id,
        "prompt_length": prompt_length,
        "response_length": response_length,
    }
    if container not in ("DataProto", "TensorDict"):
        raise InputError(f"container must be 'DataProto' or 'TensorDict', not {container!r}")
    if container == "TensorDict" and (given := [key for key, value in padding.items() if value is not None]):
        raise InputError(f"a TensorDict has no padding, so {given[0]} does not apply")
    export: Function = (
        to_tensordict if container == "TensorDict" else functools.partial(to_dataproto, **padding)
    )

    def enter(arguments: Arguments) -> tuple[Arguments, Function]:
        share = next((given.share for given in arguments.find(_Given)), None)
        arguments = arguments.map(_Given, lambda given: given.meta)
        metas, layouts = arguments.find(BatchMeta), []
        readers: dict[BatchMeta, Reader] = {}

        def convert(batch: Batch) -> Any:
            data = export(batch)
            if container == "DataProto":
                layouts.append(Layout(data))
            return data

        def leave(result: Any) -> Any:
            if share is not None and not share.collected:
                return _Answer(share)
            batch = _as_batch(result, layouts) if metas and (store or share) else None
            if batch is None:
                return result if share is None else _Answer(share, result)
            value = stored(batch, meta := owner(batch, metas), readers[meta]) if store else batch
            if share is None:
                return value
            return _Answer(share, value, batch.info.get("metrics"), None if store else export)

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


def _dispatch(how: Dispatch, mesh_name: str | None, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = Arguments(args, kwargs).map(_Pending, lambda pending: pending.get())
    if not arguments.find(BatchMeta):
        return _verls_own(mesh_name)["dispatch_fn"](group, *arguments.args, **arguments.kwargs)
    if arguments.find((_foreign.peer("verl").DataProto, _foreign.peer("tensordict").TensorDictBase)):
        raise InputError("a DataProto or TensorDict cannot be split beside a BatchMeta: put it in the store")
    numbers, collected = list(range(group.world_size)), [True] * group.world_size
    if mesh_name is not None:
        numbers, collected = group._query_dispatch_info(mesh_name), group._query_collect_info(mesh_name)
    shards, parts = zip(*how.split(arguments, max(numbers) + 1), strict=True)
    ranks = [
        parts[number].map(BatchMeta, functools.partial(_Given, share=_Share(shards[number], own)))
        for number, own in zip(numbers, collected, strict=True)
    ]
    return (
        [[rank.args[at] for rank in ranks] for at in range(len(args))],
        {key: [rank.kwargs[key] for rank in ranks] for key in kwargs},
    )


def _collect(mesh_name: str | None, group: Any, outputs: list[Any]) -> Any:
    ray, proto = _foreign.peer("ray"), _foreign.peer("verl").DataProto
    if isinstance(outputs[0], ray.ObjectRef):
        return _Pending(lambda: _collect(mesh_name, group, ray.get(outputs)))
    if not isinstance(outputs[0], _Answer):
        return _verls_own(mesh_name)["collect_fn"](group, outputs)
    answers = [answer for answer in outputs if answer.share.collected]
    values = [answer.value for answer in answers]
    if all(isinstance(value, proto) for value in values):  # without rows, such as an update's metrics
        return proto.concat(values)
    if metrics := [proto(meta_info={"metrics": one.metrics}) for one in answers if one.metrics is not None]:
        merged = proto.concat(metrics).meta_info
        values = [
            value.with_info(merged) if isinstance(value, Batch | BatchMeta) else value for value in values
        ]
    result = joined([answer.share.shard for answer in answers], values)
    export = next((answer.export for answer in answers if answer.export), None)
    return export(result) if export and isinstance(result, Batch) else result


def _verls_own(mesh_name: str | None) -> Any:
    verl = _foreign.peer("verl.single_controller.base.decorator")
    if mesh_name is None:
        return verl.get_predefined_dispatch_fn(verl.Dispatch.DP_COMPUTE_PROTO)
    return verl.make_nd_compute_dataproto_dispatch_fn(mesh_name)


def _as_batch(result: Any, layouts: list[Layout]) -> Batch | None:
    """None for a result without rows."""
    if not layouts:
        has_rows = isinstance(result, _foreign.peer("tensordict").TensorDictBase) and result.batch_dims
        return from_tensordict(result) if has_rows else None
    if not isinstance(result, _foreign.peer("verl").DataProto):
        return None
    if result.batch is None and not result.non_tensor_batch:
        return None
    ids = set(result.non_tensor_batch.get(_foreign.ID, ()))
    return next((one for one in layouts if not ids.isdisjoint(one.ids)), layouts[0]).read(result)


def _checked(meta: Any) -> BatchMeta:
    if not isinstance(meta, BatchMeta):
        raise InputError(f"a BatchMeta is needed, not {reprlib.repr(meta)}")
    return meta
