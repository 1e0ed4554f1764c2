"""HTTP to one server. Every error is worded here, so that none shows the API key."""

import asyncio
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

import msgspec

from tailrace.engines.servers.files import Share, shortage
from tailrace.errors import EngineError, InputError

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

IDLE_SECONDS = 2  # servers drop an idle connection after 5, and reusing it just then would look like a crash
READ_BYTES = 2**15  # asyncio asks for 256 KiB at each read, which malloc maps and unmaps every time
REFUSALS = (400, 413, 422)  # the request is at fault, and no retry can help
FIRST_RETRY, LONGEST_RETRY = 0.01, 1.0  # seconds between tries, while the driver can open no socket


def checked_url(url: str, variable: str) -> str:
    """The server's root. OpenAI's clients want `/v1` after it, so that is accepted too."""
    if not isinstance(url, str):
        raise InputError(f"a server's URL must be a string, not {type(url).__name__}")
    if any(mark in url for mark in "@?#"):  # not shown, since it may hold a secret
        raise InputError(f"a server's URL takes no password, query or fragment: put a key in {variable}")
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = url.isprintable() and " " not in url
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    raise InputError(f"a server's URL must look like http://HOST:PORT, not {url!r:.80}")


def checked_key(name: str, given: str | None, variable: str) -> str:
    key = os.environ.get(variable, "") if given is None else given
    if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise InputError(f"{name}, or {variable}, must be one line of ASCII")
    return key.strip()


@dataclass(frozen=True)
class Key:
    """A bearer token."""

    value: str = field(repr=False)
    advice: str  # for a server that refuses it
    routes: tuple[str, ...] | None = None  # None for all


class Unsent(Exception):
    """The driver could open no socket, and the call was not worth a wait. That says nothing of the server."""


class Link:
    """The connections to a server, from one `start` to the next `close`."""

    def __init__(self, url: str, keys: Sequence[Key], servers: int) -> None:
        """A route gets the first of `keys` that is for it."""
        import aiohttp

        self.share = Share(servers)
        self.shortage = ""  # why the latest try to open a socket failed, if the cause was on this machine
        self._reached, self._unconnected = False, aiohttp.ClientConnectorError
        self._url, self._keys = url, keys
        self.failures = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
        self.restart_reason = ""  # why the server may no longer be the one that was started
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(),  # none: deadlines are the pool's
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
        )

    async def open(
        self, path: str, body: object = None, *, wait: Callable[[], bool] = lambda: True
    ) -> "aiohttp.ClientResponse":
        """A GET, or with a body a POST. The caller releases the response, and reports `failures` to `broken`.

        If the driver can open no socket, it tries again for as long as `wait` says, then raises `Unsent`.
        """
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        url, delay = self._url + path, FIRST_RETRY
        headers = {"Authorization": f"Bearer {key}"} if (key := self._key_for(path).value) else None
        while True:
            if self._session.closed:
                raise self.error("it was closed")
            try:
                response = await self._session.request(
                    method, url, data=data, headers=headers, allow_redirects=False
                )
                break
            except self._unconnected as error:
                self.shortage = shortage(error, reachable=self._reached)
                if not self.shortage:
                    raise
                self.share.warn(self.shortage)
            if wait():
                await asyncio.sleep(delay)
                delay = min(2 * delay, LONGEST_RETRY)
            if not wait():
                raise Unsent
        self._reached, self.shortage = True, ""
        transport = response.connection and response.connection.transport
        if transport and hasattr(transport, "max_size"):
            transport.max_size = READ_BYTES
        return response

    async def fetch(self, path: str, body: object = None, *, wait: bool = True) -> tuple[int, bytes]:
        try:
            async with await self.open(path, body, wait=lambda: wait) as response:
                return response.status, await response.read()
        except self.failures as error:
            raise self.broken(error) from None

    async def call(self, path: str, body: object = None, wait: bool = True, refusable: bool = False) -> bytes:
        """The body of a 200. If the call is `refusable`, a status that blames it is an `InputError`."""
        status, data = await self.fetch(path, body, wait=wait)
        if status != 200:
            raise self.error(self.explain(path, status, data), status if refusable else None)
        return data

    async def read(self, path: str, reply: type[T], body: object = None) -> T:
        data = await self.call(path, body)
        try:
            return msgspec.json.decode(data, type=reply)
        except ValueError as error:
            raise self.error(f"{path} gave an unexpected reply ({error}); is it another server?") from None

    async def close(self) -> None:
        self.share.close()
        await self._session.close()

    @contextmanager
    def restart_on_failure(self, reason: str) -> Iterator[None]:
        """Anything but a refusal, a deadline included, leaves the server in an unknown state: `check` then fails."""
        try:
            yield
        except InputError:
            raise
        except BaseException:
            self.restart_reason = self.restart_reason or reason
            raise

    def explain(self, path: str, status: int, data: bytes) -> str:
        if status in (401, 403):
            return f"{path} answered {status}: {self._key_for(path).advice}"
        if 300 <= status < 400:
            return f"{path} answered {status}, and redirects are not followed: give the final URL"
        said: object = (text := data.decode(errors="replace"))
        with suppress(ValueError, RecursionError):
            said = json.loads(text)
        for name in ("error", "message"):
            said = said.get(name, said) if isinstance(said, dict) else said
        return f"{path} answered {status}: {said}"

    def broken(self, error: BaseException) -> Exception:
        cause = str(error) or type(error).__name__
        self.restart_reason = self.restart_reason or f"the connection failed: {cause}"
        return self.error(self.restart_reason)

    def error(self, text: str, status: object = None) -> Exception:
        # Any six characters of a key are masked, since a server's echo of it may be escaped or cut short.
        marks = [mark if mark.isprintable() else " " for mark in text[:500]]
        for key in {key.value for key in self._keys if key.value}:
            width = min(len(key), 6)
            for at in range(len(marks)):
                if len(piece := text[at : at + width]) == width and piece in key:
                    marks[at : at + width] = "*" * width
        return (InputError if status in REFUSALS else EngineError)(f"{self._url}: {''.join(marks)}")

    def _key_for(self, path: str) -> Key:
        return next(key for key in self._keys if key.routes is None or path in key.routes)
