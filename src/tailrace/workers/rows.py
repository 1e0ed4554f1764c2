"""Matching rows by id: which of its input's rows each row of a result belongs to."""

from typing import TypeVar, cast

from tailrace._checks import some
from tailrace.batch import Batch
from tailrace.batch.ids import Ids
from tailrace.errors import InputError
from tailrace.store import BatchMeta

Rows = Batch | BatchMeta
_R = TypeVar("_R", bound=Rows)


def in_order(rows: _R, ids: Ids, what: str) -> _R:
    """The rows in the order of `ids`. They must have exactly those ids, and an error calls them `what`."""
    if rows.ids == ids:
        return rows
    try:
        return cast(_R, rows.take(rows.ids.rows_of(ids)))
    except InputError:
        have, want = set(rows.ids), set(ids)
    odd = {"lacks": [id for id in ids if id not in have], "adds": [id for id in rows.ids if id not in want]}
    how = " and ".join(f"{verb} {some(names)}" for verb, names in odd.items() if names)
    raise InputError(f"{what} must have the {len(ids)} rows of the input, but has {len(rows)}: it {how}")


def aligned(result: Batch, ids: Ids) -> Batch:
    """As `in_order`, but a Batch that was built without `ids=` is matched by position."""
    # The input's ids may be made up too. A result that has any of them, or a copy's, is matched by id.
    made_up = result.ids != ids and len(result) == len(ids) and result.ids.anonymous
    if made_up and _originals(result.ids).isdisjoint(_originals(ids)):
        return result.with_ids(ids)
    return in_order(result, ids, "the result")


def _originals(ids: Ids) -> set[str]:
    return {id.partition("#")[0] for id in ids}  # `take` names the copies of row "a" "a#0", "a#1"
