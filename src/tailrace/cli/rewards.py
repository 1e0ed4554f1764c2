"""The summary's figures about rewards."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypedDict

PASSING = 1.0  # the least reward of a sample that is right


class Rewards(TypedDict):
    reward: float  # the mean
    reward_stderr: float | None  # None for a single prompt
    rewarded: int  # samples
    pass_at: dict[int, float]


def summarize_rewards(prompts: list[int], rewards: list[float]) -> Rewards:
    """Given each sample's prompt and its reward."""
    by_prompt: defaultdict[int, list[float]] = defaultdict(list)
    for prompt, reward in zip(prompts, rewards, strict=True):
        by_prompt[prompt].append(reward)
    # Siblings are not independent draws, so the error is that of the prompts' means.
    means = list(map(statistics.fmean, by_prompt.values()))
    return {
        "reward": statistics.fmean(rewards),
        "reward_stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "rewarded": len(rewards),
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
