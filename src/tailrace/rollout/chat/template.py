"""A tokenizer's chat template, run on escaped messages, and checked for what it loses."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from tailrace._dynamic import Row
from tailrace._vocabulary import MARK, Vocabulary
from tailrace.errors import InputError
from tailrace.rollout.chat.messages import REASONING_KEYS, Call, ChatMessage, History, Message
from tailrace.rollout.chat.tools import read_tools

REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
LABEL = re.compile(f"{MARK}[a-z]+[0-9.]*{MARK}")

# A small conversation, whose render shows how a template writes tools and calls.
QUESTION = Message("user", "Where?")
CALL = Call("call00001", "find", '{"city": "Oslo"}')
CALLING = Message("assistant", "", calls=(CALL,))
_DESCRIPTION, _CITY = "Finds a city.", {"city": {"type": "string", "description": "A city."}}
_PARAMETERS = {"type": "object", "properties": _CITY, "required": ["city"]}
TOOLS = read_tools([{"name": "find", "description": _DESCRIPTION, "parameters": _PARAMETERS}])


class TemplateError(InputError):
    """The chat template refuses a conversation, or would lose a part of it."""


def label(kind: str, at: object = "") -> str:
    """Text that no message holds, by which a part of a message is found in a render."""
    return f"{MARK}{kind}{at}{MARK}"


def labelled(message: Message, at: int) -> Message:
    """The message at index `at`, with labels for all that it says."""
    content = label("text", at) if message.content.strip() or not message.calls else ""
    if message.role == "assistant" and any(close in message.content for _, close in REASONING_TAGS):
        # Reasoning within the content stays, since a template may split the content at its closing tag.
        content = label("opening", at) + message.content + content
    calls = tuple(
        call._replace(arguments=f'{{"x": "{label("call", f"{at}.{index}")}"}}')
        for index, call in enumerate(message.calls)
    )
    reasoning = message.reasoning and label("reasoning", at)
    return message._replace(content=content, reasoning=reasoning, calls=calls)


class Template:
    """The template with one set of keyword arguments. `tools` is always the JSON text from `read_tools`."""

    def __init__(self, apply: Callable[..., str], name: str, source: str, vocabulary: Vocabulary) -> None:
        """`apply` is the tokenizer's `apply_chat_template`, and `source` the template's own text."""
        self._apply_template, self.name, self.vocabulary = apply, name, vocabulary
        known = (
            (opening, closing)
            for opening, closing in REASONING_TAGS
            if opening in source or closing in source or closing in vocabulary.spellings
        )
        self.reasoning_tags = next(known, None)
        self.schemas = lru_cache(256)(self._schemas)
        self._checked: set[object] = set()

    def render(self, messages: Sequence[Message], tools: str, *, prompt: bool = True) -> str:
        return self._apply([self._as_dict(message) for message in messages], tools, prompt)

    def check(self, history: History, tools: str) -> None:
        """Raises if a conversation of this shape loses anything but what the assistant said and thought."""
        shape = bool(tools), *(message.shape() for message in history)
        if shape in self._checked:
            return
        messages = [labelled(message, at) for at, message in enumerate(history)]
        text = self.render(messages, tools and TOOLS)
        advice = "use a template that supports tools, or describe and call them in plain text"
        if tools and _DESCRIPTION not in text:
            raise TemplateError(f"{self.name} leaves out the tools; {advice}")
        for at, message in enumerate(history):
            for index, call in enumerate(message.calls):
                if label("call", f"{at}.{index}") not in text:
                    lost = f"call of {call.name}"
                    raise TemplateError(f"{self.name} leaves out the {lost} in message {at}; {advice}")
            if message.role != "assistant" and label("text", at) not in text:
                lost = "tool's result" if message.role == "tool" else f"{message.role} text"
                raise TemplateError(f"{self.name} leaves out the {lost} in message {at}")
        if len(self._checked) >= 1024:
            self._checked.clear()
        self._checked.add(shape)

    def _schemas(self, tools: str) -> list[Row] | None:
        return json.loads(self.vocabulary.escape(tools)) if tools else None

    def _apply(self, messages: list[ChatMessage], tools: str, prompt: bool) -> str:
        try:
            schemas = self.schemas(tools)
            return self._apply_template(messages, tools=schemas, add_generation_prompt=prompt, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(f"{self.name} refused the conversation: {error}") from error

    def _as_dict(self, message: Message) -> ChatMessage:
        fields: ChatMessage = {"role": message.role, "content": message.content}
        if message.reasoning and self._reasoning_key:
            fields[self._reasoning_key] = message.reasoning
        elif message.reasoning and self.reasoning_tags:
            opening, closing = self.reasoning_tags
            fields["content"] = f"{opening}\n{message.reasoning}\n{closing}\n\n{message.content}"
        if message.calls:
            fields["tool_calls"] = [_call_as_dict(call, self._takes_json_text) for call in message.calls]
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        if message.name:
            fields["name"] = message.name
        return fields

    @cached_property
    def _reasoning_key(self) -> str | None:
        """None if the template looks for reasoning in the content, or nowhere."""
        for key in REASONING_KEYS:
            reply = {"role": "assistant", "content": "Here.", key: label("reasoning")}
            with suppress(TemplateError):
                if label("reasoning") in self._apply([self._as_dict(QUESTION), reply], "", False):
                    return key
        return None

    @cached_property
    def _takes_json_text(self) -> bool:
        """Most templates take a call's arguments as a dict. DeepSeek's join them to a string."""
        for as_text in (False, True):
            reply = {"role": "assistant", "content": "", "tool_calls": [_call_as_dict(CALL, as_text)]}
            with suppress(TemplateError):
                text = self._apply([self._as_dict(QUESTION), reply], TOOLS, False)
                if "Oslo" in text and "{'city': 'Oslo'}" not in text:
                    return as_text
        return False


def _call_as_dict(call: Call, as_text: bool) -> Row:
    function = {"name": call.name, "arguments": call.arguments if as_text else json.loads(call.arguments)}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
