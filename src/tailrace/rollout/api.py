"""`Rollout`: what users call, from their own threads."""

import logging
import weakref
from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any, Literal, Self

from tailrace.batch import Batch
from tailrace.errors import DeadlineError, InputError, RolloutError, whole_number
from tailrace.rollout import policies
from tailrace.rollout.call import Call
from tailrace.rollout.driver import Driver
from tailrace.rollout.engine import Engine, Sampling
from tailrace.rollout.job import Delivery, Job
from tailrace.rollout.loop import Loop
from tailrace.rollout.meter import Reading
from tailrace.rollout.records import Prompt
from tailrace.rollout.sources import Source

log = logging.getLogger("tailrace")


class Rollout:
    """Turns prompts into `n` samples each, on a pool of engines that it starts and closes.

    A sample's random numbers follow from `seed`, its group and its number, wherever and whenever it runs.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        *,
        n: int = 1,
        sampling: Sampling | None = None,
        seed: int = 0,
        policy: str = policies.DEFAULT,
    ) -> None:
        self._engines = [engines] if isinstance(engines, Engine) else list(engines)
        if not self._engines or not all(isinstance(engine, Engine) for engine in self._engines):
            raise InputError(f"engines must be a list of one or more Engine objects, not {engines!r:.80}")
        if len(set(map(id, self._engines))) < len(self._engines):
            raise InputError("the same engine is listed twice: make an object for each")
        policies.choose(policy)
        self._n = whole_number("n", n, 1)
        self._sampling = _checked(sampling, Sampling())
        self._seed = whole_number("seed", seed, 0)
        self._policy = policy
        self._generated = 0  # groups that `generate` has issued
        self._lock = RLock()
        self._started: tuple[Loop, Driver] | None = None
        self._closer: Callable[[], object] = lambda: None
        self._closed = False
        self.metrics: dict[str, float] = {}
        """A flat account of the latest batch."""
        self.failures: dict[int, str] = {}
        """The reason for each group that failed on the way to the latest batch."""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all work and close the engines."""
        self._closed = True
        self._closer()

    def generate(
        self,
        prompts: Any,
        *,
        n: int | None = None,
        sampling: Sampling | None = None,
        seed: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float | None = None,
    ) -> Batch:
        """Sample every prompt, and return a row for each sample, in the prompts' order.

        Each call draws afresh, unless it is given a `seed` of its own. Where a group fails or `timeout`
        passes, the error's `finished` holds the groups that are whole.
        """
        if on_error not in ("raise", "skip"):
            raise InputError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        n = self._n if n is None else whole_number("n", n, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        sampling = _checked(sampling, self._sampling)
        loop, driver = self._start()
        source = Source(prompts, context=driver.context, vocabulary=driver.vocabulary)
        prompt: Callable[[int], Prompt] = source.prompt
        if on_error == "raise":  # a bad prompt is refused before any work is spent
            prompt = [source.prompt(row) for row in range(len(source))].__getitem__
        with self._lock:
            first, self._generated = self._generated, self._generated + len(source)
        job = Job(
            size=max(len(source), 1),
            total=len(source),
            samples=n,
            budget=sampling.max_new_tokens,
            context=driver.context,
        )
        call = Call(
            job=job,
            source=source,
            prompt=prompt,
            name="g",
            first=first,
            seed=(self._seed, first) if seed is None else (seed, 0),
            n=n,
            sampling=sampling,
            logprobs=driver.logprobs,
        )
        try:
            delivery, _ = self._next(call, loop.call(driver.reading), timeout)
        except DeadlineError as error:
            error.finished = loop.call(lambda: call.batch(job.finished))
            raise
        finally:
            loop.post(lambda: driver.drop(call))
        batch = call.batch(delivery.groups)
        if self.failures and on_error == "raise":
            group, reason = next(iter(self.failures.items()))
            message = f"{len(self.failures)} of {len(source)} groups failed; group {group}: {reason}"
            raise RolloutError(message, batch, self.failures)
        return batch

    def progress(self) -> dict[str, Any]:
        """Since the start: `seconds`, finished `samples`, and `engines`, each with `running`, `tokens` and
        `idle_seconds`. Any thread may ask at any time."""
        loop, driver = self._start()
        return loop.call(driver.progress)

    def _next(self, call: Call, since: Reading, timeout: float | None) -> tuple[Delivery, Reading]:
        loop, driver = self._start()
        reading = loop.run(driver.wait_for(call), timeout, lambda: loop.call(call.waiting_for))
        delivery = call.ready.popleft()
        call.handed += 1
        self.metrics = driver.meter.metrics(delivery, since, reading)
        self.failures = {call.first + number: reason for number, reason in delivery.failures.items()}
        for group, reason in self.failures.items():
            log.warning("group %d failed: %r", group, reason)
        return delivery, reading

    def _start(self) -> tuple[Loop, Driver]:
        with self._lock:
            if self._closed:
                raise RolloutError("the rollout is closed")
            if self._started is None:
                loop, driver = Loop(), Driver(self._engines, self._policy)
                self._closer = weakref.finalize(self, loop.close, driver.close)
                try:
                    loop.run(driver.start())
                except BaseException:
                    self.close()
                    raise
                self._started = loop, driver
            return self._started


def _checked(sampling: Sampling | None, default: Sampling) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a Sampling, not {sampling!r:.80}")
    return sampling or default
