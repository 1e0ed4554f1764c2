"""`POST /v1/responses`, without stored state: a request carries its whole history."""

import json
from collections.abc import Iterator

import msgspec

from tailrace._dynamic import JsonObject
from tailrace.rollout.endpoint.bodies import Body, Count, Format, Part, role_of, text_of
from tailrace.rollout.endpoint.errors import ApiError
from tailrace.rollout.endpoint.turns import Answer, Query

Event = tuple[str, JsonObject]


class Item(msgspec.Struct):
    """A message, some reasoning, a call or a call's result."""

    type: str = "message"
    role: str | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None

    def message(self, param: str) -> JsonObject:
        match self.type:
            case "message":
                self._require(param, "role")
                return {"role": role_of(self.role or ""), "content": self._text(param)}
            case "reasoning":
                text = self._text(param)  # LangChain sends the item back without its text
                return {"role": "assistant", "content": ""} | ({"reasoning_content": text} if text else {})
            case "function_call":
                self._require(param, "call_id", "name", "arguments")
                function = {"name": self.name, "arguments": self.arguments}
                call = {"id": self.call_id, "type": "function", "function": function}
                return {"role": "assistant", "content": "", "tool_calls": [call]}
            case "function_call_output":
                self._require(param, "call_id", "output")
                content = text_of(self.output, f"{param}.output")
                return {"role": "tool", "tool_call_id": self.call_id, "content": content}
        raise ApiError.unsupported(param, f"an item cannot be of the type {self.type!r}")

    def _text(self, param: str) -> str:
        return text_of(self.content, f"{param}.content") or ""

    def _require(self, param: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is None:
                raise ApiError.invalid(f"{param} has no {name}", f"{param}.{name}")


class Text(msgspec.Struct):
    format: Format | None = None


class Response(Body, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    tools: list[JsonObject] | None = None
    max_output_tokens: Count | None = None
    text: Text | None = None
    previous_response_id: str | None = None
    conversation: str | JsonObject | None = None
    prompt: JsonObject | None = None
    background: bool | None = None

    def query(self) -> Query:
        for param in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, param):
                raise ApiError.unsupported(param, "nothing is stored. Send the whole history as input")
        if self.text and self.text.format:
            self.text.format.check("text.format")
        keys = "name", "description", "parameters"
        tools = [(tool.get("type"), {key: tool.get(key) for key in keys}) for tool in self.tools or []]
        return Query(self._messages(), self.offered(tools), self.max_output_tokens, ())

    def _messages(self) -> list[JsonObject]:
        """The items as chat messages. The items of one turn (reasoning, text, calls) become one message again."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages: list[JsonObject] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        before = None
        for index, item in enumerate(items):
            message = item.message(f"input[{index}]")
            follows = before is not None and messages[-1]["role"] == message["role"] == "assistant"
            if follows and item.type == "function_call":
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            elif follows and item.type == "message" and before != "message":
                messages[-1]["content"] += message["content"]
            else:
                messages.append(message)
            before = item.type
        if not messages:
            raise ApiError.invalid("input is empty", "input")
        return messages

    def response(self, answer: Answer) -> JsonObject:
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": answer.created,
            "model": self.model_name,
            "status": _status(answer),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_short else None,
            "output": list(_output(answer)),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def events(self, outcome: Answer | ApiError) -> Iterator[str]:
        events: list[Event]
        if isinstance(outcome, ApiError):
            # The protocol has the error's fields in the event, but openai raises only if they are under `error`.
            events = [("error", {**outcome.json(), "error": outcome.json()})]
        else:
            events = [(f"response.{kind}", fields) for kind, fields in _events(self.response(outcome))]
        for number, (kind, fields) in enumerate(events):
            yield f"event: {kind}\ndata: {json.dumps(fields | {'type': kind, 'sequence_number': number})}\n\n"


def _status(answer: Answer) -> str:
    return "incomplete" if answer.cut_short else "completed"


def _output(answer: Answer) -> Iterator[JsonObject]:
    if answer.reasoning:
        thought = {"type": "reasoning_text", "text": answer.reasoning}
        yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [thought]}
    if answer.content or not answer.calls:
        yield {
            "type": "message",
            "id": f"msg_{answer.id}",
            "role": "assistant",
            "status": _status(answer),
            "content": [{"type": "output_text", "text": answer.content, "annotations": []}],
        }
    for index, call in enumerate(answer.calls):
        yield {
            "type": "function_call",
            "id": f"fc_{answer.id}_{index}",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
            "status": "completed",
        }


def _events(response: JsonObject) -> Iterator[Event]:
    unknown = dict.fromkeys(["usage", "incomplete_details"])
    begun: JsonObject = response | unknown | {"status": "in_progress", "output": []}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        empty: JsonObject = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        yield from _content_events(item, {"output_index": index, "item_id": item["id"]})
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _content_events(item: JsonObject, where: JsonObject) -> Iterator[Event]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"arguments": item["arguments"], "name": item["name"]}
        return
    (part,), where = item["content"], where | {"content_index": 0}
    yield "content_part.added", where | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
    yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
    yield "content_part.done", where | {"part": part}
