"""A prompt's cell as text, token ids or chat messages, and a row's tools, in the one form that templates take."""

import json
import re
from contextlib import suppress
from typing import TypeGuard

from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError
from tailrace.prompts.cells import (
    MEDIA_NAME,
    as_text,
    checked_text,
    listed,
    media_error,
    parsed,
    without_nulls,
)

Content = str | list[int] | list[Row]

# Other formats' names for a role, and for a message's keys. Many templates drop a role that they do not know.
ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function", "function_response", "observation"], "tool"),
}
KEYS = {"from": "role", "value": "content"}  # ShareGPT
PART_KEYS = ("text", "value", "content")  # where a part of a message's content keeps its text
REQUEST_KEYS = ("input", "messages")  # where a request to OpenAI's API keeps its chat
_LISTED_DICTS = re.compile(r"""\s*\[\s*(\[\s*)?\{\s*\\?["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)\\?["']\s*:""")


def read_content(cell: Cell, *, ids: bool = False, from_arrow: bool = False) -> Content:
    """With `ids`, text is a list of token ids. With `from_arrow`, a null among a call's arguments is padding."""
    if isinstance(cell, str):
        if not cell.strip():
            raise InputError("the prompt is empty")
        if ids:
            cell = _token_ids(cell)
        elif not holds_chat(cell):
            return checked_text(cell)
        elif isinstance(cell := parsed(checked_text(cell)), str):
            raise InputError(f"this looks like chat messages, but is not whole JSON: {cell!r:.60}")
    cell = listed(cell)
    if isinstance(cell, dict) and "role" in cell:
        cell = [cell]
    elif isinstance(cell, list) and len(cell) == 1 and isinstance(listed(cell[0]), list) and holds_chat(cell):
        cell = listed(cell[0])  # BFCL has a list of messages for each turn
    if not isinstance(cell, list | None):
        raise InputError(f"a prompt must be text, chat messages or token ids, not {cell!r:.60}")
    if not cell:
        raise InputError("the prompt is empty")
    if all(type(token) is int for token in cell):
        return cell
    messages: list[Row] = []
    # The last message may have a `ground_truth` in place of its text, as in Open-Reasoner-Zero.
    for given in cell[:-1] if _is_assistants(cell[-1]) else cell:
        _add_message(messages, given, from_arrow)
    while messages and messages[-1]["role"] == "assistant":  # the answer, which the model must not see
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise InputError("the prompt is empty" if messages else "the chat holds only an answer")
    return messages


def holds_chat(cell: Cell) -> bool:
    """Whether a cell is chat messages, or text that spells them."""
    if isinstance(cell, str):
        return bool(_LISTED_DICTS.match(cell) and _ROLE_KEY.search(cell))
    first = cell
    while isinstance(items := listed(first), list) and items:
        first = items[0]
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def request_input(cell: Cell) -> Cell:
    """The prompt within a request to OpenAI's API. Any other cell stays."""
    request = parsed(cell)
    keys = REQUEST_KEYS if isinstance(request, dict) else ()
    return next((request[key] for key in keys if request.get(key) is not None), cell)


def is_chat(content: Content) -> TypeGuard[list[Row]]:
    return isinstance(content[0], dict)


def as_messages(content: Content) -> list[Row]:
    return content if is_chat(content) else [{"role": "user", "content": content}]


def question_of(content: Content) -> str:
    """The text that the model is to answer: of a chat, its last user's message."""
    messages = as_messages(content)
    return str(messages[_question_index(messages)]["content"])


def with_question(content: Content, text: str) -> Content:
    """With `text` in place of `question_of(content)`."""
    if not is_chat(content):
        return checked_text(text)
    at = _question_index(content)
    return [*content[:at], content[at] | {"content": checked_text(text)}, *content[at + 1 :]]


def with_system(messages: list[Row], system: str) -> list[Row]:
    """`system` goes before the chat's own system text, in one message, since many templates take only one."""
    if not system:
        return messages
    first = messages[0]
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if f"{first['content'].strip()}\n".startswith(f"{system.strip()}\n"):  # the chat has it already
        return messages
    return [first | {"content": "\n\n".join(filter(None, [system, first["content"]]))}, *messages[1:]]


def with_arguments(call: Row, arguments: Cell) -> Row:
    return call | {"function": call["function"] | {"arguments": arguments}}


def read_system(cell: Cell) -> str:
    """A system message's text, which Anthropic's API has as a list of parts. Empty for any other data."""
    if isinstance(cell, str) and not _LISTED_DICTS.match(cell):
        return cell
    texts = [_first_text(part) if isinstance(part, dict) else part for part in _items(cell)]
    joined = "\n\n".join(text for text in texts if isinstance(text, str))
    return joined or (cell if isinstance(cell, str) else "")


