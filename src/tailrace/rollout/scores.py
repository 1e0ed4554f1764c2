"""A finished group through the user's `score` and `keep`, none of which runs on the engines' loop."""

import asyncio
import inspect
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence, Sized
from functools import partial
from typing import TypeVar

import torch

from tailrace._dynamic import Row
from tailrace.batch import Batch, Ragged
from tailrace.errors import InputError
from tailrace.rollout.assemble import Assembler, Columns, Samples, returned_columns
from tailrace.rollout.coroutines import Coroutines, LoopLost
from tailrace.rollout.scorer import Scorer, pool_of, samples_of
from tailrace.rollout.sources import pick
from tailrace.rollout.threads import Gate, UserError, Worker
from tailrace.rollout.virtual import Clock, Owner

GroupFunction = Callable[[Batch], object]
# What a group's thread cannot do itself: await a coroutine, or have a Scorer score these samples.
_Pending = Awaitable[object] | list[Row]
T = TypeVar("T")
_Steps = Generator[_Pending, object, T]  # is sent what each thing that it yields has given


def rewards_differ(group: Batch) -> bool:
    """Whether a group's samples have different rewards, without which GRPO learns nothing from it.

    Use it as `rollout.stream(prompts, groups=64, score=score, keep=tr.rewards_differ)`. It is exact, where
    the `std()` of eight rewards of 0.1 is rounding noise above 0. Rewards for each token are summed.
    """
    rewards = sample_rewards(group)
    if rewards is None:
        raise InputError("rewards_differ needs a `reward` column of numbers: give a `score` that returns one")
    return len(set(rewards)) > 1


def reward_metrics(groups: Sequence[Samples]) -> dict[str, float]:
    """The `reward/...` metrics of some groups. An episode of several rows counts once."""
    rewards = []
    for samples in groups:
        if samples.scores and (by_row := sample_rewards(samples.scores)):
            firsts = itertools.accumulate(map(len, samples.episodes), initial=0)
            rewards.append([by_row[row] for row in firsts if row < len(by_row)])
    if not rewards:
        return {}
    flat = torch.tensor([reward for group in rewards for reward in group], dtype=torch.float64)
    return {
        "reward/mean": flat.mean().item(),
        "reward/std": flat.std(correction=0).item(),
        "reward/equal_groups": sum(len(set(group)) == 1 for group in rewards) / len(rewards),
    }


class UserCode:
    """What the calls of one rollout share, to run the user's code."""

    def __init__(self, clock: Clock, patience: float) -> None:
        self.clock, self.patience = clock, patience
        self.gate, self.coroutines = Gate(patience), Coroutines(clock)
        # Weak, or a Scorer that is made for each call would keep its processes until the rollout closes.
        self._scorers: weakref.WeakSet[Scorer] = weakref.WeakSet()

    def use(self, scorer: Scorer) -> None:
        if scorer not in self._scorers:
            self._scorers.add(scorer)
            pool_of(scorer).acquire()

    async def close(self) -> None:
        await self.coroutines.close()
        for scorer in list(self._scorers):
            pool_of(scorer).release()


