"""Writing samples and their rewards to the run folder.

The command scores here and not in the stream, where a score that fails would fail its group. Such a sample is
stored with a null reward, and the next command scores it. With `--score`, the column `reward` is the score's: a
prompt's or an agent's own becomes `prompt_reward` or `agent_reward`.
"""

import logging
from collections import Counter
from collections.abc import Collection

import torch

from tailrace.batch import Batch
from tailrace.cli import terminal
from tailrace.cli.scores import Score
from tailrace.cli.settings import SCORE_COLUMNS, SCORE_SETTINGS
from tailrace.errors import InputError
from tailrace.prompts.cells import free_name
from tailrace.rollout.chain import Tokenizer
from tailrace.runs import RunReader, shards
from tailrace.runs.journal import Load
from tailrace.runs.layout import Settings
from tailrace.runs.revisable import RevisableRun

log = logging.getLogger("tailrace")

Cells = dict[str, float]  # what the score gave one row; without "reward" until it has succeeded


class Recorder:
    """Scores batches and adds them to the folder.

    `settings` are written with the first change to the samples. So after a mistyped `-n 400` that is interrupted
    before any sample, `-n 4` is still allowed.
    """

    def __init__(
        self,
        run: RevisableRun,
        settings: Settings,
        *,
        score: Score | None,
        tokenizer: Tokenizer,
        prompt_columns: Collection[str],
    ) -> None:
        self.run, self.settings, self._score = run, settings, score
        self._tokenizer, self._prompt_columns = tokenizer, prompt_columns
        self._columns = ["reward"]  # that the score writes
        self._totals: Counter[str] = Counter()
        self._reward_sum = 0.0
        self.mean_reward: float | None = None  # of the samples that this command has added or scored

    @property
    def timed_out(self) -> int:
        """How many samples got 0 because the score timed out or crashed."""
        return self._totals["score/timeouts"] + self._totals["score/crashes"]

    def add(
        self,
        batch: Batch,
        *,
        metrics: dict[str, float],
        loads: list[Load],
        failures: dict[int, str],
        scoring: bool = True,
    ) -> None:
        """Store a batch, also if its scoring is interrupted. Without `scoring`, its rewards are left null."""
        state = {"logprobs": batch.info["logprobs"]}
        if self.run.state not in (None, state):
            held = self.run.state["logprobs"]
            raise InputError(f"{self.run.path} holds {held} logprobs; these are {state['logprobs']}")
        rows = shards.as_stored(batch, self._tokenizer)
        cells: list[Cells] = [{} for _ in range(len(rows))]
        if has_score := bool(self._score and cells):
            rows = self._move_aside(rows)
        elif cells and "reward/mean" in metrics:  # an agent's
            self._count_rewards(metrics["reward/mean"], int(metrics["samples"]))
        try:
            if has_score and scoring:
                metrics = metrics | self._score_missing(rows, cells)
        finally:
            rows = self._with_scores(rows, cells) if has_score else rows
            self.run.revise(self._current_settings())
            self.run.add(rows, metrics=metrics, loads=loads, failures=failures, state=state)

    def score_stored(self) -> None:
        """Score the folder's samples: all if it has another score or none, and else those without a reward."""
        if self._score is None or not self.run.batches:
            return
        held = self.run.settings
        old_columns = held.get(SCORE_COLUMNS, [])
        is_same = {name: held[name] for name in SCORE_SETTINGS if name in held} == self._score.settings
        if is_same:
            self._columns = list(old_columns)
            if not any(shard["reward"].null_count for shard in RunReader(self.run.path).shards(["reward"])):
                return

        def scored(shard: Batch) -> Batch:
            old = [name for name in old_columns if name in shard]
            kept = shard.select(*old if is_same else ())
            cells = [{name: float(cell) for name, cell in row.items() if cell is not None} for row in kept]
            rows = self._move_aside(shard.drop(*old))
            self._score_missing(rows, cells)
            status.update(f"scoring the stored samples: {self._totals['rewarded']:,} so far")
            return self._with_scores(rows, cells)

        with terminal.console(stderr=True).status("scoring the stored samples") as status:
            self.run.rewrite(scored, self._current_settings)

    def _count_rewards(self, mean: float, samples: int) -> None:
        self._totals["rewarded"] += samples
        self._reward_sum += mean * samples
        self.mean_reward = self._reward_sum / self._totals["rewarded"]

    def _current_settings(self) -> Settings:
        return self.settings | ({SCORE_COLUMNS: self._columns} if self._score else {})

    def _move_aside(self, rows: Batch) -> Batch:
        """Rename the columns whose names the score needs."""
        for name in self._columns:
            if name in rows:
                moved = free_name("prompt", name, self._prompt_columns)
                # The rollout has moved a prompt's own aside already if the agent gave one too.
                is_moved = moved in rows and any(cell is not None for cell in rows[moved])
                if name not in self._prompt_columns or is_moved:
                    moved = free_name("agent", name, rows.columns)
                rows = rows.with_columns({moved: rows[name]}).drop(name)
        return rows

    def _score_missing(self, rows: Batch, cells: list[Cells]) -> dict[str, float]:
        """Fill in the cells of the samples without a reward, and return metrics. An episode's last row is scored."""
        assert self._score is not None
        samples: dict[tuple[int, int], list[int]] = {}
        for row, key in enumerate(zip(rows["group"].tolist(), rows["sample"].tolist(), strict=True)):
            if "reward" not in cells[row]:
                samples.setdefault(key, []).append(row)
        outcomes = self._score(rows.take([own[-1] for own in samples.values()]), self._tokenizer)
        for own, outcome in zip(samples.values(), outcomes, strict=True):
            if outcome.failure:
                if not self._totals["failures"]:
                    log.warning("%s is kept without a reward: %s", rows.ids[own[-1]], outcome.failure)
                self._totals.update(failures=1)
                continue
            self._count_rewards(outcome.columns["reward"][0], 1)
            for name, (value,) in outcome.columns.items():
                for row in own:
                    cells[row][free_name("score", name, ["id", *rows.columns])] = value
        metrics = {
            f"score/{name}": sum(getattr(outcome, name) for outcome in outcomes)
            for name in ("seconds", "timeouts", "crashes")
        }
        self._totals.update(metrics)
        return metrics

    def _with_scores(self, rows: Batch, cells: list[Cells]) -> Batch:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in cells for name in row)]))
        for name in self._columns:
            column = [row.get(name) for row in cells]
            stored = column if None in column else torch.tensor(column, dtype=torch.float64)
            rows = rows.with_columns({name: stored})
        return rows