def read_tools(cell: Cell) -> list[Row] | None:
    """OpenAI's schemas of functions. None if the cell holds something else, such as the tools' names."""
    tools = []
    for tool in _items(cell):
        tool = without_nulls(parsed(tool), keep=("default", "const"))
        if isinstance(tool, dict) and "function" not in tool:  # the Responses API has no such level
            schema = {key: item for key, item in tool.items() if key not in ("type", "strict")}
            tool = {"type": "function", "function": schema}
        function = tool["function"] if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and function.get("name")):
            return None
        if "input_schema" in function:  # Anthropic's name
            function.setdefault("parameters", function.pop("input_schema"))
        if isinstance(function.get("parameters"), str):
            function["parameters"] = parsed(function["parameters"])
        tools.append(tool)
    return tools


def _items(cell: Cell) -> list[Cell]:
    """A list's items, or any other cell as the only one."""
    return given if isinstance(given := parsed(cell), list) else [given]


def _filled_keys(cell: Cell) -> Row:
    """Arrow gives each message the keys of all, as nulls, and templates ask whether a key is there."""
    return {key: item for key, item in cell.items() if item is not None} if type(cell) is dict else {}


def _question_index(messages: list[Row]) -> int:
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    return users[-1] if users else len(messages) - 1


def _is_assistants(message: Cell) -> bool:
    return isinstance(message, dict) and (message.get("role") or message.get("from")) == "assistant"


def _token_ids(text: str) -> list[int]:
    if not re.fullmatch(r"\[?[\d,\s]*\]?", text.strip(), re.ASCII):
        raise InputError(f"token ids must be whole numbers, not {text!r:.60}")
    return [int(token) for token in re.findall(r"\d{1,18}", text)]


def _add_message(messages: list[Row], given: Cell, from_arrow: bool) -> None:
    message = _filled_keys(given)
    if not (len(message) == 2 and "role" in message and "content" in message):
        kind = message.get("type")
        if kind == "reasoning":  # of an earlier turn, which templates leave out as well
            return
        message = _from_other_formats(message, from_arrow)
        if kind == "function_call" and messages and messages[-1]["role"] == "assistant":
            # The Responses API has an item for each call of one turn.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            return
    if not (isinstance(message.get("role"), str) and ("content" in message or "tool_calls" in message)):
        raise InputError(f"a chat message needs `role` and `content`, not {given!r:.60}")
    role = message["role"].strip().lower()
    if role == "function_call":  # ShareGPT has the calls as the text of a turn
        role, message = "assistant", {"tool_calls": _calls(message.get("content"), from_arrow)}
    role = ROLES.get(role, role)
    messages.append(message | {"role": role, "content": _text_of(message.get("content", ""), role)})


def _from_other_formats(message: Row, from_arrow: bool) -> Row:
    """A message that has more than a role and content, or other names for them."""
    if key := next((key for key in message if MEDIA_NAME.fullmatch(str(key)) and message[key]), None):
        raise media_error(f"a message's {key!r}")
    kind, call_id = message.get("type"), message.get("call_id")
    if kind == "function_call":
        call = {"id": call_id, "name": message.get("name"), "arguments": message.get("arguments")}
        message = {"role": "assistant", "tool_calls": [call]}
    elif kind == "function_call_output":
        output = message.get("output", "")
        message = {"role": "tool", "content": output, "tool_call_id": message.get("call_id", "")}
    for theirs, ours in KEYS.items():
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    given = listed(message.pop("tool_calls", None)) or message.pop("function_call", None)
    if given and (calls := _calls(given, from_arrow)):
        message["tool_calls"] = calls
    return message


def _calls(cell: Cell, from_arrow: bool) -> list[Row]:
    """With arguments as a dict, which OpenAI's format has as JSON text."""
    calls = []
    for call in map(_filled_keys, _items(cell)):
        if "function" not in call:
            function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
            call |= {"type": "function", "function": function}
        if not (isinstance(call["function"], dict) and call["function"].get("name")):
            raise InputError(f"a tool call needs a function's `name` and `arguments`, not {cell!r:.60}")
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # a chat may show a model's broken call
                arguments = json.loads(arguments)
        elif from_arrow:
            arguments = without_nulls(arguments)
        calls.append(with_arguments(call, arguments))
    return calls


def _text_of(content: Cell, role: str) -> str:
    if isinstance(content, str):
        return checked_text(content)
    parts = [_text_of_part(part) for part in given] if isinstance(given := listed(content), list) else [None]
    if all(isinstance(part, str) for part in parts):
        return checked_text("".join(map(str, parts)))
    if role == "tool":  # a result may be any data
        return checked_text(as_text(content))
    raise InputError(f"a message's content must be text, not {content!r:.60}")


def _text_of_part(part: Cell) -> Cell:
    if not isinstance(part, dict):
        return part
    if not str(part.get("type") or "text").endswith("text"):
        raise media_error(f"a part of type {part['type']!r:.40}")
    return _first_text(part)


def _first_text(part: Row) -> Cell:
    return next((part[key] for key in PART_KEYS if part.get(key) is not None), None)
