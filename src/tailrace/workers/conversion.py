"""BatchMeta in, Batch to the function, its columns to the store, BatchMeta out."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from tailrace import _checks
from tailrace.batch import Batch
from tailrace.batch.columns import column_names, same
from tailrace.store import BatchMeta
from tailrace.store.api import repeatable_get
from tailrace.workers.rows import aligned

_T = TypeVar("_T")
Function = Callable[..., Any]  # a user's, whose arguments and result may be anything
Reader = Callable[[list[str] | None], Batch]  # an argument's columns, as they were when it was fetched


@dataclass(frozen=True)
class Arguments:
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def find(self, kind: type[_T] | tuple[type[_T], ...]) -> list[_T]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, kind)]

    def map(self, kind: type | tuple[type, ...], change: Function) -> "Arguments":
        def changed(value: object) -> object:
            return change(value) if isinstance(value, kind) else value

        return Arguments(tuple(map(changed, self.args)), {k: changed(v) for k, v in self.kwargs.items()})


@dataclass(frozen=True)
class Deferred:
    """An argument from a worker group: its result is stored only once every rank has succeeded."""

    meta: BatchMeta


@dataclass(frozen=True)
class PendingWrite:
    """What a function returns for `Deferred` arguments."""

    check: Callable[[], Batch]  # raises unless the result has the argument's rows
    store: Callable[[], BatchMeta]


def through_store(
    function: Function | None = None, /, *, columns: str | Iterable[str] | None = None, store: bool = True
) -> Function:
    """Decorate a function of Batches, sync or async, so that it also takes and returns `BatchMeta`.

    Each `BatchMeta` argument arrives as a Batch of `columns`, or of all its columns. If a Batch is returned,
    its new and changed columns are stored, and the caller gets a `BatchMeta` with the `info` of both. With
    `store=False` the caller gets the Batch. Other arguments and results pass as they are.

        @tr.through_store(columns=["tokens"])
        def count(batch):
            return tr.Batch({"count": batch["tokens"].lengths})
    """
    names = None if columns is None else column_names("columns", columns)

    def enter(arguments: Arguments) -> tuple[Arguments, Function]:
        deferred = arguments.find(Deferred)
        arguments = arguments.map(Deferred, lambda argument: argument.meta)
        metas = arguments.find(BatchMeta)
        readers: dict[BatchMeta, Reader] = {}

        def leave(result: object) -> object:
            if not (store and metas and isinstance(result, Batch)):
                return result
            meta = owner(result, metas)
            write = functools.partial(stored, result, meta, readers[meta])
            return PendingWrite(functools.partial(aligned, result, meta.ids), write) if deferred else write()

        return fetched(arguments, names, readers=readers if store else None), leave

    return functools.partial(around, enter) if function is None else around(enter, function)


def around(enter: Callable[[Arguments], tuple[Arguments, Function]], function: Function) -> Function:
    """Wrap a sync or async function. `enter` gives its arguments, and a function to apply to its result."""
    _checks.function("what is decorated", function, "a function (options go by keyword)")

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        given, leave = enter(Arguments(args, kwargs))
        return leave(function(*given.args, **given.kwargs))

    @functools.wraps(function)
    async def call_async(*args: object, **kwargs: object) -> object:
        given, leave = await asyncio.to_thread(enter, Arguments(args, kwargs))
        return await asyncio.to_thread(leave, await function(*given.args, **given.kwargs))

    return call_async if inspect.iscoroutinefunction(function) else call


def fetched(
    arguments: Arguments,
    names: list[str] | None,
    convert: Function = lambda batch: batch,
    readers: dict[BatchMeta, Reader] | None = None,
) -> Arguments:
    """Each BatchMeta as a Batch of those of `names` that it has. `readers` is filled in, for `stored`."""
    known = {name for meta in arguments.find(BatchMeta) for name in meta.columns}

    def fetch(meta: BatchMeta) -> object:
        # A name that no argument has is asked for all the same: the store may have gained it, or will object.
        own = None if names is None else [name for name in names if name in meta.columns or name not in known]
        if readers is None:
            return convert(meta.store.get(meta, columns=own))
        readers[meta] = repeatable_get(meta, own)
        return convert(readers[meta](None))

    return arguments.map(BatchMeta, fetch)


def owner(result: Batch, metas: list[BatchMeta]) -> BatchMeta:
    """The argument whose rows were returned, or else the first."""
    if len(metas) > 1:
        ids = set(result.ids)
        return next((meta for meta in metas if not ids.isdisjoint(meta.ids)), metas[0])
    return metas[0]


def stored(result: Batch, meta: BatchMeta, reader: Reader | None = None) -> BatchMeta:
    """Store the columns of `result` that differ from what `reader` fetched, or else from what is stored."""
    result = aligned(result, meta.ids)
    # Writing back an unchanged column would undo what another worker has stored meanwhile. The comparison is
    # with a fresh read, since the function may have edited its own Batch in place.
    if old := [name for name in result.columns if name in meta.columns]:
        before = reader(old) if reader else meta.store.get(meta, columns=old)
        result = result.drop(*(name for name, column in before.items() if same(column, result[name])))
    if result.columns:
        meta = meta.store.update(meta, Batch(dict(result.items()), ids=result.ids))
    return meta.with_info(result.info)
