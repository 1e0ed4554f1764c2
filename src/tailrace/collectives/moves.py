"""`rebalance`: rows move to even out the ranks' loads, and their outputs come back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace._checks import real_number
from tailrace._ranks import Group, Ranks
from tailrace.balance.planner import Cost, costs_of
from tailrace.balance.siblings import PROMPT, Siblings, group_labels, numbered
from tailrace.batch import Batch
from tailrace.batch.columns import counted_columns
from tailrace.batch.indices import Ints
from tailrace.collectives.batches import exchange, gather
from tailrace.collectives.layout import lengths_of
from tailrace.collectives.targets import targets

_BARE = "<outputs>"  # the column in which outputs that are no Batch travel


class Rebalanced:
    """What `rebalance` returns. `batch` has this rank's new rows, in the order of the ranks they came from."""

    def __init__(self, batch: Batch, sources: Ints, sent: Ints, group: Group) -> None:
        self.batch = batch
        self._sources = sources  # the rank that each new row came from
        self._sent = sent  # the original rows' positions, in the order in which they left and will come back
        self._group = group

    def restore(self, outputs: object) -> Any:
        """The outputs of this rank's original rows, in their original order. All ranks call it.

        `outputs` is a Batch with the ids of `batch`, in any order, or a Ragged, a tensor or a list with a row
        for each row of `batch`. A rank without rows may give None. Gradients do not travel.
        """
        ranks, ids = Ranks("restore", self._group), self.batch.ids
        with ranks.checking():
            if isinstance(outputs, Batch):
                rows = Batch(ids=ids).join(outputs)
            else:
                rows = Batch() if outputs is None and not len(ids) else Batch({_BARE: outputs}, ids=ids)
            parts = _parts(rows, np.bincount(self._sources))
        back = exchange(ranks, rows, parts).take(self._sent.argsort())
        if back.columns != [_BARE]:
            return back
        return list(back[_BARE]) if isinstance(back[_BARE], list) else back[_BARE]


def rebalance(
    batch: Batch,
    group: Group = None,
    *,
    by: str | Sequence[str],
    cost: Cost | None = None,
    tolerance: float = 0.005,
    together: str | None = None,
) -> Rebalanced:
    """Move rows from heavy ranks to light ones, and leave the rest where they are.

        moved = rebalance(batch, by="tokens")
        outputs = moved.restore(model(moved.batch))  # in the order of `batch`

    Args:
        by: The Ragged column, or several, whose lengths add up to a row's load.
        cost: Maps the array of this rank's lengths to what is balanced in their place, as in `plan`.
        tolerance: How far, as a share, the heaviest rank may stay above that of a plan made from scratch.
        together: A column. Rows with the same value in it end on one rank, and a prompt that they share counts once.
    """
    ranks = Ranks("rebalance", group)
    with ranks.checking():
        names = counted_columns(by)
        costs = costs_of(cost, lengths_of(batch, names))
        columns: dict[str, object] = {"cost": costs, "home": np.full(len(batch), ranks.rank)}
        terms = f"by={names} and tolerance={real_number('tolerance', tolerance, 0)}"
        if together is not None:
            prompts = lengths_of(batch, [PROMPT] if PROMPT in names else [])
            labels = group_labels(together, batch)
            columns |= {"label": labels, "prompt": prompts, "prompt_cost": costs_of(cost, prompts)}
            terms += f", together={together!r}"
        # With ids and info, so that a clash is an error whichever rows would meet.
        loads = Batch(columns, ids=batch.ids, info=batch.info)
    loads = gather(ranks, loads, terms)
    costs, homes = loads["cost"].numpy(), loads["home"].numpy()
    if together is None:
        places = targets(costs, homes, ranks.size, tolerance)
    else:
        groups, prompts = numbered(loads["label"]), loads["prompt"].numpy()
        costs = Siblings.by_length(groups, prompts).totals(groups, costs, loads["prompt_cost"].numpy())
        places = targets(costs, homes[np.unique(groups, return_index=True)[1]], ranks.size, tolerance)[groups]
    own = places[homes == ranks.rank]
    sent = np.argsort(own, kind="stable")
    with ranks.checking():
        parts = _parts(batch.take(sent), np.bincount(own))
    moved = exchange(ranks, batch, parts)
    return Rebalanced(moved.with_info(loads.info), homes[places == ranks.rank], sent, group)


def _parts(rows: Batch, counts: Ints) -> dict[int, Batch]:
    """Consecutive runs of `rows` by rank, for the ranks that get any."""
    return dict(zip(np.flatnonzero(counts).tolist(), rows.split(counts[counts > 0]), strict=True))