class Scoring:
    """Scores the groups of one call, oldest first."""

    def __init__(
        self, score: GroupFunction | None, keep: GroupFunction | None, assembler: Assembler, user: UserCode
    ) -> None:
        self._score, self._keep, self._assembler = score, keep, assembler
        self.user, self.owner = user, Owner()
        self._worker = Worker(user.clock, self.owner)
        self._totals: Counter[str] = Counter()
        if isinstance(score, Scorer):
            user.use(score)

    def take_metrics(self) -> dict[str, float]:
        """The `score/...` metrics of all groups that were scored since the last call, kept or not."""
        totals, self._totals = self._totals, Counter()
        names = ("seconds", "timeouts", "crashes") if self._score else ()
        return {f"score/{name}": totals[name] for name in names}

    def close(self) -> None:
        self._worker.close()

    async def kept(self, samples: Samples, rank: int) -> bool:
        """Score a group, and say whether it passes `keep`. Raises `UserError` if it fails."""
        steps = self._steps(samples)
        answer: object = None
        while True:
            pending = await self._worker.call(partial(self._advance, steps, answer), rank)
            if isinstance(pending, bool):
                return pending
            if isinstance(pending, list):
                answer = await self._in_processes(pending, rank)
                continue
            began = time.perf_counter()
            try:
                answer = await self.user.coroutines.run(pending, self.owner, patience=self.user.patience)
            except LoopLost:
                # Other code blocked the user's event loop, so score the group again on a new one.
                samples.scores = None
                steps, answer = self._steps(samples), None
            self._count(seconds=time.perf_counter() - began)

    async def _in_processes(self, rows: list[Row], rank: int) -> dict[str, torch.Tensor]:
        assert isinstance(self._score, Scorer)
        future = asyncio.wrap_future(pool_of(self._score).submit(rows, rank))
        self.user.clock.hold(future, self.owner)
        scored = await future
        self._count(seconds=scored.seconds, timeouts=scored.timeouts, crashes=scored.crashes)
        if scored.failure:
            raise UserError(scored.failure)
        return {name: torch.tensor(column, dtype=torch.float32) for name, column in scored.columns.items()}

    def _count(self, **amounts: float) -> None:
        self._totals.update(amounts)

    # The rest runs on the scoring thread, as a generator that yields only what must be awaited on the engines' loop.
    # So with plain functions, a group's `score` and `keep` cost one switch of threads in all.

    def _advance(self, steps: _Steps[bool], answer: object) -> _Pending | bool:
        try:
            return steps.send(answer)
        except StopIteration as end:
            return bool(end.value)

    def _steps(self, samples: Samples) -> _Steps[bool]:
        assembler = self._assembler
        rows = assembler.unscored(samples, range(assembler.n))
        if self._score is not None or assembler.agents:
            baseline = {}
            if assembler.baseline:
                greedy = assembler.unscored(samples, range(assembler.n, assembler.n + 1))
                baseline = yield from self._scored(samples, greedy)
            columns = yield from self._scored(samples, rows)
            columns |= {
                f"baseline_{name}": pick(column, [0] * len(rows)) for name, column in baseline.items()
            }
            samples.scores = Batch(columns, ids=rows.ids)
            if columns.keys() & rows.columns:
                # Assembling again renames a prompt's column, or refuses the name.
                rows = assembler.batch([samples])
            elif self._keep is not None:
                rows = rows.join(samples.scores)
        if self._keep is None:
            return True
        answer = yield from self._apply(self._keep, rows)
        if answer is None or isinstance(answer, Sequence):
            raise InputError(f"keep must return one truth value for the group, not {answer!r:.80}")
        return bool(answer)

    def _scored(self, samples: Samples, rows: Batch) -> _Steps[Columns]:
        """The rows' new columns. An episode's reward is its agent's, else its `score`, else `limits.reward`."""
        if not self._assembler.agents:
            assert self._score is not None
            return _columns((yield from self._apply(self._score, rows)), rows)
        episodes = (rows["sample"] - self._assembler.numbering.first_sample).tolist()
        returned = [samples.returned[episode] for episode in episodes]
        scored: Columns = {}
        rewards = [one.unscored_reward if self._score is None else None for one in returned]
        if self._score is not None and any("reward" not in one.cells for one in returned):
            last_rows = {episode: row for row, episode in enumerate(episodes)}
            scored = yield from self._scored_episodes(self._score, rows, episodes, last_rows)
            if isinstance(by_row := scored.get("reward"), torch.Tensor):
                rewards = by_row[[last_rows[episode] for episode in episodes]].tolist()
                del scored["reward"]
        cells = [
            one.cells if reward is None or "reward" in one.cells else {**one.cells, "reward": float(reward)}
            for one, reward in zip(returned, rewards, strict=True)
        ]
        return returned_columns(cells) | scored

    def _scored_episodes(
        self, score: GroupFunction, rows: Batch, episodes: list[int], last_rows: dict[int, int]
    ) -> _Steps[Columns]:
        """A `Scorer` gets each episode's last row. A function gets all, and may answer by row or by episode."""
        ends = rows.take(list(last_rows.values()))
        given = yield from self._apply(score, ends if isinstance(score, Scorer) else rows)
        if _row_count(given) == len(ends) < len(rows):
            places = [list(last_rows).index(episode) for episode in episodes]
            return {name: pick(column, places) for name, column in _columns(given, ends).items()}
        return _columns(given, rows)

    def _apply(self, function: GroupFunction, rows: Batch) -> _Steps[object]:
        if function is self._score and isinstance(function, Scorer):
            return (yield samples_of(rows))
        with self.user.gate.entered(self.owner):
            began = time.perf_counter()
            try:
                outcome = False if self.owner.closed else function(rows)
            except StopIteration as error:  # which this generator would turn into a RuntimeError
                raise UserError.of(error) from error
            self._count(seconds=time.perf_counter() - began)
        return (yield outcome) if inspect.isawaitable(outcome) else outcome


def _columns(given: object, rows: Batch) -> Columns:
    """What a `score` returned, as columns in the order of `rows`."""
    if isinstance(given, Batch):
        if not given.ids.anonymous or set(given.ids) == set(rows.ids):
            try:
                given = rows.select().join(given)
            except InputError as error:
                raise InputError(f"score returned rows that are not the group's: {error}") from None
        old = [
            name for name in rows.columns if name in given and given.select(name).equals(rows.select(name))
        ]
        given = dict(given.drop(*old).items())
    given = dict(given) if isinstance(given, Mapping) else {"reward": given}
    if isinstance(reward := given.get("reward"), Ragged):
        if not reward.values.isfinite().all():
            raise InputError("score returned a reward for each token, of which some are NaN or infinite")
    elif "reward" in given:
        given["reward"] = _rewards(reward, len(rows))
    return dict(Batch(given, ids=rows.ids).items())


def _row_count(given: object) -> int | None:
    """How many rows a `score` returned."""
    column = next(iter(given.values()), None) if isinstance(given, Mapping) else given
    return len(column) if isinstance(column, Sized) and getattr(column, "ndim", None) != 0 else None


def _rewards(given: object, count: int) -> torch.Tensor:
    try:
        rewards = torch.as_tensor(given, dtype=torch.float32).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        rewards = torch.empty(0)
    if rewards.shape != (count,) or not rewards.isfinite().all():
        raise InputError(f"score must return {count} finite numbers or a dict of columns, not {given!r:.80}")
    return rewards


def sample_rewards(rows: Batch) -> list[float] | None:
    """Each row's reward, summed if it has one for each token. None without a `reward` column of numbers."""
    reward = dict(rows.items()).get("reward")
    if isinstance(reward, Ragged):
        return [row.double().sum().item() for row in reward]
    rewards = reward.tolist() if isinstance(reward, torch.Tensor) else reward
    if rewards is None or not all(isinstance(one, int | float) for one in rewards):
        return None
    return list(rewards)
