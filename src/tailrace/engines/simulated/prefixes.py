"""What a cache keeps of sequences that have left it, in the room that the running ones leave."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

_MOST_PREFIXES = 1 << 16  # so that a cache of unlimited size does not grow for ever


class Reuse(NamedTuple):
    """A sequence's names in the cache. The simulator has no tokens to compare."""

    continues: Hashable = None  # what it begins with
    becomes: Hashable = None  # what it is kept as when it leaves
    prompt: Hashable = None  # what it shares with its siblings,
    prompt_tokens: int = 0  # which is this long


class Prefixes:
    def __init__(self) -> None:
        self.sizes: OrderedDict[Hashable, int] = OrderedDict()  # the least recently used first
        self._tokens = 0

    def take(self, name: Hashable) -> int:
        """Remove a prefix, since a running sequence now holds it. Returns the tokens that were left of it."""
        size = self.sizes.pop(name, 0)
        self._tokens -= size
        return size

    def keep(self, name: Hashable, size: int) -> None:
        if name is not None:
            self.take(name)
            self.sizes[name] = size
            self._tokens += size

    def trim(self, room: float) -> None:
        """The least recently used prefix loses its end first, so its beginning can still be found."""
        while self.sizes and (self._tokens > room or len(self.sizes) > _MOST_PREFIXES):
            name, size = next(iter(self.sizes.items()))
            if 0 < (excess := self._tokens - room) < size:
                self.sizes[name] -= int(excess)
                self._tokens -= int(excess)
            else:
                self.take(name)
