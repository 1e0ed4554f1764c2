"""The endpoint's two protocols and their errors, over real sockets."""

import json
from contextlib import closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import ADD, CALLING, CALLS, COMPLETIONS, HELLO, RESPONSES, TOOL, answer, events, said

from tailrace.errors import InputError, LimitError
from tailrace.rollout.endpoint import routes

# Chat completions


def test_a_completion_has_every_field_that_openai_requires(turns):
    turns.message = CALLING
    status, body = turns.ask({"model": "gpt-any", "messages": HELLO, "tools": [TOOL]})
    completion = ChatCompletion.model_validate(body)
    (choice,) = completion.choices
    assert (status, completion.model, completion.usage.total_tokens) == (200, "gpt-any", 10)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Adding.")
    assert choice.message.reasoning_content == "Hm."
    assert [(call.id, call.function.arguments) for call in choice.message.tool_calls] == [
        ("call1", '{"a": 1, "b": "é"}'),
        ("call2", '{"a": 2, "b": "é"}'),
    ]


def test_a_stream_adds_up_to_the_same_completion(turns):
    turns.message = CALLING
    options = {
        "model": "m",
        "messages": HELLO,
        "tools": [{"type": "function", "function": ADD | {"strict": True}}],
    }
    with turns.client() as client, client.chat.completions.stream(**options) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Adding.")
    assert [call.function.parsed_arguments["a"] for call in choice.message.tool_calls] == [1, 2]


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_has_usage_only_if_asked(turns, usage):
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": usage}}
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in events(turns.send(body))]
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [10] * usage


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({"max_tokens": 5}, {"max_tokens": 5}),
        ({"max_tokens": 5, "max_completion_tokens": 6}, {"max_tokens": 6}),
        ({"stop": "END"}, {"stop": ("END",)}),
        ({"stop": ["a", "", "b"]}, {"stop": ("a", "b")}),
        ({"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}, {"tools": [TOOL]}),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": ADD}}, {"tools": [TOOL]}),
        ({"tools": [], "n": 1, "logit_bias": {}, "response_format": {"type": "text"}}, {}),
        ({"temperature": 0, "top_p": 0.1, "seed": 1, "presence_penalty": 2, "metadata": {"a": "b"}}, {}),
        (dict.fromkeys(["model", "tools", "n", "stop", "stream", "stream_options", "max_tokens"]), {}),
    ],
)
def test_what_a_request_asks_of_its_turn(turns, fields, asked):
    assert turns.ask({"messages": HELLO} | fields)[0] == 200
    assert turns.asked == [{"messages": HELLO, "tools": None, "max_tokens": None, "stop": ()} | asked]


def test_messages_reach_the_turn_as_a_template_knows_them(turns):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    dumped = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": ""}
    turns.ask({"messages": [{"role": "developer", "content": parts}, dumped, result]})
    assert turns.asked[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        result,
    ]


def test_tool_choice_none_returns_no_calls(turns):
    turns.message = CALLING
    (choice,) = turns.ask({"messages": HELLO, "tools": [TOOL], "tool_choice": "none"})[1]["choices"]
    assert turns.asked[0]["tools"] == []  # with None, the prompt's own would be offered
    assert choice["finish_reason"] == "stop" and "tool_calls" not in choice["message"]


def test_a_call_of_an_unknown_tool_comes_as_text(turns):
    unknown = {"id": "c", "function": {"name": "sub", "arguments": {}}}
    turns.message = CALLING | {"tool_calls": [CALLS[0], unknown]}
    (choice,) = turns.ask({"messages": HELLO, "tools": [TOOL]})[1]["choices"]
    assert choice["finish_reason"] == "stop" and "tool_calls" not in choice["message"]
    said, *calls = choice["message"]["content"].splitlines()
    assert (said, [*map(json.loads, calls)]) == ("Adding.", [CALLS[0]["function"], unknown["function"]])


