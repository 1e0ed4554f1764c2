"""The one way in which tests and benchmarks start Ray: on 127.0.0.1, with its telemetry off.

Use the fixture with `from loopback import ray_cluster`, or outside pytest `with loopback.cluster():`.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node's address is 127.0.0.1
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}
# Ray reads this one as it is imported, which a test module may do long before a cluster starts.
_IMPORTED_TOO_SOON = "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@contextlib.contextmanager
def environment():
    """Ray asks cloud metadata addresses who hosts it, unless ~/ray_bootstrap_config.yaml exists."""
    caches = {"HF_HOME": ".cache/huggingface", "XDG_CACHE_HOME": ".cache", "PYENV_ROOT": ".pyenv"}
    kept = {name: os.environ.get(name) or str(Path.home() / folder) for name, folder in caches.items()}
    with tempfile.TemporaryDirectory(prefix="loopback-home-") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        with mock.patch.dict(os.environ, {**kept, **_SETTINGS, "HOME": home}):
            yield


@contextlib.contextmanager
def cluster(*, cpus=8, object_store_bytes=2**30):
    """Start a cluster of one node and connect to it. `add_node` on the result adds more."""
    if _IMPORTED_TOO_SOON:
        raise RuntimeError("import loopback before ray, or Ray would not stay on 127.0.0.1")
    # Workers find the tests' helpers by bare name, as the tests do.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with environment(), mock.patch.dict(os.environ, PYTHONPATH=path):
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            nodes.add_node(num_cpus=cpus, object_store_memory=object_store_bytes, include_dashboard=False)
            assert nodes.address.startswith("127.0.0.1:"), nodes.address
            ray.init(address=nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


_RUNNING = pytest.StashKey()


@pytest.fixture(scope="session")
def ray_cluster(request):
    """One cluster for the whole session, however many modules import this fixture."""
    config = request.config
    if not config.getoption("--require-ray", False) and importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed: run make test-ray")
    if _RUNNING not in config.stash:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[_RUNNING] = stack.enter_context(cluster())
    return config.stash[_RUNNING]
