"""A tokenizer and its chat template: nothing that is given to it is lost, and nothing is templated twice."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Protocol

from tailrace._dynamic import Cell, Row
from tailrace._prompt_rows import ChatPrompt
from tailrace._vocabulary import ESCAPE, MARKERS, Vocabulary
from tailrace.errors import InputError
from tailrace.prompts.messages import with_arguments
from tailrace.prompts.warning import WarnOnce

# Arguments of `apply_chat_template` itself. A row that could set `chat_template` would be running code.
RESERVED = re.compile(
    r"conversation|messages|chat_template|tokenize|tokenizer_kwargs|add_generation_prompt|continue_final_message"
    r"|padding|truncation|max_length|return_\w+"
)
# What well-known templates put around a turn: ChatML, Llama, Gemma, Mistral, DeepSeek, Granite and others.
_TURN = (
    r"<\|(im_start|im_end|begin_of_text|start_header_id|eot_id|system|user|assistant|start|message)\|>"
    r"|<\|((start|end)_of_role|header_(start|end)|(START|END)_OF_TURN_TOKEN|im_(user|system|middle))\|>"
    r"|<(start|end)_of_turn>|\[/?INST\]|<\uff5c(begin\u2581of\u2581sentence|User|Assistant)\uff5c>"
)
ANY_TEMPLATE = re.compile(rf"\s*(<s>|<bos>)?\s*({_TURN}).*?({_TURN})", re.S)
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_LABEL = "7391{:04}5082"  # stands for a message's text in a trial run; digits outlast a template's filters
_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Tokenizer(Protocol):
    """What prompts need of a transformers tokenizer."""

    chat_template: str | dict[str, str] | None
    all_special_tokens: list[str]
    special_tokens_map: dict[str, str]

    def __call__(self, text: str, *, add_special_tokens: bool, verbose: bool) -> Mapping[str, list[int]]: ...
    def apply_chat_template(self, conversation: list[Row], **options: object) -> str: ...
    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str: ...
    def get_vocab(self) -> dict[str, int]: ...


class _Form(NamedTuple):
    """Ways of writing a chat, for templates that lose a part of it in the usual one."""

    text_as_parts: bool
    arguments_as_text: bool
    developer_as_system: bool

    def of(self, message: Row) -> Row:
        if self.developer_as_system and message["role"] == "developer":
            message = message | {"role": "system"}
        if self.arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": [*map(_with_text_arguments, message["tool_calls"])]}
        if self.text_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


_FORMS = [_Form(*flags) for flags in itertools.product([False, True], repeat=3)]


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.warn = tokenizer, WarnOnce()
        self._forms: dict[object, _Form] = {}  # by the shape of a chat

    def render(self, chat: ChatPrompt) -> str:
        """The text before the prefill. Where a message spells a turn's marker, the text has it escaped."""
        if not self._tokenizer.chat_template:
            raise InputError("the prompt is chat messages, but the tokenizer has no chat template")
        turns = [(m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ()))) for m in chat.messages]
        shape = (bool(chat.tools), *chat.template_kwargs, *turns)
        if (form := self._forms.get(shape)) is None:
            if len(self._forms) >= 1024:
                self._forms.clear()
            form = self._forms[shape] = self._choose_form(chat)
        messages = [form.of(self._escaped(message)) for message in chat.messages]
        return self._apply(messages, self._escaped(chat.tools), self._escaped(chat.template_kwargs))

    def tokens(self, rendered: str) -> list[int]:
        """Of text from `render`, which has its start token if the template writes one."""
        if ESCAPE in rendered:
            self.warn("a prompt spells a special token of the chat template, and the model sees it as text")
        return self._vocabulary.encode(rendered) if self._vocabulary else self.plain_tokens(rendered)

    def plain_tokens(self, text: str, *, start: bool = False) -> list[int]:
        """With `start`, the tokenizer adds what it adds to any text, such as a start token."""
        return list(self._tokenizer(text, add_special_tokens=start, verbose=False)["input_ids"])

    def text_tokens(self, text: str, *, templated: bool) -> list[int]:
        """Of text that goes to the model as it is, with exactly one start token if the model takes one."""
        start = str(getattr(self._tokenizer, "bos_token", None) or "")
        if templated and text.lstrip().startswith(start):
            return self.plain_tokens(text)
        if templated and self._tokenizer.chat_template:
            return self.plain_tokens(start * self._trial.startswith(start) + text)
        return self.plain_tokens(text, start=True)

    def is_templated(self, text: str) -> bool:
        """For a prompt in text, a special token at its start is sign enough."""
        return text.startswith(self._special) or self.wrote(text)

    def wrote(self, text: str) -> bool:
        """Whether text is a whole conversation in this template: it opens a turn, and later the assistant's."""
        text = text.lstrip()
        opens = text.startswith(self._special) or ((tag := _TAG.match(text)) and tag[0] in self._trial)
        return bool(opens and self._assistant_marker and self._assistant_marker in text)

    @cached_property
    def _special(self) -> tuple[str, ...]:
        """`all_special_tokens` alone may lack the tokens that open a turn."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {}).values()
        return (*self._tokenizer.all_special_tokens, *(token.content for token in added if token.special))

    @cached_property
    def _source(self) -> str:
        source = self._tokenizer.chat_template or ""
        return "".join(source.values()) if isinstance(source, dict) else source

    @cached_property
    def _variables(self) -> set[str]:
        """The names in the template's code, and not the words in its text."""
        import jinja2

        with suppress(jinja2.TemplateError):  # running it says what is wrong
            return {text for _, kind, text in jinja2.Environment().lex(self._source) if kind == "name"}
        return set()

    @cached_property
    def _trial(self) -> str:
        """A short chat in the template, which shows its markers. Some templates take no system message."""
        system = {"role": "system", "content": _LABEL.format(0)}
        user = {"role": "user", "content": _LABEL.format(1)}
        for messages in ([system, user], [user]):
            with suppress(InputError):
                return self._apply(messages, (), {})
        return ""

    @cached_property
    def _assistant_marker(self) -> str:
        """In ChatML `<|im_start|>assistant`: from the last tag that is not about reasoning."""
        ending = self._trial.partition(_LABEL.format(1))[2].partition("<think>")[0]
        return ending[max((tag.start() for tag in _TAG.finditer(ending)), default=0) :].strip()

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        """Escapes the tokens that shape a conversation. Others, such as a user's own `<search>`, stay tokens."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return None
        named = [token for token in self._tokenizer.special_tokens_map.values() if isinstance(token, str)]
        shaping = " ".join([self._source, self._trial, *named])
        return Vocabulary(
            self._tokenizer, self._trial, MARKERS | {one for one in self._special if one not in shaping}
        )

    def _escaped(self, cell: Cell) -> Cell:
        return self._vocabulary.escape_within(cell) if self._vocabulary else cell

    def _apply(self, messages: list[Row], tools: Sequence[Row], kwargs: Mapping[str, object]) -> str:
        options = {**kwargs, "tools": list(tools)} if tools else kwargs
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise InputError(
                f"the chat template refused the prompt, whose roles are {roles}: {error}"
            ) from error

    def _choose_form(self, chat: ChatPrompt) -> _Form:
        """The first form in which a chat of this shape loses nothing, by a trial run with labels for its texts."""
        for name in chat.template_kwargs:
            if name not in self._variables:
                self.warn(f"the chat template does not use {name!r}, so that setting changes nothing")
        trial = [_labelled(message, at) for at, message in enumerate(chat.messages)]
        losses = []
        for form in _FORMS:
            with suppress(InputError):
                text = self._apply([*map(form.of, trial)], [_TOOL] * bool(chat.tools), chat.template_kwargs)
                if not (lost := _first_lost(chat, text)):
                    return form
                losses.append(lost)
        if losses:
            raise InputError(f"the chat template leaves out {losses[0]}")
        return _FORMS[0]  # the real run says why the template refuses, if it does


def rest_of_prefill(prefill: str, text: str) -> str:
    """Some templates open the reasoning themselves. After `<think>\\n`, what is left of `<think>So` is `So`."""
    tag = _TAG.match(prefill.lstrip())
    return prefill.lstrip()[tag.end() :].lstrip() if tag and text.rstrip().endswith(tag[0]) else prefill


def _labelled(message: Row, at: int) -> Row:
    """The message with labels for its texts. Many templates drop the text beside a call on purpose."""
    label = _LABEL.format(at)
    if "tool_calls" not in message:
        return message | {"content": message["content"].strip() and label}
    calls = [with_arguments(call, {"x": f"{label}.{i}."}) for i, call in enumerate(message["tool_calls"])]
    return message | {"content": "", "tool_calls": calls}


def _first_lost(chat: ChatPrompt, trial: str) -> str | None:
    if chat.tools and "trial_tool" not in trial:
        return "the row's tools: use a model that takes tools, or show them as text with {tools} in --prompt-format"
    for at, message in enumerate(chat.messages):
        label = _LABEL.format(at)
        if calls := message.get("tool_calls"):
            # A template that prints a dict writes Python, and not JSON.
            if "{'x': " in trial or not all(f"{label}.{index}." in trial for index in range(len(calls))):
                return f"a tool call in message {at + 1}"
        elif message["content"].strip() and (label not in trial or f"'text': '{label}'" in trial):
            return f"message {at + 1}, whose role is {message['role']!r}: move its text into a user's message"
    return None


def _with_text_arguments(call: Row) -> Row:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return with_arguments(call, text)
