"""`scatter_stream`: one rank has the batches, and every rank iterates over its share of them."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from tailrace._checks import describe
from tailrace.balance import plan
from tailrace.balance.planner import Cost
from tailrace.batch import Batch
from tailrace.batch.columns import counted_columns
from tailrace.collectives.batches import scatter_batch
from tailrace.collectives.layout import lengths_of
from tailrace.collectives.ranks import Group, Ranks
from tailrace.errors import DeadlineError, InputError, RolloutError

# What the other ranks raise: the same class where a loop may want to catch it on all, and else RolloutError.
_ERRORS: dict[str, type[Exception]] = {"deadline": DeadlineError, "input": InputError, "other": RolloutError}


@overload
def scatter_stream(  # type: ignore[overload-overlap]  # None fits both
    stream: Iterable[Batch] | None,
    group: Group = None,
    *,
    by: str | Sequence[str],
    src: int = 0,
    together: str | None = None,
    cost: Cost | None = None,
) -> Iterator[Batch]: ...
@overload
def scatter_stream(
    stream: Iterable[Iterator[Batch]] | None,
    group: Group = None,
    *,
    by: str | Sequence[str],
    src: int = 0,
    together: str | None = None,
    cost: Cost | None = None,
) -> Iterator[Iterator[Batch]]: ...
def scatter_stream(
    stream: Iterable[Any] | None,
    group: Group = None,
    *,
    by: str | Sequence[str],
    src: int = 0,
    together: str | None = None,
    cost: Cost | None = None,
) -> Iterator[Any]:
    """This rank's balanced share of each batch that the group's rank `src` iterates over. The others give None.

    The stream's end and its errors reach every rank, and after an error all may ask again. Given the steps of
    `in_parts`, it yields for each an iterator over this rank's share of its parts.

    Args:
        by: The Ragged column, or several, whose lengths add up to a row's load.
        together: A column, such as "group". Rows with the same value in it go to the same rank.
        cost: Maps the array of lengths to what is balanced in their place, as in `plan`.
    """
    ranks = Ranks("scatter_stream", group)
    names: list[str] = []
    source: Iterator[Any] | None = None

    def describe() -> tuple[str, None]:
        nonlocal names, source
        names = counted_columns(by)
        if not isinstance(together, str | None):
            raise InputError(f"together must name a column, not {reprlib.repr(together)}")
        plan([], cost=cost)  # refuses a bad one before a batch is spent
        if ranks.member("src", src) == ranks.rank:
            if not isinstance(stream, Iterable) or isinstance(stream, Batch):
                raise InputError(f"src must give a stream of batches, not {reprlib.repr(stream)}")
            source = iter(stream)
        return f"src={src}", None

    def divide(batch: Batch) -> list[Batch]:
        labels = batch[together] if together and together in batch and len(batch) else None
        if labels is None and together is not None and len(batch):
            raise InputError(f"together must name one of the columns {batch.columns}, not {together!r}")
        shares = plan(lengths_of(batch, names), ranks=ranks.size, groups=labels, cost=cost)
        return [steps[0] for steps in batch.cut(shares)] if len(batch) else [batch] * ranks.size

    ranks.share(describe)
    return _Shares(source, ranks, int(src), divide)


class _Shares(Iterator[Any]):
    """No generator, which an error would end for good. Only `src` has a `source`."""

    def __init__(
        self, source: Iterator[Any] | None, ranks: Ranks, src: int, divide: Callable[[Batch], list[Batch]]
    ) -> None:
        self._source, self._ranks, self._src, self._divide = source, ranks, src, divide

    def __next__(self) -> Any:
        ranks, item, failure = self._ranks, None, None
        news = "end", ""
        if self._source is not None:
            try:
                news, item = self._advance(self._source)
            except BaseException as error:  # Ctrl-C too, since the others are waiting
                kind = next((kind for kind, one in _ERRORS.items() if isinstance(error, one)), "other")
                news, failure = (kind, describe(error).encode(errors="replace").decode()), error
        kind, reason = ranks.share(lambda: (None, news))[self._src]
        if failure is not None:
            raise failure
        if kind in _ERRORS:
            raise _ERRORS[kind](f"rank {self._src}: {reason}")
        if kind == "end":
            raise StopIteration
        if kind == "step":
            return _Shares(item, ranks, self._src, self._divide)
        return scatter_batch(item, ranks.group, src=self._src)

    def _advance(self, source: Iterator[Any]) -> tuple[tuple[str, str], Any]:
        """What to tell the ranks, and the batches for them or the step."""
        try:
            item = next(source)
        except StopIteration:
            return ("end", ""), None
        if isinstance(item, Batch):
            return ("batch", ""), self._divide(item)
        if isinstance(item, Iterator):
            return ("step", ""), item
        raise InputError(f"the stream must yield batches, or steps of them, not {reprlib.repr(item)}")
