"""BatchMeta in, Batch to the function, its columns to the store, BatchMeta out."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tailrace.batch import Batch
from tailrace.batch.columns import column_names, same
from tailrace.errors import InputError
from tailrace.store import BatchMeta
from tailrace.workers.rows import aligned

Function = Callable[..., Any]
Reader = Callable[[list[str] | None], Batch]  # an argument's columns, as they were when it was fetched


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def find(self, kind: Any) -> list[Any]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, kind)]

    def map(self, kind: Any, change: Function) -> "Arguments":
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, kind) else value

        return Arguments(tuple(map(changed, self.args)), {k: changed(v) for k, v in self.kwargs.items()})


@dataclass(frozen=True)
class Held:
    """An argument from a worker group, which decides later whether this rank's result is stored."""

    meta: BatchMeta


@dataclass(frozen=True)
class Unstored:
    """The result for `Held` arguments."""

    check: Callable[[], Any]  # raises unless it has their rows
    store: Callable[[], Any]


def through_store(
    function: Function | None = None, /, *, columns: str | Iterable[str] | None = None, store: bool = True
) -> Any:
    """Decorate a function of Batches, sync or async, so that it also takes and returns `BatchMeta`.

    Each `BatchMeta` argument arrives as a Batch of `columns`, or of all its columns. If a Batch is returned,
    its new and changed columns are stored, and the caller gets a `BatchMeta` with the `info` of both. With
    `store=False` the caller gets the Batch. Other arguments and results pass as they are.
    """
    names = None if columns is None else column_names("columns", columns)

    def enter(arguments: Arguments) -> tuple[Arguments, Function]:
        held = arguments.find(Held)
        arguments = arguments.map(Held, lambda argument: argument.meta)
        metas = arguments.find(BatchMeta)
        readers: dict[BatchMeta, Reader] = {}

        def leave(result: Any) -> Any:
            if not (store and metas and isinstance(result, Batch)):
                return result
            meta = owner(result, metas)
            finish = functools.partial(stored, result, meta, readers[meta])
            return Unstored(functools.partial(aligned, result, meta.ids), finish) if held else finish()

        return fetched(arguments, names, readers=readers if store else None), leave

    return functools.partial(around, enter) if function is None else around(enter, function)


def around(enter: Callable[[Arguments], tuple[Arguments, Function]], function: Function) -> Function:
    """`enter` changes the arguments, and says what to do with the result."""
    if not callable(function):
        raise InputError(f"a function is needed, not {function!r}; options go by keyword")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given, leave = enter(Arguments(args, kwargs))
        return leave(function(*given.args, **given.kwargs))

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        given, leave = await asyncio.to_thread(enter, Arguments(args, kwargs))
        return await asyncio.to_thread(leave, await function(*given.args, **given.kwargs))

    return call_async if inspect.iscoroutinefunction(function) else call


def fetched(
    arguments: Arguments,
    names: list[str] | None,
    convert: Function = lambda batch: batch,
    readers: dict[BatchMeta, Reader] | None = None,
) -> Arguments:
    """Of several arguments, each gets those of the columns that it has. `readers` is filled for `stored`."""
    known = {name for meta in arguments.find(BatchMeta) for name in meta.columns}

    def fetch(meta: BatchMeta) -> Any:
        own = None if names is None else [name for name in names if name in meta.columns or name not in known]
        if readers is None:
            return convert(meta.store.get(meta, columns=own))
        readers[meta] = meta.store._reader(meta, own)
        return convert(readers[meta](None))

    return arguments.map(BatchMeta, fetch)


def owner(result: Batch, metas: list[BatchMeta]) -> BatchMeta:
    """The argument whose rows were returned, or else the first."""
    if len(metas) > 1:
        ids = set(result.ids)
        return next((meta for meta in metas if not ids.isdisjoint(meta.ids)), metas[0])
    return metas[0]


def stored(result: Batch, meta: BatchMeta, reader: Reader | None = None) -> BatchMeta:
    """Store what is new in `result` for the rows of `meta`: since `reader` was made, or else to the store."""
    result = aligned(result, meta.ids)
    # The function may have written to its own copy, and someone else to the store's, which must not be undone.
    if old := [name for name in result.columns if name in meta.columns]:
        before = reader(old) if reader else meta.store.get(meta, columns=old)
        result = result.drop(*(name for name, column in before.items() if same(column, result[name])))
    if result.columns:
        meta = meta.store.update(meta, Batch(dict(result.items()), ids=result.ids))
    return meta.with_info(result.info)
