"""One episode's turns: messages to the next input, and sampled ids to a message."""

import copy
import hashlib
import json
import threading
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from tailrace._prompt_rows import ChatPrompt
from tailrace._vocabulary import MARKERS, Vocabulary, unescape
from tailrace.errors import InputError
from tailrace.rollout.chat.bridge import Bridge, Outline
from tailrace.rollout.chat.messages import ChatMessage, History, Message, pair_results, read_message, role_of
from tailrace.rollout.chat.replies import FORMATS, Parsed, Parser, split_reasoning
from tailrace.rollout.chat.template import Template, TemplateError
from tailrace.rollout.chat.tools import read_tools


class ChatFormat:
    """How a model's conversations are written and read. Threads and episodes share one.

    `tool_format` is the name of a format, a transformers response schema, or None to tell it from the template.
    """

    def __init__(self, tokenizer: Any, tool_format: str | Mapping[str, object] | None = None) -> None:
        self._tokenizer, self._name = tokenizer, getattr(tokenizer, "name_or_path", "") or "the tokenizer"
        self._parser: Parser | None = None
        self._bridges: dict[str, Bridge] = {}
        self._lock = threading.Lock()
        if isinstance(tool_format, Mapping):
            self._parser = Parser([tool_format], reads_all=True)
        elif isinstance(tool_format, str) and tool_format in FORMATS:
            self._parser = Parser.named(tool_format)
        elif tool_format is not None:
            wanted = f"one of {', '.join(FORMATS)} or a response schema"
            raise InputError(f"tool_format must be {wanted}, not {tool_format!r:.60}")
        self._is_given = tool_format is not None

    def bridge(self, template_kwargs: Mapping[str, object]) -> Bridge:
        key = repr(sorted(template_kwargs.items()))
        with self._lock:
            if key not in self._bridges:
                if len(self._bridges) >= 64:
                    del self._bridges[next(iter(self._bridges))]
                vocabulary = self._vocabulary
                apply = partial(
                    self._tokenizer.apply_chat_template, **vocabulary.escape_within(template_kwargs)
                )
                template = Template(apply, f"the chat template of {self._name}", self._source, vocabulary)
                self._bridges[key] = Bridge(template)
            return self._bridges[key]

    def parser(self, template: Template, tools: str) -> Parser | None:
        """None where replies are plain text: there are no tools, and the user named no format."""
        if self._parser is None and tools:
            own = getattr(self._tokenizer, "response_template", None)
            self._parser = Parser([own], reads_all=True) if own else Parser.detect(template)
        return self._parser if tools or self._is_given else None

    @cached_property
    def _source(self) -> str:
        if not (source := getattr(self._tokenizer, "chat_template", None)):
            raise TemplateError(f"{self._name} has no chat template")
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise TemplateError(f"chat messages need a fast tokenizer, and {self._name} is not one")
        return "".join(source.values()) if isinstance(source, dict) else str(source)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._source, MARKERS)


@dataclass(frozen=True, slots=True, repr=False)
class Context:
    """A turn's input. Only `ids` is for the caller."""

    ids: tuple[int, ...]
    ending: str  # the text of the last ids, from before the generation prompt
    history: History
    outline: Outline
    tools: str
    key: int  # the hash of `history`
    prefill: str = ""  # the start of the reply, with which `ids` end and `ending` does not


@dataclass(frozen=True, slots=True)
class _Turn:
    context: Context
    tokens: tuple[int, ...]
    message: Message
    stop: str  # the stop token, or "" if the message is not all that was sampled before one
    returned: ChatMessage  # the very dict that the agent got


class _ReadHistory(NamedTuple):
    """A history as it was given and as it was read. `keys[i]` is the hash of its first i messages."""

    given: list[object]
    history: History
    keys: tuple[int, ...]


