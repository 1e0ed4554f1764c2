"""A prompt (text, chat messages or token ids) as token ids that fit."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, TypeVar

from tailrace._checks import whole_number
from tailrace.errors import InputError

TOO_LONG = ("error", "skip", "cut")
_PROBE = " One  Prompt,\n1234 tokens: naïve 数学."
_Items = TypeVar("_Items", str, list[int])


@dataclass(frozen=True, kw_only=True)
class Encoder:
    tokenizer: Any = None
    chat: bool = True
    max_prompt_tokens: int | None = None
    too_long: str = "error"
    system: str | None = None
    template_kwargs: dict[str, Any] | None = None
    prefill: str | None = None

    def __post_init__(self) -> None:
        if not (self.tokenizer is None or callable(self.tokenizer)):
            raise InputError(f"tokenizer must be a loaded tokenizer, not {self.tokenizer!r:.60}")
        if self.too_long not in TOO_LONG:
            raise InputError(f"too_long must be one of {', '.join(TOO_LONG)}, not {self.too_long!r}")
        if self.max_prompt_tokens is not None:
            whole_number("max_prompt_tokens", self.max_prompt_tokens, 1)
        elif self.too_long == "cut":
            raise InputError("to cut prompts, give the length to cut them to: --max-prompt-tokens")

    def encode(self, prompt: str | list[Any], context: int | None) -> list[int] | None:
        """None for a prompt that is skipped. `context` is the engines', where it is known."""
        if isinstance(prompt, str) and self.chat and self.tokenizer.chat_template:
            prompt = prompt if self._is_templated(prompt) else [{"role": "user", "content": prompt}]
        tokens, limit = self._tokens(prompt), self.max_prompt_tokens
        if limit is not None and len(tokens) > limit and self.too_long == "cut":
            tokens = self._cut(prompt, limit) if isinstance(prompt[0], dict) else _ends(tokens, limit)
        if context is not None and len(tokens) >= context:
            cause = f"leaves no room in a context of {context}"
        elif limit is not None and len(tokens) > limit:
            cause = f"is over --max-prompt-tokens {limit}"
        else:
            return tokens
        if self.too_long == "skip":
            return None
        advice = "lower --max-prompt-tokens" if self.too_long == "cut" else "give --too-long skip or cut"
        raise InputError(f"the prompt has {len(tokens)} tokens, which {cause}; {advice}")

    def describe(self) -> list[Any]:
        """All that decides a prompt's tokens. The template is not run, since some write today's date."""
        cut = self.max_prompt_tokens if self.too_long == "cut" else None
        if (tokenizer := self.tokenizer) is None:
            return [cut]
        words = sorted(tokenizer.get_vocab().items()), sorted(tokenizer.special_tokens_map.items())
        options = [self.system, self.template_kwargs, self.prefill]
        parts = [cut, bool(self.chat), tokenizer.chat_template, words, self._tokens(_PROBE)]
        return parts + options * any(options)

    def _is_templated(self, text: str) -> bool:
        # Not all_special_tokens alone, which may lack the tokens that open a turn.
        return text.startswith(tuple(self.tokenizer.all_special_tokens)) or (
            text[0] in "<[" and text.startswith(self._markers())
        )

    def _markers(self) -> tuple[str, ...]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        return tuple(token.content for token in added if token.special)

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            text, templated = prompt, self._is_templated(prompt)
        elif isinstance(prompt[0], int):
            return list(prompt)
        elif not self.tokenizer.chat_template:
            raise InputError("the prompt is chat messages, but the tokenizer has no chat template")
        else:
            try:
                system = [{"role": "system", "content": self.system}] if self.system else []
                text = self.tokenizer.apply_chat_template(
                    system + prompt, add_generation_prompt=True, tokenize=False, **self.template_kwargs or {}
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise InputError(f"the chat template refused the prompt: {error}") from error
            templated = True
        # A template writes the start token itself.
        return list(
            self.tokenizer(text + (self.prefill or ""), add_special_tokens=not templated, verbose=False)[
                "input_ids"
            ]
        )

    def _cut(self, messages: Any, limit: int) -> list[int]:
        """Shorten the longest messages, so that all that the template writes stays."""

        def tokens(size: int) -> list[int]:
            return self._tokens([one | {"content": _ends(one["content"], size)} for one in messages])

        longest = max(len(one["content"]) for one in messages)
        size = bisect_right(range(1, longest), limit, key=lambda size: len(tokens(size)))
        if not size:
            raise InputError(f"the chat template alone fills --max-prompt-tokens {limit}")
        return tokens(size)


def _ends(items: _Items, size: int) -> _Items:
    """Without the middle: instructions tend to come first, and the question last."""
    return items if len(items) <= size else items[: size // 2] + items[size // 2 - size :]
