"""Keeps the rows of different rollouts, which have the same ids and groups, from replacing or joining each other."""

from collections import Counter
from dataclasses import dataclass, field

from tailrace._checks import some
from tailrace.errors import FormatError, InputError
from tailrace.store import messages as m

_HINT = "Rollouts number their groups alike: give each its own partition=, or Rollout(first_group=...)"


@dataclass(slots=True)
class _Row:
    call: str  # as in `Sampled.calls`
    lineage: str = ""
    group: m.Group = None
    checksums: dict[str, int] = field(default_factory=dict)


class Samples:
    """What is known of those rows of one partition that a rollout named."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._members: Counter[tuple[m.Group, str]] = Counter()  # by group and call

    def check(self, put: m.Put) -> None:
        if (sampled := put.sampled) is None:
            return
        if any(len(values) != len(put.ids) for values in (sampled.calls, *sampled.checksums.values())):
            raise FormatError("a put needs a call and checksums for each row, or for none")
        if not put.add:  # an update, or a checkpoint
            return
        if others := [id for row, id in enumerate(put.ids) if self._is_other(id, row, sampled)]:
            raise InputError(
                f"partition {put.partition!r} already has rows {some(others)}, with other tokens. {_HINT}. "
                "To change the tokens of stored rows, use update()"
            )
        for id, call, group in zip(put.ids, sampled.calls, put.groups or (), strict=False):
            if call != " " and id not in self._rows and self._members[group, "g" if call == "s" else "s"]:
                where = f"group {group} of another rollout in partition {put.partition!r}"
                raise InputError(f"row {id!r} would join {where}. {_HINT}")

    def note(self, put: m.Put) -> None:
        if (sampled := put.sampled) is None:
            return
        for number, (id, call) in enumerate(zip(put.ids, sampled.calls, strict=True)):
            if call == " ":
                continue
            row = self._rows.get(id) or self._rows.setdefault(id, _Row(call))
            if put.add and m.RESPONSE in sampled.checksums:
                row.lineage = sampled.lineage
            for name, checksums in sampled.checksums.items():
                row.checksums[name] = checksums[number]
            if put.groups is not None:
                self._leave_group(row)
                row.group = put.groups[number]
                self._members[row.group, call] += 1

    def forget(self, id: str) -> None:
        if row := self._rows.pop(id, None):
            self._leave_group(row)

    def _is_other(self, id: str, number: int, sampled: m.Sampled) -> bool:
        """Whether another rollout's sample would replace the row. A put of only some token columns is an edit."""
        row, given = self._rows.get(id), sampled.checksums
        return (
            row is not None
            and row.lineage != sampled.lineage
            and m.RESPONSE in given
            and row.checksums.keys() <= given.keys()
            and any(given[name][number] != checksum for name, checksum in row.checksums.items())
        )

    def _leave_group(self, row: _Row) -> None:
        self._members[key := (row.group, row.call)] -= 1
        if self._members[key] <= 0:
            del self._members[key]
