"""Warnings about a data set, which would otherwise come once for each row."""

import logging

log = logging.getLogger("tailrace")


class WarnOnce:
    """Logs each message the first time only. Messages quote users' text with `repr`, so they are safe to print."""

    def __init__(self, source: str = "") -> None:
        self._prefix = source and f"{source if source.isprintable() else ascii(source)}: "
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            log.warning("%s%s", self._prefix, message)
