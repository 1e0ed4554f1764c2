"""What the two protocols' requests have in common. A field that is not declared is accepted and ignored."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from tailrace.rollout.endpoint.refusals import Refusal
from tailrace.rollout.endpoint.turns import Answer, Json, Query

MODEL = "policy"

Count = Annotated[int, msgspec.Meta(ge=1)]


class Format(msgspec.Struct):
    type: str

    def check(self, param: str) -> None:
        if self.type != "text":
            raise Refusal.unsupported(param, "constrained tokens are not samples of the policy. Use a tool")


class Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""


class Body(msgspec.Struct, kw_only=True):
    """A request, which knows how its protocol words an answer."""

    model: str | None = None
    stream: bool | None = None
    tool_choice: str | Json | None = None

    def query(self) -> Query:
        raise NotImplementedError

    def whole(self, answer: Answer) -> Json:
        raise NotImplementedError

    def events(self, outcome: Answer | Refusal) -> Iterator[str]:
        """The same answer as server-sent events, or the error of a stream that has begun."""
        raise NotImplementedError

    def offered(self, tools: list[Json]) -> list[Json] | None:
        """A model that may call nothing is shown no tools, so that it answers in text."""
        return [] if self.tool_choice == "none" else tools or None


def text_of(content: str | list[Part] | None, param: str) -> str | None:
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        if part.type not in (
            "text",
            "input_text",
            "output_text",
            "reasoning_text",
            "summary_text",
            "refusal",
        ):
            raise Refusal.unsupported(f"{param}[{index}]", f"content must be text, not {part.type!r}")
    return "".join(part.text or part.refusal for part in content)


def role_of(role: str) -> str:
    """Chat templates know OpenAI's `developer` as `system`."""
    return "system" if role == "developer" else role


def check_function(kind: object, name: object, param: str) -> None:
    if kind != "function":
        raise Refusal.unsupported(param, f"a tool's type must be 'function', not {kind!r}")
    if not isinstance(name, str) or not name:
        raise Refusal(400, f"{param} must name its function", "invalid_value", param)


def without_strict(function: Json) -> Json:
    """Nothing enforces `strict`, and a template would copy it into the prompt."""
    return {key: value for key, value in function.items() if key != "strict" and value is not None}
