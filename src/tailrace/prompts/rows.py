"""A table's rows after the user's transform, each with its prompt."""

import hashlib
import json
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property

from tailrace._checks import describe
from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError
from tailrace.prompts.cells import json_default, writable
from tailrace.prompts.columns import Columns, Prompt
from tailrace.prompts.tables import Table
from tailrace.prompts.text import SURROGATE
from tailrace.prompts.warning import WarnOnce

Transform = Callable[[Row], Mapping[str, Cell]]

WARNED_ROWS = 20  # read when the table is opened, so that most warnings come at once
FINGERPRINT_ROWS = 2000  # that show what a transform does, and whether other columns reach the model


class PromptTable:
    """`prompt_column` is the main column of the first row's prompt."""

    def __init__(
        self, table: Table, prompt_column: str | None, prompt_format: str | None, transform: Transform | None
    ) -> None:
        self.name, self.layout, self.size, self.place = table.name, table.layout, table.size, table.place
        self._table, self._transform = table, transform
        self._given = prompt_column, prompt_format
        self._warn = WarnOnce(table.name)
        self._found: dict[tuple[str, ...], Columns] = {}  # a transform may give each row other columns
        if not table.size:
            raise InputError(f"{self.name} holds no prompts")
        try:
            self.columns = list(self.row(0) if transform else table.columns)
            self._first = self._columns(tuple(self.columns))
        except InputError as error:
            raise InputError(f"{self.place(0) if transform else self.name}: {error}") from error.__cause__
        self.prompt_column = self._first.prompt
        for row in range(min(WARNED_ROWS, self.size) if self._first.others else 0):
            with suppress(InputError):  # a bad row is refused when its turn comes
                self.read(row)

    def row(self, row: int) -> Row:
        """A copy of its cells, as the transform leaves them."""
        cells: Row = writable({**dict.fromkeys(self._table.columns), **self._table.row(row)})
        if self._transform is None:
            return cells
        try:
            changed = self._transform(cells)
        except Exception as error:
            raise InputError(f"the transform failed: {describe(error)}") from error
        if not isinstance(changed, Mapping):
            raise InputError(f"the transform must return the row as a dict, not {changed!r:.60}")
        return dict(writable(dict(changed)))

    def read(self, row: int) -> tuple[Row, Prompt]:
        """A copy of the row's cells, and its prompt. The caller adds the place to an error."""
        cells = self.row(row)
        return cells, (self._columns(tuple(cells)) if self._transform else self._first).read(cells)

    @cached_property
    def identity(self) -> tuple[str, list[object]]:
        """For a fingerprint: a digest of the content, and whatever else but `prompt_column` decides the prompts.

        The latter is empty where that column is all there is to the prompts, as in the fingerprints of release 0.1.
        """
        rows = range(min(FINGERPRINT_ROWS, self.size))
        if self._transform:  # by what it returns, since its code differs between versions of Python
            digest = hashlib.sha256()
            for row in rows:
                with suppress(InputError):
                    digest.update(json.dumps(self.row(row), default=json_default, skipkeys=True).encode())
            return self._table.digest(self._table.columns), [*self._given, digest.hexdigest()]
        (column, prompt_format), others = self._given, self._first.others
        nested = None if column in self.columns else column
        if prompt_format is not None or ((others or nested) and any(map(self._has_more, rows))):
            return self._table.digest([self.prompt_column, *others]), [nested, prompt_format, others]
        return self._table.digest([self.prompt_column]), []

    def __getstate__(self) -> Row:
        """pickle alone cannot write a lambda, nor find a script's function from another process."""
        import cloudpickle

        return vars(self) | {"_transform": cloudpickle.dumps(self._transform)}

    def __setstate__(self, state: Row) -> None:
        vars(self).update(state, _transform=pickle.loads(state["_transform"]))

    def _columns(self, names: tuple[str, ...]) -> Columns:
        if names not in self._found:
            for name in names:
                if not isinstance(name, str) or SURROGATE.search(name):
                    raise InputError(f"a column's name must be whole text, not {name!a:.60}")
            self._found[names] = Columns(
                names, *self._given, from_arrow=self._table.from_arrow, warn=self._warn
            )
        return self._found[names]

    def _has_more(self, row: int) -> bool:
        """Whether a row's prompt is anything but its main column."""
        try:
            cells, prompt = self.read(row)
        except InputError:
            return False
        with suppress(InputError):
            return prompt != Prompt(self._first.content(cells, self.prompt_column))
        return True
