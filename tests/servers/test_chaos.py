"""Every fault of the servers at random, while the driver is killed again and again. `make test-chaos` runs it."""

import json
import random
import shutil
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from fake_servers import REFUSING, SLOWING, SPOILING, STOPPING, FakeSGLang, FakeVLLM

FAULTS = ("death", *REFUSING, *SPOILING, *STOPPING, *SLOWING)
PROMPTS, N, KILLS, PATIENCE = 2500, 4, 20, 2


def torment(server, rng, calm, gate):
    """Deal out the faults in a shuffled order. One that found no request to hit is dealt again."""
    server.elsewhere = server.url
    while True:
        faults = [fault for fault in FAULTS if fault not in server.suffered] or list(FAULTS)
        for fault in rng.sample(faults, len(faults)):
            if calm.wait(rng.uniform(0.05, 0.3)):
                return
            with gate:
                if calm.is_set():
                    return
                if fault == "death":
                    server.die()
                else:
                    server.fault = fault
                calm.wait(rng.uniform(0.3, 1.5) * PATIENCE if fault in ("hang", "crawl") else 0.05)
                server.fault = None
                server.revive()


@contextmanager
def storm(servers, rng):
    calm, gate = threading.Event(), threading.Semaphore(len(servers) - 1)
    threads = [
        threading.Thread(target=torment, args=(server, random.Random(rng.random()), calm, gate))
        for server in servers
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        calm.set()
        for thread in threads:
            thread.join()


@pytest.mark.chaos
def test_nothing_is_lost_doubled_misplaced_or_left_running(job):
    """The seed decides the faults and the kills; how they meet the requests is up to the clock."""
    rng, options = random.Random(7), {"max_sequences": 32, "step": 0.004}
    kinds = [FakeVLLM(**options), FakeVLLM(**options), FakeSGLang(**options)]
    with ExitStack() as stack:
        servers = [stack.enter_context(one) for one in (*kinds, FakeSGLang(incremental=False, **options))]
        job.prepare(servers, PROMPTS, N)
        assert job.run()[0] == 0
        undisturbed, shards = job.samples(), len(job.shards())
        shutil.rmtree(job.out)

        def begin():
            """Start the driver, which wants all its servers well, and wait for its first samples."""
            job.start("--patience", PATIENCE)
            calls = [server.calls[server.GENERATE] for server in servers]
            job.until(
                lambda: any(
                    one.calls[one.GENERATE] > count + 4 for one, count in zip(servers, calls, strict=True)
                )
            )

        for kill in range(KILLS):
            begin()
            # Spread over the first half of the job, so that a long last sitting has to clean up after itself.
            written = len(job.shards())
            goal = max(shards * (kill + rng.random()) / (2 * KILLS), written)
            with storm(servers, rng):
                job.until(lambda goal=goal: len(job.shards()) > goal)
                time.sleep(rng.uniform(0, 0.02))
                assert job.wait(signal.SIGKILL)[0] == -signal.SIGKILL
            time.sleep(0.05)
            for server in servers[2:]:
                server.poll()
        assert len(job.samples()) < PROMPTS * N

        begin()
        with storm(servers, rng):
            status, out, errors = job.wait()
        assert status == 0, errors[-2000:]
        assert "Traceback" not in errors
        assert (json.loads(out)["samples"], json.loads(out)["failed"]) == (PROMPTS * N, 0)
        assert job.is_complete()
        assert job.samples() == undisturbed
        assert [list(server.running) for server in servers] == [[]] * 4
        for pair in (servers[:2], servers[2:]):
            assert pair[0].suffered | pair[1].suffered == set(FAULTS)
