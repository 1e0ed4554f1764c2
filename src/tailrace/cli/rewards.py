"""The summary's figures about rewards."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import TypedDict

from tailrace.runs import RunReader
from tailrace.runs.rows import COLUMNS, cells, samples_of

PASSING = 1.0  # the least reward of a sample that is right


class Rewards(TypedDict, total=False):
    """Empty if no sample has a reward."""

    reward: float  # the mean
    reward_stderr: float | None  # over prompts; None for a single prompt
    rewarded: int  # samples
    pass_at: dict[int, float]


def summarize_rewards(run: RunReader, prompt_columns: Collection[str]) -> Rewards:
    """Of the score's rewards, or else of the agent's. An episode counts once, however many rows it has."""
    is_scored = "score" in run.settings
    if not is_scored and "agent" not in run.settings:
        return {}
    by_prompt: defaultdict[int, list[float]] = defaultdict(list)
    ends: dict[bool, set[str]] = {True: set(), False: set()}  # finish reasons, by whether there is a reward
    for shard in run.shards(["group", "finish_reason", "reward", "prompt_reward", *COLUMNS]):
        groups, reasons, rewards, moved = (
            cells(shard, name, len(shard)) for name in ("group", "finish_reason", "reward", "prompt_reward")
        )
        # A prompt's own `reward` becomes `prompt_reward` only in the batches that have another.
        is_prompts = not is_scored and "reward" in prompt_columns and all(cell is None for cell in moved)
        for row in (sample.rows[-1] for sample in samples_of(shard, len(shard))):
            if has_reward := not is_prompts and rewards[row] is not None:
                by_prompt[groups[row]].append(rewards[row])
            ends[has_reward].add(reasons[row])
    # Under an agent that gives no reward, the episodes that spent a limit still have one. Their mean says nothing.
    if not by_prompt or (not is_scored and ends[False] and "stop" not in ends[True]):
        return {}
    every = [reward for rewards in by_prompt.values() for reward in rewards]
    # Siblings are not independent draws, so the error is that of the prompts' means.
    means = list(map(statistics.fmean, by_prompt.values()))
    return {
        "reward": statistics.fmean(every),
        "reward_stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "rewarded": len(every),
        "pass_at": pass_at(by_prompt.values()),
    }


def pass_at(by_prompt: Iterable[list[float]]) -> dict[int, float]:
    """For each k, the chance that k of a prompt's samples include a right one, over the prompts that have k.

    Drawing without replacement makes the estimate unbiased. With 1 right of 4, two draws both miss with the chance
    3/4 * 2/3, so pass@2 is 1/2.
    """
    kinds = Counter((len(rewards), sum(one < PASSING for one in rewards)) for rewards in by_prompt)
    passed: defaultdict[int, float] = defaultdict(float)
    counted: Counter[int] = Counter()
    for (samples, wrong), prompts in kinds.items():
        all_miss = 1.0
        for drawn in range(samples):
            all_miss *= max(wrong - drawn, 0) / (samples - drawn)
            passed[drawn + 1] += prompts * (1 - all_miss)
            counted[drawn + 1] += prompts
    return {k: passed[k] / counted[k] for k in sorted(counted)}
