"""Tokens as they are sampled: their seed, the requests that make them, and the strings that stop them."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tailrace.errors import EngineError, InputError
from tailrace.rollout.core.records import Turn
from tailrace.rollout.engine import Request, Result, Sampling


class Tokenizer(Protocol):
    """What a rollout needs of a transformers tokenizer."""

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str: ...


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 1


def checked_tokens(
    name: str, given: object, vocabulary: int | None, *, empty: bool = False
) -> tuple[int, ...]:
    try:
        tokens = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except ValueError:
        tokens = np.asarray(None)
    if tokens.shape == (0,):
        if empty:
            return ()
        raise InputError(f"{name} is empty")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError(f"{name} must be a list of token ids, not {given!r:.60}")
    ids = tuple(tokens.tolist())
    low, high = (min(ids), max(ids)) if len(ids) < 64 else (int(tokens.min()), int(tokens.max()))
    if low < 0 or (vocabulary is not None and high >= vocabulary):
        raise InputError(f"{name} has token {low if low < 0 else high}, which is outside the vocabulary")
    return ids


@dataclass(eq=False, slots=True)
class Chain:
    """One row of a batch: a prompt and the tokens that follow it."""

    prompt: Sequence[int]
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    versions: list[tuple[int, int]] = field(default_factory=list)  # (weights, the offset where they begin)
    finish_reason: str | None = None
    engine: int = -1
    turns: int = 1
    text: str | None = None  # its tokens, once they have been decoded

    def mark(self, version: int) -> None:
        """Note that the tokens from here on come from this version of the weights."""
        if not self.versions or self.versions[-1][0] != version:
            self.versions.append((version, len(self.tokens)))

    def extend(self, glue: Sequence[int], version: int, turn: "Chain") -> None:
        """Add `glue`, the tokens between two turns that the model did not write, and then the later turn."""
        if glue:
            self.mark(version)
            self.tokens.extend(glue)
            self.logprobs.frombytes(bytes(len(glue) * self.logprobs.itemsize))
        self.versions += [(weights, len(self.tokens) + offset) for weights, offset in turn.versions]
        self.tokens += turn.tokens
        self.logprobs += turn.logprobs
        self.engine, self.turns = turn.engine, self.turns + 1

    def spans(self) -> list[tuple[int, int]]:
        """(version, count of tokens) along the response: `versions` [(3, 0), (4, 5)] of 7 give [(3, 5), (4, 2)]."""
        ends = [*(offset for _, offset in self.versions), len(self.tokens)][1:]
        return [(version, end - offset) for (version, offset), end in zip(self.versions, ends, strict=True)]

    def decoded(self, tokenizer: Tokenizer) -> str:
        if self.text is None:
            self.text = tokenizer.decode(self.tokens.tolist(), skip_special_tokens=True)
        return self.text


@dataclass(eq=False, slots=True)
class Completion:
    """The tokens of a turn, of which the scheduler knows only the number. They outlive an interrupted request."""

    turn: Turn
    chain: Chain
    seed: int
    sampling: Sampling
    tokenizer: Tokenizer | None
    finished: Callable[[Turn], object]  # called once the turn has its finish reason

    def request(self, request_id: str, interval: int, known: dict[int, int]) -> Request:
        """The request for the rest of the turn. `known` interns token ids, which then cost 8 bytes each, not 40."""
        chain, tokens = self.chain, self.chain.tokens
        return Request(
            id=request_id,
            tokens=(*chain.prompt, *map(known.setdefault, tokens, tokens)) if tokens else chain.prompt,
            budget=self.turn.budget - len(tokens),
            seed=self.seed,
            offset=len(tokens),
            sampling=self.sampling,
            interval=interval,
        )

    def add(self, result: Result) -> bool:
        """Take a result's tokens. Returns whether one of them completed a stop string, and so was the last."""
        chain, before, count = self.chain, len(self.chain.tokens), len(result.tokens)
        if count != len(result.logprobs) or before + count > self.turn.budget:
            raise EngineError(
                f"it sent {count} tokens and {len(result.logprobs)} logprobs, "
                f"with {self.turn.budget - before} left in the budget"
            )
        tokens, logprobs = _array("q", result.tokens), _array("f", result.logprobs)
        end = self._stop(tokens) if self.sampling.stop else None
        chain.tokens += tokens if end is None else tokens[:end]
        chain.logprobs += logprobs if end is None else logprobs[:end]
        return end is not None

    def _stop(self, new: "array[int]") -> int | None:
        """How many of the new tokens it takes to complete a stop string, if they do.

        With "</a>" and the tokens "x<" so far, the new ones "/a", ">y", "z" give 2. A string can reach back over
        no more tokens than it has bytes, so only those are decoded again, whatever request they came from.
        """
        tokenizer, stops = self.tokenizer, self.sampling.stop
        assert tokenizer is not None
        earlier = self.chain.tokens[-max(len(stop.encode()) for stop in stops) - 1 :]

        def stopped(count: int) -> bool:
            text = tokenizer.decode((earlier + new[:count]).tolist(), skip_special_tokens=False)
            return any(stop in text for stop in stops)

        # If the last token ends inside a character, some decoders garble up to three bytes before it too.
        if not any(map(stopped, {len(new), *range(max(len(new) - 3, 1), len(new))})):
            return None
        return next(count for count in range(1, len(new) + 1) if stopped(count))


def _array(code: str, values: Sequence[float]) -> "array[Any]":
    plain = values.astype(code, copy=False).tobytes() if isinstance(values, np.ndarray) else values
    return array(code, plain)
