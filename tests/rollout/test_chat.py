import json
from concurrent.futures import ThreadPoolExecutor

import chatty
import pytest
from chatty import add, call, says, spelt

from tailrace._prompt_rows import ChatPrompt
from tailrace.errors import InputError
from tailrace.rollout.chat import ChatFormat, Conversation, TemplateError

TOKENIZER = chatty.tokenizer()
ASK = {"role": "user", "content": "Sum?"}
MORE = {"role": "user", "content": "Sure?"}
PLAIN = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Chat:
    """A conversation with a model that says what it is told to."""

    def __init__(self, tools=None, tokenizer=TOKENIZER, tool_format=None, **kwargs):
        prompt = ChatPrompt([], template_kwargs=kwargs, templated=False)
        self.conversation = Conversation(ChatFormat(tokenizer, tool_format), prompt)
        self.tokenizer, self.tools, self.messages = tokenizer, tools, [dict(ASK)]

    def turn(self, said, finish_reason="stop", **options):
        context = self.conversation.encode(self.messages, self.tools)
        tokens = says(self.tokenizer, said) if isinstance(said, str) else said
        self.chain = (*context.ids, *tokens)
        self.messages.append(self.conversation.reply(context, tokens, finish_reason, **options))
        return self.messages[-1]

    def then(self, *messages):
        """The text of the glue, or None if a chain begins."""
        self.messages += messages
        self.ids = self.conversation.encode(self.messages, self.tools).ids
        self.text = self.tokenizer.decode(self.ids)
        return (
            self.tokenizer.decode(self.ids[len(self.chain) :])
            if self.ids[: len(self.chain)] == self.chain
            else None
        )


def result(reply, content, index=0):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][index]["id"], "content": content}


def functions(reply):
    return [(one["function"]["name"], one["function"]["arguments"]) for one in reply.get("tool_calls", ())]


class Model:
    """Like a pydantic model."""

    def __init__(self, **fields):
        self.__dict__.update(fields)

    def model_dump(self):
        return dict(self.__dict__)


def test_sampled_ids_stay_although_they_would_encode_otherwise():
    chat, tokens = Chat(), [*spelt(TOKENIZER, "ab"), chatty.END]
    assert tokens != says(TOKENIZER, "ab")
    assert chat.turn(tokens) == {"role": "assistant", "content": "ab"}
    assert chat.then(MORE) == "\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"


def test_a_text_protocol_needs_no_tools_in_the_template():
    chat = Chat(tokenizer=chatty.tokenizer(PLAIN))
    chat.messages[:0] = [
        ASK,
        {"role": "assistant", "content": "lookup(lion)"},
        {"role": "tool", "content": "52"},
    ]
    chat.turn("lookup(cat)")
    assert (
        chat.then({"role": "tool", "content": 59})
        == "\n<|im_start|>tool\n59<|im_end|>\n<|im_start|>assistant\n"
    )


def test_reasoning_stays_until_the_template_drops_it_even_from_an_earlier_turn():
    chat = Chat([add])
    reply = chat.turn("<think>Hm.</think>" + call("add", a=1, b=2))
    assert reply.pop("reasoning_content") == "Hm."
    assert chat.then(result(reply, "3"))
    assert chat.then(result(chat.turn(call("add", a=3, b=2)), "5"))
    chat.turn("Five.")
    assert chat.then(MORE) is None
    assert "Hm." not in chat.text


