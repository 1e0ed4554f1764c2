"""`POST /v1/chat/completions`."""

import json
from collections.abc import Iterator
from typing import Annotated

import msgspec

from tailrace._dynamic import JsonObject
from tailrace.rollout.endpoint.bodies import Body, Count, Format, Part, role_of, text_of
from tailrace.rollout.endpoint.errors import ApiError
from tailrace.rollout.endpoint.turns import Answer, Query


class Message(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[JsonObject] | None = None
    tool_call_id: str | None = None

    def as_dict(self, index: int) -> JsonObject:
        given = {key: value for key, value in msgspec.structs.asdict(self).items() if value}
        param = f"messages[{index}].content"
        content = text_of(self.content, param)
        if content is None and self.role != "assistant":
            raise ApiError.invalid(f"{param} is missing", param)
        return given | {"role": role_of(self.role), "content": content or ""}


class Tool(msgspec.Struct):
    type: str = "function"
    function: JsonObject = {}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Completion(Body, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    tools: list[Tool] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    logit_bias: JsonObject | None = None
    response_format: Format | None = None
    functions: list[JsonObject] | None = None
    audio: JsonObject | None = None

    def query(self) -> Query:
        if self.n not in (None, 1):
            raise ApiError.unsupported("n", "a request is one turn. Send it again for another sample")
        if self.logit_bias:
            raise ApiError.unsupported("logit_bias", "biased tokens are not samples of the policy")
        if self.functions:
            raise ApiError.unsupported("functions", "send them as tools")
        if self.audio:
            raise ApiError.unsupported("audio", "the model writes text")
        if self.response_format:
            self.response_format.check("response_format")
        return Query(
            messages=[message.as_dict(index) for index, message in enumerate(self.messages)],
            tools=self.offered([(tool.type, tool.function) for tool in self.tools or []]),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or [])),
        )

    def response(self, answer: Answer) -> JsonObject:
        choice = _choice(_finish_reason(answer), message=_message(answer))
        return self._head(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, outcome: Answer | ApiError) -> Iterator[str]:
        chunks = [{"error": outcome.json()}] if isinstance(outcome, ApiError) else self._chunks(outcome)
        for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    def _chunks(self, answer: Answer) -> list[JsonObject]:
        head, delta = self._head(answer, "chat.completion.chunk"), _message(answer)
        for index, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = index
        chunks = [
            head | {"choices": [_choice(None, delta=delta)]},
            head | {"choices": [_choice(_finish_reason(answer), delta={})]},
        ]
        if self.stream_options and self.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": _usage(answer)})
        return chunks

    def _head(self, answer: Answer, kind: str) -> JsonObject:
        model = self.model_name
        return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": answer.created, "model": model}


def _choice(finish_reason: str | None, **content: JsonObject) -> JsonObject:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _message(answer: Answer) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": answer.content or (None if answer.calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in answer.calls
        ]
    return message


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_short else "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> JsonObject:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
