"""What the two protocols' requests have in common. A field that is not declared is accepted and ignored."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from tailrace._dynamic import JsonObject
from tailrace.rollout.endpoint.errors import ApiError
from tailrace.rollout.endpoint.turns import Answer, Query

MODEL = "policy"
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")

Count = Annotated[int, msgspec.Meta(ge=1)]


class Format(msgspec.Struct):
    type: str

    def check(self, param: str) -> None:
        if self.type != "text":
            raise ApiError.unsupported(param, "constrained tokens are not samples of the policy. Use a tool")


class Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""


class Body(msgspec.Struct, kw_only=True):
    """A request, which also writes the response in its own protocol."""

    model: str | None = None
    stream: bool | None = None
    tool_choice: str | JsonObject | None = None

    @property
    def model_name(self) -> str:
        return self.model or MODEL

    def query(self) -> Query:
        raise NotImplementedError

    def response(self, answer: Answer) -> JsonObject:
        raise NotImplementedError

    def events(self, outcome: Answer | ApiError) -> Iterator[str]:
        """The same answer as server-sent events, or the error of a stream that has begun."""
        raise NotImplementedError

    def offered(self, given: list[tuple[object, JsonObject]]) -> list[JsonObject] | None:
        """The schemas of these (type, function) pairs. None offers the prompt's own tools, and [] offers none."""
        for index, (kind, function) in enumerate(given):
            param = f"tools[{index}]"
            if kind != "function":
                raise ApiError.unsupported(param, f"a tool's type must be 'function', not {kind!r}")
            if not (isinstance(name := function.get("name"), str) and name):
                raise ApiError.invalid(f"{param} must name its function", param)
        tools: list[JsonObject] = [{"type": "function", "function": function} for _, function in given]
        return [] if self.tool_choice == "none" else tools or None


def text_of(content: str | list[Part] | None, param: str) -> str | None:
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        if part.type not in _TEXT_PARTS:
            raise ApiError.unsupported(f"{param}[{index}]", f"content must be text, not {part.type!r}")
    return "".join(part.text or part.refusal for part in content)


def role_of(role: str) -> str:
    """Chat templates know OpenAI's `developer` as `system`."""
    return "system" if role == "developer" else role
