"""A run's journal and samples together, and how each of its groups turned out."""

import math
import re

import numpy as np

from tailrace.runs.reader import RunReader, check_shard
from tailrace.runs.report.charts import Curve, Floats, Ints, means
from tailrace.runs.report.history import History
from tailrace.runs.report.samples import Flags, Groups, SampleReader, Samples


def mean(values: Floats | Flags) -> float:
    """Of the values that are known, or NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def standard_error(values: Floats) -> float:
    """Of the mean of the values that are known. NaN for a single one."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) / math.sqrt(len(known)) if len(known) > 1 else math.nan


class Results:
    def __init__(self, run: RunReader) -> None:
        self.run, self.history, reader = run, History(), SampleReader(run)
        parts = []
        for entry in run.entries():
            check_shard(run.path, entry)
            parts.append(reader.read(entry.number, entry.rows))
            self.history.add(entry, groups=len(np.unique(parts[-1].group)))
        samples = Samples._make(map(np.concatenate, zip(*parts or [reader.read(0, 0)], strict=True)))
        if not _has_rewards(run, samples, reader.finishes.matches(samples.finish, "stop")):
            samples = samples._replace(reward=np.full_like(samples.reward, np.nan))
        self.samples, self.groups = samples, (groups := Groups(samples))
        self.sources, self.finishes = list(reader.sources.codes), list(reader.finishes.codes)
        self.name = run.path.resolve().name
        self.simulated = run.settings.get("simulated") is True
        self.has_agent = not np.isnan(samples.turns).all()
        self.has_rewards = bool(groups.scored.any())

        # Batches are steps of training, unless every token is known to come from the same weights.
        self.same_weights = len(reader.versions) == 1
        self.unit = "batch" if self.same_weights or self.simulated else "step"
        # An evaluation takes each prompt once, in the file's order, so its batches would make a false curve.
        self.is_evaluation = self.same_weights and _is_from_the_command(run)
        self.has_curves = len(self.history.ends) > 1 and not self.is_evaluation

        self.cut: Flags = reader.finishes.matches(samples.finish, "length")  # by sample
        self.wrong, self.right = _scale(samples.reward) if self.has_rewards else (0.0, 1.0)
        equal = groups.lowest == groups.highest
        all_wrong, all_right = equal & (groups.highest <= self.wrong), equal & (groups.lowest >= self.right)
        # By group. Each group with a reward has one of these, judged by the samples that have one.
        self.outcomes: dict[str, Flags] = {
            "all wrong": all_wrong,
            "mixed": groups.lowest < groups.highest,
            "all right": all_right,
        }
        if (between := equal & ~all_wrong & ~all_right).any():
            self.outcomes["all equal"] = between
        # By group: 1 if it teaches nothing, else 0. Unknown unless it has two rewards to compare.
        self.equal: Floats = np.where(groups.scored > 1, equal, np.nan)
        self.batch_of: Ints = samples.batch[groups.first]
        # Without those that only record metrics, such as an evaluation before the first step.
        self.batches = len(np.unique(self.batch_of)) or len(self.history.ends)
        self.source_of: Ints = samples.source[groups.first]

    def by_batch(self, batches: Ints, values: Floats | Flags) -> Curve:
        """The mean of the known values in each batch."""
        found = means(batches, values, len(self.history.ends))
        return Curve(np.arange(len(found), dtype=float), found).finite()

    def reward_curve(self, chosen: Flags | slice = slice(None)) -> Curve:
        """Of all groups, or of those chosen."""
        return self.by_batch(self.batch_of[chosen], self.groups.reward[chosen])


def _is_from_the_command(run: RunReader) -> bool:
    """Whether `tailrace rollout` wrote the settings, which then hold the fingerprint of its prompts."""
    return bool(re.fullmatch("[0-9a-f]{16,}", str(run.settings.get("prompts"))))


def _has_rewards(run: RunReader, samples: Samples, finished: Flags) -> bool:
    """Whether the column `reward` holds what a score or an agent gave."""
    if _is_from_the_command(run) and not {"score", "agent"} & run.settings.keys():
        return False  # the column is the prompt file's own
    # Under an agent that gives none, only the episodes that spent a limit have one.
    rewards = samples.reward[finished & ~np.isnan(samples.turns)]
    return not len(rewards) or not np.isnan(rewards).all()


def _scale(rewards: Floats) -> tuple[float, float]:
    """The reward up to which a sample is wrong, and that from which it is right.

    Rewards of 0 and 1, or of -1, 0 and 1, give (0, 1). So do 0 and 0.25, where no sample is right yet. Rewards
    from 2 to 10 give (2, 10), and from -5 to 0 give (-5, 0).
    """
    lowest, highest = float(np.nanmin(rewards)), float(np.nanmax(rewards))
    if lowest == highest:
        return 0.0, max(highest, 1.0)
    return (max(lowest, 0.0), max(highest, 1.0)) if highest > 0 else (lowest, highest)
