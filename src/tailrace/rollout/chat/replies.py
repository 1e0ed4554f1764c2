"""What the model wrote, as reasoning, content and calls.

The parser is transformers', run on escaped text. So a delimiter counts only if it was sampled as its control token.
"""

import json
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from tailrace._dynamic import Row
from tailrace._vocabulary import unescape
from tailrace.errors import InputError
from tailrace.rollout.chat.messages import REASONING_KEYS, Call, read_call
from tailrace.rollout.chat.template import CALL, CALLING, QUESTION, TOOLS, Template, TemplateError

_NEEDS_TRANSFORMERS = (5, 15)
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Llama's calls have no tag, so only their first keys tell them from an answer in JSON.
_LLAMA_JSON = r'\{\s*"(?:name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"|type"\s*:\s*"function")'
_HERMES: dict[str, object] = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}

# How each family writes a call, as fields of a response schema. A family may have several ways.
FORMATS: dict[str, list[dict[str, object]]] = {
    "hermes": [_HERMES],
    "qwen": [_HERMES],
    "granite": [_HERMES, {"open": "<|tool_call|>", "content": "json"}],
    "llama": [{"open_pattern": rf"<\|python_tag\|>|\A\s*(?={_LLAMA_JSON})", "content": "json"}],
    "mistral": [
        {"open_pattern": r"\[TOOL_CALLS\]\s*(?=\[)", "content": "json"},
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
    ],
    "qwen-coder": [
        {
            "open_pattern": r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>)?",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED,
        }
    ],
    "glm": [
        {
            "open_pattern": r"<tool_call>\s*(?P<name>[\w.-]*)",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
            },
            "transform": _NAMED,
        }
    ],
}


class Parsed(NamedTuple):
    """A reply in its parts. All its text is escaped."""

    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    malformed: str = ""  # if the model wrote a call that cannot be read, why


def split_reasoning(text: str, prompt: str, tags: tuple[str, str] | None) -> Parsed:
    """Reasoning opens at the start of the text, or was opened by the end of the `prompt`."""
    if tags is None:
        return Parsed(text)
    opening, closing = tags
    if not (text.lstrip().startswith(opening) or prompt[-64:].rstrip().endswith(opening)):
        return Parsed(text)
    reasoning, _, content = text.lstrip().removeprefix(opening).partition(closing)
    return Parsed(content.lstrip(), reasoning.strip())


class Parser:
    """Reads calls with response schemas, of which the first that finds any counts."""

    def __init__(self, schemas: list[Mapping[str, object]], *, reads_all: bool) -> None:
        """With `reads_all`, a schema reads the reasoning too. Without, it gets what follows the reasoning."""
        import transformers

        if tuple(map(int, transformers.__version__.split(".")[:2])) < _NEEDS_TRANSFORMERS:
            raise TemplateError(
                f"parsing tool calls needs transformers {'.'.join(map(str, _NEEDS_TRANSFORMERS))} or later, "
                f"and {transformers.__version__} is installed"
            )
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.reads_all, self._new_stream = reads_all, ResponseParser
        try:
            self._schemas = [load_response_template(dict(schema)) for schema in schemas]
        except (ValueError, TypeError) as error:
            raise InputError(f"tool_format is not a response schema: {error}") from error
        self._source = json.dumps(schemas, ensure_ascii=False, default=str).replace("\\", "")

    @classmethod
    def named(cls, name: str) -> "Parser":
        text = {"content": "text", "content_args": {"strip": False}, "repeats": True}
        fields = [{"content": text, "tool_calls": call | {"repeats": True}} for call in FORMATS[name]]
        return cls([{"start_anchor_pattern": r"\Z", "fields": one} for one in fields], reads_all=False)

    @classmethod
    def detect(cls, template: Template) -> "Parser":
        """The format that reads back a call as the template writes it."""
        parsers = [cls.named(name) for name in FORMATS]
        prompt = template.render([QUESTION], TOOLS)
        text = template.render([QUESTION, CALLING], TOOLS, prompt=False)
        # The call starts where the two renders differ, or at the tag around that: <think> and <tool_call> share "<t".
        start = text.rfind(QUESTION.content)
        start += len(commonprefix([prompt[prompt.rfind(QUESTION.content) :], text[start:]]))  # noqa: RUF071 (not paths)
        starts = start, max(text.rfind("<", 0, start + 1), 0)
        ends = [len(text), *(text.rfind(token) for token in template.vocabulary.controls_in(text[start:]))]
        for parser in parsers:
            for written in (text[begin:end] for begin in starts for end in ends):
                calls = parser.parse(Parsed(written), "", "", template, TOOLS).calls
                if [call[1:] for call in calls] == [CALL[1:]]:
                    return parser
        raise TemplateError(
            f"{template.name} writes calls in none of the known formats ({', '.join(FORMATS)}); "
            "give a transformers response schema as tool_format"
        )

    def parse(self, reply: Parsed, prompt: str, stop: str, template: Template, tools: str) -> Parsed:
        """`reply`, with the calls taken out of its content. If one is malformed, all stay there."""
        # A user's schema may close a field with the stop token.
        text = reply.content + stop if self.reads_all and stop in self._source else reply.content
        for schema in self._schemas:
            try:
                fields = self._read(schema, text, prompt if self.reads_all else "", template.schemas(tools))
                found = _flat(fields.get("tool_calls", []))
                if fields.get("tool_calls") and not found:
                    raise ValueError("the list of calls is empty")
                calls = tuple(read_call(_unescaped(call), template.vocabulary) for call in found)
            except Exception as error:  # a schema's parsers raise what they like on what a model writes
                return reply._replace(malformed=unescape(str(error.__cause__ or error)))
            if calls or self.reads_all:
                reasoning = next((fields[key] for key in REASONING_KEYS if key in fields), reply.reasoning)
                content = _joined(fields.get("content", "")).removesuffix(stop).strip()
                return Parsed(content, _joined(reasoning), calls)
        return reply

    def _read(self, schema: Any, text: str, prompt: str, tools: list[Row] | None) -> Mapping[str, object]:
        stream = self._new_stream(schema, prefix=prompt, tools=tools)
        stream.feed(text)
        fields, last = stream.finalize()
        # The end of the text closes whatever is open, so that an unclosed call would pass.
        if any(event["type"] == "region_close" and event["field"] == "tool_calls" for event in last):
            closings = schema.fields["tool_calls"].close_literals
            if closings and not text.endswith(tuple(closings)):
                raise ValueError(f"the call is not closed with {closings[0]}")
        return dict(fields)


def _flat(value: object) -> list[object]:
    return [item for one in value for item in _flat(one)] if isinstance(value, list) else [value]


def _joined(value: object) -> str:
    return "".join(map(str, _flat(value)))


def _unescaped(value: object) -> object:
    return json.loads(unescape(json.dumps(value, ensure_ascii=False)))
