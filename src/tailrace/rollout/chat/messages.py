"""Chat messages as clients send them, in one form that compares and hashes."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tailrace._dynamic import Cell
from tailrace._vocabulary import Vocabulary, unescape
from tailrace.errors import InputError

# As users see it, in OpenAI's form: role, content, reasoning_content, tool_calls, tool_call_id and name.
ChatMessage = dict[str, Cell]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


class Message(NamedTuple):
    """A `ChatMessage` as it is held here. All its text is escaped."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    name: str = ""

    def key(self) -> object:
        """What stays the same when a client sends a reply back. Some leave out the reasoning, or trim the text."""
        if self.role != "assistant":
            return self
        calls = [(*call[:2], json.dumps(json.loads(call.arguments), sort_keys=True)) for call in self.calls]
        return unescape(self.content).strip(), *calls

    def shape(self) -> tuple[str, bool, bool, int]:
        """What a template is likely to branch on."""
        return self.role, bool(self.content.strip()), bool(self.reasoning), len(self.calls)


History = tuple[Message, ...]


def role_of(given: object) -> object:
    return given.get("role") if isinstance(given, Mapping) else getattr(given, "role", None)


def read_message(given: object, vocabulary: Vocabulary) -> Message:
    fields = _fields(given, "a message")
    role = fields.get("role")
    if not (isinstance(role, str) and role.replace("_", "").isalnum()):
        raise InputError(f"role must be a word such as user, assistant or tool, not {role!r:.60}")
    role = "system" if role == "developer" else role
    content = fields.get("content")
    if role == "tool" and _is_data(content):
        content = _json(content, "content")
    # The developer writes system and assistant messages, so <think> there is the control token, and elsewhere text.
    text = vocabulary.escape(_text(content, "content"), keep_markers=role in ("assistant", "system"))
    if role != "assistant":
        call_id, name = (vocabulary.escape(_text(fields.get(key), key)) for key in ("tool_call_id", "name"))
        return Message(role, text, call_id=call_id, name=name)

    reasoning = next((fields[key] for key in REASONING_KEYS if fields.get(key)), None)
    reasoning = vocabulary.escape(_text(reasoning, "reasoning_content"), keep_markers=True)
    calls = fields.get("tool_calls") or ()
    if not isinstance(calls, list | tuple):
        raise InputError(f"tool_calls must be a list, not {calls!r:.60}")
    return Message(role, text, reasoning.strip(), tuple(read_call(call, vocabulary) for call in calls))


def read_call(given: object, vocabulary: Vocabulary) -> Call:
    fields = _fields(given, "a tool call")
    function = _fields(fields.get("function") or fields, "a tool call's function")
    name, arguments = function.get("name"), function.get("arguments", function.get("parameters"))
    if not (isinstance(name, str) and name):
        raise InputError(f"a tool call needs a name, not {name!r:.60}")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"the arguments of {name} are not JSON: {error}") from None
    if not isinstance(arguments, dict | None):
        raise InputError(f"the arguments of {name} must be a JSON object, not {arguments!r:.60}")
    parts = _text(fields.get("id"), "id"), name, _json(arguments or {}, f"the arguments of {name}")
    return Call(*map(vocabulary.escape, parts))


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each turn's results in the order of its calls, since most templates pair them by position."""
    paired = list(messages)
    for at, message in enumerate(messages):
        if not message.calls:
            continue
        end = next((i for i in range(at + 1, len(paired)) if paired[i].role == "assistant"), len(paired))
        places = [i for i in range(at + 1, end) if paired[i].role == "tool"]
        waiting, answered = dict(enumerate(message.calls)), {}
        for result in sorted((paired[i] for i in places), key=lambda result: not result.call_id):
            fits = (i for i, call in waiting.items() if not result.call_id or call.id in ("", result.call_id))
            if (index := next(fits, None)) is None:
                raise InputError(
                    f"a tool result (tool_call_id {result.call_id or None!r}) answers none of the open calls: "
                    f"{[call.id or call.name for call in waiting.values()]}"
                )
            call = waiting.pop(index)
            answered[index] = result._replace(call_id=call.id or result.call_id, name=call.name)
        if waiting and answered and min(waiting) < max(answered):
            call = waiting[min(waiting)]
            raise InputError(f"the call {call.id or call.name} has no result, although a later call has one")
        for place, index in zip(places, sorted(answered), strict=True):
            paired[place] = answered[index]
    return paired


def _fields(given: object, what: str) -> Mapping[str, Cell]:
    if isinstance(given, Mapping):
        return given
    if hasattr(given, "model_dump"):
        return dict(given.model_dump())
    raise InputError(f"{what} must be a dict, not {given!r:.60}")


def _is_data(content: object) -> bool:
    """Whether a tool's result is data, rather than text or a list of parts."""
    if isinstance(content, list):
        return not any(
            "type" in part if isinstance(part, dict) else hasattr(part, "type") for part in content
        )
    return isinstance(content, dict | int | float)


def _text(given: object, what: str) -> str:
    if given is None or isinstance(given, str):
        return given or ""
    if not isinstance(given, list | tuple):
        raise InputError(f"{what} must be text or a list of text parts, not {given!r:.60}")
    texts = []
    for part in given:
        fields = {"text": part} if isinstance(part, str) else _fields(part, f"a part of {what}")
        if (kind := fields.get("type", "text")) not in _TEXT_PARTS or not isinstance(fields.get("text"), str):
            raise InputError(f"{what} has a part of type {kind!r:.60} without text; only text is supported")
        texts.append(fields["text"])
    return "\n".join(texts)


def _json(value: object, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} cannot be written as JSON: {error}") from None
