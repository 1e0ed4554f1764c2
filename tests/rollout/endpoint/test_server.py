"""The endpoint's retries, keys and lifetime, over real sockets."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from scripted import wait_until
from served import HELLO, RETRY, Turns, answer, said

from tailrace.errors import InputError, RolloutError
from tailrace.rollout.endpoint import Endpoint
from tailrace.rollout.endpoint.server import Address


def waiting(endpoint, turns):
    return [one.waiting for same in list(endpoint._episodes[turns.key]._asked.values()) for one in same]


# Retries


def test_the_same_body_is_a_fresh_sample_unless_it_is_marked(turns):
    first, second = turns.ask(), turns.ask(headers={"x-stainless-retry-count": "0"})
    assert (said(first), said(second)) == ("turn 1", "turn 2")
    assert turns.ask(headers=RETRY) == turns.ask(headers={"x-stainless-retry-count": "2"}) == second
    assert len(turns.asked) == 2


def test_a_retry_of_what_never_arrived_is_a_turn(endpoint, turns):
    turns.ask()
    assert said(turns.ask({"messages": HELLO * 2}, RETRY)) == "turn 2"
    other = Turns(endpoint)
    assert other.ask(headers=RETRY)[0] == 200 and len(other.asked) == 1


def test_an_idempotency_key_marks_a_retry(turns):
    replies = [said(turns.ask(headers={"Idempotency-Key": key})) for key in "aba"]
    assert replies == ["turn 1", "turn 2", "turn 1"]


def test_a_retry_joins_a_turn_under_way(endpoint, turns):
    turns.go.clear()
    first = turns.send()
    wait_until(lambda: turns.asked)
    second = turns.send(headers=RETRY)
    wait_until(lambda: waiting(endpoint, turns) == [2])
    turns.go.set()
    assert answer(first) == answer(second) and len(turns.asked) == 1


@pytest.mark.parametrize("finished", [False, True])
def test_a_retry_takes_over_the_turn_whose_connection_dropped(endpoint, turns, finished):
    turns.go.clear()
    connections = []
    for _ in range(3):
        connections.append(turns.send())
        wait_until(lambda: len(turns.asked) == len(connections))
    connections.pop(1).close()
    wait_until(lambda: waiting(endpoint, turns) == [1, 0, 1])
    if not finished:
        retry = turns.send(headers=RETRY)
        wait_until(lambda: waiting(endpoint, turns) == [1, 1, 1])
    turns.go.set()
    assert [said(answer(one)) for one in connections] == ["turn 1", "turn 3"]
    assert said(turns.ask(headers=RETRY) if finished else answer(retry)) == "turn 2"
    assert (len(turns.asked), turns.cancelled) == (3, 0)


# Keys, and the server's life


def test_a_key_opens_its_own_episode_while_that_runs(endpoint, turns):
    other = Turns(endpoint)
    assert other.ask()[0] == 200 and (len(other.asked), len(turns.asked)) == (1, 0)
    endpoint.revoke(other.key)
    endpoint.revoke(other.key)
    assert other.ask()[0] == other.ask(headers=RETRY)[0] == other.ask(path="/models", method="GET")[0] == 401
    for header in ["", "Bearer", turns.key, f"Bearer {turns.key[:-1]}", "Bearer \xff"]:
        status, body = turns.ask(headers={"Authorization": header})
        assert status == 401 and turns.key[3:-1] not in json.dumps(body)
    assert said(turns.ask()) == "turn 1"


def test_a_body_that_arrives_after_its_episode_starts_no_turn(endpoint, turns):
    body = json.dumps({"messages": HELLO}).encode()
    connection = turns.send(b"", {"Expect": "100-continue", "Content-Length": str(len(body))})
    connection.sock.recv(100)
    endpoint.revoke(turns.key)
    connection.send(body)
    assert answer(connection)[1]["error"]["code"] == "episode_ended" and not turns.asked


@pytest.mark.parametrize("how", ["revoke", "close"])
def test_the_end_of_an_episode_cancels_its_turn_and_tells_the_client(how):
    with closing(Endpoint()) as endpoint:
        turns = Turns(endpoint)
        turns.go.clear()
        connection = turns.send()
        wait_until(lambda: turns.asked)
        endpoint.revoke(turns.key) if how == "revoke" else endpoint.close()
        status, body = answer(connection)
    assert (status, body["error"]["code"], turns.cancelled) == (400, "episode_ended", 1)


def test_close_ends_the_thread_and_frees_the_port_despite_a_stalled_client():
    before, endpoint = set(threading.enumerate()), Endpoint()
    assert set(threading.enumerate()) <= before
    turns = Turns(endpoint)
    assert turns.ask()[0] == 200
    with closing(turns.send(b"{", {"Content-Length": "100"})):
        endpoint.close()
        endpoint.close()
        wait_until(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(RolloutError, match="closed"):
        Turns(endpoint)
    with closing(Endpoint(urlsplit(turns.url).netloc)) as successor:
        again = Turns(successor)
        assert again.url == turns.url and again.ask()[0] == 200


def test_threads_that_open_at_once_share_one_server_on_loopback():
    with closing(Endpoint()) as endpoint, ThreadPoolExecutor(8) as pool:
        opened = list(pool.map(Turns, [endpoint] * 8))
    (url,) = {turns.url for turns in opened}
    assert urlsplit(url).hostname == "127.0.0.1" and len({turns.key for turns in opened}) == 8


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with closing(Endpoint(f"127.0.0.1:{port}")) as endpoint, pytest.raises(RolloutError, match=str(port)):
            Turns(endpoint)


@pytest.mark.parametrize(
    "address",
    ["", ":80", "8000", 8000, "host:", "host:x", "host:65536", "http://host", "a b", ("host", 1), True],
)
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Endpoint(address)


@pytest.mark.parametrize(
    ("address", "netloc"),
    [
        ("localhost:80", "localhost:80"),
        ("::1", "[::1]:0"),
        ("[::1]:80", "[::1]:80"),
        ("0.0.0.0:80", f"{socket.gethostname()}:80"),
    ],
)
def test_the_url_of_an_address(address, netloc):
    assert Address.parse(address).url() == f"http://{netloc}/v1"


@pytest.mark.slow
def test_nothing_imports_aiohttp_until_an_episode_asks():
    code = "import sys, tailrace.rollout.endpoint as e; e.Endpoint().close(); assert 'aiohttp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
