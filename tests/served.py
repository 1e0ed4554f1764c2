"""The two sides of the endpoint, for its tests: an episode whose turns a test chooses, and a raw HTTP client."""

import asyncio
import http.client
import json
import threading
from contextlib import closing
from urllib.parse import urlsplit

import openai

from tailrace.rollout.endpoint import Reply

HELLO = [{"role": "user", "content": "Hello"}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": ADD}
CALLS = [
    {"id": f"call{a}", "type": "function", "function": {"name": "add", "arguments": {"a": a, "b": "é"}}}
    for a in (1, 2)
]
CALLING = {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": CALLS}
RETRY = {"x-stainless-retry-count": "1"}
COMPLETIONS, RESPONSES = "/chat/completions", "/responses"


class Turns:
    """An episode's side of the endpoint. Turn n says "turn n", once `go` is set."""

    def __init__(self, endpoint):
        self.asked, self.cancelled = [], 0
        self.message, self.finish_reason, self.error = None, "stop", None
        self.go = threading.Event()
        self.go.set()
        self.url, self.key = endpoint.open(self.chat)

    async def chat(self, query):
        self.asked.append(query._asdict())
        message = self.message or {"role": "assistant", "content": f"turn {len(self.asked)}"}
        try:
            while not self.go.is_set():
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        if self.error:
            raise self.error
        return Reply(message, self.finish_reason, 7, 3)

    def client(self):
        return openai.OpenAI(base_url=self.url, api_key=self.key)

    def send(self, body=None, headers=None, path=COMPLETIONS, method="POST"):
        """A connection on which a request is under way."""
        body = {"messages": HELLO} if body is None else body
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        connection.request(method, "/v1" + path, json.dumps(body) if type(body) is dict else body, headers)
        return connection

    def ask(self, *args, **kwargs):
        return answer(self.send(*args, **kwargs))


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        body = json.loads(response.read())
    if response.status != 200:
        assert set(body["error"]) == {"message", "type", "param", "code"}
        assert response.headers["x-should-retry"] == "false"
    return response.status, body


def said(outcome):
    return outcome[1]["choices"][0]["message"]["content"]


def events(connection):
    with closing(connection):
        response = connection.getresponse()
        assert response.headers["Content-Type"] == "text/event-stream"
        lines = response.read().decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
