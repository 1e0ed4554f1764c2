from unittest import mock

import loopback  # noqa: F401  (before Ray)
import pytest


@pytest.mark.parametrize(
    ("visible", "count", "own", "device"),
    [("3", 1, "3", 0), (None, 8, "3", 3), ("4, 5,6", 3, "5", 1), ("GPU-a,GPU-b", 2, "GPU-b", 1)],
)
def test_a_ray_actor_takes_the_gpu_that_it_was_given(monkeypatch, visible, count, own, device):
    ray = pytest.importorskip("ray")
    from tailrace.workers import actors

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr(
        ray, "get_runtime_context", lambda: mock.Mock(get_accelerator_ids=lambda: {"GPU": [own]})
    )
    assert actors.Actor().local_rank(5, gpu=True) == device
    assert actors.Actor().local_rank(5, gpu=False) == 0
