"""A run folder whose settings and samples can be changed, as `tailrace rollout` does to grow it or score it again."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tailrace.runs import layout
from tailrace.runs.layout import Settings
from tailrace.runs.run import Run

if TYPE_CHECKING:
    from tailrace.batch import Batch


class RevisableRun(Run):
    """Opens a folder with whatever settings it holds, and leaves it to the caller to refuse them.

    `settings` are for a new folder.
    """

    def __init__(self, path: str | os.PathLike[str], *, settings: Settings) -> None:
        is_new = not os.path.exists(Path(path, layout.HEADER))  # noqa: PTH110  # Path's raises without permission
        super().__init__(path, settings=settings if is_new else layout.read_settings(Path(path)))

    @property
    def settings(self) -> Settings:
        return layout.read_settings(self._folder)

    def revise(self, settings: Settings) -> None:
        if settings != self.settings:
            layout.write_settings(self._folder, settings)

    def rewrite(self, change: Callable[["Batch"], "Batch"], settings: Callable[[], Settings]) -> None:
        """Replace every shard by `change` of it, and the settings by those after the last change: all or nothing.

        `change` keeps a shard's rows, since the journal has their number.
        """
        from tailrace.runs import shards

        try:
            shards.draft_changed(self._folder, change)
            layout.draft_settings(self._folder, settings())
            layout.swap_samples(self._folder)
        finally:
            with suppress(OSError):  # the next add or opening tries again
                self._clean_up()
