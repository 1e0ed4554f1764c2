"""`micro_batches`: each rank's own rows, in as many steps as every other rank takes."""

import functools
from collections.abc import Sequence
from typing import Any, overload

import msgspec
import numpy as np
import torch

from tailrace._ranks import Group, Ranks
from tailrace.balance import Plan, plan
from tailrace.balance.planner import Cost
from tailrace.balance.siblings import PROMPT, Siblings, group_labels, numbered
from tailrace.batch import Batch, Ragged
from tailrace.batch.columns import Column, counted_columns
from tailrace.collectives.layout import ColumnType, Layout, common_columns, layout_of, lengths_of, placed

_WHOLE_ROW = None  # in place of a column's name: all of `by` together


class _Needs(msgspec.Struct, array_like=True):
    """What a rank tells the others: its number of steps, and what a filler must look like."""

    steps: int
    layout: Layout
    unequal: set[tuple[str, str | None]]  # (a Ragged column, one of `by`) that differ in some row's length


class MicroBatches(Sequence[Batch]):
    """What `micro_batches` returns: a batch for each step. A filler has `info["filler"]`."""

    def __init__(self, parts: list[Batch], steps: Plan) -> None:
        self._parts, self._plan = parts, steps

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def __getitem__(self, step: int) -> Batch: ...
    @overload
    def __getitem__(self, step: slice) -> list[Batch]: ...
    def __getitem__(self, step: int | slice) -> Batch | list[Batch]:
        return self._parts[step]

    def restore(self, outputs: Sequence[object], *, lengths: Sequence[int] | None = None) -> Any:
        """The steps' outputs in the rows' original order, as from `Batch.restore`. A filler's is dropped."""
        return Batch.restore(outputs, self._plan, 0, lengths=lengths)


def micro_batches(
    batch: Batch,
    group: Group = None,
    *,
    by: str | Sequence[str],
    max_tokens: int | None = None,
    min_steps: int = 1,
    step_multiple: int = 1,
    cost: Cost | None = None,
    together: str | None = None,
) -> MicroBatches:
    """Cut this rank's rows into as many micro-batches as the busiest rank needs. No row leaves its rank.

        for part in micro_batches(batch, by=["prompt_ids", "response_ids"], max_tokens=4096, together="group"):
            loss(model, part).backward()

    `by` names the Ragged columns whose lengths add up to a row's tokens. The other options are `plan`'s.
    Rows with the same value in the column `together` stay in one micro-batch, unless they are too many for it,
    and a prompt that they share counts once.

    A rank with fewer rows than steps gets fillers: a row of one token, all zeros, in `group` -1.
    """
    ranks = Ranks("micro_batches", group)
    with ranks.checking():
        names = counted_columns(by)
        lengths = lengths_of(batch, names)
        planner = plan if together is None else _siblings(batch, names, together).plan
        split = functools.partial(
            planner, lengths, max_tokens=max_tokens, step_multiple=step_multiple, cost=cost
        )
        steps = split(min_steps=min_steps)
        own = _Needs(steps.steps, layout_of(batch), _unequal(batch, names))
    needs = ranks.share(own, f"by={names} and step_multiple={step_multiple}")
    types, count = common_columns([one.layout for one in needs]), max(one.steps for one in needs)
    if steps.steps < count:
        spread = split(min_steps=count)
        # Planning is a heuristic, and need not find a count only because it found a lower one.
        more = ((0, 0), (0, count - steps.steps))
        padded = Plan(steps.order, np.pad(steps.sizes, more), np.pad(steps.tokens, more))
        steps = spread if spread.steps == count else padded
    parts = batch.cut(steps, 0)
    for step, part in enumerate(parts):
        if not len(part):
            columns = _filler(types, names, {pair for one in needs for pair in one.unequal})
            filler = Batch(columns, ids=[f"filler-{ranks.rank}-{step}"], info=batch.info | {"filler": True})
            parts[step] = placed(filler, batch)
    return MicroBatches(parts, steps)


def _siblings(batch: Batch, names: list[str], together: str) -> Siblings:
    """Prompts are compared token by token, since `max_tokens` is a bound. An episode's chains have several."""
    groups = numbered(group_labels(together, batch))
    if PROMPT not in names or not len(batch):
        return Siblings(groups, np.zeros_like(groups), np.zeros_like(groups))
    prompts = batch[PROMPT].to("cpu")
    rows = np.split(prompts.values.numpy(), prompts.offsets[1:-1])
    return Siblings(groups, numbered(row.tobytes() for row in rows), prompts.lengths)


def _unequal(batch: Batch, names: list[str]) -> set[tuple[str, str | None]]:
    counted = {name: lengths_of(batch, [name]) for name in names} | {_WHOLE_ROW: lengths_of(batch, names)}
    return {
        (name, other)
        for name, column in batch.items()
        for other, lengths in counted.items()
        if isinstance(column, Ragged) and not np.array_equal(column.lengths, lengths)
    }


def _filler(
    types: dict[str, ColumnType], names: list[str], unequal: set[tuple[str, str | None]]
) -> dict[str, Column]:
    """One row of one token. Columns that are as long as each other on all ranks stay so.

    With by=[prompt_ids, response_ids], the token is in `prompt_ids`, and a mask over the whole row has one flag.
    `response_ids` is empty, and so are `logprobs` and `weights`, which are as long as it.
    """
    first, *others = sorted(names, key=lambda name: name != PROMPT)  # a response needs a prompt
    columns = {}
    for name, kind in types.items():
        like = {other for other in (*names, _WHOLE_ROW) if (name, other) not in unequal}
        columns[name] = kind.blank(int(name == first or (bool(like) and like.isdisjoint(others))))
    if isinstance(label := columns.get("group"), torch.Tensor):
        columns["group"] = torch.full(label.shape, -1).to(label.dtype)
    return columns
