"""Drafts: guesses at a sample's next tokens, which one forward pass checks all together.

A draft continues the longest suffix of the sample that occurs elsewhere in its prompt, itself or its
siblings. If a sibling wrote "so the total is 48 eggs" and the sample ends in "the total is", the draft is
" 48 eggs". The batcher draws every token as it would without drafts, so a wrong guess costs only time.

Texts are held as strings with one character for each token id, since `str.rfind` searches them in C.
"""

import hashlib
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

MOST_DRAFTS = 8  # for one sample in one step, unless the user sets a number
_LONGEST_MATCH = 12  # a longer match predicts no better
_SIBLINGS = 16  # the texts kept for one prompt
_MOST_TOKENS = 1 << 22  # kept for drafts, in prompts and responses together
_RATE_WINDOW = 500  # roughly how many outcomes an acceptance rate reflects


@dataclass(eq=False)
class Text:
    """A prompt, or a response with the end of its prompt before it."""

    chars: str
    siblings: Sequence["Text"] = ()  # where to search, besides itself
    prompt: "Text | None" = None
    # The match: `source.chars[:at]` ends in the same `length` tokens as this text.
    source: "Text | None" = None
    at: int = 0
    length: int = 0

    def search(self) -> None:
        """Find the longest match that has a token after it, unless the last match still holds."""
        if self.source is not None and self.at < len(self.source.chars):
            return
        self.source, self.length = None, 0
        longest = min(_LONGEST_MATCH, len(self.chars))
        for text in self, *(other for other in reversed(self.siblings) if other is not self), self.prompt:
            while text is not None and self.length < longest:
                start = text.chars.rfind(self.chars[-self.length - 1 :], 0, -1)
                if start < 0:
                    break
                self.length += 1
                self.source, self.at = text, start + self.length

    def continuation(self, count: int) -> list[int]:
        if self.source is None:
            return []
        return [ord(char) for char in self.source.chars[self.at : self.at + count]]


@dataclass
class _PromptTexts:
    """A prompt, and its latest responses."""

    prompt: Text
    responses: deque[Text] = field(default_factory=lambda: deque(maxlen=_SIBLINGS))
    size: int = 0  # in tokens


class Drafter:
    """Keeps the texts, measures how often drafts are right, and decides how many pay.

    `seconds(tokens, context)` is the time of a step that reads `tokens` and attends to `context` in all.
    """

    def __init__(self, drafts: int | None, seconds: Callable[[int, int], float]) -> None:
        self._drafts, self._seconds = drafts, seconds
        self._prompts: OrderedDict[bytes, _PromptTexts] = OrderedDict()  # least recently used first
        self._size = 0
        # By the length of the match: the chance that the token after it is right. These are first guesses.
        self._chances = [length / (length + 3) for length in range(_LONGEST_MATCH + 1)]
        self._outcomes = [10] * (_LONGEST_MATCH + 1)  # how many each chance is the mean of

    def open(self, tokens: Sequence[int], offset: int, budget: int) -> Text:
        """The text of a request, whose last `offset` tokens are response."""
        chars, split = "".join(map(chr, tokens)), max(len(tokens) - offset, 0)
        key = hashlib.blake2b(array("q", tokens[:split]).tobytes(), digest_size=16).digest()
        texts = self._prompts.pop(key, None) or _PromptTexts(Text(chars[:split]))
        self._prompts[key] = texts
        text = Text(chars[max(split - _LONGEST_MATCH, 0) :], texts.responses, texts.prompt)
        # The oldest text is about to leave. Its match would keep another text alive, and that one's a third.
        if len(texts.responses) == _SIBLINGS:
            texts.responses[0].source = None
        texts.responses.append(text)
        # Responses count at their full budget from the start, so that `extend` need not count.
        size = split + len(texts.responses) * (offset + budget)
        self._size += size - texts.size
        texts.size = size
        while self._size > _MOST_TOKENS and len(self._prompts) > 1:
            self._size -= self._prompts.popitem(last=False)[1].size
        return text

    def extend(self, text: Text, token: int) -> None:
        """Add a token that was drawn, and learn whether the match predicted it, drafted or not."""
        if predicted := text.continuation(1):
            length, right = text.length, predicted[0] == token
            self._outcomes[length] = min(self._outcomes[length] + 1, _RATE_WINDOW)
            self._chances[length] += (right - self._chances[length]) / self._outcomes[length]
            text.at, text.length = text.at + 1, min(length + 1, _LONGEST_MATCH)
        if predicted != [token]:
            text.source = None
        text.chars += chr(token)

    def propose(self, texts: Sequence[Text], limits: Sequence[int], context: int) -> list[list[int]]:
        """A draft for each text of a decode step, within its limit. `context` is the sum of their lengths."""
        most = MOST_DRAFTS if self._drafts is None else self._drafts
        drafts = []
        for text, limit in zip(texts, limits, strict=True):
            if count := min(most, limit):
                text.search()
            drafts.append(text.continuation(count))
        if self._drafts is None:
            counts = self._counts_that_pay(texts, [len(draft) for draft in drafts], context)
            drafts = [draft[:count] for draft, count in zip(drafts, counts, strict=True)]
        return drafts

    def _counts_that_pay(self, texts: Sequence[Text], limits: Sequence[int], context: int) -> list[int]:
        """Take the likeliest drafted tokens, as many as give the most tokens a second.

        Say two samples take 40 ms and each drafted token 2 ms. Chances of 0.8, 0.5 and 0.1 give 2.8 tokens in
        42 ms, 3.3 in 44 and 3.4 in 46, so two are taken. In a full batch a drafted token costs nearly as
        much as a sure one, and hardly any is.
        """
        candidates = []
        for index, (text, limit) in enumerate(zip(texts, limits, strict=True)):
            chance = 1.0
            for depth in range(limit):  # a token counts only if all before it are right
                chance *= self._chances[min(text.length + depth, _LONGEST_MATCH)]
                candidates.append((chance, index))
        candidates.sort(reverse=True)
        expected = float(len(texts))
        best, taken = expected / self._seconds(len(texts), context), 0
        for count, (chance, _) in enumerate(candidates, 1):
            expected += chance
            speed = expected / self._seconds(len(texts) + count, context)
            if speed > best:
                best, taken = speed, count
            elif count > taken + MOST_DRAFTS:
                break
        counts = [0] * len(texts)
        for _, index in candidates[:taken]:
            counts[index] += 1
        return counts
