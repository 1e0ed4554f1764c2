"""Generation for the batches that the trainer has not asked for yet.

TRL shows `rollout_func` only the present prompts. The next ones follow from a second sampler with the trainer's
seed. That is a forecast: a batch is used only if the trainer then asks for those very tokens.
"""

import itertools
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tailrace._threads import in_thread
from tailrace.batch import Batch
from tailrace.rollout import Rollout, Sampling

if TYPE_CHECKING:
    from trl import GRPOTrainer

log = logging.getLogger("tailrace")

Tokens = list[list[int]]
Prompts = Sequence[object]  # texts, or lists of chat messages


class _Call(NamedTuple):
    tokens: Tokens
    sampling: Sampling
    batch: Future[Batch]


class Ahead:
    """The batches in flight during one call of `trainer.train`, on the main process."""

    def __init__(self, rollout: Rollout, trainer: "GRPOTrainer", encode: Callable[[Prompts], Tokens]) -> None:
        self.state = trainer.state  # `train` makes a new one, which tells its calls apart
        self._rollout, self._trainer, self._encode = rollout, trainer, encode
        self._calls: deque[_Call] = deque()
        self._coming: Iterator[list[int]] | None = iter(())  # None once the forecast is given up
        # Calls in threads get their group numbers in any order, so each needs a seed of its own to be repeatable.
        self._seeds = random.Random(f"{rollout.state_dict()['seed']} {self.state.global_step}")

    def generate(self, prompts: Prompts, tokens: Tokens, sampling: Sampling) -> Batch:
        """The batch for all ranks' `tokens`, which begin with this process's `prompts`."""
        if self._calls and self._calls[0][:2] == (tokens, sampling):
            call = self._calls.popleft()
        else:
            self._calls.clear()
            call = self._start(tokens, sampling)
            if self._coming is not None:
                self._coming = self._after(prompts, tokens)
        wanted = min(self._rollout.max_staleness, self._batches_left()) - len(self._calls)
        for rows in itertools.islice(self._coming or (), max(wanted, 0)):
            self._calls.append(self._start(self._tokens(rows), sampling))
        return call.batch.result()

    def _start(self, tokens: Tokens, sampling: Sampling) -> _Call:
        seed = self._seeds.getrandbits(63)
        work = partial(self._rollout.generate, tokens, n=1, sampling=sampling, seed=seed)
        return _Call(tokens, sampling, in_thread(work, "tailrace-trl"))

    def _after(self, prompts: Prompts, tokens: Tokens) -> Iterator[list[int]] | None:
        """The batches after this one. A resumed run begins somewhere in its sampler's first epoch."""
        dataset = self._trainer.train_dataset
        if hasattr(dataset, "__len__"):
            sampler = self._trainer._get_train_sampler()  # noqa: SLF001  (TRL has no public way)
            for rows in (epoch := self._epoch(sampler)):
                if dataset[rows[0]]["prompt"] == prompts[0] and self._tokens(rows) == tokens:
                    later = map(self._epoch, itertools.repeat(sampler))
                    return itertools.chain(epoch, itertools.chain.from_iterable(later))
        log.warning(
            "max_staleness has no effect: the trainer's next prompts cannot be told from its data set, as with "
            "an iterable one or a random transform"
        )
        return None

    def _epoch(self, sampler: Iterable[int]) -> Iterator[list[int]]:
        """The rows of each generation batch, which the sampler repeats for each step that trains on it."""
        rows, size = iter(sampler), self._trainer.args.generation_batch_size
        batches = iter(lambda: list(itertools.islice(rows, size)), [])
        return itertools.islice(batches, 0, None, self._steps_per_batch())

    def _tokens(self, rows: list[int]) -> Tokens:
        prompts = {row: self._trainer.train_dataset[row]["prompt"] for row in dict.fromkeys(rows)}
        return self._encode([prompts[row] for row in rows])

    def _steps_per_batch(self) -> int:
        return int(self._trainer.args.steps_per_generation * self._trainer.args.num_iterations)

    def _batches_left(self) -> int:
        """After the present one. Where a step takes several batches, it may be a few too many."""
        updates = self.state.max_steps - self.state.global_step
        steps: int = updates * self._trainer.args.gradient_accumulation_steps
        return math.ceil(steps / self._steps_per_batch()) - 1
