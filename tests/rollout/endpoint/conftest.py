from contextlib import closing

import loopback
import pytest
from served import Turns

from tailrace.rollout.endpoint import Endpoint


@pytest.fixture(scope="module")
def endpoint():
    with loopback.environment(), closing(Endpoint()) as endpoint:
        yield endpoint


@pytest.fixture
def turns(endpoint):
    turns = Turns(endpoint)
    yield turns
    endpoint.revoke(turns.key)
