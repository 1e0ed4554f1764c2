"""The endpoint's address, its thread and its keys."""

import asyncio
import ipaddress
import re
import secrets
import socket
import threading
from contextlib import suppress
from typing import NamedTuple

from tailrace._files import raise_open_file_limit
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.endpoint.turns import Chat, ServedEpisode
from tailrace.rollout.threads import post

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_BACKLOG = 4096  # every open episode may connect at once
_CLOSE_SECONDS = 5.0


class Address(NamedTuple):
    host: str
    port: int  # 0 for a free one

    @staticmethod
    def parse(text: object) -> "Address":
        if text is None:
            return Address("127.0.0.1", 0)
        if isinstance(text, str):
            with suppress(ValueError):
                return Address(str(ipaddress.IPv6Address(text)), 0)
            match = _ADDRESS.fullmatch(text)
            # The system would read a bare "8000" as the host 0.0.31.64.
            if match and not (match["host"] or "").isdigit() and int(match["port"] or 0) < 2**16:
                return Address(match["v6"] or match["host"], int(match["port"] or 0))
        raise InputError(f'endpoint must be "HOST" or "HOST:PORT", such as "127.0.0.1:8000", not {text!r}')

    def url(self) -> str:
        """Another machine cannot connect to "every interface", so that becomes this machine's name."""
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server(tuple(self), family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError, TypeError) as error:
            where = f"{self.host}, port {self.port}"
            raise RolloutError(f"the endpoint cannot listen on {where}: {error}") from None


class Endpoint:
    """Serves episodes over HTTP, from the first `open` on. Every method is thread-safe.

    The server has a thread and a loop of its own, so an agent that blocks cannot stall it.
    """

    def __init__(self, address: str | None = None) -> None:
        self._address = Address.parse(address)
        self._episodes: dict[str, ServedEpisode] = {}  # by key
        self._lock = threading.Lock()
        self._server: _Server | None = None
        self._closed = False

    def open(self, chat: Chat) -> tuple[str, str]:
        """The base URL, and a new key whose requests go to `chat`."""
        key = f"tr-{secrets.token_hex(24)}"
        with self._lock:
            if self._closed:
                raise RolloutError("the endpoint has closed, with its rollout")
            if self._server is None:
                self._server = _Server(self._address, self._episodes)
            self._episodes[key] = ServedEpisode(chat)
            return self._server.url, key

    def revoke(self, api_key: str) -> None:
        """Refuse the key from now on, and cancel its turns."""
        episode = self._episodes.pop(api_key, None)
        if episode is not None and self._server is not None:
            post(self._server.loop, episode.revoke)

    def close(self) -> None:
        """Revoke every key and free the port."""
        with self._lock:
            self._closed = True
        for key in list(self._episodes):
            self.revoke(key)
        if self._server is not None:
            self._server.close()


class _Server:
    """Listens at once. Connections wait in the backlog while the thread imports aiohttp."""

    def __init__(self, address: Address, episodes: dict[str, ServedEpisode]) -> None:
        raise_open_file_limit()  # an episode holds both ends of a connection
        self._listener, self._episodes = address.listen(), episodes
        self.url = address._replace(port=self._listener.getsockname()[1]).url()
        self.loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="tailrace-endpoint", daemon=True)
        self._thread.start()

    def close(self) -> None:
        post(self.loop, self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            from tailrace.rollout.endpoint.routes import serve

            runner.run(serve(self._listener, _BACKLOG, self._episodes, self._closing))
