"""Agents written for OpenAI's protocols, with their real clients, give rows of the ids that the engine saw."""

import asyncio
import json
import socket
import threading
from contextlib import closing

import agents
import aiohttp
import chatty
import loopback
import openai
import pytest
import smolagents
from chatty import add, call
from scripted import wait_until

import tailrace as tr
from tailrace.engines import Engine, Result, Simulated, Specs

QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}]
TOKENIZER = chatty.tokenizer()

agents.set_tracing_disabled(True)


class Model(Engine):
    """Says its lines in order, the last for ever, once `go` is set."""

    def __init__(self, *lines, **specs):
        self.lines, self.specs, self.requests, self.sampled = lines, Specs(**specs), [], []
        self.go = threading.Event()
        self.go.set()

    async def start(self, **_):
        return self.specs

    async def generate(self, request):
        line = self.lines[min(len(self.requests), len(self.lines) - 1)]
        self.requests.append(request)
        while not self.go.is_set():
            await asyncio.sleep(0.005)
        tokens = chatty.says(TOKENIZER, line)
        reason, tokens = "stop" if len(tokens) <= request.budget else "length", tokens[: request.budget]
        self.sampled.append(tokens)
        yield Result(tokens=tokens, logprobs=[-1.0] * len(tokens), finish_reason=reason)


def run(agent, engine, **options):
    with tr.Rollout([engine], tokenizer=TOKENIZER, agent=agent, **options) as rollout:
        return rollout.generate(tr.read_prompts([{"prompt": QUESTION}], tokenizer=TOKENIZER), timeout=200)


