"""Matching rows by id: which of its input's rows each row of a result belongs to."""

from typing import Any

from tailrace._checks import some
from tailrace.batch import Batch
from tailrace.batch.ids import Ids
from tailrace.errors import InputError


def in_order(rows: Any, ids: Ids, what: str) -> Any:
    """A Batch or BatchMeta that must have exactly these ids, in their order."""
    if rows.ids == ids:
        return rows
    try:
        return rows.take(rows.ids.rows_of(ids))
    except InputError:
        have, want = set(rows.ids), set(ids)
    odd = {"lacks": [id for id in ids if id not in have], "adds": [id for id in rows.ids if id not in want]}
    how = " and ".join(f"{verb} {some(names)}" for verb, names in odd.items() if names)
    raise InputError(f"{what} must have the {len(ids)} rows of the input, but has {len(rows)}: it {how}")


def aligned(result: Any, ids: Ids) -> Any:
    """As `in_order`, but a Batch that was given no ids has a row for each id, in the same order."""
    if (
        result.ids != ids
        and isinstance(result, Batch)
        and len(result) == len(ids)
        and _is_new(result.ids, ids)
    ):
        return result.with_ids(ids)
    return in_order(result, ids, "the result")


def _is_new(ids: Ids, known: Ids) -> bool:
    """Whether the ids were made up, and not for any of the known rows or for copies of them."""
    return ids.anonymous and _originals(ids).isdisjoint(_originals(known))


def _originals(ids: Ids) -> set[str]:
    return {id.partition("#")[0] for id in ids}