class Conversation:
    """The turns of one episode, in any number of branches. Threads may share it."""

    def __init__(
        self, format: ChatFormat, prompt: ChatPrompt | None = None, ids: tuple[int, ...] = ()
    ) -> None:
        """`prompt` brings tools, template arguments and a prefill, and its own messages are encoded as `ids`."""
        self._format, self._prompt, self._prompt_ids = format, prompt or ChatPrompt([], templated=False), ids
        self._turns: dict[int, list[_Turn]] = {}  # by the key of the history that ends with them
        self._last = _ReadHistory([], (), (0,))

    @cached_property
    def _bridge(self) -> Bridge:
        return self._format.bridge(self._prompt.template_kwargs)

    def encode(self, messages: Sequence[object], tools: Sequence[object] | None = None) -> Context:
        """The input for the assistant's next turn. It continues the last turn's ids wherever the template allows."""
        schemas = read_tools(self._prompt.tools if tools is None else tools)
        _, history, keys = self._read(messages)
        at = next((at for at in reversed(range(len(history))) if history[at].role == "assistant"), None)
        turn = None if at is None else self._find(history[: at + 1], keys[at + 1], messages[at], schemas)
        glue = None
        if turn is not None and at is not None:
            # The history is taken as it was sampled, since the client may have left out the reasoning.
            history = (*turn.context.history, turn.message, *history[at + 1 :])
            outline = turn.context.outline.extended(history[at:])
            if turn.stop and at + 1 < len(history):
                glue = self._bridge.glue(history, at, turn.context.outline, schemas, turn.stop)
        else:
            outline = Outline().extended(history)
        # The prefill opens the turn that answers the prompt, and no later one.
        prefill = self._prompt.prefill if turn is None else ""
        if prefill and _count_replies(messages) != _count_replies(self._prompt.messages):
            prefill = ""
        if turn is not None and glue is not None:
            ending, ids = glue.text, turn.context.ids + (turn.tokens + glue.ids)
        else:
            ending, ids = self._bridge.fresh(history, schemas)
            if self._is_prompt(messages, schemas):
                ids = self._prompt_ids  # a render may differ from them, if the prompt came already templated
            elif prefill:
                ids = tuple(self._bridge.template.vocabulary.encode(ending + prefill))
        self._format.parser(self._bridge.template, schemas)  # fails now, rather than after the sampling
        return Context(ids, ending, history, outline, schemas, keys[-1], prefill)

    def reply(
        self, context: Context, tokens: Sequence[int], finish_reason: str, stop: Sequence[str] = ()
    ) -> ChatMessage:
        """The assistant's message for the sampled `tokens`, which are remembered for the next `encode`.

        Calls stay text in `content` if the turn was cut short, or if one is malformed: see `invalid_tool_calls`.
        """
        template = self._bridge.template
        tokens = tuple(map(int, tokens))
        end = template.vocabulary.control.get(tokens[-1], "") if tokens and finish_reason == "stop" else ""
        end = "" if end in template.vocabulary.markers else end
        text = template.vocabulary.decode(tokens[:-1] if end else tokens)
        spellings = {form for one in stop if one for form in (one, template.vocabulary.escape(one))}
        if cuts := [at for one in spellings if (at := text.find(one)) >= 0]:
            text, end = text[: min(cuts)], ""
        text = context.prefill + text

        reply = split_reasoning(text, context.ending, template.reasoning_tags)
        parser = self._format.parser(template, context.tools)
        if parser is not None and finish_reason == "stop":
            unparsed = Parsed(text) if parser.reads_all else reply
            parsed = parser.parse(unparsed, context.ending, end, template, context.tools)
            reply = reply._replace(malformed=parsed.malformed) if parsed.malformed else parsed

        calls = tuple(call._replace(id=_call_id(context, tokens, at)) for at, call in enumerate(reply.calls))
        message = Message("assistant", reply.content, reply.reasoning, calls)
        returned = _as_dict(message, reply.malformed)
        turn = _Turn(context, tokens, message, end, returned)
        self._turns.setdefault(hash((context.key, message.key())), []).append(turn)
        return returned

    def _is_prompt(self, messages: Sequence[object], tools: str) -> bool:
        prompt = self._prompt
        return prompt.templated and list(messages) == prompt.messages and tools == read_tools(prompt.tools)

    def _read(self, messages: Sequence[object]) -> _ReadHistory:
        if not (isinstance(messages, list | tuple) and messages):
            raise InputError(f"messages must be a list of at least one message, not {messages!r:.60}")
        # Usually the last history has only grown, and comparing is much cheaper than reading. The new part must
        # begin with an assistant message, since a tool's result is paired with the calls before it.
        given, history, keys = self._last
        known = len(given)
        grew = len(messages) > known and role_of(messages[known]) == "assistant"
        if not grew or list(messages[:known]) != given:
            given, history, keys, known = [], (), (0,), 0
        new, vocabulary = [], self._bridge.template.vocabulary
        for at in range(known, len(messages)):
            try:
                new.append(read_message(messages[at], vocabulary))
            except InputError as error:
                raise InputError(f"message {at}: {error}") from None
        new = pair_results(new)
        for message in new:
            keys += (hash((keys[-1], message.key())),)
        self._last = read = _ReadHistory([*given, *map(_copy, messages[known:])], (*history, *new), keys)
        return read

    def _find(self, history: History, key: int, last: object, tools: str) -> _Turn | None:
        """The turn that `history` ends with. Of several with the same text, the very one returned, or the latest."""
        turns = sorted(self._turns.get(key, ()), key=lambda turn: turn.returned is last)
        for turn in reversed(turns):
            sampled = (*turn.context.history, turn.message)
            if turn.context.tools == tools and (
                sampled == history or all(map(_same_reasoning, history, sampled))
            ):
                return turn
        return None


def _count_replies(messages: Sequence[object]) -> int:
    return sum(role_of(message) == "assistant" for message in messages)


def _same_reasoning(given: Message, sampled: Message) -> bool:
    """A client may leave a turn's reasoning out, but other reasoning makes it another turn."""
    return not given.reasoning or unescape(given.reasoning) == unescape(sampled.reasoning)


def _call_id(context: Context, tokens: tuple[int, ...], index: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    data = array("q", [len(context.ids), index, *tokens]).tobytes()
    return hashlib.blake2b(data, digest_size=5).hexdigest()[:9]


def _as_dict(message: Message, malformed: str) -> ChatMessage:
    returned: ChatMessage = {"role": "assistant", "content": unescape(message.content)}
    if message.reasoning:
        returned["reasoning_content"] = unescape(message.reasoning)
    if message.calls:
        returned["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": unescape(call.name), "arguments": json.loads(unescape(call.arguments))},
            }
            for call in message.calls
        ]
    if malformed:
        returned["invalid_tool_calls"] = [{"error": malformed}]
    return returned


def _copy(value: object) -> object:
    """The agent may edit its messages in place. This is several times faster than `deepcopy`."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value if isinstance(value, str | int | float | None) else copy.deepcopy(value)
