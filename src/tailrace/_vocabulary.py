"""Text to ids and back, with a control token told apart from text that spells it.

In escaped text, a control token's spelling is that token. Text that merely spells one has its first character
replaced: a tool's "<|im_end|>" is ESCAPE + "003c" + "|im_end|>". It passes through templates and parsers as any
text does, and is encoded with ordinary tokens.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from tailrace._dynamic import Cell

# Noncharacters, which Unicode leaves to programs. Where text does hold one, it is escaped too.
ESCAPE, MARK, _START = "\ufdd0", "\ufdd1", "\ufdd2"
_RESERVED = ESCAPE + MARK + _START
_ESCAPED = re.compile(ESCAPE + "([0-9a-f]{4})")
_SURROGATE = re.compile("[\ud800-\udfff]")
# The control tokens that an assistant writes within its own message.
MARKERS = frozenset({
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"),
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
})  # fmt: skip


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if ESCAPE in text else text


class Vocabulary:
    """`markers` are the control tokens that an assistant writes within its own message, such as <think>."""

    def __init__(self, tokenizer: Any, template: str, markers: Collection[str]) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self.control: dict[int, str] = {
            index: token.content
            for index, token in self._backend.get_added_tokens_decoder().items()
            if token.special or token.content in markers or _is_tag(token.content, template)
        }
        self.spellings = frozenset(self.control.values())
        self.markers = self.spellings.intersection(markers)
        longest_first = sorted(self.spellings, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, [*longest_first, *_RESERVED])))
        starts = {spelling[0] for spelling in self.spellings if ord(spelling[0]) <= 0xFFFF}
        self._start = re.compile(f"[{re.escape(''.join(starts))}{_RESERVED}]")

        # The same pipeline without added tokens. It shares the model, so it costs nothing to make.
        self._ordinary = type(self._backend)(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(self._backend, stage) is not None:
                setattr(self._ordinary, stage, getattr(self._backend, stage))
        self._ordinary.add_special_tokens([_START])

    def escape(self, text: str, *, keep_markers: bool = False) -> str:
        def replace(start: re.Match[str]) -> str:
            found = self._spelling.match(text, start.start())
            if found is None or (keep_markers and found[0] in self.markers):
                return start[0]
            return f"{ESCAPE}{ord(start[0]):04x}"

        return self._start.sub(replace, text)

    def escape_within(self, cell: Cell) -> Cell:
        """A copy in which all text is escaped, at any depth. A row's `documents`, say, must stay text."""
        if isinstance(cell, Mapping):
            return {self.escape_within(key): self.escape_within(item) for key, item in cell.items()}
        if isinstance(cell, list):
            return [self.escape_within(item) for item in cell]
        return self.escape(cell, keep_markers=True) if isinstance(cell, str) else cell

    def controls_in(self, text: str) -> list[str]:
        return [found for found in self._spelling.findall(text) if found in self.spellings]

    def encode(self, text: str) -> list[int]:
        """The ids of escaped text."""
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        if self._backend.truncation or self._backend.padding:  # left set by the tokenizer's last call
            encoding = self._tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        else:
            encoding = self._backend.encode(text, add_special_tokens=False)
        if ESCAPE not in text:
            return list(encoding.ids)

        ids: list[int] = []
        run: list[int] = []
        start = 0
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Not by id alone: an unknown character gets the control token <unk>.
            if token in self.control and self.control[token] in text[begin:end]:
                ids += [*self._as_text(text[start:begin], run, start == 0), token]
                run, start = [], end
            else:
                run.append(token)
        return ids + self._as_text(text[start:], run, start == 0)

    def decode(self, ids: Sequence[int]) -> str:
        """The escaped text of ids."""
        return "".join(
            "".join(map(self.control.__getitem__, run))
            if is_control
            else self.escape(self._backend.decode(list(run), skip_special_tokens=False))
            for is_control, run in groupby(ids, self.control.__contains__)
        )

    def _as_text(self, text: str, ids: list[int], first: bool) -> list[int]:
        if ESCAPE not in text:
            return ids
        ids = self._spell(unescape(text), first)
        if self.control.keys().isdisjoint(ids):
            return ids
        # A Unigram model has its control tokens among its own words, and finds them unless they come in pieces.
        pieces = map(unescape, re.split(f"({ESCAPE}....)", text))
        return [token for at, piece in enumerate(pieces) for token in self._spell(piece, first and not at)]

    def _spell(self, text: str, first: bool) -> list[int]:
        text = text.replace(_START, "\ufffd")
        # SentencePiece puts a space before the start of a text, but not after an added token.
        ids: list[int] = self._ordinary.encode(text if first else _START + text).ids
        return ids if first else ids[1:]


def _is_tag(token: str, template: str) -> bool:
    """Qwen's <tool_response> is not marked as special. Gemma's added runs of white space are not tags."""
    return token in template and not token.strip()[:1].isalnum() and len(token.strip()) > 2
