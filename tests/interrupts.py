"""A way to act when a broadcast is exactly half done."""

from contextlib import contextmanager
from unittest import mock

from tailrace.engines.servers import broadcast


@contextmanager
def halfway(act=lambda sender: sender.kill(), *, go_on=False):
    """In this block a broadcast sends half of its buckets, calls `act` with the sender, and may `go_on`."""

    async def tell(self, message):
        if len(message) == 2:
            path, buckets = message
            assert len(buckets) > 3
            await told(self, [path, buckets[: len(buckets) // 2]])
            self.rest = [path, buckets[len(buckets) // 2 :]]
        else:
            await told(self, message)

    async def hear(self):
        line = await heard(self)
        if rest := vars(self).pop("rest", None):
            act(self._child)
            if go_on:
                await told(self, rest)
            return await heard(self)
        return line

    told, heard = broadcast.Broadcast._tell, broadcast.Broadcast._hear
    with (
        mock.patch.multiple(broadcast.Broadcast, _tell=tell, _hear=hear),
        mock.patch.object(broadcast, "BUCKET_BYTES", 1),
    ):
        yield