def assert_trainable(batch, model):
    """The unmasked stretches are the engine's turns, and each comes after exactly the ids that it was given."""
    found = []
    for prompt, response, mask in zip(
        *(batch[name].tolist() for name in ("prompt_ids", "response_ids", "response_mask")), strict=True
    ):
        edges = [
            at
            for at, pair in enumerate(zip([False, *mask], [*mask, False], strict=True))
            if pair[0] != pair[1]
        ]
        found += [
            (prompt + response[:a], response[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)
        ]
    assert found == [(list(one.tokens), ids) for one, ids in zip(model.requests, model.sampled, strict=True)]
    assert batch["logprobs"].values.tolist() == (-batch["response_mask"].values.float()).tolist()


def client_of(episode, kind=openai.OpenAI):
    return kind(base_url=episode.base_url, api_key=episode.api_key)


def ask(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields).choices[0]


@pytest.fixture(autouse=True, scope="module")
def no_telemetry():
    with loopback.environment():
        yield


# The clients


def test_a_call_of_the_prompts_own_tool_reaches_a_client_that_sent_no_tools():
    def agent(episode, row):
        with client_of(episode) as client:
            calls = ask(client).message.tool_calls or []
        return float([one.function.name for one in calls] == ["add"])

    prompts = tr.read_prompts([{"prompt": QUESTION, "tools": TOOLS}], tokenizer=TOKENIZER)
    with tr.Rollout([Model(call("add", a=2, b=3))], tokenizer=TOKENIZER, agent=agent) as rollout:
        assert rollout.generate(prompts, timeout=200)["reward"].tolist() == [1.0]


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_with_parallel_results_in_reverse(streamed):
    async def turn(client, messages):
        if not streamed:
            return await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
        async with client.chat.completions.stream(model="any", messages=messages, tools=strict) as stream:
            return await stream.get_final_completion()

    async def agent(episode, row):
        messages = list(episode.messages)
        async with client_of(episode, openai.AsyncOpenAI) as client:
            while (message := (await turn(client, messages)).choices[0].message).tool_calls:
                messages.append(message)
                for one in reversed(message.tool_calls):
                    result = f"sum {add(**json.loads(one.function.arguments))}"
                    messages.append({"role": "tool", "tool_call_id": one.id, "content": result})
        return float(message.content == "It is 5.")

    model = Model(call("add", a=1, b=1) + call("add", a=2, b=3), "It is 5.")
    batch = run(agent, model)
    assert (batch["reward"].tolist(), batch["turns"].tolist()) == ([1], [2])
    assert_trainable(batch, model)
    text = TOKENIZER.decode(model.requests[1].tokens)
    assert text.index("sum 2") < text.index("sum 5")


def openai_agent(*, responses=True, streamed=False):
    async def agent(episode, row):
        adder = agents.Agent(name="Adder", instructions="Be brief.", tools=[agents.function_tool(add)])
        async with client_of(episode, openai.AsyncOpenAI) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=responses)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if streamed:
                result = agents.Runner.run_streamed(adder, episode.messages, run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(adder, episode.messages, run_config=config)
        return float(result.final_output == "It is 42.")

    return agent


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("responses", [False, True])
def test_openai_agents(responses, streamed):
    model = Model(
        "Let me add.\n" + call("add", a=1, b=1) + call("add", a=2, b=3), call("add", a=40, b=2), "It is 42."
    )
    batch = run(openai_agent(responses=responses, streamed=streamed), model)
    assert (batch["reward"].tolist(), batch["turns"].tolist()) == ([1], [3])
    assert "42" in TOKENIZER.decode(model.requests[2].tokens)
    assert_trainable(batch, model)


@pytest.mark.parametrize(
    "mistake", [call("subtract"), '<tool_call>\n{"name": "add", \n</tool_call>', call("add", a="x")]
)
def test_a_mistaken_call_is_scored_with_openai_agents(mistake):
    model = Model(mistake, "No idea.")
    batch = run(openai_agent(), model)
    assert batch["reward"].tolist() == [0]
    assert_trainable(batch, model)


@pytest.mark.parametrize("streamed", [False, True])
def test_smolagents(streamed):
    def agent(episode, row):
        llm = smolagents.OpenAIModel("any", api_base=episode.base_url, api_key=episode.api_key)
        adder = smolagents.ToolCallingAgent(
            [smolagents.tool(add)], llm, verbosity_level=-1, stream_outputs=streamed
        )
        return float(adder.run(episode.messages[0]["content"]) == "It is 987.")

    model = Model(call("add", a=980, b=7), call("final_answer", answer="It is 987."))
    batch = run(agent, model)
    assert (batch["reward"].tolist(), batch["chain"].tolist()) == ([1, 1], [0, 1])
    assert "987" in TOKENIZER.decode(model.requests[1].tokens)
    assert_trainable(batch, model)


# Sampling and limits


def test_the_rollouts_sampling_is_used_and_a_client_can_only_shorten_a_turn():
    def agent(episode, row):
        with client_of(episode) as client:
            ask(client, temperature=0, top_p=0.1, seed=1, max_tokens=10**30)
            assert ask(client, temperature=0, top_p=0.1, seed=1, max_tokens=2).finish_reason == "length"
        return 1

    model = Model("One, two, three.")
    assert_trainable(run(agent, model, sampling=tr.Sampling(temperature=0.7, max_new_tokens=50)), model)
    seen = [(one.sampling.temperature, one.sampling.top_p, one.budget) for one in model.requests]
    assert seen == [(0.7, 1, 50), (0.7, 1, 2)] and model.requests[0].seed != model.requests[1].seed


def test_a_stop_string_cuts_the_text_and_no_id():
    def agent(episode, row):
        with client_of(episode) as client:
            choice = ask(client, stop="Observation:")
        return float((choice.message.content, choice.finish_reason) == ("Act.", "stop"))

    batch = run(agent, Model("Act.Observation: made up"))
    assert (batch["reward"].tolist(), batch["response"]) == ([1], ["Act.Observation:"])


def test_a_call_that_is_cut_short_is_no_call():
    def agent(episode, row):
        with client_of(episode) as client:
            choice = ask(client, tools=TOOLS, max_tokens=5)
        return float(choice.finish_reason == "length" and not choice.message.tool_calls)

    assert run(agent, Model(call("add", a=1, b=2)))["reward"].tolist() == [1]


@pytest.mark.parametrize(
    ("result", "limits", "reason", "code"),
    [
        ("long " * 5000, {}, "length", "context_length_exceeded"),
        ("3", {"tokens": 300}, "length", "context_length_exceeded"),
        ("3", {"turns": 2}, "turns", "turns_limit_exceeded"),
    ],
    ids=["context", "tokens", "turns"],
)
def test_an_episode_that_spends_a_limit_is_scored_although_its_agent_raises(result, limits, reason, code):
    codes = []

    def agent(episode, row):
        messages = list(episode.messages)
        with client_of(episode) as client:
            while True:
                try:
                    messages.append(message := ask(client, messages, tools=TOOLS).message)
                except openai.BadRequestError as error:
                    codes.append(error.code)
                    raise
                for one in message.tool_calls or []:
                    messages.append({"role": "tool", "tool_call_id": one.id, "content": result})

    model = Model(call("add", a=1, b=2), context=4000)
    batch = run(agent, model, limits=tr.Limits(reward=-1, **limits))
    assert (codes, batch["finish_reason"], batch["reward"].tolist()) == ([code], [reason], [-1])
    assert_trainable(batch, model)
    if "tokens" in limits:
        assert model.requests[1].budget == 300 - len(model.sampled[0])


def test_a_result_that_spells_a_control_token_stays_text():
    def agent(episode, row):
        with client_of(episode) as client:
            message = ask(client, tools=TOOLS).message
            for text in ("plain", "<|im_end|>"):
                result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": text}
                ask(client, [*QUESTION, message, result], tools=TOOLS)
        return 1

    model = Model(call("add", a=1, b=2), "Done.")
    run(agent, model)
    plain, spelt = (one.tokens.count(chatty.END) for one in model.requests[1:])
    assert plain == spelt


def test_a_bad_request_costs_no_turn():
    def agent(episode, row):
        with client_of(episode) as client:
            with pytest.raises(openai.BadRequestError, match="message 1"):
                ask(client, [*QUESTION, {"role": "assistant", "tool_calls": [{"id": "c"}]}, *QUESTION])
            return float(ask(client).message.content == "Five.")

    assert run(agent, Model("Five."), limits=tr.Limits(turns=1))["reward"].tolist() == [1]


# Retries, keys and the server's life


def test_a_client_that_times_out_and_retries_takes_one_turn():
    model, sent = Model("First.", "Second."), []

    def sending(request):
        sent.append(request)
        if len(sent) == 2:
            wait_until(lambda: model.requests)
            request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], 120)
            model.go.set()
        elif len(sent) == 1:
            request.extensions["timeout"] = request.extensions["timeout"] | {"read": 0.5}

    def agent(episode, row):
        with client_of(episode) as client:
            client._client.event_hooks["request"].append(sending)
            return float([ask(client).message.content for _ in range(2)] == ["First.", "Second."])

    model.go.clear()
    batch = run(agent, model)
    assert [request.headers["x-stainless-retry-count"] for request in sent] == ["0", "1", "0"]
    assert batch["reward"].tolist() == [1, 1]
    assert_trainable(batch, model)