def test_half_a_character_in_a_call_can_be_sent_back(turns):
    turns.message = {"tool_calls": [{"id": "c", "function": {"name": "add", "arguments": {"a": "\ud83d"}}}]}
    message = turns.ask({"messages": HELLO, "tools": [TOOL]})[1]["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": "\ud83d"}
    assert turns.ask({"messages": [*HELLO, message]})[0] == 200


def test_models(turns):
    with turns.client() as client:
        assert [model.id for model in client.models.list()] == ["policy"]
        assert client.models.retrieve("any").id == "any"


# Responses


def test_a_response_sent_back_as_input_is_the_message_that_it_came_from(turns):
    turns.message = CALLING
    options = {"instructions": "Be brief.", "tools": [{"type": "function", "strict": True} | ADD]}
    body = turns.ask({"input": "Hello", "max_output_tokens": 9} | options, path=RESPONSES)[1]
    response = Response.model_validate(body)
    assert (response.status, response.output_text, response.usage.total_tokens) == (
        "completed",
        "Adding.",
        10,
    )
    results = [{"type": "function_call_output", "call_id": f"call{a}", "output": str(a)} for a in (2, 1)]
    turns.ask({"input": [*HELLO, *body["output"], *results]} | options, path=RESPONSES)

    first, second = turns.asked
    system = {"role": "system", "content": "Be brief."}
    assert first == {"messages": [system, *HELLO], "tools": [TOOL], "max_tokens": 9, "stop": ()}
    for call in second["messages"][2]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    tool_messages = [{"role": "tool", "tool_call_id": f"call{a}", "content": str(a)} for a in (2, 1)]
    assert second["messages"] == [system, *HELLO, CALLING, *tool_messages]


def test_a_streamed_response_is_valid_event_by_event(turns):
    turns.message = CALLING
    options = {"model": "m", "input": "Hello", "tools": [{"type": "function"} | ADD]}
    sent = events(turns.send(options | {"stream": True}, path=RESPONSES))
    parsed = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event.sequence_number for event in parsed] == list(range(len(sent)))
    with turns.client() as client, client.responses.stream(**options) as stream:
        assert "".join(one.delta for one in stream if one.type == "response.output_text.delta") == "Adding."
        kinds = [item.type for item in stream.get_final_response().output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]


def test_a_turn_that_is_cut_short_says_so(turns):
    turns.finish_reason = "length"
    assert turns.ask()[1]["choices"][0]["finish_reason"] == "length"
    last = events(turns.send({"input": "Hello", "stream": True}, path=RESPONSES))[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


# Errors

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"n": 2}, "n is not"),
        (COMPLETIONS, {"logit_bias": {"5": 1}}, "logit_bias"),
        (COMPLETIONS, {"response_format": {"type": "json_object"}}, "response_format"),
        (COMPLETIONS, {"response_format": {"type": "json_schema"}, "stream": True}, "response_format"),
        (COMPLETIONS, {"messages": IMAGE}, "messages[0].content[0]"),
        (COMPLETIONS, {"functions": [ADD]}, "functions"),
        (COMPLETIONS, {"audio": {"voice": "alloy"}}, "audio"),
        (COMPLETIONS, {"messages": []}, "messages"),
        (COMPLETIONS, {"messages": [{"content": "Hello"}]}, "role"),
        (COMPLETIONS, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"stop": [1]}, "stop"),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "tools[0]"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPONSES, {"input": IMAGE}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": "1"}]}, "call_id"),
        (RESPONSES, {"input": []}, "input"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(turns, path, fields, named):
    status, body = turns.ask({"messages": HELLO, "input": "Hello"} | fields, path=path)
    assert (status, turns.asked) == (400, [])
    assert named in body["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"messages": [{"role": "\xff"}]}', b'{"logit_bias": {"a": ' + b"[" * 100_000],
    ids=["empty", "cut", "list", "not UTF-8", "deep"],
)
def test_a_body_that_is_no_request(turns, body):
    assert turns.ask(body)[0] == 400


NAMES = [
    "messages",
    "input",
    "tools",
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "stop",
    "output",
]
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "user", "text", "function", "function_call"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
)


@pytest.mark.slow
def test_no_json_is_a_server_error(turns):
    @settings(max_examples=100)
    @given(
        st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2), st.sampled_from([COMPLETIONS, RESPONSES])
    )
    def check(fields, path):
        assert turns.ask({"messages": HELLO, "input": HELLO} | fields, path=path)[0] in (200, 400)

    check()


