"""The glue between a sampled turn and the next one, from the model's own template.

Say the input P got the ids S, which decode to "42<|im_end|>", and the user answers "Sure?". Encoding the whole chat
again might give "4", "2" where the model sampled "42". So the chat is rendered with a label in place of the reply:

    ...<|im_start|>assistant\\nLABEL<|im_end|>\\n<|im_start|>user\\nSure?<|im_end|>\\n<|im_start|>assistant\\n
                                            ^ the glue G: all after the stop token that follows the label

Only G is encoded, and the next input is P + S + G. Where the template would change P or S, as Qwen3's drops the
reasoning of earlier turns, there is no glue, and a fresh render begins a new chain.

Finding that out takes renders of the whole history, so it is done once for each situation: the shapes of the messages,
and roughly their number. A later turn costs one render of the system prompt, the last question and the new messages.
"""

from functools import lru_cache
from typing import NamedTuple

from tailrace.rollout.chat.messages import History, Message
from tailrace.rollout.chat.template import LABEL, Template, TemplateError, labelled

# Up to this many messages, each length of history is a situation of its own; after it, each doubling.
_EXACT_LENGTHS = 16


class Encoded(NamedTuple):
    text: str
    ids: tuple[int, ...]


class Outline(NamedTuple):
    """What a bridge needs of a history, kept up to date so that a turn does not have to read all of it."""

    system: History = ()
    question: History = ()  # the last user message
    kinds: frozenset[object] = frozenset()  # the shapes of all its messages
    recent: tuple[object, ...] = ()  # the shapes of the last assistant message and those after it

    def extended(self, messages: History) -> "Outline":
        system, question, kinds, recent = self
        for message in messages:
            shape = message.shape()
            if message.role == "system" and not question:
                system += (message,)
            elif message.role == "user":
                question = (message,)
            kinds |= {shape}
            recent = (shape,) if message.role == "assistant" else (*recent, shape)
        return Outline(system, question, kinds, recent)


class Bridge:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._continues: dict[object, bool] = {}  # by situation
        self._needs_history = self._needs_tools = False
        # Siblings share their first input, and often their tools' results.
        self.fresh = lru_cache(256)(self._fresh)
        self._cached_glue = lru_cache(256)(self._glue)

    def _fresh(self, history: History, tools: str) -> Encoded:
        self.template.check(history, tools)
        text = self.template.render(history, tools)
        return Encoded(text, tuple(self.template.vocabulary.encode(text)))

    def glue(self, history: History, at: int, outline: Outline, tools: str, stop: str) -> Encoded | None:
        """What follows the turn `history[at]`, which ended with `stop`. None if a new chain must begin.

        `outline` is that of the messages before the turn.
        """
        turn, new = history[at], history[at + 1 :]
        size = at if at < _EXACT_LENGTHS else _EXACT_LENGTHS + at.bit_length()
        tags = self.template.reasoning_tags
        inline_reasoning = bool(tags and tags[1] in turn.content)
        shapes = tuple(message.shape() for message in history[at:])
        situation = size, outline.kinds, outline.recent, shapes, inline_reasoning, bool(tools), stop
        if (continues := self._continues.get(situation)) is None:
            self.template.check(history, tools)
            continues = self._can_continue(history, at, tools, stop)
            if continues and not self._needs_history:
                self._learn_dependencies(history, at, outline, tools, stop)
            if len(self._continues) >= 4096:
                self._continues.clear()
            self._continues[situation] = continues
        if not continues:
            return None
        if self._needs_history:
            return self._glue(history[:at], labelled(turn, 0), new, tools, stop)
        before = outline.system + outline.question
        return self._cached_glue(before, labelled(turn, 0), new, tools if self._needs_tools else "", stop)

    def _can_continue(self, history: History, at: int, tools: str, stop: str) -> bool:
        """Whether the template keeps the turn's input, all of the turn, and its stop token."""
        messages = [labelled(message, index) for index, message in enumerate(history)]
        before, after = self.template.render(messages[:at], tools), self.template.render(messages, tools)
        # The generation prompt is left out: it may hold an empty <think> block, which nobody sampled.
        input_end = max((found.end() for found in LABEL.finditer(before)), default=0)
        if not after.startswith(before[:input_end]):
            return False
        turn = [after.find(one, input_end) for one in _labels(messages[at])]
        if min(turn) < 0:
            return False
        cut = after.find(stop, max(turn))
        new = [after.find(one) for message in messages[at + 1 :] for one in _labels(message)]
        if not 0 <= cut < min(new):
            return False
        # Between the turn's text and its stop token, a template writes no more than the end of a call.
        return bool(history[at].calls) or not LABEL.sub("", after[max(turn) : cut]).strip()

    def _learn_dependencies(self, history: History, at: int, outline: Outline, tools: str, stop: str) -> None:
        """Note whether the glue changes without the older messages, or without the tools, which are slow to render."""
        turn, new = labelled(history[at], 0), history[at + 1 :]
        whole = self._glue(history[:at], turn, new, tools, stop)

        def differs(tools: str) -> bool:
            try:
                return self._glue(outline.system + outline.question, turn, new, tools, stop) != whole
            except TemplateError:
                return True

        if tools and differs(""):
            self._needs_tools = True
        if differs(tools):
            self._needs_history = True

    def _glue(self, before: History, turn: Message, new: History, tools: str, stop: str) -> Encoded | None:
        """`turn` is the only labelled message."""
        text = self.template.render([*before, turn, *new], tools)
        _, found, rest = text.rpartition(_labels(turn)[-1])
        if not found or (cut := rest.find(stop)) < 0:
            return None
        # The stop token is encoded too and then dropped, since it affects how white space after it is encoded.
        return Encoded(rest[cut:], tuple(self.template.vocabulary.encode(rest[cut:])[1:]))


def _labels(message: Message) -> list[str]:
    arguments = (call.arguments for call in message.calls)
    return LABEL.findall("".join([message.reasoning, message.content, *arguments]))
