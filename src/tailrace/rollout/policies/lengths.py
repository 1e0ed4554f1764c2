"""How many tokens a sample has left, judged from its age, its siblings and earlier issues of its prompt."""

from collections import OrderedDict
from collections.abc import Hashable

from tailrace.rollout.records import Group, Sample

REMEMBERED = 200_000  # prompts


class Lengths:
    def __init__(self) -> None:
        self._typical = 0.0
        self._finished = 0
        self._earlier: OrderedDict[Hashable, float] = OrderedDict()

    def learn(self, sample: Sample) -> None:
        """A sample has finished."""
        self._finished += 1
        self._typical += (sample.length - self._typical) / min(self._finished, 4096)
        group = sample.group
        if group.unfinished == 1 and group.samples:
            self._earlier[group.prompt.key] = sum(one.length for one in group.samples) / len(group.samples)
            if len(self._earlier) > REMEMBERED:
                self._earlier.popitem(last=False)

    def remaining(self, group: Group) -> dict[Sample, float]:
        """For each unfinished sample of a group."""
        seen: list[float] = [sample.length for sample in group.samples if sample.finish_reason is not None]
        going = [sample for sample in group.samples if sample.finish_reason is None]
        growth = 0.25 + 0.75 * len(going) / len(group.samples)
        if (earlier := self._earlier.get(group.prompt.key)) is not None:
            seen.append(earlier)
        guess = sum(seen) / len(seen) if seen else self._typical or group.job.budget / 8
        seen += [length for sample in going if (length := sample.length * (1 + growth)) > guess]
        typical = sum(seen) / len(seen) if seen else guess
        return {
            one: max(1.0, min(max(typical - one.length, growth * one.length), one.budget - one.length))
            for one in going
        }
