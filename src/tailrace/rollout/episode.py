"""`Episode`: what an agent holds. Its methods run on the agent's side, and hand each turn to the engines' loop."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from tailrace._dynamic import Row
from tailrace.errors import InputError
from tailrace.rollout.chain import Chain, Tokenizer
from tailrace.rollout.chat import ChatMessage, Conversation, TemplateError
from tailrace.rollout.coroutines import wake
from tailrace.rollout.endpoint import Chat, Query, Reply
from tailrace.rollout.engine import Sampling, checked_sampling

T = TypeVar("T")
OnTurn = Callable[[Chain | Exception], None]  # gets a finished turn or its error, and identifies that turn


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn. `finish_reason` is "stop" or "length"."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    _tokenizer: Tokenizer | None

    @cached_property
    def text(self) -> str:
        """The tokens decoded, without special ones."""
        if self._tokenizer is None:
            raise InputError("a turn has text only if the Rollout is given a `tokenizer`")
        return self._tokenizer.decode(self.tokens, skip_special_tokens=True)


class Runner(Protocol):
    """What an `Episode` needs of the rollout. Any thread may call it."""

    def submit(self, ids: tuple[int, ...], sampling: Sampling, on_turn: OnTurn) -> None: ...
    def cancel(self, on_turn: OnTurn) -> None: ...
    def fail(self, reason: str) -> None: ...
    def messages(self) -> list[ChatMessage]: ...
    def conversation(self) -> Conversation: ...
    def credentials(self, chat: Chat) -> tuple[str, str]: ...


class Episode:
    """One sample of a prompt, as the agent sees it.

        async def agent(episode, row):
            reply = await episode.chat(episode.messages, tools=[add])
            return float(row["answer"] in reply["content"])

    In a plain function, `chat` and `sample` block, and need no `await`. Both raise `LimitError` once a limit is
    spent, which the agent need not catch. `id` is that of the episode's first row. What the agent puts in
    `columns` is added to its rows, also where a limit ends it before it can return anything.
    """

    def __init__(
        self, id: str, prompt: Sequence[int], sampling: Sampling, tokenizer: Tokenizer | None, runner: Runner
    ) -> None:
        self.id, self.prompt_ids, self.sampling = id, list(prompt), sampling
        self.columns: Row = {}
        self._tokenizer, self._runner = tokenizer, runner

    @cached_property
    def messages(self) -> list[ChatMessage]:
        """The prompt as chat messages."""
        return self._runner.messages()

    @property
    def base_url(self) -> str:
        """For an OpenAI client. The endpoint starts when an episode first asks for this."""
        return self._runner.credentials(self._serve)[0]

    @property
    def api_key(self) -> str:
        """Opens this episode alone, and only while it runs."""
        return self._runner.credentials(self._serve)[1]

    def sample(self, token_ids: Sequence[int], sampling: Sampling | None = None) -> Any:
        """A `Turn` that follows `token_ids`. If they continue an earlier turn's tokens, both share a row.

        So after `turn = await episode.sample(ids)`, go on with `[*ids, *turn.tokens, *observation_ids]`.
        """
        return _awaitable_or_result(self._sample(_as_tuple(token_ids), self._checked(sampling)))

    def chat(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Callable[..., object] | Mapping[str, object]] | None = None,
        sampling: Sampling | None = None,
    ) -> Any:
        """The assistant's next message, with `tool_calls` if it made any. `tools` are functions or JSON schemas.

        Without `tools`, the prompt's own are offered. The first reply begins with the prompt's prefill.
        """

        async def message() -> ChatMessage:
            return (await self._chat(messages, tools, checked)).message

        checked = self._checked(sampling)
        return _awaitable_or_result(message())

    def _checked(self, sampling: Sampling | None) -> Sampling:
        return checked_sampling(sampling, self.sampling, self._tokenizer is not None)

    async def _sample(self, ids: tuple[int, ...], sampling: Sampling) -> Turn:
        turn = await self._awaited(ids, sampling) if _in_loop() else self._blocked(ids, sampling)
        if isinstance(turn, Exception):
            raise turn
        assert turn.finish_reason is not None
        return Turn(turn.tokens.tolist(), turn.logprobs.tolist(), turn.finish_reason, self._tokenizer)

    async def _awaited(self, ids: tuple[int, ...], sampling: Sampling) -> Chain | Exception:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Chain | Exception] = loop.create_future()

        def on_turn(outcome: Chain | Exception) -> None:
            wake(loop, lambda: None if future.done() else future.set_result(outcome))

        self._runner.submit(ids, sampling, on_turn)
        try:
            return await future
        except asyncio.CancelledError:
            self._runner.cancel(on_turn)
            raise

    def _blocked(self, ids: tuple[int, ...], sampling: Sampling) -> Chain | Exception:
        outcomes: SimpleQueue[Chain | Exception] = SimpleQueue()
        self._runner.submit(ids, sampling, outcomes.put)
        return outcomes.get()

    async def _chat(
        self, messages: Sequence[object], tools: Sequence[object] | None, sampling: Sampling
    ) -> Reply:
        conversation = self._runner.conversation()
        try:
            context = conversation.encode(messages, tools)
        except TemplateError as error:
            self._runner.fail(str(error))  # a client may swallow the error, and the episode would be scored
            raise
        turn = await self._sample(context.ids, sampling)
        message = conversation.reply(context, turn.tokens, turn.finish_reason, stop=sampling.stop)
        return Reply(message, turn.finish_reason, len(context.ids), len(turn.tokens), context.tools)

    async def _serve(self, query: Query) -> Reply:
        """A client of the endpoint may shorten a turn, and has no other say in its sampling."""
        own, (messages, tools, max_tokens, stop) = self.sampling, query
        most = min(max_tokens or own.max_new_tokens, own.max_new_tokens)
        if most < own.max_new_tokens or stop:
            own = replace(own, max_new_tokens=most, stop=(*own.stop, *stop))
        return await self._chat(messages, tools, own)


def _as_tuple(token_ids: object) -> tuple[int, ...]:
    ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
        raise InputError(f"sample takes a list of token ids, not {token_ids!r:.60}: for text, use chat")
    return tuple(ids)


def _in_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _awaitable_or_result(work: Coroutine[object, None, T]) -> T | Coroutine[object, None, T]:
    """The coroutine itself for async code, and its result for plain code, in which it blocks and never yields."""
    if _in_loop():
        return work
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("it awaited outside a loop")
