"""Telling apart the rows of different rollouts, which all count their groups from the same number."""

import numpy as np

from tailrace.batch.columns import Column
from tailrace.batch.ids import HINT, Ids, is_sampled
from tailrace.errors import InputError


def calls(ids: Ids) -> str:
    """For each row `s` (from `stream`), `g` (from `generate`) or a space. Empty if no row is a rollout's."""
    if not set(b"sg") & _first_bytes(ids):
        return ""
    letters = "".join(id[0] if is_sampled(id) else " " for id in ids)
    return "" if letters.isspace() else letters


def check_groups(ids: Ids, groups: Column) -> None:
    """Refuse a group that has rows of both `stream` and `generate`, which one rollout never makes."""
    if not set(b"sg") <= _first_bytes(ids):
        return
    firsts: dict[str, str] = {}
    for id, group in zip(ids, groups if isinstance(groups, list) else groups.tolist(), strict=True):
        if is_sampled(id) and (first := firsts.setdefault(repr(group), id))[0] != id[0]:
            rows = f"rows {first!r} and {id!r}"
            raise InputError(f"{rows} are of different rollouts, and would merge in group {group!r}. {HINT}")


def _first_bytes(ids: Ids) -> set[int]:
    """The bytes that ids start with, found without making strings."""
    data = ids.packed.values.numpy()
    firsts = data.take(ids.packed.offsets[:-1], mode="clip") if len(data) else data
    return set(np.flatnonzero(np.bincount(firsts)).tolist())
