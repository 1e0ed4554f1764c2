"""The half of `Rollout` that looks after the engines: starting and closing them, and their weights."""

import asyncio
import logging
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock, get_ident
from typing import TYPE_CHECKING, Any, Self

from tailrace._checks import instance_of, real_number
from tailrace.errors import InputError, RolloutError
from tailrace.rollout.agent import Agents
from tailrace.rollout.core import policies
from tailrace.rollout.drift import Drift, Reference
from tailrace.rollout.engine import Engine
from tailrace.rollout.loop import FORKED, Loop
from tailrace.rollout.options import Samplings, check_options
from tailrace.rollout.runtime import Runtime
from tailrace.weights import Weights

if TYPE_CHECKING:
    import torch

log = logging.getLogger("tailrace")


class Control:
    _samplings: Samplings
    _agents: Agents | None

    def __init__(
        self, engines: Sequence[Engine], *, policy: str, patience: float, peak_flops: float | None
    ) -> None:
        self._engines = [engines] if isinstance(engines, Engine) else list(engines or ())
        if not self._engines or not all(isinstance(engine, Engine) for engine in self._engines):
            raise InputError(f"engines must be a list of one or more Engine objects, not {engines!r:.80}")
        if len(set(map(id, self._engines))) < len(self._engines):
            raise InputError("the same engine is listed twice: make an object for each")
        policies.choose(policy)
        self._policy = policy
        self._peak = None if peak_flops is None else real_number("peak_flops", peak_flops, 0, above=True)
        self._patience = real_number("patience", patience, 0, above=True)
        self._pauser: int | None = None  # the thread that is in a `paused` or `asleep` block
        self._lock = RLock()
        self._started: tuple[Loop, Runtime] | None = None
        self._closer: Callable[[], object] = lambda: None
        self._closed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all work and close the engines."""
        self._closed = True
        self._closer()

    def update_weights(
        self,
        folder: "str | os.PathLike[str] | Weights | torch.nn.Module | Iterable[tuple[str, torch.Tensor]]",
        *,
        timeout: float | None = None,
    ) -> None:
        """Give every engine new weights: a folder that `save_pretrained` wrote, `Weights`, or what `Weights.of` takes.

            rollout.update_weights(model)  # after each optimizer step

        Weights that do not fit the model are refused before anything is paused. Running samples continue under the
        new ones. In an `asleep` block, the engines load them as they wake.
        """
        check_options(timeout)
        loop, runtime = self._start()
        content: Path | Weights
        if isinstance(folder, str | os.PathLike):
            content = Path(folder).absolute()
        else:
            content = folder if isinstance(folder, Weights) else Weights.of(folder)
            content.specs  # noqa: B018 (it raises if the memory is out of reach)
        update = runtime.updates.update(content)
        loop.run(update, timeout, lambda: f"waited {timeout:g} s for the engines to load {content}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which no engine has work, for changing weights your own way. It counts as a new version."""
        loop, runtime = self._start()
        loop.run(runtime.updates.begin_sync())
        self._pauser, succeeded = get_ident(), False
        try:
            yield
            succeeded = True
        finally:
            self._end_block(lambda: runtime.updates.end_sync(succeeded))

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """A block in which the engines give up their device memory, for a trainer on the same GPUs.

            with rollout.asleep():
                train(batch)
                rollout.update_weights(model)

        They wake with the weights of an `update_weights` inside the block, and running samples continue.
        """
        loop, runtime = self._start()
        loop.run(runtime.updates.sleep())
        self._pauser = get_ident()
        try:
            loop.run(runtime.updates.fall_asleep())
            yield
        finally:
            try:
                if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
                    cuda.empty_cache()  # torch keeps what a trainer in this process has freed
            finally:
                self._end_block(runtime.updates.wake)

    def check_drift(
        self,
        prompt_ids: object,
        response_ids: object,
        logprobs: object,
        *,
        tolerance: float = 0.05,
        timeout: float | None = None,
    ) -> Drift:
        """Say whether each engine holds the trainer's model, given its `logprobs` at temperature 1 for a few responses.

        The three are `Ragged` or lists of lists. An engine has drifted if its logprobs differ by more than
        `tolerance` on average. That is logged, and the engine goes on serving.
        """
        check_options(timeout)
        tolerance = real_number("tolerance", tolerance, 0)
        loop, runtime = self._start()
        reference = Reference(prompt_ids, response_ids, logprobs, vocabulary=runtime.pool.vocabulary)
        asked = runtime.updates.logprobs(reference.sequences)
        answers = loop.run(asked, timeout, lambda: f"waited {timeout:g} s for the engines' logprobs")
        if (drift := reference.compare(answers, tolerance)).drifted:
            log.warning("%s", drift)
        return drift

    def add_engine(self, engine: Engine) -> int:
        """Start one more engine, on the current weights. Returns its number."""
        instance_of("engine", engine, Engine, "an Engine")  # type: ignore[type-abstract]
        loop, runtime = self._start()
        if loop.clock.virtual and not engine.virtual:
            raise InputError("a real engine cannot join a pool that runs in virtual time")
        return loop.run(runtime.add_engine(engine))

    def remove_engine(self, engine: Engine) -> None:
        """Close an engine. Its samples continue on the others."""
        loop, runtime = self._start()
        loop.run(runtime.remove_engine(engine))

    def progress(self) -> dict[str, Any]:
        """Since the start: `seconds`, finished `samples`, and `engines`, each with `running`, `capacity`, `tokens`,
        `idle_seconds`, `model` and the `fault` that keeps it out of service, or None. Any thread may ask."""
        loop, runtime = self._start()
        return loop.call(runtime.progress)

    def _end_block(self, work: Callable[[], Coroutine[object, None, None]]) -> None:
        """Leave a `paused` or `asleep` block. Ctrl-C ends the wait for `work`, but not `work`: the engines need it."""
        self._pauser = None
        assert self._started is not None
        loop, runtime = self._started

        async def finish() -> None:
            await asyncio.shield(runtime.pool.spawn(work()))

        if not self._closed:
            loop.run(finish())

    def _start(self) -> tuple[Loop, Runtime]:
        if self._started and self._started[0].forked:  # checked first: a fork may have copied a held lock
            raise RolloutError(FORKED)
        with self._lock:
            if self._closed:
                raise RolloutError("the rollout is closed")
            if self._started is None:
                loop = Loop(virtual=all(engine.virtual for engine in self._engines))
                runtime = Runtime(loop.clock, self._policy, self._patience, self._peak, self._agents)
                self._closer = weakref.finalize(self, loop.close, runtime.close)
                try:
                    loop.run(runtime.start(self._engines))
                    loop.call(lambda: runtime.pool.logprobs(self._samplings.shared))
                except BaseException:
                    self.close()
                    raise
                self._started = loop, runtime
            return self._started
