"""`scatter_stream`: one rank has the batches, and every rank iterates over its share of them."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

from tailrace._checks import describe, instance_of
from tailrace._ranks import Group, Ranks
from tailrace.balance import Plan, plan
from tailrace.balance.planner import Cost
from tailrace.balance.siblings import PROMPT, Siblings, group_labels, numbered
from tailrace.batch import Batch
from tailrace.batch.columns import counted_columns
from tailrace.collectives.batches import scatter_batch
from tailrace.collectives.layout import lengths_of
from tailrace.errors import DeadlineError, InputError, RolloutError

_Item = TypeVar("_Item", Batch, Iterator[Batch])  # a batch, or a step of `in_parts`
# What the other ranks raise: the same class where a loop may want to catch it on all, and else RolloutError.
_ERRORS: dict[str, type[Exception]] = {"deadline": DeadlineError, "input": InputError, "other": RolloutError}


def scatter_stream(
    stream: Iterable[_Item] | None,
    group: Group = None,
    *,
    by: str | Sequence[str],
    src: int = 0,
    together: str | None = None,
    cost: Cost | None = None,
) -> Iterator[_Item]:
    """This rank's balanced share of each batch that the group's rank `src` iterates over. The others give None.

    The stream's end and its errors reach every rank, and after an error all may ask again. Given the steps of
    `in_parts`, it yields for each an iterator over this rank's share of its parts.

        stream = rollout.stream(prompts, groups=64) if rank == 0 else None
        for mine in scatter_stream(stream, by=["prompt_ids", "response_ids"], together="group"): ...

    Args:
        by: The Ragged column, or several, whose lengths add up to a row's load.
        together: A column, such as "group". Rows with the same value in it go to the same rank, and a prompt
            that they share counts once.
        cost: Maps the array of lengths to what is balanced in their place, as in `plan`.
    """
    ranks = Ranks("scatter_stream", group)
    source: Iterator[object] = iter(())
    with ranks.checking():
        names = counted_columns(by)
        if together is not None:
            instance_of("together", together, str, "a column's name")
        plan([], cost=cost)  # refuses a bad one before a batch is spent
        if ranks.member("src", src) == ranks.rank:
            if not isinstance(stream, Iterable) or isinstance(stream, Batch):
                raise InputError(f"src must give a stream of batches, not {reprlib.repr(stream)}")
            source = iter(stream)
    ranks.share(None, f"src={src}")

    def divide(batch: Batch) -> list[Batch]:
        if not len(batch):
            return [batch] * ranks.size
        planner: Callable[..., Plan] = plan
        if together is not None:
            prompts = lengths_of(batch, [PROMPT] if PROMPT in names else [])
            planner = Siblings.by_length(numbered(group_labels(together, batch)), prompts).plan
        return [
            steps[0] for steps in batch.cut(planner(lengths_of(batch, names), ranks=ranks.size, cost=cost))
        ]

    return cast(Iterator[_Item], _Shares(source, ranks, int(src), divide))


class _Shares(Iterator[object]):
    """A class, since an error would end a generator for good. `source` is empty, but on the rank `src`."""

    def __init__(
        self, source: Iterator[object], ranks: Ranks, src: int, divide: Callable[[Batch], list[Batch]]
    ) -> None:
        self._source, self._ranks, self._src, self._divide = source, ranks, src, divide

    def __next__(self) -> object:
        """`src` tells all ranks what comes: a "batch", a "step" of parts, the "end", or one of `_ERRORS`."""
        kind, reason, shares, failure = "end", "", None, None
        step: Iterator[object] = iter(())
        try:
            item = next(self._source)
            if isinstance(item, Batch):
                kind, shares = "batch", self._divide(item)
            elif isinstance(item, Iterator):
                kind, step = "step", item
            else:
                raise InputError(f"the stream must yield batches, or steps of them, not {reprlib.repr(item)}")
        except StopIteration:
            pass
        except BaseException as error:  # Ctrl-C too, since the others are waiting
            kind = next((name for name, one in _ERRORS.items() if isinstance(error, one)), "other")
            reason, failure = describe(error).encode(errors="replace").decode(), error
        kind, reason = self._ranks.share((kind, reason))[self._src]
        if kind in _ERRORS:
            raise failure or _ERRORS[kind](f"rank {self._src}: {reason}")
        if kind == "end":
            raise StopIteration
        if kind == "step":
            return _Shares(step, self._ranks, self._src, self._divide)
        return scatter_batch(shares, self._ranks.group, src=self._src)
