"""`Rollout`: what users call, from their own threads."""

import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import TIMEOUT_MAX, RLock, get_ident, local
from typing import Any, Literal, NamedTuple, Self

import msgspec

from tailrace.batch import Batch
from tailrace.errors import DeadlineError, InputError, RolloutError, real_number, whole_number
from tailrace.rollout import policies
from tailrace.rollout.call import Call
from tailrace.rollout.driver import Driver
from tailrace.rollout.engine import Engine, Sampling
from tailrace.rollout.job import Delivery, Job
from tailrace.rollout.loop import Loop
from tailrace.rollout.records import Prompt
from tailrace.rollout.scores import scoring
from tailrace.rollout.sources import Source, Subset
from tailrace.rollout.state import Position, State, read_state, require_same
from tailrace.rollout.stream import Stream, epoch_order

log = logging.getLogger("tailrace")


class _Account(NamedTuple):
    metrics: dict[str, float]
    failures: dict[int, str]
    loads: list[tuple[float, int, int]]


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
        max_staleness: int = 0,
        policy: str = policies.DEFAULT,
        patience: float = 120.0,
        peak_flops: float | None = None,
    ) -> None:
        self._engines = [engines] if isinstance(engines, Engine) else list(engines or ())
        if not self._engines or not all(isinstance(engine, Engine) for engine in self._engines):
            raise InputError(f"engines must be a list of one or more Engine objects, not {engines!r:.80}")
        if len(set(map(id, self._engines))) < len(self._engines):
            raise InputError("the same engine is listed twice: make an object for each")
        policies.choose(policy)
        self._n = whole_number("n", n, 1)
        self._sampling = _checked(sampling, Sampling())
        self._seed = whole_number("seed", seed, 0)
        self._max_staleness = whole_number("max_staleness", max_staleness, 0)
        self._policy = policy
        self._peak = None if peak_flops is None else real_number("peak_flops", peak_flops, 0, above=True)
        self._patience = real_number("patience", patience, 0, above=True)
        self._resume: Position | None = None
        self._streaming: Call | None = None
        self._pauser: int | None = None  # the thread that is in a `paused` block
        self._generated = 0  # groups that `generate` has issued
        self._lock = RLock()
        self._started: tuple[Loop, Driver] | None = None
        self._closer: Callable[[], object] = lambda: None
        self._closed = False
        self._latest = _Account({}, {}, [])
        self._by_thread = local()  # or an evaluation in another thread would pass for the stream's batch

    @property
    def metrics(self) -> dict[str, float]:
        """A flat account of the latest batch that this thread got, or if it got none, that any did."""
        return self._account().metrics

    @property
    def failures(self) -> dict[int, str]:
        """The reason for each group that failed on the way to that batch."""
        return self._account().failures

    @property
    def loads(self) -> list[tuple[float, int, int]]:
        """(seconds, engine, running samples) at each change on the way to that batch."""
        return self._account().loads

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
        score: Callable[[Batch], Any] | None = None,
        baseline: bool = False,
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
        _check_options(timeout, score=score)
        if score is not None and scoring():
            raise InputError("a `score` may call `generate`, but not with a `score` of its own")
        loop, driver = self._start()
        source = Source(prompts, context=driver.pool.context, vocabulary=driver.pool.vocabulary)
        prompt: Callable[[int], Prompt] = source.prompt
        if on_error == "raise":  # a bad prompt is refused before any work is spent
            prompt = [source.prompt(row) for row in range(len(source))].__getitem__
        with self._lock:
            first, self._generated = self._generated, self._generated + len(source)
        job = Job(
            size=max(len(source), 1),
            total=len(source),
            samples=n + bool(baseline),
            budget=sampling.max_new_tokens,
            context=driver.pool.context,
            scored=score is not None,
        )
        call = Call(
            job=job,
            source=source,
            prompt=prompt,
            name="g",
            groups=range(first, first + len(source)),
            seed=(self._seed, 0) if seed is None else (seed, first),
            n=n,
            sampling=sampling,
            score=score,
        )
        try:
            loop.call(lambda: driver.open(call))
            batch, delivery = self._take(call, timeout)
        except DeadlineError as error:
            error.finished = loop.call(call.finished)
            raise
        finally:
            loop.post(lambda: driver.drop(call))
        if (failures := call.failures(delivery)) and on_error == "raise":
            group, reason = next(iter(failures.items()))
            message = f"{len(failures)} of {len(source)} groups failed; group {group}: {reason}"
            raise RolloutError(message, batch, failures)
        return batch

    def stream(
        self,
        prompts: Any,
        *,
        groups: int,
        epochs: int | None = 1,
        shuffle: bool = True,
        score: Callable[[Batch], Any] | None = None,
        keep: Callable[[Batch], Any] | None = None,
        baseline: bool = False,
        max_filtered: int | None = None,
        max_failed: float = 0.1,
        timeout: float | None = None,
    ) -> Stream:
        """Batches of the next `groups` groups, in issue order, that pass `keep`. The last may be short.

        `epochs=None` never ends. After a `DeadlineError` or Ctrl-C, the stream can be asked again.
        """
        _check_options(timeout, score=score, keep=keep)
        groups = whole_number("groups", groups, 1)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        max_filtered = max(256, 10 * groups) if max_filtered is None else max_filtered
        max_filtered = whole_number("max_filtered", max_filtered, 0)
        max_failed, shuffle = real_number("max_failed", max_failed, 0, 1), bool(shuffle)
        loop, driver = self._start()
        prompts, only = prompts if isinstance(prompts, Subset) else (prompts, None)
        source = Source(prompts, context=driver.pool.context, vocabulary=driver.pool.vocabulary)
        if not len(source):
            raise InputError("there are no prompts to stream")
        with self._lock:
            if (before := self._streaming) is not None:
                loop.call(lambda: driver.drop(before))
            first = before.groups[0] + before.taken.settled if before else 0
            at = self._resume or Position(
                prompts="", shuffle=shuffle, first=first, settled=0, batches=0, counts={}
            )
            if self._resume:
                require_same("shuffle", at.shuffle, shuffle)
                if at.prompts != source.fingerprint:
                    raise InputError("the prompts, or their tokens, have changed since the state was saved")
            first = at.first
            job = Job(
                size=groups,
                total=None if epochs is None else epochs * len(source if only is None else only),
                samples=self._n + bool(baseline),
                budget=self._sampling.max_new_tokens,
                context=driver.pool.context,
                staleness=self._max_staleness,
                scored=score is not None or keep is not None,
                max_filtered=max_filtered,
                max_failed=max_failed,
                formed=at.batches,
                settled=at.settled,
                counts=at.counts,
            )
            row = epoch_order(len(source), f"{self._seed} {first}" if shuffle else None)
            call = Call(
                job=job,
                source=source,
                prompt=lambda number: source.prompt(row(number if only is None else int(only[number]))),
                name="s",
                groups=range(first, sys.maxsize) if only is None else only,
                seed=(self._seed, 0),
                n=self._n,
                sampling=self._sampling,
                score=score,
                keep=keep,
                shuffle=shuffle,
            )
            loop.call(lambda: driver.open(call))
            self._resume, self._streaming = None, call

        def take() -> Batch | None:
            batch, delivery = self._take(call, timeout)
            failures = call.failures(delivery)
            if delivery.error or (failures and not delivery.counts["delivered"]):
                cause = (
                    delivery.error
                    or f"no group was delivered; the first failed with: {failures[min(failures)]}"
                )
                counts = ", ".join(f"{count} {state}" for state, count in delivery.counts.items())
                raise RolloutError(f"{cause} ({counts})", loop.call(call.finished), failures)
            return batch if delivery.groups else None

        return Stream(take, lambda: loop.call(call.finished), lambda: loop.post(lambda: driver.drop(call)))

    def update_weights(self, folder: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Load what `save_pretrained` wrote into every engine. Running samples continue under the new weights."""
        _check_options(timeout)
        loop, driver = self._start()
        loop.run(driver.update_weights(folder), timeout, lambda: f"the engines to load {folder}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which no engine has work, for changing weights your own way. It counts as a new version."""
        loop, driver = self._start()
        loop.run(driver.pause())
        self._pauser, well = get_ident(), False
        try:
            loop.call(driver.pool.begin_sync)
            yield
            well = True
        finally:
            self._pauser = None
            loop.post(lambda: driver.pool.end_sync(well))
            loop.post(driver.resume)

    def add_engine(self, engine: Engine) -> int:
        """Start one more engine, on the current weights. Returns its number."""
        if not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r:.80}")
        loop, driver = self._start()
        if loop.virtual and not engine.virtual:
            raise InputError("a real engine cannot join a pool that runs in virtual time")
        return loop.run(driver.add_engine(engine))

    def remove_engine(self, engine: Engine) -> None:
        """Close an engine. Its samples continue on the others."""
        loop, driver = self._start()
        loop.run(driver.remove_engine(engine))

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON. Every batch that was yielded counts as trained on; all else will be issued again."""
        loop, driver = self._started or self._start()
        at = self._resume
        if at is None and (call := self._streaming):
            taken = call.taken
            at = Position(
                prompts=call.source.fingerprint,
                shuffle=call.shuffle,
                first=call.groups[0],
                settled=taken.settled,
                batches=taken.number + 1,
                counts={state: count for state, count in taken.counts.items() if state != "pending"},
            )
        weights = driver.pool.version if self._closed else loop.call(lambda: driver.pool.version)
        state = State(seed=self._seed, n=self._n, weights=weights, generated=self._generated, stream=at)
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next `stream` goes on from the state. Whatever weights the engines hold get its version number."""
        saved = read_state(state)
        require_same("seed", saved.seed, self._seed)
        require_same("n", saved.n, self._n)
        loop, driver = self._start()
        with self._lock:
            if call := self._streaming:
                loop.call(lambda: driver.drop(call))
            loop.call(lambda: setattr(driver.pool, "version", saved.weights))
            self._generated, self._resume, self._streaming = saved.generated, saved.stream, None

    def progress(self) -> dict[str, Any]:
        """Since the start: `seconds`, finished `samples`, and `engines`, each with `running`, `capacity`, `tokens`,
        `idle_seconds`, `model` and the `fault` that keeps it out of service, or None. Any thread may ask."""
        loop, driver = self._start()
        return loop.call(driver.progress)

    def _account(self) -> _Account:
        return getattr(self._by_thread, "account", self._latest)

    def _take(self, call: Call, timeout: float | None) -> tuple[Batch, Delivery]:
        if self._pauser == get_ident():
            raise RolloutError("no batch can come inside a `paused` block")
        loop, driver = self._start()
        reading = loop.run(driver.wait_for(call), timeout, lambda: loop.call(call.waiting_for))
        delivery = call.ready[0]
        batch, metrics = call.batch(delivery.groups), driver.meter.metrics(delivery, call.since, reading)
        failures = call.failures(delivery)
        for group, reason in failures.items():
            log.warning("group %d failed: %r", group, reason)
        if delivery.groups or not self.metrics or not delivery.number:
            # An open stream's interval spans an evaluation, and so must its loads.
            beside = (
                (stream := self._streaming) and stream is not call and (stream.ready or not stream.job.ended)
            )
            loads = partial(driver.meter.loads_since, call.since) if beside else driver.meter.take_loads
            account = _Account(metrics, failures, loop.call(loads))
        else:  # the end of the data changes only the counts and the failures
            counts = {key: metrics[key] for key in metrics if key.startswith("prompts/")}
            account = _Account(self.metrics | counts, self.failures | failures, self.loads)
        self._latest = self._by_thread.account = account
        # Last, so that Ctrl-C in the slow parts above loses no batch.
        call.ready.popleft()
        if delivery.error:  # the groups since the last batch were never yielded, so a resumed run needs them
            return batch, delivery
        # Without its groups, whose tokens would stay in memory. The end of the data is no batch.
        call.taken, call.since = (
            replace(delivery, groups=[], number=delivery.number - (not delivery.groups)),
            reading,
        )
        return batch, delivery

    def _start(self) -> tuple[Loop, Driver]:
        with self._lock:
            if self._closed:
                raise RolloutError("the rollout is closed")
            if self._started is None:
                loop = Loop(virtual=all(engine.virtual for engine in self._engines))
                driver = Driver(self._policy, self._patience, self._peak)
                self._closer = weakref.finalize(self, loop.close, driver.close)
                try:
                    loop.run(driver.start(self._engines))
                    loop.call(lambda: driver.pool.logprobs(self._sampling))
                except BaseException:
                    self.close()
                    raise
                self._started = loop, driver
            return self._started


def _check_options(timeout: float | None, **functions: object) -> None:
    if timeout is not None:
        real_number("timeout", timeout, 0, TIMEOUT_MAX)
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise InputError(f"{name} must be a function of a group's Batch, not {function!r:.80}")


def _checked(sampling: Sampling | None, default: Sampling) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a Sampling, not {sampling!r:.80}")
    return sampling or default