def test_other_paths_methods_and_encodings(turns):
    status, body = turns.ask(path="/embeddings")
    assert status == 404 and "/v1/chat/completions" in body["error"]["message"]
    assert turns.ask(method="GET")[0] == 405
    assert turns.ask(headers={"Content-Encoding": "gzip"})[0] == 415


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (InputError("messages[429] is wrong"), 400, "invalid_value"),
        (LimitError("length"), 400, "context_length_exceeded"),
        (LimitError("turns"), 400, "turns_limit_exceeded"),
        (LimitError("time"), 400, "time_limit_exceeded"),
        (LimitError("ended"), 400, "episode_ended"),
        (KeyError(429), 500, "server_error"),
    ],
)
def test_a_failed_turn_is_not_retried_nor_taken_for_a_rate_limit(
    turns, monkeypatch, error, status, code, stream
):
    monkeypatch.setattr(routes, "HEARTBEAT", 120)
    turns.error = error
    with turns.client() as client, pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(model="m", messages=HELLO, stream=stream)
    assert (raised.value.status_code, raised.value.code) == (status, code)
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert "429" not in str(raised.value)


def test_a_waiting_stream_gets_comments_within_its_timeout(turns, monkeypatch):
    monkeypatch.setattr(routes, "HEARTBEAT", 1000)
    turns.go.clear()
    with closing(
        turns.send({"messages": HELLO, "stream": True}, {"x-stainless-read-timeout": "0.2"})
    ) as sent:
        response = sent.getresponse()
        assert [response.readline() for _ in range(4)] == [b": waiting\n", b"\n"] * 2
        turns.go.set()
        rest = response.read()
    assert b"turn 1" in rest and rest.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("path", [COMPLETIONS, RESPONSES])
def test_an_error_raises_in_a_stream_that_has_begun(turns, monkeypatch, path):
    monkeypatch.setattr(routes, "HEARTBEAT", 0.05)
    turns.go.clear()
    turns.error = LimitError("time")
    with turns.client() as client:
        if path == RESPONSES:
            stream = client.responses.create(model="m", input=HELLO, stream=True)
        else:
            stream = client.chat.completions.create(model="m", messages=HELLO, stream=True)
        turns.go.set()
        with pytest.raises(openai.APIError, match="spent its time"):
            list(stream)


def test_a_body_past_the_limit_is_refused_before_it_is_sent(turns):
    status, body = turns.ask(b"{", {"Content-Length": str(routes.BODY_LIMIT + 1)})
    assert status == 413 and "16 MiB" in body["error"]["message"]


def test_a_client_that_sends_it_all_the_same_still_reads_the_refusal(turns):
    assert turns.ask(b" " * (routes.BODY_LIMIT + 1))[0] == 413
    assert turns.ask(iter([b" " * 2**20] * 17))[0] == 413  # in chunks, of no stated length
    assert turns.ask(json.dumps({"messages": HELLO}).encode().ljust(routes.BODY_LIMIT))[0] == 200


def test_a_client_that_waits_to_send_its_body_is_told_to(turns):
    body = json.dumps({"messages": HELLO}).encode()
    connection = turns.send(b"", {"Expect": "100-continue", "Content-Length": str(len(body))})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(body)
    assert said(answer(connection)) == "turn 1"
