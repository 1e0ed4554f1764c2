"""`Mixture`, which `Prompts.mix` makes and a rollout reads. It lives here since neither may import the other."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from tailrace._checks import instance_of, real_number, some
from tailrace._dynamic import Row
from tailrace._prompt_rows import beside
from tailrace.errors import InputError

Rows = Sequence[Row | Sequence[int]]  # `Prompts`, or a sequence of dicts or of token lists


class Mixture:
    """Several named sets of prompts, which a stream draws from in proportion to their `weights`.

    By index or iteration it is all their rows, one source after the other, each with its `source`.
    """

    def __init__(self, sources: Mapping[str, Rows], weights: Mapping[str, float] | None) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise InputError(f"mix takes a dict of one or more names and their prompts, not {sources!r:.60}")
        for name, rows in sources.items():
            instance_of("a source's name", name, str, "text")
            # A `datasets.Dataset` is no Sequence, and is known by its `column_names`.
            listed = isinstance(rows, Sequence) or hasattr(rows, "column_names")
            if not listed or isinstance(rows, str | bytes | Mapping):
                raise InputError(
                    f"source {name!r} must come from read_prompts or be a list of rows, not a {type(rows).__name__}"
                )
            if not len(rows):
                raise InputError(f"source {name!r} has no prompts")
        self.sources = dict(sources)
        self.weights = _checked_weights(self.sources, weights)
        self._names, self._starts = list(sources), [0, *accumulate(map(len, sources.values()))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        if isinstance(index, slice):
            raise InputError("a mixture cannot be sliced: slice its sources before mixing them")
        name, row = self.locate(range(len(self))[index])
        return with_source(name, self.sources[name][row])

    def __iter__(self) -> Iterator[Row]:
        return (with_source(name, row) for name, rows in self.sources.items() for row in rows)

    def __repr__(self) -> str:
        return f"Mixture(rows={len(self)}, weights={self.weights})"

    def span(self, name: str) -> range:
        """The indices of a source's rows."""
        place = self._names.index(name)
        return range(self._starts[place], self._starts[place + 1])

    def locate(self, index: int) -> tuple[str, int]:
        """The source of the row at `index`, and the row's index in that source."""
        place = bisect_right(self._starts, index) - 1
        return self._names[place], index - self._starts[place]


def with_source(name: str, row: object) -> Row:
    """A row with its `source`. A data set's own column of that name becomes `prompt_source`."""
    cells = beside({"source": name}, dict(row) if isinstance(row, Mapping) else {"prompt_ids": row})
    del cells["source"]  # so that it comes after the data set's columns
    return cells | {"source": name}


def _checked_weights(sources: Mapping[str, Rows], weights: Mapping[str, float] | None) -> dict[str, float]:
    if weights is None:
        return {name: len(rows) for name, rows in sources.items()}
    if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
        raise InputError(
            f"weights must be a dict with a number for each of {some(list(sources))}, not {weights!r:.80}"
        )
    checked = {name: real_number(f"the weight of {name!r}", weights[name], 0) for name in sources}
    if not any(checked.values()):
        raise InputError("at least one weight must be above 0")
    return checked
