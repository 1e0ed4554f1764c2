"""Counts of tokens as people, numpy and spreadsheets write them: 1536, 1,536, 1.536,00 or 1.536e+03."""

import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal

from tailrace.errors import InputError

_LIMIT = 10**9
# By the decimal mark. The other mark, a space or an apostrophe may group digits.
_NUMBERS = {
    mark: re.compile(
        rf"\+?(?P<whole>[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{2,3}})?[{other}'\u2019\s]\d{{3}}|\d{{1,12}})"
        rf"(?:[{mark}](?P<fraction>\d{{0,40}}))?(?P<exponent>[eE][+-]?\d{{1,3}})?"
    )
    for mark, other in (".,", ",.")
}


def count_reader(columns: Mapping[str, Collection[str]]) -> Callable[[str, str, str], int]:
    """A function from a column's name, one of its cells and the cell's place to the count.

    Most cells are whole in only one way: 1.536 is 1536. But 512.000 may be 512 or 512000, so the file's other
    cells decide: 1536.000 shows that its decimal mark is the point, and 1.536 that it is the comma.
    """
    readings = {cell: _readings(cell) for cells in columns.values() for cell in set(cells)}
    sure = [(cell, *values) for cell, values in readings.items() if len(values) == 1]
    shown = {mark for _, mark in sure}  # the decimal marks that some cell needs
    decimal = {mark for cell, mark in sure if mark in cell}  # those that such a cell also has
    # A column with fixed decimals has them in every cell, so 16,000 beside 512 is sixteen thousand.
    bare = {name for name, cells in columns.items() if any(map(str.isdigit, cells))}

    def count(name: str, cell: str, place: str) -> int:
        values = readings[cell]
        against_file = len(values) == 1 and (decimal - set(values)) & set(cell)  # 512.125 beside 1536.000
        if not values or against_file:
            raise InputError(f"{place}: {name} must be a whole number of tokens, not {cell!r:.40}")
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        if len(shown) == 1:
            return values[next(iter(shown))]
        if not shown and name in bare and "," in cell:
            return values["."]
        low, high = sorted(values.values())
        raise InputError(
            f"{place}: {name} {cell!r} may mean {low} or {high}; write it without decimals or separators"
        )

    return count


def _readings(cell: str) -> dict[str, int]:
    """The cell's value under each decimal mark that makes it a whole number."""
    values = {}
    for mark, pattern in _NUMBERS.items():
        if parts := pattern.fullmatch(cell):
            whole = re.sub(r"\D", "", parts["whole"])
            if parts["exponent"] and whole != parts["whole"]:  # a mantissa is never grouped
                continue
            value = Decimal(f"{whole}.{parts['fraction'] or 0}{parts['exponent'] or ''}")
            if value < _LIMIT and value == int(value):
                values[mark] = int(value)
    return values
