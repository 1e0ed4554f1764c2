"""Which sequence holds which page of the cache. This is bookkeeping alone: `attention` has the tensors.

A full page is named by a digest of every token from the start of its sequence to its own end. Sequences that
begin alike so find the same pages, and share them. A page that nobody holds keeps its name until its room is
needed, least recently used first.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Row:
    """One sequence. The first `cached` of its tokens have been read into its pages."""

    tokens: list[int]
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of its pages have been offered to other rows
    _digests: list[bytes] = field(default_factory=list)

    def digest(self, index: int) -> bytes:
        """The name of its page number `index`."""
        while (done := len(self._digests)) <= index:
            before = self._digests[-1] if done else b""
            tokens = array("q", self.tokens[done * PAGE : (done + 1) * PAGE]).tobytes()
            self._digests.append(hashlib.blake2b(before + tokens, digest_size=16).digest())
        return self._digests[index]


class Cache:
    """Pages 1 to `size`. Page 0 belongs to nobody, so that padding can point at it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(range(size, 0, -1))  # a stack, so that few distinct pages are ever touched
        self._kept: OrderedDict[int, None] = OrderedDict()  # named but not held, least recently used first
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._fresh: list[int] = []

    @property
    def room(self) -> int:
        """The pages that nobody holds."""
        return len(self._empty) + len(self._kept)

    def admit(self, row: Row, *, spare: int = 0, share: bool = True) -> bool:
        """Give a row pages for all its tokens, if `spare` pages remain. Set how many it finds cached."""
        found: list[int] = []
        # The last token is always read again, since its logits are needed.
        for index in range((len(row.tokens) - 1) // PAGE if share else 0):
            if (page := self._pages.get(row.digest(index))) is None:
                break
            found.append(page)
        held = sum(page in self._holders for page in found)
        if pages_for(len(row.tokens)) - held + spare > self.room:
            return False
        for page in found:
            self._kept.pop(page, None)
        self._holders.update(found)
        row.pages, row.published, row.cached = found, len(found), len(found) * PAGE
        return self.grow(row, len(row.tokens))

    def grow(self, row: Row, length: int) -> bool:
        """Give a row pages for `length` tokens, or else none."""
        missing = pages_for(length) - len(row.pages)
        if missing > self.room:
            return False
        for _ in range(missing):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._kept.popitem(last=False)
                del self._pages[self._digests.pop(page)]
            self._holders[page] = 1
            self._fresh.append(page)
            row.pages.append(page)
        return True

    def publish(self, row: Row, length: int) -> None:
        """Name the full pages among a row's first `length` tokens, which are read by the end of this step."""
        while row.published < length // PAGE:
            page, digest = row.pages[row.published], row.digest(row.published)
            if self._pages.setdefault(digest, page) == page:
                self._digests[page] = digest
            row.published += 1

    def release(self, row: Row) -> None:
        self.publish(row, row.cached)
        # Last page first: it is then the first to be reused, and a page is useless without those before it.
        for page in reversed(row.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digests:
                    self._kept[page] = None
                else:
                    self._empty.append(page)
        row.pages, row.published, row.cached = [], 0, 0

    def forget(self) -> None:
        """Take every page's name away. Rows keep the pages that they hold."""
        self._empty += self._kept
        self._kept.clear()
        self._pages.clear()
        self._digests.clear()

    def take_fresh(self) -> list[int]:
        """The pages that were given out since the last call. They still hold what their last owner wrote."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def audit(self, rows: Iterable[Row]) -> None:
        """Check the counts against all the rows that hold pages. The cost does not grow with the cache."""
        held = Counter(page for row in rows for page in row.pages)
        assert held == self._holders, "a page has a lost holder"
        assert self.room + len(self._holders) == self.size, "a page is lost, or counted twice"
        named = len(self._kept) + sum(page in self._digests for page in self._holders)
        assert len(self._pages) == len(self._digests) == named, "an empty page has a name"
