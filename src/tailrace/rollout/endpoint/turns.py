"""The turns that one key has asked for. A turn outlives its connection, so that a retry can take it over."""

import asyncio
import itertools
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace._dynamic import JsonObject
from tailrace.errors import LimitError
from tailrace.rollout.endpoint.errors import ApiError


class Reply(NamedTuple):
    """A turn as an assistant message, whose calls have dicts as `arguments`."""

    message: JsonObject
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    tools: str = ""  # as JSON, the schemas that were offered: the prompt's own, if the query had none


class Query(NamedTuple):
    """What a request asks of `Chat`, in either protocol."""

    messages: list[JsonObject]
    tools: list[JsonObject] | None
    max_tokens: int | None
    stop: Sequence[str]


Chat = Callable[[Query], Awaitable[Reply]]  # takes a turn, on any loop; raises InputError or LimitError


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # as JSON


class Answer(NamedTuple):
    """A `Reply` as both protocols send it. Every retry gets the same one."""

    id: str
    created: int
    content: str
    reasoning: str | None
    calls: list[Call]
    cut_short: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass(eq=False, slots=True)
class ServedTurn:
    """One turn, and the requests that have asked for it."""

    task: asyncio.Task[Answer | ApiError]
    waiting: int = 0  # how many of those requests are still connected
    delivered: bool = False

    def outcome(self) -> Answer | ApiError:
        return ApiError.of(LimitError("ended")) if self.task.cancelled() else self.task.result()


@dataclass(eq=False, slots=True)
class ServedEpisode:
    """An episode's turns, by the digest of their request. Only the server's loop touches them."""

    chat: Chat
    revoked: bool = False
    _asked: dict[bytes, list[ServedTurn]] = field(default_factory=dict)

    def join(self, digest: bytes, query: Query, *, retry: bool) -> ServedTurn:
        """Start a turn or, for a retry, find the one that it repeats.

        An agent may have sent one body three times at once, for three samples. If the second connection
        drops, the retry belongs to the turn that nobody has received and nobody waits for.
        """
        if self.revoked:
            raise ApiError.of(LimitError("ended"))
        same = self._asked.setdefault(digest, [])
        if not (retry and same):
            same.append(ServedTurn(asyncio.create_task(self._take(query))))
            return same[-1]
        return min(reversed(same), key=lambda one: (one.delivered, one.waiting))

    def revoke(self) -> None:
        self.revoked = True
        for turn in itertools.chain(*self._asked.values()):
            turn.task.cancel()
        self._asked.clear()

    async def _take(self, query: Query) -> Answer | ApiError:
        try:
            reply = await self.chat(query)
            content, calls = _content_and_calls(reply.message, query.tools or json.loads(reply.tools or "[]"))
            return Answer(
                id=secrets.token_hex(12),
                created=int(time.time()),
                content=content,
                reasoning=reply.message.get("reasoning_content"),
                calls=calls,
                cut_short=reply.finish_reason not in ("stop", "tool_calls"),
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=reply.completion_tokens,
            )
        except Exception as error:
            return ApiError.of(error)


def _content_and_calls(message: JsonObject, tools: list[JsonObject]) -> tuple[str, list[Call]]:
    """A turn that calls an unknown tool is all text, as one with a malformed call is.

    Frameworks raise on such a call, so the model's mistake would fail its group and never be scored.
    """
    content, made = message.get("content") or "", message.get("tool_calls") or []
    functions, offered = [call["function"] for call in made], {tool["function"]["name"] for tool in tools}
    if any(function["name"] not in offered for function in functions):
        return "\n".join(filter(None, [content, *map(_as_text, functions)])), []
    return content, [
        Call(call["id"], function["name"], _as_text(function["arguments"]))
        for call, function in zip(made, functions, strict=True)
    ]


def _as_text(value: object) -> str:
    # A model can write half of a surrogate pair, which UTF-8 cannot carry unless it stays an escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
