"""One version of the weights, and whether its folder still holds it."""

from contextlib import suppress
from pathlib import Path

SUFFIXES = (".safetensors", ".bin")


class Weights:
    """Known by identity. Those that engines start with, and those synced by the user, have no folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._stamps = _stamps(folder) if folder else set()

    def changed(self) -> bool:
        """Whether their files have been written again, as by a trainer that saves to the same folder."""
        return self.folder is not None and not self._stamps <= _stamps(self.folder)


def _stamps(folder: Path) -> set[tuple[str, int, int]]:
    with suppress(OSError):  # whether a folder will do is for the engines to say
        stats = {path.name: path.stat() for path in folder.iterdir() if path.suffix in SUFFIXES}
        return {(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return set()
