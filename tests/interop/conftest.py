import importlib
import importlib.util

import pytest


def pytest_addoption(parser):
    parser.addoption("--require-peers", action="store_true", help="fail where verl or tensordict is missing")


def peer(request, name):
    if not request.config.getoption("--require-peers", False) and importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed: run make test-interop")
    return importlib.import_module(name)


@pytest.fixture(scope="session")
def verl(request):
    return peer(request, "verl")


@pytest.fixture(scope="session")
def td(request):
    return peer(request, "tensordict")
