"""A prompt as token ids that fit, with the user's system message, template arguments and prefill."""

import json
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TypeVar, cast

from tailrace._checks import function, instance_of, one_of, whole_number
from tailrace._dynamic import Row
from tailrace._prompt_rows import ChatPrompt
from tailrace.errors import InputError
from tailrace.prompts.cells import checked_text, json_default
from tailrace.prompts.columns import Prompt
from tailrace.prompts.messages import as_messages, read_tools, with_system
from tailrace.prompts.template import ANY_TEMPLATE, RESERVED, Template, Tokenizer, rest_of_prefill

TOO_LONG = ("error", "skip", "cut")
_PROBE = " One  Prompt,\n1234 tokens: naïve 数学."  # its tokens tell tokenizers with one vocabulary apart
_Items = TypeVar("_Items", str, list[int])


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The arguments of `read_prompts` that decide a prompt's tokens."""

    tokenizer: Tokenizer | None = None
    chat: bool = True
    max_prompt_tokens: int | None = None
    too_long: str = "error"
    system: str | None = None
    template_kwargs: Mapping[str, object] | None = None
    prefill: str | None = None

    def __post_init__(self) -> None:
        function("tokenizer", self.tokenizer, "a loaded tokenizer", optional=True)
        one_of("too_long", self.too_long, TOO_LONG)
        if self.max_prompt_tokens is not None:
            whole_number("max_prompt_tokens", self.max_prompt_tokens, 1)
        elif self.too_long == "cut":
            raise InputError("to cut prompts, give the length to cut them to: --max-prompt-tokens")
        for name, text in (("system", self.system), ("prefill", self.prefill)):
            checked_text("" if text is None else instance_of(name, text, str, "text"))
        if self.template_kwargs is not None:
            if not isinstance(kwargs := self.template_kwargs, Mapping):
                raise InputError(f"template_kwargs must be a dict, not {kwargs!r:.60}")
            object.__setattr__(self, "template_kwargs", dict(kwargs))  # the caller may edit its own
            self._settings(Prompt(" "))  # which checks the names

    def encode(self, prompt: Prompt, context: int | None) -> list[int] | None:
        """None for a prompt that is skipped. `context` is the engines', where it is known."""
        if prompt.is_tokens:
            tokens = self._given_tokens(cast(list[int], prompt.content))
        elif (text := self._finished_text(prompt)) is not None:
            tokens = self._text_tokens(prompt, text)
        else:
            tokens = self._fitted(prompt)[1]
        if context is not None and len(tokens) >= context:
            cause = f"leaves no room in a context of {context}"
        elif self.max_prompt_tokens is not None and len(tokens) > self.max_prompt_tokens:
            cause = f"is over --max-prompt-tokens {self.max_prompt_tokens}"
        else:
            return tokens
        if self.too_long == "skip":
            return None
        advice = "lower --max-prompt-tokens" if self.too_long == "cut" else "give --too-long skip or cut"
        raise InputError(f"the prompt has {len(tokens)} tokens, which {cause}; {advice}")

    def as_chat(self, prompt: Prompt) -> ChatPrompt | None:
        """The chat whose tokens `encode` gives. None if the prompt is token ids."""
        if prompt.is_tokens:
            return None
        if self.tokenizer is None:
            return replace(self._chat(prompt), templated=False)
        if (text := self._finished_text(prompt)) is not None:
            chat = replace(self._chat(prompt), prefill=rest_of_prefill(self.prefill or "", text))
            return replace(chat, templated=self._template.is_templated(text))
        return self._fitted(prompt)[0] if self._cut_to or self.prefill else self._chat(prompt)

    def identity(self) -> list[object]:
        """For a fingerprint: all that decides the tokens. The template is not run, since some write today's date."""
        parts: list[object] = [self._cut_to]
        if (tokenizer := self.tokenizer) is not None:
            words = sorted(tokenizer.get_vocab().items()), sorted(tokenizer.special_tokens_map.items())
            probe = self._template.plain_tokens(_PROBE, start=True)
            parts += [bool(self.chat), tokenizer.chat_template, words, probe]
        if self.system or self.template_kwargs or self.prefill:  # else the fingerprint is that of release 0.1
            kwargs = sorted((self.template_kwargs or {}).items())
            parts.append(json.dumps([self.system or "", kwargs, self.prefill or ""], default=json_default))
        return parts

    def __getstate__(self) -> Row:
        """Without what was learned of the template, which is quick to learn again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def _cut_to(self) -> int | None:
        return self.max_prompt_tokens if self.too_long == "cut" else None

    @cached_property
    def _template(self) -> Template:
        if self.tokenizer is None:
            raise InputError("to add a prefill to token ids, give the tokenizer")
        return Template(self.tokenizer)

    def _finished_text(self, prompt: Prompt) -> str | None:
        """The prompt's text if it goes to the model as it is, and None if it goes into the template."""
        content, template = prompt.content, self._template
        uses_template = bool(self.chat and self.tokenizer and self.tokenizer.chat_template)
        if isinstance(content, str) and (not uses_template or template.is_templated(content)):
            return content
        messages = as_messages(content)
        for text in (message["content"] for message in messages if message["role"] == "user"):
            if not (ANY_TEMPLATE.match(text) or template.wrote(text)):
                continue
            if len(messages) > 1:
                raise InputError("a message of this chat is a whole conversation that is already templated")
            if uses_template and not template.wrote(text):
                raise InputError(
                    f"the prompt is already in another model's chat template: {text!r:.40}; "
                    "give --no-chat to use it as it is, or take its turns out with transform="
                )
            return str(text)
        return None

    def _given_tokens(self, tokens: list[int]) -> list[int]:
        if self.system or self.template_kwargs:
            raise InputError("the prompt is token ids, which take no system message or template arguments")
        prefill = self._template.plain_tokens(self.prefill) if self.prefill else []
        return self._without_middle(tokens + prefill, 0, len(prefill))

    def _text_tokens(self, prompt: Prompt, text: str) -> list[int]:
        template, templated = self._template, self._template.is_templated(text)
        if templated and self.system:
            raise InputError("the prompt is already templated, so it takes no system message")
        tools, kwargs = self._settings(prompt)
        unseen = {
            "system message": prompt.system.strip() not in text,
            "tools": any(str(tool["function"]["name"]) not in text for tool in tools),
            "template arguments": kwargs,
        }
        for name in filter(unseen.get, unseen):
            template.warn(f"the prompt goes to the model as it is, without the chat template and its {name}")
        head, prefill = f"{self.system}\n\n" if self.system else "", rest_of_prefill(self.prefill or "", text)
        tokens = template.text_tokens(head + text + prefill, templated=templated)
        if self._cut_to is None:
            return tokens
        first = len(template.plain_tokens(head, start=True)) if head else 0
        return self._without_middle(tokens, first, len(template.plain_tokens(prefill)) if prefill else 0)

    def _without_middle(self, tokens: list[int], first: int, last: int) -> list[int]:
        """Cut to the limit, if cutting is asked for. The `first` and the `last` tokens stay whole."""
        if self._cut_to is None or len(tokens) <= self._cut_to:
            return tokens
        if (room := self._cut_to - first - last) < 1:
            raise InputError(f"the system message and prefill alone fill --max-prompt-tokens {self._cut_to}")
        end = len(tokens) - last
        return tokens[:first] + _ends(tokens[first:end], room) + tokens[end:]

    def _settings(self, prompt: Prompt) -> tuple[list[Row], dict[str, object]]:
        """The tools and the template's other arguments. A row's own outrank those for all rows."""
        kwargs = {**(self.template_kwargs or {}), **prompt.template_kwargs}
        for name in kwargs:
            if not isinstance(name, str) or RESERVED.fullmatch(name):
                raise InputError(f"template_kwargs and chat_template_kwargs cannot set {name!r:.60}")
        if (tools := read_tools(given) if (given := kwargs.pop("tools", None)) else []) is None:
            raise InputError(f"the template's tools must be the JSON schemas of functions, not {given!r:.60}")
        return list(prompt.tools) or tools, kwargs

    def _chat(self, prompt: Prompt, size: int | None = None) -> ChatPrompt:
        """With the row's messages cut to `size` characters each. The user's own system text is never cut."""
        messages = with_system(as_messages(prompt.content), prompt.system)
        if size is not None:
            messages = [one | {"content": _ends(one["content"], size)} for one in messages]
        messages = with_system(messages, self.system or "")
        return ChatPrompt(messages, *self._settings(prompt), self.prefill or "")

    def _fitted(self, prompt: Prompt) -> tuple[ChatPrompt, list[int]]:
        """A chat and its tokens. A cut shortens the longest messages, so that all that the template writes stays."""

        def tokenized(size: int | None) -> tuple[ChatPrompt, list[int]]:
            text = self._template.render(chat := self._chat(prompt, size))
            if chat.prefill:
                chat = replace(chat, prefill=rest_of_prefill(chat.prefill, text))
            return chat, self._template.tokens(text + chat.prefill)

        chat, tokens = tokenized(None)
        if self._cut_to is None or len(tokens) <= self._cut_to:
            return chat, tokens
        longest = max(len(one["content"]) for one in chat.messages)
        size = bisect_right(range(1, longest), self._cut_to, key=lambda size: len(tokenized(size)[1]))
        if not size:
            raise InputError(
                "the chat template alone, with any system text, tools and prefill, "
                f"fills --max-prompt-tokens {self._cut_to}"
            )
        return tokenized(size)


def _ends(items: _Items, size: int) -> _Items:
    """Without the middle: instructions tend to come first, and the question last."""
    return items if len(items) <= size else items[: size // 2] + items[size // 2 - size :]
