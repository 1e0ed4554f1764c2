"""Every fault of the servers at random, while the driver is killed again and again. `make test-chaos` runs it."""

import hashlib
import json
import random
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from fake_servers import REFUSING, SLOWING, SPOILING, STOPPING, FakeSGLang, FakeVLLM, first_token

QUICK = ("death", *REFUSING, *SPOILING, *STOPPING)
FAULTS = (*QUICK, *SLOWING)
PROMPTS, N, KILLS, PATIENCE = 2500, 4, 20, 3


def torment(server, rng, calm, gate):
    """Deal out the faults in a shuffled order. Once each has hit a request, only the quick ones go on."""
    server.elsewhere = server.url
    while True:
        faults = [fault for fault in FAULTS if fault not in server.suffered] or QUICK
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
    rng, options = random.Random(7), {"max_sequences": 64, "step": 0.01}
    kinds = [FakeVLLM(**options), FakeVLLM(**options), FakeSGLang(**options)]
    with ExitStack() as stack:
        servers = [stack.enter_context(one) for one in (*kinds, FakeSGLang(incremental=False, **options))]
        job.prepare(servers, PROMPTS, N)

        def requests():
            return sum(server.calls.get(server.GENERATE, 0) for server in servers)

        def begin():
            """Start the driver, which wants all its servers well, and wait for its first requests."""
            job.start("--patience", PATIENCE)
            goal = requests() + 64
            job.until(lambda: requests() > goal)

        for kill in range(KILLS):
            begin()
            # Early in the job, so that a long last sitting has to clean up after itself.
            goal = len(job.shards()) + rng.randint(1, 3)
            with storm(servers, rng):
                if kill % 2:  # while it writes
                    job.until(lambda goal=goal: len(job.shards()) >= goal)
                time.sleep(rng.uniform(0, 0.03 if kill % 2 else 0.5))
                assert job.wait(signal.SIGKILL)[0] == -signal.SIGKILL
            time.sleep(0.05)
            for server in servers[2:]:
                server.poll()
        kept = job.samples()
        assert 0 < len(kept) < PROMPTS * N

        begin()
        with storm(servers, rng):
            status, out, errors = job.wait()
        assert status == 0, errors[-2000:]
        assert "Traceback" not in errors
        assert (json.loads(out)["samples"], json.loads(out)["failed"]) == (PROMPTS * N, 0)
        samples = job.samples()
        assert samples.keys() == {(group, sample) for group in range(PROMPTS) for sample in range(N)}
        assert kept.items() <= samples.items()
        for (group, sample), tokens in samples.items():  # siblings differ by their seeds alone
            seed = (
                int.from_bytes(hashlib.blake2b(f"s 0 {group} {sample}".encode(), digest_size=8).digest()) >> 1
            )
            assert tokens[0] == first_token(job.prompt_ids(group), seed)
        assert [list(server.running) for server in servers] == [[]] * 4
        for pair in (servers[:2], servers[2:]):
            assert pair[0].suffered | pair[1].suffered == set(FAULTS)