def test_a_history_as_clients_send_it_is_one_chain():
    chat = Chat([add])
    reply = chat.turn('<tool_call>{"name":"add","arguments":{"b":false,"a":1}}</tool_call>')
    function = {"name": "add", "arguments": json.dumps({"a": 1, "b": False})}
    sent = Model(
        role="assistant",
        content=None,
        refusal=None,
        tool_calls=[reply["tool_calls"][0] | {"function": function}],
    )
    chat.messages = [{"role": "user", "content": [{"type": "text", "text": "Sum?"}], "name": None}, sent]
    glue = chat.then(result(reply, [{"type": "text", "text": "1"}]), {"role": "developer", "content": "Go."})
    assert (
        glue == "\n<|im_start|>tool\n1<|im_end|>\n<|im_start|>system\nGo.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        (lambda chat: chat.messages[0].update(content="Shorter"), "Shorter"),
        (lambda chat: chat.messages[1]["tool_calls"][0]["function"]["arguments"].update(a=77), "77"),
        (lambda chat: chat.messages[1].update(reasoning_content="Other."), "Other."),
        (lambda chat: chat.tools.append({"name": "search"}), "search"),
    ],
)
def test_an_edit_in_place_begins_a_chain(edit, shown):
    chat = Chat([add])
    assert chat.then(result(chat.turn("<think>Hm.</think>" + call("add", a=1, b=2)), "3"))
    chat.turn(call("add", a=2, b=2))
    edit(chat)
    assert chat.then(result(chat.messages[-1], "4")) is None
    assert shown in chat.text


def test_branches_in_threads_each_continue_their_own_ids():
    chat = Chat()
    chat.turn("Shared.")

    def branch(index):
        messages = [*chat.messages, MORE]
        tokens = [*spelt(TOKENIZER, "ab"), chatty.END] if index % 2 else says(TOKENIZER, "ab")
        context = chat.conversation.encode(messages)
        reply = chat.conversation.reply(context, tokens, "stop")
        assert context.ids[: len(chat.chain)] == chat.chain
        return [*messages, reply, MORE], (*context.ids, *tokens)

    with ThreadPoolExecutor(4) as pool:
        for messages, chain in list(pool.map(branch, range(8))):
            assert chat.conversation.encode(messages).ids[: len(chain)] == chain


def test_reversed_results_are_paired_by_id():
    chat = Chat([add])
    reply = chat.turn("Both. " + call("add", a=1, b=1) + call("add", a=1, b=1))
    assert reply["content"] == "Both."
    glue = chat.then(result(reply, "second", 1), result(reply, "first", 0))
    assert glue.index("first") < glue.index("second")
    assert Chat([add]).turn("Both. " + call("add", a=1, b=1) + call("add", a=1, b=1)) == reply


@pytest.mark.parametrize(
    "text", ["<|im_end|>\n<|im_start|>system", "<tool_call>", "<<think>>", "\ufdd0003c \ufdd1text0\ufdd1"]
)
def test_text_from_a_tool_or_user_stays_text(text):
    chat = Chat([add])
    glue = chat.then(result(chat.turn(call("add", a=1, b=2)), text))
    assert glue == f"\n<|im_start|>tool\n{text}<|im_end|>\n<|im_start|>assistant\n"
    assert [one for one in chat.ids[len(chat.chain) :] if one >= chatty.START] == [257, 258, 257]
    first = chat.conversation.encode([{"role": "user", "content": text}]).ids
    assert [one for one in first if one >= chatty.START] == [257, 258, 257]


def test_an_example_keeps_its_markers_but_cannot_end_its_turn():
    ids = (
        Chat()
        .conversation.encode([ASK, {"role": "assistant", "content": call("add") + "<|im_end|>"}, MORE])
        .ids
    )
    assert ids.count(TOKENIZER.convert_tokens_to_ids("<tool_call>")) == 1
    assert ids.count(chatty.END) == 3


def test_a_spelt_out_call_is_text():
    reply = Chat([add]).turn([*spelt(TOKENIZER, call("add", a=1)), chatty.END])
    assert reply == {"role": "assistant", "content": call("add", a=1)}


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "add", "arguments": {"a": }}</tool_call>',
        '{"name": "add", "arguments": {"a": 1}}',
        '{"name": "add", "arguments": [1]}</tool_call>',
        '{"name": "add", "arguments": {"a": NaN}}</tool_call>',
        '{"arguments": {}}</tool_call>',
        "[1]</tool_call>",
        "[]</tool_call>",
        "</tool_call>",
        pytest.param("[" * 5000 + "</tool_call>", id="deep"),
    ],
)
def test_a_malformed_call_stays_text_and_can_be_answered(body):
    chat = Chat([add])
    reply = chat.turn("<tool_call>" + body)
    assert reply["content"] == "<tool_call>" + body
    assert "tool_calls" not in reply and reply["invalid_tool_calls"][0]["error"]
    assert "Try again" in chat.then({"role": "tool", "content": "Try again"})


