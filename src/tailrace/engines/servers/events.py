"""A stream of server-sent events, read into tokens and logprobs. It does no I/O."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from tailrace.rollout.engine import Request

Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0)]
# vLLM sends minus infinity as -9999, and in two of its modes sends logits.
Logprob = Annotated[float, msgspec.Meta(gt=-9999, le=0.01)]
Event = tuple[list[int], list[float], str | None]  # new tokens, their logprobs, and why the sample ended

# Our own reasons for an end, beside the servers' "stop", "length" and "abort".
STOP_STRING = "string"  # the server found a stop string
IGNORED_STOP = "ignored stop"  # the sample has a stop token, which the server runs past
LONGEST_EVENT = 2**26
_EMPTY = (b"", b"data: [DONE]")


class Refusal(Exception):
    """An error that came inside a stream. Its arguments are the message and the status."""


class Events:
    """The events of one request. All that one read brings become one result, since the driver pays for each."""

    def __init__(self, parse: Callable[[bytes, Request, int], Event], request: Request, budget: int) -> None:
        self.tokens: list[int] = []  # since the caller last emptied these two
        self.logprobs: list[float] = []
        self.reason: str | None = None
        self.last = b""  # the latest event
        self._parse, self._request, self._budget = parse, request, budget
        self._seen, self._rest = 0, b""

    def feed(self, data: bytes) -> None:
        """Raises `Refusal`, or `ValueError` if the stream cannot be used."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > LONGEST_EVENT:
            raise ValueError("an event has no end")
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):
                self.last = line[5:]
                if self.reason is None:
                    tokens, logprobs, self.reason = self._parse(self.last, self._request, self._seen)
                    if len(tokens) != len(logprobs):
                        raise ValueError(f"{len(tokens)} token ids came with {len(logprobs)} logprobs")
                    self._seen += len(tokens)
                    self.tokens += tokens
                    self.logprobs += logprobs
            elif self.reason is None and line.rstrip() not in _EMPTY and not line.startswith(b":"):
                raise ValueError("it is not a stream of events")  # skipping the line could lose a token
        if self._seen > self._budget:
            raise ValueError(f"{self._seen} tokens came for a budget of {self._budget}")

    @property
    def finish_reason(self) -> str:
        """Why the request ended, as the rollout must see it.

        A server must not cut a sample short. So its own cap on tokens, and a stop string that the rollout's
        tokenizer may not see, give "abort", after which the sample continues.
        """
        if self.reason in ("length", STOP_STRING):
            return "length" if self._seen == self._budget else "abort"
        return "stop" if self.reason == IGNORED_STOP else self.reason or "abort"
