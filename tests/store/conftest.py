import contextlib
import multiprocessing

import pytest
from loopback import ray_cluster  # noqa: F401

import tailrace as tr


def pytest_addoption(parser):
    parser.addoption("--require-ray", action="store_true", help="fail where Ray is missing")


@pytest.fixture(scope="session", params=["local", "ray"])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture(scope="session")
def shared_store(backend):
    with getattr(tr.Store, backend)(max_bytes=40_000_000, attempts=2) as store:
        yield store


@pytest.fixture
def store(shared_store):
    """An empty store of 40 MB that allows two attempts."""
    yield shared_store
    for name in shared_store.stats()["partitions"]:
        shared_store.clear(name)
    assert shared_store.stats()["held_bytes"] == 0


@pytest.fixture
def fork():
    """Runs a function in a forked process, which is killed after the test."""
    with contextlib.ExitStack() as stack:

        def start(function, *arguments):
            process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return process

        yield start