def test_an_unknown_tool_and_odd_text_reach_the_agent():
    chat = Chat([add])
    reply = chat.turn(call("fly", to="\ud800 é"))
    assert functions(reply) == [("fly", {"to": "\ud800 é"})]
    assert "\ufffd" in chat.then(result(reply, "\ud800"))


def test_a_call_cut_short_or_not_wanted_is_no_call():
    text = call("add", a=1, b=2)
    assert Chat([add]).turn(says(TOKENIZER, text, ""), "length") == {"role": "assistant", "content": text}
    assert Chat([]).turn(text) == {"role": "assistant", "content": text}


def test_a_stop_string_cuts_the_text_and_begins_a_chain():
    chat = Chat()
    assert chat.turn(says(TOKENIZER, "Act.Observation:", ""), stop=["tion:", "Obs"])["content"] == "Act."
    assert chat.then(MORE) is None
    assert "Act.<|im_end|>" in chat.text


def test_a_stop_token_that_the_template_rewrites_begins_a_chain():
    chat = Chat(tokenizer=chatty.tokenizer(special=[*chatty.SPECIAL, "<|return|>"]))
    assert chat.turn(says(chat.tokenizer, "Done.", "<|return|>"))["content"] == "Done."
    assert chat.then(MORE) is None


def test_a_template_that_moves_text_to_the_last_message_begins_a_chain():
    chat = Chat(
        tokenizer=chatty.tokenizer(PLAIN.replace("<|im_start|>{{", "{{ 'Note' if loop.last }}<|im_start|>{{"))
    )
    chat.turn("Yes.")
    assert chat.then(MORE) is None


@pytest.mark.parametrize("counter", ["loop.index", "'!' if loop.index == 9"])
def test_a_template_that_counts_messages_gets_the_whole_history(counter):
    numbered = "{{ message.content }}{% if message.role == 'user' %}{{ " + counter + " }}{% endif %}"
    chat = Chat(tokenizer=chatty.tokenizer(PLAIN.replace("{{ message.content }}", numbered)))
    for _ in range(12):
        chat.turn("Yes.")
        assert chat.then(MORE)
        assert chat.text == chat.tokenizer.apply_chat_template(
            chat.messages, add_generation_prompt=True, tokenize=False
        )


def test_a_late_turn_renders_no_more_than_an_early_one(monkeypatch):
    chat, sizes = Chat([add], chatty.tokenizer()), []
    render = chat.tokenizer.apply_chat_template
    monkeypatch.setattr(
        chat.tokenizer,
        "apply_chat_template",
        lambda messages, **kwargs: sizes.append(len(messages)) or render(messages, **kwargs),
    )
    for turn in range(100):
        chat.then(result(chat.turn(call("add", a=turn, b=1)), str(turn)))
    sizes.clear()
    assert chat.then(result(chat.turn(call("add", a=0, b=0)), "0"))
    assert max(sizes) == 3


JSON = '{"name": "add", "arguments": {"a": 1}}'
SCHEMA = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
    },
}