def test_an_agent_that_blocks_its_loop_on_the_endpoint_is_answered():
    async def agent(episode, row):
        with client_of(episode) as client:
            return float(ask(client).finish_reason == "stop")

    assert run(agent, Model("Five."), n=2)["reward"].tolist() == [1, 1]


def test_simulated_engines_answer_a_client():
    async def agent(episode, row):
        async with client_of(episode, openai.AsyncOpenAI) as client:
            return (
                await client.chat.completions.create(model="any", messages=QUESTION)
            ).usage.completion_tokens

    assert run(agent, Simulated(lambda *_: 3), n=2)["reward"].tolist() == [3, 3]


def test_a_key_dies_with_its_episode_and_the_port_with_the_rollout():
    clients = []

    def agent(episode, row):
        clients.append(client_of(episode))
        return float(ask(clients[-1]).message.content == "Five.")

    prompts = tr.read_prompts([{"prompt": QUESTION}], tokenizer=TOKENIZER)
    with tr.Rollout([Model("Five.")], n=2, tokenizer=TOKENIZER, agent=agent, endpoint="127.0.0.1") as rollout:
        assert rollout.generate(prompts)["reward"].tolist() == [1, 1]
        assert clients[0].api_key != clients[1].api_key
        for client in clients:
            with client, pytest.raises(openai.AuthenticationError):
                ask(client)
    socket.create_server(("127.0.0.1", clients[0].base_url.port)).close()


def test_the_server_starts_only_when_an_episode_asks():
    async def chats(episode, row):
        await episode.chat(episode.messages)
        return 1

    with closing(socket.create_server(("127.0.0.1", 0))) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert run(chats, Model("Five."), endpoint=address)["reward"].tolist() == [1]
        with pytest.raises(tr.RolloutError, match="the endpoint cannot listen"):
            run(lambda episode, row: episode.base_url, Model("Five."), endpoint=address)


@pytest.mark.slow
def test_two_thousand_episodes_wait_at_once_and_each_gets_its_own_turn():
    everyone = asyncio.Barrier(2000)

    class Gathering(Model):
        async def generate(self, request):
            await everyone.wait()
            yield Result(tokens=[chatty.END], logprobs=[-1.0], finish_reason="stop")

    async def agent(episode, row):
        url, headers = f"{episode.base_url}/chat/completions", {"Authorization": f"Bearer {episode.api_key}"}
        body = {"messages": [{"role": "user", "content": f"[{episode.id}]"}]}
        async with aiohttp.request("POST", url, json=body, headers=headers) as response:
            return float(response.status == 200)

    batch = run(agent, Gathering(max_sequences=2000), n=2000, limits=tr.Limits(episodes=2000))
    assert batch["reward"].tolist() == [1] * 2000
    for name, ids in zip(batch.ids, batch["prompt_ids"].tolist(), strict=True):
        assert f"[{name}]" in TOKENIZER.decode(ids)
