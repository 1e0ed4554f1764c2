import sys

import cloudpickle
import pytest
from loopback import ray_cluster  # noqa: F401

import tailrace as tr


@pytest.fixture(scope="module", autouse=True)
def classes_by_value(request):
    """Workers cannot import a test module under the name that pytest gives it."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])


@pytest.fixture(scope="module", params=["local", "ray"])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture(scope="module")
def store(backend):
    with getattr(tr.Store, backend)() as store:
        yield store