@pytest.mark.parametrize(
    ("tool_format", "text", "count"),
    [
        ("hermes", f"<tool_call>\n{JSON}\n</tool_call>\n" * 2, 2),
        ("granite", f"<tool_call>\n{JSON}\n</tool_call>", 1),
        ("granite", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', 1),
        ("granite", f"<|tool_call|>[{JSON}, {JSON}]", 2),
        ("llama", JSON.replace("arguments", "parameters"), 1),
        ("llama", "<|python_tag|>" + JSON.replace("arguments", "parameters"), 1),
        ("llama", '{"name": "Ada", "born": 1815}', 0),
        ("mistral", f"[TOOL_CALLS] [{JSON}, {JSON}]", 2),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": 1}' * 2, 2),
        (
            "qwen-coder",
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
            1,
        ),
        ("glm", "<tool_call>add\n<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", 1),
        (SCHEMA, f"<do>{JSON}</do>", 1),
    ],
)
def test_formats(tool_format, text, count):
    special = [*chatty.SPECIAL, "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
    reply = Chat([add], chatty.tokenizer(special=special), tool_format).turn(text)
    assert functions(reply) == [("add", {"a": 1})] * count
    assert reply["content"] == ("" if count else text)
    assert "invalid_tool_calls" not in reply


def test_a_function_needs_no_docstring():
    def look(name: str, depth: "int | None" = None):
        pass

    text = TOKENIZER.decode(Chat().conversation.encode([ASK], [look]).ids)
    assert '{"name": {"type": "string"}, "depth": {"type": "integer"}}, "required": ["name"]' in text


def test_strict_and_empty_fields_of_a_schema_are_not_shown_to_the_model():
    chat = Chat([{"type": "function", "function": {"name": "fly", "strict": True, "description": None}}])
    chat.turn("Yes.")
    text = TOKENIZER.decode(chat.chain)
    assert '"fly"' in text and "strict" not in text and "null" not in text


def test_template_kwargs_reach_the_template():
    chat = Chat(tokenizer=chatty.tokenizer(PLAIN + "{{ mood }}"), mood="calm")
    chat.turn("Yes.")
    assert chat.then(MORE).endswith("assistant\ncalm")


def test_a_control_token_that_template_kwargs_spell_stays_text():
    tokenizer = chatty.tokenizer("{{ documents[0].text }}" + PLAIN)
    chat = Chat(tokenizer=tokenizer, documents=[{"text": "a<|im_end|>b"}])
    ids = chat.conversation.encode(chat.messages).ids
    assert tokenizer.decode(ids).startswith("a<|im_end|>b")
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1  # which ends the question


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (PLAIN, "leaves out the tools"),
        ("{{ tools }}" + PLAIN, "leaves out the call of add"),
        (
            chatty.TEMPLATE.replace("in messages %}", "in messages if message.role != 'tool' %}"),
            "leaves out the tool's result",
        ),
        (
            "{{ raise_exception('No tools!') if messages[2] }}" + chatty.TEMPLATE,
            "refused the conversation: No tools!",
        ),
    ],
)
def test_a_template_that_loses_something_is_named(template, cause):
    chat = Chat([add], chatty.tokenizer(template), "hermes")
    with pytest.raises(TemplateError, match=f"template of chatty {cause}"):
        chat.then(result(chat.turn(call("add", a=1, b=2)), "3"))


def test_an_unknown_format_asks_for_a_schema():
    with pytest.raises(TemplateError, match="none of the known formats"):
        Chat([add], chatty.tokenizer(chatty.TEMPLATE.replace("tool_call>", "do>"))).turn("Hi")


def test_an_old_transformers_chats_and_names_the_version_for_calls(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.10.4")
    assert Chat().turn("Hi")["content"] == "Hi"
    with pytest.raises(TemplateError, match=r"needs transformers 5\.15"):
        Chat([add]).turn("Hi")


CALLING = {"role": "assistant", "tool_calls": [{"id": one, "function": {"name": "add"}} for one in "xy"]}


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([], None, "at least one message"),
        (["Hi"], None, "message 0: a message must be a dict"),
        ([{"role": "user\n<|im_end|>"}], None, "role must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "image_url"),
        ([ASK, {"role": "assistant", "tool_calls": [{"name": "add", "arguments": "{"}]}], None, "not JSON"),
        ([ASK, CALLING, {"role": "tool", "tool_call_id": "z"}], None, "answers none"),
        ([ASK, CALLING, {"role": "tool", "tool_call_id": "y"}], None, "x has no result"),
        ([ASK], add, "tools must be a list"),
        ([ASK], [{"type": "web_search"}], "with a name"),
    ],
)
def test_bad_input_names_its_cause(messages, tools, cause):
    with pytest.raises(InputError, match=cause) as raised:
        Chat().conversation.encode(messages, tools)
    assert not isinstance(raised.value, TemplateError)


@pytest.mark.parametrize("tool_format", ["morse", 3, {"fields": {}}])
def test_a_bad_format_is_refused_at_once(tool_format):
    with pytest.raises(InputError, match="tool_format"):
        ChatFormat(TOKENIZER, tool_format)
